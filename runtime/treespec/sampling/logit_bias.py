"""The options that favour or ban single tokens: `logit_bias`, `allowed_token_ids`, `bad_words`, `min_tokens` and
`thinking_budget`.

A ban is a large finite bias. So where a format allows nothing but banned tokens, the format wins and the reply goes on.
"""

from collections import defaultdict
from collections.abc import Collection

import numpy as np
from tokenizers import Tokenizer

from treespec.backends.base import Logits
from treespec.core.option_specs import MAX_BIAS
from treespec.core.options import Options
from treespec.errors import OptionError
from treespec.text.tags import CHANNEL_TAGS, HARMONY_THINKING, markup_ids
from treespec.utils.arrays import Floats

_MAX_BAD_CHARACTERS = 100_000  # of all bad words together, since each is tokenized


class LogitBias:
    """The biases of one reply. They depend only on the chosen tokens, so they are the same under any tree."""

    def __init__(
        self,
        options: Options,
        tokenizer: Tokenizer,
        width: int,
        end_ids: Collection[int],
        thinking_tags: tuple[str, str],
        is_thinking: bool,
    ) -> None:
        """`width` is the number of logits, and `is_thinking` says that the prompt has opened a thinking block."""
        self._fixed = _fixed_biases(options, width)
        self._bad_endings = _bad_endings(options.bad_words, tokenizer, width)
        self._bad_lengths = set(map(len, self._bad_endings))
        self._min_tokens, self._end_ids = options.min_tokens, [token for token in end_ids if token < width]
        self._opening = markup_ids(
            thinking_tags[0], tokenizer.token_to_id, lambda text: tokenizer.encode(text, add_special_tokens=False).ids
        )
        self._thinking_end, self._thinking_tags = tokenizer.token_to_id(thinking_tags[1]), thinking_tags
        self._budget = options.thinking_budget if self._thinking_end is not None else None
        self._is_thinking, self._thought = is_thinking, 0  # the tokens of all thoughts so far
        self._reply: list[int] = []

    @staticmethod
    def is_needed(options: Options) -> bool:
        biases = options.logit_bias or options.allowed_token_ids or options.bad_words or options.min_tokens
        return bool(biases) or options.thinking_budget is not None

    def apply(self, output: Logits, row: int) -> Floats | None:
        """Return a row's logits with the biases added, or None if there is none just now."""
        reply = self._reply
        banned = list(self._end_ids) if len(reply) < self._min_tokens else []
        for length in self._bad_lengths:
            banned += self._bad_endings.get(tuple(reply[-length:]) if length else (), ())
        is_spent = self._budget is not None and self._thought >= self._budget
        if is_spent and self._thinking_tags == HARMONY_THINKING and reply[-1:] == self._opening[:1]:
            banned.append(self._opening[1])  # or else it could write empty analyses for ever
        is_over_budget = is_spent and self._is_thinking
        if self._fixed is None and not banned and not is_over_budget:
            return None
        logits = output.full(row).copy() if self._fixed is None else output.full(row) + self._fixed
        logits[banned] -= MAX_BIAS
        if is_over_budget:
            logits[self._thinking_end] = logits.max() + MAX_BIAS
        return logits

    def accept(self, token: int) -> None:
        """Advance past a token that the sampler has chosen."""
        self._reply.append(token)
        if token == self._thinking_end:
            self._is_thinking = False
        elif self._is_thinking:
            self._thought += 1
        elif self._reply[-len(self._opening) :] == self._opening:
            # White space may precede a tag. Later it is text, unless it opens a channel.
            self._is_thinking = len(self._reply) <= len(self._opening) + 1 or self._thinking_tags in CHANNEL_TAGS


def _fixed_biases(options: Options, width: int) -> Floats | None:
    if not (options.logit_bias or options.allowed_token_ids):
        return None
    for name in ("logit_bias", "allowed_token_ids"):
        if (largest := max(getattr(options, name) or [0])) >= width:
            raise OptionError(name, f"names the token {min(largest, 10**18)}, but this model's ids are below {width}.")
    biases = np.full(width, -MAX_BIAS if options.allowed_token_ids else 0, np.float32)
    biases[list(options.allowed_token_ids)] = 0
    for token, bias in (options.logit_bias or {}).items():
        biases[token] += bias
    return biases


def _bad_endings(words: Collection[str], tokenizer: Tokenizer, width: int) -> dict[tuple[int, ...], list[int]]:
    """Map the tokens that begin a bad word to those that would complete one. A word may also follow a space."""
    if sum(map(len, words)) > _MAX_BAD_CHARACTERS:
        raise OptionError("bad_words", f"is past the limit of {_MAX_BAD_CHARACTERS:,} characters. Pass fewer.")
    endings = defaultdict(list)
    for text in (space + word.lstrip() for word in words if word.strip() for space in ("", " ")):
        ids = tokenizer.encode(text.encode(errors="replace").decode(), add_special_tokens=False).ids
        if ids and ids[-1] < width:
            endings[tuple(ids[:-1])].append(ids[-1])
    return dict(endings)
