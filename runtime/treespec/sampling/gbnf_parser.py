"""Reads llama.cpp's GBNF into rules that have no groups."""

import re
from typing import NamedTuple, NoReturn, TypeAlias

from treespec.sampling.format_limits import GRAMMAR_SYMBOLS, NESTING, REQUIRED_TEXT, Budget
from treespec.sampling.matcher import refusal


class Literal(NamedTuple):
    """A fixed text, which is not empty."""

    text: str


class CharacterSet(NamedTuple):
    """One character from inclusive ranges of code points, or from outside them."""

    ranges: tuple[tuple[int, int], ...]
    is_negated: bool = False


class Item(NamedTuple):
    """A rule's name or a terminal, and how often it occurs. None stands for any number."""

    symbol: str | Literal | CharacterSet
    least: int = 1
    most: int | None = 1

    @property
    def is_once(self) -> bool:
        """Whether the symbol is neither repeated nor optional."""
        return self.least == self.most == 1


Rules: TypeAlias = dict[str, list[tuple[Item, ...]]]  # each rule's alternatives

_SPACE = r"(?:\s++|#[^\r\n]*+)*+"
_TOKEN = re.compile(
    rf"{_SPACE}(?:(?P<rule>[\w-]++)[ \t]*+::=|(?P<name>[\w-]++)"
    r'|"(?P<literal>(?:[^"\\]++|\\.)*+)"|\[(?P<set>(?:[^\]\\]++|\\.)*+)\]'
    r"|\{\s*+(?P<counts>[0-9]{1,9}\s*+(?:,\s*+[0-9]{0,9}\s*+)?)\}|(?P<other>.)|\Z)",
    re.DOTALL | re.ASCII,
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\?."
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"} | {character: character for character in '\\"[]-'}
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_LAST_CODE_POINT = 0x10FFFF
_SURROGATES = (0xD800, 0xDFFF)


def parse_gbnf(text: str, budget: Budget) -> Rules:
    """Return the rules that `root` uses. A group becomes a rule, named like the one around it followed by `(`."""
    rules = _Parser(text, budget).parse()
    used: Rules = {}
    pending = ["root"]
    while pending:
        if (name := pending.pop()) not in rules:
            raise refusal("grammar", f"it has no rule named {name[:100]}")
        if name not in used:
            used[name] = rules[name]
            pending += [item.symbol for items in rules[name] for item in items if isinstance(item.symbol, str)]
    return used


class _Parser:
    def __init__(self, text: str, budget: Budget) -> None:
        self._text, self._budget = text, budget
        self._rules: Rules = {}
        self._name, self._at = "", 0
        self._open: list[list[list[Item]]] = []  # the alternatives of the rule, and of each open group in it

    def parse(self) -> Rules:
        for token in _TOKEN.finditer(self._text):
            kind, self._at = token.lastgroup, token.end()
            self._budget.spend(GRAMMAR_SYMBOLS)
            if kind in ("rule", None):
                if len(self._open) > 1:
                    self._fail("a parenthesis is still open")
                if self._open:
                    self._rules[self._name] = list(map(tuple, self._open.pop()))
                if kind is None:
                    break
                if len(token[kind]) > 200:
                    self._fail("a rule's name is longer than the limit of 200 characters")
                self._name, self._open = token[kind], [[[]]]
            elif not self._open:
                self._fail("a rule must begin with a name and ::=")
            else:
                self._read(str(kind), token[str(kind)], self._open[-1][-1])
        return self._rules

    def _read(self, kind: str, text: str, items: list[Item]) -> None:
        if kind == "name":
            items.append(Item(text))
        elif kind == "literal":
            self._budget.spend(GRAMMAR_SYMBOLS, len(text) // 40)
            REQUIRED_TEXT.check(len(text), "grammar")
            text = re.sub(
                rf"(?=\\)(?:{_CHARACTER})", lambda escape: chr(self._code_point(escape[0])), text, flags=re.DOTALL
            )
            items.append(Item(Literal(text)) if text else self._group([[]]))
        elif kind == "set":
            items.append(Item(self._read_set(text)))
        elif kind == "counts" or text in _COUNTS:
            self._repeat(items, *(_COUNTS.get(text) or _read_counts(text)))
        elif text == ".":
            items.append(Item(CharacterSet(((0, _LAST_CODE_POINT),))))
        elif text == "|":
            self._open[-1].append([])
        elif text == "(":
            self._open.append([[]])
            NESTING.check(len(self._open) - 1, "grammar")
        elif text == ")" and len(self._open) > 1:
            group = self._group(self._open.pop())
            self._open[-1][-1].append(group)
        else:
            self._fail("tokens in angle brackets are not supported" if text in "<!" else f"{text!r} is unexpected")

    def _repeat(self, items: list[Item], least: int, most: int | None) -> None:
        if not items or (most is not None and most < least):
            self._fail("a repetition needs an item before it, and counts that rise")
        item = items.pop()
        if least == 0 and most in (0, 1):  # as alternatives, so that recursion through an optional last item shows
            items.append(self._group([[], [item]] if most else [[]]))
        else:
            items.append(Item((item if item.is_once else self._group([[item]])).symbol, least, most))

    def _group(self, options: list[list[Item]]) -> Item:
        name = f"{self._name}({self._budget.spent[GRAMMAR_SYMBOLS]}"
        self._rules[name] = list(map(tuple, options))
        return Item(name)

    def _read_set(self, text: str) -> CharacterSet:
        ranges = []
        for member in re.finditer(rf"({_CHARACTER})(?:-({_CHARACTER}))?", text.removeprefix("^"), re.DOTALL):
            self._budget.spend(GRAMMAR_SYMBOLS)
            ranges.append((self._code_point(member[1]), self._code_point(member[2] or member[1])))
        is_negated, uncovered = text.startswith("^"), 0
        for low, high in sorted([*ranges, _SURROGATES]):
            uncovered = max(uncovered, high + 1) if low <= uncovered else uncovered
        if not ranges or any(low > high for low, high in ranges) or (is_negated and uncovered > _LAST_CODE_POINT):
            self._fail("a set of characters is empty, or has a range that falls")
        return CharacterSet(tuple(ranges), is_negated)

    def _code_point(self, text: str) -> int:
        if len(text) == 2 and text[1] not in _ESCAPES:
            self._fail(f"the escape {text!r} is unknown or incomplete")
        point = int(text[2:], 16) if len(text) > 2 else ord(_ESCAPES[text[1]] if len(text) == 2 else text)
        if point > _LAST_CODE_POINT or _SURROGATES[0] <= point <= _SURROGATES[1]:
            self._fail(f"U+{point:X} is no character")
        return point

    def _fail(self, problem: str) -> NoReturn:
        line = self._text.count("\n", 0, self._at - 1) + 1
        raise refusal("grammar", f"in line {line}, {problem}")


def _read_counts(text: str) -> tuple[int, int | None]:
    least, comma, most = text.partition(",")
    return int(least), int(most) if most.strip() else None if comma else int(least)
