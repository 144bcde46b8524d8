"""The packed weights, cache and masks of treespec's own CPU operators."""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treespec.backends.cpu.pages import cache_zeros, streamed_bytes
from treespec.bundle.manifest import WEIGHTS, Bundle, Manifest, StoredTensor
from treespec.errors import TreespecError
from treespec.utils.arrays import Bools, Ints
from treespec_cpu import PANEL, TILE, Library, cache_shape, load_library, packed_shape

KERNELS_VARIABLE = "TREESPEC_CPU_KERNELS"
STOCK = "onnxruntime"

_PIECE_BYTES = 1 << 19  # of a matrix, read and packed at a time


def choose_kernels() -> tuple[str, str]:
    """The fastest kernels for this machine, or STOCK and the reason."""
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
    kernels, _ = choose_kernels()
    return kernels if manifest.native_matrices is not None else STOCK


class NativeOperators:
    def __init__(self, bundle: Bundle, slots: int, kernels: str, threads: int, graphs: str) -> None:
        library = load_library()
        assert library
        self.graphs = graphs
        self.library: Path | None = library.path
        self._caches = {
            part: cache_zeros((shape.layers, *cache_shape(shape.kv_heads, shape.head_dim, slots)), np.float16)
            for part, shape in bundle.manifest.parts.items()
        }
        self._resident = {f"packed.{name}": matrix for name, matrix in _pack(library, bundle, threads).items()}
        self._resident["kernels"] = np.array([library.kernels[kernels]], np.int32)
        for part, cache in self._caches.items():
            self._resident |= {f"cache.{part}{layer}": array for layer, array in enumerate(cache)}

    def resident(self, name: str) -> NDArray[Any] | None:
        return self._resident.get(name)

    def attention_inputs(self, part: str, committed: int, positions: Ints, visible: Bools) -> dict[str, NDArray[Any]]:
        rows, open_slots = visible.shape
        bits = np.zeros((rows, -(-open_slots // 32) * 4), np.uint8)
        bits[:, : -(-open_slots // 8)] = np.packbits(visible, axis=1, bitorder="little")
        layout = np.concatenate([(committed, open_slots - rows), positions]).astype(np.int32)
        return {"layout": layout, "visible": bits.view(np.int32)}

    def move(self, source: int, destination: int) -> None:
        for cache in self._caches.values():
            for to, at in zip(_slot(cache, destination), _slot(cache, source), strict=True):
                to[...] = at

    def overwrite(self, count: int, value: float) -> None:
        for cache in self._caches.values():
            cache[..., : -(-count // TILE), :] = value


def _slot(cache: NDArray[Any], slot: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Its keys and its values in all layers."""
    (tile, lane), width = divmod(slot, TILE), cache.shape[-1] // TILE
    return cache[:, 0, :, tile, lane::TILE], cache[:, 1, :, tile, lane * width : (lane + 1) * width]


def _pack(library: Library, bundle: Bundle, threads: int) -> dict[str, NDArray[Any]]:
    """All the matrices in one stretch of memory, in the order of their use. Every graph shares them."""
    tensors = {name: bundle.manifest.tensors[name] for name in bundle.manifest.native_matrices or ()}
    shapes = [packed_shape(stored.shape[0], stored.shape[1], _bits(stored)) for stored in tensors.values()]
    ends = list(accumulate(map(math.prod, shapes), initial=0))
    pieces = np.split(streamed_bytes(ends[-1])[: ends[-1]], ends[1:-1])
    packed = {name: piece.reshape(shape) for name, piece, shape in zip(tensors, pieces, shapes, strict=False)}
    with ThreadPoolExecutor(threads) as pool:
        list(
            pool.map(lambda name: _pack_matrix(library, bundle.folder / WEIGHTS, tensors[name], packed[name]), tensors)
        )
    return packed


def _pack_matrix(library: Library, path: Path, stored: StoredTensor, packed: NDArray[np.uint8]) -> None:
    """The file is read and not mapped, so that its pages never count as this process's."""
    assert stored.block and stored.scales_offset is not None
    (outputs, inputs), bits = stored.shape, _bits(stored)
    step = max(_PIECE_BYTES * 8 // (bits * inputs * PANEL), 1) * PANEL
    scales, piece = (
        np.empty((outputs, inputs // stored.block), np.float16),
        np.empty((step, inputs * bits // 8), np.uint8),
    )
    try:
        with path.open("rb") as file:
            file.seek(stored.scales_offset)
            missing = scales.nbytes - file.readinto(scales.data)
            file.seek(stored.offset)
            for first in range(0, outputs, step):
                integers = piece[: outputs - first]
                missing += integers.nbytes - file.readinto(integers.data)
                library.pack(integers, scales[first : first + step], bits, packed[first // PANEL :][: step // PANEL])
    except (OSError, ValueError) as error:
        raise TreespecError(f"Cannot read a matrix from {path} ({error}). Export the model again.") from None
    if missing:
        raise TreespecError(f"{path} is shorter than its manifest says. Export the model again.")


def _bits(stored: StoredTensor) -> int:
    return 4 if stored.encoding == "int4" else 8
