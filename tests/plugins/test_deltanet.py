"""Gated DeltaNet's kernels and the replay against NumPy, on the simulated GPU and on a real one if there is one."""

from contextlib import closing
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

pytest.importorskip("cuda.bindings")

from planted_faults import plant

from treespec_trt.arrays import from_device, run_operation, to_device
from treespec_trt.deltanet import DeltaNet, WalkPlan
from treespec_trt.deltanet_check import (
    Forest,
    LayerOnDevice,
    RandomLayer,
    batch_tensors,
    deltanet_bits_differ,
    deltanet_error,
    random_parents,
)
from treespec_trt.driver import Device, enqueue_all
from treespec_trt.hidden_log import LogHidden, ParentHidden
from treespec_trt.layout import MAX_BATCH_TOKENS, SPAN_WORDS, write_span
from treespec_trt.norm import Quantize
from treespec_trt.replay import PATH_WORDS, Layers, Replay, ReplayAddresses, write_path

TOLERANCE = 1e-4  # float32 gives a few millionths
SMALL = DeltaNet(2, 6, 32, 64, 4, hidden=128, norm_epsilon=1e-6)
SIZES = [
    pytest.param(SMALL, id="32 x 64"),
    pytest.param(DeltaNet(2, 4, 128, 128, 4, hidden=1100, norm_epsilon=1e-6), id="128 x 128"),
    pytest.param(DeltaNet(1, 3, 16, 48, 2, hidden=4, norm_epsilon=0.1), id="16 x 48", marks=pytest.mark.large),
    pytest.param(DeltaNet(1, 1, 64, 256, 3, hidden=64, norm_epsilon=1e-6), id="64 x 256", marks=pytest.mark.large),
    pytest.param(DeltaNet(2, 2, 256, 32, 8, hidden=64, norm_epsilon=1e-6), id="256 x 32", marks=pytest.mark.large),
]
NOWHERE, IN_HAND = -1, -2  # as in kernels/walk_plan.cuh


