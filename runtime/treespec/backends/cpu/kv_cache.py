"""A KV cache in host memory. The two sets of CPU operators lay it out differently, so each has a subclass."""

import sys
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from treespec.backends.cpu.recurrent_state import RecurrentState
from treespec.backends.kv_cache import SLOT_BLOCK, KVCache
from treespec.backends.ring import Ring
from treespec.bundle.schema import Manifest
from treespec.utils.arrays import Floats

# Memory that is mapped but never written costs nothing on most systems. But Windows counts it against its commit limit,
# which a few caches for the whole context would exhaust. So there a cache starts small, and grows by copying itself.
_FIRST_SLOTS = 512 if sys.platform == "win32" else sys.maxsize


class Stack(NamedTuple):
    """Layers of one part whose caches have the same sizes, and share an array."""

    part: str
    kv_heads: int
    head_dim: int
    is_ring: bool
    layers: list[int]  # their cache indices


class CacheLayout(NamedTuple):
    """What all of a backend's caches have in common."""

    manifest: Manifest
    stacks: list[Stack]
    ring: Ring | None

    @classmethod
    def of(cls, manifest: Manifest, ring: Ring | None) -> Self:
        layers: dict[tuple[str, int, int, bool], list[int]] = {}
        for part in manifest.parts:
            for index, shape in enumerate(manifest.kv_shapes(part)):
                layers.setdefault((part, shape.kv_heads, shape.head_dim, bool(ring and shape.ring)), []).append(index)
        return cls(manifest, [Stack(*key, indices) for key, indices in layers.items()], ring)


class CpuKVCache(KVCache):
    slots_per_index = 1  # how many slots one index along the arrays' last axis but one holds
    graph_inputs: dict[str, NDArray[Any]]  # views of the cache, by the names under which the graphs take them

    def __init__(self, layout: CacheLayout, capacity: int, max_slots: int, state: RecurrentState | None) -> None:
        super().__init__(capacity, state.nbytes if state else 0, layout.ring, layout.manifest.shape.linear is not None)
        self.state, self._layout = state, layout
        self._max_slots, self._used_slots = max_slots, 0  # the second counts those that have ever been written
        self._grow(min(_FIRST_SLOTS, max_slots))
        self._token_bytes = self._slot_bytes(self._whole)
        if self.ring:  # the layout may pad the heads
            self.ring = self.ring._replace(token_bytes=self._slot_bytes(self._rings))

    @property
    def token_bytes(self) -> int:
        return self._token_bytes

    @property
    def nbytes(self) -> int:
        logs = self.state.nbytes - self.state_bytes if self.state else 0
        return self.bytes_for(-(-self._used_slots // SLOT_BLOCK) * SLOT_BLOCK) + logs

    def reserve(self, count: int) -> None:
        if min(count, self._max_slots) > self.slots:
            old = self._first_slots(self._used_slots)
            self._grow(min(2 * count, self._max_slots))
            _assign(self._first_slots(self._used_slots), old)

    def occupy(self, count: int) -> None:
        """Make room for the first `count` slots, which are about to be written."""
        if count > self._used_slots:
            self.reserve(count)
            self._used_slots = count

    def read_slots(self, start: int, end: int) -> list[NDArray[Any]]:
        return [slots.copy() for slots in self._view(self._whole, start, end)]

    def append_slots(self, tokens: list[int], slots: Sequence[NDArray[Any]]) -> None:
        self.occupy(end := len(self.tokens) + len(tokens))
        _assign(self._view(self._whole, len(self.tokens), end), slots)
        self.tokens += tokens

    def read_ring(self, start: int, end: int) -> NDArray[Any]:
        views = self._ring_views(start, end)
        numbers = np.empty(sum(view.size for view in views), views[0].dtype)
        _assign(_split_like(numbers, views), views)
        return numbers

    def write_ring(self, start: int, end: int, numbers: NDArray[Any]) -> None:
        views = self._ring_views(start, end)
        _assign(views, _split_like(numbers, views))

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
        for slots in self._first_slots(count):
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
        _assign(self._first_slots(count), source._first_slots(count))

    def _first_slots(self, count: int) -> list[NDArray[Any]]:
        """Return views of wherever the first `count` slots have been written, in all layers."""
        return self._view(self._arrays, 0, count)

    def _ring_views(self, start: int, end: int) -> list[NDArray[Any]]:
        assert self.ring
        return [view for piece in self.ring.pieces(start, end) for view in self._view(self._rings, *piece)]

    def _view(self, arrays: list[NDArray[Any]], start: int, end: int) -> list[NDArray[Any]]:
        """Return views of this range, as far as each array reaches. They may include a few more slots."""
        step = self.slots_per_index
        return [array[..., start // step : -(-end // step), :] for array in arrays]

    def _slot_bytes(self, arrays: list[NDArray[Any]]) -> int:
        return sum(array.nbytes // array.shape[-2] for array in arrays) // self.slots_per_index

    def _grow(self, slots: int) -> None:
        """Replace the arrays by zeros for this many slots. So a ring has its full size before any slot wraps."""
        stacks, in_ring = self._layout.stacks, min(self.ring.slots, slots) if self.ring else 0
        self._arrays = arrays = [self._allocate(stack, in_ring if stack.is_ring else slots) for stack in stacks]
        self.slots = slots
        self._whole = [array for stack, array in zip(stacks, arrays, strict=True) if not stack.is_ring]
        self._rings = [array for stack, array in zip(stacks, arrays, strict=True) if stack.is_ring]
        layers: dict[str, dict[int, NDArray[Any]]] = {part: {} for part in self._layout.manifest.parts}
        for stack, array in zip(stacks, arrays, strict=True):
            layers[stack.part].update(zip(stack.layers, array, strict=True))
        self._adopt({part: [found[index] for index in sorted(found)] for part, found in layers.items()})

    def _allocate(self, stack: Stack, slots: int) -> NDArray[Any]:
        """Return an array of zeros, with the layers along its first axis and the slots along its last but one."""
        raise NotImplementedError

    def _adopt(self, layers: dict[str, list[NDArray[Any]]]) -> None:
        """Take new arrays into use, and set `graph_inputs`. Each part's are listed by their cache index."""
        raise NotImplementedError


def _assign(views: Sequence[NDArray[Any]], values: Sequence[NDArray[Any]]) -> None:
    for view, value in zip(views, values, strict=True):
        view[...] = value


def _split_like(numbers: NDArray[Any], views: list[NDArray[Any]]) -> list[NDArray[Any]]:
    """Return consecutive pieces of a flat array, in the shapes of `views`."""
    pieces = np.split(numbers, list(accumulate(view.size for view in views[:-1])))
    return [piece.reshape(view.shape) for piece, view in zip(pieces, views, strict=True)]
