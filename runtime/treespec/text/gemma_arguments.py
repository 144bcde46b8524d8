"""The arguments of a call in Gemma 4's syntax: JSON with bare keys, and with unescaped strings between two tags.

JSON's and Python's strings and constants are read too. Models fall into them, and early templates write `None`.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from treespec.text.tags import GEMMA_QUOTE, Tags

BARE_KEY = re.compile(r'[^\s:,{}\[\]"](?:[^:,{}\[\]"]*[^\s:,{}\[\]"])?')

_SPACE = re.compile(r"\s*")
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}
_PYTHON_STRING = re.compile(r"'((?:[^'\\]|\\.)*+)'", re.DOTALL)
_AS_IN_JSON = {"\\'": "'", '"': '\\"'}
_JSON = json.JSONDecoder(strict=False)


def write_gemma_value(value: object) -> str:
    """Write a JSON value as the model does."""
    if isinstance(value, str):
        return f"{GEMMA_QUOTE}{value}{GEMMA_QUOTE}"
    if isinstance(value, Mapping):
        members = (f"{write_gemma_key(key)}:{write_gemma_value(each)}" for key, each in value.items())
        return f"{{{','.join(members)}}}"
    return f"[{','.join(map(write_gemma_value, value))}]" if isinstance(value, list) else json.dumps(value)


def write_gemma_key(key: str) -> str:
    return key if BARE_KEY.fullmatch(key) else write_gemma_value(key)


def read_gemma_value(text: str, at: int, tags: Tags) -> tuple[Any, int]:
    """Return the value that begins at `at` in marked text, and where it ends. Raise a `ValueError` if there is none."""
    at, quote = _skip_space(text, at), tags.mark(GEMMA_QUOTE)
    if text.startswith(quote, at):
        end = text.index(quote, at + len(quote))
        return tags.spell(text[at + len(quote) : end]), end + len(quote)
    if text.startswith(("{", "["), at):
        return _read_members(text, at, tags)
    if found := _PYTHON_STRING.match(text, at):
        escaped = re.sub(r'\\.|"', lambda each: _AS_IN_JSON.get(each[0], each[0]), tags.spell(found[1]))
        return _JSON.decode(f'"{escaped}"'), found.end()
    if word := next((word for word in _PYTHON_CONSTANTS if text.startswith(word, at)), None):
        return _PYTHON_CONSTANTS[word], at + len(word)
    end = _JSON.raw_decode(text, at)[1]
    return _JSON.decode(tags.spell(text[at:end])), end


def _read_members(text: str, at: int, tags: Tags) -> tuple[Any, int]:
    closing, keys, values = "}" if text[at] == "{" else "]", [], []
    at = _skip_space(text, at + 1)
    while not text.startswith(closing, at):
        if closing == "}":
            key, at = _read_key(text, at, tags)
            keys.append(key)
            at = _skip_sign(text, at, ":")
        value, at = read_gemma_value(text, at, tags)
        values.append(value)
        if not text.startswith(closing, at := _skip_space(text, at)):
            at = _skip_sign(text, at, ",")
    return dict(zip(keys, values, strict=True)) if closing == "}" else values, at + 1


def _read_key(text: str, at: int, tags: Tags) -> tuple[str, int]:
    if text.startswith((tags.mark(GEMMA_QUOTE), '"'), at):
        return read_gemma_value(text, at, tags)
    if not (found := BARE_KEY.match(text, at)):
        raise ValueError
    return tags.spell(found[0]), found.end()


def _skip_sign(text: str, at: int, sign: str) -> int:
    if not text.startswith(sign, at := _skip_space(text, at)):
        raise ValueError
    return _skip_space(text, at + 1)


def _skip_space(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    assert space
    return space.end()
