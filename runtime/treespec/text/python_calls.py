"""Tool calls in Python's syntax, as Llama 3.2 and Gemma write them: `[weather(city="Oslo"), clock()]`.

They are translated to JSON token by token. Python's own parser would print warnings about a model's text, and refuse
tool names that have a dash.
"""

import re

_TOKEN = re.compile(
    r"""(?P<string>"{3}(?:[^\\]|\\.)*?"{3}|'{3}(?:[^\\]|\\.)*?'{3}|"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')"""
    r"|(?P<word>[\w.+-]++)(?P<sign>\s*+[(=])?"
    r"|(?P<comma>,)(?=\s*+[)\]}])"  # a trailing comma
    r"|(?P<close>\))(?P<line>\s*+(?=\w))?"
    r"|(?P<unclosed>[\"'])",
    re.DOTALL,
)
_ESCAPE = re.compile(r'\\.|"', re.DOTALL)
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


def python_calls_as_json(text: str) -> str:
    """Translate a list of calls, or lines of them, to a JSON list. Anything else raises or gives invalid JSON."""
    text = text.strip()
    if text.startswith("print(") and text.endswith(")"):  # as Gemma wraps a call
        text = text[len("print(") : -1]
    return _TOKEN.sub(_translate, text if text.startswith("[") else f"[{text}]")


def _translate(token: re.Match[str]) -> str:
    if string := token["string"]:
        quotes = 3 if len(string) >= 6 and string[:3] == string[0] * 3 else 1
        return f'"{_ESCAPE.sub(_translate_escape, string[quotes:-quotes])}"'
    if (word := token["word"]) and not token["sign"]:
        return _CONSTANTS.get(word, word)
    if word and token["sign"].endswith("="):
        return f'"{word}":'
    if word:
        # Gemma calls the methods of `default_api`, and Llama's built-in tools have a method `call`.
        return f'{{"name": "{word.removeprefix("default_api.").removesuffix(".call")}", "arguments": {{'
    if token["unclosed"]:
        raise ValueError
    return "" if token["comma"] else "}}" if token["line"] is None else "}},"


def _translate_escape(escape: re.Match[str]) -> str:
    """Turn a quote or an escape of Python's into JSON's. As in Python, an unknown escape keeps its backslash."""
    if (text := escape[0]) in ('"', "\\'"):
        return '\\"' if text == '"' else "'"
    return text if text[1] in '"\\bfnrtu' else f"\\{text}"
