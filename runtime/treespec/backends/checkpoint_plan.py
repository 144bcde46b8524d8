"""Choosing where a request saves checkpoints.

A recurrent state can be read only between two passes. So a checkpoint within a chunk costs a further pass over all
weights, and is planned only if it is far enough from the one before it.

A ring's window can be read until it is overwritten. So its points are only pinned, and the cache saves those that it is
about to lose.
"""

from treespec.backends.checkpoints import Priority
from treespec.backends.kv_cache import KVCache
from treespec.core.boundaries import Boundaries

# The fewest tokens that a checkpoint must save over the one before it.
_MIN_GAP = {Priority.NEEDED: 16, Priority.SHARED: 32, Priority.SPARE: 128}
_RAW_TAIL = 16  # this much of a raw prompt's end may be a header, which the client's own template will rewrite
_DISTANCES = (8192, 1024, 128)  # from a prompt's end. Near each, the end of a chunk is saved, which costs no pass


class CheckpointPlan:
    """The checkpoints that one request has yet to save. A cache that can always be rewound gets none."""

    def __init__(self, cache: KVCache, length: int, boundaries: Boundaries, branch: int, chunk: int) -> None:
        """Plan for a prompt of `length` tokens, of which the cache holds a prefix.

        The prompt parts from another conversation after `branch` tokens. `chunk` is the backend's `prefill_chunk`.
        """
        self._cache, self._planned, self._thinking_end = cache, set[int](), boundaries.thinking_end
        if not cache.uses_checkpoints:
            return
        start = len(cache.tokens)
        replies = boundaries.replies or (max(length - _RAW_TAIL, min(start, length - 1)),)
        pins = dict.fromkeys((boundaries.system, branch), Priority.SHARED) | dict.fromkeys(replies, Priority.NEEDED)
        cache.checkpoints.pins = pins
        if cache.ring:
            # For another question about a long text. Copying a window costs little beside computing a ring's tokens.
            point = length - _DISTANCES[-1]
            if point - max([self._at_or_before(point), *(pin for pin in pins if pin <= point)]) >= cache.ring.slots:
                pins[point] = Priority.SPARE
            return
        for point, priority in sorted((dict.fromkeys(boundaries.turns, Priority.SPARE) | pins).items()):
            self._add(point, _MIN_GAP[priority])
        for distance in _DISTANCES:
            cut = max(start, self._at_or_before(length - distance))
            self._add(cut + (length - distance - cut) // chunk * chunk, max(distance, 2 * chunk))
        self.save_if_due()

    def limit_chunk(self, size: int) -> int:
        """Return how many of the next `size` tokens one pass may take."""
        start = len(self._cache.tokens)
        return min([size, *(point - start for point in self._planned if point > start)])

    def save_if_due(self) -> None:
        """Save a checkpoint if one is planned after the committed tokens."""
        if (length := len(self._cache.tokens)) in self._planned:
            self._planned.remove(length)
            self._cache.save_checkpoint()

    def save_if_thinking_ends(self, tokens: list[int]) -> None:
        """Save a checkpoint before the commit of a round that has sampled these tokens, if they end a long thought."""
        length = len(self._cache.tokens)
        if self._thinking_end in tokens and length - self._at_or_before(length) >= _MIN_GAP[Priority.SHARED]:
            if self._cache.is_recurrent:
                self._cache.save_checkpoint()
            elif self._cache.ring:
                self._cache.checkpoints.pins.setdefault(length, Priority.SPARE)

    def share(self, length: int) -> int:
        """Plan for another cache to copy `length` tokens, which are more than this has. Return how many it will get."""
        if self._cache.ring:
            self._cache.checkpoints.pins.setdefault(length, Priority.SHARED)
        if not self._cache.is_recurrent:
            return length
        self._add(length, _MIN_GAP[Priority.SHARED])
        self._cache.checkpoints.pins.setdefault(point := self._at_or_before(length), Priority.SHARED)
        return point

    def _add(self, point: int, min_gap: int) -> None:
        if point >= len(self._cache.tokens) and point - self._at_or_before(point) >= min_gap:
            self._planned.add(point)

    def _at_or_before(self, length: int) -> int:
        """Return the last checkpoint within `length` tokens, whether saved or planned."""
        return max([self._cache.checkpoints.at_or_before(length), *(each for each in self._planned if each <= length)])
