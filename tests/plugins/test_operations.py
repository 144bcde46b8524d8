"""The GPU operations against NumPy, on the simulated GPU and on a real one if there is one.

The quantized matmul is tested in test_matmul.py.
"""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("cuda.bindings")

from treespec_trt.arrays import run_operation, to_device
from treespec_trt.attention import EXACT_DEPTH, Attention
from treespec_trt.driver import Device
from treespec_trt.elementwise import SigmoidGate
from treespec_trt.experts import Experts
from treespec_trt.layout import (
    LAYOUT_WORDS,
    MASK_WORDS,
    MAX_SEQUENCES,
    SPAN_WORDS,
    write_layout,
    write_mask,
    write_span,
)
from treespec_trt.matmul import Product
from treespec_trt.matmul_check import Quantized
from treespec_trt.norm import Concat, Normalize, PerLayerGate, Quantize
from treespec_trt.packing import Embed, Format
from treespec_trt.selfcheck import (
    TOLERANCE,
    VARIANTS,
    BatchCase,
    attention_error,
    expected_attention,
    upload_layout_and_mask,
)
from treespec_trt.top_logits import MAX_VOCAB, TopLogits


def floats(generator, *shape):
    return generator.normal(size=shape).astype(np.float32)


def quantize(values):
    blocks = values.astype(np.float32).reshape(len(values), -1, 64)
    peaks = np.abs(blocks).max(axis=2, keepdims=True)
    integers = np.rint(blocks * (np.float32(127) / np.where(peaks > 0, peaks, 1))).astype(np.int8)
    return Quantized(integers.reshape(values.shape), peaks[..., 0] / np.float32(127))


def read_activations(words):
    """Return the floats that quantized activations stand for, given [1, rows, words] in the kernels' layout."""
    rows, blocks = words.shape[1], words.shape[2] // 17
    integers, scales = np.split(words.ravel(), [16 * blocks * rows])
    integers = integers.view(np.int8).reshape(blocks, rows, 4, 2, 8).transpose(1, 0, 3, 2, 4).reshape(rows, -1)
    return Quantized(integers, scales.view(np.float32).reshape(blocks, rows).T).dequantized()


def rms_norm(values, weights, epsilon):
    return values / np.sqrt(np.mean(np.square(values, dtype=float), axis=-1, keepdims=True) + epsilon) * weights


@pytest.mark.parametrize("width", [64, 192, 1088, 2560])
def test_quantizing_gives_the_bits_of_numpy(device, width):
    generator = np.random.default_rng(width)
    parts = floats(generator, 3, 5, width) * 10.0 ** generator.integers(-6, 6, (3, 5, 1))
    parts[0, 0, :64] = 0
    tensors = {f"input.{index}": part.astype(np.float32) for index, part in enumerate(parts)}
    found = run_operation(device, Quantize(width, 3), 5, tensors)["quantized"]
    np.testing.assert_array_equal(found.ravel(), quantize(np.hstack(parts)).as_activations())


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_number_that_is_not_finite_is_not_rounded_away(device, value):
    values = np.ones((2, 128), np.float32)
    values[1, 70] = value
    with np.errstate(invalid="ignore"):
        found = read_activations(run_operation(device, Quantize(128), 2, {"input.0": values})["quantized"])
    assert np.isfinite(found).reshape(4, 64).all(axis=1).tolist() == [True, True, True, False]


@pytest.mark.parametrize("given", [(), ("update",), ("update", "update_weights", "scalar")], ids=len)
@pytest.mark.parametrize("width", [64, 1344])
def test_normalize_adds_the_update_then_normalizes_and_quantizes(device, width, given):
    generator = np.random.default_rng(0)
    tensors = {name: floats(generator, 3, width) for name in ("input", *given[:1])}
    tensors |= {name: floats(generator, width) for name in ("weights", *given[1:])}
    found, update = run_operation(device, Normalize(width, 0.1), 3, tensors), tensors.get("update", 0)
    total = tensors["input"] + (rms_norm(update, tensors["update_weights"], 0.1) if given[1:] else update)
    total *= tensors.get("scalar", [1])[0]
    np.testing.assert_allclose(found["sum"][0], total, atol=1e-5)
    np.testing.assert_allclose(found["normed"][0], rms_norm(total, tensors["weights"], 0.1), atol=1e-5)
    np.testing.assert_array_equal(found["quantized"].ravel(), quantize(found["normed"][0]).as_activations())


