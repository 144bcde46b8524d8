"""A GPU graph's inputs and outputs, at addresses that never change. docs/bundle.md lists them."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from treespec.backends import DRAFT_LOGITS, TOP_LOGITS
from treespec.bundle import DRAFTER, TARGET, BlockDrafter, FloatType, Manifest, Shape
from treespec.lattice import CHILDREN, LANES
from treespec_trt.cache import CacheShape
from treespec_trt.driver import Device, aligned, blocks_for
from treespec_trt.layout import LAYOUT_WORDS, MASK_WORDS, MOVES_WORDS, REACH

TREE_BUCKETS = (1, 4, 8, 16, 32, 64, 128)
BUCKETS = (*TREE_BUCKETS, REACH)  # a pass is padded to the next of these, each of which has a CUDA graph
MASKS = {TARGET: ("mask", "window_mask"), DRAFTER: (f"{DRAFTER}mask",)}

SPARE_SLOTS = 128  # for the most padding that a pass can have

_ROWS = -1  # in a shape


def buckets_for(manifest: Manifest) -> tuple[int, ...]:
    """A diffusion model refines a whole canvas at once. It has no engine, whose sizes would be fixed."""
    return (*BUCKETS, 384, 512, 640) if manifest.diffusion else BUCKETS


def cache_shape(shape: Shape, capacity: int, cache_type: FloatType) -> CacheShape:
    return CacheShape(
        shape.layers, shape.kv_heads, slots_for(capacity), shape.head_dim, 2 if cache_type == "fp16" else 4
    )


def slots_for(capacity: int) -> int:
    """Nearby capacities share an engine, and the smallest has room for the check."""
    return blocks_for(max(capacity, REACH), SPARE_SLOTS) * SPARE_SLOTS + SPARE_SLOTS


@dataclass(frozen=True)
class Tensor:
    address: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class Buffers:
    """`host` holds pinned twins of what the host writes and reads. Those with rows have the largest bucket's."""

    def __init__(
        self, device: Device, manifest: Manifest, caches: Mapping[str, CacheShape], names: Collection[str]
    ) -> None:
        """`caches` has each part's, and `names` are the graphs' inputs and outputs."""
        self._device, self._reach = device, buckets_for(manifest)[-1]
        further = self._reach - REACH
        self._tensors: dict[str, Tensor] = {}
        self.host: dict[str, NDArray[Any]] = {}
        self._stage_inputs(
            layout=(np.int32, LAYOUT_WORDS + further),
            moves=(np.int32, MOVES_WORDS + further),
            first_slot=(np.int64, 1),
            used_slots=(np.int64, 1),
            temperature=(np.float32, 1),
            search=(np.int32, 3),
            positions=(np.int32, _ROWS),
            visible=(np.int32, _ROWS, MASK_WORDS + further // 32),
            embeddings=(np.float32, _ROWS, manifest.shape.hidden),  # last, so that a copy can end with its rows
        )
        self._results: dict[str, list[str]] = {part: [] for part in caches}  # that each pass copies to the host
        self._add_scores(TARGET, _ROWS, manifest.text.token_count, TOP_LOGITS)
        if manifest.block_drafter:
            self._add_drafter(manifest.block_drafter)
        self.groups = {part: shape.heads // shape.kv_heads for part, shape in manifest.parts.items()}
        self.masks = {part: [name for name in MASKS[part] if name in names] for part in caches}
        self.caches = {part: self._add_cache(part, cache) for part, cache in caches.items()}

    def _add_scores(self, part: str, rows: int, tokens: int, top: int) -> None:
        top = min(top, tokens)
        self._add_result(part, f"{part}top_ids", np.int32, 1, rows, top)
        self._add_result(part, f"{part}top_logits", np.float32, 1, rows, top)
        self._add_result(part, f"{part}log_totals", np.float32, 1, rows, 1)
        self._allocate(f"{part}logits", np.float32, 1, rows, tokens)
        self.host[f"{part}logits"] = self._device.pinned((tokens,), np.float32)  # one row, on request

    def _add_drafter(self, drafter: BlockDrafter) -> None:
        self._add_scores(DRAFTER, drafter.depth, drafter.shape.vocab, DRAFT_LOGITS)
        self._allocate(f"{DRAFTER}hidden", np.float32, 1, drafter.depth, drafter.shape.hidden)
        self.host[f"{DRAFTER}hidden"] = self._device.pinned((drafter.depth, drafter.shape.hidden), np.float32)
        if drafter.correction != "none":
            self._add_result(DRAFTER, "lattice.ids", np.int32, drafter.depth, LANES, CHILDREN)
            self._add_result(DRAFTER, "lattice.log_probs", np.float32, drafter.depth, LANES, CHILDREN)
            self._add_result(DRAFTER, "lattice.chosen", np.int32, drafter.depth, LANES)
            self._add_result(DRAFTER, "lattice.scores", np.float32, drafter.depth, LANES)

    def _add_result(self, part: str, name: str, dtype: DTypeLike, *shape: int) -> None:
        self._allocate(name, dtype, *shape)
        self.host[name] = self._device.pinned(_with_rows(shape if "lattice" in name else shape[1:], self._reach), dtype)
        self._results[part].append(name)

    def _add_cache(self, part: str, cache: CacheShape) -> int:
        dtype, address = np.dtype(f"f{cache.itemsize}"), self._device.allocate(cache.size)
        for name in self.masks[part]:
            self._allocate(name, dtype, 1, 1, _ROWS * self.groups[part], cache.slots)
        for index in range(2 * cache.layers):
            # One address for a layer's past and present makes attention write in place.
            name = f"{'values' if index % 2 else 'keys'}.{part}{index // 2}"
            tensor = Tensor(
                address + index * cache.tensor_size, dtype, (1, cache.kv_heads, cache.slots, cache.head_dim)
            )
            self._tensors[f"past_{name}"] = self._tensors[f"present_{name}"] = tensor
        return address

    def _stage_inputs(self, **inputs: tuple[Any, ...]) -> None:
        """They share one block on each side, so that one copy carries them all."""
        sizes = [
            math.prod(_with_rows(shape, self._reach)) * np.dtype(dtype).itemsize for dtype, *shape in inputs.values()
        ]
        total, offset = sum(map(aligned, sizes)), 0
        self._staged, self._staged_address = self._device.pinned((total,), np.uint8), self._device.allocate(total)
        for (name, (dtype, *shape)), size in zip(inputs.items(), sizes, strict=True):
            self.host[name] = self._staged[offset : offset + size].view(dtype).reshape(_with_rows(shape, self._reach))
            batch = [1] if name == "embeddings" else []
            self._tensors[name] = Tensor(self._staged_address + offset, np.dtype(dtype), (*batch, *shape))
            offset += aligned(size)

    def _allocate(self, name: str, dtype: DTypeLike, *shape: int) -> None:
        address = self._device.allocate(math.prod(_with_rows(shape, self._reach)) * np.dtype(dtype).itemsize)
        self._tensors[name] = Tensor(address, np.dtype(dtype), shape)

    def address(self, name: str) -> int:
        return self._tensors[name].address

    def tensors(self, rows: int) -> dict[str, Tensor]:
        return {name: Tensor(it.address, it.dtype, _with_rows(it.shape, rows)) for name, it in self._tensors.items()}

    def upload_inputs(self, rows: int) -> None:
        size = self.address("embeddings") - self._staged_address + self.host["embeddings"][:rows].nbytes
        self._device.upload(self._staged_address, self._staged[:size])

    def download_results(self, part: str, rows: int) -> None:
        for name in self._results[part]:
            self._device.download(self.host[name][:rows], self.address(name))

    def fetch(self, name: str, index: int = 0) -> NDArray[np.float32]:
        """The piece at that index of an output that stays on the device."""
        piece = self.host[name]
        self._device.download(piece, self.address(name) + index * piece.nbytes)
        self._device.synchronize()
        return piece.copy()


def _with_rows(shape: Collection[int], rows: int) -> tuple[int, ...]:
    return tuple(size * rows // _ROWS if size < 0 else size for size in shape)
