"""The packed weights, the KV cache and the attention masks that treespec's own CPU operators take."""

import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treespec.backends.cpu.executor import PassInputs
from treespec.backends.cpu.kv_cache import CacheLayout, CpuKVCache, Stack
from treespec.backends.cpu.pages import allocate_cache, allocate_weights
from treespec.backends.cpu.recurrent_state import RecurrentState, new_native_state
from treespec.backends.cpu.reduced_head import CpuReducedHead
from treespec.backends.reduced_head import LazyReducedHead
from treespec.backends.ring import find_ring
from treespec.bundle.manifest import NATIVE, WEIGHTS, Bundle
from treespec.bundle.schema import Manifest, StoredTensor
from treespec.errors import TreespecError
from treespec_cpu import BLOCK, PANEL, TILE, BlockFormat, Library, cache_shape, load_library

KERNELS_VARIABLE = "TREESPEC_CPU_KERNELS"
STOCK = "onnxruntime"

_PIECE_BYTES = 1 << 19  # how much of a matrix is read and packed at a time


def choose_kernels() -> tuple[str, str]:
    """Name the fastest kernels for this machine. The second value is the reason, if the choice is another one."""
    library, asked = load_library(), os.environ.get(KERNELS_VARIABLE, "").strip()
    choices = [*(library.kernels if library else ()), STOCK]
    if asked and asked not in choices:
        raise TreespecError(f"{KERNELS_VARIABLE} is {asked!r}. On this machine it can be {', '.join(choices)}.")
    if asked:
        return asked, f"{KERNELS_VARIABLE} asks for them"
    if library is None:
        return STOCK, "treespec's own were not built or cannot be loaded. Install treespec again"
    return (
        (STOCK, "this processor has neither AVX2 nor NEON's dot product") if choices[0] == "plain" else (choices[0], "")
    )


def kernels_for(manifest: Manifest) -> str:
    """Name the kernels that will run this bundle. They are STOCK if it has no graph for treespec's operators."""
    kernels, _ = choose_kernels()
    return kernels if manifest.native_matrices is not None else STOCK


class NativeOperators:
    variant = NATIVE

    def __init__(self, bundle: Bundle, kernels: str, threads: int) -> None:
        library = load_library()
        assert library
        self.library: Path | None = library.path
        self._library, self._manifest = library, bundle.manifest
        self.matrices, self.variant_index = _pack(library, bundle, threads), library.kernels[kernels]
        self.constant_inputs = {f"packed.{name}": matrix for name, matrix in self.matrices.items()}
        self.constant_inputs["kernels"] = np.array([self.variant_index], np.int32)

    def new_cache(self, capacity: int, slots: int) -> CpuKVCache:
        state = None
        if self._manifest.state_shapes:
            state = new_native_state(self._manifest, self._library, self.variant_index)
        layout = CacheLayout.of(self._manifest, find_ring(self._manifest, capacity))
        return NativeKVCache(self._library, layout, capacity, slots, state)

    def attention_inputs(self, part: str, committed: int, batch: PassInputs) -> dict[str, NDArray[Any]]:
        layout = np.array([committed, len(batch.positions) - len(batch.tokens), *batch.positions], np.int32)
        mask, words = batch.packed_mask()
        return {"layout": layout, "visible": np.frombuffer(mask, np.int32).reshape(-1, words)}


