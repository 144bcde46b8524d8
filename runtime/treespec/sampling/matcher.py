"""Compiles a grammar into an llguidance matcher, and words llguidance's errors for the user.

llguidance is imported on first use, so that replies without a format work where it is not installed.
"""

import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, TypeVar

from treespec.errors import InvalidRequestError, ResourceError
from treespec.sampling.format_limits import Budget
from treespec.sampling.regex_cost import measure_regex

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

T = TypeVar("T")

_RENEWAL_SECONDS = 2.0  # of work, in which the lexer can grow by some hundreds of megabytes
_STACK_BYTES = 64 << 20  # only the pages that are touched take memory
_STACK_SIZE_LOCK = threading.Lock()  # Python has one stack size for all new threads

_PANIC = "llguidance fails on it, probably because of its size"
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


def compile_matcher(vocabulary: "LLTokenizer", grammar: str, subject: str) -> "Matcher":
    """Compile a Lark grammar, and refuse one with which no reply can begin. `subject` is what the user calls it."""

    def compile_and_begin() -> "LLMatcher":
        matcher = new_matcher(vocabulary, grammar, subject)
        if matcher.is_error() or not any(matcher.compute_bitmask()) or matcher.is_error():
            raise refusal(subject, describe_error(matcher))
        return matcher

    return Matcher(lambda: on_large_stack(compile_and_begin))


class Matcher:
    """The state of one reply in its grammar. It has `LLMatcher`'s methods, and starts afresh when the lexer is full.

    llguidance's lexer keeps a state for every token that any mask has tried, and fails for good at a fixed number of
    them. With the regex `.*[a-m].{20}` that takes fifty tokens. Replaying the reply makes only the states on its path.
    Copies of an `LLMatcher` share their lexer, even deep ones, which is why none is kept for later replies.
    """

    def __init__(self, compile_grammar: Callable[[], "LLMatcher"]) -> None:
        self._compile_grammar, self._matcher = compile_grammar, compile_grammar()
        self._tokens: list[int] = []
        self._seconds = 0.0

    def compute_bitmask(self) -> bytes:
        """Return a bit for each token that may come next."""
        return self._call(lambda matcher: matcher.compute_bitmask())

    def compute_ff_tokens(self) -> list[int]:
        """Return the tokens that must come next."""
        return self._call(lambda matcher: matcher.compute_ff_tokens())

    def validate_tokens(self, tokens: list[int]) -> int:
        """Return how many of these tokens may come next."""
        return self._call(lambda matcher: matcher.validate_tokens(tokens))

    def consume_tokens(self, tokens: list[int]) -> bool:
        """Advance past some tokens, and tell whether they fit."""
        fits = self._call(lambda matcher: matcher.consume_tokens(tokens))
        self._tokens += tokens
        return fits

    def consume_token(self, token: int) -> bool:
        """Advance past a token, and tell whether it fits."""
        return self.consume_tokens([token])

    def is_accepting(self) -> bool:
        """Tell whether the reply may end here."""
        return self._matcher.is_accepting()

    def is_error(self) -> bool:
        """Tell whether the matcher has failed for good."""
        return self._matcher.is_error()

    def get_error(self) -> str:
        """Return llguidance's error, or an empty string."""
        return self._matcher.get_error()

    def _call(self, method: Callable[["LLMatcher"], T]) -> T:
        if self.is_error():
            return method(self._matcher)
        if self._seconds > _RENEWAL_SECONDS:
            self._renew()
        start = time.perf_counter()
        result = method(self._matcher)
        self._seconds += time.perf_counter() - start
        if "lexer error" not in self.get_error()[:100]:
            return result
        self._renew()
        return method(self._matcher)

    def _renew(self) -> None:
        self._matcher, self._seconds = self._compile_grammar(), 0.0
        self._matcher.consume_tokens(self._tokens)


def new_matcher(vocabulary: "LLTokenizer", grammar: str, subject: str) -> "LLMatcher":
    """Return a matcher, which may hold an error. Call this on a large stack."""
    from llguidance import LLMatcher, LLParserLimits

    _check_unicode(grammar, subject)
    # The defaults suit a server that has a millisecond for a mask. A slow mask is better than a failed reply.
    limits = LLParserLimits(
        max_items_in_row=200_000, step_max_items=4_000_000, step_lexer_fuel=100_000_000, verbose_errors=False
    )
    try:
        return LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # Rust's panic, whose class cannot be imported
            raise
        raise refusal(subject, _PANIC) from None


def describe_error(matcher: "Matcher | LLMatcher") -> str:
    """Return why a matcher failed, without the Lark grammar and the settings, which the user never wrote."""
    error = re.split(r"\n *\d+ \| |\n<non-verbose/>|\n +while processing", matcher.get_error())[0]
    if "regex parse error" in error:
        lines = error.splitlines()
        return f"{lines[-1].removeprefix('error: ')[:100]}, in {lines[min(1, len(lines) - 1)].strip()[:100]}"
    error = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", error)
    if "panic" in error[:20]:
        return _PANIC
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
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(function())
        except BaseException as error:
            result.set_exception(error)

    thread = threading.Thread(target=run, name="treespec-format")  # a pool takes no work once the main thread has ended
    with _STACK_SIZE_LOCK:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            thread.start()
        except RuntimeError as error:
            raise ResourceError(f"No thread could compile the format ({error}). Free some memory.") from None
        finally:
            threading.stack_size(usual)
    thread.join()
    return result.result()


def _check_unicode(text: str, subject: str) -> None:
    if re.search("[\ud800-\udfff]", text):
        raise refusal(subject, "it holds half of a surrogate pair, which is no character")
