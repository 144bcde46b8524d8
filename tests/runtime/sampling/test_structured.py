"""Schemas and regexes: the reply is valid, and trees change nothing in it."""

import json
import re

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import treespec
from byte_text import EOS, byte_tokenizer
from commands import assert_one_error, run_treespec, succeeded
from internals import generate_observed
from scripted import ScriptedDrafter, babble, peak, random_trees, scripted_model
from treespec import TreespecError
from treespec.core.tree import Source, Tree
from treespec.decoding.speculative.budget import AdaptiveBudget

TOKENIZER = byte_tokenizer()


def record(**fields):
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


PERSON = record(name={"type": "string", "maxLength": 12}, age={"type": "integer", "minimum": 0, "maximum": 120})
SCHEMAS = st.recursive(
    st.sampled_from(
        [
            {"type": "boolean"},
            {"type": "null"},
            {"type": "string", "maxLength": 4},
            {"type": "integer", "minimum": -5, "maximum": 50},
            {"enum": ["red", "rot", "红", 3]},
        ]
    ),
    lambda inner: (
        st.builds(lambda items: {"type": "array", "items": items, "maxItems": 2}, inner)
        | st.dictionaries(st.sampled_from(["a", "größe", 'x "y"']), inner, max_size=3).map(lambda each: record(**each))
    ),
    max_leaves=4,
)


@given(SCHEMAS, st.integers(0, 99), st.sampled_from([0, 1]))
@settings(max_examples=30)
def test_a_reply_follows_its_schema_and_is_the_same_under_any_tree(schema, seed, temperature):
    options = {"schema": schema, "seed": seed, "temperature": temperature}
    plain = (model := scripted_model(babble())).generate(f"{seed}", tree="off", **options)
    assert plain.finish_reason == "stop"
    jsonschema.validate(json.loads(plain.text), schema)
    assert set(plain.tree_sizes) <= {1}
    drafter = random_trees(model.tokenize(f"{seed}") + plain.token_ids, 0.7, 12, 258, seed)
    assert scripted_model(babble(), drafter).generate(f"{seed}", **options).token_ids == plain.token_ids


def test_an_illegal_draft_is_pruned_and_drafting_stays_on():
    """The model would write prose, and the drafter knows it. Both must give way to the schema."""
    wanted = TOKENIZER.encode('{"name": "Ada Lovelace", "age": 36}').ids
    prose, start = TOKENIZER.token_to_id("!"), len(scripted_model(babble()).tokenize("Hi"))
    name = range(start + 10, start + 22)

    def next_wanted(length):
        return wanted[length - start] if 0 <= length - start < len(wanted) else EOS

    def script(text):
        return peak(next_wanted(len(text))) + peak(prose) * 2 * (len(text) not in name)

    def draft(text, limits):
        tree = Tree.root(text[-1])
        for depth in range(3):
            tree.add(depth, next_wanted(len(text) + depth), 0.5)
        tree.add(0, prose, 0.4)
        return tree

    reply, steps = generate_observed(scripted_model(script, ScriptedDrafter(draft)), "Hi", schema=PERSON)
    assert json.loads(reply.text) == {"name": "Ada Lovelace", "age": 36}
    length, guessed = start + 1, 0
    for step in steps[1:]:
        assert prose not in step.tree.tokens or length in name
        guessed += sum(step.tree.sources[node] != Source.GRAMMAR for node in step.path[1:])
        length += len(step.tokens)
    assert guessed >= 6
    assert len(reply.accepted) <= 8


