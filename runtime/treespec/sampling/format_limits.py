"""The limits on schemas, regexes and grammars. They keep a format's compilation to about a second."""

from collections import Counter
from typing import NamedTuple

from treespec.errors import InvalidRequestError


class Limit(NamedTuple):
    """The most that a request may have of something. `problem` and `remedy` make the refusal's message."""

    most: int
    problem: str
    remedy: str

    def check(self, amount: float, subject: str) -> None:
        """Refuse an amount past the limit. `subject` is what the user calls the format."""
        if amount > self.most:
            raise LimitError(f"The {subject} {self.problem.format(f'{self.most:,}')}. {self.remedy}.")


class LimitError(InvalidRequestError):
    """A format is past one of the limits."""


SCHEMAS = Limit(1_000, "is one of more than {}, which is the limit for a request", "Send fewer tools")
SUBSCHEMAS = Limit(20_000, "is past the limit of {} subschemas in a request", "Use fewer properties or tools")
NESTING = Limit(64, "is nested deeper than the limit of {} levels", "Flatten it")
REFERENCE_DEPTH = Limit(1_000, "is nested deeper than the limit of {} levels through $ref", "Shorten the chain")
_MERGE_LESS = "Use less allOf, and fewer keywords beside $ref, anyOf and oneOf"
MERGED_SUBSCHEMAS = Limit(40_000, "is past the limit of {} subschemas once they are merged", _MERGE_LESS)
MERGED_NESTING = Limit(128, "is nested deeper than the limit of {} levels once its parts are merged", _MERGE_LESS)
MERGED_TEXT = Limit(4_000_000, "is past the limit of {} bytes of names and values once they are merged", _MERGE_LESS)
PROPERTIES = Limit(10_000, "is past the limit of {} properties in a request", "Use fewer properties or tools")
VALUES = Limit(50_000, "is past the limit of {} enum and const values in a request", "List fewer values")
OBJECT_SIZE = Limit(
    2_000,
    "is past the limit of {} optional properties in an object, or objects in an anyOf. Three required properties "
    "count as one, and all large objects share the limit",
    "Split it into smaller objects",
)
REGEX_PARTS = Limit(
    50_000,
    "is past the limit of {} parts of regexes in a request",
    "Use fewer or shorter patterns, formats and Unicode classes",
)
REGEX_AMBIGUITY = Limit(
    4_000,
    "can match one text in too many ways: at more than the limit of {} places at once",
    "Lower the counts of its repetitions, or put a separator between them",
)
REQUIRED_TEXT = Limit(150_000, "has a part that needs more than the limit of {} bytes of text", "Ask for less")
GRAMMAR_SYMBOLS = Limit(30_000, "is past the limit of {} symbols", "Use fewer rules, or lower its repetition counts")
OPTIONAL_ITEMS = Limit(200, "has more than the limit of {} optional items in a row", "Use a repetition with a count")
GRAMMAR_STEPS = Limit(200_000, "takes more than the limit of {} steps to analyse", "Use fewer recursive rules")


class Budget:
    """Adds up what the formats of one request use of each limit."""

    def __init__(self, subject: str) -> None:
        self.subject = subject
        self.spent: Counter[Limit] = Counter()

    def spend(self, limit: Limit, amount: int = 1) -> None:
        """Count an amount, and refuse as soon as the total is past the limit."""
        self.spent[limit] += amount
        limit.check(self.spent[limit], self.subject)
