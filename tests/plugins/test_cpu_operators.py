"""The CPU operators, with each ISA variant that this CPU can run."""

import json
from contextlib import closing
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, softmax

import treespec
import treespec_cpu
from caches import cache_of
from checkpoints import bundle_logits, edit_json, quick_export, random_ids, reference_logits
from commands import run_treespec, succeeded
from cpu_nodes import LIBRARY, mxfp4_values, random_matrix, round_to_int8, run
from drafter_checkpoints import make_drafter
from gpu_models import FAMILIES, scaled_checkpoint, wide_checkpoint
from stored_weights import model_with_stored_weights
from treespec import TreespecError
from treespec.backends.base import Batch
from treespec.backends.cpu import native as cpu_native
from treespec.backends.cpu.backend import CpuBackend
from treespec.backends.cpu.executor import PassInputs
from treespec.backends.nvidia.startup.support import GpuSupport
from treespec.core.beam_search import BeamSearchConfig
from treespec.core.tree import Tree
from treespec.diagnostics import doctor
from treespec_cpu import FORMATS
from treespec_export.pipeline import export


@pytest.fixture(params=LIBRARY.kernels)
def kernels(request, monkeypatch):
    monkeypatch.setenv(cpu_native.KERNELS_VARIABLE, request.param)
    return np.array([LIBRARY.kernels[request.param]], np.int32)


@settings(max_examples=50)
@given(
    rows=st.integers(1, 70),
    inputs=st.sampled_from([64, 192, 256]),
    outputs=st.sampled_from([1, 33, 96, 200]),
    formats=st.tuples(*[st.sampled_from(FORMATS)] * 2),
)
def test_matmuls_match_numpy_and_a_row_gets_the_same_bits_in_any_batch(kernels, rows, inputs, outputs, formats):
    generator, (first, second) = np.random.default_rng(rows), formats
    (up, up_weights), (gate, gate_weights) = (random_matrix(generator, outputs, inputs, first) for _ in range(2))
    activations = (generator.standard_t(3, (1, rows, inputs)) * generator.choice([0, 1, 30], (rows, 1))).astype("f")
    further, further_weights = random_matrix(generator, 40, inputs, second)
    norm, addend = (generator.normal(1, 1, shape).astype("f") for shape in (inputs, (1, rows, outputs + 40)))

    def check(expected, *optional, addend=None, **attributes):
        results = run("Product", kernels, activations, up, *optional, addend, columns=outputs, **attributes)
        np.testing.assert_allclose(results, expected, atol=1e-5 * (1 + np.abs(expected).max()))
        last, last_addend = (None if each is None else each[:, -1:].copy() for each in (activations, addend))
        alone = run("Product", kernels, last, up, *optional, last_addend, columns=outputs, **attributes)
        assert alone.tobytes() == results[-1].tobytes()

    plain = round_to_int8(activations[0], first, kernels)
    rms = np.sqrt(np.mean(activations[0] ** 2, axis=1, keepdims=True) + 1e-5)
    normed = round_to_int8(activations[0] * norm, first, kernels) / rms
    gated = (normed @ up_weights.T) * (gates := normed @ gate_weights.T) * expit(gates)
    check(plain @ up_weights.T)
    check(gated, norm, gate)
    gelu = gates / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (gates + 0.044715 * gates**3)))
    check(normed @ up_weights.T * gelu, norm, gate, gelu=1)
    appended = round_to_int8(activations[0], second, kernels) @ further_weights.T
    joined = np.hstack([plain @ up_weights.T, appended]) + addend[0]
    check(joined, None, None, further, addend=addend, further_columns=40)


@pytest.mark.parametrize("weight", [-128, 127])
def test_the_largest_int8_products_do_not_saturate(kernels, weight):
    packed = np.empty(FORMATS[0].packed_shape(1, 64), np.uint8)
    LIBRARY.pack(FORMATS[0], packed, np.full((1, 64), weight, np.int8).view(np.uint8), np.ones((1, 1), np.float16))
    pairs = np.array([[63.5, 63.5], [-63.5, -63.5], [127, 127], [127, 0], [-127, 127], [1.5, 125.5]], np.float32)
    activations = np.tile(pairs, 32)
    expected = weight * round_to_int8(activations, FORMATS[0], kernels).sum(axis=1, keepdims=True)
    np.testing.assert_allclose(run("Product", kernels, activations[None], packed, columns=1), expected, rtol=1e-6)


