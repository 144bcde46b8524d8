"""`KVCache`: the keys and values of one sequence, which a forward pass reads and extends."""

from collections.abc import Sequence
from typing import Any, Self

from numpy.typing import NDArray

from treespec.utils.arrays import Floats

FILLER_TOKEN = -1  # equal to no real token, so a slot that holds it never matches a prompt's prefix
SLOT_BLOCK = 32  # slots are saved and restored in blocks of this many, which no backend's layout straddles


class KVCache:
    """Tracks which token is in each slot. Each backend has a subclass that holds the keys and values themselves.

    The slots hold the *committed* tokens first, each in the slot of its position. The *pending* tokens follow: those
    of the forward passes since the last `commit` or `truncate`, such as the nodes of a tree that is being verified.
    The keys and values of a block drafter or an MTP head are part of its target's cache, since the target's forward
    passes write them.

    A hybrid model's cache also has a *recurrent state*, which sums up the committed tokens and cannot be rewound. A
    forward pass only reads it, and logs what each pending token would add. `commit` replays the accepted ones.
    """

    def __init__(self, capacity: int, state_bytes: int = 0) -> None:
        self.capacity = capacity  # for committed and pending tokens together
        self.state_bytes = state_bytes  # of the recurrent state; 0 if there is none
        self.tokens: list[int] = []  # the committed ones
        self.pending_tokens: list[int] = []
        self.pending_positions: list[int] = []
        self.pending_masks: list[int] = []  # as `Batch.as_lists` gives them. Only a recurrent state needs them

    def add_pending(self, tokens: list[int], positions: list[int], masks: Sequence[int] = ()) -> None:
        """Record the tokens that a forward pass has just written. Only backends call this."""
        self.pending_masks += masks
        self.pending_tokens += tokens
        self.pending_positions += positions

    def commit(self, path: Sequence[int]) -> None:
        """Commit the pending tokens at these indices, and drop the others.

        The indices must rise, and their tokens' positions must follow the committed ones without a gap.
        """
        if pending := self.pending_tokens:
            self._compact(path)
            self.tokens += [pending[index] for index in path]
            self._drop_pending()

    def truncate(self, length: int) -> int:
        """Drop the pending tokens and all but the first `length` committed ones. Return how many tokens remain.

        That can be fewer than `length`, so the caller must compute the text again from the returned length on.
        """
        if self.state_bytes and length < len(self.tokens):
            length = 0
            self.write_state(None)
        del self.tokens[length:]
        self._drop_pending()
        return len(self.tokens)

    def copy_prefix(self, source: Self, length: int) -> None:
        """Replace the contents with the first `length` committed tokens of another cache of the same backend."""
        self.truncate(0)
        if self.state_bytes:
            if length < len(source.tokens):
                return
            self.write_state(source.read_state())
        self._copy_slots(source, length)
        self.tokens = source.tokens[:length]

    def fill(self, length: int) -> None:
        """Replace the contents with `length` filler tokens that were never computed, to time passes at that context."""
        self.truncate(0)
        self.tokens = [FILLER_TOKEN] * length

    @property
    def token_bytes(self) -> int:
        """The host memory that one token's keys and values take, or would take if they were moved there."""
        raise NotImplementedError

    @property
    def nbytes(self) -> int:
        """The memory that it holds, which `truncate` may not give back."""
        return len(self.tokens) * self.token_bytes

    def reserve(self, count: int) -> None:
        """Prepare for holding `count` tokens. This only saves a cache that grows from copying itself on the way."""

    def read_slots(self, start: int, end: int) -> list[NDArray[Any]]:
        """Return copies of the keys and values of the committed tokens in this range, in the backend's own layout.

        `start` and `end` are multiples of `SLOT_BLOCK`.
        """
        raise NotImplementedError

    def append_slots(self, tokens: list[int], slots: Sequence[NDArray[Any]]) -> None:
        """Commit further tokens, with what `read_slots` gave for them at the same place. No tokens may be pending."""
        raise NotImplementedError

    def read_state(self) -> Floats:
        """Return a copy of the recurrent state: the arrays of `Manifest.state_shapes`, flattened and concatenated."""
        raise NotImplementedError

    def write_state(self, state: Floats | None) -> None:
        """Replace the recurrent state by a copy of one that `read_state` gave, or by the zeros of an empty text."""
        raise NotImplementedError

    def free_log(self) -> None:
        """Free what the recurrent state needs only from one forward pass to the next. No tokens may be pending."""

    def _drop_pending(self) -> None:
        self.pending_tokens, self.pending_positions, self.pending_masks = [], [], []

    def _compact(self, path: Sequence[int]) -> None:
        """Move these pending tokens' keys and values to the slots after the committed ones, and replay their log."""
        raise NotImplementedError

    def _copy_slots(self, source: Self, count: int) -> None:
        raise NotImplementedError
