"""Lending KV caches to sequences, so that each starts from the longest prefix that has been computed already."""

from collections.abc import Callable, Sequence
from typing import Generic, Protocol, Self, TypeVar

from treespec.core.tree import shared_length


class PooledCache(Protocol):
    """What the pool needs of a `KVCache`, or of a wrapper around one."""

    @property
    def tokens(self) -> list[int]: ...

    def copy_prefix(self, source: Self, length: int) -> None: ...


Cache = TypeVar("Cache", bound=PooledCache)


class CachePool(Generic[Cache]):
    """Gives each running sequence a cache of its own, and keeps one finished sequence's cache for the next request."""

    def __init__(self, new_cache: Callable[[], Cache]) -> None:
        self._new_cache = new_cache
        self.caches: list[Cache] = []  # those in use and the idle one, in the order in which they were last lent
        self._idle: Cache | None = None

    def acquire(self, prompt: Sequence[int]) -> Cache:
        """Lend a cache that begins with as much of `prompt` as any cache does. It may hold other tokens after that."""
        cache = self._idle or self._new_cache()
        if in_use := [each for each in self.caches if each is not cache]:
            best = max([cache, *in_use], key=lambda each: shared_length(each.tokens, prompt))
            if best is not cache:
                cache.copy_prefix(best, shared_length(best.tokens, prompt))
        self.caches, self._idle = [*in_use, cache], None
        return cache

    def release(self, cache: Cache) -> None:
        """Take a cache back. If there is an idle one already, whichever was lent earlier is dropped."""
        if self._idle:
            older, cache = sorted([self._idle, cache], key=self.caches.index)
            self.caches.remove(older)
        self._idle = cache

    def clear(self) -> None:
        """Drop all caches, so that no later sequence reuses their text. None may be in use."""
        self.caches, self._idle = [], None
