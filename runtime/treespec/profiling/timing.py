"""Measuring a GPU backend's profile in a child process, since the two TensorRTs may clash in one, and any may crash."""

import json
from contextlib import closing
from dataclasses import asdict
from typing import Any

from treespec.children import run_child
from treespec.gpu.target import Target
from treespec.latency import Profile, Setup
from treespec.measure import measure_on_request
from treespec.progress import Progress
from treespec.records import parse_record


def time_target(target: Target, setup: Setup, quick: bool, progress: Progress) -> Profile:
    request = {"target": target.to_request(), "setup": asdict(setup), "quick": quick}
    remedy = "Please report this with `treespec doctor --self-test`."
    measured = run_child("treespec.gpu.worker", ["profile", json.dumps(request)], progress, "Its timing", remedy)
    return parse_record(Profile, measured)


def time_in_child(target: dict[str, Any], setup: object, quick: bool, progress: Progress) -> dict[str, Any]:
    """The child's side."""
    prepared = Target.from_request(target)
    with closing(prepared.open()) as backend:
        model = prepared.bundle.manifest.source
        return asdict(measure_on_request(backend, parse_record(Setup, setup), model, quick, progress))