class NativeKVCache(CpuKVCache):
    """Each stack has one float16 array: [layers, keys and values, kv_heads, tiles, TILE * padded head_dim].

    A tile holds TILE slots. Its keys are stored transposed, so one slot's key is spread over the whole tile.
    """

    slots_per_index = TILE

    def __init__(
        self, library: Library, layout: CacheLayout, capacity: int, max_slots: int, state: RecurrentState | None
    ) -> None:
        self._library = library
        self.reduced_head = LazyReducedHead[CpuReducedHead]()
        super().__init__(layout, capacity, max_slots, state)

    @property
    def nbytes(self) -> int:
        return super().nbytes + (head.nbytes if (head := self.reduced_head.head) else 0)

    def _allocate(self, stack: Stack, slots: int) -> NDArray[Any]:
        return allocate_cache((len(stack.layers), *cache_shape(stack.kv_heads, stack.head_dim, slots)), np.float16)

    def _adopt(self, layers: dict[str, list[NDArray[Any]]]) -> None:
        self.graph_inputs = {
            f"cache.{part}{index}": array for part, arrays in layers.items() for index, array in enumerate(arrays)
        }
        # [caches of all parts, 2]: the address of each, and its number of tiles
        self.table = np.array([(array.ctypes.data, array.shape[-2]) for array in self.graph_inputs.values()], np.int64)
        self.table_address = self.table.ctypes.data

    def has_overflowed(self, count: int) -> bool:
        # The attention operator stores a number that does not fit as the largest float16, and then fails the pass.
        return any((layer == np.finfo(np.float16).max).any() for slots in self._first_slots(count) for layer in slots)

    def _move_slots(self, path: Sequence[int]) -> None:
        if path and path[-1] >= len(path):
            for array in self._arrays:
                self._library.compact_cache(array, len(self.tokens), path)


def _pack(library: Library, bundle: Bundle, threads: int) -> dict[str, NDArray[Any]]:
    """Pack all matrices into one stretch of memory, in the order of their use. Every graph shares them."""
    tensors = {name: bundle.manifest.tensors[name] for name in bundle.manifest.native_matrices or ()}
    shapes = [format_of(stored).packed_shape(*stored.shape) for stored in tensors.values()]
    ends = list(accumulate(map(math.prod, shapes), initial=0))
    pieces = np.split(allocate_weights(ends[-1])[: ends[-1]], ends[1:-1])
    packed = {name: piece.reshape(shape) for name, piece, shape in zip(tensors, pieces, shapes, strict=False)}
    with ThreadPoolExecutor(threads) as pool:
        list(
            pool.map(lambda name: _pack_matrix(library, bundle.folder / WEIGHTS, tensors[name], packed[name]), tensors)
        )
    return packed


def _pack_matrix(library: Library, path: Path, stored: StoredTensor, packed: NDArray[np.uint8]) -> None:
    """Pack one matrix. The file is read instead of mapped, so that its pages do not count as this process's memory."""
    assert stored.block
    (outputs, inputs), block_format = stored.shape, format_of(stored)
    step = max(_PIECE_BYTES * 8 // (block_format.bits * inputs * PANEL), 1) * PANEL
    starts, missing = [start for start, _ in stored.extents], 0
    # These take a piece's integers, its scales, and any minima.
    buffers: list[NDArray[Any]] = [np.empty((step, inputs * block_format.bits // 8), np.uint8)]
    buffers += [np.empty((step, inputs // stored.block), block_format.scale_type) for _ in starts[1:]]
    try:
        with path.open("rb") as file:
            for first in range(0, outputs, step):
                arrays = [buffer[: outputs - first] for buffer in buffers]
                for start, array in zip(starts, arrays, strict=True):
                    file.seek(start + first * array[0].nbytes)
                    missing += array.nbytes - file.readinto(array.data)
                library.pack(block_format, packed[first // PANEL :][: step // PANEL], *arrays)
    except (OSError, ValueError) as error:
        raise TreespecError(f"Cannot read a matrix from {path} ({error}). Export the model again.") from None
    if missing:
        raise TreespecError(f"{path} is shorter than its manifest says. Export the model again.")


def format_of(stored: StoredTensor) -> BlockFormat:
    """Return the format in which a quantized matrix is packed. A scale for more than BLOCK inputs is repeated."""
    assert stored.block
    bits = 8 if stored.encoding == "int8" else 4
    return BlockFormat(bits, min(stored.block, BLOCK), stored.minima_offset is not None, stored.encoding == "mxfp4")
