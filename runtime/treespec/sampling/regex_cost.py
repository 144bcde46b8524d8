"""Estimates what a regular expression costs llguidance, before it sees it.

llguidance builds a regex's states while the reply is written. A state lists every place in the regex that the text so
far can have reached, so an ambiguous regex compiles at once and then takes seconds for each token.
"""

import re
from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

from treespec.sampling.format_limits import NESTING, REGEX_AMBIGUITY, REGEX_PARTS, REQUIRED_TEXT, Budget

# A set of characters is a bit mask, with a bit for each ASCII character and one for all the others.
_NON_ASCII = 1 << 128
ANY_CHARACTER = 2 * _NON_ASCII - 1
_UNSEPARATED = 4  # without a separator between repetitions, ordinary text reaches all their places at once
_OPTIONAL_PLACES = 20  # a row of optional parts that are written out costs more than a counted repetition


class Cost(NamedTuple):
    """What is known of a regular expression. The default is the one that matches only the empty text."""

    first: int = 0  # the characters that can begin a match
    following: int = 0  # those that can lengthen a whole match
    alphabet: int = 0  # those that can occur in it
    shortest: int = 0  # the bytes of the shortest match
    required: int = 0  # the largest `shortest` of any part
    places: int = 0  # how many places it has, with its counted repetitions written out
    ambiguity: int = 0  # how many places inside repetitions one text can reach at once
    uniform: int = ANY_CHARACTER  # the characters of which a run, perhaps an empty one, matches

    def check(self, subject: str) -> None:
        """Refuse an expression that would be slow to follow."""
        REQUIRED_TEXT.check(self.required, subject)
        REGEX_AMBIGUITY.check(self.ambiguity, subject)


def character_set(ranges: Iterable[tuple[int, int]], is_negated: bool = False) -> int:
    """Return the mask of inclusive ranges of code points, or of all the other characters."""
    mask = 0
    for low, high in ranges:
        mask |= max(0, (2 << min(high, 128)) - (1 << min(low, 128)))
    return ANY_CHARACTER & ~mask | _NON_ASCII if is_negated else mask


def one_of(characters: int) -> Cost:
    """Return the cost of one character from a set."""
    return Cost(characters, 0, characters, 1, 1, 1, 0, characters)


def literal(text: str) -> Cost:
    """Return the cost of a fixed text."""
    if not text:
        return Cost()
    size = len(text.encode(errors="replace"))
    alphabet = sum({1 << min(ord(character), 128) for character in set(text)})
    return Cost(
        1 << min(ord(text[0]), 128), 0, alphabet, size, size, len(text), 0, alphabet * (alphabet.bit_count() == 1)
    )


def alternatives(sequences: list[list[Cost]]) -> Cost:
    """Return the cost of a choice between sequences."""
    return reduce(_alternate, (reduce(_concatenate, sequence) if sequence else Cost() for sequence in sequences))


def _concatenate(a: Cost, b: Cost) -> Cost:
    """Return the cost of `a` followed by `b`."""
    first, alphabet = a.first | (0 if a.shortest else b.first), a.alphabet | b.alphabet
    if a.following & b.first:  # `b` can begin at many points of one text, and be at any of its places
        following, ambiguity = alphabet, a.ambiguity + b.places + (0 if b.shortest else _OPTIONAL_PLACES)
    else:
        following, ambiguity = b.following | (0 if b.shortest else a.following), max(a.ambiguity, b.ambiguity)
    shortest = a.shortest + b.shortest
    required = max(a.required, b.required, shortest)
    return Cost(first, following, alphabet, shortest, required, a.places + b.places, ambiguity, a.uniform & b.uniform)


def _alternate(a: Cost, b: Cost) -> Cost:
    """Return the cost of a choice between `a` and `b`."""
    first, alphabet, shortest = a.first | b.first, a.alphabet | b.alphabet, min(a.shortest, b.shortest)
    if a.first & b.first:
        following, ambiguity = alphabet, a.ambiguity + b.ambiguity
    else:
        following, ambiguity = a.following | b.following | (0 if shortest else first), max(a.ambiguity, b.ambiguity)
    # Fixed words share their prefixes, so a list of them costs as much as the longest.
    places = a.places + b.places if a.ambiguity and b.ambiguity else max(a.places, b.places)
    return Cost(
        first, following, alphabet, shortest, max(a.required, b.required), places, ambiguity, a.uniform | b.uniform
    )


def repeat(body: Cost, least: int, most: int | None) -> Cost:
    """Return the cost of `least` to `most` repetitions. None stands for any number."""
    places, shortest = body.places * (max(least, 1) if most is None else most), body.shortest * least
    if most != 1 and body.following & body.first:
        following, ambiguity = body.alphabet, places * (_UNSEPARATED if body.uniform & body.first else 1)
    else:
        following, ambiguity = body.following | (0 if least == most else body.first), max(body.ambiguity, most != 1)
    required, uniform = max(body.required, shortest), body.uniform if least else ANY_CHARACTER
    return Cost(body.first, following, body.alphabet, shortest, required, places, ambiguity, uniform)


