"""Which GPU backends this machine can use, and what stands in the way of the others.

Libraries are known by their metadata alone. Importing them is slow, and the two TensorRTs may clash in one process.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata

from treespec.bundle import Manifest
from treespec.gpu.card import Card, find_card, has_driver
from treespec.options import GPU_BACKENDS
from treespec_trt import CudaError

TURING = 75  # the oldest compute capability that CUDA 13 serves
RTX_CAPABILITIES = (TURING, 80, 86, 89, 120, 121)

_OLDEST_CUDA = 13000
_EXTRAS = {"tensorrt": "tensorrt", "tensorrt-rtx": "gpu", "cuda": "cuda"}
_SHARED = {"cuda-bindings": (13,), "nvidia-cuda-nvrtc": (13,)}
# Each backend's packages and their oldest versions, its main one first. Jetson boards come with TensorRT 10.
PACKAGES: dict[str, dict[str, tuple[int, ...]]] = {
    "tensorrt": {"tensorrt": (10, 15), **_SHARED},
    "tensorrt-rtx": {"tensorrt-rtx": (1, 7), **_SHARED},
    "cuda": {"onnxruntime-gpu": (1, 32), "nvidia-cublas": (13,), **_SHARED},
}


@dataclass(frozen=True)
class Survey:
    card: Card | None
    obstacles: dict[str, str]  # backend -> sentences that give the cause and the remedy
    expects_gpu: bool  # a driver or a GPU extra is installed, so a run on the CPU needs explaining

    @property
    def usable(self) -> list[str]:
        return [backend for backend in GPU_BACKENDS if backend not in self.obstacles]


def survey_machine() -> Survey:
    missing = {backend: problem for backend in GPU_BACKENDS if (problem := missing_package(backend))}
    try:
        card = find_card()
    except ImportError:
        obstacle = f"cuda-bindings is not installed. {_install('tensorrt-rtx')}"
        return Survey(None, dict.fromkeys(GPU_BACKENDS, obstacle) | missing, has_driver())
    except CudaError as error:
        obstacle = f"There is no usable GPU: {error}. It takes an NVIDIA card and a driver from R580 on."
        return Survey(None, dict.fromkeys(GPU_BACKENDS, obstacle), len(missing) < len(GPU_BACKENDS))
    if card.capability < TURING:
        obstacle = f"The {card.name} is too old for CUDA 13. It takes a GTX 16 or RTX 20 card, or a later one."
        return Survey(card, dict.fromkeys(GPU_BACKENDS, obstacle), True)
    if card.cuda < _OLDEST_CUDA:
        obstacle = f"The NVIDIA driver ({card.driver}) is too old for CUDA 13. Update it to R580 or later."
        return Survey(card, dict.fromkeys(GPU_BACKENDS, obstacle), True)
    if card.capability not in RTX_CAPABILITIES:
        missing["tensorrt-rtx"] = f"TensorRT-RTX does not serve the {card.name}. Use the tensorrt or cuda backend."
    return Survey(card, missing, True)


def missing_package(backend: str) -> str | None:
    for package, oldest in PACKAGES[backend].items():
        if (version := version_of(package)) is None:
            return f"{package} is not installed. {_install(backend)}"
        if tuple(map(int, re.findall(r"\d+", version))) < oldest:
            return f"{package} {version} is too old. {_install(backend)}"
    return None


def version_of(package: str) -> str | None:
    for name in (package, f"{package}-cu13"):
        with suppress(metadata.PackageNotFoundError):
            return metadata.version(name)
    return None


def library_of(backend: str) -> str:
    """Its main package and that package's version."""
    package = next(iter(PACKAGES[backend]))
    return f"{package} {version_of(package)}"


def refusal(backend: str, manifest: Manifest, capability: int) -> str | None:
    """Why the backend cannot run this bundle on a card of that capability."""
    if refused := refusal_of_experts(backend, manifest):
        return refused
    if manifest.gpu is None or backend not in manifest.gpu.caches | manifest.gpu.refusals:
        return f"The bundle has no graph for it. Export the model again with --backend {backend}."
    needs_fp32 = manifest.gpu.fp32_matrices or manifest.gpu.caches.get(backend) == "fp32"
    if backend == "tensorrt-rtx" and capability == TURING and (manifest.precision != "fp16" or needs_fp32):
        lacking = "fp32" if needs_fp32 else manifest.precision
        return f"On GTX 16 and RTX 20 cards TensorRT-RTX has fp16, but no {lacking}. Use the cuda backend."
    return manifest.gpu.refusals.get(backend)


def refusal_of_experts(backend: str, manifest: Manifest) -> str | None:
    if backend == "cuda" or not manifest.shape.experts:
        return None
    remedy = f"Use the cuda backend. {_install('cuda') if missing_package('cuda') else ''}".rstrip()
    return f"{manifest.source} is a mixture of experts, for which TensorRT has no usable operator. {remedy}"


def _install(backend: str) -> str:
    return f'Run pip install ".[{_EXTRAS[backend]}]" in treespec\'s folder.'
