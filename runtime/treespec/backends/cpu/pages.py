"""Memory straight from the system, which takes it back as soon as the array is gone."""

import contextlib
import math
import mmap
import sys
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from treespec.errors import TreespecError


def cache_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """It costs nothing until it is used. NumPy's own would ask for huge pages, each of which spans a whole head."""
    size = np.dtype(dtype).itemsize * math.prod(shape)
    refusal = f"There is no room for a cache of {size / 1e9:.1f} GB. Choose a smaller context."
    return np.frombuffer(_mapped(size, "MADV_NOHUGEPAGE", refusal), dtype).reshape(shape)


def streamed_bytes(size: int) -> NDArray[np.uint8]:
    """For what every pass reads from end to end."""
    refusal = f"There is no room for {size / 1e9:.1f} GB of weights. Close other programs, or choose a smaller model."
    return np.frombuffer(_mapped(max(size, 1), "MADV_HUGEPAGE", refusal), np.uint8)


def _mapped(size: int, advice: str, refusal: str) -> mmap.mmap:
    try:
        memory = mmap.mmap(-1, size) if sys.platform == "win32" else mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise TreespecError(refusal) from None
    if sys.platform != "win32" and hasattr(mmap, advice):
        with contextlib.suppress(OSError):  # a kernel without huge pages
            memory.madvise(getattr(mmap, advice))
    return memory
