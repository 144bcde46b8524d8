"""A small ordinary model as the drafter. cross_vocabulary.py extends it to another tokenizer, mtp.py to an MTP head."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Protocol

import numpy as np

from treespec.backends.base import Backend
from treespec.backends.kv_cache import KVCache
from treespec.core.beam_search import BEAMS, CHILDREN, DEAD, BeamSearchConfig, BeamSearchResult, beam_search
from treespec.core.tree import Tree
from treespec.drafters.base import DraftPrompt, TreePredictions
from treespec.drafters.neural.pending_tree import PendingTree
from treespec.drafters.neural.runner import DEPTH, DraftRunner, LoadedDraftModel
from treespec.utils.arrays import Floats, Ints

MAX_PASSES = 12  # for one draft under `auto`, or to complete one token of a beam search
_MAX_EVALUATED = 16  # the most of the draft model's tokens that a given tree adds to one forward pass


class DraftModel(LoadedDraftModel):
    """A draft model with the target model's tokenizer."""

    def __init__(self, backend: Backend, vocab_size: int, target_vocab_size: int) -> None:
        """The two sizes may differ by added tokens, but each id must mean the same to both models."""
        super().__init__(backend)
        self.vocab_size, self.target_vocab_size = vocab_size, target_vocab_size

    def new_drafter(self, target_cache: KVCache, prompt: DraftPrompt | None = None) -> "DraftModelDrafter":
        return DraftModelDrafter(DraftRunner(self, scored=1), SameTokens(self.vocab_size, self.target_vocab_size))


class Runner(Protocol):
    """Runs a drafter's forward passes along one text, in the drafter's own tokens. `DraftRunner` has the details."""

    pending: PendingTree | None
    passes: int

    def begin(self, prompt: Sequence[int]) -> None: ...

    def prefill(self, text: Sequence[int], length: int, limit: int | None = None) -> None: ...

    def catch_up(self, text: Sequence[int]) -> None: ...

    def begin_draft(self, text: Sequence[int]) -> PendingTree: ...

    def forward(self, pending: PendingTree, reduced_head: bool) -> None: ...

    def survive_failure(self, text: Sequence[int]) -> AbstractContextManager[None]: ...

    def close(self) -> None: ...


class Translator(Protocol):
    """Converts between the target model's tokens and the draft model's own, for one sequence."""

    def may_join(self, tokens: list[int]) -> bool:
        """Tell whether these tokens of the target's may turn out to be the start of a single longer one."""

    def translate(self, text: Sequence[int]) -> list[int]:
        """Return the text in the draft model's tokens. It must begin with the text of the call before."""

    def add(self, pending: PendingTree, node: int, token: int) -> int | None:
        """Return the pending node that the target's `token` leads to from `node`, as `pending.add` does."""

    def prepare(self, pending: PendingTree, node: int) -> None:
        """Add any other nodes that the prediction at `node` should read. `add` does this itself."""

    def predict(self, pending: PendingTree, nodes: list[int], tokens: list[int]) -> tuple[Ints, Floats]:
        """Return the target's likeliest next tokens and their log-probabilities, both [nodes, CHILDREN].

        `nodes` are computed nodes, and `tokens` are the target's tokens that end at them.
        """


class SameTokens:
    """The `Translator` between two models whose ids mean the same."""

    def __init__(self, vocab_size: int, target_vocab_size: int) -> None:
        self._last_id, self._target_vocab_size = vocab_size - 1, target_vocab_size
        self._text: list[int] = []

    def may_join(self, tokens: list[int]) -> bool:
        return False

    def translate(self, text: Sequence[int]) -> list[int]:
        self._text += [min(token, self._last_id) for token in text[len(self._text) :]]
        return self._text

    def add(self, pending: PendingTree, node: int, token: int) -> int | None:
        return pending.add(node, [min(token, self._last_id)])

    def prepare(self, pending: PendingTree, node: int) -> None:
        pass

    def predict(self, pending: PendingTree, nodes: list[int], tokens: list[int]) -> tuple[Ints, Floats]:
        ids, log_probs = pending.ids.take(nodes, axis=0), pending.log_probs.take(nodes, axis=0)
        if self._last_id >= self._target_vocab_size:
            log_probs[ids >= self._target_vocab_size] = DEAD
        return ids, log_probs


