"""KV caches on a GPU.

A cache is *resident* while it has a region of video memory. When a forward pass needs a region and no more can be
allocated, the cache that was used longest ago is swapped out to host memory. Any recurrent state goes with it.
"""

import itertools
import math
import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from treespec.backends.kv_cache import KVCache
from treespec.backends.nvidia.cache_layout import CacheGroup
from treespec.backends.nvidia.cuda_errors import wrap_cuda_errors
from treespec.backends.nvidia.recurrent_state import HostState
from treespec.backends.nvidia.reduced_head import GpuReducedHead
from treespec.backends.nvidia.regions import FIRST_REGION, HostSlots, Regions, host_shape
from treespec.backends.reduced_head import LazyReducedHead
from treespec.errors import BackendError
from treespec.utils.arrays import Floats
from treespec_trt.layout import Move, moves_for

_MAX_WASTE = 1 / 8  # of a swapped-out cache's slots, against those that it uses. Freeing them costs a copy of the rest


class GpuKVCache(KVCache):
    def __init__(self, capacity: int, swapper: "CacheSwapper") -> None:
        super().__init__(capacity, swapper.state_bytes, swapper.regions.ring, swapper.has_linear_layers)
        self._swapper = swapper
        self.region: int | None = None  # while it is resident
        self.last_use = 0  # in the swapper's count of uses
        self.swapped: HostSlots = []  # while it is not, for all groups. This may be empty if the cache is
        # The recurrent state while it is not in the region. It is uploaded when the cache is next brought in.
        self.host_state = HostState() if self.state_bytes else None
        # What the last `commit` left to do on the device: the slots to move, and the rows of the log to replay. The
        # cache's next pass begins with both, so that they cost no launch of their own.
        self.moves: list[Move] = []
        self.accepted: list[int] = []
        self.reduced_head = LazyReducedHead[GpuReducedHead]()

    @property
    def used_slots(self) -> int:
        return len(self.tokens) + len(self.pending_tokens)

    @property
    def token_bytes(self) -> int:
        return self._swapper.token_bytes

    @property
    def nbytes(self) -> int:
        held = sum(slots.nbytes for slots in self.swapped) + self.state_bytes
        return max(super().nbytes, held) + (self.host_state.log_bytes if self.host_state else 0)

    def commit(self, path: Sequence[int]) -> None:
        super().commit(path)
        if self.swapped:
            self._trim()

    def truncate(self, length: int) -> int:
        length = super().truncate(length)
        if self.swapped:
            self._trim()
        return length

    def read_slots(self, start: int, end: int) -> list[NDArray[Any]]:
        assert 0 <= start <= end <= len(self.tokens)
        return self._swapper.read(self, self._swapper.regions.whole_groups, start, end)

    def append_slots(self, tokens: list[int], slots: Sequence[NDArray[Any]]) -> None:
        """Append them on the device, since a cache is restored in order to be used. That makes it resident."""
        assert not self.pending_tokens and len(self.tokens) + len(tokens) <= self.capacity
        groups = self._swapper.regions.whole_groups
        expected = [(np.dtype(np.uint8), host_shape(group, len(tokens))) for group in groups]
        if [(each.dtype, each.shape) for each in slots] != expected:
            raise self._swapper.misfit_error()
        self._swapper.bring_in(self)
        self._swapper.write(self, groups, len(self.tokens), slots)
        self.tokens += tokens

    def read_ring(self, start: int, end: int) -> NDArray[Any]:
        assert self.ring
        groups, pieces = self._swapper.regions.ring_groups, self.ring.pieces(start, end)
        return np.concatenate([slots.ravel() for piece in pieces for slots in self._swapper.read(self, groups, *piece)])

    def write_ring(self, start: int, end: int, numbers: NDArray[Any]) -> None:
        assert self.ring and end <= len(self.tokens)
        if numbers.dtype != np.uint8 or numbers.shape != ((end - start) * self.ring.token_bytes,):
            raise self._swapper.misfit_error()
        groups = self._swapper.regions.ring_groups
        for first, last in self.ring.pieces(start, end):
            shapes = [host_shape(group, last - first) for group in groups]
            *arrays, numbers = np.split(numbers, np.cumsum([*map(math.prod, shapes)]))
            self._swapper.write(self, groups, first, [*map(np.reshape, arrays, shapes)])

    def read_state(self) -> Floats:
        if self.host_state is None or self.accepted:
            return self._swapper.read_state(self)
        numbers = self.host_state.numbers
        return np.zeros(self.state_bytes // 4, np.float32) if numbers is None else numbers.copy()

    def write_state(self, state: Floats | None) -> None:
        if state is not None:
            if state.dtype != np.float32 or state.shape != (self.state_bytes // 4,):
                raise BackendError("The stored recurrent state does not fit this model.")
            state = state.copy() if state.flags.writeable else state  # a checkpoint never changes
        self.host_state, self.accepted = HostState(state), []

    def free_log(self) -> None:
        if self.host_state and not self.accepted:
            self.host_state = HostState(self.host_state.numbers)

    def _compact(self, path: Sequence[int]) -> None:
        if self.state_bytes:
            self.accepted = list(path)
        moves = moves_for(len(self.tokens), path)
        if self.region is not None:
            self.moves = moves
        for group, slots in zip(self._swapper.regions.groups, self.swapped, strict=False) if moves else ():
            destinations, sources = np.transpose(moves) % group.shape.slots
            slots[:, destinations] = slots[:, sources]

    def _copy_slots(self, source: Self, count: int) -> None:
        self._swapper.copy(self, source, count)

    def _trim(self) -> None:
        """Free the host memory of slots that are no longer used, if there are many."""
        if max(slots.shape[1] for slots in self.swapped) > (1 + _MAX_WASTE) * self.used_slots:
            self.swapped = [slots[:, : self.used_slots].copy() for slots in self.swapped]


class CacheSwapper:
    """Decides which cache is in which region, and moves caches between the regions and the host.

    A cache changes its place only after its slots have been copied. So an error or Ctrl-C harms no cache that was only
    making room for another.
    """

    def __init__(self, backend: str, regions: Regions, has_linear_layers: bool) -> None:
        self._backend, self._is_closed, self.regions = backend, False, regions
        self.token_bytes = sum(group.shape.planes * group.shape.slot_size for group in regions.whole_groups)
        self.has_linear_layers = has_linear_layers
        self.state_bytes = regions.states.state_bytes if regions.states else 0
        # By region. Weak, so that a cache that nobody holds any more is never saved.
        self._residents = weakref.WeakValueDictionary[int, GpuKVCache]()
        self._uses = itertools.count(1)

    def reserve(self, count: int) -> bool:
        """Tell whether `count` caches can be resident together, allocating regions for them if necessary."""
        if len(self.regions.offsets) < count:
            with self._on_device():
                while len(self.regions.offsets) < count and self.regions.add():
                    pass
        return len(self.regions.offsets) >= count

    def bring_in(self, cache: GpuKVCache, beside: Collection[GpuKVCache] = ()) -> None:
        """Make a cache resident and the most recently used, without swapping out any of `beside`."""
        if cache.region is not None:
            cache.last_use = next(self._uses)
        elif not cache.swapped and FIRST_REGION not in self._residents:  # a lone conversation needs no driver call
            self._attach(cache, FIRST_REGION)
        else:
            with self._on_device():
                region = self._vacate(beside)
                assert region is not None
                self._move(cache, region)
        self._upload_state(cache)

    def bring_to_first_region(self, cache: GpuKVCache) -> None:
        """Put a cache where the graphs are bound. The one that is there goes to another region, or else to the host."""
        if cache.region is None and FIRST_REGION not in self._residents:
            self.bring_in(cache)  # which takes the first vacant region
        if cache.region != FIRST_REGION:
            with self._on_device():
                if other := self._residents.get(FIRST_REGION):
                    self._move(other, self._vacate(beside=(cache, other)))
                self._move(cache, FIRST_REGION)
        self._upload_state(cache)

    def copy(self, cache: GpuKVCache, source: GpuKVCache, count: int) -> None:
        """Give an empty cache the first `count` slots of `source`. They stay on the device if they are there."""
        self._detach(cache)
        if cache.state_bytes and cache.host_state is None:  # the zeros that it had in its region
            cache.write_state(None)
        if source.region is None or not count:
            cache.swapped = [slots[:, :count].copy() for slots in source.swapped]
            return
        with self._on_device():
            self._finish_moves(source)
            if (region := self._vacate(beside=[source])) is not None:
                self.regions.copy(region, source.region, count)
            else:  # the only region has the slots already, so it changes hands
                region = source.region
                self._move(source, None)
            self._attach(cache, region)

    def read(self, cache: GpuKVCache, groups: Sequence[CacheGroup], start: int, end: int) -> HostSlots:
        """Return copies of a range of these groups' memory, wherever the cache is."""
        if cache.swapped:
            return [cache.swapped[self.regions.groups.index(group)][:, start:end].copy() for group in groups]
        self.bring_in(cache)
        assert cache.region is not None
        with self._on_device():
            self._finish_moves(cache)
            return self.regions.download(cache.region, groups, start, end)

    def write(self, cache: GpuKVCache, groups: Sequence[CacheGroup], start: int, slots: Sequence[NDArray[Any]]) -> None:
        """Overwrite these groups' memory from `start` on. A cache on the host must have those slots already."""
        if cache.swapped:
            for group, planes in zip(groups, slots, strict=True):
                cache.swapped[self.regions.groups.index(group)][:, start : start + planes.shape[1]] = planes
            return
        self.bring_in(cache)
        assert cache.region is not None
        with self._on_device():
            self._finish_moves(cache)
            self.regions.upload(cache.region, groups, start, slots)

    def misfit_error(self) -> BackendError:
        """Return the error for stored slots of another size, whose copy could overrun the region."""
        return BackendError(f"The stored keys and values do not fit this model on the {self._backend} backend.")

    def read_state(self, cache: GpuKVCache) -> Floats:
        """Download a cache's recurrent state, after its last commit."""
        self.bring_in(cache)
        assert cache.region is not None and self.regions.states
        with self._on_device():
            self._finish_replay(cache)
            numbers = self.regions.states.download(cache.region, 0).numbers
        assert numbers is not None
        return numbers

    def erase(self, caches: Collection[GpuKVCache]) -> None:
        """Empty these resident caches and zero their regions, where even unused slots and log rows must be finite."""
        for cache in caches:
            cache.truncate(0)
            cache.moves = []
        with self._on_device():
            for cache in caches:
                assert cache.region is not None
                self.regions.zero(cache.region)
            self.regions.device.synchronize()

    def close(self) -> None:
        """Empty the resident caches, since their memory is about to be freed."""
        self._is_closed = True
        for cache in list(self._residents.values()):
            cache.truncate(0)
            self._detach(cache)

    def _vacate(self, beside: Collection[GpuKVCache]) -> int | None:
        """Return a region that no cache has, or None if the caches in `beside` have all that there can be."""
        for region in self.regions.offsets:
            if region not in self._residents:
                return region
        if self.regions.add():
            return self.regions.offsets[-1]
        for region, cache in sorted(self._residents.items(), key=lambda resident: resident[1].last_use):
            if cache not in beside:
                self._move(cache, None)
                return region
        return None

    def _move(self, cache: GpuKVCache, region: int | None) -> None:
        """Move a cache to a vacant region, or a resident one to the host if `region` is None."""
        self._finish_moves(cache)
        self._move_state(cache, region)
        if region is None:
            assert cache.region is not None
            swapped = self.regions.download(cache.region, self.regions.groups, 0, cache.used_slots)
            self._detach(cache)
            cache.swapped = swapped
            return
        if cache.region is not None:
            self.regions.copy(region, cache.region, cache.used_slots)
        elif cache.swapped:
            self.regions.upload(
                region, self.regions.groups, 0, [slots[:, : cache.used_slots] for slots in cache.swapped]
            )
        self._attach(cache, region)

    def _move_state(self, cache: GpuKVCache, region: int | None) -> None:
        """Copy a recurrent state that is in the cache's region, with its pending tokens' log, as `_move` says."""
        if (states := self.regions.states) and cache.host_state is None:
            assert cache.region is not None
            self._finish_replay(cache)
            if region is None:
                cache.host_state = states.download(cache.region, len(cache.pending_tokens))
            else:
                states.copy(region, cache.region, len(cache.pending_tokens))

    def _upload_state(self, cache: GpuKVCache) -> None:
        if cache.host_state:
            assert cache.region is not None and self.regions.states
            with self._on_device():
                self.regions.states.upload(cache.region, cache.host_state)
            cache.host_state = None

    def _finish_replay(self, cache: GpuKVCache) -> None:
        """Run the replay that was left for the cache's next pass."""
        if cache.accepted:
            assert cache.region is not None and self.regions.states
            path = self.regions.states.upload_path(cache.accepted)
            try:
                self.regions.states.enqueue_replay(path, region=cache.region)
                cache.accepted = []
            except BaseException:  # it is unknown whether the replay was launched, and a second one would be wrong
                cache.truncate(0)
                raise

    def _finish_moves(self, cache: GpuKVCache) -> None:
        """Make the moves that were left for the cache's next pass."""
        while cache.moves:
            assert cache.region is not None
            self.regions.move_slot(cache.region, *cache.moves[0])
            del cache.moves[0]

    def _attach(self, cache: GpuKVCache, region: int) -> None:
        self._detach(cache)
        cache.region, cache.swapped, self._residents[region] = region, [], cache
        cache.last_use = next(self._uses)

    def _detach(self, cache: GpuKVCache) -> None:
        if cache.region is not None:
            del self._residents[cache.region]
        cache.region, cache.moves = None, []

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        if self._is_closed:
            raise BackendError(f"The {self._backend} backend is closed.")
        with wrap_cuda_errors(self._backend):
            self.regions.device.activate()
            yield
