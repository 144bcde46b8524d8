"""The compiled drafter against its reference in Python."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax

from reference_auto.auto import ReferenceAutoDrafter
from reference_auto.contexts import MAX_TOKENS
from scripted import logits_of
from treespec.core.beam_search import CHILDREN, BeamSearchConfig, BeamSearchResult, beam_search
from treespec.core.gumbel import Noise
from treespec.core.tree import Tree
from treespec.drafters.base import Draft, Limits, TreePredictions, Verification
from treespec.drafters.ngram.auto import AutoDrafter, NgramTables
from treespec.drafters.ngram.native import load_library
from treespec.drafters.ngram.warm_table import WarmTable


@pytest.fixture(scope="module")
def warm_table(data):
    return WarmTable.load(data / "format-1" / "bundle" / "warm-table.npz")


def random_results(generator, vocabulary):
    def rows(count, width):
        logits = logits_of(log_softmax(generator.normal(0, 4, (count, vocabulary + 1)), axis=1)[:, 1:])
        return logits.ids[:, :width].astype(np.int32), logits.values[:, :width]

    searched = beam_search(
        0, BeamSearchConfig(3, int(generator.integers(5))), lambda depth, parents, _: rows(len(parents), CHILDREN)
    )
    marginals = BeamSearchResult(*(each[:, None] for each in rows(4, 64)))
    return [result for result in (searched, marginals) if generator.random() < 0.6]


@given(seed=st.integers(0, 9999), vocabulary=st.sampled_from([3, 12, 504]), max_ngrams=st.sampled_from([40, 60_000]))
def test_both_propose_the_same_trees_as_they_learn(warm_table, stories, seed, vocabulary, max_ngrams):
    assert load_library(), "pip install -e . compiles it"
    twins = (
        AutoDrafter(NgramTables(load_library(), warm_table, max_ngrams)),
        ReferenceAutoDrafter(warm_table, max_ngrams),
    )
    generator = np.random.default_rng(seed)

    def on_both(method, *arguments):
        return [getattr(drafter, method)(*arguments) for drafter in twins]

    def random_logits(rows):
        return logits_of(generator.normal(0, 2, (rows, vocabulary)))

    for story in generator.choice(stories, 2):  # what the first request teaches lasts into the second
        prompt = [token % vocabulary for token in story["prompt_ids"] + story["greedy_ids"]][
            : generator.integers(1, 90)
        ]
        start, tokens = int(generator.integers(len(prompt))), [int(generator.integers(vocabulary))]
        assert on_both("begin", prompt, start) == [start, start]
        on_both("observe_prompt", start, random_logits(len(prompt) - start))
        for _ in range(8):
            on_both("extend", tokens)
            drafts = [Draft(tree := Tree.root(tokens[-1]))] * 2
            if generator.random() < 0.9:  # or else a round in which drafting is paused
                nodes, depth = (int(generator.choice(choices)) for choices in ([0, 3, 9, 32, 127], [0, 2, 10**10]))
                limits = Limits(nodes, depth, generator.choice([0, 0, 0.02]), generator.random() < 0.8)
                limits = limits._replace(noise=Noise(-seed, len(prompt), 0.7) if generator.random() < 0.4 else None)
                drafts = on_both("propose", limits, random_results(generator, vocabulary))
                tree, expected = (draft.tree for draft in drafts)
                assert (tree.tokens, tree.parents, tree.depths) == (expected.tokens, expected.parents, expected.depths)
                assert tree.sources == expected.sources
                assert tree.probabilities == pytest.approx(expected.probabilities, rel=1e-9)
                tree = tree.prefix(int(generator.integers(1, min(len(tree), 20) + 1)))
            path = [int(generator.integers(len(tree)))]
            while path[0]:
                path.insert(0, tree.parents[path[0]])
            tokens = [*(tree.tokens[node] for node in path[1:]), int(generator.choice(prompt))]
            verification = Verification(tree, random_logits(len(tree)), path, tokens)
            for drafter, draft in zip(twins, drafts, strict=True):
                drafter.observe(draft, verification)


@given(seed=st.integers(0, 9999))
def test_they_agree_on_large_ids_that_collide_in_tables_and_on_equal_logits(warm_table, seed):
    twins = AutoDrafter(NgramTables(load_library(), warm_table)), ReferenceAutoDrafter(warm_table)
    generator = np.random.default_rng(seed)
    ids = generator.choice(MAX_TOKENS, 60, replace=False)

    def random_logits(rows):
        logits = logits_of(generator.normal(0, 2, (rows, len(ids))))
        logits.values[:, 1::2] = logits.values[:, ::2]
        return replace(logits, ids=ids[logits.ids])

    prompt, tokens = generator.choice(ids, 40).tolist(), [int(ids[0])]
    logits = random_logits(len(prompt))
    for drafter in twins:
        drafter.begin(prompt, 0)
        drafter.observe_prompt(0, logits)
    for _ in range(4):
        for drafter in twins:
            drafter.extend(tokens)
        drafts = [drafter.propose(Limits(24, 24)) for drafter in twins]
        tree, expected = (draft.tree for draft in drafts)
        assert (tree.tokens, tree.parents, tree.sources) == (expected.tokens, expected.parents, expected.sources)
        logits, tokens = random_logits(len(tree)), [int(generator.choice(ids))]
        for drafter, draft in zip(twins, drafts, strict=True):
            drafter.observe(draft, Verification(tree, logits, [0], tokens))


@given(seed=st.integers(0, 9999))
def test_predictions_for_a_trees_nodes_count_as_those_of_the_same_beams(warm_table, seed):
    generator = np.random.default_rng(seed)

    def expand(depth, parents, tokens):
        logits = logits_of(log_softmax(generator.normal(0, 4, (len(parents), 20)), axis=1))
        return logits.ids[:, :CHILDREN].astype(np.int32), logits.values[:, :CHILDREN]

    result, tree, places = beam_search(0, BeamSearchConfig(3, 4), expand), Tree.root(0), [(0, 0)]
    for depth, beam in np.ndindex(3, 3):
        parent, rank = divmod(result.chosen[depth, beam], CHILDREN)
        tree.add(places.index((depth, parent)), int(result.ids[depth, parent, rank]), 0)
        places.append((depth + 1, beam))
    rows = tuple(np.transpose(places))
    by_node = TreePredictions(tree.tokens, tree.parents, result.ids[rows], result.log_probs[rows])
    drafter = AutoDrafter(NgramTables(load_library(), warm_table))
    drafter.begin([0], 0)
    assert drafter.propose(Limits(30, 9), [by_node]).tree == drafter.propose(Limits(30, 9), [result]).tree