@pytest.mark.parametrize("width", [32, 1088])
def test_concatenating_norms_the_inputs_that_have_weights(device, width):
    generator = np.random.default_rng(0)
    parts, weights = floats(generator, 3, 5, width), floats(generator, width)
    tensors = {f"input.{index}": part for index, part in enumerate(parts)} | {"weights.1": weights}
    found = run_operation(device, Concat(width, 3, 0.1), 5, tensors)
    expected = np.hstack([parts[0], rms_norm(parts[1], weights, 0.1), parts[2]])
    np.testing.assert_allclose(found["results"][0], expected, atol=1e-5)
    assert_quantized_if_possible(found, width)


def assert_quantized_if_possible(found, width):
    assert ("quantized" in found) == (width % 64 == 0)
    if "quantized" in found:
        np.testing.assert_array_equal(found["quantized"].ravel(), quantize(found["results"][0]).as_activations())


def gelu(values):
    return values / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (values + 0.044715 * values**3)))


@pytest.mark.parametrize("width", [12, 256, 1088])
def test_the_per_layer_gate_reads_its_own_layers_columns(device, width):
    generator, hidden = np.random.default_rng(0), 9
    shapes = {"gates": (5, width), "projected": (5, 3, width), "embeddings": (5, 3, width), "weights": (width,)}
    tensors = {name: floats(generator, *shape) for name, shape in shapes.items()}
    tensors["embeddings"] /= np.sqrt(width)
    found = run_operation(device, PerLayerGate(width, 1, 3, hidden, 0.1), 5, tensors)
    normed = rms_norm(tensors["projected"][:, 1] / np.sqrt(hidden), tensors["weights"], 0.1)
    expected = gelu(tensors["gates"]) * (normed + np.sqrt(width) * tensors["embeddings"][:, 1]) / np.sqrt(2)
    np.testing.assert_allclose(found["results"][0], expected, atol=1e-5)
    assert_quantized_if_possible(found, width)


@pytest.mark.parametrize("width", [96, 576])
def test_the_sigmoid_gate_matches_numpy_and_is_quantized_if_its_width_allows(device, width):
    values, gates = floats(np.random.default_rng(0), 2, 3, width)
    gates[0, :2] = -200, 200
    found = run_operation(device, SigmoidGate(width), 3, {"values": values, "gates": gates})
    np.testing.assert_allclose(found["results"][0], values / (1 + np.exp(-gates.astype(float))), atol=1e-6)
    assert_quantized_if_possible(found, width)


def test_tokens_are_looked_up_in_a_packed_or_a_plain_table_and_never_outside_it(device):
    generator = np.random.default_rng(0)
    table, tokens = Quantized.random_matrix(generator, 75, 192, Format.INT8), np.int32([*range(75), -1, 2**31 - 1])
    expected = table.dequantized()[tokens.clip(0, 74)] * 1.5
    for bits, stored in [(8, table.pack_on(device)), (32, table.dequantized().astype(np.float32))]:
        found = run_operation(device, Embed(75, 192, bits, 1.5), len(tokens), {"tokens": tokens, "table": stored})
        np.testing.assert_allclose(found["embeddings"][0], expected, rtol=1e-6)


