"""Operators for ONNX Runtime's CPU provider, shaped for trees. `pip install` compiles them from source/."""

import ctypes
from functools import cache
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treespec_cpu.library import library_path

DOMAIN = "treespec.cpu"
SOURCE = Path(__file__).with_name("source") / "operators.cpp"
PANEL, BLOCK, TILE, MOST_HEAD_DIM = 32, 64, 32, 512  # as in source/jobs.h
MOST_EXPERTS = 1024  # as in source/experts.h


class Library:
    def __init__(self, path: Path) -> None:
        self.path, self._functions = path, ctypes.CDLL(str(path))
        self._functions.kernels_name.restype = ctypes.c_char_p
        self._functions.pack.restype = None
        self._functions.pack.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int] * 3, ctypes.c_void_p]
        names = takewhile(lambda name: name is not None, map(self._functions.kernels_name, count()))
        # Those that this processor can run, the fastest first, with the value of the operators' first input.
        self.kernels: dict[str, int] = {name.decode(): index for index, name in enumerate(names) if name}

    def pack(
        self, integers: NDArray[np.uint8], scales: NDArray[np.float16], bits: int, packed: NDArray[np.uint8]
    ) -> None:
        """`integers` are [outputs, inputs * bits / 8] as a bundle stores them, and `scales` [outputs, any]."""
        outputs, inputs = len(integers), integers.shape[1] * 8 // bits
        span, rest = divmod(inputs, scales.shape[1])
        arrays: list[tuple[NDArray[Any], type]] = [(integers, np.uint8), (scales, np.float16), (packed, np.uint8)]
        if bits not in (4, 8) or rest or span % BLOCK or len(scales) != outputs:
            raise ValueError(f"scales {scales.shape} do not fit an int{bits} matrix of {outputs} by {inputs}")
        if packed.shape != packed_shape(outputs, inputs, bits):
            raise ValueError(f"the packed matrix cannot be {packed.shape}")
        if not all(array.flags.c_contiguous and array.dtype == dtype for array, dtype in arrays):
            raise ValueError("the arrays must be contiguous, and of the stored types")
        self._functions.pack(bits, integers.ctypes.data, scales.ctypes.data, outputs, inputs, span, packed.ctypes.data)


@cache
def load_library() -> Library | None:
    """None if the install could not build it, or it cannot be loaded."""
    try:
        return Library(library_path(SOURCE))
    except OSError:
        return None


def packed_shape(outputs: int, inputs: int, bits: int) -> tuple[int, int, int]:
    return -(-outputs // PANEL), inputs // BLOCK, PANEL * (BLOCK * bits // 8 + 2)


def cache_shape(kv_heads: int, head_dim: int, slots: int) -> tuple[int, int, int, int]:
    """Of one layer, in fp16."""
    return 2, kv_heads, -(-slots // TILE), -(-head_dim // TILE) * TILE * TILE
