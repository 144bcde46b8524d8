"""`KVCache`: the keys and values of one sequence, which a forward pass reads and extends."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, Self

from numpy.typing import NDArray

from treespec.backends.checkpoints import Checkpoints
from treespec.backends.ring import Ring
from treespec.errors import BackendError
from treespec.utils.arrays import Floats

FILLER_TOKEN = -1  # equal to no real token, so a slot that holds it never matches a prompt's prefix
SLOT_BLOCK = 32  # slots are saved and restored in blocks of this many, which no backend's layout straddles
_MIN_WINDOW_GAP = 16  # the fewest tokens that a ring's checkpoint must save over the one before it


def window_blocks(ring: Ring) -> int:
    """Return the most blocks that a window touches."""
    return -(-ring.window // SLOT_BLOCK) + 1


class KVCache:
    """Tracks which token is in each slot. Each backend has a subclass that holds the keys and values themselves.

    The slots hold the *committed* tokens first, each in the slot of its position. The *pending* tokens follow: those
    of the forward passes since the last `commit` or `truncate`, such as the nodes of a tree that is being verified.
    The keys and values of a block drafter or an MTP head are part of its target's cache, since the target's forward
    passes write them.

    A hybrid model's cache also has a *recurrent state*, which sums up the committed tokens and cannot be rewound. A
    forward pass only reads it, and logs what each pending token would add. `commit` replays the accepted ones. To go
    back, it needs a *checkpoint*: a copy of the state that was saved when the text was that short.

    Sliding layers may keep only their latest slots, in a *ring*. Such a cache can go back as long as the window before
    that point is still in the ring. Further back it needs a checkpoint too, which is then a copy of that window.
    """

    def __init__(
        self, capacity: int, state_bytes: int = 0, ring: Ring | None = None, has_linear_layers: bool = True
    ) -> None:
        """Without linear layers, a state is just a drafter's last hidden state. That becomes zeros in a rewind."""
        self.capacity = capacity  # for committed and pending tokens together
        self.state_bytes = state_bytes  # of the state; 0 if there is none
        self.is_recurrent = state_bytes > 0 and has_linear_layers
        assert not (ring and self.is_recurrent)
        self.ring = ring
        self.ring_start = 0  # the ring has lost the slots before this one
        self.checkpoints = Checkpoints()
        self.tokens: list[int] = []  # the committed ones
        self.pending_tokens: list[int] = []
        self.pending_positions: list[int] = []
        self.pending_masks: list[int] = []  # as `Batch.as_lists` gives them. Only a recurrent state needs them

    @property
    def uses_checkpoints(self) -> bool:
        """Whether there are prefixes to which it cannot go back without a checkpoint."""
        return self.is_recurrent or self.ring is not None

    def begin_pass(self, count: int) -> None:
        """Prepare for the target's forward pass to write `count` further pending tokens. Only backends call this.

        In a ring they overwrite old slots, even if the pass fails. Pinned points that this would lose are saved first.
        """
        if not (ring := self.ring):
            return
        start = len(self.tokens) + len(self.pending_tokens) + count - ring.slots
        if start <= self.ring_start:
            return
        if start > ring.window_start(len(self.tokens)):
            raise BackendError(
                f"This model's cache has room for {ring.slots - ring.window} uncommitted tokens, and not for "
                f"{len(self.pending_tokens) + count}. Use smaller batches, and commit each."
            )
        for pin in sorted(self.checkpoints.pins):
            if pin and self.ring_start <= ring.window_start(pin) < start:
                self._save_window(pin)
        self.ring_start = start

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
        length = min(length, len(self.tokens))
        return self.checkpoints.at_or_before(length) if self._needs_checkpoint(length) else length

    def truncate(self, length: int) -> int:
        """Drop the pending tokens and all but the first `length` committed ones. Return how many tokens remain.

        That can be fewer than `length`, so the caller must compute the text again from the returned length on.
        """
        self._drop_pending()
        if (length := self.restorable(length)) < len(self.tokens):
            with self._emptied_on_failure():
                self._go_back(self, length)
            del self.tokens[length:]
        return length

    def copy_prefix(self, source: Self, length: int) -> None:
        """Replace the contents with what another cache of the same backend can restore of its first `length` tokens."""
        self.truncate(0)
        length = source.restorable(length)
        self._copy_slots(source, length)
        self.tokens = source.tokens[:length]
        with self._emptied_on_failure():
            self._go_back(source, length)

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

    def load_block(self, tokens: list[int], slots: Sequence[NDArray[Any]], in_ring: NDArray[Any] | None = None) -> None:
        """Commit a block that `read_slots` and any `read_ring` gave, in place of any part of it that is there already.

        If the ring's slots are left out, the cache cannot go on until a whole window of later blocks has followed.
        """
        end = (start := len(self.tokens) // SLOT_BLOCK * SLOT_BLOCK) + len(tokens)
        self._drop_pending()
        with self._emptied_on_failure():
            del self.tokens[start:]
            self.append_slots(tokens, slots)
            if self.ring and in_ring is not None:
                self.write_ring(start, end, in_ring)
                self.ring_start = max(self.ring_start, end - self.ring.slots)
            elif self.ring:
                self.ring_start = end
            if self.state_bytes:
                self.write_state(None)

    def fill(self, length: int) -> None:
        """Replace the contents with `length` filler tokens that were never computed, to time passes at that context."""
        self.truncate(0)
        self.tokens = [FILLER_TOKEN] * length
        self.ring_start = max(length - self.ring.slots, 0) if self.ring else 0

    @property
    def token_bytes(self) -> int:
        """The host memory that one token's keys and values take, or would take if they were moved there.

        This leaves out the layers that have a ring, as do `read_slots` and `append_slots`.
        """
        raise NotImplementedError

    @property
    def nbytes(self) -> int:
        """The memory that it holds, which `truncate` may not give back. Checkpoints are not included."""
        return self.bytes_for(len(self.tokens))

    def bytes_for(self, length: int) -> int:
        """Return the memory that a text of this length takes, without checkpoints."""
        in_ring = min(length, self.ring.slots) * self.ring.token_bytes if self.ring else 0
        return length * self.token_bytes + in_ring + self.state_bytes

    def checkpoint_bytes(self, length: int) -> int:
        """Return the memory of one checkpoint, or 0 if a text of this length needs none."""
        if self.ring and length > self.ring.slots:
            return window_blocks(self.ring) * SLOT_BLOCK * self.ring.token_bytes
        return self.state_bytes if self.is_recurrent else 0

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

    def read_ring(self, start: int, end: int) -> NDArray[Any]:
        """Return a copy of these committed slots of the ring, as one flat array in the backend's own layout.

        The range is as in `read_slots`, and may wrap. Tokens may be pending.
        """
        raise NotImplementedError

    def write_ring(self, start: int, end: int, numbers: NDArray[Any]) -> None:
        """Put back what `read_ring` gave for the same range, which lies within the committed tokens."""
        raise NotImplementedError

    def read_state(self) -> Floats:
        """Return a copy of the recurrent state: the arrays of `Manifest.state_shapes`, flattened and concatenated."""
        raise NotImplementedError

    def write_state(self, state: Floats | None) -> None:
        """Replace the recurrent state by a copy of one that `read_state` gave, or by the zeros of an empty text."""
        raise NotImplementedError

    def free_log(self) -> None:
        """Free what the recurrent state needs only from one forward pass to the next. No tokens may be pending."""

    def _needs_checkpoint(self, length: int) -> bool:
        if self.ring:
            return self.ring.window_start(length) < self.ring_start
        return self.is_recurrent and length < len(self.tokens)

    def _go_back(self, source: Self, length: int) -> None:
        """Give this cache, which has the source's slots, the ring, state and checkpoints of its first `length`."""
        checkpoint = source.checkpoints.states.get(length)
        if self.ring and length and source._needs_checkpoint(length):
            assert checkpoint is not None
            self.write_ring(*self._window_range(length), checkpoint)
            self.ring_start = self.ring.window_start(length)
        else:
            self.ring_start = source.ring_start if length else 0
        if self.state_bytes:
            state = checkpoint if self.is_recurrent else None
            self.write_state(source.read_state() if state is None and 0 < length == len(source.tokens) else state)
        self.checkpoints.copy_prefix(source.checkpoints, length)

    def _save_window(self, length: int) -> None:
        """Keep a copy of the window before a point, if there is memory for one and no checkpoint lies just before."""
        if not (earlier := self.checkpoints.at_or_before(length)) or length - earlier >= _MIN_WINDOW_GAP:
            with suppress(MemoryError):
                self.checkpoints.add(length, self.read_ring(*self._window_range(length)))

    def _window_range(self, length: int) -> tuple[int, int]:
        assert self.ring
        return self.ring.window_start(length) // SLOT_BLOCK * SLOT_BLOCK, length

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
        """Copy the first `count` slots of every layer. Of a ring that has fewer, copy all, each to the same place."""
        raise NotImplementedError
