"""KV caches on a GPU.

CUDA graphs fix the cache's addresses, so the device holds one sequence's keys and values at a time. When a forward
pass is given another cache, the resident one is swapped out to host memory, and that one is swapped in.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from treespec.backends.kv_cache import KVCache
from treespec.backends.nvidia.reduced_head import GpuReducedHead
from treespec.backends.reduced_head import LazyReducedHead
from treespec_trt.cache import CacheShape
from treespec_trt.driver import Device
from treespec_trt.layout import Words, write_moves

# One part's slots in host memory: [layers * 2, kv_heads, slots, bytes of a head].
HostSlots = NDArray[np.uint8]


class GpuKVCache(KVCache):
    def __init__(self, capacity: int, swap_out: Callable[[], None]) -> None:
        """`swap_out` makes the backend move whichever cache is resident to the host."""
        super().__init__(capacity)
        self._swap_out = swap_out
        self.moves: Words | None = None  # while it is resident: the pinned input that asks the device to move slots
        self.swapped: dict[str, HostSlots] = {}  # while it is not: its slots, by part
        self.reduced_head = LazyReducedHead[GpuReducedHead]()

    def _compact(self, path: Sequence[int]) -> None:
        start = len(self.tokens)
        if self.moves is not None:  # the next forward pass begins with the moves, so they cost no launch of their own
            write_moves(self.moves, start, path)
            return
        for slots in self.swapped.values():
            slots[:, :, start : start + len(path)] = slots[:, :, [start + index for index in path]]

    def _copy_slots(self, source: Self, count: int) -> None:
        self._swap_out()
        self.swapped = {part: slots[:, :, :count].copy() for part, slots in source.swapped.items()}


class CacheSwapper:
    """Copies caches between host memory and the device's one allocation for each part."""

    def __init__(
        self, device: Device, addresses: Mapping[str, int], shapes: Mapping[str, CacheShape], moves: Words
    ) -> None:
        self._device, self._addresses, self._shapes, self._moves = device, addresses, shapes, moves
        # Weak, so that a cache that nobody holds any more is overwritten without being saved.
        self.resident: Callable[[], GpuKVCache | None] = lambda: None

    def swap_out(self) -> None:
        """Save the resident cache, if there is one. The device must have made the moves that it asked for."""
        if (cache := self.resident()) is None:
            return
        count, swapped = len(cache.tokens) + len(cache.pending_tokens), {}
        for part, shape in self._shapes.items() if count else ():
            slots = np.empty((2 * shape.layers, shape.kv_heads, count, shape.head_dim * shape.itemsize), np.uint8)
            for tensor, pinned, addresses in self._staged(part, slots):
                for head, address in zip(pinned, addresses, strict=True):
                    self._device.download(head, address)
                self._device.synchronize()
                tensor[...] = pinned
            swapped[part] = slots
        self.detach()
        cache.swapped = swapped

    def swap_in(self, cache: GpuKVCache) -> None:
        """Make this cache the resident one, overwriting what the device holds."""
        for part, slots in cache.swapped.items():
            if used := len(cache.tokens) + len(cache.pending_tokens):
                for tensor, pinned, addresses in self._staged(part, slots[:, :, :used]):
                    pinned[...] = tensor
                    for head, address in zip(pinned, addresses, strict=True):
                        self._device.upload(address, head)
                    self._device.synchronize()
        cache.moves, cache.swapped, self.resident = self._moves, {}, weakref.ref(cache)

    def detach(self) -> None:
        """End the resident cache's use of the device, without saving its slots."""
        if cache := self.resident():
            cache.moves = None
        self.resident = lambda: None

    def _staged(self, part: str, slots: HostSlots) -> Iterator[tuple[HostSlots, HostSlots, range]]:
        """Yield each layer's keys and then its values, with pinned memory of their shape and each head's address.

        One tensor is copied at a time, since pinning memory for a whole cache would take longer than the copies.
        """
        shape, address = self._shapes[part], self._addresses[part]
        self._device.activate()
        with self._device.temporary():
            pinned = self._device.allocate_pinned(slots.shape[1:], np.uint8)
            for index, tensor in enumerate(slots):
                start = address + index * shape.tensor_size
                yield tensor, pinned, range(start, start + shape.tensor_size, shape.tensor_size // shape.kv_heads)
