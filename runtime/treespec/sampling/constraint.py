"""The state of one reply in its grammar. llguidance says which tokens may come next, and which must."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from treespec.errors import InvalidRequestError
from treespec.sampling.matcher import Matcher, describe_error
from treespec.utils.arrays import Bools


class Constraint:
    """Masks a reply's tokens. Its state depends only on the chosen tokens, so it is the same under any tree."""

    def __init__(
        self,
        matcher: Matcher,
        end_ids: Sequence[int],
        width: int,
        opening: Sequence[int] = (),
        starts_after: int | None = None,
        separator: Sequence[int] = (),
        barred: Sequence[int] = (),
    ) -> None:
        """The reply is forced to begin with `opening`.

        The grammar applies only after the token `starts_after`, and the `separator` that is forced to follow it.
        Until then any token is allowed but the end tokens and the `barred` ones.
        """
        self._matcher, self._end_ids, self._width = matcher, end_ids, width
        self._starts_after, self._separator = starts_after, separator
        self._barred = [token for token in (*end_ids, *barred) if token < width]
        self._has_ended = False
        self.forced = deque(opening)  # the tokens that must come next. The matcher has consumed them already
        self._queue_forced_tokens()

    def allowed(self) -> Bools:
        """Return the mask, over the vocabulary, of the tokens that may follow the forced ones."""
        if self.is_free:
            mask = np.ones(self._width, np.bool_)
            mask[self._barred] = False
            return mask
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        mask = np.unpackbits(bits, count=self._width, bitorder="little").view(np.bool_)
        if self._matcher.is_error() or not mask.any():
            raise InvalidRequestError(
                f"The reply cannot go on in its format ({describe_error(self._matcher)}). Simplify it."
            )
        return mask

    def admits(self, tokens: list[int]) -> bool:
        """Tell whether these tokens may follow the forced ones without ending the reply."""
        if self.is_free:
            return True
        return tokens[-1] not in self._end_ids and self._matcher.validate_tokens(tokens) == len(tokens)

    def accept(self, token: int) -> None:
        """Advance past a token that the sampler has chosen."""
        if self.forced:
            self.forced.popleft()
        elif token in self._end_ids:
            self._has_ended = True
        elif not self.is_free:
            self._matcher.consume_token(token)
            self._queue_forced_tokens()
        elif token == self._starts_after:
            self._starts_after = None
            self.forced += self._separator
            self._queue_forced_tokens()

    @property
    def is_free(self) -> bool:
        """Whether the grammar does not apply just now, because the model is thinking or has ended its reply."""
        return self._has_ended or self._starts_after is not None

    def _queue_forced_tokens(self) -> None:
        if not self.is_free and (tokens := self._matcher.compute_ff_tokens()):
            self._matcher.consume_tokens(tokens)
            self.forced += tokens
