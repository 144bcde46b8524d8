"""The papers' trees against searches by brute force."""

import math
from functools import cache
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax

from scripted import profile_of
from treespec.core.beam_search import BeamSearchConfig, BeamSearchResult, beam_search
from treespec.decoding.speculative.budget import BastionBudget, Timings
from treespec.drafters.base import Draft, Limits, Verification
from treespec.drafters.neural.rules import grow_best_first, prune_beams

VOCABULARY, DEPTH = 4, 4


def worked_example(nodes):
    probabilities = np.array([[0.6, 0.3], [0.7, 0.2], [0.8, 0.1]])
    return grow_best_first(
        9, BeamSearchResult(np.arange(6).reshape(3, 1, 2), np.log(probabilities)[:, None]), nodes, 128
    )


def test_ddtree_and_bastion_on_an_example_worked_by_hand():
    tree = worked_example(5)
    assert (tree.tokens, tree.parents) == ([9, 0, 2, 4, 1, 2], [-1, 0, 1, 2, 0, 4])
    assert sum(tree.probabilities) == pytest.approx(2.866)
    budget, draft = BastionBudget(profile_of(lambda rows: 30 + 3 * rows)), worked_example(14)
    for _ in range(200):  # though no draft token is ever accepted
        plan = budget.plan(0, Limits(127, 127))
        assert plan.limits == Limits(127, 127)
        size = budget.size(plan, Draft(draft))
        verification = Verification(draft.prefix(size), None, [0], [8])
        budget.record(plan, Draft(draft), verification, Timings(0, (30 + 3 * size) / 1000, 0))
    assert size == 6


@cache
def log_probs_after(seed, path):
    return log_softmax(np.random.default_rng([seed, len(path), *path]).normal(0, 1.5, VOCABULARY))


def score_of(seed, path):
    return sum(log_probs_after(seed, path[:depth])[token] for depth, token in enumerate(path))


def result_of(seed, search):
    paths = [()]

    def expand(depth, parents, tokens):
        paths[:] = [(*paths[parent], token) for parent, token in zip(parents, tokens, strict=True)] if depth else [()]
        rows = np.array([log_probs_after(seed, path) for path in paths])
        return np.argsort(-rows), -np.sort(-rows)

    return beam_search(9, search, expand)


def paths_of(tree):
    return [tuple(np.array(tree.tokens)[row][1:].tolist()) for row in tree.attention_mask()[1:]]


@given(seed=st.integers(0, 999), nodes=st.integers(1, 40))
def test_a_beam_for_each_node_gives_the_likeliest_paths(seed, nodes):
    tree = grow_best_first(9, result_of(seed, BeamSearchConfig(nodes, DEPTH)), nodes, 8)
    every_path = [path for depth in range(DEPTH) for path in product(range(VOCABULARY), repeat=depth + 1)]
    assert paths_of(tree) == sorted(every_path, key=lambda path: -score_of(seed, path))[:nodes]
    assert tree.probabilities[1:] == pytest.approx([math.exp(score_of(seed, path)) for path in paths_of(tree)], 1e-4)


@given(seed=st.integers(0, 999), nodes=st.integers(1, 40), beams=st.integers(1, 12))
def test_dartree_keeps_the_best_of_its_beams_with_the_bonus(seed, nodes, beams):
    frontier, grown = [()], []
    for _ in range(DEPTH):
        children = [(*path, token) for path in frontier for token in range(VOCABULARY)]
        grown += (frontier := sorted(children, key=lambda path: -score_of(seed, path))[:beams])
    kept = sorted(grown, key=lambda path: 0.2 * len(path) - score_of(seed, path))[:nodes]
    assert paths_of(prune_beams(9, result_of(seed, BeamSearchConfig(beams, DEPTH)), nodes, -0.2)) == sorted(
        kept, key=grown.index
    )
