"""A regex is refused at the call or followed to the end of the reply, and failures are worded for users."""

import random
import re
import threading

import llguidance
import pytest
from hypothesis import given
from hypothesis import strategies as st

from format_walks import admits, random_replies, vocabulary
from treespec.errors import InvalidRequestError
from treespec.sampling import matcher as matcher_module
from treespec.sampling.matcher import compile_matcher, describe_error, on_large_stack, regex_grammar


@pytest.mark.parametrize(
    ("regex", "text"),
    [
        ("", ""),
        ("a/b\n\\\\", "a/b\n\\"),
        (r"^\w+$", "größe"),
        (r"(?i)yes|no", "YES"),
        (r"(\S+\s*){1,200}", "many words " * 50),
        (r"([A-Z].{10,200}\. ){3,10}", "A short sentence. " * 5),
        (r"(\w{1,100} ){1,100}", "separated words "),
        (r"([^\n]{1,500}\n){1,500}", "a line\n"),
        (r".{0,100000}", "long"),
        ("|".join(f"word{index}" for index in range(5000)), "word4999"),
    ],
    ids=lambda value: value[:30],
)
def test_a_regex_admits_what_re_matches(regex, text):
    assert re.fullmatch(regex, text)
    assert admits(regex_grammar(regex), text)


@pytest.mark.parametrize(
    ("regex", "words"),
    [
        (r"(\w{1,100}\s?){1,100}", "regex can match one text in too many ways.*4,000.*separator"),
        (r"[0-9]{300}: ([a-z]{ 1, 100 } ?){1,100}", "too many ways"),
        (r"(?x) ( [a-z] {1,100} ) {1,100}", "too many ways"),
        (r"(?i)(a{1,100}A?){1,100}", "too many ways"),
        ("b{300}" + "a?" * 3000, "too many ways"),
        ("a|x{1000}{1000}", "150,000 bytes"),
        ("x{" + "9" * 5000 + "}", "150,000 bytes"),
        ("(" * 100_000, "64 levels"),
        (r"\w" * 30_000, "50,000 parts"),
        (r"(?i)" + r"[\x00-\x{10ffff}]" * 200, "50,000 parts"),
        ("(unclosed", r"regex cannot be enforced: unclosed group, in \(unclosed\. "),
        ("(?=a)a", "look-around"),
        (r"a[^\s\S]", "no text fits"),
        ("a\\", "backslash"),
        ("\ud800", "surrogate"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_a_regex_that_cannot_be_enforced_is_refused_at_the_call(regex, words):
    with pytest.raises(InvalidRequestError, match=words):
        compile_matcher(vocabulary(), regex_grammar(regex), "regex")


REGEXES = st.recursive(
    st.sampled_from(["a", "b", "ab", "é", "/", " ", ".", "[ab]", "[^a]", "[]a]", "[0-9]", r"\.", r"\x41", ""]),
    lambda inner: (
        st.builds("{}{}".format, inner, inner)
        | st.builds("({}|{})".format, inner, inner)
        | st.builds("(?:{}){}".format, inner, st.sampled_from(["*", "+", "?", "*?", "{2}", "{0,3}", "{2,}"]))
    ),
    max_leaves=6,
)


@given(REGEXES, st.text("ab /", max_size=4))
def test_a_regex_agrees_with_re(regex, text):
    grammar = regex_grammar(regex)
    assert admits(grammar, text) == bool(re.fullmatch(regex, text))
    assert all(re.fullmatch(regex, reply) for reply in random_replies(grammar, 3, 12))


@given(st.lists(st.sampled_from([*"()[]{}|*+?^$\\.-,:/a2 \n", "(?", "i", "x", r"\p", r"\w", "&&"]), max_size=8))
def test_any_text_is_refused_as_a_regex_or_followed(parts):
    try:
        grammar = regex_grammar("".join(parts))
        compile_matcher(vocabulary(), grammar, "regex")
    except InvalidRequestError:
        return
    assert all(admits(grammar, reply) for reply in random_replies(grammar, 2, 20))


@pytest.mark.parametrize("cause", ["states", "time"])
def test_a_reply_goes_on_when_the_lexer_is_full(cause, monkeypatch):
    limits, made = llguidance.LLParserLimits, []

    def small_limits(**given):
        made.append(given)
        return limits(**given, max_lexer_states=1000 if cause == "states" else None)

    monkeypatch.setattr(llguidance, "LLParserLimits", small_limits)
    monkeypatch.setattr(matcher_module, "_RENEWAL_SECONDS", 0 if cause == "time" else 1000)
    matcher = compile_matcher(vocabulary(), regex_grammar(".*a.{20}"), "regex")
    text = "".join(random.Random(0).choices("ab", k=300 if cause == "states" else 30))
    for length, token in enumerate(vocabulary().tokenize_str(text)):
        assert any(matcher.compute_bitmask())
        assert matcher.is_accepting() == bool(re.fullmatch(".*a.{20}", text[:length]))
        assert matcher.consume_token(token)
    assert len(made) > 1


def test_a_failure_is_described_without_llguidances_settings():
    matcher = compile_matcher(vocabulary(), 'start: pair\npair: pair pair | "a"', "grammar")
    assert not matcher.consume_tokens(vocabulary().tokenize_str("b"))
    assert matcher.is_error()
    assert not re.search("non-verbose|pair|\n", describe_error(matcher))


def test_a_panic_becomes_a_refusal(monkeypatch):
    def panic(*arguments, **options):
        raise type("PanicException", (BaseException,), {})

    monkeypatch.setattr(llguidance, "LLMatcher", panic)
    with pytest.raises(InvalidRequestError, match="tool's schema cannot be enforced: llguidance fails"):
        compile_matcher(vocabulary(), 'start: "a"', "tool's schema")


def test_the_large_stack_leaves_no_thread_and_no_setting():
    before = threading.stack_size(), threading.active_count()
    assert on_large_stack(threading.get_ident) != threading.get_ident()
    assert (threading.stack_size(), threading.active_count()) == before
