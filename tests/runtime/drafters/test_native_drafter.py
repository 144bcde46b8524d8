"""The compiled drafter against its Python twin."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax

import treespec
from scripted import logits_of
from treespec.core.beam_search import CHILDREN, BeamSearchConfig, BeamSearchResult, grow
from treespec.core.gumbel import Noise
from treespec.core.tree import Tree
from treespec.decoding.speculative import strategies
from treespec.drafters.base import Limits
from treespec.drafters.ngram.auto import AutoDrafter
from treespec.drafters.ngram.contexts import MAX_TOKENS
from treespec.drafters.ngram.native import NativeAutoDrafter, load_library
from treespec.drafters.ngram.warm_table import WarmTable


@pytest.fixture(scope="module")
def warm_table(data):
    return WarmTable.load(data / "format-1" / "bundle" / "warm-table.npz")


def random_lattices(generator, vocabulary):
    def rows(count, width):
        scores = logits_of(log_softmax(generator.normal(0, 4, (count, vocabulary + 1)), axis=1)[:, 1:])
        return scores.ids[:, :width].astype(np.int32), scores.values[:, :width]

    searched = grow(
        0, BeamSearchConfig(3, int(generator.integers(5))), lambda depth, parents, _: rows(len(parents), CHILDREN)
    )
    marginals = BeamSearchResult(*(each[:, None] for each in rows(4, 64)))
    return [lattice for lattice in (searched, marginals) if generator.random() < 0.6]


@given(seed=st.integers(0, 9999), vocabulary=st.sampled_from([3, 12, 504]), live_keys=st.sampled_from([40, 60_000]))
def test_both_propose_the_same_trees_as_they_learn(warm_table, stories, seed, vocabulary, live_keys):
    assert load_library(), "pip install -e . compiles it"
    twins = (
        NativeAutoDrafter(load_library(), warm_table, live_keys),
        AutoDrafter(warm_table, warm_table.calibration(), live_keys),
    )
    generator = np.random.default_rng(seed)

    def on_both(method, *arguments):
        return [getattr(drafter, method)(*arguments) for drafter in twins]

    def random_scores(rows):
        return logits_of(generator.normal(0, 2, (rows, vocabulary)))

    for story in generator.choice(stories, 2):  # what the first request teaches lasts into the second
        prompt = [token % vocabulary for token in story["prompt_ids"] + story["greedy_ids"]][
            : generator.integers(1, 90)
        ]
        start, tokens = int(generator.integers(len(prompt))), [int(generator.integers(vocabulary))]
        assert on_both("begin", prompt, start) == [start, start]
        on_both("observe_prompt", start, random_scores(len(prompt) - start))
        for _ in range(8):
            on_both("extend", tokens)
            tree = Tree.root(tokens[-1])
            if generator.random() < 0.9:  # or else a round of rest
                nodes, depth = (int(generator.choice(choices)) for choices in ([0, 3, 9, 32, 127], [0, 2, 10**10]))
                limits = Limits(nodes, depth, generator.choice([0, 0, 0.02]), generator.random() < 0.8)
                limits = limits._replace(noise=Noise(-seed, len(prompt), 0.7) if generator.random() < 0.4 else None)
                tree, expected = on_both("propose", limits, random_lattices(generator, vocabulary))
                assert (tree.tokens, tree.parents, tree.depths) == (expected.tokens, expected.parents, expected.depths)
                assert tree.sources == expected.sources
                assert tree.probabilities == pytest.approx(expected.probabilities, rel=1e-7)
                tree = tree.prefix(int(generator.integers(1, min(len(tree), 20) + 1)))
            path = [int(generator.integers(len(tree)))]
            while path[0]:
                path.insert(0, tree.parents[path[0]])
            tokens = [*(tree.tokens[node] for node in path[1:]), int(generator.choice(prompt))]
            on_both("observe", tree, random_scores(len(tree)), path, tokens)


@given(seed=st.integers(0, 9999))
def test_they_agree_on_large_ids_that_collide_in_tables_and_on_equal_logits(warm_table, seed):
    twins = NativeAutoDrafter(load_library(), warm_table), AutoDrafter(warm_table, warm_table.calibration())
    generator = np.random.default_rng(seed)
    ids = generator.choice(MAX_TOKENS, 60, replace=False)

    def random_scores(rows):
        scores = logits_of(generator.normal(0, 2, (rows, len(ids))))
        scores.values[:, 1::2] = scores.values[:, ::2]
        return replace(scores, ids=ids[scores.ids])

    prompt, tokens = generator.choice(ids, 40).tolist(), [int(ids[0])]
    scores = random_scores(len(prompt))
    for drafter in twins:
        drafter.begin(prompt, 0)
        drafter.observe_prompt(0, scores)
    for _ in range(4):
        for drafter in twins:
            drafter.extend(tokens)
        tree, expected = (drafter.propose(Limits(24, 24)) for drafter in twins)
        assert (tree.tokens, tree.parents, tree.sources) == (expected.tokens, expected.parents, expected.sources)
        scores, tokens = random_scores(len(tree)), [int(generator.choice(ids))]
        for drafter in twins:
            drafter.observe(tree, scores, [0], tokens)


def test_the_python_twin_serves_where_nothing_was_compiled(storyteller, story_bundle, stories, monkeypatch):
    compiled = storyteller.generate(stories[0]["prompt"], budget=7)
    monkeypatch.setattr(strategies, "load_library", lambda: None)
    with treespec.load(story_bundle) as model:
        reply = model.generate(stories[0]["prompt"], budget=7)
    assert (reply.token_ids, reply.accepted) == (stories[0]["greedy_ids"], compiled.accepted)