class _Draft:
    """The target model's nodes that one draft has visited, with the draft model's node and prediction for each."""

    def __init__(self, text: Sequence[int], pending: PendingTree, translator: Translator) -> None:
        self.text_length, self.pending, self._translator = len(text), pending, translator
        self.tokens, self.parents, self._pending_nodes = [text[-1]], [-1], [pending.root]
        self.nodes: dict[tuple[int, int], int] = {}  # by parent and token
        self.ids: Ints = np.zeros((0, CHILDREN), np.int32)
        self.log_probs: Floats = np.zeros((0, CHILDREN), np.float32)
        translator.prepare(pending, pending.root)

    def visit(self, parent: int, token: int) -> int | None:
        """Return a node's child, which the next forward pass will compute if it is new. None means a full cache."""
        if (parent, token) not in self.nodes:
            if (own := self._translator.add(self.pending, self._pending_nodes[parent], token)) is None:
                return None
            self.nodes[parent, token] = len(self.tokens)
            self.tokens.append(token)
            self.parents.append(parent)
            self._pending_nodes.append(own)
        return self.nodes[parent, token]

    def visit_joining(self, node: int) -> bool:
        """Follow the best children while they may join into one token. Visit a new one, and tell if there was one."""
        path: list[int] = []
        while node < len(self.ids) and self._translator.may_join(path := [*path, self.ids.item(node, 0)]):
            if (node, path[-1]) not in self.nodes:
                return self.visit(node, path[-1]) is not None
            node = self.nodes[node, path[-1]]
        return False

    def update(self) -> None:
        """Add the predictions at the nodes that have been visited and computed since the last update."""
        known = len(self.ids)
        nodes = list(range(known, len(self.tokens)))
        # What follows a node may join it into a longer token, which changes the prediction before it.
        for node in range(known, len(self.tokens)):
            path = [self.tokens[node]]
            while (node := self.parents[node]) >= 0 and self._translator.may_join(path):
                nodes += [node] * (node not in nodes)
                path.insert(0, self.tokens[node])
        own_nodes, tokens = [self._pending_nodes[node] for node in nodes], [self.tokens[node] for node in nodes]
        ids, log_probs = self._translator.predict(self.pending, own_nodes, tokens)
        added = len(self.tokens) - known
        self.ids, self.log_probs = (
            np.concatenate([self.ids, ids[:added]]),
            np.concatenate([self.log_probs, log_probs[:added]]),
        )
        if len(nodes) > added:
            self.ids[nodes[added:]], self.log_probs[nodes[added:]] = ids[added:], log_probs[added:]


