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
from treespec.backends.nvidia.recurrent_state import RecurrentStates
from treespec.backends.nvidia.transfer import Transfer
from treespec.bundle.schema import DRAFTER
from treespec_trt import CudaOutOfMemoryError
from treespec_trt.cache import CacheKernels, CacheShape
from treespec_trt.driver import Device
from treespec_trt.layout import MAX_SEQUENCES

FIRST_REGION = 0
LEAST_HEADROOM = 300e6  # the video memory that should stay free. Windows slows down when it runs out

# A range of a cache's slots in host memory. For each part, it has [planes, slots, bytes of a slot].
HostSlots = list[NDArray[np.uint8]]


class Regions:
    """Allocates regions as they are needed, and copies ranges of their slots."""

    def __init__(
        self, device: Device, shapes: Mapping[str, CacheShape], buffers: Buffers, kernels: Mapping[str, CacheKernels]
    ) -> None:
        """Take over the first region, which `buffers` has allocated."""
        self.device, self.shapes, self._addresses, self._kernels = device, shapes, buffers.caches, kernels
        layout, self._size = buffers.state_layout, buffers.region_size
        pitches = [*map(_pitch, shapes.values()), *(each.pitch for each in (layout.state | layout.logs).values())]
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
                self.offsets.append(self.device.allocate(self._size) - min(self._addresses.values()))
                return True
        self.limit = len(self.offsets)
        return False

    def enqueue_commit(self, inputs: Mapping[str, Tensor], sequences: int = 1) -> None:
        """Start what the last commit of each of a pass's sequences left to do: its moves, and its replay."""
        spans = inputs["spans"].address if "spans" in inputs else 0
        for part, kernels in self._kernels.items():
            kernels.compact(self._addresses[part], inputs["moves"].address, spans, sequences)
        if self.states:
            self.states.enqueue_replay(inputs["path"].address, spans, sequences)

    def zero(self, region: int) -> None:
        self.device.zero(min(self._addresses.values()) + region, self._size)

    def zero_drafter(self, region: int) -> None:
        """Start zeroing all that a drafter's forward pass writes."""
        self.device.zero(self._address(region, DRAFTER, 0), self.shapes[DRAFTER].size)
        if self.states:
            self.states.zero_hidden_log(region)

    def copy(self, region: int, slot: int, source_region: int, source_slot: int, count: int) -> None:
        """Start copying `count` slots on the device."""
        for part, kernels in self._kernels.items() if count else ():
            kernels.copy_slots(
                self._address(region, part, slot), self._address(source_region, part, source_slot), count
            )

    def host_shapes(self, count: int) -> list[tuple[int, int, int]]:
        """Return the shapes of the `HostSlots` for `count` slots."""
        return [(shape.planes, count, shape.slot_size) for shape in self.shapes.values()]

    def download(self, region: int, start: int, end: int) -> HostSlots:
        slots = [np.empty(shape, np.uint8) for shape in self.host_shapes(end - start)]
        for (part, shape), planes in zip(self.shapes.items(), slots, strict=True):
            self._transfer.download(planes, self._address(region, part, start), _pitch(shape))
        return slots

    def upload(self, region: int, start: int, slots: Sequence[NDArray[np.uint8]]) -> None:
        for (part, shape), planes in zip(self.shapes.items(), slots, strict=True):
            self._transfer.upload(self._address(region, part, start), _pitch(shape), planes)

    def _address(self, region: int, part: str, slot: int) -> int:
        return self._addresses[part] + region + slot * self.shapes[part].slot_size


def _pitch(shape: CacheShape) -> int:
    """Return the bytes from one plane to the next."""
    return shape.slots * shape.slot_size
