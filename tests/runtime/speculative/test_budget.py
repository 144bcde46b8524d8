"""Tree sizes under a fake clock."""

import random
import statistics

import pytest

from scripted import PROFILE_KEY, ScriptedBackend, ScriptedDrafter, decoded, peak, profile_of
from treespec.core.tree import Tree
from treespec.decoding.speculative.budget import AdaptiveBudget, Timings
from treespec.drafters.base import Draft, Limits, Verification
from treespec.profiling.cost_model import LatencyEstimator
from treespec.profiling.profile import Profile

COSTS = {
    "flat": lambda size: 10 + 0.01 * size,
    "gentle": lambda size: 9 + size,
    "steep": lambda size: 5 + 5 * size,
    "stepped": lambda size: 10 * -(-size // 4),
    "no sharing": lambda size: 10 * size,
}


def simulate(costs, accuracy, claim=None, profile=None, tokens=600, draft_ms=0, fixed=None):
    """The model counts modulo 8, and a chain drafter's each step is right with the chance `accuracy(position)`."""
    backend, generator = ScriptedBackend(lambda text: peak(len(text) % 8, 9), milliseconds=costs), random.Random(0)
    luck, times = [generator.random() for _ in range(tokens + 50)], []

    def draft(text, limits):
        backend.clock.now += draft_ms / 1000
        times.append(len(text))
        tree = Tree.root(text[-1])
        for node, position in enumerate(range(len(text), len(text) + (16 if fixed is None else fixed))):
            token = position % 8 if luck[position] < accuracy(position) else 8
            tree.add(node, token, tree.probabilities[node] * (claim or accuracy(position)))
        return tree

    table = profile if isinstance(profile, Profile) else profile_of(profile or costs)
    budget = AdaptiveBudget(table) if fixed is None else None
    _, rounds = decoded(backend, [0], tokens, ScriptedDrafter(draft), budget)
    speedup = sum(len(step.tokens) for step in rounds) * costs(1) / (1000 * backend.clock.now - costs(1))
    return speedup, rounds, times


def worked_example():
    tree = Tree.root(0)
    for token, (parent, probability) in enumerate([(0, 0.6), (1, 0.42), (2, 0.336), (0, 0.3), (4, 0.21), (5, 0.168)]):
        tree.add(parent, token, probability)
    return tree


@pytest.mark.parametrize(
    ("costs", "size"),
    [
        (lambda size: 30 + 3 * size, 6),  # the seventh node adds 0.168 / 2.866 to the tokens and 3 / 48 to the time
        (COSTS["flat"], 7),
        (COSTS["no sharing"], 1),
        (COSTS["stepped"], 4),
        (lambda size: 10 if size == 1 else 20, 7),  # past a cliff at which a greedy rule would stop
    ],
)
def test_the_prefix_with_the_most_tokens_per_second_is_chosen(costs, size):
    budget = AdaptiveBudget(profile_of(costs))
    assert budget.size(budget.plan(0, Limits(127, 127)), Draft(worked_example())) == size


@pytest.mark.parametrize("accuracy", [0.3, 0.8])
@pytest.mark.parametrize("name", COSTS)
def test_sizes_from_the_profile_keep_up_with_the_best_fixed_size(name, accuracy):
    best = max(simulate(COSTS[name], lambda _: accuracy, fixed=size)[0] for size in (0, 1, 2, 3, 5, 7, 11, 16))
    assert simulate(COSTS[name], lambda _: accuracy)[0] >= 0.94 * best


@pytest.mark.parametrize(("real", "believed"), [("steep", "flat"), ("no sharing", "gentle"), ("flat", "steep")])
def test_a_wrong_profile_is_corrected(real, believed):
    informed = simulate(COSTS[real], lambda _: 0.6, tokens=1500)[0]
    assert simulate(COSTS[real], lambda _: 0.6, tokens=1500, profile=COSTS[believed])[0] >= 0.9 * informed


def test_a_profile_that_is_wrong_by_a_constant_factor_changes_nothing():
    informed = simulate(COSTS["gentle"], lambda _: 0.6)[0]
    for factor in (0.3, 3):
        speedup = simulate(COSTS["gentle"], lambda _: 0.6, profile=lambda size, f=factor: f * COSTS["gentle"](size))[0]
        assert speedup == pytest.approx(informed, rel=0.02)


@pytest.mark.parametrize("draft_ms", [0, 3])
def test_a_confident_drafter_that_is_wrong_costs_little_and_returns_when_it_is_right(draft_ms):
    assert simulate(COSTS["gentle"], lambda _: 0, claim=0.95, tokens=300, draft_ms=draft_ms)[0] > 0.93

    _, rounds, _ = simulate(COSTS["gentle"], lambda position: position > 300, 0.95, tokens=800, draft_ms=draft_ms)
    assert sum(step.tree_size for step in rounds[100:290]) <= 1.05 * 190
    assert min(len(step.tokens) for step in rounds[-10:]) >= 8


def test_a_costly_drafter_is_paused_when_no_tree_can_pay():
    speedup, _, drafted_at = simulate(COSTS["no sharing"], lambda _: 0.8, draft_ms=3)
    assert speedup > 0.97
    assert len(drafted_at) < 100


@pytest.mark.parametrize("accuracy", [0.5, 0.8, 0.95])
def test_trees_fill_the_bucket_that_they_pay_for(accuracy):
    def costs(size):
        return {1: 10, 4: 10.5, 8: 11.5, 16: 14, 128: 60}[min(each for each in (1, 4, 8, 16, 128) if each >= size)]

    buckets = [1, 4, 8, 16, 128]
    profile = Profile(
        PROFILE_KEY, "measured", "scripted", "test", buckets, [0], [list(map(costs, buckets))], padded=True
    )
    speedup, rounds, _ = simulate(costs, lambda _: accuracy, profile=profile)
    assert {step.tree_size for step in rounds} <= {1, 4, 8, 16}
    assert speedup >= 0.95 * max(simulate(costs, lambda _: accuracy, fixed=size)[0] for size in (3, 7, 15))


def test_nodes_that_cost_more_to_draft_than_they_can_win_are_not_asked_for():
    def min_probability_after(draft_s):
        budget, tree = AdaptiveBudget(profile_of(lambda size: 4)), worked_example()
        for _ in range(60):
            verification = Verification(tree, None, [0, 1], [0, 9])
            budget.record(budget.plan(0, Limits(127, 127)), Draft(tree), verification, Timings(draft_s, 0.004, 0))
        return budget.plan(0, Limits(127, 127)).limits.min_probability

    # A node takes 0.1 ms of a round of 4.7 ms that gives two tokens.
    assert min_probability_after(0.0007) == pytest.approx(2 * 0.1 / 4.7 - 0.003, rel=0.05)
    assert min_probability_after(0) == 0.005


@pytest.mark.parametrize("contexts", [[0], [64, 512], [0, 500, 2048]])
def test_costs_begin_as_the_profile_has_them_at_any_context(contexts):
    table = [[(5 + size) * (1 + context**0.5 / 50) for size in (1, 8, 128)] for context in contexts]
    profile = Profile(PROFILE_KEY, "measured", "scripted", "test", [1, 8, 128], contexts, table)
    costs = LatencyEstimator(profile)
    for context in (0, 32, 480, 512, 1024, 2048, 32_000, 96):
        assert costs.seconds(context) == pytest.approx(profile.seconds(context))


def test_a_wrong_cost_of_one_token_is_corrected_though_all_others_are_right():
    def costs(size):
        return 10 if size == 1 else 30 + size

    informed = simulate(costs, lambda _: 0.5, tokens=1000)[0]
    assert simulate(costs, lambda _: 0.5, tokens=1000, profile=lambda size: 30 + size)[0] >= 0.92 * informed


@pytest.mark.parametrize("seed", range(4))
def test_erratic_load_bends_a_right_profile_little(seed):
    generator, latency = random.Random(seed), LatencyEstimator(profile_of(COSTS["gentle"]))
    shares = []
    for _ in range(600):
        size = generator.choice([1, 4, 6, 8])
        latency.record(0, size, COSTS["gentle"](size) / 1000 * generator.choice([1, 1, 1, 2, 4]))
        seconds = latency.seconds(0, explores=False)
        shares.append(seconds[0] / seconds[7])
    assert statistics.fmean(abs(share / (10 / 17) - 1) for share in shares) < 0.25


def test_a_change_of_load_is_followed_within_a_few_passes_and_a_stall_is_not():
    latency = LatencyEstimator(profile_of(COSTS["gentle"]))

    def one_token_after(*factors):
        for factor in factors:
            latency.record(0, 8, factor * 0.017)
        return 1000 * latency.seconds(0, explores=False)[0]

    assert one_token_after(*[1] * 30, 10) == pytest.approx(10, rel=0.05)
    assert one_token_after(*[1] * 30, *[2] * 5) == pytest.approx(20, rel=0.1)
