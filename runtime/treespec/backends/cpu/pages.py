"""Arrays in memory that is mapped straight from the system, which gets it back as soon as the array is dropped."""

import contextlib
import math
import mmap
import sys
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from treespec.errors import ResourceError


def allocate_cache(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Allocate zeros that take memory only where they are written.

    `np.zeros` would ask for huge pages. One of those spans a whole head, so a short text would touch the whole cache.
    """
    size = np.dtype(dtype).itemsize * math.prod(shape)
    refusal = f"There is no room for a cache of {size / 1e9:.1f} GB. Choose a smaller context."
    return np.frombuffer(_map_memory(size, "MADV_NOHUGEPAGE", refusal), dtype).reshape(shape)


def allocate_weights(size: int) -> NDArray[np.uint8]:
    """Allocate bytes in huge pages, which suits the weights: every forward pass reads them from end to end."""
    refusal = f"There is no room for {size / 1e9:.1f} GB of weights. Close other programs, or choose a smaller model."
    return np.frombuffer(_map_memory(max(size, 1), "MADV_HUGEPAGE", refusal), np.uint8)


def allocate_dense(shape: tuple[int, ...], dtype: DTypeLike, purpose: str) -> NDArray[Any]:
    """Allocate zeros in huge pages, for an array that will be written all over. `purpose` names it in an error."""
    size = np.dtype(dtype).itemsize * math.prod(shape)
    refusal = f"There is no room for {purpose}, which takes {size / 1e9:.1f} GB. Close other programs."
    return np.ndarray(shape, dtype, _map_memory(max(size, 1), "MADV_HUGEPAGE", refusal))


def _map_memory(size: int, advice: str, refusal: str) -> mmap.mmap:
    try:
        memory = mmap.mmap(-1, size) if sys.platform == "win32" else mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise ResourceError(refusal) from None
    if sys.platform != "win32" and hasattr(mmap, advice):
        with contextlib.suppress(OSError):  # a kernel without huge pages
            memory.madvise(getattr(mmap, advice))
    return memory
