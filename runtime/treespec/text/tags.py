"""The tags with which a model sets thinking and tool calls apart, and telling a tag's token from its spelling.

In the text that the parsers read, a tag's token is one lone surrogate. No tokenizer decodes to one, so a model that
spells the tag with other tokens, as when it quotes a user, has not written the tag. A tag that is no token in this
vocabulary is simply its spelling.
"""

import re
from collections.abc import Callable, Mapping

GEMMA_THINKING = ("<|channel>thought", "<channel|>")
HARMONY_THINKING = ("<|channel|>analysis<|message|>", "<|end|>")
# The pairs that are recognised by their closing tag. The first is the default.
THINKING_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"), GEMMA_THINKING)
GEMMA_QUOTE = '<|"|>'

# The formats that set thinking apart as a channel, with their tags. Those are special tokens even if a GGUF file calls
# them ordinary. Since no text can hold one, a channel may open anywhere in a reply.
CHANNEL_TAGS: Mapping[tuple[str, str], tuple[str, ...]] = {
    GEMMA_THINKING: (
        *("<|channel>", "<channel|>", "<|think|>", "<|tool>", "<tool|>", GEMMA_QUOTE),
        *("<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"),
    ),
    HARMONY_THINKING: ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"),
}

_TAG = re.compile(r"(<[^<>]+>|\[[^\[\]]+\])")
_FIRST_SURROGATE = 0xD800


def tags_in(*markups: str) -> list[str]:
    """Return the tags in some markup, without the words between them."""
    return [tag for markup in markups for tag in _TAG.findall(markup)]


def markup_ids(markup: str, id_of: Callable[[str], int | None], encode: Callable[[str], list[int]]) -> list[int]:
    """Return the tokens of tags and the words between them, or none at all if a tag is no token."""
    ids = []
    for piece in filter(None, _TAG.split(markup)):
        if not _TAG.fullmatch(piece):
            ids += encode(piece)
        elif (token := id_of(piece)) is None:
            return []
        else:
            ids.append(token)
    return ids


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

    def mark_all(self, markup: str) -> str:
        """Return what stands for tags and the words between them."""
        return _TAG.sub(lambda found: self.mark(found[0]), markup)

    def spell(self, text: str) -> str:
        """Turn the parsers' text into ordinary text."""
        return text if text.isascii() else text.translate(self._spellings)