@pytest.mark.parametrize(("width", "top"), [(5, 5), (258, 64), (4097, 128), (49_152, 64), (MAX_VOCAB, 128)])
def test_top_logits_are_sorted_with_ties_to_the_lower_id(device, width, top):
    generator = np.random.default_rng(width)
    # A few threads get all the largest logits, which gives the most candidates to rank.
    crowded = floats(generator, width)
    crowded[np.arange(width) % 256 < top] += 100
    rows = [
        floats(generator, width),
        generator.integers(-2, 1, width) * -0.5,
        np.zeros(width),
        np.arange(width),
        crowded,
    ]
    logits = np.array(rows[-2:] if width == MAX_VOCAB else rows, np.float32)
    logits[0, 1] = -0.0
    found = run_operation(
        device, TopLogits(width, top), len(logits), {"logits": logits, "temperature": np.float32([0.3])}
    )
    ids = np.argsort(-logits, kind="stable")[:, :top]
    np.testing.assert_array_equal(found["top_ids"][0], ids)
    np.testing.assert_array_equal(found["top_logits"][0], np.take_along_axis(logits, ids, 1))
    np.testing.assert_allclose(found["log_totals"].ravel(), np.logaddexp.reduce(logits / 0.3, 1, float), rtol=1e-5)


def test_token_ids_take_the_place_of_the_top_logits_indices(device):
    generator = np.random.default_rng(0)
    logits, token_ids = floats(generator, 2, 5000), generator.permutation(MAX_VOCAB)[:5000]
    found = run_operation(device, TopLogits(5000, 64), 2, {"logits": logits, "token_ids": np.float32(token_ids)})
    np.testing.assert_array_equal(found["top_ids"][0], token_ids[np.argsort(-logits)[:, :64]])


def test_logits_that_are_not_finite_affect_only_their_own_logsumexp_and_leave_valid_ids(device):
    logits = floats(np.random.default_rng(0), 5, 5000)
    logits[1:4, 4500], logits[3, :300] = (np.nan, np.inf, -np.nan), np.nan
    found = run_operation(device, TopLogits(5000, 64), 5, {"logits": logits, "first_scored": np.int32([1])})
    assert np.isfinite(found["log_totals"]).ravel().tolist() == [False] * 4 + [True]
    assert (found["top_ids"][0, 0] == -1).all()  # skipped
    assert all(len({*ids} & {*range(5000)}) == 64 for ids in found["top_ids"][0, 1:].tolist())


@pytest.mark.parametrize("inputs", [1, 16, 301, 520])
def test_the_float_matmul_matches_numpy_and_a_row_gets_the_same_bits_alone(device, inputs):
    generator = np.random.default_rng(0)
    rows, weights = (
        floats(generator, 11, inputs),
        {"first": floats(generator, 7, inputs), "bias": floats(generator, 7)},
    )
    found, alone = (
        run_operation(device, Product(inputs, (7,), (32,)), len(each), weights | {"input": each})["results"][0]
        for each in (rows, rows[5:6])
    )
    np.testing.assert_allclose(found, rows @ weights["first"].T + weights["bias"], atol=1e-4)
    np.testing.assert_array_equal(alone, found[5:6])


def expected_mixture(experts, inputs, router, bias, gate_up, down):
    logits = inputs.astype(float) @ router.T
    scores = 1 / (1 + np.exp(-logits)) if experts.sigmoid else np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    biased = (scores + bias).reshape(len(inputs), experts.groups, -1)
    group_ranks = np.argsort(np.argsort(-np.sort(biased)[..., -2:].sum(2)))
    biased = np.where(group_ranks[..., None] < experts.kept_groups, biased, -np.inf).reshape(len(inputs), -1)
    gate_up, down = (each.dequantized().reshape(experts.count, -1, each.integers.shape[1]) for each in (gate_up, down))
    results = np.zeros(inputs.shape)
    for row, values in enumerate(quantize(inputs).dequantized()):
        chosen = np.argsort(-biased[row])[: experts.chosen]
        weights = experts.scale * scores[row, chosen] / (scores[row, chosen].sum() if experts.normalizes else 1)
        for expert, weight in zip(chosen, weights, strict=True):
            gate, up = (gate_up[expert] @ values).reshape(-1, 2).T
            results[row] += weight * down[expert] @ quantize((gate / (1 + np.exp(-gate)) * up)[None]).dequantized()[0]
    return results


