"""A GBNF grammar admits the same replies as in llama.cpp, or is refused at the call."""

import itertools
import json
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from format_walks import admits, random_replies, vocabulary
from treespec.errors import InvalidRequestError
from treespec.sampling.gbnf import gbnf_to_lark
from treespec.sampling.matcher import compile_matcher

RECURSIVE = '\nroot ::= inner | "<" root ">"'


@pytest.mark.parametrize("is_recursive", [False, True])
@pytest.mark.parametrize(
    ("grammar", "admitted", "refused"),
    [
        (r'root ::= "\u00e9\x41\U0001F319\x00\x7f\t\"\\\[/"', ['éA🌙\0\x7f\t"\\[/'], ["é"]),
        (r"root ::= [\u00e0-\u00e9\]\[/&&~~^-]", [*"àé][/&~^-"], ["ê", "a"]),
        (r"root ::= [^a-c\n]", ["d", "🌙"], ["b", "\n", ""]),
        ("root ::= .", ["\n", "é"], ["", "ab"]),
        ('# first\r\nroot ::= ( # why\r\n "#" |\r\n [#] "b" ) # "c"', ["#", "#b"], ["#c"]),
        ('root ::= a-b a_b aB start A\na-b ::= "1"\na_b ::= "2"\naB ::= "3"\nstart ::= "4"\nA ::= "5"', ["12345"], []),
        ('root ::= word "s"\nword ::= [a-z]+', ["cats", "ss"], ["cat", "s"]),
        ('root ::= x "bd" | y\nx ::= "a"\ny ::= "abc"', ["abd", "abc"], ["ab"]),
        ('root ::= "ab"{2} "c"{1,} "d"{ 0 , 2 } "e"{0}', ["ababc", "ababccdd"], ["abc", "abab", "ababcddd", "ababce"]),
        ('root ::= "a"{2}{1,2} | "" |', ["", "aa", "aaaa"], ["aaa"]),
        ('root ::= "a"\nroot ::= "b"\nunused ::= "c" unused', ["b"], ["a"]),
        ('root ::= item ("," root)?\nitem ::= [a-z]+', ["a", "ab,c," * 2000 + "d"], ["a,"]),
        ('root ::= "a" odd | ""\nodd ::= "a" root', ["", "aa" * 3000], ["aaa"]),
        ('root ::= "(" root ")" root | ""', ["(())()"], ["(()", ")("]),
    ],
)
def test_a_grammar_has_gbnfs_meaning(grammar, admitted, refused, is_recursive):
    lark = gbnf_to_lark(grammar.replace("root", "inner") + RECURSIVE if is_recursive else grammar)
    assert [text for text in admitted + refused if admits(lark, text)] == admitted


def test_every_reply_to_a_grammar_of_json_is_json():
    grammar = r"""
        root   ::= (object | array | string | "-"? [1-9] [0-9]{0,5} | "null") blank
        object ::= "{" blank (pair ("," blank pair)*)? "}"
        pair   ::= string blank ":" blank root
        array  ::= "[" blank (root ("," blank root)*)? "]"
        string ::= "\"" ([^"\\\x00-\x1f] | "\\" ["\\nt])* "\""
        blank  ::= ([ \n] blank)?
    """
    lark = gbnf_to_lark(grammar)
    assert admits(lark, json.dumps({"a": [1, None, {"é": "\t"}], "b": {}}, indent=2, ensure_ascii=False))
    assert {type(json.loads(reply)) for reply in random_replies(lark, 30)} >= {str, int}


def test_right_recursion_does_not_fill_the_parsers_rows():
    matcher = compile_matcher(vocabulary(), gbnf_to_lark('root ::= [^.] root | "."'), "grammar")
    assert matcher.consume_tokens(vocabulary().tokenize_str("word " * 10_000))
    assert matcher.validate_tokens(vocabulary().tokenize_str("end.x")) == 4


def doubling(end):
    return "inner ::= r0\n" + "".join(f"r{i} ::= r{i + 1} r{i + 1}\n" for i in range(60)) + f"r60 ::= {end}"


