"""Deciding where a reply ends. End tokens, stop strings and length limits are applied here alone, token by token."""

from collections.abc import Collection, Sequence

from treespec.core.outputs import FinishReason
from treespec.text.detokenizer import Detokenizer


class StopChecker:
    """Collects a reply's tokens and text until it ends. Text that may begin a stop string is held back."""

    def __init__(
        self,
        detokenizer: Detokenizer,
        end_ids: Collection[int],
        stops: Sequence[str],
        max_tokens: int | None,
        room: int,
    ) -> None:
        """`room` is the number of tokens that the context has left after the prompt."""
        self.token_ids: list[int] = []
        self.text = ""
        self.finish_reason: FinishReason | None = None
        self.limit = min(max_tokens or room, room)  # the most tokens that the reply can have
        self._reason_at_limit: FinishReason = "length" if self.limit == max_tokens else "context"
        self._detokenizer = detokenizer
        self._end_ids = end_ids
        self._stops = stops
        self.held = ""  # text that may yet turn out to begin a stop string

    def add(self, tokens: Sequence[int]) -> tuple[str, list[int]]:
        """Take tokens until the reply ends. Return the text that is now final, and the tokens taken."""
        characters, count = len(self.text), len(self.token_ids)
        for token in tokens:
            self._add_token(token)
            if self.finish_reason:
                break
        return self.text[characters:], self.token_ids[count:]

    def cancel(self) -> str:
        """End the reply here, and return the text that was held back. Half a character is dropped."""
        text, self.held, self.finish_reason = self.held, "", "cancelled"
        self.text += text
        return text

    def _add_token(self, token: int) -> None:
        self.token_ids.append(token)
        if token in self._end_ids:
            self.finish_reason = "stop"
        else:
            self.held += self._detokenizer.add(token)
            if len(self.token_ids) == self.limit:
                self.finish_reason = self._reason_at_limit
        if self.finish_reason:
            self.held += self._detokenizer.flush()
        final = self._final_length() if self._stops else len(self.held)
        self.text += self.held[:final]
        self.held = self.held[final:]

    def _final_length(self) -> int:
        """Return how much of the held text cannot be part of a stop string. A whole stop string ends the reply."""
        if found := [start for stop in self._stops if (start := self.held.find(stop)) >= 0]:
            self.finish_reason, self.held = "stop", self.held[: min(found)]
        if self.finish_reason:
            return len(self.held)
        held = self.held
        starts = (start for start in range(len(held)) if any(stop.startswith(held[start:]) for stop in self._stops))
        return next(starts, len(held))