class DraftModelDrafter:
    """Drafts with a draft model for one sequence. Its arguments and results are in the target model's tokens."""

    depth, is_conditional = DEPTH, True
    needs_computed_parents = False  # whether a node cannot share a forward pass with its parent

    def __init__(self, runner: Runner, translator: Translator) -> None:
        self.runner, self._translator = runner, translator
        self._draft: _Draft | None = None

    @property
    def passes(self) -> int:
        return self.runner.passes

    def begin(self, prompt: Sequence[int]) -> None:
        self.runner.begin(self._translator.translate(prompt))

    def close(self) -> None:
        self.runner.close()

    def prefill(self, text: Sequence[int], length: int) -> None:
        # A script that the draft model hardly knows takes it many tokens, and it will draft that badly anyway.
        own = self._translator.translate(text)
        self.runner.prefill(own, len(own) * length // len(text), limit=2 * len(text) + 64)

    def catch_up(self, text: Sequence[int]) -> None:
        self.runner.catch_up(self._translator.translate(text))

    def predict(self, text: Sequence[int], search: BeamSearchConfig) -> list[BeamSearchResult]:
        """Run a beam search, with a forward pass for each depth."""
        with self.runner.survive_failure(own := self._translator.translate(text)):
            draft = _Draft(text, self.runner.begin_draft(own), self._translator)
            beam_nodes: list[int | None] = [0]

            def expand(depth: int, parents: Ints, tokens: Ints) -> tuple[Ints, Floats]:
                if depth:
                    steps = zip([beam_nodes[parent] for parent in parents.tolist()], tokens.tolist(), strict=True)
                    beam_nodes[:] = [None if node is None else draft.visit(node, token) for node, token in steps]
                return self._expand(draft, beam_nodes)

            beams = min(search.beams or CHILDREN, BEAMS)
            depth = min(search.depth, 1 + draft.pending.room // beams)
            return [beam_search(text[-1], replace(search, beams=beams, depth=depth), expand)]
        return []

    def evaluate(self, text: Sequence[int], tree: Tree) -> list[TreePredictions]:
        with self.runner.survive_failure(own := self._translator.translate(text)):
            draft = self._draft
            if not draft or draft.pending is not self.runner.pending or draft.text_length != len(text):
                draft = self._draft = _Draft(text, self.runner.begin_draft(own), self._translator)
            limit, nodes = len(draft.pending.tree) + _MAX_EVALUATED, list[int | None]([0])
            for parent, token in zip(tree.parents[1:], tree.tokens[1:], strict=True):
                if len(draft.pending.tree) >= limit:
                    break
                above = nodes[parent]
                if above is None or (self.needs_computed_parents and above >= len(draft.ids)):
                    nodes.append(None)
                else:
                    nodes.append(draft.visit(above, token))
            self._compute(draft, reduced_head=True)
            return [TreePredictions(draft.tokens[:], draft.parents[:], draft.ids, draft.log_probs)]
        return []

    def expected_gain(self, tree: Tree) -> float:
        return sum(gain for _, gain in self._unevaluated(tree))

    def _unevaluated(self, tree: Tree) -> Iterator[tuple[int, float]]:
        """Yield how far below the evaluated nodes each other node lies, and what evaluating it would gain.

        The gain is the chance that acceptance stops there. New children would push the least likely nodes out of the
        tree, so half the last node's probability is subtracted. Nothing is yielded if no further pass can run.
        """
        if not (draft := self._draft) or not draft.pending.room or self.passes >= MAX_PASSES:
            return
        stops, displaced, nodes, distances = list(tree.probabilities), tree.probabilities[-1] / 2, [0], [0]
        for parent, token, probability in zip(tree.parents[1:], tree.tokens[1:], tree.probabilities[1:], strict=True):
            stops[parent] -= probability
            nodes.append(draft.nodes.get((nodes[parent], token), -1))
            distances.append(distances[parent] + (nodes[-1] < 0))
        for stop, distance in zip(stops, distances, strict=True):
            if distance:
                yield distance, max(stop - displaced, 0)

    def _compute(self, draft: _Draft, reduced_head: bool = False) -> None:
        self.runner.forward(draft.pending, reduced_head)
        draft.update()

    def _expand(self, draft: _Draft, beam_nodes: list[int | None]) -> tuple[Ints, Floats]:
        """Return the children of a beam search's nodes. One for which there was no room gets none."""
        nodes = [node or 0 for node in beam_nodes]
        self._compute(draft)
        # The best child may be only the start of the target model's token, which shows once it has been computed.
        for _ in range(MAX_PASSES):
            if not draft.visit_joining(nodes[0]):
                break
            for node in set(nodes) - {nodes[0]}:
                draft.visit_joining(node)
            self._compute(draft)
        log_probs = draft.log_probs[nodes]
        log_probs[[node is None for node in beam_nodes]] = DEAD
        return draft.ids[nodes], log_probs
