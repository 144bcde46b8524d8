"""Estimating whether a model fits in memory before anything slow begins, and confirming it after the load."""

import logging
from bisect import bisect_right
from contextlib import closing, suppress

import psutil

from treespec.backends.nvidia.cache_layout import SPARE_SLOTS
from treespec.backends.nvidia.regions import LEAST_HEADROOM
from treespec.backends.nvidia.registry import SPECS
from treespec.backends.nvidia.startup.gpu_info import GpuInfo
from treespec.backends.nvidia.startup.support import suggest_backend
from treespec.bundle.schema import FloatType, Manifest
from treespec.errors import ResourceError
from treespec_trt import CudaError
from treespec_trt.driver import Device
from treespec_trt.layout import MAX_BATCH_TOKENS

OVERHEAD = 600e6  # an allowance for the CUDA context, the libraries' kernels and activations

logger = logging.getLogger(__name__)


def describe_memory_shortage(
    backend: str, manifest: Manifest, cache_type: FloatType, capacity: int, gpu: GpuInfo
) -> str | None:
    """Return sentences that name a context that would fit, if the GPU has too little free memory, or else None."""

    def needed(context: int) -> float:
        return OVERHEAD + SPECS[backend].video_memory(manifest, cache_type, context)

    if needed(capacity) <= gpu.free_memory:
        return None
    contexts = range(MAX_BATCH_TOKENS, capacity, SPARE_SLOTS)  # searched, since a ring stops growing on the way
    fitting = contexts[: bisect_right(contexts, float(gpu.free_memory), key=needed)]
    remedy = f"--context {fitting[-1]} would fit" if fitting else "No context fits; use a smaller model or precision"
    return (
        f"With a context of {capacity}, the weights and cache need about {needed(capacity) / 1e9:.1f} GB of video "
        f"memory, and the {gpu.name} has {gpu.free_memory / 1e9:.1f} GB free. {remedy}."
    )


def warn_if_nearly_full(gpu: GpuInfo) -> None:
    """Warn if the loaded model leaves little video memory.

    An estimate can be too low, and on Windows a shortage slows the model without any error.
    """
    with suppress(CudaError), closing(Device()) as device:
        if (free := device.free_memory()) < LEAST_HEADROOM:
            logger.warning(
                "The %s has only %.0f MB of video memory left. When it runs out, Windows moves parts of the model to "
                "system memory, which is far slower. Close other programs that use the GPU, or choose a smaller "
                "--context.",
                gpu.name,
                free / 1e6,
            )


def require_memory_to_build(backend: str, manifest: Manifest, part: str) -> None:
    """Raise a ResourceError if the machine has too little RAM to build the part's engine."""
    needed = SPECS[backend].build_memory(manifest, part)
    free = psutil.virtual_memory().available + psutil.swap_memory().free
    if needed > free:
        raise ResourceError(
            f"Building the engine takes about {needed / 1e9:.1f} GB of RAM, and {free / 1e9:.1f} GB are free, swap "
            f"included. Close other programs, add swap, or do without an engine. {suggest_backend(manifest)}"
        )
