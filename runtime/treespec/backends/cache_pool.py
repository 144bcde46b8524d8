"""Lending KV caches to sequences, and keeping those of finished ones, so that no prefix is computed twice."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, Self, TypeGuard, TypeVar

from treespec.backends.checkpoints import Checkpoints, Priority
from treespec.backends.kv_cache import KVCache
from treespec.core.tree import shared_length
from treespec.errors import ResourceError

MAX_CACHES = 64  # however small they are
_GROWTH = 64  # the tokens by which a cache in use may grow before the pool next looks, so they are counted in advance
_REPLY_ROOM = 256  # a sequence joins others only if this many tokens are left over, or it would soon have to leave
# A template may end a prompt with a few tokens that it drops once the reply is history, such as empty thinking. The
# prompts of two conversations differ sooner, since a message's end and the assistant's header take more than this.
_MAX_DROPPED = 4


class PooledCache(Protocol):
    """What the pool needs of a `KVCache`, or of a wrapper around one."""

    @property
    def tokens(self) -> list[int]: ...

    @property
    def nbytes(self) -> int: ...

    @property
    def uses_checkpoints(self) -> bool: ...

    @property
    def checkpoints(self) -> Checkpoints: ...

    def bytes_for(self, length: int) -> int: ...

    def checkpoint_bytes(self, length: int) -> int: ...

    def restorable(self, length: int) -> int: ...

    def reserve(self, count: int) -> None: ...

    def copy_prefix(self, source: Self, length: int) -> None: ...


Cache = TypeVar("Cache", bound=PooledCache)
Stored = TypeVar("Stored", contravariant=True)


class Store(Protocol[Stored]):
    """Where a pool also keeps prefixes, beyond its memory. `PrefixStore` has the details."""

    def restore(self, cache: Stored, prompt: Sequence[int], recomputed: int = 0) -> None: ...

    def save_new(self, cache: Stored) -> None: ...

    def save(self, cache: Stored) -> None: ...

    def clear(self) -> None: ...


@dataclass(eq=False)
class _Entry(Generic[Cache]):
    cache: Cache
    prompt_length: int = 0  # of the sequence that has it, or last had it
    is_in_use: bool = True

    @property
    def nbytes(self) -> int:
        """Its memory apart from checkpoints. While it is in use, that includes what it is about to need."""
        cache = self.cache
        return max(cache.nbytes, cache.bytes_for(self._expected_length)) if self.is_in_use else cache.nbytes

    @property
    def running_bytes(self) -> int:
        """The memory that it cannot do without while it is in use, with the checkpoints for its next request."""
        count = max(len(self.cache.checkpoints.lengths(Priority.NEEDED)), 1)
        return self.nbytes + count * self.cache.checkpoint_bytes(self._expected_length)

    @property
    def _expected_length(self) -> int:
        return max(len(self.cache.tokens), self.prompt_length) + _GROWTH

    def is_covered_by(self, other: Self) -> bool:
        """Tell whether another cache begins with all of its tokens, and can go back to wherever it is likely to."""
        cache, tokens = self.cache, self.cache.tokens
        pins = (pin for pin, priority in cache.checkpoints.pins.items() if priority >= Priority.SHARED)
        return shared_length(tokens, other.cache.tokens) == len(tokens) and all(
            other.cache.restorable(length) == length
            for length in (len(tokens), *cache.checkpoints.lengths(Priority.SHARED), *map(cache.restorable, pins))
        )

    def is_continued_by(self, prompt: Sequence[int], shared: int) -> bool:
        """Tell whether it is idle and this prompt, which begins with `shared` of its tokens, is of its conversation.

        Whatever else it holds is then a reply that has been rewritten or is being written again, and may be lost.
        """
        earlier = self.prompt_length
        dropped = min(_MAX_DROPPED, earlier // 8) if len(prompt) > earlier else 0
        return not self.is_in_use and shared >= min(earlier - dropped, len(self.cache.tokens))


class CachePool(Generic[Cache]):
    """Gives each running sequence a cache of its own, and keeps idle caches within a limit on memory.

    The least recently used go first. A single cache may exceed the limit, so that one conversation always works.
    Checkpoints count too, and most of them can go without their cache.
    """

    def __init__(self, new_cache: Callable[[], Cache]) -> None:
        self.new_cache = new_cache
        self.limit: float = math.inf  # in bytes, for idle caches and those in use together
        self.store: Store[Cache] | None = None
        self._entries: list[_Entry[Cache]] = []  # in the order in which they were last lent or given back

    @property
    def caches(self) -> list[Cache]:
        return [entry.cache for entry in self._entries]

    @property
    def nbytes(self) -> int:
        """The memory of all caches. Any thread may ask."""
        caches = self.caches
        return sum(cache.nbytes for cache in caches) + _checkpoint_bytes(caches)

    def has_room_for(self, tokens: int) -> bool:
        """Tell whether a further sequence of this length fits beside those that are running."""
        if not (in_use := self._in_use()):
            return True
        cache, length = in_use[0].cache, tokens + _REPLY_ROOM
        needed = cache.bytes_for(length) + cache.checkpoint_bytes(length)
        return sum(entry.running_bytes for entry in in_use) + needed <= self.limit

    def is_overfull(self) -> bool:
        """Tell whether the running sequences have outgrown the limit, so that one must give its cache back."""
        return len(in_use := self._in_use()) > 1 and sum(entry.running_bytes for entry in in_use) > self.limit

    def find_branch(self, prompt: Sequence[int]) -> int:
        """Return where `prompt` parts from other conversations, for a checkpoint there. It is 0 if none is needed."""
        entries = (entry for entry in self._entries if entry.cache.uses_checkpoints)
        matches = ((shared_length(entry.cache.tokens, prompt), entry) for entry in entries)
        branch = max((shared for shared, entry in matches if not entry.is_continued_by(prompt, shared)), default=0)
        return min(branch, len(prompt) - 1)

    def acquire(self, prompt: Sequence[int], recomputed: int = 0) -> Cache:
        """Lend a cache that begins with as much of `prompt` as any cache can restore. Other tokens may follow that.

        The caller will compute the last `recomputed` tokens in any case, so a recurrent state must not include them.
        """
        reusable = prompt[: max(len(prompt) - recomputed, 0)]
        shared, is_continued, best = self._find_best(prompt, len(reusable))
        entry = best if best and is_continued else self._branch_from(best, shared, len(prompt))
        entry.cache.reserve(len(prompt) + _REPLY_ROOM)
        if _uses_checkpoints(entry.cache):  # now, while the checkpoint is certain to be there
            entry.cache.truncate(shared_length(entry.cache.tokens, reusable))
        if self.store:
            self.store.restore(entry.cache, prompt, recomputed)
        entry.prompt_length, entry.is_in_use = len(prompt), True
        self._entries = [*(other for other in self._entries if other is not entry), entry]
        self._evict()
        return entry.cache

    def update(self) -> None:
        """Follow the growth of the caches in use: evict idle ones to make room, and store the new tokens."""
        if self.is_overfull():  # a prefill's log is large, and costs less to make again than a sequence's place
            for entry in self._in_use():
                if _has_state(entry.cache) and not entry.cache.pending_tokens:
                    entry.cache.free_log()
        self._evict()
        if self.store:
            for entry in self._in_use():
                self.store.save_new(entry.cache)

    def release(self, cache: Cache) -> None:
        """Take a cache back. Of two idle caches of which one can restore all that the other can, only that is kept."""
        (kept,) = (entry for entry in self._entries if entry.cache is cache)
        kept.is_in_use = False
        if _has_state(cache):
            cache.truncate(len(cache.tokens))
            cache.free_log()
        dropped = []
        for other in self._entries:
            if not (other.is_in_use or other.cache is cache):
                shorter, longer = sorted([other, kept], key=lambda entry: len(entry.cache.tokens))
                if shorter.is_covered_by(longer):
                    dropped.append(shorter)
                    kept = longer
        self._entries = [*(entry for entry in self._entries if entry is not kept and entry not in dropped), kept]
        if self.store:
            self.store.save(cache)
        self._evict()

    def drop_lent(self) -> None:
        """Forget the caches that are in use, which the caller knows will never be given back."""
        self._entries = [entry for entry in self._entries if not entry.is_in_use]

    def clear(self) -> None:
        """Drop all caches, so that no later sequence reuses their text. None may be in use, and the store stays."""
        self._entries = []

    def _in_use(self) -> list[_Entry[Cache]]:
        return [entry for entry in self._entries if entry.is_in_use]

    def _find_best(self, prompt: Sequence[int], limit: int) -> tuple[int, bool, _Entry[Cache] | None]:
        """Return the longest restorable prefix within `limit`, whether the prompt may take it over, and its entry."""
        matches = ((shared_length(entry.cache.tokens, prompt), entry) for entry in reversed(self._entries))
        ranked = (
            (entry.cache.restorable(min(shared, limit)), entry.is_continued_by(prompt, shared), entry)
            for shared, entry in matches
        )
        return max(ranked, key=lambda match: match[:2], default=(0, False, None))

    def _branch_from(self, source: _Entry[Cache] | None, shared: int, prompt_length: int) -> _Entry[Cache]:
        """Make room for another conversation, and return an entry that has the source's first `shared` tokens."""
        bytes_for = source.cache.bytes_for if source else lambda _: 0
        evicted = self._evict(bytes_for(prompt_length + _GROWTH), 1, source if shared else None)
        # Using an evicted cache again saves the page faults of new memory, but must not waste much of it.
        largest = bytes_for(2 * (prompt_length + _REPLY_ROOM))
        evicted = [entry for entry in evicted if entry.nbytes <= largest]
        if source and source in evicted:
            return source
        entry = evicted.pop() if evicted else self._new_entry()
        evicted.clear()  # their memory is freed before more is taken
        entry.cache.reserve(prompt_length + _REPLY_ROOM)
        if source and shared and entry is not source:
            entry.cache.copy_prefix(source.cache, shared)
        return entry

    def _new_entry(self) -> _Entry[Cache]:
        """Make an entry. If the system has no room for one, take the least recently used that is idle."""
        try:
            return _Entry(self.new_cache())
        except ResourceError:
            if not (idle := [entry for entry in self._entries if not entry.is_in_use]):
                raise
            return idle[0]

    def _evict(
        self, further_bytes: int = 0, further_caches: int = 0, source: _Entry[Cache] | None = None
    ) -> list[_Entry[Cache]]:
        """Drop checkpoints and idle caches until the rest fit with this much more, and return those caches.

        The spare checkpoints of all but the latest conversation go first, then the idle caches, and then the other
        checkpoints that are not needed. `source` keeps its checkpoints, since one is about to be copied.
        """
        room = self.limit - further_bytes
        self._drop_checkpoints([entry for entry in self._entries[:-1] if entry is not source], Priority.SPARE, room)
        evicted: list[_Entry[Cache]] = []
        for entry in [entry for entry in self._entries if not entry.is_in_use]:
            count = len(self._entries) + further_caches
            if count == 1 or (self._total_bytes() <= room and count <= MAX_CACHES):
                break
            self._entries.remove(entry)
            evicted.append(entry)
        for priority in (Priority.SPARE, Priority.SHARED):
            self._drop_checkpoints([entry for entry in self._entries if entry is not source], priority, room)
        return evicted

    def _drop_checkpoints(self, entries: list[_Entry[Cache]], most: Priority, room: float) -> None:
        for checkpoints in (entry.cache.checkpoints for entry in entries):
            while checkpoints.states:
                if self._total_bytes() <= room:
                    return
                if not checkpoints.drop_one(most):
                    break

    def _total_bytes(self) -> int:
        return sum(entry.nbytes for entry in self._entries) + _checkpoint_bytes(self.caches)


def _uses_checkpoints(cache: PooledCache) -> TypeGuard[KVCache]:
    return isinstance(cache, KVCache) and cache.uses_checkpoints


def _has_state(cache: PooledCache) -> TypeGuard[KVCache]:
    return isinstance(cache, KVCache) and cache.state_bytes > 0


def _checkpoint_bytes(caches: Iterable[PooledCache]) -> int:
    """Return the memory of these caches' checkpoints. One that several share counts once."""
    return sum({id(state): state.nbytes for cache in caches for state in cache.checkpoints.states.values()}.values())
