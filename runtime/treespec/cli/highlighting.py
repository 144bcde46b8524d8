"""Colouring code, at a cost in proportion to its length.

Pygments' lexers are regular expressions, and some take cubic time or worse on odd input. So only the lexers of common
languages run, and only on as much of a block as looks like ordinary code.
"""

import re

from rich.syntax import Syntax
from rich.text import Text

_LANGUAGE_NAMES = """
    bash bat c c# c++ clojure cmake console cpp cs csharp css cuda dart diff docker dockerfile elixir erlang fortran go
    golang graphql haskell hcl html ini java javascript js json jsx julia kotlin latex lisp lua make makefile matlab nix
    objective-c ocaml perl php powershell proto protobuf ps1 py pycon python python3 r rb rs ruby rust scala scheme scss
    sh shell sql swift terraform tex toml ts tsx typescript xml yaml yml zig zsh
"""
LANGUAGES = frozenset(_LANGUAGE_NAMES.split())
_MAX_CHARACTERS = 16_000
_UNUSUAL = re.compile(r"\s{64}|^.{400}", re.MULTILINE)


def highlight(code: str, language: str) -> Text:
    """Return the code with colours that suit any colour scheme, or without any if its language is not a common one."""
    text = Text(code)
    if language.lower() in LANGUAGES:
        unusual = _UNUSUAL.search(code, 0, _MAX_CHARACTERS)
        start = code[: unusual.start() if unusual else _MAX_CHARACTERS]
        coloured = Syntax("", language, theme="ansi_dark", tab_size=0).highlight(start)
        if coloured.plain.startswith(start):  # a lexer may drop text, and the colours would then be misplaced
            text.spans = [
                span._replace(end=min(span.end, len(start))) for span in coloured.spans if span.start < len(start)
            ]
    return text
