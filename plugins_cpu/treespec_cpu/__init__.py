"""CPU kernels that make a forward pass over a small tree cheap. They run as programs, or as ONNX Runtime operators.

`pip install` compiles them from source/. docs/internals/cpu.md describes them.
"""

import ctypes
from collections.abc import Sequence
from functools import cache
from itertools import count, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from treespec_cpu.library import library_path
from treespec_cpu.program import RecurrentState

DOMAIN = "treespec.cpu"
SOURCE = Path(__file__).with_name("source") / "operators.cpp"
PANEL, BLOCK, TILE, MAX_HEAD_DIM, MAX_SLOTS = 32, 64, 32, 512, 1 << 19  # these must match source/jobs.h
MAX_CONV_KERNEL, STATE_DIM_STEP = 8, 16  # these too. A recurrent state's two sizes are multiples of the second
MAX_PER_LAYER_WIDTH, ACTIVATIONS = 1024, ("silu", "gelu", "swiglu_oai")  # and these
MAX_LANES = 16  # the floats in the widest vector of any ISA variant
MAX_EXPERTS = 1024  # must match source/experts.h


class BlockFormat(NamedTuple):
    """How a packed matrix is quantized."""

    bits: int
    block: int = BLOCK  # the inputs that share a scale, and any minimum
    has_minima: bool = False
    is_mxfp4: bool = False

    @property
    def scale_type(self) -> np.dtype[Any]:
        return np.dtype(np.uint8 if self.is_mxfp4 else np.float16)

    def packed_shape(self, outputs: int, inputs: int) -> tuple[int, int, int]:
        """Return the shape of a packed matrix: [panels of outputs, blocks of inputs, bytes]."""
        header = self.scale_type.itemsize * (1 + self.has_minima)
        return -(-outputs // PANEL), inputs // self.block, PANEL * (self.block * self.bits // 8 + header)


# The formats that the kernels are compiled for, in the order of source/jobs.h.
FORMATS = (
    BlockFormat(8),
    *(BlockFormat(4, block, minima) for block in (BLOCK, 32) for minima in (False, True)),
    BlockFormat(4, 32, is_mxfp4=True),
)


class Library:
    """The compiled operators, loaded through ctypes. ONNX Runtime loads the same file from `path`."""

    def __init__(self, path: Path) -> None:
        self.path, self.functions = path, ctypes.CDLL(str(path))
        self.functions.kernels_name.restype = ctypes.c_char_p
        self.functions.stalled_seconds.restype = ctypes.c_double
        for name in ("pack", "compact_cache", "replay", "serve", "dismiss"):
            getattr(self.functions, name).restype = None
        self.functions.pack.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 3, *[ctypes.c_int] * 3, ctypes.c_void_p]
        names = takewhile(lambda name: name is not None, map(self.functions.kernels_name, count()))
        # The ISA variants that this CPU can run, fastest first. Each name maps to the value that selects the variant in
        # an operator's `kernels` input.
        self.kernels: dict[str, int] = {name.decode(): index for index, name in enumerate(names) if name}

    def pack(
        self,
        block_format: BlockFormat,
        packed: NDArray[np.uint8],
        integers: NDArray[np.uint8],
        scales: NDArray[Any],
        minima: NDArray[np.float16] | None = None,
    ) -> None:
        """Rearrange a bundle's matrix into `packed`, in the layout that the kernels read.

        `integers` is [outputs, inputs * bits / 8], as the bundle stores it. `scales` and any `minima` are
        [outputs, scales per output].
        """
        outputs, inputs = len(integers), integers.shape[1] * 8 // block_format.bits
        inputs_per_scale, rest = divmod(inputs, scales.shape[1])
        shape = block_format.packed_shape(outputs, inputs)
        if rest or inputs_per_scale % block_format.block or len(scales) != outputs:
            raise ValueError(f"scales {scales.shape} do not fit a matrix of {outputs} by {inputs} in {block_format}")
        if (None if minima is None else minima.shape) != (scales.shape if block_format.has_minima else None):
            raise ValueError(f"the minima do not fit scales {scales.shape} in {block_format}")
        if packed.shape != shape:
            raise ValueError(f"the packed matrix must be {shape}, not {packed.shape}")
        arrays: list[tuple[NDArray[Any] | None, DTypeLike]]
        arrays = [(integers, np.uint8), (scales, block_format.scale_type), (minima, np.float16), (packed, np.uint8)]
        if not all(array is None or (array.flags.c_contiguous and array.dtype == dtype) for array, dtype in arrays):
            raise ValueError("the arrays must be contiguous, in uint8 apart from any minima and scales in float16")
        *sources, destination = (None if array is None else array.ctypes.data for array, _ in arrays)
        self.functions.pack(FORMATS.index(block_format), *sources, outputs, inputs, inputs_per_scale, destination)

    def compact_cache(self, cache: NDArray[np.float16], start: int, path: Sequence[int]) -> None:
        """Move each slot `start + path[index]` to `start + index`. `cache` is all layers, each of `cache_shape`."""
        layers, _, kv_heads, tiles, numbers = cache.shape
        assert max(path) < tiles * TILE
        address, sources = ctypes.c_void_p(cache.ctypes.data), (ctypes.c_int32 * len(path))(*path)
        self.functions.compact_cache(address, layers, kv_heads, tiles, numbers // TILE, start, sources, len(path))

    def replay(self, variant: int, state: RecurrentState, layers: int) -> None:
        """Apply the state's accepted tokens to those of its `layers` that lack them."""
        self.functions.replay(variant, ctypes.byref(state), layers)


@cache
def load_library() -> Library | None:
    """Load the operators, or return None if the install could not build them or they cannot be loaded."""
    try:
        return Library(library_path(SOURCE))
    except OSError:
        return None


def copy_outputs(source: NDArray[np.uint8], outputs: Sequence[int], destination: NDArray[np.uint8], first: int) -> None:
    """Copy some outputs' weights from one packed matrix to another, where they become the outputs from `first` on.

    The two have the same format, without minima.
    """

    def split(packed: NDArray[np.uint8]) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return views of the scales [panels, blocks, 2, 16] and of the words [panels, blocks, 2, 16, steps]."""
        scales, words = packed[..., : 2 * PANEL].view(np.uint16), packed[..., 2 * PANEL :].view(np.uint32)
        return scales.reshape(*packed.shape[:2], 2, 16), words.reshape(*packed.shape[:2], 2, -1, 16).swapaxes(3, 4)

    at, to = np.array(outputs), first + np.arange(len(outputs))
    for read, written in zip(split(source), split(destination), strict=True):
        written[to // PANEL, :, to // 16 % 2, to % 16] = read[at // PANEL, :, at // 16 % 2, at % 16]


def cache_shape(kv_heads: int, head_dim: int, slots: int) -> tuple[int, int, int, int]:
    """Return the shape of one layer's fp16 KV cache: [keys or values, kv_heads, tiles of slots, numbers]."""
    return 2, kv_heads, -(-slots // TILE), -(-head_dim // TILE) * TILE * TILE