@pytest.mark.parametrize(
    "experts",
    [
        Experts(128, 64, 4, count=6, chosen=2, normalizes=True),
        Experts(64, 128, 8, count=5, chosen=5),
        Experts(64, 64, 4, count=300, chosen=3, groups=6, kept_groups=2, sigmoid=True, normalizes=True, scale=2.5),
        Experts(128, 64, Format.INT4_BLOCK_32_MINIMA, count=6, chosen=2, down_bits=Format.INT8),
        Experts(64, 128, Format.INT4_BLOCK_32, count=5, chosen=3, down_bits=Format.INT4_MINIMA),
    ],
    ids=["softmax", "all", "groups", "minima and int8", "blocks of 32 and minima"],
)
def test_experts_match_numpy_and_a_row_gets_the_same_bits_alone(device, experts):
    generator, hidden, count = np.random.default_rng(0), experts.hidden, experts.count
    gate_up = Quantized.random_matrix(generator, count * 2 * experts.width, hidden, Format(experts.bits))
    down = Quantized.random_matrix(generator, count * hidden, experts.width, Format(experts.down_bits or experts.bits))
    router, bias = floats(generator, count, hidden) / 8, floats(generator, count) / 8 * experts.sigmoid
    weights = {"router": router, "bias": bias, "gate_up": gate_up.pack_on(device), "down": down.pack_on(device)}

    def mix(inputs):
        tensors = {"input": inputs, "quantized": quantize(inputs).as_activations(), "shared": inputs}
        return run_operation(device, experts, len(inputs), weights | tensors)["mixed"][0]

    inputs = floats(generator, 21, hidden)
    found = mix(inputs)
    np.testing.assert_allclose(
        found - inputs, expected_mixture(experts, inputs, router, bias, gate_up, down), atol=5e-3
    )
    np.testing.assert_array_equal(mix(inputs[13:14]), found[13:14])
    weights["shared_gate"], routed = floats(generator, hidden) / 8, found - inputs
    found = mix(inputs)
    gates = 1 / (1 + np.exp(-inputs @ weights["shared_gate"]))
    np.testing.assert_allclose(found, routed + gates[:, None] * inputs, atol=1e-5)
    np.testing.assert_array_equal(mix(inputs[13:14]), found[13:14])
    inputs[:20] = np.nan  # as in TensorRT's builder, which runs a plugin on whatever its buffers hold
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(mix(inputs)[20], found[20])


