"""The video memory that holds KV caches, and the copies into it, out of it and within it.

A *region* has room for one cache at full capacity, with all its parts and any recurrent state. The first region is
allocated with the model, and the graphs are bound to its addresses. Any region is known by its offset in bytes from
that one.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from treespec.backends.nvidia.buffers import Buffers, Tensor
from treespec.backends.nvidia.cache_layout import CacheGroup, CacheLayout
from treespec.backends.nvidia.recurrent_state import RecurrentStates
from treespec.backends.nvidia.transfer import Transfer
from treespec.bundle.schema import DRAFTER
from treespec_trt import CudaOutOfMemoryError
from treespec_trt.cache import CacheKernels
from treespec_trt.driver import Device
from treespec_trt.layout import MAX_SEQUENCES

FIRST_REGION = 0
LEAST_HEADROOM = 300e6  # the video memory that should stay free. Windows slows down when it runs out

# A range of a cache's slots in host memory. For each of some groups, it has [planes, slots, bytes of a slot].
HostSlots = list[NDArray[np.uint8]]


class Regions:
    """Allocates regions as they are needed, and copies ranges of their slots."""

    def __init__(self, device: Device, caches: CacheLayout, buffers: Buffers, max_batch_tokens: int) -> None:
        """Take over the first region, which `buffers` has allocated."""
        self.device, self.ring, self.groups, self._start = device, caches.ring, caches.groups, buffers.region
        self.whole_groups = [group for group in self.groups if not group.shape.ring]
        self.ring_groups = [group for group in self.groups if group.shape.ring]
        self.kernels = [CacheKernels(group.shape, device, max_batch_tokens) for group in self.groups]
        layout, self._size = buffers.state_layout, buffers.region_size
        pitches = [*map(_pitch, self.groups), *(each.pitch for each in (layout.state | layout.logs).values())]
        self._transfer = Transfer(device, max(pitches), self._size)
        self.states = RecurrentStates(device, layout, buffers.state, self._transfer) if layout.size else None
        self.offsets, self.limit = [FIRST_REGION], 1

    def allow_more(self) -> None:
        """Raise the limit on regions, once the model is loaded. Half of the free memory is left to other models."""
        free = self.device.free_memory()
        self.limit = min(1 + int(max(min(free / 2, free - LEAST_HEADROOM), 0) // self._size), MAX_SEQUENCES)

    def add(self) -> bool:
        """Allocate one more region if possible. If others have taken the memory since the load, lower the limit."""
        if len(self.offsets) < self.limit and self.device.free_memory() >= self._size + LEAST_HEADROOM:
            with suppress(CudaOutOfMemoryError):
                self.offsets.append(self.device.allocate(self._size) - self._start)
                return True
        self.limit = len(self.offsets)
        return False

    def enqueue_commit(self, inputs: Mapping[str, Tensor], sequences: int = 1) -> None:
        """Start what the last commit of each of a pass's sequences left to do: its moves, and its replay."""
        spans = inputs["spans"].address if "spans" in inputs else 0
        for group, kernels in zip(self.groups, self.kernels, strict=True):
            kernels.compact(self._start + group.offset, inputs["moves"].address, spans, sequences)
        if self.states:
            self.states.enqueue_replay(inputs["path"].address, spans, sequences)

    def zero(self, region: int) -> None:
        self.device.zero(self._start + region, self._size)

    def zero_drafter(self, region: int) -> None:
        """Start zeroing all that a drafter's forward pass writes."""
        for group in self.groups:
            if group.part == DRAFTER:
                self.device.zero(self._address(region, group, 0), group.shape.size)
        if self.states:
            self.states.zero_hidden_log(region)

    def copy(self, region: int, source_region: int, count: int) -> None:
        """Start copying the first `count` slots to another region, or all of a ring that has fewer."""
        for group, kernels in zip(self.groups, self.kernels, strict=True) if count else ():
            addresses = self._address(region, group, 0), self._address(source_region, group, 0)
            kernels.copy_slots(*addresses, min(count, group.shape.slots))

    def move_slot(self, region: int, destination: int, source: int) -> None:
        """Start copying one slot within a region."""
        for group, kernels in zip(self.groups, self.kernels, strict=True):
            kernels.copy_slots(self._address(region, group, destination), self._address(region, group, source), 1)

    def download(self, region: int, groups: Sequence[CacheGroup], start: int, end: int) -> HostSlots:
        """Download a range of these groups' memory, as far as each has it."""
        slots = [np.empty(host_shape(group, min(end, group.shape.slots) - start), np.uint8) for group in groups]
        for group, planes in zip(groups, slots, strict=True):
            self._transfer.download(planes, self._address(region, group, start), _pitch(group))
        return slots

    def upload(self, region: int, groups: Sequence[CacheGroup], start: int, slots: Sequence[NDArray[np.uint8]]) -> None:
        for group, planes in zip(groups, slots, strict=True):
            self._transfer.upload(self._address(region, group, start), _pitch(group), planes)

    def _address(self, region: int, group: CacheGroup, slot: int) -> int:
        return self._start + region + group.offset + slot % group.shape.slots * group.shape.slot_size


def host_shape(group: CacheGroup, count: int) -> tuple[int, int, int]:
    """Return the shape of a group's array in the `HostSlots` for `count` slots."""
    return group.shape.planes, count, group.shape.slot_size


def _pitch(group: CacheGroup) -> int:
    """Return the bytes from one plane to the next."""
    return group.shape.slots * group.shape.slot_size
