"""The sampler against the logits processors of transformers."""

from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from scripted import ScriptedBackend, ScriptedDrafter, decoded, logits_of
from treespec.backends.logits import HostLogits
from treespec.core.gumbel import gumbel
from treespec.core.options import Options
from treespec.core.tree import Tree
from treespec.sampling.sampler import Sampler


def reference(logits, options, prompt=(0,), written=()):
    """The processed logits. Presence and frequency penalties follow OpenAI's definition."""
    ids, output = torch.tensor([[*prompt, *written]]), torch.tensor(np.array([logits], np.float64))
    if options.repetition_penalty != 1:
        output = transformers.RepetitionPenaltyLogitsProcessor(options.repetition_penalty)(ids, output)
    for token, count in Counter(written).items():
        output[0, token] -= options.presence_penalty + count * options.frequency_penalty
    if options.temperature:
        output = transformers.TemperatureLogitsWarper(options.temperature)(ids, output)
        if options.top_k:
            output = transformers.TopKLogitsWarper(options.top_k)(ids, output)
        output = transformers.TopPLogitsWarper(options.top_p)(ids, output)
        output = transformers.MinPLogitsWarper(options.min_p)(ids, output)
    return output[0]


def assert_drawn_from(counts, probabilities):
    assert counts[probabilities == 0].sum() == 0
    expected = probabilities * counts.sum()
    common = expected >= 5
    cells = [np.append(values[common], values[~common].sum() + 1e-9) for values in (counts, expected)]
    assert stats.chisquare(*cells).pvalue > 1e-3


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.6},
        {"temperature": 2.5},
        {"top_k": 10},
        {"top_k": 100},
        {"top_p": 0.5},
        {"top_p": 0.93},
        {"top_k": 100, "top_p": 0.97},
        {"top_k": 20, "top_p": 0.8, "temperature": 0.7, "repetition_penalty": 1.3},
        {"min_p": 0.2},
        {"min_p": 0.03},
        {"repetition_penalty": 3.0},
        {"repetition_penalty": 0.5, "top_k": 30},
    ],
    ids=str,
)
def test_draws_follow_the_processed_distribution(settings):
    """A fifth of the mass lies outside the top logits, so the tail's bucket matters."""
    logits = np.random.default_rng(1).normal(0, 1.2, 200).astype(np.float32)
    settings = {"temperature": 1.0} | settings
    prompt = [*np.argsort(logits)[-8:].tolist(), *range(20)]
    output = logits_of([logits], settings["temperature"])
    draws = [Sampler(Options(**settings, seed=seed), prompt).choose(output, 0) for seed in range(6000)]
    assert_drawn_from(
        np.bincount(draws, minlength=200), reference(logits, Options(**settings), prompt).softmax(0).numpy()
    )


def test_a_wide_tail_is_drawn_exactly_whichever_tied_tokens_the_backend_puts_on_top():
    logits = np.random.default_rng(2).integers(0, 3, 700).astype(np.float32) / 2 + (np.arange(700) > 500)
    ids = np.argsort(logits, kind="stable")[::-1][None, :64]  # ties to the higher id
    output = HostLogits(ids, logits[ids], logits[None], 1.0)
    draws = [Sampler(Options(temperature=1, seed=seed), [0]).choose(output, 0) for seed in range(15_000)]
    assert_drawn_from(
        np.bincount(draws, minlength=700), np.exp(logits, dtype=float) / np.exp(logits, dtype=float).sum()
    )


OPTIONS = st.builds(
    Options,
    temperature=st.sampled_from([0.0, 0.3, 1.0, 3.0]),
    top_k=st.sampled_from([0, 1, 5, 63, 64, 65, 500]),
    top_p=st.sampled_from([1.0, 0.9, 0.3, 0.0]),
    min_p=st.sampled_from([0.0, 0.01, 1.0]),
    repetition_penalty=st.sampled_from([1.0, 1.2, 50.0, 0.7]),
    presence_penalty=st.sampled_from([0.0, 2.0, -1.0]),
    frequency_penalty=st.sampled_from([0.0, 0.5, -0.5]),
    seed=st.integers(-(2**63), 2**64 - 1),
)