@pytest.mark.parametrize(
    "experts",
    [
        Experts(128, 64, 4, count=9, chosen=3, normalizes=True, activation="gelu"),
        Experts(64, 192, Format.MXFP4, count=7, chosen=4, normalizes=True, activation="swiglu_oai", swiglu_limit=0.8),
        Experts(12, 20, 32, count=4, chosen=2, normalizes=True, activation="swiglu_oai", swiglu_limit=0.8),
    ],
    ids=["gelu", "MXFP4", "fp32"],
)
def test_experts_take_biases_scales_another_activation_and_the_routers_own_input(device, experts):
    generator, hidden, width, count = np.random.default_rng(0), experts.hidden, experts.width, experts.count
    shapes = {"router": (count, hidden), "router_bias": (count,), "expert_scales": (count,)}
    shapes |= {"gate_up_bias": (count, 2 * width), "down_bias": (count, hidden)}
    weights, stacks = {name: floats(generator, *shape) / 4 for name, shape in shapes.items()}, {}
    for name, (outputs, inputs) in {"gate_up": (2 * width, hidden), "down": (hidden, width)}.items():
        if experts.bits == 32:
            weights[name] = stacks[name] = floats(generator, count, outputs, inputs) / 4
        else:
            matrix = Quantized.random_matrix(generator, count * outputs, inputs, Format(experts.bits))
            weights[name], stacks[name] = matrix.pack_on(device), matrix.dequantized().reshape(count, outputs, -1)

    def mix(inputs, router_inputs):
        tensors = {"input": inputs, "router_input": router_inputs}
        tensors |= {} if experts.bits == 32 else {"quantized": quantize(inputs).as_activations()}
        return run_operation(device, experts, len(inputs), weights | tensors)["mixed"][0]

    def multiply(name, expert, values):
        rounded = values if experts.bits == 32 else quantize(values[None]).dequantized()[0]
        return stacks[name][expert] @ rounded + weights[f"{name}_bias"][expert]

    inputs, router_inputs = floats(generator, 2, 21, hidden)
    expected = np.zeros(inputs.shape)
    for row, logits in enumerate(router_inputs @ weights["router"].T + weights["router_bias"]):
        chosen = np.argsort(-logits)[: experts.chosen]
        for expert, share in zip(chosen, np.exp(logits[chosen]) / np.exp(logits[chosen]).sum(), strict=True):
            gate, up = multiply("gate_up", expert, inputs[row]).reshape(-1, 2).T
            limited = gate.clip(max=0.8)
            oai = (up.clip(-0.8, 0.8) + 1) * limited / (1 + np.exp(-1.702 * limited))
            gated = gelu(gate) * up if experts.activation == "gelu" else oai
            expected[row] += share * weights["expert_scales"][expert] * multiply("down", expert, gated)
    found = mix(inputs, router_inputs)
    np.testing.assert_allclose(found, expected, atol=1e-3)
    np.testing.assert_array_equal(mix(inputs[13:14], router_inputs[13:14]), found[13:14])


CAUSAL = {
    name: Attention(**vars(settings), causal=True, norm_epsilon=0.01)
    for name, settings in VARIANTS.items()
    if settings.heads * settings.head_dim % 64 == 0 < settings.heads
} | {"head 16, groups of 20": Attention(20, 1, 16, (1.0, 0.1, 0.01), causal=True, norm_epsilon=0.01)}
# Qwen3.5's attention, which turns a quarter of each head, and that of its MTP head.
QWEN3_5 = {
    f"groups of {group}": Attention(
        group, 1, 256, tuple(1e7 ** -(np.arange(32) / 32)), skips_first=group == 6, causal=True, is_gated=True
    )
    for group in (4, 6, 8)
}


@pytest.mark.parametrize("variant", CAUSAL)
def test_causal_attention_norms_its_heads_and_matches_numpy_at_any_depth(device, variant):
    attention, generator = CAUSAL[variant], np.random.default_rng(0)
    heads, kv_heads, head_dim = attention.heads, attention.kv_heads, attention.head_dim
    weights = {name: 1 + floats(generator, head_dim) / 4 for name in ("query_weights", "key_weights")}
    for case in (
        BatchCase(0, 1),
        BatchCase(20, 9, seed=1),
        BatchCase(330, 7, 150, seed=2),
        BatchCase(3, 90, kind="prefill"),
    ):
        packed, earlier = 3 * floats(generator, case.rows, heads + 2 * kv_heads, head_dim), case.end - case.rows
        packed[:, -kv_heads:] /= 3
        cache = np.full((2, kv_heads, case.end + 3, head_dim), np.nan, np.float16)
        cache[:, :, :earlier] = floats(generator, 2, kv_heads, earlier, head_dim)
        tensors = dict(zip(("layout", "visible"), upload_layout_and_mask(device, case), strict=True))
        tensors |= {"packed": packed, "present_keys": cache[0], "present_values": cache[1], **weights}
        found = read_activations(run_operation(device, attention, case.rows, tensors, case.end + 3)["attended"])
        packed[:, :heads] = rms_norm(packed[:, :heads], weights["query_weights"], 0.01)
        packed[:, heads:-kv_heads] = rms_norm(packed[:, heads:-kv_heads], weights["key_weights"], 0.01)
        expected = expected_attention(attention, case, packed, cache[:, :, :earlier])[1].reshape(case.rows, -1)
        np.testing.assert_allclose(found, expected, atol=TOLERANCE + np.abs(expected).max() / 254)


