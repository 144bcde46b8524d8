"""Attention over rings and over another layer's cache, with sinks and a norm of the values, against NumPy."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("cuda.bindings")

from planted_faults import plant

from treespec_trt.attention import EXACT_DEPTH, Attention
from treespec_trt.driver import Device
from treespec_trt.selfcheck import LAYER_CASES, LAYERS, TOLERANCE, BatchCase, expected_attention, layer_error, run_layer

RING, ASSISTANT = LAYERS["gpt-oss"], LAYERS["assistant"]


def random_case(seed):
    """Return a batch that may fill all the room for uncommitted tokens, anywhere in the first turns of a ring."""
    generator = np.random.default_rng(seed)
    rows = int(generator.integers(1, 40))
    pending = [0, 256 - rows, int(generator.integers(200))][seed % 3]
    return BatchCase(int(generator.integers(3 * RING.ring)), rows, pending, ["tree", "prefill"][seed % 2], seed)


def random_inputs(attention, case):
    generator, kv_heads = np.random.default_rng(case.seed), attention.kv_heads
    packed = generator.standard_normal((case.rows, attention.heads + 2 * kv_heads, attention.head_dim), np.float32)
    return packed, generator.standard_normal((2, kv_heads, case.end, attention.head_dim), np.float32)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_matches_numpy_and_reads_no_slot_that_it_cannot_attend_to(device, name):
    for case in (*LAYER_CASES, *map(random_case, range(6 * bool(LAYERS[name].ring)))):
        assert layer_error(device, LAYERS[name], case, has_sinks=case.seed % 2) < TOLERANCE, case


def test_a_ring_gives_the_bits_of_a_whole_cache_and_a_layer_that_shares_it_those_of_its_owner(device):
    for case in (*LAYER_CASES, *map(random_case, range(10, 13))):
        packed, cache = random_inputs(RING, case)
        whole = run_layer(device, replace(RING, ring=0), case, packed, cache)
        assert np.isfinite(whole["attended"]).all()
        np.testing.assert_array_equal(run_layer(device, RING, case, packed, cache)["attended"], whole["attended"])
        written = np.concatenate([whole["present_keys"], whole["present_values"]])
        shared = run_layer(device, LAYERS["shared cache"], case, packed[:, : RING.heads], written)
        np.testing.assert_array_equal(shared["attended"], whole["attended"])


def test_an_assistants_token_gets_the_same_bits_in_any_batch_and_zeros_if_nothing_is_committed(device):
    for committed in (0, 1, 500):
        case = BatchCase(committed, 40, 7, seed=1)
        queries, cache = random_inputs(ASSISTANT, case)
        queries = queries[:, : ASSISTANT.heads]
        together = run_layer(device, ASSISTANT, case, queries, cache)["attended"][0]
        assert np.isfinite(together).all() and together.any() == bool(committed)
        # As the last token of a chain, a row has the position that it has in the tree.
        depth = int(case.positions_and_mask()[0][-1]) - committed
        alone = run_layer(device, ASSISTANT, BatchCase(committed, 1, depth, "prefill"), queries[-1:], cache)
        np.testing.assert_array_equal(alone["attended"][0], together[-1:])


@pytest.mark.parametrize(
    "rule",
    [pytest.param({}, marks=pytest.mark.large), {"causal": True, "skips_first": True}],
    ids=["a block", "EAGLE-3"],
)
def test_a_window_from_the_root_is_the_same_for_every_token(device, rule):
    attention = Attention(2, 1, 32, window=5, window_from_root=True, is_gated=True, **rule)
    for committed in (1, 4, 5, 130):
        case = BatchCase(committed, EXACT_DEPTH + 8, kind="prefill" if rule else "block")
        assert layer_error(device, attention, case) < TOLERANCE
        assert (case.full_mask(5, from_root=True)[:, :committed].sum(axis=1) == min(committed, 4)).all()


def test_the_references_sinks_are_one_more_key_without_a_value():
    attention, case = Attention(2, 1, 16, scale=1.0), BatchCase(0, 1)
    packed = np.ones((1, 4, 16)) / 4  # so the one score is 1
    attended = expected_attention(attention, case, packed, np.zeros((2, 1, 0, 16)), np.array([1, 1 + np.log(3)]))[1]
    np.testing.assert_allclose(attended[0, :, 0], [1 / 2 / 4, 1 / 4 / 4])


@pytest.mark.parametrize("window", [0, 193])
def test_a_ring_without_room_for_its_window_and_a_batch_is_refused(window):
    with pytest.raises(ValueError, match="ring of 448"):
        replace(RING, window=window)


@pytest.mark.large
def test_heads_of_512_are_right_with_turings_instructions(simulate):
    simulate(kernels_only=True, capability=75)
    with closing(Device()) as device:
        assert layer_error(device, LAYERS["Gemma 4"], LAYER_CASES[2]) < TOLERANCE


@pytest.mark.large
@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("gpt-oss", "(!WINDOW || first + key >= oldest) && ", ""),
        ("gpt-oss", "sinks[head] * LOG2_E", "sinks[head]"),
        ("gpt-oss", "RING && slots == RING ? 1 << 30 : slots", "slots"),
        ("assistant", "if (COMMITTED_ONLY && slot >= extent.committed) return false;", ""),
        ("Gemma 4", "[first_chunk + chunk + lane / 16]", "[chunk + lane / 16]"),
        ("Gemma 4", "first += KEYS) {\n        __syncthreads();", "first += KEYS) {"),
    ],
    ids=["reads before the window", "sink in another base", "no wrap", "uncommitted keys", "one slice", "no barrier"],
)
def test_a_planted_fault_is_caught(simulate, tmp_path, monkeypatch, name, right, wrong):
    plant(tmp_path, monkeypatch, "attention.cu", {right: wrong})
    simulate(kernels_only=True)
    with closing(Device()) as device:
        assert layer_error(device, LAYERS[name], LAYER_CASES[2], has_sinks=True) > 2 * TOLERANCE