@pytest.mark.parametrize(
    ("grammar", "words"),
    [
        ("", "no rule named root"),
        ("root ::= other", "no rule named other"),
        ('"a"', "line 1, a rule must begin"),
        ('root ::= "a"\nb ::= ("b"', "line 2, a parenthesis"),
        ('root ::= "a', "unexpected"),
        (r'root ::= "\q"', "escape"),
        (r'root ::= "\ud800"', "no character"),
        ('root ::= "a"{3,2}', "counts that rise"),
        (r'root ::= "a" [^\x00-\U0010FFFF]', "empty"),
        ("root ::= <think>", "tokens"),
        ('root ::= root "+" root | "1"', "root is left-recursive"),
        ('root ::= "a"? b\nb ::= root "b" | "c"', "left-recursive"),
        ('root ::= "a" | "b" late\nlate ::= "c" late', "late has no way to end"),
        ('root ::= "a" root root | ""', "root can end with itself twice"),
        ('root ::= "1" ("+" root)*', "can end with itself twice"),
        ('inner ::= "a"{500} ([a-z]+ " "?)*' + RECURSIVE, "rule inner, nothing separates"),
        ('inner ::= line*\nline ::= .* "\\n"' + RECURSIVE, "nothing separates"),
        ('root ::= ([a-z]{1,100} " "?){1,100}', "nothing separates"),
        (doubling('"a"') + RECURSIVE, "150,000 bytes"),
        (doubling('"a"?') + RECURSIVE, "200 optional items"),
        ('inner ::= "a"{0,100000}' + RECURSIVE, "30,000 symbols"),
        ("root ::= " + '"a" ' * 40_000, "30,000 symbols"),
        ("root ::= " + "(" * 10_000, "64 levels"),
    ],
    ids=lambda value: value[:30],
)
def test_a_grammar_that_cannot_be_enforced_is_refused(grammar, words):
    with pytest.raises(InvalidRequestError, match=f"The grammar .*{words}"):
        gbnf_to_lark(grammar)


SYMBOLS = {'"a"': ["a"], '"b"': ["b"], '"ab"': ["ab"], "[ab]": ["a", "b"], '""': [""]}
COUNTS = {"": (1, 1), "?": (0, 1), "*": (0, 9), "+": (1, 9), "{2}": (2, 2), "{1,2}": (1, 2)}
ITEMS = st.tuples(st.sampled_from([*SYMBOLS, "root", "x", "y"]), st.sampled_from(["", "", "", *COUNTS]))
RULES = st.lists(st.lists(ITEMS, min_size=1, max_size=3), min_size=1, max_size=3)
LONGEST = 4


def short_texts(rules):
    """Return all the texts of a grammar up to the length `LONGEST`, by expanding its rules until nothing is new."""

    @cache
    def join(left, right):
        return frozenset(a + b for a in left for b in right if len(a + b) <= LONGEST)

    texts, before = {name: frozenset(SYMBOLS.get(name, ())) for name in [*SYMBOLS, *rules]}, None
    while texts != before:
        before = dict(texts)
        for name, items in ((name, items) for name, options in rules.items() for items in options):
            found = frozenset([""])
            for symbol, count in items:
                least, most = COUNTS[count]
                found = frozenset().union(*[*itertools.accumulate([texts[symbol]] * most, join, initial=found)][least:])
            texts[name] |= found
    return texts["root"]


@given(st.fixed_dictionaries(dict.fromkeys(["root", "x", "y"], RULES)))
@settings(max_examples=30)
def test_any_grammar_is_refused_or_admits_exactly_its_texts(rules):
    lines = [f"{name} ::= " + " | ".join(" ".join(map("".join, items)) for items in rules[name]) for name in rules]
    try:
        lark = gbnf_to_lark("\n".join(lines))
    except InvalidRequestError:
        return
    texts = ["".join(text) for length in range(LONGEST + 1) for text in itertools.product("ab", repeat=length)]
    assert {text for text in texts if admits(lark, text)} == short_texts(rules)
    assert {reply for reply in random_replies(lark, 3, 60) if len(reply) <= LONGEST} <= short_texts(rules)


@given(st.lists(st.sampled_from([*'()[]{}|*+?^\\.-,"#a2 \n', "root", "::=", r"\x", '"a"']), max_size=8))
def test_any_text_is_refused_as_a_grammar_or_followed(parts):
    try:
        lark = gbnf_to_lark("root ::= " + "".join(parts))
    except InvalidRequestError:
        return
    assert all(admits(lark, reply) for reply in random_replies(lark, 2, 20))
