"""Measuring a GPU backend's profile in a child process. The two TensorRTs may clash in one, and any may crash."""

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


def measure_in_child(prepared: PreparedBackend, key: ProfileKey, quick: bool, progress: Progress) -> Profile:
    """Start a child process that measures the backend, and return its profile."""
    request = {"backend": prepared.to_request(), "key": asdict(key), "quick": quick}
    remedy = "Please report this with `treespec doctor --self-test`."
    measured = run_child("treespec.engine.gpu_worker", ["profile", json.dumps(request)], progress, "Its timing", remedy)
    return parse_record(Profile, measured)


def run_measurement(backend: dict[str, Any], key: object, quick: bool, progress: Progress) -> dict[str, Any]:
    """Do the child's side of `measure_in_child`. The arguments and the result are JSON data."""
    prepared = PreparedBackend.from_request(backend)
    with closing(prepared.open()) as opened:
        model = prepared.bundle.manifest.source
        return asdict(measure_on_request(opened, parse_record(ProfileKey, key), model, quick, progress))
