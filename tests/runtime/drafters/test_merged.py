"""`auto` with a neural drafter, under a fake clock."""

import random
import shutil
from functools import partial

import numpy as np
import pytest
import torch

import treespec
from checkpoints import edit_tensors
from scripted import ScriptedBackend, peak, profile_of, steps_of
from treespec.core.beam_search import BeamSearchResult
from treespec.decoding.speculative.strategies import Strategies
from treespec.drafters.ngram.warm_table import WarmTable
from treespec.sampling.sampler import Sampler
from treespec_export.pipeline import export

VOCABULARY, DEPTH, TOKENS = 258, 8, 500
COSTS = {
    "flat": lambda rows: 10 + 0.02 * rows,
    "steep": lambda rows: 6 + 4 * rows,
    "stepped": lambda rows: 10 * -(-rows // 8),
}
NOVEL = tuple(random.Random(0).choices(range(VOCABULARY), k=2000))


class ScriptedNeuralDrafter:
    """Marginals that all but promise their first token. The truth is first with the chance `accuracy(position)`."""

    depth, is_conditional, passes = DEPTH, False, 1

    def __init__(self, truth, accuracy, clock, milliseconds):
        self.truth, self.accuracy, self.clock, self.milliseconds, self.runs = truth, accuracy, clock, milliseconds, []

    def begin(self, *_):
        pass

    prefill = catch_up = close = begin

    def new_drafter(self, cache, prompt):
        return self

    def predict(self, text, search):
        self.clock.now += self.milliseconds / 1000
        self.runs.append(len(text))
        ids = []
        for position in range(len(text), len(text) + DEPTH):
            generator = random.Random(position)
            rank = next((rank for rank in range(4) if generator.random() < self.accuracy(position)), 4)
            ids.append([(self.truth[position] + 1 + at) % VOCABULARY for at in range(4)])
            ids[-1].insert(rank, self.truth[position])
        log_probs = np.log(np.tile([0.985, 0.01, 0.003, 0.001], (DEPTH, 1, 1)), dtype=np.float32)
        return [BeamSearchResult(np.array(ids, np.int32)[:, None, :4], log_probs)]


def steps_with(neural, backend, prompt, count, budget=None):
    strategies = Strategies(WarmTable.empty(), lambda _: profile_of(backend.milliseconds), neural, backend.clock)
    return steps_of(backend, prompt, count, partial(strategies.choose, "auto", budget))


def simulate(costs, accuracy, budget=None, truth=NOVEL, neural_ms=2.5, prompt=1):
    """The speed against plain decoding, each round's tokens, and the positions at which the drafter ran."""
    backend = ScriptedBackend(lambda text: peak(truth[len(text)]), milliseconds=costs)
    neural = ScriptedNeuralDrafter(truth, accuracy, backend.clock, neural_ms)
    passes = steps_with(neural, backend, truth[:prompt], TOKENS, budget)
    next(passes)
    started, accepted = backend.clock.now, [len(step.tokens) for step in passes]
    return sum(accepted) * costs(1) / 1000 / (backend.clock.now - started), accepted, neural.runs


@pytest.mark.parametrize("accuracy", [0.05, 0.7])
@pytest.mark.parametrize("name", COSTS)
def test_it_keeps_up_with_the_best_fixed_budget_and_with_plain_decoding(name, accuracy):
    best = max(simulate(COSTS[name], lambda _: accuracy, budget)[0] for budget in (0, 1, 2, 3, 7, 15, 31))
    assert simulate(COSTS[name], lambda _: accuracy)[0] >= 0.97 * best


def test_a_neural_drafter_is_paused_while_it_does_not_pay_and_is_probed_until_it_does():
    _, accepted, runs = simulate(COSTS["flat"], lambda position: position > 250)
    assert 5 < sum(position < 250 for position in runs) < 25
    assert min(accepted[-8:-1]) > DEPTH


def test_a_copy_runs_past_the_block_and_the_neural_drafter_is_back_when_it_ends():
    truth = NOVEL[:400] + NOVEL[:400] + NOVEL[1000:]
    _, accepted, runs = simulate(COSTS["flat"], lambda _: 1, truth=truth, prompt=401)
    assert max(accepted) > 3 * DEPTH
    assert min(position for position in runs if position > 800) <= 803


@pytest.mark.parametrize("stalled", [0, 1, 4])
def test_one_stall_does_not_pause_a_neural_drafter_that_pays(stalled):
    backend = ScriptedBackend(lambda text: peak(NOVEL[len(text)]), milliseconds=COSTS["flat"])
    neural = ScriptedNeuralDrafter(NOVEL, lambda _: 1, backend.clock, 2)
    rounds = 0
    for rounds, _ in enumerate(steps_with(neural, backend, NOVEL[:1], 300)):
        neural.milliseconds = 5000 if rounds % 9 == stalled else 2
    assert len(neural.runs) == rounds


@pytest.fixture(scope="module")
def unfitted_bundle(data, tmp_path_factory):
    """The storyteller with a noisy copy as its draft model. The blend's weights were not fitted to this one."""
    folder, generator = tmp_path_factory.mktemp("unfitted"), torch.Generator().manual_seed(0)

    def add_noise(tensors):
        for name in sorted(name for name in tensors if "proj" in name):
            tensors[name].add_(
                0.6 * tensors[name].float().std() * torch.randn(tensors[name].shape, generator=generator)
            )

    edit_tensors(drafter := shutil.copytree(data / "storyteller", folder / "drafter"), add_noise)
    settings = {"drafter": drafter, "precision": "fp32", "backends": ["cpu"], "warm_prompts": 16}
    return export(data / "storyteller", folder / "bundle", **settings)[0]


@pytest.mark.parametrize("name", ["dflash", "domino", "dspark", "unfitted"])
@pytest.mark.parametrize("budget", [16, 64])
def test_it_takes_fewer_rounds_than_any_single_rule(drafted_story, unfitted_bundle, stories, name, budget):
    with treespec.load((unfitted_bundle if name == "unfitted" else drafted_story(name)).folder) as model:

        def rounds(rule):
            replies = (model.reset() or model.generate(story["prompt"], tree=rule, budget=budget) for story in stories)
            return sum(len(reply.accepted) for reply in replies)

        margin = 0.9 if name == "unfitted" or budget == 64 else 1
        assert rounds("auto") < margin * min(map(rounds, ("chain", "ddtree", "dominotree", "dartree")))


def test_a_neural_drafter_that_knows_the_model_also_knows_its_draws(drafted_story, stories, monkeypatch):
    with treespec.load(drafted_story("itself").folder) as model:

        def rounds():
            model.reset()
            options = {"temperature": 1.3, "budget": 8, "max_tokens": 80}
            return sum(len(model.generate(stories[0]["prompt"], seed=seed, **options).accepted) for seed in range(3))

        reading = rounds()
        monkeypatch.setattr(Sampler, "noise", lambda _: None)
        assert reading < 0.85 * rounds()
