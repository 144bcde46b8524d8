"""A draft model whose tokenizer is not the target model's. docs/internals/decoding.md explains the method.

The two models meet in bytes. The target model checks every draft token, so a wrong translation can only cost speed.
"""

import math
import sys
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

_MIN_PROBABILITY = 0.008  # a less likely continuation is not translated
_UNSETTLED = 3  # appending bytes may change this many of the draft model's last tokens
_MAX_TOKEN_RATIO = 8  # a prompt that takes the draft model this many times the target's context is read as bare text

# One of the draft model's likely next tokens: its probability, its bytes and its id.
_Child = tuple[float, bytes, int]
# Bytes that may follow a text: their weight, the bytes, and the pending node at which they end, if there is one.
_Continuation = tuple[float, bytes, int | None]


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
        return DraftModelDrafter(DraftRunner(self, scored=_UNSETTLED + 1), translator)


class ByteTranslator:
    """The `Translator` between two vocabularies.

    Appending bytes may change the draft model's last tokens, as when a line break is followed by an indentation. So a
    prediction also reads those before these tokens, for longer tokens that begin with them. This is token healing.
    """

    def __init__(self, own: Vocabulary, target: Vocabulary, prompt: DraftPrompt) -> None:
        self._own, self._target = own, target
        self._text, self._translated = list(prompt.ids), prompt.target_length
        self._settled = 0  # the tokens of `_text` that will not change
        self._pending: PendingTree | None = None
        self._children: dict[int, list[_Child]] = {}  # of that tree's nodes

    def may_join(self, tokens: list[int]) -> bool:
        return self._target.begins_longer_token(self._target.join(tokens))

    def translate(self, text: Sequence[int]) -> list[int]:
        for token in text[self._translated :]:
            self._settled = start = max(self._settled, len(self._text) - _UNSETTLED)
            tail = tuple(self._text[start:])
            self._text[start:] = self._own.append(tail, self._target.bytes_of[token]) or tail
        self._translated = len(text)
        return self._text

    def add(self, pending: PendingTree, node: int, token: int) -> int | None:
        start, tail = _tail_of(pending, node, _UNSETTLED)
        if (end := pending.add(start, self._own.append(tail, self._target.bytes_of[token]))) is not None:
            self.prepare(pending, end)
        return end

    def prepare(self, pending: PendingTree, node: int) -> None:
        """Add the other spelling of two tokens that are also one, such as two line breaks. Either may go on."""
        start, tail = _tail_of(pending, node, 2)
        if len(tail) == 2 and (joined := self._own.ids.get(self._own.join(tail))):
            pending.add(start, [joined])

    def predict(self, pending: PendingTree, nodes: list[int], tokens: list[int]) -> tuple[Ints, Floats]:
        if pending is not self._pending:
            self._pending, self._children = pending, {}
        ids, log_probs = np.zeros((len(nodes), CHILDREN), np.int32), np.full((len(nodes), CHILDREN), DEAD, np.float32)
        for row, (node, token) in enumerate(zip(nodes, tokens, strict=True)):
            probabilities: dict[int, float] = {}
            for continuation in self._after_token(token, *self._continuations(pending, node)):
                self._add_first_token(pending, *continuation, probabilities)
            best = sorted(probabilities, key=probabilities.__getitem__, reverse=True)[:CHILDREN]
            ids[row, : len(best)] = best
            log_probs[row, : len(best)] = [math.log(max(probabilities[each], 1e-9)) for each in best]
        return ids, log_probs

    def _continuations(self, pending: PendingTree, node: int) -> tuple[list[_Continuation], float]:
        """List the bytes that may follow a node's text. Return them with the total that their weights are parts of."""
        at, tail = _tail_of(pending, node, _UNSETTLED)
        while tail and not self._own.begins_token(self._own.join(tail)):
            at, tail = pending.nodes[at, tail[0]], tail[1:]
        # Going down the tail, `chance` is the probability of its tokens so far, and `rest` is the bytes of the others.
        chance, rest, nodes = 1.0, self._own.join(tail), pending.nodes
        found: list[_Continuation] = []
        spellings: list[tuple[float, int]] = []  # the nodes that have exactly this text
        for written in tail:
            siblings = self._children_of(pending, at)
            share = siblings[-1][0] / 2 if siblings else 1  # if it is not listed
            for probability, data, sibling in siblings:
                if sibling == written:
                    share = probability
                elif rest and data.startswith(rest):
                    end = nodes.get((at, sibling))
                    if data != rest:
                        found.append((chance * probability, data[len(rest) :], end))
                    elif end is not None:
                        spellings.append((chance * probability, end))
            chance, rest, at = chance * share, rest[len(self._own.bytes_of[written]) :], nodes[at, written]
        spellings.append((chance, node))
        total = sum([each[0] for each in found]) + sum([each[0] for each in spellings])
        for weight, end in spellings:
            for probability, data, child in self._children_of(pending, end):
                if weight * probability < _MIN_PROBABILITY * total / 2:
                    break
                found.append((weight * probability, data, nodes.get((end, child))))
        return found, total

    def _after_token(self, token: int, continuations: list[_Continuation], total: float) -> list[_Continuation]:
        """Drop the continuations that would have become part of the target's `token`, and normalize the others."""
        kept, target, spelling = [], self._target, self._target.bytes_of[token]
        for weight, data, end in continuations:
            if target.begins_token(spelling + data[:1]) and target.encode(spelling + data)[:1] != (token,):
                total -= weight
            else:
                kept.append((weight, data, end))
        total = max(total, sum([each[0] for each in kept]), sys.float_info.min)
        return [(weight / total, data, end) for weight, data, end in kept if weight > _MIN_PROBABILITY * total]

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


def _tail_of(pending: PendingTree, node: int, length: int) -> tuple[int, tuple[int, ...]]:
    """Return the ancestor that is up to `length` tokens before a node, and the tokens from there to the node."""
    tail: tuple[int, ...] = ()
    while len(tail) < length and node > pending.first_scored:
        tail, node = (pending.tree.tokens[node], *tail), pending.tree.parents[node]
    return node, tail
