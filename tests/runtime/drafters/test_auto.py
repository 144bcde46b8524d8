"""`--tree auto`: its trees, its calibration and what it remembers."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import treespec
from reference_auto import features
from reference_auto.calibration import OTHER, Calibration
from reference_auto.contexts import extended
from reference_auto.matches import Matches
from reference_auto.recycled import RecycledLogits
from reference_auto.warm_table import WarmLookup
from scripted import ScriptedBackend, decoded, logits_of, peak
from treespec.decoding.speculative.budget import FixedBudget, RoundPlan
from treespec.drafters.base import Limits, Verification
from treespec.drafters.ngram.auto import AutoDrafter, NgramTables
from treespec.drafters.ngram.native import load_library
from treespec.drafters.ngram.warm_table import WarmTable
from treespec_export.steps.ngram_averages import NgramAverages

TEXTS = st.lists(st.integers(0, 4), min_size=2, max_size=60)


def cold_calibration():
    return Calibration(features.initial_weights(), [1.0] * features.COUNT)


def cold_drafter():
    return AutoDrafter(NgramTables(load_library(), WarmTable.empty()))


def drafter_after(text):
    drafter = cold_drafter()
    drafter.begin(text[:-1], 0)
    drafter.observe_prompt(0, logits_of(np.random.default_rng(len(text)).normal(0, 3, (len(text) - 1, 12))))
    drafter.extend(text[-1:])
    return drafter


def context_of(tokens):
    context = 0
    for token in tokens:
        context = extended(context, token)
    return context


@given(text=TEXTS, nodes=st.integers(0, 40), depth=st.integers(0, 8))
def test_a_tree_is_likeliest_first_and_each_prefix_is_the_smaller_tree(text, nodes, depth):
    drafter = drafter_after(text)
    tree = drafter.propose(Limits(nodes, depth)).tree
    assert len(tree) <= nodes + 1
    assert max(tree.depths) <= depth
    assert tree.probabilities == sorted(tree.probabilities, reverse=True)
    assert len(set(zip(tree.parents, tree.tokens, strict=True))) == len(tree)
    for node in range(len(tree)):
        children = [child for child in range(len(tree)) if tree.parents[child] == node]
        assert all(child > node for child in children)
        assert sum(tree.probabilities[child] for child in children) <= tree.probabilities[node]
    assert drafter.propose(Limits(nodes // 2, depth)).tree == tree.prefix(nodes // 2 + 1)
    assert drafter.propose(Limits(nodes, depth, min_probability=0.05)).tree == tree.prefix(
        sum(p >= 0.05 for p in tree.probabilities)
    )


@given(text=TEXTS)
def test_a_chain_has_no_branches(text):
    assert drafter_after(text).propose(Limits(6, 99, branches=False)).tree.parents == list(range(-1, 6))


@given(text=TEXTS)
def test_matches_agree_with_a_plain_search(text):
    matches = Matches()
    for token in text:
        matches.append(token, written=False)
    expected = []
    for length in features.MATCH_LENGTHS:
        followers = [text[end] for end in range(length, len(text)) if text[end - length : end] == text[-length:]]
        if followers:
            expected = list(dict.fromkeys(reversed(followers)))[:3]
            break
    gapped = features.of_match(len(features.MATCH_LENGTHS), 0, False, False)
    assert [token for token, kind in matches.evidence(matches.context) if token != OTHER and kind < gapped] == expected


def test_calibration_reaches_the_observed_rates():
    calibration, generator = cold_calibration(), random.Random(0)
    evidence, forecasts = [(7, 20), (8, 21), (OTHER, features.OTHER_BIAS)], []
    for _ in range(3000):
        forecasts.append(calibration.predict(evidence))
        calibration.learn(evidence, forecasts[-1], generator.choices([7, 8, 9], [0.6, 0.1, 0.3])[0])
    means = [np.mean([forecast[token] for forecast in forecasts[500:]]) for token in (7, 8, OTHER)]
    assert means == pytest.approx([0.6, 0.1, 0.3], abs=0.03)


@pytest.mark.parametrize("regularity", [0.3, 0.9])
def test_expected_tokens_per_round_come_true(regularity):
    def script(text):
        generator = random.Random(hash(tuple(text[-40:])) + len(text))
        return peak((text[-1] * 7 + 1) % 40 if generator.random() < regularity else generator.randrange(40), 40)

    budget = FixedBudget()
    budget.plan = lambda context, limits: RoundPlan(Limits(7, limits.depth))
    _, rounds = decoded(ScriptedBackend(script), [0], 2000, cold_drafter(), budget)
    late = rounds[len(rounds) // 3 :]
    expected = sum(sum(step.tree.probabilities) for step in late)
    assert sum(len(step.tokens) for step in late) == pytest.approx(expected, rel=0.1)


@given(text=TEXTS, other=TEXTS)
def test_a_draft_teaches_the_same_whatever_was_proposed_after_it(text, other):
    def weights_after(interrupt):
        tables = NgramTables(load_library(), WarmTable.empty())
        drafter, second = AutoDrafter(tables), AutoDrafter(tables)
        drafter.begin(text, 0)
        draft = drafter.propose(Limits(5, 5))
        if interrupt:
            second.begin(other, 0)
            second.propose(Limits(9, 9))
            drafter.propose(Limits(0, 0))
        path = [0, 1][: len(draft.tree)]
        logits = logits_of(np.eye(len(draft.tree), 12))
        drafter.observe(draft, Verification(draft.tree, logits, path, [*draft.tree.tokens[1:2], 4]))
        return tables.calibration()[0].tolist()

    assert weights_after(interrupt=True) == weights_after(interrupt=False)


def test_a_copy_goes_on_after_a_changed_token():
    text = [*range(20, 40), 5, *range(20, 30), 6]  # 6 stands where 30 stood
    matches = Matches()
    for token in text:
        matches.append(token, written=False)
    assert [token for token, _ in matches.evidence(matches.context)] == [31, OTHER]


def test_recycled_logits_stay_within_their_capacity():
    rows = RecycledLogits(features.RECYCLED, memory=3, capacity=100)
    for token in range(1000):
        rows.add(context_of([token, token, token]), ([token], [1.0]))
    assert rows.evidence(context_of([999] * 3), 0)[0][0] == 999
    assert len(list(rows.entries())) <= 100


def test_a_warm_table_holds_the_averages_and_survives_saving(tmp_path):
    averages = NgramAverages()
    averages.add_text([1, 2, 3], [7], np.array([[7, 8]]), np.log([[0.8, 0.2]]))
    averages.add_text([9, 2, 3], [8], np.array([[8, 6]]), np.log([[0.96, 0.04]]))
    averages.to_table(*NgramTables(load_library(), WarmTable.empty()).calibration()).save(tmp_path / "table.npz")
    table, context = WarmTable.load(tmp_path / "table.npz"), context_of([5, 2, 3])
    first, lookup = features.of_average(features.WARM, 1, 2), WarmLookup(table)
    assert lookup.evidence(context, 0) is None
    assert lookup.evidence(context, 1) == [(8, first + 7), (7, first + 6), (6, first + 1)]  # 0.58, 0.4 and 0.02
    assert table.weights.tolist() == pytest.approx(features.initial_weights())


def test_learning_lasts_until_a_reset_and_never_reaches_the_disk(story_bundle, stories, empty_home):
    before = {path: path.read_bytes() for path in story_bundle.iterdir()}
    with treespec.load(story_bundle) as model:
        first, second = (model.generate(stories[0]["prompt"], budget=7) for _ in range(2))
        model.reset()
        third = model.generate(stories[0]["prompt"], budget=7)
    assert len(second.accepted) < len(first.accepted) / 1.5
    assert (third.accepted, third.cached_tokens) == (first.accepted, 0)
    assert {path: path.read_bytes() for path in story_bundle.iterdir()} == before
    assert not empty_home.exists()


def test_a_budget_fixes_the_size(storyteller, stories):
    assert set(storyteller.generate(stories[0]["prompt"], budget=15).tree_sizes) == {16}