def attention_and_expected(device, attention, case, expected_as):
    """Return the float results of a gated attention, and NumPy's for the settings `expected_as`."""
    generator, earlier = np.random.default_rng(case.seed), case.end - case.rows
    packed = floats(generator, case.rows, attention.heads + 2 * attention.kv_heads, attention.head_dim)
    cache = floats(generator, 2, attention.kv_heads, case.end, attention.head_dim).astype(np.float16)
    cache[1, :, 0] = 100 * attention.skips_first  # a value that would show, however small its weight
    tensors = dict(zip(("layout", "visible"), upload_layout_and_mask(device, case), strict=True))
    tensors |= {"packed": packed, "present_keys": cache[0], "present_values": cache[1]}
    found = run_operation(device, attention, case.rows, tensors, case.end)["attended"][0]
    return found, expected_attention(expected_as, case, packed, cache[:, :, :earlier])[1].reshape(found.shape)


@pytest.mark.parametrize(
    "variant", [name if "6" in name else pytest.param(name, marks=pytest.mark.large) for name in QWEN3_5]
)
def test_gated_attention_gives_floats_and_an_mtp_heads_hides_the_first_position(device, variant):
    for case in (BatchCase(0, 1), BatchCase(0, 40, seed=1), BatchCase(1, 3, 2, seed=2), BatchCase(300, 11, seed=3)):
        found, expected = attention_and_expected(device, QWEN3_5[variant], case, QWEN3_5[variant])
        np.testing.assert_allclose(found, expected, atol=TOLERANCE)


@pytest.mark.parametrize("rule", [{}, {"causal": True}, {"hides_later": True}], ids=["both ways", "causal", "plugin"])
def test_a_sliding_layer_needs_no_more_than_a_blocks_mask_of_ones(device, rule):
    attention = Attention(2, 1, 32, window=5, is_gated=True, **rule)
    for committed in (0, 3, 130):
        block = BatchCase(committed, 16, kind="block")
        found, expected = attention_and_expected(device, attention, block, replace(attention, hides_later=bool(rule)))
        np.testing.assert_allclose(found, expected, atol=TOLERANCE)
        as_prompt = attention_and_expected(device, attention, replace(block, kind="prefill"), attention)[1]
        assert np.allclose(found, as_prompt, atol=TOLERANCE) == bool(rule)


