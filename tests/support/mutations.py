"""Hypothesis strategies that damage valid files, for the tests of their readers."""

import json
import math

from hypothesis import strategies as st

_NUMBERS = [0, -1, 1, 2**31 - 1, 2**31, 2**63, -(2**63) - 1, 10**30, 10**400, 0.5, 5e-324, 1e308, math.inf, math.nan]
_TEXTS = ["", "\0", "\ud800", "../x", "x" * 5000, "int8", "fp16", "head"]
# `json.dumps` cannot write these, so each stands in the data as its key until the text is made.
_SPELLED = {
    "<deep>": "[" * 600 + "]" * 600,
    "<deeper>": '{"a":' * 100_000 + "1" + "}" * 100_000,
    "<digits>": "9" * 5000,
}
_ANY = st.sampled_from([None, True, [], {}, [[]], [0] * 50_000, *_NUMBERS, *_TEXTS, *_SPELLED])


@st.composite
def _mutated(draw, value, is_root=False):
    """Change one place in JSON data: mostly a number or a text, and now and then a whole list or object."""
    if isinstance(value, dict | list) and value and (is_root or draw(st.integers(0, 5))):
        key, copy = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value)))), value.copy()
        if draw(st.integers(0, 9)):
            copy[key] = draw(_mutated(value[key]))
        else:
            del copy[key]
        return copy
    if type(value) in (int, float):
        near = [value + 1, value - 1, value * 2] if abs(value) < 2**63 else []
        return draw(st.sampled_from([*near, *_NUMBERS]) | _ANY)
    if isinstance(value, list):
        return draw(st.sampled_from([value * 2, value[::-1]]) | _ANY)
    return draw(st.sampled_from(_TEXTS) | _ANY)


@st.composite
def mutated_json(draw, value):
    """The text of a JSON object with one or two of its places changed."""
    for _ in range(draw(st.integers(1, 2))):
        value = draw(_mutated(value, is_root=True))
    text = json.dumps(value)
    for key, spelling in _SPELLED.items():
        text = text.replace(f'"{key}"', spelling)
    return text


@st.composite
def mutated_bytes(draw, content):
    """A file's bytes with a few of them replaced, and perhaps the rest cut off."""
    start, new = draw(st.integers(0, len(content) - 1)), draw(st.binary(min_size=1, max_size=8))
    return content[:start] + new + content[start + len(new) :] * draw(st.sampled_from([1, 1, 1, 0]))
