"""Keeping the spelling of a special token in a message as ordinary text, so that it cannot open a turn.

A template returns one string, in which its own special tokens and those that a message spells look alike. So each
spelling in a message is first broken by a secret number, which passes through any template unchanged. Only the
spellings that are still whole afterwards become special tokens.

A template can also make a spelling of text that has none, as when it puts `<` and `>` around a schema's key. That shows
as a spelling which vanishes if the text has no brackets, and then every bracket is broken too.
"""

import re
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property
from itertools import groupby
from typing import Any

from tokenizers import AddedToken, Tokenizer

from treespec.core.tree import shared_length
from treespec.text.chat_template import TextTooLongError

Escape = Callable[[str, bool], str]  # from a string, and whether it is an assistant's

_BRACKETS = "<>[]|\N{FULLWIDTH VERTICAL LINE}"


class SpecialTokens:
    def __init__(
        self, tokenizer: Tokenizer, markup: str, thinking_tags: Collection[str], context: int, reserved: Collection[str]
    ) -> None:
        """An added token counts as special, whatever its file says, if it is `reserved` or in `markup`.

        That is the template's text around turns.
        """
        self._tokenizer, self._thinking_tags, self._context = tokenizer, tuple(thinking_tags), context
        self._added: dict[int, AddedToken] = tokenizer.get_added_tokens_decoder()
        self.ids = {
            token.content: token_id
            for token_id, token in self._added.items()
            if token.special
            or token.content in reserved
            or (token.content.strip() and token.content in markup and token.content not in thinking_tags)
        }
        self._id_set = set(self.ids.values())
        self._break, self._alias = (str(10**15 + secrets.randbelow(9 * 10**15)) for _ in range(2))

    def escape(self, text: str, keeps_thinking: bool) -> str:
        """Break each spelling in a text. An assistant's text `keeps_thinking` tags whole."""
        if not self._spelling.search(text):
            return text
        kept = self._thinking_tags if keeps_thinking else ()
        # One spelling may begin inside another, so the pattern consumes only the first character.
        escaped, count = self._first_character.subn(
            lambda found: found[0] + ("" if text.startswith(kept, found.start()) else self._break), text, self._context
        )
        if count == self._context:
            raise TextTooLongError
        return escaped

    def has_brackets(self, value: Any) -> bool:
        """Tell whether any string in nested data has a character with which a template could complete a spelling."""
        if isinstance(value, str):
            return any(bracket in value for bracket in _BRACKETS)
        items = [*value, *value.values()] if isinstance(value, Mapping) else value
        return isinstance(items, list | tuple) and any(map(self.has_brackets, items))

    def without_brackets(self, text: str, keeps_thinking: bool) -> str:
        return self.escape(text.translate(dict.fromkeys(map(ord, _BRACKETS), "?")), False)

    def escape_brackets(self, text: str, keeps_thinking: bool) -> str:
        """Break a text on both sides of every bracket. The template may then miss tags that it looks for."""
        if sum(map(text.count, _BRACKETS)) > self._context * 4:
            raise TextTooLongError
        return self.escape(text.translate({ord(each): self._break + each + self._break for each in _BRACKETS}), False)

    def count(self, text: str) -> int:
        """Count the whole spellings in a rendered prompt, apart from thinking tags."""
        return sum(found not in self._thinking_tags for found in self._spelling.findall(text))

    def unescape(self, text: str) -> str:
        return text.replace(self._break, "")

    def encode(self, text: str) -> list[int]:
        """Tokenize a rendered prompt. The spellings that `escape` broke become the tokens of ordinary text."""
        if self._break not in text:
            ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False).ids
            # There are more special tokens than spellings only if the tokenizer's normalizer made one of other text.
            if sum(map(self._id_set.__contains__, ids)) <= len(self._spelling.findall(text)):
                return ids
        plain, real_ids = self._plain_tokenizer
        aliased = self._spelling.sub(lambda found: self._alias_of(found[0]), text)
        ids = []
        for token in plain.encode(self.unescape(aliased), add_special_tokens=False).ids:
            ids += [real_ids[token]] if token in real_ids else self._as_ordinary(token)
        return ids

    def count_tokens(self, text: str, ids: list[int], characters: int) -> int:
        """Count the tokens within the first characters of a rendered prompt, whose tokens are `ids`.

        Tokenizing begins anew at each special token, so only the text after the last of those is tokenized again.
        """
        spellings = (found.start() for found in self._spelling.finditer(text, 0, characters))
        indices = (index for index, token in enumerate(ids) if token in self._id_set)
        start, index = max(zip(spellings, indices, strict=False), default=(0, 0))
        return index + shared_length(self.encode(text[start:characters]), ids[index:])

    def _as_ordinary(self, token: int) -> list[int]:
        """Split a special token that the tokenizer's model itself has formed from ordinary text, as Unigram does."""
        model = self._tokenizer.model
        if token not in self._id_set or self._added[token].content == getattr(model, "unk_token", None):
            return [token]
        return [piece.id for character in self._added[token].content for piece in model.tokenize(character)]

    def _alias_of(self, spelling: str) -> str:
        return f"<{self._alias}:{self.ids[spelling]}>"

    @cached_property
    def _spelling(self) -> re.Pattern[str]:
        # The break follows a spelling's first character, so only one of a single character stays whole.
        singles = "".join(re.escape(text) for text in self.ids if len(text) == 1)
        after_one = f"(?!(?<=[{singles}]){self._break})" if singles else ""
        return re.compile(f"{_longest_of(self.ids)}{after_one}" if self.ids else "(?!)")

    @cached_property
    def _first_character(self) -> re.Pattern[str]:
        return re.compile(f"(?={_longest_of(self.ids)}).", re.DOTALL)

    @cached_property
    def _plain_tokenizer(self) -> tuple[Tokenizer, dict[int, int]]:
        """A tokenizer that knows special tokens only by secret aliases, and the real ids of its added tokens."""
        plain, tokens = Tokenizer(self._tokenizer.model), {}  # the two share the model's memory
        plain.normalizer, plain.pre_tokenizer = self._tokenizer.normalizer, self._tokenizer.pre_tokenizer
        for token_id, token in self._added.items():
            if token_id in self._id_set:
                alias = self._alias_of(token.content)
                token = AddedToken(alias, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            tokens[token_id] = token
        plain.add_tokens(list(tokens.values()))
        plain_ids = {token.content: token_id for token_id, token in plain.get_added_tokens_decoder().items()}
        return plain, {plain_ids[token.content]: token_id for token_id, token in tokens.items()}


def map_strings(escape: Escape, value: Any, keeps_thinking: bool = False) -> Any:
    """Copy nested data with each string escaped, keys included."""
    if isinstance(value, str):
        return escape(value, keeps_thinking)
    if isinstance(value, Mapping):
        return {map_strings(escape, key): map_strings(escape, each, keeps_thinking) for key, each in value.items()}
    return [map_strings(escape, each) for each in value] if isinstance(value, list | tuple) else value


def _longest_of(texts: Iterable[str]) -> str:
    """Return a regex that matches the longest of these texts. It is a trie, since a vocabulary may have thousands."""
    texts = sorted(texts)
    if len(texts) == 1:
        return re.escape(texts[0])
    branches = [
        re.escape(first) + _longest_of(text[1:] for text in group)
        for first, group in groupby(filter(None, texts), lambda text: text[0])
    ]
    return f"(?:{'|'.join(branches)}){'?' * ('' in texts)}"