@pytest.mark.parametrize("variant", CAUSAL)
@pytest.mark.parametrize("committed", [0, 77, 400])
def test_a_path_gets_the_same_bits_in_a_tree_as_a_chunk_and_token_by_token(device, variant, committed):
    attention, generator = replace(CAUSAL[variant], is_fp16=True), np.random.default_rng(committed)
    slots, rows, length = committed + 80, 70, EXACT_DEPTH + 1
    path = np.concatenate([[0], np.sort(generator.choice(np.arange(1, rows), length - 1, replace=False))])
    mask = np.eye(rows, dtype=bool)
    for node in range(1, rows):
        shallow = np.flatnonzero(mask[:node].sum(axis=1) < length)
        mask[node] |= mask[path[path < node][-1] if node in path else generator.choice(shallow)]
    packed = floats(generator, rows, (attention.heads + 2 * attention.kv_heads) * attention.head_dim).astype(np.float16)
    cache = floats(generator, 2, attention.kv_heads, slots, attention.head_dim).astype(np.float16)

    def attend(caches, start, packed, mask):
        layout, words = np.zeros(LAYOUT_WORDS, np.int32), np.zeros((len(packed), MASK_WORDS), np.int32)
        write_layout(layout, start, 0, start + mask.sum(axis=1) - 1)
        write_mask(words, mask)
        tensors = {
            "packed": packed,
            "layout": layout,
            "visible": words,
            "present_keys": caches[0],
            "present_values": caches[1],
        }
        return run_operation(device, attention, len(packed), tensors, slots)["attended"][0]

    in_place = [to_device(device, each) for each in cache]
    alone = np.vstack(
        [attend(in_place, committed + depth, packed[[node]], np.tri(1, dtype=bool)) for depth, node in enumerate(path)]
    )
    assert np.isfinite(alone).all()
    np.testing.assert_array_equal(attend(cache, committed, packed, mask)[path], alone)
    np.testing.assert_array_equal(attend(cache, committed, packed[path], np.tri(length, dtype=bool)), alone)
    if not committed:  # a chunk of a prompt is exact at any length
        whole = attend(cache, 0, packed, np.tri(rows, dtype=bool))
        attend(in_place, 0, packed[:50], np.tri(50, dtype=bool))
        np.testing.assert_array_equal(attend(in_place, 50, packed[50:], np.tri(20, dtype=bool)), whole[50:])


@pytest.mark.parametrize("variant", ["head 256, soft cap, window", "head 512, window", "head 16, groups of 20"])
def test_sequences_that_share_attention_get_the_bits_of_each_alone_and_padding_gets_zeros(device, variant):
    attention, generator, slots, padding = replace(CAUSAL[variant], is_fp16=True), np.random.default_rng(0), 400, 3
    cases = [BatchCase(330, 7, 20, seed=1), BatchCase(0, 33, kind="prefill"), BatchCase(70, 1), BatchCase(5, 1, 2)]
    rows = padding + sum(case.rows for case in cases)
    packed = floats(generator, rows, (attention.heads + 2 * attention.kv_heads) * attention.head_dim).astype(np.float16)
    caches = floats(generator, len(cases), 2, attention.kv_heads, slots, attention.head_dim).astype(np.float16)
    layouts, spans = (np.zeros((MAX_SEQUENCES, words), np.int32) for words in (LAYOUT_WORDS, SPAN_WORDS))
    masks, expected = (
        np.zeros((rows, MASK_WORDS), np.int32),
        [np.zeros((padding, attention.heads * attention.head_dim))],
    )
    for span in spans:
        write_span(span, 0, rows, 0)
    for index, (case, cache) in enumerate(zip(cases, caches, strict=True)):
        first, (positions, mask) = sum(map(len, expected)), case.positions_and_mask()
        own = slice(first, first + case.rows)
        write_span(spans[index], (index - 1) * cache.nbytes, first, case.rows)  # the second cache is the bound one
        write_layout(layouts[index], case.committed, 0, positions)
        write_layout(layouts[index], case.committed, case.pending, [])
        write_mask(masks[own], mask)
        alone = {"packed": packed[own], "layout": layouts[index], "visible": masks[own]}
        alone |= {"present_keys": cache[0], "present_values": cache[1]}
        expected.append(run_operation(device, attention, case.rows, alone, slots)["attended"][0])
    keys = to_device(device, caches) + caches[0].nbytes
    tensors = {"packed": packed, "layout": layouts, "visible": masks, "spans": spans}
    tensors |= {"present_keys": keys, "present_values": keys + caches[0, 0].nbytes}
    found = run_operation(device, attention, rows, tensors, slots, is_shared=True)["attended"][0]
    assert np.isfinite(found).all()
    np.testing.assert_array_equal(found, np.vstack(expected))


def test_attention_is_right_with_turings_instructions(simulate):
    simulate(kernels_only=True, capability=75)
    with closing(Device()) as device:
        assert attention_error(device, VARIANTS["head 128, groups of 4"], BatchCase(130, 33, 5, seed=3)) < TOLERANCE
