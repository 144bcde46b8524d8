"""A small ordinary model as the drafter. Its cache may skip a stretch of the text, which only worsens its guesses."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from treespec.backends.base import Backend, Batch, Logits
from treespec.core.beam_search import BEAMS, CHILDREN, DEAD, BeamSearchConfig, BeamSearchResult, grow
from treespec.core.tree import Tree, shared_length
from treespec.errors import TreespecError
from treespec.utils.arrays import Floats, Ints

_LONGEST_BACKLOG = 32  # tokens that it reads after a rest; it skips those before
_TAIL = 3  # the most tokens of the text that share a pass with guesses
_MOST_FOLLOWED = 16  # nodes of a guide's tree in one pass

logger = logging.getLogger(__name__)


class DraftModel:
    depth = 8  # also the most passes of a round, so that all their rows fit a GPU's open slots
    is_conditional = is_sequential = True

    def __init__(self, backend: Backend, own_tokens: int, target_tokens: int) -> None:
        self._backend, self._own_tokens, self._target_tokens = backend, own_tokens, target_tokens
        self.cache = backend.new_cache()
        self._read = 0  # tokens of the text that the cache holds or has left out
        self._rows: _OpenRows | None = None
        self._has_failed = False
        self.passes = 0

    def begin(self, prompt: Sequence[int]) -> None:
        self._read, self._rows = shared_length(self.cache.tokens, prompt[:-1]), None
        self.cache.truncate(self._read)

    def read(self, text: Sequence[int], length: int) -> None:
        with self._surviving(text):
            self._keep_accepted(text)
            self._read_to(text, min(length, len(text) - 1))  # a guess needs the last token's logits

    @contextmanager
    def _surviving(self, text: Sequence[int]) -> Iterator[None]:
        """The reply does not depend on the drafter, so it goes on."""
        try:
            yield
        except TreespecError as error:
            if not self._has_failed:
                logger.warning("The drafter failed, which only costs speed. %s", error)
            self.cache.truncate(0)
            self._read, self._rows, self._has_failed = len(text) - 1, None, True

    def skip(self, text: Sequence[int]) -> None:
        self._keep_accepted(text)
        self._read = max(self._read, len(text) - _LONGEST_BACKLOG)
        self.read(text, len(text))

    def _read_to(self, text: Sequence[int], length: int) -> None:
        backend = self._backend
        if len(self.cache.tokens) + len(text) - self._read > backend.capacity:  # its context is the shorter
            self.cache.truncate(0)
            self._read = max(len(text) - backend.capacity // 2, 0)
        while chunk := text[self._read : min(length, self._read + backend.prefill_chunk)]:
            tokens = [min(token, self._own_tokens - 1) for token in chunk]
            backend.forward(Batch.causal(tokens, len(self.cache.tokens), len(chunk) - 1), self.cache)
            self.cache.commit(range(len(chunk)))
            self._read += len(chunk)

    def _keep_accepted(self, text: Sequence[int]) -> None:
        """Rows of the last search that the text went on to follow need no second pass."""
        path: list[int] = []
        row = 0 if self._rows else None
        while self._rows and row is not None and self._read < len(text) - 1:
            path.append(row)
            self._read += 1
            row = self._rows.tree.child(row, text[self._read])
        self.cache.commit(path)
        self._rows = None

    def guess(self, text: Sequence[int], search: BeamSearchConfig) -> list[BeamSearchResult]:
        self.passes = 0
        with self._surviving(text):
            self._keep_accepted(text)
            self._read_to(text, len(text) - _TAIL)
            self._rows = rows = _OpenRows(text[self._read :], self._backend.capacity - len(self.cache.tokens))
            return [self._follow(rows, search.guide, search.step_cost) if search.guide else self._search(rows, search)]
        return []

    def _search(self, rows: "_OpenRows", search: BeamSearchConfig) -> BeamSearchResult:
        """A pass for each depth."""
        beams, newest = min(search.beams or CHILDREN, BEAMS), [rows.root]  # the rows of the beams at the last depth

        def expand(depth: int, parents: Ints, tokens: Ints) -> tuple[Ints, Floats]:
            if depth:
                steps = zip(parents.tolist(), tokens.tolist(), strict=True)
                newest[:] = [rows.tree.add(newest[parent], token, 0) for parent, token in steps]
            return self._compute(rows)

        depth = min(search.depth, 1 + rows.room() // beams)
        return grow(rows.tree.tokens[rows.root], replace(search, beams=beams, depth=depth), expand)

    def _follow(
        self, rows: "_OpenRows", guide: Callable[[Sequence[BeamSearchResult]], Tree], step_cost: float
    ) -> BeamSearchResult:
        """Each pass scores the tree that would be verified so far. Where that is right, one pass goes several deep."""
        tree = guide(())
        while True:
            rows.add(tree, min(_MOST_FOLLOWED, rows.room()))
            self._compute(rows)
            tree = guide([lattice := rows.lattice()])
            if _gain(tree, rows.rows_of(tree)) <= step_cost or not rows.room() or self.passes == self.depth:
                return lattice

    def _compute(self, rows: "_OpenRows") -> tuple[Ints, Floats]:
        """The children of the rows that no pass has seen, from the root on."""
        tree, first = rows.tree, rows.computed
        tokens = np.minimum(tree.tokens[first:], self._own_tokens - 1)
        positions = len(self.cache.tokens) + np.array(tree.depths[first:])
        scores = self._backend.forward(
            Batch(tokens, positions, tree.attention_mask()[first:], max(rows.root - first, 0)), self.cache
        )
        self.passes += 1
        rows.record(*(children := self._children(scores)))
        return children

    def _children(self, scores: Logits) -> tuple[Ints, Floats]:
        """The top logits stand for the whole row, whose total would cost more than the search."""
        logits = scores.values - scores.values[:, :1]
        ids, log_probs = scores.ids[:, :CHILDREN], logits[:, :CHILDREN] - np.log(np.exp(logits).sum(1, keepdims=True))
        if self._own_tokens > self._target_tokens:
            log_probs = np.where(ids < self._target_tokens, log_probs, DEAD)
        return ids, log_probs


def _gain(tree: Tree, rows: Sequence[int | None]) -> float:
    """About the tokens that one more pass would add.

    That is the chance that a walk ends at a node without a row, less what new children would push out of the tree.
    """
    ends = list(tree.probabilities)
    for parent, probability in zip(tree.parents[1:], tree.probabilities[1:], strict=True):
        ends[parent] -= probability
    return sum(max(end - tree.probabilities[-1] / 2, 0) for end, row in zip(ends, rows, strict=True) if row is None)


class _OpenRows:
    """A round's pending rows: the text's last tokens up to `root`, and then guesses."""

    def __init__(self, tail: Sequence[int], capacity: int) -> None:
        self.tree, self.root, self.computed, self._capacity = Tree.root(tail[0]), len(tail) - 1, 0, capacity
        for parent, token in enumerate(tail[1:]):
            self.tree.add(parent, token, 0)
        self._children: list[tuple[Ints, Floats]] = []  # of each computed row from the root on

    def room(self) -> int:
        return self._capacity - len(self.tree)

    def rows_of(self, draft: Tree) -> list[int | None]:
        rows: list[int | None] = [self.root]
        for parent, token in zip(draft.parents[1:], draft.tokens[1:], strict=True):
            rows.append(None if (above := rows[parent]) is None else self.tree.child(above, token))
        return rows

    def add(self, draft: Tree, most: int) -> None:
        """The first of the draft's nodes that have no row yet."""
        rows = self.rows_of(draft)
        for node in [node for node, row in enumerate(rows) if row is None][:most]:
            parent = rows[draft.parents[node]]
            assert parent is not None
            rows[node] = self.tree.add(parent, draft.tokens[node], 0)

    def record(self, ids: Ints, log_probs: Floats) -> None:
        self._children += zip(ids, log_probs, strict=True)
        self.computed = len(self.tree)

    def lattice(self) -> BeamSearchResult:
        """A beam for each row. One whose token is not among its parent's children cannot be reached."""
        tree, root = self.tree, self.root
        widths = Counter(tree.depths[root:])
        shape = (len(widths), max(widths.values()), len(self._children[0][0]))
        ids, log_probs, chosen = (
            np.zeros(shape, np.int32),
            np.full(shape, DEAD, np.float32),
            np.full(shape[:2], -1, np.int32),
        )
        beams: dict[int, int] = {}
        for row, children in enumerate(self._children, root):
            widths[tree.depths[row]] -= 1
            depth, beams[row] = tree.depths[row] - root, widths[tree.depths[row]]
            ids[depth, beams[row]], log_probs[depth, beams[row]] = children
            if depth and tree.tokens[row] in (listed := ids[depth - 1, beams[tree.parents[row]]].tolist()):
                chosen[depth - 1, beams[row]] = beams[tree.parents[row]] * shape[2] + listed.index(tree.tokens[row])
        return BeamSearchResult(ids, log_probs, chosen)