@pytest.mark.parametrize("budget", [1, None])
def test_forced_text_takes_one_round_whatever_the_budget(storyteller, budget, monkeypatch):
    plan = AdaptiveBudget.plan
    monkeypatch.setattr(AdaptiveBudget, "plan", lambda *given: plan(*given)._replace(limits=None))  # always paused
    reply, steps = generate_observed(storyteller, "Hi", regex="The quick brown fox is (old|young)", budget=budget)
    spine = steps[1].tree.sources.count(Source.GRAMMAR)
    assert reply.accepted[0] > spine > 5
    assert (
        reply.token_ids == storyteller.generate("Hi", regex="The quick brown fox is (old|young)", tree="off").token_ids
    )


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.5, "seed": 3, "top_k": 5, "repetition_penalty": 1.2}])
@pytest.mark.parametrize(
    ("drafter", "trees"),
    [("domino", ["auto", "goose", "chain", "dominotree", "dartree"]), ("itself", ["auto", "ddtree"])],
)
def test_real_drafters_stay_exact_under_a_format(drafted_story, stories, drafter, trees, sampling):
    with treespec.load(drafted_story(drafter).folder) as model:
        for form in ({"schema": PERSON}, {"regex": r"Ada and [a-z ]{30,60}\. The end\."}):
            plain = model.generate(stories[0]["prompt"], tree="off", **form, **sampling)
            assert re.fullmatch(form.get("regex", r"\{.*\}"), plain.text)
            for tree in trees:
                reply = model.generate(stories[0]["prompt"], tree=tree, **form, **sampling)
                assert reply.token_ids == plain.token_ids
                assert len(reply.accepted) < len(plain.accepted)


@pytest.mark.parametrize("limit", [{"max_tokens": 5}, {}])
def test_a_spine_stops_at_the_limit_and_at_the_end_of_the_context(limit):
    model = scripted_model(babble(), context=40)
    reply = model.generate("Hi", regex="x{200}", **limit)
    assert reply.text == "x" * limit.get("max_tokens", 40 - reply.prompt_tokens)
    assert reply.finish_reason == ("length" if limit else "context")


@pytest.mark.parametrize("text", ["<|im_end|>x", "use <|im_start|> here", "<|endoftext|>"])
def test_forced_text_may_spell_a_special_token(storyteller, text):
    assert json.loads(storyteller.generate("Hi", schema={"const": {text: text}}).text) == {text: text}
    assert storyteller.generate("Hi", regex=text.replace("|", r"\|")).text == text


def test_formatted_streams_that_overlap_keep_their_places():
    model = scripted_model(babble())
    forms = [{"schema": PERSON}, {"regex": "[0-9]{9}-end"}]
    alone = [model.generate("Hi", **form).text for form in forms]
    streams, texts = [model.stream("Hi", **form) for form in forms], ["", ""]
    for turn in range(200):
        texts[turn % 2] += getattr(next(streams[turn % 2], None), "text", "")
    assert texts == alone


def test_a_format_begins_after_the_thinking():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    written = tokenizer.encode("<think>hm</think>").ids

    def script(text):
        at = len(text) - start
        return peak(written[at] if 0 <= at < len(written) else EOS, 260) + peak(tokenizer.token_to_id("7"), 260) / 2

    model = scripted_model(script, tokenizer=tokenizer)
    start = len(model.tokenize("Hi"))
    reply = model.generate("Hi", regex="[0-9]", think=True)
    assert (reply.thinking, reply.answer) == ("hm", "7")
    assert model.generate("Hi", regex="[0-9]").text == "7"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"schema": {"type": "banana"}}, "schema cannot be enforced.*banana"),
        ({"schema": {"$ref": "other.json"}}, "schema cannot be enforced"),
        ({"schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "schema cannot be enforced"),
        ({"schema": "{}"}, "must be a dict"),
        ({"schema": {"const": float("nan")}}, "JSON can hold"),
        ({"schema": {"title": "x" * 2**20}}, "longer than the limit"),
        ({"regex": "(unclosed"}, "regex cannot be enforced"),
        ({"regex": "a", "schema": {}}, "Drop one"),
    ],
)
def test_a_bad_format_is_refused_at_the_call(storyteller, options, words):
    with pytest.raises(TreespecError, match=words):
        storyteller.stream("Hi", **options)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_schema_file_reads_like_a_clean_one(story_bundle, tmp_path, encoding):
    text = json.dumps(record(größe={"const": "日本"}), indent=2, ensure_ascii=False)
    (tmp_path / "schema.json").write_text(f"\n{text}\n\n", encoding, newline="\r\n")
    output = succeeded(run_treespec("run", story_bundle, "Hi", "--schema", tmp_path / "schema.json"))
    assert json.loads(output) == {"größe": "日本"}


def test_a_broken_schema_file_is_named(story_bundle, tmp_path):
    (tmp_path / "schema.json").write_text('{"type": ')
    assert_one_error(run_treespec("run", story_bundle, "Hi", "--schema", tmp_path / "schema.json"), "schema.json")