@pytest.mark.parametrize("vocabulary", [5, 64, 65, 600])
@given(options=OPTIONS, seed=st.integers(0, 999))
def test_every_shortcut_gives_the_token_of_the_definition(vocabulary, options, seed):
    generator = np.random.default_rng(seed)
    base = generator.normal(0, 2, vocabulary)
    prompt, written = generator.integers(0, vocabulary, 150).tolist(), []
    sampler = Sampler(options, prompt)
    for position in range(len(prompt), len(prompt) + 12):
        logits = (base + generator.normal(0, 0.3, vocabulary)).astype(np.float32)
        processed = reference(logits, options, prompt, written).numpy()
        order = np.argsort(-processed, kind="stable")
        head, tail = order[:64], order[64:]
        expected = order[0]
        if options.temperature:
            noisy = processed + gumbel(options.seed, position, np.arange(vocabulary))
            bucket = np.logaddexp.reduce(processed[tail]) + gumbel(options.seed, position, np.array([-1]))[0]
            contenders = head
            if bucket > noisy[head].max():
                groups = [tail[tail // 256 == group] for group in range(3)]
                weights = [np.logaddexp.reduce(processed[group]) for group in groups]
                contenders = groups[np.argmax(weights + gumbel(options.seed, position, np.array([-2, -3, -4])))]
            expected = contenders[noisy[contenders].argmax()]
        written.append(sampler.choose(logits_of([logits], sampler.temperature), 0))
        assert written[-1] == expected


@pytest.mark.parametrize(
    "settings", [{}, {"top_p": 0.9}, {"top_k": 20, "top_p": 0.8, "repetition_penalty": 1.1}, {"min_p": 0.05}], ids=str
)
def test_a_full_row_is_rarely_fetched(settings, monkeypatch):
    logits = -1.6 * np.log(np.arange(1, 20_001))  # Zipf's law
    fetches, full = [], HostLogits.full
    monkeypatch.setattr(HostLogits, "full", lambda output, row: fetches.append(row) or full(output, row))
    sampler, output = Sampler(Options(temperature=0.8, seed=0, **settings), [5, 6]), logits_of([logits], 0.8)
    for _ in range(500):
        sampler.choose(output, 0)
    assert len(fetches) <= 15


def test_noise_is_gumbel_and_independent_across_its_keys():
    grid = np.array([[gumbel(seed, position, np.arange(40)) for position in range(40)] for seed in range(40)])
    assert stats.kstest(grid.ravel(), stats.gumbel_r.cdf).pvalue > 1e-3
    assert len(np.unique(grid)) == grid.size
    for axis in range(3):
        assert abs(np.corrcoef(grid.ravel(), np.roll(grid, 1, axis).ravel())[0, 1]) < 0.015


def test_a_lopsided_tree_does_not_skew_pairs_of_tokens():
    table = np.random.default_rng(2).normal(0, 1, (5, 5))
    options = {"temperature": 0.8, "top_p": 0.9}

    def lopsided(text, limits):
        tree = Tree.root(text[-1])
        for parent, token in [(0, 1), (1, 1), (1, 2), (1, 4), (0, 3)]:
            tree.add(parent, token, 0.1)
        return tree

    backend, counts = ScriptedBackend(lambda text: table[text[-1]]), np.zeros((5, 5))
    for seed in range(4000):
        (_, second, third), _ = decoded(backend, [0], 3, ScriptedDrafter(lopsided), seed=seed, **options)
        counts[second, third] += 1
    step = np.array([reference(row, Options(**options)).softmax(0).numpy() for row in table])
    assert_drawn_from(counts.ravel(), ((step[0] @ step)[:, None] * step).ravel())


def test_a_node_is_penalised_for_its_ancestors_and_not_for_their_siblings():
    """Token 1 leads token 2 by 2.5, so it wins three times under a frequency penalty of 1, and then loses."""

    def draft(text, limits):
        tree = Tree.root(text[-1])
        for parent, token in [(0, 2), (1, 1), (0, 1), (3, 2), (4, 1), (3, 1), (6, 1), (6, 2)]:
            tree.add(parent, token, 0.1)
        return tree

    backend = ScriptedBackend(lambda text: [-9, 2.5, 0])
    tokens, rounds = decoded(backend, [1, 1, 1], 5, ScriptedDrafter(draft), frequency_penalty=1)
    assert tokens == [1, 1, 1, 2, 1]
    assert len(rounds) == 1


@given(
    temperature=st.sampled_from([0, 0.5, 3.0]),
    top_k=st.sampled_from([0, 5, 100]),
    top_p=st.sampled_from([1, 0.6, 0.99]),
    min_p=st.sampled_from([0, 0.02]),
    seed=st.integers(0, 99),
)
def test_a_candidate_comes_with_its_probability_after_the_filters(temperature, top_k, top_p, min_p, seed):
    options = Options(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, seed=seed)
    logits, sampler = np.random.default_rng(seed).normal(0, 2, 300).astype(np.float32), Sampler(options, [0])
    output, expected = HostLogits.of_row(logits, sampler.temperature), reference(logits, options).softmax(0)
    for _ in range(5):
        token, probability = sampler.draw_candidate(output, 0, barred=-1, current=-1)
        assert probability == pytest.approx(float(expected[token]), rel=1e-4)
        assert sampler.draw_candidate(output, 0, barred=logits.argmax(), current=-1)[0] != logits.argmax()