_ESCAPE = r"\\(?:[pPxuU]\{[^}]{0,99}\}|[pP].|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)"
_PART = re.compile(
    r"(?P<flags>\(\?[a-zA-Z-]*+\))|(?P<open>\((?:\?P?<\w*+>|\?[a-zA-Z-]*+:)?)|(?P<close>\))|(?P<bar>\|)"
    r"|(?P<repeat>[*+?]|\{\s*+(?P<least>[0-9]++)\s*+(?P<comma>,?)\s*+(?P<most>[0-9]*+)\s*+\})\??"
    rf"|(?P<anchor>[$^]|\\[AzbB])|(?P<set>\[\^?\]?)|(?P<escape>{_ESCAPE})|(?P<dot>\.)"
    r"|(?P<text>[^\\\[(){|*+?.$^]+(?![*+?{])|.)",
    re.DOTALL,
)
_SET_MEMBER = re.compile(rf"(\[\^?\]?)|({_ESCAPE}|.)(?:-({_ESCAPE}|[^\]]))?", re.DOTALL)
_NAMED_SETS = {
    "d": character_set([(48, 57)]),
    "w": character_set([(48, 57), (65, 90), (95, 95), (97, 122)]),
    "s": character_set([(9, 13), (32, 32)]),
}
_LETTERS = character_set([(65, 90), (97, 122)])
_CONTROLS = dict(zip("afnrtv", b"\a\f\n\r\t\v", strict=True))
# These take as long to compile as so many plain parts.
_PROPERTY_PARTS, _CASE_FOLDING_PARTS = 40, 500


def measure_regex(regex: str, budget: Budget, is_search: bool = False) -> Cost:
    """Return the cost of a regex in llguidance's syntax, and charge its parts. Wrong syntax is left to llguidance.

    `is_search` says that a match may begin anywhere in the text, as with a schema's pattern.
    """
    flags = set("".join(re.findall(r"\(\?([a-zA-Z]+)", regex)))  # taken to hold everywhere
    if "x" in flags:
        regex = re.sub(r"(?<!\\) ", "", regex)
    ignores_case = "i" in flags
    anywhere = repeat(one_of(ANY_CHARACTER), 0, None)
    groups: list[list[list[Cost]]] = [[[anywhere] * is_search]]  # each open group is a list of alternatives
    at = 0
    while part := _PART.match(regex, at):
        at, kind, sequence = part.end(), part.lastgroup, groups[-1][-1]
        budget.spend(REGEX_PARTS, 1 + len(part[0]) // (4 if ignores_case else 40))
        if kind == "open":
            groups.append([[]])
            NESTING.check(len(groups) - 1, budget.subject)
        elif kind == "close" and len(groups) > 1:
            groups[-2][-1].append(alternatives(groups[-1]))
            groups.pop()
        elif kind == "bar":
            groups[-1].append([anywhere] * (is_search and len(groups) == 1))
        elif kind == "repeat" and sequence:
            sequence[-1] = repeat(sequence[-1], *_read_counts(part))
            REQUIRED_TEXT.check(sequence[-1].required, budget.subject)
        elif part[0] in ("^", r"\A"):
            groups[0][-1].clear()
        elif kind == "text":
            sequence.append(literal(part[0].lower() if ignores_case else part[0]))
        elif kind in ("set", "escape", "dot"):
            if kind == "set":
                characters, at = _read_set(regex, part.start(), budget, ignores_case)
            elif kind == "escape":
                characters = _read_member(part[0], None, budget, ignores_case)
            else:
                characters = ANY_CHARACTER if "s" in flags else ANY_CHARACTER & ~(1 << 10)
            sequence.append(one_of(characters))
    return alternatives(groups[0])


def _read_counts(part: re.Match[str]) -> tuple[int, int | None]:
    if not part["least"]:
        return int(part["repeat"] == "+"), 1 if part["repeat"] == "?" else None
    least, most = (int(digits.lstrip("0")[:10] or 0) for digits in part.group("least", "most"))
    return least, most if part["most"] else None if part["comma"] else least


def _read_set(regex: str, start: int, budget: Budget, ignores_case: bool) -> tuple[int, int]:
    """Return the characters of the set that opens at `start`, and where it ends. Nested sets count as any character."""
    characters, depth, is_nested = 0, 0, False
    for member in _SET_MEMBER.finditer(regex, start):
        budget.spend(REGEX_PARTS)
        if member[1]:
            depth, is_nested = depth + 1, depth > 0
        elif member[2] != "]":
            characters |= _read_member(member[2], member[3], budget, ignores_case)
        elif (depth := depth - 1) == 0:
            if regex[start + 1] == "^":
                characters = ANY_CHARACTER & ~characters | _NON_ASCII
            return ANY_CHARACTER if is_nested else characters, member.start() + 1
    return characters, len(regex)


def _read_member(low: str, high: str | None, budget: Budget, ignores_case: bool) -> int:
    """Return the characters of a range, a character or an escape."""
    letter = low[1:2]
    if letter in ("p", "P"):
        budget.spend(REGEX_PARTS, _PROPERTY_PARTS)
        characters = _LETTERS | _NON_ASCII if low in (r"\pL", r"\p{L}") else ANY_CHARACTER
    elif named := _NAMED_SETS.get(letter.lower()):
        budget.spend(REGEX_PARTS)
        characters = named if letter.islower() else ANY_CHARACTER & ~named
    else:
        characters = character_set([(_code_point(low), _code_point(high or low))])
    if not ignores_case:
        return characters
    if characters & _NON_ASCII and (high or letter.isupper() or letter == "p"):
        budget.spend(REGEX_PARTS, _CASE_FOLDING_PARTS)
    return characters | (characters >> 32 | characters << 32) & _LETTERS if characters & _LETTERS else characters


def _code_point(text: str) -> int:
    if digits := re.fullmatch(r"\\[xuU]\{?([0-9a-fA-F]+)\}?", text):
        return int(digits[1], 16)
    return _CONTROLS.get(text[1:], ord(text[-1]))
