"""Compiles a grammar into an llguidance matcher, and words llguidance's errors for the user.

llguidance is imported on first use, so that replies without a format work where it is not installed.
"""

import re
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

from treespec.errors import InvalidRequestError, ResourceError
from treespec.sampling.format_limits import Budget
from treespec.sampling.regex_cost import measure_regex

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

T = TypeVar("T")

_STACK_BYTES = 64 << 20  # only the pages that are touched take memory
_STACK_SIZE_LOCK = threading.Lock()  # Python has one stack size for all new threads

# llguidance's words for its own limits, and what they mean to a user.
_EXPLANATIONS = {
    "Current row has|Too many items|max items exceeded": "a text can fit it in too many ways at once",
    "too many states|too many expressions|fuel|lexer precomputation": "its patterns or numbers are too complex",
    "too big|too large|grammar size": "it is too large for llguidance",
    "recursion limit|too deeply|stack level": "it is nested too deeply for llguidance",
    "NoExtension": "no text fits it",
    "circular references": "a $ref that leads back to itself has other keywords beside it",
}


def regex_grammar(regex: str) -> str:
    """Return the Lark grammar of a regex that the whole reply must match. Refuse one that is past the limits."""
    from llguidance import regex_to_lark

    measure_regex(regex, Budget("regex")).check("regex")
    _check_unicode(regex, "regex")
    if (len(regex) - len(regex.rstrip("\\"))) % 2:  # llguidance would drop it
        raise InvalidRequestError("The regex ends with a backslash that escapes nothing. Double it or remove it.")
    return f"start: /{regex_to_lark(regex, '')}/" if regex else 'start: ""'


def compile_matcher(vocabulary: "LLTokenizer", grammar: str, subject: str) -> "LLMatcher":
    """Compile a Lark grammar, and refuse one with which no reply can begin. `subject` is what the user calls it."""

    def compile_and_begin() -> "LLMatcher":
        matcher = new_matcher(vocabulary, grammar, subject)
        if matcher.is_error() or not any(matcher.compute_bitmask()) or matcher.is_error():
            raise refusal(subject, describe_error(matcher))
        return matcher

    return on_large_stack(compile_and_begin)


def new_matcher(vocabulary: "LLTokenizer", grammar: str, subject: str) -> "LLMatcher":
    """Return a matcher, which may hold an error. Call this on a large stack."""
    from llguidance import LLMatcher, LLParserLimits

    _check_unicode(grammar, subject)
    # The defaults suit a server that has a millisecond for a mask. A slow mask is better than a failed reply.
    limits = LLParserLimits(
        max_items_in_row=200_000, step_max_items=4_000_000, step_lexer_fuel=20_000_000, verbose_errors=False
    )
    try:
        return LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # Rust's panic, whose class cannot be imported
            raise
        raise refusal(subject, "llguidance fails on it") from None


def describe_error(matcher: "LLMatcher") -> str:
    """Return why a matcher failed, without the Lark grammar and the settings, which the user never wrote."""
    error = re.split(r"\n *\d+ \| |\n<non-verbose/>|\n +while processing", matcher.get_error())[0]
    if "regex parse error" in error:
        lines = error.splitlines()
        return f"{lines[-1].removeprefix('error: ')[:100]}, in {lines[min(1, len(lines) - 1)].strip()[:100]}"
    error = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", error)
    if "panic" in error[:20]:
        return "llguidance fails on it"
    if not error.startswith(("Unsatisfiable", "Invalid", "invalid", "Expected")):  # these quote the user
        for pattern, explanation in _EXPLANATIONS.items():
            if re.search(pattern, error[:80]):
                return explanation
    return " ".join(error[:300].partition(" Enable 'coerce")[0].split()).rstrip(". ") or "no text fits it"


def refusal(subject: str, reason: str) -> InvalidRequestError:
    """Return the error for a format that is wrong or cannot be enforced."""
    return InvalidRequestError(f"The {subject} cannot be enforced: {reason}. Correct or simplify it.")


def on_large_stack(function: Callable[[], T]) -> T:
    """Call a function on a thread of its own, with a large stack.

    llguidance's compiler recurses for each property, `$ref` and rule. An overflow would end the process, and an app's
    threads may have only 512 KB.
    """
    with ThreadPoolExecutor(1, "treespec-format") as pool:
        with _STACK_SIZE_LOCK:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                result = pool.submit(function)
            except RuntimeError as error:
                raise ResourceError(f"No thread could compile the format ({error}). Free some memory.") from None
            finally:
                threading.stack_size(usual)
        return result.result()


class MatcherCache:
    """Keeps the matchers of the last few grammars, since an agent sends the same tools with every request."""

    def __init__(self, vocabulary: "LLTokenizer", capacity: int = 4) -> None:
        self._vocabulary, self._capacity = vocabulary, capacity
        self._matchers: OrderedDict[str, LLMatcher] = OrderedDict()
        self._lock = threading.Lock()

    def compile(self, grammar: str, subject: str) -> "LLMatcher":
        """Return a matcher that is the caller's own, as `compile_matcher` does."""
        with self._lock:
            if grammar in self._matchers:
                self._matchers.move_to_end(grammar)
                return self._matchers[grammar].deep_copy()
        matcher = compile_matcher(self._vocabulary, grammar, subject)
        with self._lock:
            self._matchers[grammar] = matcher.deep_copy()
            if len(self._matchers) > self._capacity:
                self._matchers.popitem(last=False)
        return matcher


def _check_unicode(text: str, subject: str) -> None:
    if re.search("[\ud800-\udfff]", text):
        raise refusal(subject, "it holds half of a surrogate pair, which is no character")