def test_mxfp4_is_exact_for_every_value_and_far_past_the_range_of_fp16(kernels):
    integers = np.tile(np.arange(16, dtype=np.uint8) * 17, 2)[:, None].repeat(32, axis=1)
    scales = np.repeat(np.array([[20, 20], [230, 230]], np.uint8), 16, axis=0)
    LIBRARY.pack(FORMATS[-1], packed := np.empty(FORMATS[-1].packed_shape(32, 64), np.uint8), integers, scales)
    results = run("Product", kernels, np.full((1, 1, 64), -127, "f"), packed, columns=32)
    np.testing.assert_array_equal(results[0], -127 * mxfp4_values(integers, scales).sum(axis=1))


@settings(max_examples=12)
@given(
    rows=st.integers(1, 20),
    activation=st.sampled_from(treespec_cpu.ACTIVATIONS),
    block_format=st.sampled_from(FORMATS),
    given_arrays=st.tuples(*[st.booleans()] * 5),
)
def test_experts_match_numpy_and_a_row_gets_the_same_bits_in_any_batch(
    kernels, rows, activation, block_format, given_arrays
):
    generator, count, hidden, width = np.random.default_rng(rows), 11, 128, 64
    gate_up, gate_up_weights = random_matrix(generator, count * 2 * width, hidden, block_format)
    down, down_weights = random_matrix(generator, count * hidden, width, block_format)
    inputs, router = (
        generator.normal(0, 1, (1, rows, hidden)).astype("f"),
        generator.normal(0, 0.1, (count, hidden)).astype("f"),
    )
    shapes = [inputs.shape, count, count, count * 2 * width, count * hidden]
    optional = [
        generator.normal(0, 1, shape).astype("f") if is_given else None
        for shape, is_given in zip(shapes, given_arrays, strict=True)
    ]
    routing = {
        "experts": count,
        "chosen": 3,
        "groups": 1,
        "kept_groups": 1,
        "sigmoid": 0,
        "normalises": 1,
        "scale": 1.0,
    }

    def mix(first):
        own = [None if each is None else each[:, first:].copy() for each in (inputs, optional[0])]
        settings = {"width": width, "activation": treespec_cpu.ACTIVATIONS.index(activation), "limit": 0.7}
        return run(
            "Experts", kernels, own[0], router, gate_up, down, None, own[1], *optional[1:], **routing, **settings
        )

    defaults = [inputs, np.ones(count), *map(np.zeros, shapes[2:])]
    router_inputs, scales, router_bias, gate_up_bias, down_bias = (
        default if each is None else each for each, default in zip(optional, defaults, strict=True)
    )
    pairs = (round_to_int8(inputs[0], block_format, kernels) @ gate_up_weights.T + gate_up_bias).reshape(
        rows, count, width, 2
    )
    gate, up = pairs[..., 0], pairs[..., 1]
    activated = {
        "silu": gate * expit(gate) * up,
        "gelu": gate / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) * up,
        "swiglu_oai": gate.clip(max=0.7) * expit(1.702 * gate.clip(max=0.7)) * (up.clip(-0.7, 0.7) + 1),
    }[activation]
    outputs = np.einsum(
        "rew,ehw->reh", round_to_int8(activated, block_format, kernels), down_weights.reshape(count, hidden, width)
    )
    logits = router_inputs[0] @ router.T + router_bias
    weights = softmax(np.where(logits >= np.sort(logits)[:, -3:-2], logits, -np.inf), axis=1) * scales
    expected = np.einsum("re,reh->rh", weights, outputs + down_bias.reshape(count, hidden))
    np.testing.assert_allclose(results := mix(0), expected, atol=2e-3 * np.abs(expected).max())
    assert mix(rows - 1).tobytes() == results[-1].tobytes()


@pytest.mark.parametrize("block_format", FORMATS, ids=str)
def test_an_activation_that_is_not_finite_spreads_to_its_row_alone(kernels, block_format):
    activations = np.ones((1, 3, 64), np.float32)
    activations[0, :2, 9] = np.nan, np.inf
    matrix, _ = random_matrix(np.random.default_rng(0), 8, 64, block_format)
    results = run("Product", kernels, activations, matrix, columns=8)
    assert np.isfinite(results).sum(axis=1).tolist() == [0, 0, 8]


def attention_inputs(packed, cache, committed, positions, mask, frequencies):
    bits = Batch(np.zeros(len(mask)), np.zeros(len(mask)), mask).as_lists()[2]
    batch = PassInputs([0] * len(mask), None, list(positions), bits, 0, False)
    masks = cpu_native.NativeOperators.attention_inputs(None, "", committed, batch)
    return packed[None], cache, masks["layout"], masks["visible"], frequencies


