"""How a sequence's KV caches lie in video memory: in groups of layers that have the same sizes."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from treespec.backends.ring import find_ring
from treespec.bundle.schema import FloatType, Manifest
from treespec.core.layers import KvShape
from treespec_trt.cache import CacheShape
from treespec_trt.driver import aligned, blocks_for
from treespec_trt.layout import MAX_BATCH_TOKENS

SPARE_SLOTS = 128  # room in the KV cache for the most padding that a batch can have


def slots_for(capacity: int) -> int:
    """Return the slots to allocate for a KV cache of this capacity.

    The number is rounded up, so that nearby capacities share an engine and even the smallest has room for the check of
    the logits.
    """
    return blocks_for(max(capacity, MAX_BATCH_TOKENS), SPARE_SLOTS) * SPARE_SLOTS + SPARE_SLOTS


class CacheGroup(NamedTuple):
    """Those KV caches of one part that have the same sizes. One launch commits or copies them all."""

    part: str
    indices: list[int]  # each layer's `DecoderSpec.cache_index`
    shape: CacheShape
    offset: int  # in bytes, from the start of the region

    def tensors(self) -> Iterator[tuple[str, int]]:
        """Yield the name of each layer's keys and values, without `past_` or `present_`, and their offset."""
        names = [f"{kind}.{self.part}{index}" for index in self.indices for kind in ("keys", "values")]
        return ((name, self.offset + place * self.shape.tensor_size) for place, name in enumerate(names))


class CacheLayout:
    """The groups of all parts. Most models have one for each part, and Gemma's assistant has none."""

    def __init__(self, manifest: Manifest, capacity: int, cache_type: FloatType, has_rings: bool) -> None:
        """Without `has_rings`, sliding layers keep the whole context, as all others do."""
        self.slots, self.itemsize = slots_for(capacity), 2 if cache_type == "fp16" else 4
        self.ring = find_ring(manifest, self.slots) if has_rings else None  # padding may wrap, even if no token does
        self.groups: list[CacheGroup] = []
        self.size = 0  # in bytes
        for part in manifest.parts:
            by_sizes = defaultdict[KvShape, list[int]](list)
            for index, sizes in enumerate(manifest.kv_shapes(part)):
                by_sizes[sizes if self.ring else sizes._replace(ring=0)].append(index)
            for sizes, indices in by_sizes.items():
                slots = sizes.ring or self.slots
                shape = CacheShape(len(indices), sizes.kv_heads, slots, sizes.head_dim, self.itemsize, sizes.ring)
                self.groups.append(CacheGroup(part, indices, shape, self.size))
                self.size += aligned(shape.size)
