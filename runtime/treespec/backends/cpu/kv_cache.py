"""A KV cache in host memory. The two sets of CPU operators lay it out differently, so each has a subclass."""

from typing import Any, Self

from numpy.typing import NDArray

from treespec.backends.kv_cache import KVCache


class CpuKVCache(KVCache):
    graph_inputs: dict[str, NDArray[Any]]  # views of the cache, by the names under which the graphs take them

    def first_slots(self, count: int) -> list[NDArray[Any]]:
        """Return views of the first `count` slots in all layers. They may include a few more slots."""
        raise NotImplementedError

    def has_overflowed(self, count: int) -> bool:
        """Tell whether a key or value in the first `count` slots was too large for the cache's type."""
        return False

    def overwrite(self, count: int, value: float) -> None:
        """Set every key and value in the first `count` slots."""
        for slots in self.first_slots(count):
            slots[...] = value

    def fill(self, length: int) -> None:
        super().fill(length)
        # The system maps all untouched pages to one page of zeros, which would be unrealistically quick to read.
        self.overwrite(length, 0.01)

    def _copy_slots(self, source: Self, count: int) -> None:
        for own, other in zip(self.first_slots(count), source.first_slots(count), strict=True):
            own[...] = other
