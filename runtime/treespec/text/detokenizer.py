"""From accepted tokens to text. End tokens, stop strings and limits apply here alone, one token at a time."""

from collections.abc import Collection, Sequence

from tokenizers import Tokenizer

from treespec.core.outputs import FinishReason

_UNFINISHED = "\ufffd"  # what a character decodes to until its last byte arrives


class Detokenizer:
    """Decodes a few tokens at a time. Each is decoded behind its predecessors, which decide its leading space."""

    def __init__(self, tokenizer: Tokenizer, preceding: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._window = list(preceding[-8:])
        while self._decode(self._window).startswith(_UNFINISHED):  # it begins inside a character
            del self._window[0]
        self._settled = len(self._window)  # tokens of the window that end on a whole character
        self._sent = len(self._decode(self._window))  # characters of the window already returned

    def add(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        whole = text.rstrip(_UNFINISHED)
        piece = whole[self._sent :]
        self._sent += len(piece)
        if piece and whole == text:
            del self._window[: self._settled]
            self._settled = len(self._window)
            self._sent = len(self._decode(self._window))
        return piece

    def flush(self) -> str:
        return self._decode(self._window)[self._sent :]

    def _decode(self, tokens: list[int]) -> str:
        text: str = self._tokenizer.decode(tokens, skip_special_tokens=True)
        return text


class OutputProcessor:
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
        self.limit = min(max_tokens or room, room)
        self._reason_at_limit: FinishReason = "length" if self.limit == max_tokens else "context"
        self._detokenizer = detokenizer
        self._end_ids = end_ids
        self._stops = stops
        self.held = ""  # text that may yet turn out to begin a stop string

    def write(self, tokens: Sequence[int]) -> tuple[str, list[int]]:
        """Take tokens until the reply ends. Return the text that is now final, and the tokens taken."""
        characters, count = len(self.text), len(self.token_ids)
        for token in tokens:
            self._take(token)
            if self.finish_reason:
                break
        return self.text[characters:], self.token_ids[count:]

    def cancel(self) -> str:
        """End the reply here, and return the text that was held back. Half a character is dropped."""
        text, self.held, self.finish_reason = self.held, "", "cancelled"
        self.text += text
        return text

    def _take(self, token: int) -> None:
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
        """How much of the held text no stop string can still take. One that is complete ends the reply."""
        if found := [start for stop in self._stops if (start := self.held.find(stop)) >= 0]:
            self.finish_reason, self.held = "stop", self.held[: min(found)]
        if self.finish_reason:
            return len(self.held)
        held = self.held
        starts = (start for start in range(len(held)) if any(stop.startswith(held[start:]) for stop in self._stops))
        return next(starts, len(held))
