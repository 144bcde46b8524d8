"""The tokens of a GGUF file and their types, as the model's original tokenizer had them."""

import math
import re
from enum import IntEnum
from typing import Any, NamedTuple

from treespec.errors import TreespecError
from treespec_export.checkpoint.config import Config
from treespec_export.checkpoint.gguf.metadata import USE_ANOTHER_FILE

SPACE = "\u2581"  # as SentencePiece writes it

_PADDING = re.compile(r"\[PAD\d+\]")  # what converters call a row of the embedding that has no token
_TAG = re.compile(r"<[^<>]+>")
# Special tokens that llama.cpp stores as user-defined, so that they reach its parser as text.
_GEMMA4_TAGS = {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"}
_GEMMA4_TAGS.add('<|"|>')


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3  # a special token
    USER_DEFINED = 4  # an added token that stays text, such as <think>
    UNUSED = 5
    BYTE = 6


class Tokens(NamedTuple):
    """A vocabulary. The lists are indexed by id."""

    spellings: list[str]
    types: list[int]
    scores: list[float]  # SentencePiece merges the token with the highest score first. Empty if the file lists merges
    ids: dict[str, int]


def is_sentencepiece(metadata: Config) -> bool:
    """Tell whether the tokenizer has scores, from which its merges follow."""
    return metadata.get("tokenizer.ggml.model") == "llama" and not is_gemma4(metadata)


def is_gemma4(metadata: Config) -> bool:
    """Tell whether the tokenizer spells as SentencePiece does, but lists its merges. Ollama calls it llama too."""
    return "gemma4" in (metadata.get("tokenizer.ggml.model"), metadata.get("tokenizer.ggml.pre"))


def read_tokens(metadata: Config) -> Tokens:
    """Read the vocabulary, without the padding at its end."""
    spellings = list(read_array(metadata, "tokens", str))
    has_types = "tokenizer.ggml.token_type" in metadata.values
    types = read_array(metadata, "token_type", int, len(spellings)) if has_types else [1] * len(spellings)
    scores = read_array(metadata, "scores", float, len(spellings)) if is_sentencepiece(metadata) else []
    while spellings and _PADDING.fullmatch(spellings[-1]):
        spellings.pop()
    types, scores = types[: len(spellings)], scores[: len(spellings)]
    if scores:
        _restore_user_defined(spellings, types, scores)
    if is_gemma4(metadata):
        types = [
            TokenType.CONTROL if each in _GEMMA4_TAGS else kind for each, kind in zip(spellings, types, strict=True)
        ]
    ids = dict(zip(spellings, range(len(spellings)), strict=True))
    if len(ids) < len(spellings):  # a tokenizer has one id for a spelling, which is the last
        for token, spelling in enumerate(spellings):
            if ids[spelling] != token:
                spellings[token], types[token] = f"[PAD{token}]", TokenType.UNUSED
                ids[spellings[token]] = token
    return Tokens(spellings, types, scores, ids)


def _restore_user_defined(spellings: list[str], types: list[int], scores: list[float]) -> None:
    """Undo what converters do to SentencePiece's user-defined tokens, of which Gemma has many."""
    for token, spelling in enumerate(spellings):
        if types[token] == TokenType.USER_DEFINED and not spelling.strip(" " + SPACE):
            # llama.cpp writes runs of spaces as plain spaces. In tokenizer.json they are merged before all else.
            spellings[token], types[token], scores[token] = SPACE * len(spelling), TokenType.NORMAL, math.inf
        elif scores[token] == 0 and types[token] == TokenType.NORMAL and _TAG.fullmatch(spelling):
            types[token] = TokenType.USER_DEFINED  # Ollama calls these normal, but no merges lead to them


def read_array(metadata: Config, name: str, kind: type, length: int | None = None) -> list[Any]:
    """Return one of the tokenizer's arrays, which must not be empty. All items of a GGUF array have one type."""
    values = metadata.get(f"tokenizer.ggml.{name}")
    if not (isinstance(values, list) and values and type(values[0]) is kind and length in (None, len(values))):
        raise damaged(metadata, name)
    return values


def read_token_id(metadata: Config, name: str, count: int) -> int | None:
    """Return the id that a key such as bos_token_id holds. Converters write an id out of range to mean none."""
    token = metadata.get(f"tokenizer.ggml.{name}_token_id", -1)
    if type(token) is not int:
        raise damaged(metadata, f"{name}_token_id")
    return token if 0 <= token < count else None


def damaged(metadata: Config, name: str) -> TreespecError:
    return TreespecError(f"In {metadata.origin}, tokenizer.ggml.{name} is missing or damaged. {USE_ANOTHER_FILE}")
