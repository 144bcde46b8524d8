"""A checkpoint's `suppress_tokens` are never chosen, and cost a full row of logits only where they might be."""

from dataclasses import replace

import numpy as np
import pytest

from scripted import logits_of
from treespec.core.options import Options
from treespec.sampling.sampler import Sampler

LOGITS = np.random.default_rng(1).normal(0, 1.2, 200).astype(np.float32)
RANKED = np.argsort(-LOGITS).tolist()


def draws(logits, settings, suppressed=None):
    output, all_options = logits_of([logits]), (Options(**settings, seed=seed) for seed in range(100))
    return [Sampler(options, RANKED[:1], suppressed_ids=suppressed).choose(output, 0) for options in all_options]


@pytest.mark.parametrize("suppressed", [RANKED[:2], RANKED[1:3]], ids=["best", "next"])
@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0},
        {"temperature": 0, "repetition_penalty": 9},
        {"temperature": 1},
        {"temperature": 1, "top_k": 64, "top_p": 0.95},
    ],
    ids=str,
)
def test_draws_are_those_of_a_model_that_never_predicts_them(suppressed, settings):
    without = LOGITS.copy()
    without[suppressed] = -1e4
    assert draws(LOGITS, settings, suppressed) == draws(without, settings)


def test_they_are_not_drawn_from_beyond_the_top_logits():
    suppressed = RANKED[64:150]
    assert not set(draws(LOGITS, {"temperature": 1})).isdisjoint(suppressed)
    assert set(draws(LOGITS, {"temperature": 1}, suppressed)).isdisjoint(suppressed)


@pytest.mark.parametrize(("settings", "rank"), [({"temperature": 0}, 1), ({"temperature": 1, "top_k": 64}, 64)])
def test_an_unlikely_one_needs_no_full_row(settings, rank):
    output = replace(logits_of([LOGITS]), all_logits=None)
    assert Sampler(Options(**settings), [0], suppressed_ids=[RANKED[rank]]).choose(output, 0) in RANKED[:rank]
