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
        self._thinking_start, self._thinking_end = map(tokenizer.token_to_id, thinking_tags)
        self._budget = options.thinking_budget if self._thinking_end is not None else None
        self._thinking_since = 0 if is_thinking else None  # the length of the reply when the open thought began
        self._reply: list[int] = []

    @staticmethod
    def is_needed(options: Options) -> bool:
        biases = options.logit_bias or options.allowed_token_ids or options.bad_words or options.min_tokens
        return bool(biases) or options.thinking_budget is not None

    def apply(self, output: Logits, row: int) -> Floats | None:
        """Return a row's logits with the biases added, or None if there is none just now."""
        reply, since = self._reply, self._thinking_since
        banned = list(self._end_ids) if len(reply) < self._min_tokens else []
        for length in self._bad_lengths:
            banned += self._bad_endings.get(tuple(reply[-length:]) if length else (), ())
        is_over_budget = self._budget is not None and since is not None and len(reply) - since >= self._budget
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
            self._thinking_since = None
        elif token == self._thinking_start and len(self._reply) <= 2:  # white space may precede it. Later it is text
            self._thinking_since = len(self._reply)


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
