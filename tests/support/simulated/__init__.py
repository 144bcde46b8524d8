"""A simulated GPU: test doubles for the CUDA driver, NVRTC, NVML, both TensorRTs and ONNX Runtime's CUDA provider.

It shows that treespec's calls fit together and compute the right numbers. It says nothing about speed, and cannot prove
that a real GPU behaves the same way.
"""

import json
import os
import sys
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

from simulated import driver, nvrtc

VARIABLE = "SIMULATED_GPU"

ALL_PACKAGES = {"tensorrt": "11.4.0", "tensorrt-rtx": "1.7.1", "nvidia-cublas": "13.0.0"}


@dataclass(frozen=True)
class Machine:
    """The GPU and the software to simulate, and the faults to inject."""

    libraries: str  # a folder for compiled kernels, shared with child processes
    name: str = "Simulated GPU"
    capability: int = 89
    multiprocessors: int = 3
    memory: int = 8 << 30
    cuda: int = 13000
    # Whether to build the kernels so that traffic.py can count their accesses, which makes them slower.
    counts: bool = False
    packages: dict = field(default_factory=lambda: ALL_PACKAGES)  # those of ALL_PACKAGES that are installed
    # Maps a backend's name to a fault: "wrong mask", "wrong position", "wrong block", "wrong search", "empty graph",
    # "crash", "no build", "no libraries", "no capture", "wrong length", "staged cache" or "late plugins". The key
    # "kernels" takes "wrong mask" or "wrong position", and affects every backend that launches treespec's kernels.
    # It also takes "shared cache" or "shared crash", which affect only passes that several sequences share, and
    # "missed replay" or "wrong path", which affect every backend's commits to a recurrent state, and
    # "wrong last state", which affects only an MTP head that treespec's kernels run.
    faults: dict = field(default_factory=dict)


def environment_for(machine):
    """Return the environment variables that give a new Python process this simulated machine."""
    here = Path(__file__).absolute().parent
    search_path = filter(None, [str(here / "startup"), str(here.parent), os.environ.get("PYTHONPATH")])
    return {VARIABLE: json.dumps(asdict(machine)), "PYTHONPATH": os.pathsep.join(search_path)}


@contextmanager
def simulating(machine, kernels_only=False):
    """Simulate `machine` within the block, also in Python processes that it starts, and yield the driver.

    With `kernels_only`, only the driver and NVRTC are replaced, and only in this process.
    """
    device = driver.SimulatedDriver(machine)
    compiler = nvrtc.SimulatedNvrtc(Path(machine.libraries), machine.counts)
    modules = {"cuda.bindings.driver": device, "cuda.bindings.nvrtc": compiler}
    if kernels_only:
        with _replacing(modules):
            yield device
        return

    from simulated import onnxruntime_cuda

    modules["pynvml"] = driver.SimulatedNvml(device)
    packages, real_version = machine.packages, metadata.version
    if "tensorrt_rtx" in sys.modules or find_spec("tensorrt_rtx"):
        from simulated import tensorrt

        modules |= {name: tensorrt.SimulatedTensorRt(name, device) for name in ("tensorrt", "tensorrt_rtx")}
    else:  # the TensorRT doubles borrow classes from the real tensorrt_rtx
        packages = {name: version for name, version in packages.items() if not name.startswith("tensorrt")}

    def version(name):
        if name.removesuffix("-cu13") not in ALL_PACKAGES:
            return real_version(name)
        if name not in packages:
            raise metadata.PackageNotFoundError(name)
        return packages[name]

    with (
        _replacing(modules),
        mock.patch.object(metadata, "version", version),
        mock.patch.dict(os.environ, environment_for(machine)),
        onnxruntime_cuda.provider_on(device),
    ):
        yield device


@contextmanager
def _replacing(modules):
    """Replace entries of sys.modules. Unlike mock.patch.dict, this keeps modules that are imported meanwhile."""
    before = {name: sys.modules.get(name) for name in modules}
    sys.modules.update(modules)
    try:
        yield
    finally:
        for name, module in before.items():
            if module:
                sys.modules[name] = module
            else:
                del sys.modules[name]
