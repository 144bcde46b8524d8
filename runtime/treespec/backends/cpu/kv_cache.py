"""A KV cache in host memory. The two sets of CPU operators lay it out differently, so each has a subclass."""

import sys
from collections.abc import Sequence
from typing import Any, Self

from numpy.typing import NDArray

from treespec.backends.cpu.recurrent_state import RecurrentState
from treespec.backends.kv_cache import SLOT_BLOCK, KVCache
from treespec.utils.arrays import Floats

# Memory that is mapped but never written costs nothing on most systems. But Windows counts it against its commit limit,
# which a few caches for the whole context would exhaust. So there a cache starts small, and grows by copying itself.
_FIRST_SLOTS = 512 if sys.platform == "win32" else sys.maxsize


class CpuKVCache(KVCache):
    slots_per_index = 1  # how many slots one index along the arrays' last axis but one holds
    graph_inputs: dict[str, NDArray[Any]]  # views of the cache, by the names under which the graphs take them

    def __init__(self, capacity: int, max_slots: int, state: RecurrentState | None) -> None:
        super().__init__(capacity, state.nbytes if state else 0)
        self.state = state
        self._max_slots, self._used_slots = max_slots, 0  # the second counts those that have ever been written
        self.slots = min(_FIRST_SLOTS, max_slots)  # that are allocated
        self._adopt(self._allocate(self.slots))
        self._token_bytes = sum(array.nbytes // array.shape[-2] for array in self._arrays) // self.slots_per_index

    @property
    def token_bytes(self) -> int:
        return self._token_bytes

    @property
    def nbytes(self) -> int:
        slots = -(-self._used_slots // SLOT_BLOCK) * SLOT_BLOCK
        return slots * self._token_bytes + (self.state.nbytes if self.state else 0)

    def reserve(self, count: int) -> None:
        if min(count, self._max_slots) > self.slots:
            old, slots = self._view(0, self._used_slots), min(2 * count, self._max_slots)
            self._adopt(self._allocate(slots))
            self.slots = slots
            self._write(0, self._used_slots, old)

    def occupy(self, count: int) -> None:
        """Make room for the first `count` slots, which are about to be written."""
        if count > self._used_slots:
            self.reserve(count)
            self._used_slots = count

    def read_slots(self, start: int, end: int) -> list[NDArray[Any]]:
        return [slots.copy() for slots in self._view(start, end)]

    def append_slots(self, tokens: list[int], slots: Sequence[NDArray[Any]]) -> None:
        self.occupy(end := len(self.tokens) + len(tokens))
        self._write(len(self.tokens), end, slots)
        self.tokens += tokens

    def replay(self) -> None:
        """Bring any recurrent state up to date with the last commit. A replay that is cut short spoils it."""
        if self.state and self.state.accepted:
            with self._emptied_on_failure():
                self.state.replay()

    def reserve_log(self, rows: int, pending: int) -> None:
        """Make room in the logs for `rows` uncommitted tokens, of which the first `pending` are there already."""
        if self.state and rows > self.state.rows:
            self.replay()
            self.state.reserve(rows, pending)

    def read_state(self) -> Floats:
        assert self.state
        self.replay()
        return self.state.read()

    def write_state(self, state: Floats | None) -> None:
        assert self.state
        self.state.write(state)

    def free_log(self) -> None:
        if self.state:
            self.replay()
            self.state.free_logs()

    def has_overflowed(self, count: int) -> bool:
        """Tell whether a key or value in the first `count` slots was too large for the cache's type."""
        return False

    def overwrite(self, count: int, value: float) -> None:
        """Set every key and value in the first `count` slots."""
        self.occupy(count)
        for slots in self._view(0, count):
            slots[...] = value

    def fill(self, length: int) -> None:
        super().fill(length)
        # The system maps all untouched pages to one page of zeros, which would be unrealistically quick to read.
        self.overwrite(length, 0.01)

    def _compact(self, path: Sequence[int]) -> None:
        self._move_slots(path)
        if self.state:
            self.state.commit(path)

    def _move_slots(self, path: Sequence[int]) -> None:
        """Move the keys and values of these pending tokens to the slots that follow the committed ones."""
        raise NotImplementedError

    def _copy_slots(self, source: Self, count: int) -> None:
        self.occupy(count)
        self._write(0, count, source._view(0, count))

    def _view(self, start: int, end: int) -> list[NDArray[Any]]:
        """Return views of these slots in all layers. They may include a few more slots."""
        step = self.slots_per_index
        return [array[..., start // step : -(-end // step), :] for array in self._arrays]

    def _write(self, start: int, end: int, slots: Sequence[NDArray[Any]]) -> None:
        for own, other in zip(self._view(start, end), slots, strict=True):
            own[...] = other

    def _allocate(self, slots: int) -> list[NDArray[Any]]:
        """Return an array of zeros for each part of the model, with the slots along its last axis but one."""
        raise NotImplementedError

    def _adopt(self, arrays: list[NDArray[Any]]) -> None:
        """Take these arrays into use. Each subclass also sets `graph_inputs`."""
        self._arrays = arrays
