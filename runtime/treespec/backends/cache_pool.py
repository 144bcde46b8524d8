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
    """Gives each running sequence a cache of its own, and keeps the last one that was released for the next request."""

    def __init__(self, new_cache: Callable[[], Cache]) -> None:
        self._new_cache = new_cache
        self.idle: Cache | None = None
        self._in_use: list[Cache] = []

    def acquire(self, prompt: Sequence[int]) -> Cache:
        """Lend a cache that begins with as much of `prompt` as any cache does. It may hold other tokens after that."""
        cache, self.idle = self.idle or self._new_cache(), None
        if self._in_use:
            best = max([cache, *self._in_use], key=lambda each: shared_length(each.tokens, prompt))
            if best is not cache:
                cache.copy_prefix(best, shared_length(best.tokens, prompt))
        self._in_use.append(cache)
        return cache

    def release(self, cache: Cache) -> None:
        """Take a cache back. It replaces the idle one, unless it was lent before `clear`."""
        if cache in self._in_use:
            self._in_use.remove(cache)
            self.idle = cache

    def clear(self) -> None:
        """Forget all cached text, so that no later sequence reuses any of it."""
        self.idle, self._in_use = None, []
