"""Checks tiny models of each kind and weight format on the GPU, and again under compute-sanitizer if it works."""

import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing
from importlib import import_module
from pathlib import Path

from gpu_steps import ROOT, Result
from treespec.backends.nvidia.startup.check import tolerance_for
from treespec.backends.nvidia.startup.gpu_info import find_gpu
from treespec.backends.nvidia.startup.prepared import PreparedBackend
from treespec.backends.nvidia.startup.probe import CAPACITY
from treespec.backends.nvidia.startup.reference import backend_error
from treespec.backends.nvidia.startup.shared_check import shares_exactly
from treespec.bundle.manifest import Bundle
from treespec.utils.progress import no_progress
from treespec_export.pipeline import export

BACKEND = "cuda-native"

_DATA = ROOT / "tests" / "data"
_MODELS = {"dense": (_DATA / "storyteller", _DATA / "drafters/domino"), "mixture": (_DATA / "sorters/large", None)}
_MODELS["hybrid"] = _DATA / "hybrid", None  # it has its own MTP head
# These have rings. Between them they have shared caches, per-layer embeddings, sinks and MXFP4.
_MODELS |= {name: (_DATA / "gguf" / f"{name}-BF16.gguf", None) for name in ("gemma4", "gpt-oss-mxfp4")}
_SANITIZER_FOUND_ERRORS = 86
_USE_THE_GPU = "from treespec_trt.driver import Device; device = Device(); device.allocate(4); device.close()"


def run(work: Path, output: Path) -> Iterator[Result]:
    bundles = {name: export_tiny(name, work) for name in _MODELS} | {"every format": _export_in_every_format(work)}
    for name, bundle in bundles.items():
        yield {"model": name, **check_bundle(bundle)}
    sanitizer = shutil.which("compute-sanitizer")
    if not sanitizer:
        yield {"sanitizer": "it is not installed"}
        return
    if status := _start_sanitizer(sanitizer, "memcheck", "-c", _USE_THE_GPU).wait():
        yield {"sanitizer": "it does not work here", "status": status}
        return
    runs = {
        (tool, name): _start_sanitizer(
            sanitizer, tool, "-m", __name__, str(bundle.folder), str(work / f"{tool}-{name}.json")
        )
        for tool in ("memcheck", "racecheck")
        for name, bundle in bundles.items()
    }
    for (tool, name), process in runs.items():
        status, result = process.wait(), work / f"{tool}-{name}.json"
        passed = status == 0 and json.loads(result.read_bytes())["passed"]
        yield {"model": name, "sanitizer": tool, "status": status, "passed": passed}


def export_tiny(name: str, work: Path) -> Bundle:
    """Export one of the tiny models. It gets no warm table, since making one needs the CPU backend."""
    model, drafter = _MODELS[name]
    return export(model, work / name, drafter=drafter, precision="int4", backends=[BACKEND], warm_prompts=0)[0]


def _export_in_every_format(work: Path) -> Bundle:
    """Export the dense model as if it had been imported, with a format that differs from one matrix to the next."""
    sys.path.append(str(ROOT / "tests" / "support"))
    helper = import_module("block_formats")
    bundle: Bundle = helper.export_in_formats(_MODELS["dense"][0], helper.mixed, work / "formats", backends=[BACKEND])
    return bundle


def check_bundle(bundle: Bundle) -> Result:
    """Run the backend's check against the bundle's reference logits, in this process."""
    errors = {}
    with closing(PreparedBackend.prepare(BACKEND, bundle, CAPACITY, find_gpu(), no_progress).open()) as gpu:
        is_exact = shares_exactly(gpu, bundle.manifest)
        for way in ("replayed", "launched"):
            gpu.replays = way == "replayed"
            errors[way] = round(backend_error(gpu, bundle), 4)
    tolerance = tolerance_for(BACKEND, bundle)
    passed = max(errors.values()) <= tolerance and is_exact is True
    return {**errors, "tolerance": round(tolerance, 4), "shares_exactly": is_exact, "passed": passed}


def _start_sanitizer(sanitizer: str, tool: str, *arguments: str) -> "subprocess.Popen[bytes]":
    options = ["--tool", tool, "--error-exitcode", str(_SANITIZER_FOUND_ERRORS), "--launch-timeout", "0"]
    # cuda-bindings asks the driver for functions that it may lack. Our own calls are all checked where they are made.
    options += ["--report-api-errors", "no"]
    return subprocess.Popen(
        [sanitizer, *options, sys.executable, *arguments], cwd=ROOT / "benchmarks", stdout=sys.stderr
    )


if __name__ == "__main__":  # under the sanitizer
    Path(sys.argv[2]).write_text(json.dumps(check_bundle(Bundle.open(Path(sys.argv[1])))))
