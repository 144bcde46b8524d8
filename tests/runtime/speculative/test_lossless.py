"""Whatever is drafted, the text is that of plain decoding."""

from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

import treespec
from scripted import ScriptedBackend, ScriptedDrafter, babble, decoded, random_trees
from treespec.backends.cpu.backend import CpuBackend
from treespec.bundle.manifest import Bundle
from treespec.core.options import NEURAL_RULES, TREE_RULES
from treespec.core.tree import Tree
from treespec.utils.cpu_info import default_threads

SAMPLING = [
    {},
    {"temperature": 1.5, "seed": 1},
    {"temperature": 2.0, "top_k": 20, "top_p": 0.95, "min_p": 0.001, "repetition_penalty": 1.2, "seed": 2},
    {"temperature": 1.0, "presence_penalty": 1.0, "frequency_penalty": 0.5, "seed": 3},
]
DRAFTS = {
    "accuracy": st.sampled_from([0, 0.3, 0.7, 1]),
    "size": st.integers(0, 40),
    "seed": st.integers(0, 999),
    "sampling": st.sampled_from(SAMPLING),
}


@pytest.fixture(scope="module")
def backend(story_bundle):
    with closing(CpuBackend(Bundle.open(story_bundle), 512, threads=default_threads())) as backend:
        yield backend


@given(**DRAFTS, prompt=st.lists(st.integers(0, 6), min_size=1, max_size=40), spare=st.integers(0, 50))
def test_random_trees_over_a_model_that_notices_any_wrong_token(accuracy, size, seed, sampling, prompt, spare):
    plain, _ = decoded(ScriptedBackend(babble(7)), prompt, 30, **sampling)
    drafter = random_trees(prompt + plain, accuracy, size, 7, seed)
    tokens, rounds = decoded(ScriptedBackend(babble(7), len(prompt) + 30 + spare), prompt, 30, drafter, **sampling)
    assert tokens == plain
    if accuracy == 0:
        assert len(rounds) == 29
    if accuracy == 1 and size:
        assert len(rounds) <= 15


@given(**DRAFTS, story=st.integers(0, 5))
def test_random_trees_over_a_real_graph(backend, stories, accuracy, size, seed, sampling, story):
    prompt = stories[story]["prompt_ids"]
    plain, _ = decoded(backend, prompt, 40, **sampling)
    assert decoded(backend, prompt, 40, random_trees(prompt + plain, accuracy, size, 500, seed), **sampling)[0] == plain


@pytest.mark.parametrize(
    ("shape", "nodes", "first_round"),
    [("flat", 0, 1), ("flat", 1, 2), ("flat", 127, 2), ("chain", 5, 6), ("chain", 127, 128)],
)
def test_trees_of_extreme_shapes(backend, stories, shape, nodes, first_round):
    prompt = stories[0]["prompt_ids"]
    truth = prompt + decoded(backend, prompt, 300)[0]

    def draft(text, limits):
        tree = Tree.root(text[-1])
        for node in range(nodes):
            if shape == "chain":
                tree.add(node, truth[len(text) + node], 1)
            else:  # the right token comes last
                tree.add(0, (truth[len(text)] + nodes - 1 - node) % 500, 1 / nodes)
        return tree

    tokens, rounds = decoded(backend, prompt, 140, ScriptedDrafter(draft))
    assert prompt + tokens == truth[: len(prompt) + 140]
    assert (len(rounds[0].tokens), rounds[0].tree_size) == (first_round, nodes + 1)


def test_greedy_ids_are_those_of_transformers(storyteller, stories):
    for story in stories:
        assert storyteller.tokenize(story["prompt"]) == story["prompt_ids"]
        assert storyteller.generate(story["prompt"]).token_ids == story["greedy_ids"]


@pytest.mark.parametrize("budget", [None, 0, 1, 3, 15, 63, 127])
@pytest.mark.parametrize("tree", [rule for rule in TREE_RULES if rule not in ("off", *NEURAL_RULES)])
def test_every_rule_and_budget_gives_the_ids_of_plain_decoding(storyteller, stories, tree, budget):
    accepted_drafts = 0
    for story, sampling in zip(stories, SAMPLING, strict=False):
        plain = storyteller.generate(story["prompt"], tree="off", max_tokens=90, **sampling)
        reply = storyteller.generate(story["prompt"], tree=tree, budget=budget, max_tokens=90, **sampling)
        assert (reply.token_ids, reply.text, reply.finish_reason) == (plain.token_ids, plain.text, plain.finish_reason)
        assert sum(reply.accepted) == len(reply.token_ids) - 1
        assert all(1 <= kept <= rows for kept, rows in zip(reply.accepted, reply.tree_sizes, strict=True))
        assert max(reply.tree_sizes) <= (128 if budget is None else budget + 1)
        assert set(plain.tree_sizes) == {1}
        accepted_drafts += sum(reply.accepted) - len(reply.accepted)
    assert (accepted_drafts >= 5) == (budget != 0)  # a drafter that proposes nothing would be lossless too


def test_penalties_act_under_trees_as_without_them(storyteller, stories):
    texts = set()
    for penalty in (-2, 0, 2):
        options = {"frequency_penalty": penalty, "max_tokens": 90}
        plain = storyteller.generate(stories[0]["prompt"], tree="off", **options)
        drafted = storyteller.generate(stories[0]["prompt"], budget=15, **options)
        assert drafted.token_ids == plain.token_ids
        assert max(drafted.accepted) > 1
        texts.add(plain.text)
    assert len(texts) == 3


@pytest.mark.parametrize("tree", ["off", "auto", "goose"])
def test_trees_shrink_at_the_end_of_the_context(story_bundle, stories, tree):
    story = stories[0]
    with treespec.load(story_bundle, context=len(story["prompt_ids"]) + 4) as model:
        reply = model.generate(story["prompt"], tree=tree, budget=16)
    assert (reply.token_ids, reply.finish_reason) == (story["greedy_ids"][:4], "context")
