"""A draft model whose tokenizer is not the target model's. docs/internals/decoding.md explains the method.

The two models meet in bytes. The target model checks every draft token, so a wrong translation can only cost speed.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from tokenizers import Tokenizer

from treespec.backends.base import Backend
from treespec.backends.kv_cache import KVCache
from treespec.bundle.schema import TextSettings
from treespec.core.beam_search import CHILDREN, DEAD
from treespec.core.options import Options
from treespec.drafters.base import DraftPrompt
from treespec.drafters.neural.draft_model import DraftModelDrafter
from treespec.drafters.neural.pending_tree import PendingTree
from treespec.drafters.neural.runner import DraftRunner, LoadedDraftModel
from treespec.errors import TreespecError
from treespec.text.prompts import EncodedPrompt, Prompt, PromptEncoder
from treespec.text.vocabulary import Vocabulary
from treespec.utils.arrays import Floats, Ints

_MIN_PROBABILITY = 0.004  # a less likely continuation is not translated
_MAX_TOKEN_RATIO = 8  # a prompt that takes the draft model this many times the target's context is read as bare text

# One of the draft model's likely next tokens: its probability, its bytes and its id.
_Child = tuple[float, bytes, int]


class CrossVocabularyDraftModel(LoadedDraftModel):
    def __init__(
        self, backend: Backend, tokenizer: Tokenizer, text: TextSettings, target: Vocabulary, context: int
    ) -> None:
        """`tokenizer` and `text` are the draft model's, and `context` is the target model's."""
        super().__init__(backend)
        self._own, self._target = Vocabulary(tokenizer, text.token_count), target
        self._encoder, self._has_template = (
            PromptEncoder(tokenizer, text, _MAX_TOKEN_RATIO * context),
            bool(text.chat_template),
        )
        for token in self._own.special:  # such as the end of a turn, which the target model would never spell out
            if token < text.token_count and self._own.bytes_of[token] not in target.ids:
                self._own.bytes_of[token] = b""

    def encode(self, prompt: Prompt, encoded: EncodedPrompt, options: Options) -> DraftPrompt:
        """Put a request into the draft model's own chat template, or failing that, translate it as bare text."""
        if self._has_template and not encoded.is_raw:
            with suppress(TreespecError):
                think = encoded.is_thinking or bool(options.think and not encoded.has_thought)
                return DraftPrompt(self._encoder.encode(prompt, replace(options, think=think)), len(encoded.ids))
        ordinary = (token for token in encoded.ids if token not in self._target.special)
        text = b"".join(self._target.bytes_of[token] for token in ordinary).decode(errors="ignore")
        with suppress(TreespecError):
            return DraftPrompt(self._encoder.encode(text, Options(raw=True)), len(encoded.ids))
        return DraftPrompt([0], 0)

    def new_drafter(self, target_cache: KVCache, prompt: DraftPrompt | None = None) -> DraftModelDrafter:
        translator = ByteTranslator(self._own, self._target, prompt or DraftPrompt([0], 0))
        return DraftModelDrafter(DraftRunner(self, scored=2), translator)


class ByteTranslator:
    """The `Translator` between two vocabularies.

    Appending bytes may change the draft model's last token, as when a line break is followed by an indentation. So a
    prediction also reads the one before that token, for longer tokens that begin with it. This is token healing.
    """

    joins_tokens = True

    def __init__(self, own: Vocabulary, target: Vocabulary, prompt: DraftPrompt) -> None:
        self._own, self._target = own, target
        self._text, self._translated = list(prompt.ids), prompt.target_length
        self._pending: PendingTree | None = None
        self._children: dict[int, list[_Child]] = {}  # of that tree's nodes

    def translate(self, text: Sequence[int]) -> list[int]:
        for token in text[self._translated :]:
            self._text[-1:] = self._own.append(self._text[-1], self._target.bytes_of[token])
        self._translated = len(text)
        return self._text

    def add(self, pending: PendingTree, node: int, token: int) -> int | None:
        last, parent, data = pending.tree.tokens[node], pending.tree.parents[node], self._target.bytes_of[token]
        if parent < 0:
            return pending.add(node, self._own.encode(data))
        return pending.add(parent, self._own.append(last, data))

    def predict(self, pending: PendingTree, nodes: list[int], tokens: list[int]) -> tuple[Ints, Floats]:
        if pending is not self._pending:
            self._pending, self._children = pending, {}
        ids, log_probs = np.zeros((len(nodes), CHILDREN), np.int32), np.full((len(nodes), CHILDREN), DEAD, np.float32)
        for row, (node, token) in enumerate(zip(nodes, tokens, strict=True)):
            probabilities: dict[int, float] = {}
            for continuation in self._continuations(pending, node, token):
                self._add_first_token(pending, *continuation, probabilities)
            best = sorted(probabilities, key=probabilities.__getitem__, reverse=True)[:CHILDREN]
            ids[row, : len(best)] = best
            log_probs[row, : len(best)] = [math.log(max(probabilities[each], 1e-9)) for each in best]
        return ids, log_probs

    def _continuations(self, pending: PendingTree, node: int, token: int) -> list[tuple[float, bytes, int | None]]:
        """List the bytes that may follow the target's `token`, each with its probability and the node where it ends."""
        last, parent, nodes = pending.tree.tokens[node], pending.tree.parents[node], pending.nodes
        written, found, chance = self._own.bytes_of[last], [], 1.0  # `chance` is that the text's last token ends here
        if parent >= 0 and written and (siblings := self._children_of(pending, parent)):
            chance = siblings[-1][0] / 2
            for probability, data, sibling in siblings:
                if sibling == last:
                    chance = probability
                elif data.startswith(written) and data != written:
                    found.append((probability, data[len(written) :], nodes.get((parent, sibling))))
        total = chance + sum(each[0] for each in found)
        found += [
            (chance * each, data, nodes.get((node, child))) for each, data, child in self._children_of(pending, node)
        ]
        # Bytes that would have become part of the target's token cannot follow it.
        kept, target, spelling = [], self._target, self._target.bytes_of[token]
        for probability, data, end in found:
            if probability > _MIN_PROBABILITY * total:
                if target.begins_token(spelling + data[:1]) and target.encode(spelling + data)[0] != token:
                    total = max(total - probability, 1e-3 * probability)
                else:
                    kept.append((probability, data, end))
        total = max(total, sum(each[0] for each in kept))
        return [(probability / total, data, end) for probability, data, end in kept]

    def _add_first_token(
        self, pending: PendingTree, probability: float, data: bytes, end: int | None, probabilities: dict[int, float]
    ) -> None:
        """Credit the target's first token for these bytes. If they go on after the node `end`, that may be longer."""
        rest = probability
        if end is not None and end < pending.num_computed:
            for share, further, child in self._children_of(pending, end):
                if probability * share < _MIN_PROBABILITY:
                    break
                if self._target.begins_token(data + further[:1]):
                    rest -= probability * share
                    child_end = pending.nodes.get((end, child))
                    self._add_first_token(pending, probability * share, data + further, child_end, probabilities)
        for token in self._target.encode(data)[:1]:
            probabilities[token] = probabilities.get(token, 0) + rest

    def _children_of(self, pending: PendingTree, node: int) -> list[_Child]:
        if node not in self._children:
            listed = zip(np.exp(pending.log_probs[node]).tolist(), pending.ids[node].tolist(), strict=True)
            bytes_of = self._own.bytes_of
            self._children[node] = [
                (each, bytes_of[token], token) for each, token in listed if each and bytes_of[token]
            ]
        return self._children[node]
