"""A drafter's reduced output head, which scores only the frequent tokens and those of the text at hand.

A tokenizer numbers its tokens roughly by frequency, so the frequent ones are the head's first rows.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar

_MIN_FREQUENT = 16384  # or a quarter of a larger vocabulary
_ALIGNMENT = 16  # a GPU skips outputs in panels of this many. The CPU can stop at any output
_MAX_ADDED = 2048
# If more than this share of the text's last tokens are not frequent ones, it is in a language that the reduced head
# would draft badly.
_RECENT, _MAX_RARE = 48, 1 / 3


class ReducedHead:
    """Chooses the tokens to score for one sequence. Each backend has a subclass that tells its kernels of them."""

    def __init__(self, vocab: int) -> None:
        self.vocab, self.max_added = vocab, _MAX_ADDED
        self.frequent = max(_MIN_FREQUENT, vocab // 4 // _ALIGNMENT * _ALIGNMENT)
        self.added: set[int] = set()

    def add(self, tokens: Iterable[int]) -> None:
        """Have these tokens scored too. If there is no room, those that were added earlier are forgotten."""
        rare = [token for token in dict.fromkeys(tokens) if self.frequent <= token < self.vocab]
        if new := [token for token in rare if token not in self.added]:
            if len(self.added) + len(new) > self.max_added:
                self.added, new = set(), rare[-self.max_added :]
            self._include(new)
            self.added.update(new)

    def suits(self, text: Sequence[int]) -> bool:
        """Tell whether it should take the whole head's place after this text."""
        rare = sum(token >= self.frequent for token in text[-_RECENT:])
        return self.frequent + self.max_added < self.vocab and rare <= _MAX_RARE * _RECENT

    def _include(self, tokens: list[int]) -> None:
        """Score these tokens beside those of `added`, which does not have them yet."""
        raise NotImplementedError


Head = TypeVar("Head", bound=ReducedHead)


class LazyReducedHead(Generic[Head]):
    """One sequence's reduced head, which is made for the first pass that wants it."""

    def __init__(self) -> None:
        self.head: Head | None = None

    def for_pass(self, text: list[int], batch: list[int], wanted: bool, make: Callable[[], Head]) -> Head | None:
        """Add the batch's tokens to the head, and return it if the pass after the committed `text` should use it."""
        if self.head is None:
            if not wanted:
                return None
            self.head = make()
            self.head.add(text)
        self.head.add(batch)
        return self.head if wanted and self.head.suits(text) else None
