"""`KVCache`: the keys and values of one sequence, which a forward pass reads and extends."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, Self

from numpy.typing import NDArray

from treespec.backends.checkpoints import Checkpoints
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
    forward pass only reads it, and logs what each pending token would add. `commit` replays the accepted ones. To go
    back, it needs a *checkpoint*: a copy of the state that was saved when the text was that short.
    """

    def __init__(self, capacity: int, state_bytes: int = 0) -> None:
        self.capacity = capacity  # for committed and pending tokens together
        self.state_bytes = state_bytes  # of the recurrent state; 0 if there is none
        self.checkpoints = Checkpoints()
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
            with self._emptied_on_failure() if self.state_bytes else nullcontext():
                self._compact(path)
                self.tokens += [pending[index] for index in path]
            self._drop_pending()

    def restorable(self, length: int) -> int:
        """Return how many of the first `length` tokens `truncate` would keep, or `copy_prefix` would give."""
        if self.state_bytes and length < len(self.tokens):
            return self.checkpoints.at_or_before(length)
        return min(length, len(self.tokens))

    def truncate(self, length: int) -> int:
        """Drop the pending tokens and all but the first `length` committed ones. Return how many tokens remain.

        That can be fewer than `length`, so the caller must compute the text again from the returned length on.
        """
        if self.state_bytes and length < len(self.tokens):
            length = self.restorable(length)
            with self._emptied_on_failure():
                self.write_state(self.checkpoints.states.get(length))
            self.checkpoints.copy_prefix(self.checkpoints, length)
        del self.tokens[length:]
        self._drop_pending()
        return len(self.tokens)

    def copy_prefix(self, source: Self, length: int) -> None:
        """Replace the contents with what another cache of the same backend can restore of its first `length` tokens."""
        self.truncate(0)
        length = source.restorable(length)
        self._copy_slots(source, length)
        self.tokens = source.tokens[:length]
        if self.state_bytes and length:
            with self._emptied_on_failure():
                state = source.checkpoints.states.get(length)
                self.write_state(source.read_state() if state is None else state)
                self.checkpoints.copy_prefix(source.checkpoints, length)

    def save_checkpoint(self) -> None:
        """Keep a copy of the recurrent state, if there is memory for one."""
        if not self.pending_tokens:
            self.free_log()  # first, since a prefill's log is larger than the copy
        with suppress(MemoryError):
            self.checkpoints.add(len(self.tokens), self.read_state())

    def load_checkpoint(self, tokens: list[int], blocks: Iterable[Sequence[NDArray[Any]]], state: Floats) -> bool:
        """Extend the committed tokens to `tokens`, whose state is `state`. No tokens may be pending.

        `blocks` has what `read_slots` gave, from the block of the first new token on. If it ends too early, the cache
        stays as it was, and the result is False.
        """
        length = len(self.tokens)
        with self._emptied_on_failure():
            for start, slots in zip(range(length - length % SLOT_BLOCK, len(tokens), SLOT_BLOCK), blocks, strict=False):
                del self.tokens[start:]
                self.append_slots(tokens[start : start + SLOT_BLOCK], slots)
            if len(self.tokens) < len(tokens):
                del self.tokens[length:]
                return False
            self.write_state(state)
        self.checkpoints.add(len(tokens), state)
        return True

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
        """The memory that it holds, which `truncate` may not give back. Checkpoints are not included."""
        return len(self.tokens) * self.token_bytes + self.state_bytes

    def reserve(self, count: int) -> None:
        """Prepare for holding `count` tokens. This only saves a cache that grows from copying itself on the way."""

    def read_slots(self, start: int, end: int) -> list[NDArray[Any]]:
        """Return copies of the keys and values of the committed tokens in this range, in the backend's own layout.

        `start` is a multiple of `SLOT_BLOCK`. If `end` is not, the copies may include a few more slots.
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

    @contextmanager
    def _emptied_on_failure(self) -> Iterator[None]:
        """Guard steps between which the state is not that of the tokens."""
        try:
            yield
        except BaseException:
            self.tokens = [FILLER_TOKEN]  # it matches no prompt, and the next `truncate` starts from the zeros
            self.checkpoints = Checkpoints()
            raise

    def _drop_pending(self) -> None:
        self.pending_tokens, self.pending_positions, self.pending_masks = [], [], []

    def _compact(self, path: Sequence[int]) -> None:
        """Move these pending tokens' keys and values to the slots after the committed ones, and replay their log."""
        raise NotImplementedError

    def _copy_slots(self, source: Self, count: int) -> None:
        raise NotImplementedError
