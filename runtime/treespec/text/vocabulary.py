"""A tokenizer's tokens as bytes, in which two different tokenizers can be compared."""

import re
from bisect import bisect
from collections.abc import Sequence
from functools import lru_cache

from tokenizers import Tokenizer

_CACHED = 1 << 14  # results of each method
# A byte-level tokenizer spells a printable byte as itself, and the others as the characters from U+0100 on.
_UNPRINTABLE = [byte for byte in range(256) if not chr(byte).isprintable() or byte == ord(" ")]
_BYTE_LEVEL = {0x100 + index: byte for index, byte in enumerate(_UNPRINTABLE)}
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")  # SentencePiece's byte fallback
_SENTINEL = "\x02"  # it takes the space that SentencePiece puts before a text, and merges with nothing


class Vocabulary:
    """The first `count` tokens of a byte-level or SentencePiece tokenizer. An added token's bytes are its spelling."""

    def __init__(self, tokenizer: Tokenizer, count: int) -> None:
        self._tokenizer, added = tokenizer, tokenizer.get_added_tokens_decoder()
        space = tokenizer.token_to_id("\u0120")
        read = _read_byte_level if space is not None and tokenizer.decode([space]) == " " else _read_sentencepiece
        spellings = (tokenizer.id_to_token(token) or "" for token in range(count))
        self.bytes_of = [each.encode() if token in added else read(each) for token, each in enumerate(spellings)]
        self.special = {token for token, each in added.items() if each.special}
        # Of two tokens with the same bytes the later one wins, which puts SentencePiece's byte tokens last.
        self.ids = {data: token for token, data in enumerate(self.bytes_of) if data}
        self._sorted, self._longest = sorted(self.ids), max(map(len, self.ids), default=0)
        self._sentinel = "" if self.join(self._tokenize("a")) == b"a" else _SENTINEL
        self.encode = lru_cache(_CACHED)(self._encode)
        self.begins_longer_token = lru_cache(_CACHED)(self._begins_longer_token)
        self.append = lru_cache(_CACHED)(self._append)

    def _append(self, tail: tuple[int, ...], data: bytes) -> tuple[int, ...]:
        """Return the tokens that replace a text's last few when `data` is appended. They often begin with those."""
        for start in range(len(tail)):
            own = self.join(tail[start:])
            if all(self.bytes_of[token] for token in tail[start:]) and (
                own.isspace() or self.begins_token(own + data[:1])
            ):
                return tail[:start] + self._encode_end(own + data)
        return tail + self._encode_end(data)

    def _encode_end(self, data: bytes) -> tuple[int, ...]:
        """Tokenize the end of a text. How line breaks are grouped depends on what follows, and a word is likeliest."""
        if data.endswith(b"\n") and self.bytes_of[(tokens := self.encode(data + b"a") or (0,))[-1]] == b"a":
            return tokens[:-1]
        return self.encode(data)

    def begins_token(self, data: bytes) -> bool:
        """Tell whether any token is these bytes, or starts with them."""
        return data in self.ids or self.begins_longer_token(data)

    def _begins_longer_token(self, data: bytes) -> bool:
        index = bisect(self._sorted, data)
        return index < len(self._sorted) and self._sorted[index].startswith(data)

    def _encode(self, data: bytes) -> tuple[int, ...]:
        """Tokenize a few bytes from the middle of a text. They may begin or end within a character."""
        if data in self.ids:
            return (self.ids[data],)
        tokens = self._tokenize(self._sentinel + data.decode(errors="ignore"))
        while tokens and len(self.join(tokens)) > len(data):
            del tokens[0]
        return tuple(tokens if self.join(tokens) == data else self._match_longest(data))

    def _match_longest(self, data: bytes) -> list[int]:
        """Take the longest token again and again. A byte that no token has is left out."""
        tokens = []
        while data:
            length = next((n for n in range(min(len(data), self._longest), 0, -1) if data[:n] in self.ids), 0)
            tokens += [self.ids[data[:length]]] if length else []
            data = data[length or 1 :]
        return tokens

    def _tokenize(self, text: str) -> list[int]:
        try:
            tokens = self._tokenizer.encode(text, add_special_tokens=False).ids
        except Exception:  # the library raises a plain exception for a character that it has no token for
            return []
        return [token for token in tokens if token < len(self.bytes_of)]

    def join(self, tokens: Sequence[int]) -> bytes:
        return b"".join([self.bytes_of[token] for token in tokens])


def _read_byte_level(spelling: str) -> bytes:
    return spelling.translate(_BYTE_LEVEL).encode("latin-1", errors="ignore")


def _read_sentencepiece(spelling: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(spelling)
    return bytes.fromhex(byte[1]) if byte else spelling.replace("\u2581", " ").encode()