def binary_tree(count):
    """Return the parents of a complete binary tree, which needs more saved states than a walk has."""
    return [(row - 1) // 2 for row in range(count)]


def assert_same_state(left, right):
    for own, other in zip(left, right, strict=True):
        np.testing.assert_array_equal(own, other)


@pytest.mark.parametrize("operation", SIZES)
def test_random_forests_and_their_commits_match_numpy(device, operation):
    for seed, (rows, pending) in enumerate([(1, 0), (2, 1), (9, 0), (16, 40), (67, 3), (MAX_BATCH_TOKENS, 0)]):
        assert deltanet_error(device, operation, rows, pending, seed) < TOLERANCE, (rows, pending)


@pytest.mark.parametrize("operation", SIZES)
def test_a_path_gets_the_same_bits_in_a_tree_as_token_by_token(device, operation):
    assert not any(deltanet_bits_differ(device, operation, rows, seed=rows) for rows in (5, 64))


@pytest.mark.parametrize("seed", range(4))
def test_a_token_gets_the_same_bits_whether_its_ancestors_are_in_the_batch_pending_or_committed(device, seed):
    generator, count = np.random.default_rng(seed), 63
    layer = RandomLayer.of(SMALL, generator)
    state, tokens = layer.random_state(generator), layer.random_tokens(generator, count)
    tree = Forest(tokens, random_parents(generator, count, chains=seed / 4) if seed else binary_tree(count))
    whole = LayerOnDevice(device, layer, [state]).run(tree)["results"][0]
    np.testing.assert_allclose(whole, layer.expected(state, tree)[1], atol=TOLERANCE)

    in_parts, cuts = LayerOnDevice(device, layer, [state]), [0, *np.sort(generator.choice(60, 3, False)) + 1, count]
    for start, end in pairwise(cuts):
        found = in_parts.run(Forest(tokens[:end], tree.parents[:end], int(start)), padding=2)["results"][0]
        np.testing.assert_array_equal(found[:-2], whole[start:end])

    path = max(map(tree.path_to, range(count)), key=len)
    in_parts.commit(path[:2])
    rest = Forest(tokens[path[2:]], range(-1, len(path) - 3))
    np.testing.assert_array_equal(in_parts.run(rest)["results"][0], whole[path[2:]])


def test_a_prompt_leaves_the_same_state_in_any_chunks_and_that_state_remembers_its_start(device):
    generator = np.random.default_rng(0)
    layer = RandomLayer.of(SMALL, generator)
    state, tokens = layer.random_state(generator), layer.random_tokens(generator, 300)

    def prefill(tokens, cuts):
        on_device = LayerOnDevice(device, layer, [state])
        for chunk in np.split(tokens, cuts):
            results = on_device.run(Forest(chunk, range(-1, len(chunk) - 1)))["results"][0]
            on_device.commit(range(len(chunk)))
        return on_device.state(), results[-1]

    found, last = prefill(tokens, [256])
    states, expected = layer.expected(state, Forest(tokens, range(-1, 299)))
    np.testing.assert_allclose(found.matrices, states[-1].matrices, atol=TOLERANCE)
    np.testing.assert_allclose(last, expected[-1], atol=TOLERANCE)
    assert_same_state(prefill(tokens, [1, 3, 6, 100])[0], found)
    tokens[:3] = layer.random_tokens(generator, 3)
    assert np.abs(prefill(tokens, [256])[1] - last).max() > 10 * TOLERANCE


def test_a_pass_writes_only_its_own_rows_of_the_log_and_quantizes_as_any_activations(device):
    generator = np.random.default_rng(0)
    layer = RandomLayer.of(SMALL, generator)
    on_device = LayerOnDevice(device, layer, [state := layer.random_state(generator)])
    found = on_device.run(Forest(layer.random_tokens(generator, 5), [-1, 0, 0, 2, -1]), padding=3)
    log = found["present_log"][0, 0]
    assert np.isfinite(log[:5]).all() and np.isnan(log[5:]).all()
    assert not found["results"][0, 5:].any()
    quantized = run_operation(device, Quantize(SMALL.value_width), 8, {"input.0": found["results"]})["quantized"]
    np.testing.assert_array_equal(found["quantized"], quantized)
    on_device.commit([])
    assert_same_state(on_device.state(), state)


def test_sequences_that_share_a_pass_and_a_commit_get_the_bits_of_each_alone(device):
    generator = np.random.default_rng(0)
    layer = RandomLayer.of(SMALL, generator)
    sizes = [(3, 7), (1, 33), (1, 1), (200, 2), (2, 1), (1, 9), (5, 16), (1, 3)]  # pending tokens, and the batch's
    forests = [
        Forest(layer.random_tokens(generator, sum(size)), random_parents(generator, sum(size)), size[0])
        for size in sizes
    ]
    forests[4].tokens[:] = np.nan  # which must not reach the other sequences
    earlier = [Forest(each.tokens[: each.pending], each.parents[: each.pending]) for each in forests]
    paths = [each.path_to(len(each.parents) - 1) * (index != 2) for index, each in enumerate(forests)]
    states = [layer.random_state(generator) for _ in forests]

    shared = LayerOnDevice(device, layer, states)
    shared.run(*earlier)
    found, expected = shared.run(*forests, padding=5)["results"][0], [np.zeros((5, SMALL.value_width))]
    shared.commit(*paths)
    for index, state in enumerate(states):
        alone = LayerOnDevice(device, layer, [state])
        alone.run(earlier[index])
        expected.append(alone.run(forests[index])["results"][0])
        alone.commit(paths[index])
        assert_same_state(shared.state(index), alone.state())
    np.testing.assert_array_equal(found, np.vstack(expected))
    assert np.isnan(found).any(axis=1).sum() == 1


def follow_plan(device, parents, pending=0):
    """Check that the plan gives each token its parent's state. Return how many states it saves, and rebuilds."""
    rows = len(parents) - pending
    tensors = batch_tensors([Forest(None, parents, pending)], padding=0, region_size=0)
    steps = run_operation(device, WalkPlan(), rows, tensors)["plan"][0].tolist()
    in_hand, saved, done = -1, {}, {-1, *range(pending)}
    for row, parent_in, save_to, has_children in steps:
        token, parent = pending + row, parents[pending + row]
        assert parent in done and token not in done and has_children == (token in parents)
        assert parent_in == NOWHERE or parent == (in_hand if parent_in == IN_HAND else saved[parent_in])
        saved[save_to], in_hand = parent, token if has_children else parent
        done.add(token)
    return sum(step[2] != NOWHERE for step in steps), sum(step[1] == NOWHERE for step in steps)


def test_a_walk_gives_every_token_its_parents_state_and_seldom_rebuilds_one(device):
    generator = np.random.default_rng(0)
    for count in generator.integers(1, MAX_BATCH_TOKENS + 1, 12).tolist():
        follow_plan(device, random_parents(generator, count, generator.random()), int(generator.integers(count)))
    assert follow_plan(device, range(-1, 255)) == follow_plan(device, [-1] + [0] * 127) == (0, 0)
    comb = [-1] + [row // 4 * 4 for row in range(127)]  # a path of 32, with three leaves at each depth
    assert follow_plan(device, comb) == (0, 0)
    assert follow_plan(device, binary_tree(15)) == (3, 0)
    assert follow_plan(device, binary_tree(255))[1] <= 15
    assert sum(follow_plan(device, random_parents(generator, 64))[1] for _ in range(20)) <= 20


@pytest.mark.parametrize("layers", [0, 3])
def test_one_replay_updates_every_layer_and_the_last_hidden_state_of_each_sequence(device, layers):
    generator, hidden, paths = np.random.default_rng(0), 700, [[0, 2], [], [1, 5, 6, 200, 255]]
    shapes = [(6, 32, 64), (3, SMALL.conv_width), (MAX_BATCH_TOKENS, SMALL.log_width)]
    fields = [(name, np.float32, shape) for name, shape in zip(("state", "window", "log"), shapes, strict=True)]
    region = np.dtype(
        [("layers", [*fields, ("gap", np.float32, 4)], 3), ("last", np.float32, hidden), ("log", "f4", (256, hidden))]
    )
    regions = generator.random(len(paths) * region.itemsize // 4, np.float32).view(region)
    start, stride = to_device(device, regions), region["layers"].base.itemsize
    arrays = [Layers(start + region["layers"].base.fields[name][1], stride) for name, *_ in fields]
    at = ReplayAddresses(*arrays, *(start + region.fields[name][1] for name in ("last", "log")))
    words, spans = (np.zeros((len(paths), size), np.int32) for size in (PATH_WORDS, SPAN_WORDS))
    for index, path in enumerate(paths):
        write_path(words[index], path)
        write_span(spans[index], index * region.itemsize, 0, 0)
    replay = Replay(device, SMALL if layers else None, layers, hidden)
    (launch,) = replay.launches(at, to_device(device, words), to_device(device, spans), len(paths))
    enqueue_all([launch], device.stream)
    found = from_device(device, start, regions)

    for own, path in zip(regions, paths, strict=True):
        for row in path:
            own["last"] = own["log"][row]
            for layer in own["layers"][:layers]:
                inputs, keys, deltas, decays = np.split(layer["log"][row], np.cumsum([SMALL.conv_width, 64, 384]))
                layer["state"] *= np.exp(decays)[:, None, None]
                layer["state"] += keys.reshape(2, 32, 1).repeat(3, axis=0) * deltas.reshape(6, 1, 64)
                layer["window"] = np.vstack([layer["window"][1:], inputs])
    np.testing.assert_allclose(found.view(np.float32), regions.view(np.float32), rtol=1e-5)


@pytest.mark.parametrize("sequences", [1, 3])
def test_each_token_gets_the_hidden_state_that_its_parent_logged(device, sequences):
    generator, width, padding = np.random.default_rng(sequences), 520, 2
    forests = [Forest(None, random_parents(generator, 70 + index), 35 * index) for index in range(sequences)]
    # A region has the last committed token's state, and then the log.
    regions = generator.standard_normal((sequences, 1 + MAX_BATCH_TOKENS, width), np.float32)
    batch, start = batch_tensors(forests, padding, regions[0].nbytes), to_device(device, regions)
    rows, log, is_shared = len(batch["visible"]), start + 4 * width, sequences > 1
    hidden = generator.standard_normal((rows, width), np.float32)
    run_operation(device, LogHidden(width), rows, batch | {"hidden": hidden, "present_log": log}, 0, is_shared)
    found = run_operation(device, ParentHidden(width), rows, batch | {"last_hidden": start, "log": log}, 0, is_shared)

    expected, row = np.zeros_like(hidden), padding * is_shared
    for own, forest in zip(regions, forests, strict=True):
        for token in range(forest.pending, len(forest.parents)):
            own[1 + token], expected[row] = hidden[row], own[1 + forest.parents[token]]
            row += 1
    np.testing.assert_array_equal(found["parents"][0], expected)
    np.testing.assert_array_equal(from_device(device, start, regions), regions)


@pytest.mark.parametrize(
    ("file", "right", "wrong"),
    [
        ("walk_plan.cu", ": token.parent()", ": token.index - 1"),
        ("walk_plan.cu", "in_hand == parent ? IN_HAND : saved_in", "IN_HAND"),
        ("deltanet.cu", "index = token.ancestor_before(index)", "index = max(index - 1, COMMITTED)"),
        ("replay.cu", "channel < CHANNELS;", "channel < 0;"),
        ("replay.cu", "int token = 0; token < path.count", "int token = 1; token < path.count"),
        pytest.param("deltanet.cu", "if (ancestor < token.index)", "if (false)", marks=pytest.mark.large),
        pytest.param("deltanet.cu", "finish_copies();\n                __sync", "__sync", marks=pytest.mark.large),
    ],
    ids=["wrong parent", "last state", "chain's window", "stale window", "missed replay", "no ancestors", "no wait"],
)
def test_a_planted_fault_is_caught(simulate, tmp_path, monkeypatch, file, right, wrong):
    plant(tmp_path, monkeypatch, file, {right: wrong})
    simulate(kernels_only=True)
    with closing(Device()) as device:
        assert deltanet_error(device, SMALL, rows=16, pending=4, seed=1) > 100 * TOLERANCE


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"key_dim": 48}, "key size is 48"),
        ({"value_dim": 24}, "value size is 24"),
        ({"value_dim": 512}, "value size is 512"),
        ({"conv_kernel": 9}, "9 taps"),
        ({"value_heads": 5}, "5 value heads"),
    ],
)
def test_sizes_that_the_kernels_cannot_run_are_named(change, named):
    with pytest.raises(ValueError, match=named):
        replace(SMALL, **change).defines()


@pytest.mark.large
@pytest.mark.parametrize("capability", [75, 89])
def test_27bs_sizes_are_right_with_and_without_asynchronous_copies(simulate, capability):
    simulate(kernels_only=True, capability=capability)
    with closing(Device()) as device:
        assert deltanet_error(device, DeltaNet(16, 48, 128, 128, 4, 5120, 1e-6), rows=16, pending=3) < TOLERANCE
