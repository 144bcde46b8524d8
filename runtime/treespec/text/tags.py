"""The tags with which a model sets thinking and tool calls apart, and telling a tag's token from its spelling.

In the text that the parsers read, a tag's token is one lone surrogate. No tokenizer decodes to one, so a model that
spells the tag with other tokens, as when it quotes a user, has not written the tag. A tag that is no token in this
vocabulary is simply its spelling.
"""

from collections.abc import Mapping

THINKING_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))  # the first pair is the default

_FIRST_SURROGATE = 0xD800


class Tags:
    def __init__(self, ids: Mapping[str, int]) -> None:
        """`ids` has the tags that are tokens."""
        self.ids = ids
        self._marks = {tag: chr(_FIRST_SURROGATE + index) for index, tag in enumerate(ids)}
        self._spellings = {ord(mark): tag for tag, mark in self._marks.items()}
        self.of_token = {token: tag for tag, token in ids.items()}

    def mark(self, tag: str) -> str:
        """Return what stands for a tag in the parsers' text."""
        return self._marks.get(tag, tag)

    def spell(self, text: str) -> str:
        """Turn the parsers' text into ordinary text."""
        return text if text.isascii() else text.translate(self._spellings)
