"""A markdown-it plugin that reads code without a fence as a code block.

Markdown would take such code for prose: it would drop the indentation, and read comments as headings and operators as
emphasis. Telling the two apart is a guess. It leans towards code, since prose that is taken for code only shows its
markup, while code that is taken for prose no longer runs.
"""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, paragraph

_CODE_INDENT = 4  # Markdown's own, for a code block
_MAX_HEADER_CHARACTERS = 100  # a longer line is prose, even if indented lines follow it
# These two keep the cost of each line constant.
_MAX_MATCHED_CHARACTERS = 200
_MAX_COMMENT_LINES = 50

_NAME = r"[A-Za-z_$][\w$]*(?:(?:\.|::|->)[\w$]+|\[[^\]]*\])*"
_CODE = re.compile(
    rf"""
      (?:async\ )?(?:def|class|fn|func|function)\ \w+\ ?[(:<{{]
    | (?:if|elif|else|for|while|with|try|except|finally|match|case)\b.*(?::|\bthen|\bdo)(?:\ +\#.*)?$
    | import\ [\w.{{*"] | from\ [\w.]+\ import\b | (?:return|assert|raise|package|using)\ \S
    | (?:[a-z_]\w*\ |\w+,\ (?=[A-Z_])|[a-z_]\w*,\ ){{0,3}}
      \**{_NAME}(?::\ [\w.\[\], |]+?)?\ ?(?:[-+*/%|&^:]|\*\*|//|<<|>>|<)?(?:=|<-)(?!=)  # assignment
    | (?:await\ )?{_NAME}!?\(.*[),;](?:\ +(?:\#|//).*)?$  # call
    | @{_NAME}(?:\(|$)  # decorator
    | \#! | \#(?:include|define|pragma|ifn?def)\b | // | /\* | \"\"\" | ''' | [}}\])]
    | (?:\$|echo|cd|ls|rm|cp|mv|cat|grep|sudo|git|pip|npm|curl)\ \S  # shell
    | (?:SELECT|INSERT|UPDATE|DELETE|CREATE|ALTER)\ \S  # SQL
    | [^=]*=.*;$
    | .*(?:[{{}}(\[]|[)\]];|\ \\)$
    """,
    re.VERBOSE,
)
_KEY = re.compile(r"[a-z_][\w.-]*:$")  # of YAML
_LIST_ITEM = re.compile(r"(?:[-+*]|\d+[.)])(?: |$)")
_FENCE = re.compile(r"```|~~~")
_OTHER_BLOCK = re.compile(rf"{_LIST_ITEM.pattern}|{_FENCE.pattern}|[>|]|#+ ")
_STRING = re.compile(r"""(?<=[=(\[,] )["'].*["']|(?<=[=(\[,f])["'].*["']""")
_BOLD = re.compile(r"(?<!\S)\*\*[^\s*][^*]*(?<![\s(])\*\*(?![A-Za-z0-9(])")
_SENTENCE = re.compile(r"[A-Z][a-z']*,? (?:[a-z']+,? ){2}|\d+\. ")
_TRIPLE_QUOTES = re.compile(r"\"\"\"|'''")


def unfenced_code_plugin(parser: MarkdownIt) -> None:
    """Make a parser give `code_block` tokens for unfenced code, and keep the indentation of paragraphs."""
    parser.block.ruler.before("heading", "unfenced_code", _unfenced_code, {"alt": ["paragraph", "blockquote"]})
    parser.block.ruler.at("paragraph", _paragraph)


def _unfenced_code(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    # The text after a list's marker is prose, however it looks: "- x = 1, where `x` is the width".
    is_after_marker = state.src[state.bMarks[start] : state.bMarks[start] + state.tShift[start]].strip()
    if is_after_marker or not _starts_code(state, _skip_comments(state, start, end), end):
        return False
    if not silent:
        _push_code(state, start, end)
    return True


def _paragraph(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Parse a paragraph, up to any line that is indented as code. markdown-it asks no other rule about such a line."""
    paragraph(state, start, end, silent)
    indented = (line for line in range(start + 1, state.line) if state.sCount[line] - state.blkIndent >= _CODE_INDENT)
    code = next((line for line in indented if not _is_markup(_text(state, line))), None)
    opening, inline = state.tokens[-3:-1]
    state.line = state.line if code is None else code
    opening.map = inline.map = [start, state.line]
    inline.content = state.getLines(start, state.line, state.blkIndent, False).rstrip()
    if code is not None:
        _push_code(state, code, end)
    return True


def _push_code(state: StateBlock, start: int, end: int) -> None:
    state.line = _find_end(state, start, end)
    token = state.push("code_block", "code", 0)
    token.content, token.map = state.getLines(start, state.line, state.blkIndent, False) + "\n", [start, state.line]


def _find_end(state: StateBlock, start: int, end: int) -> int:
    """Return the line after the last of the code that begins at `start`."""
    last, open_quotes = start, ""
    for line in range(start, end):
        if state.isEmpty(line):
            continue
        if line > start and (state.sCount[line] < state.blkIndent or not (open_quotes or _continues(state, line, end))):
            break
        for quotes in _TRIPLE_QUOTES.findall(state.src, state.bMarks[line], state.eMarks[line]):
            open_quotes = "" if quotes == open_quotes else open_quotes or quotes
        last = line
    return last + 1


def _continues(state: StateBlock, line: int, end: int) -> bool:
    """Tell whether a line belongs to the code above it."""
    text, indent = _text(state, line), state.sCount[line] - state.blkIndent
    if _FENCE.match(text) and indent < _CODE_INDENT:
        return False
    if indent or is_comment(text) or _starts_code(state, line, end):
        return True
    return not (state.isEmpty(line - 1) or _has_bold(text) or _SENTENCE.match(text))


def _starts_code(state: StateBlock, line: int, end: int) -> bool:
    """Tell whether a line is code, by its own text or by the indentation of the next."""
    if line >= end or _is_markup(text := _text(state, line)) or _SENTENCE.match(text):
        return False
    if _CODE.match(text):
        return True
    if len(text) > _MAX_HEADER_CHARACTERS:
        return False
    if line + 1 >= end or state.isEmpty(line + 1) or state.sCount[line + 1] < state.sCount[line] + 2:
        return False
    return bool(_KEY.match(text)) or not _is_markup(_text(state, line + 1))


def _skip_comments(state: StateBlock, start: int, end: int) -> int:
    """Return the first line from `start` that is neither blank nor a comment. Only that tells them from headings."""
    lines = range(start, min(start + _MAX_COMMENT_LINES, end))
    return next((line for line in lines if not (state.isEmpty(line) or is_comment(_text(state, line)))), end)


def is_comment(text: str) -> bool:
    """Tell whether a line without its indentation could be a comment as well as a heading."""
    return text == "#" or text.startswith("# ")


def _is_markup(text: str) -> bool:
    return bool(_OTHER_BLOCK.match(text)) or _has_bold(text)


def _has_bold(text: str) -> bool:
    return bool(_BOLD.search(_STRING.sub("", text)))


def _text(state: StateBlock, line: int) -> str:
    """Return a line without its indentation, and without its middle if it is long."""
    text, half = (
        state.src[state.bMarks[line] + state.tShift[line] : state.eMarks[line]].rstrip(),
        _MAX_MATCHED_CHARACTERS // 2,
    )
    return text if len(text) <= 2 * half else text[:half] + text[-half:]
