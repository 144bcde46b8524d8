"""Measuring a GPU backend's profile in a child process, since the two TensorRTs may clash in one, and any may crash."""

import json
from contextlib import closing
from dataclasses import asdict
from typing import Any

from treespec.backends.nvidia.startup.prepared import PreparedBackend
from treespec.profiling.measure import measure_on_request
from treespec.profiling.profile import Profile, ProfileKey
from treespec.utils.progress import Progress
from treespec.utils.records import parse_record
from treespec.utils.subprocesses import run_child


def time_target(target: PreparedBackend, setup: ProfileKey, quick: bool, progress: Progress) -> Profile:
    request = {"target": target.to_request(), "setup": asdict(setup), "quick": quick}
    remedy = "Please report this with `treespec doctor --self-test`."
    measured = run_child("treespec.engine.gpu_worker", ["profile", json.dumps(request)], progress, "Its timing", remedy)
    return parse_record(Profile, measured)


def time_in_child(target: dict[str, Any], setup: object, quick: bool, progress: Progress) -> dict[str, Any]:
    """The child's side."""
    prepared = PreparedBackend.from_request(target)
    with closing(prepared.open()) as backend:
        model = prepared.bundle.manifest.source
        return asdict(measure_on_request(backend, parse_record(ProfileKey, setup), model, quick, progress))