@settings(max_examples=30)
@given(
    seed=st.integers(0, 999),
    heads=st.sampled_from([(2, 2), (6, 2), (5, 1)]),
    head_dim=st.sampled_from([16, 64, 80, 512]),
    window=st.sampled_from([0, 5, 40]),
    softcap=st.sampled_from([0.0, 0.1, 50.0]),
    has_sinks=st.booleans(),
)
def test_attention_matches_numpy_and_a_token_gets_the_same_bits_in_any_tree(
    kernels, seed, heads, head_dim, window, softcap, has_sinks
):
    generator, (heads, kv_heads) = np.random.default_rng(seed), heads
    committed, tree = int(generator.integers(1, 200)), Tree.root(0)
    for node in range(1, int(generator.integers(2, 50))):
        tree.add(int(generator.choice([node - 1, generator.integers(node)])), 0, 1)
    positions = np.concatenate([np.arange(committed), committed + np.array(tree.depths)])
    packed = generator.normal(0, 1.5, (len(positions), (heads + 2 * kv_heads) * head_dim)).astype(np.float32)
    frequencies = (100.0 ** -np.linspace(0, 1, head_dim // int(generator.choice([2, 4])))).astype(np.float32)
    slots = window + len(tree) if window else len(positions)  # a sliding layer gets the smallest ring that will do
    cache = generator.normal(0, 99, treespec_cpu.cache_shape(kv_heads, head_dim, slots)).astype(np.float16)
    sinks, scale = generator.normal(2, 3, heads).astype(np.float32) if has_sinks else None, 1.6 / head_dim**0.5

    def attend(rows, committed, uncommitted, mask, **flags):
        own = packed[rows, : heads * head_dim] if flags else packed[rows]
        inputs = attention_inputs(own, cache, committed, positions[uncommitted], mask, frequencies)
        numbers = {"amplitude": 1.1, "scale": scale, "softcap": softcap, **flags}
        return run("TreeAttention", kernels, *inputs, sinks, heads=heads, head_dim=head_dim, window=window, **numbers)

    def expected(query, slots):
        vectors, pairs = (
            packed[rows := [*slots, query]].reshape(len(rows), -1, head_dim).astype(float),
            len(frequencies),
        )
        rotated = vectors[:, :-kv_heads, :pairs] + 1j * vectors[:, :-kv_heads, pairs : 2 * pairs]
        rotated *= 1.1 * np.exp(1j * positions[rows, None, None] * frequencies)
        vectors[:, :-kv_heads, : 2 * pairs] = np.concatenate([rotated.real, rotated.imag], axis=2)
        cached = vectors[:-1, heads:].astype(np.float16).astype(float).repeat(heads // kv_heads, axis=1)
        keys, values = np.split(cached, 2, 1)
        scores = scale * np.einsum("hd,shd->hs", vectors[-1, :heads], keys)
        scores = softcap * np.tanh(scores / softcap) if softcap else scores
        weights = softmax(np.column_stack([scores, sinks if has_sinks else np.full(heads, -np.inf)]), axis=1)
        return np.einsum("hs,shd->hd", weights[:, :-1], values).ravel()

    prompt, nodes, mask = np.arange(committed), committed + np.arange(len(tree)), tree.attention_mask()
    assert not attend(nodes, 0, nodes, mask, shares_kv=1, committed_only=1).any()
    for chunk in np.split(prompt, range(len(tree), committed, len(tree))):
        attend(chunk, chunk[0], chunk, np.tri(len(chunk), dtype=bool))
    attend(nodes[:1], committed, nodes[:1], mask[:1, :1])  # the root is pending for the others
    attended = attend(nodes[1:], committed, nodes, mask[1:])[-1]

    path, root_window = nodes[mask[-1]], prompt[1 - window :] if window else prompt
    np.testing.assert_allclose(attended, expected(nodes[-1], [*prompt, *path][-window:]), atol=5e-3)

    reread = partial(attend, nodes, committed, nodes, mask, shares_kv=1)
    assert reread()[-1].tobytes() == attended.tobytes()
    np.testing.assert_allclose(reread(window_from_root=1)[-1], expected(nodes[-1], [*root_window, *path]), atol=5e-3)
    only_committed = reread(window_from_root=1, committed_only=1)[-1]
    np.testing.assert_allclose(only_committed, expected(nodes[-1], root_window), atol=5e-3)

    for row in path:  # one token at a time, as plain decoding would
        alone = attend([row], positions[row], [row], np.ones((1, 1), bool))[0]
    assert alone.tobytes() == attended.tobytes()


def valid_inputs(operator):
    kernels = np.array([LIBRARY.kernels["plain"]], np.int32)
    if operator == "Product":
        matrix, further = np.zeros((2, 1, 1088), np.uint8), np.zeros((1, 1, 2112), np.uint8)
        inputs = [np.ones((1, 2, 64), "f"), matrix, np.ones(64, "f"), matrix, further, np.ones((1, 2, 45), "f")]
        return [kernels, *inputs], {"columns": 40, "further_columns": 5}
    cache, mask = np.zeros(treespec_cpu.cache_shape(2, 16, 32), np.float16), np.ones((2, 2), bool)
    inputs = attention_inputs(np.ones((2, 96), "f"), cache, 30, [30, 31], mask, np.ones(8, "f"))
    return [kernels, *inputs], {"heads": 2, "head_dim": 16, "window": 0, "amplitude": 1.0, "scale": 1.0}


@pytest.mark.parametrize(
    ("operator", "place", "change", "words"),
    [
        ("Product", 0, [9], "cannot run"),
        ("Product", 0, [], "kernels must"),
        ("Product", 1, np.ones((2, 64)), "activations must"),
        ("Product", 1, np.ones((1, 2, 65)), "multiple of 64"),
        ("Product", 1, np.ones((1, 2, 128)), "norm must"),
        ("Product", 2, np.ones((2, 2, 1088)), "does not fit"),
        ("Product", 3, np.ones(0), "norm must"),
        ("Product", 4, np.ones((2, 1, 2112)), "gate does not fit"),
        ("Product", 5, np.ones((0, 1, 2112)), "does not fit"),
        ("Product", 6, np.ones((1, 1, 45)), "addend must"),
        ("Product", "further_columns", -1, "out of range"),
        ("Product", 2, np.ones((1, 1, 1088)), "does not fit"),
        ("Product", 2, np.ones((2, 1, 1000)), "does not fit"),
        ("Product", "columns", 0, "out of range"),
        ("TreeAttention", 1, np.ones((1, 2, 95)), "packed must"),
        ("TreeAttention", 2, np.ones((2, 2, 1, 512)), "cache does not fit"),
        ("TreeAttention", 2, np.ones((2, 0, 1, 1024)), "must divide"),
        ("TreeAttention", 3, [31, 0, 31, 32], "do not fit the cache"),
        ("TreeAttention", 3, [-1, 0, 0, 1], "do not fit the cache"),
        ("TreeAttention", 3, [0, 2**31 - 1, 0, 1], "do not fit the cache"),
        ("TreeAttention", 3, [0, 1, 0, 1], "lacks positions"),
        ("TreeAttention", 3, [0, 0, 0, -5], "position is out"),
        ("TreeAttention", 3, [0], "two lengths"),
        ("TreeAttention", 4, np.ones((2, 0)), "lacks bits"),
        ("TreeAttention", 4, np.ones((1, 1)), "lacks bits"),
        ("TreeAttention", 5, np.ones(9), "too many frequencies"),
        ("TreeAttention", "shares_kv", 1, "packed must"),
        ("TreeAttention", "committed_only", 1, "needs shares_kv"),
        ("TreeAttention", "head_dim", 1024, "out of range"),
        ("TreeAttention", "window", -1, "out of range"),
    ],
)
def test_wrong_shapes_and_lengths_are_errors(operator, place, change, words):
    inputs, attributes = valid_inputs(operator)
    assert np.isfinite(run(operator, *inputs, **attributes)).all()
    if isinstance(place, str):
        attributes[place] = change
    else:
        inputs[place] = np.array(change, inputs[place].dtype)
    with pytest.raises(Exception, match=words):
        run(operator, *inputs, **attributes)


@pytest.mark.parametrize(("family", "precision"), list(zip(FAMILIES, ["int4", "int8"] * 4, strict=True)))
def test_a_model_matches_transformers_and_its_logits_do_not_depend_on_the_batch(kernels, tmp_path, family, precision):
    folder, ids = wide_checkpoint(tmp_path / "model", family), random_ids(70)
    bundle = quick_export(folder, precision)
    logits, expected = bundle_logits(bundle, ids), reference_logits(model_with_stored_weights(folder, bundle), ids)
    assert np.abs(logits - expected[:, :258]).mean() < 0.04 * expected.std()  # activations are rounded to int8
    with closing(CpuBackend(bundle, 80, 2)) as backend:
        backend.forward(Batch.causal(ids[:30], 0), cache_of(backend))
        cache_of(backend).commit(range(30))
        for start in range(30, 70, 4):  # each real token comes after a wrong sibling
            tree = Tree.root(ids[start])
            for depth in (1, 2, 3):
                parent = len(tree) - 1
                tree.add(parent, 257, 1), tree.add(parent, ids[start + depth], 1)
            in_tree = backend.forward(
                Batch(np.array(tree.tokens), start + np.array(tree.depths), tree.attention_mask()), cache_of(backend)
            )
            assert in_tree.all_logits[::2].tobytes() == logits[start : start + 4].tobytes()
            cache_of(backend).commit([0, 2, 4, 6])


def test_a_block_drafter_shares_the_packed_head_and_agrees_with_the_stock_operators(tmp_path, monkeypatch):
    target = wide_checkpoint(tmp_path / "target")
    bundle, logits = quick_export(target, "int8", drafter=make_drafter(tmp_path / "drafter", target, "dflash")), []
    assert bundle.manifest.native_matrices.count("head") == 1
    for name in (next(iter(LIBRARY.kernels)), cpu_native.STOCK):
        monkeypatch.setenv(cpu_native.KERNELS_VARIABLE, name)
        with closing(CpuBackend(bundle, 40, 1)) as backend:
            backend.forward(
                Batch(np.array(random_ids(40)), np.arange(40) // 2, np.eye(40, dtype=bool)), cache_of(backend)
            )
            cache_of(backend).commit(range(1, 40, 2))
            logits.append(np.array([*map(backend.draft(5, BeamSearchConfig(0, 4), cache_of(backend)).full, range(4))]))
    # The two sets of operators quantize their activations differently.
    assert 0 < np.abs(logits[0] - logits[1]).mean() < 0.1 * logits[1].std()


def test_values_that_overflow_the_fp16_cache_are_an_error_and_export_avoids_them(tmp_path, caplog):
    folder, ids = scaled_checkpoint(tmp_path / "model", self_attn__v_proj=3e4, self_attn__o_proj=1e-4), random_ids(30)
    with pytest.raises(TreespecError, match=r"overflow fp16.*TREESPEC_CPU_KERNELS=onnxruntime"):
        bundle_logits(quick_export(folder, "int8"), ids)
    bundle, _ = export(folder, tmp_path / "tried", precision="int8", backends=["cpu"], warm_prompts=1)
    assert "slower operators" in caplog.text and not list(bundle.folder.glob("native*"))
    expected = reference_logits(model_with_stored_weights(folder, bundle), ids)[:, :258]
    assert np.abs(bundle_logits(bundle, ids) - expected).mean() < 0.1 * expected.std()


def test_stock_operators_are_used_without_the_library_and_doctor_says_so(tmp_path, data, stories, monkeypatch):
    folder = export_storyteller_in_int8(data, tmp_path)
    assert f"treespec's, with {next(iter(LIBRARY.kernels))} kernels" in succeeded(run_treespec("doctor"))
    monkeypatch.setattr(cpu_native, "load_library", lambda: None)
    with treespec.load(folder) as model:
        assert model.generate(stories[0]["prompt"], max_tokens=9).token_ids == stories[0]["greedy_ids"][:9]
    findings = {each.subject: each.text for each in doctor.describe_machine(GpuSupport(None, {}, False))}
    assert "ONNX Runtime's" in findings["CPU operators"] and "Install treespec again" in findings["CPU operators"]
    monkeypatch.setenv(cpu_native.KERNELS_VARIABLE, "avx2")
    with pytest.raises(TreespecError, match="can be onnxruntime"):
        treespec.load(folder)


def export_storyteller_in_int8(data, tmp_path):
    return export(data / "storyteller", tmp_path / "bundle", precision="int8", backends=["cpu"], warm_prompts=0)[
        0
    ].folder


@pytest.mark.parametrize(
    "change", [{"offset": 10**9}, {"offset": -1}, {"block": 48}, {"shape": [256, 128]}, {"block": None}]
)
def test_a_matrix_that_the_manifest_misdescribes_is_refused(tmp_path, data, change):
    path = export_storyteller_in_int8(data, tmp_path) / "manifest.json"
    tensors = json.loads(path.read_text())["tensors"]
    edit_json(path, tensors=tensors | {"layers.1.qkv": tensors["layers.1.qkv"] | change})
    with pytest.raises(TreespecError, match="again"):
        treespec.load(path.parent).generate("Hi")
