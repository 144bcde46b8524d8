"""The canvas: a prompt and the room for its reply, in which each forward pass fills masks and edits tokens."""

import math
from dataclasses import dataclass

from treespec.backends.base import Logits
from treespec.sampling.sampler import Sampler


@dataclass(frozen=True)
class DenoisingRule:
    """When a span's tokens change, and when work on the span stops."""

    threshold: float  # a mask is filled once its candidate is likelier than this
    editing_threshold: float  # the same for replacing a token. 0 always replaces it, and 1 never does
    editing_passes: float = 16  # the limit on passes once no mask is left, since edits can go round in circles
    passes: float = math.inf  # the limit on all passes. The last one fills every mask


class Canvas:
    def __init__(self, prompt: list[int], reply: list[int], mask: int, sampler: Sampler) -> None:
        self.tokens = prompt + reply
        self._mask, self._sampler = mask, sampler

    def has_masks(self, span: range) -> bool:
        return self._mask in self.tokens[span.start : span.stop]

    def update(self, logits: Logits, span: range, rule: DenoisingRule, fills_all: bool) -> bool:
        """Fill masks and edit tokens, given a row of logits for each position. Return whether anything changed.

        The mask with the likeliest candidate is always filled, so that every pass makes progress.
        """
        fills, edits = {}, {}
        for row, at in enumerate(span):
            token, probability = self._sampler.draw_candidate(logits, row, self._mask, current=self.tokens[at])
            if self.tokens[at] == self._mask:
                fills[at] = (token, probability)
            elif token != self.tokens[at] and probability > rule.editing_threshold:
                edits[at] = token
        likeliest = max(fills, key=lambda at: fills[at][1], default=None)
        for at, (token, probability) in fills.items():
            if probability > rule.threshold or at == likeliest or fills_all:
                edits[at] = token
        for at, token in edits.items():
            self.tokens[at] = token
        return bool(edits)
