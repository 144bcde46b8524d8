from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checkpoints import (
    bundle_logits,
    edit_tensors,
    make_checkpoint,
    quick_export,
    random_ids,
    reference_logits,
    reference_model,
)
from stored_weights import dequantized, inflate_scales, model_with_stored_weights, read_the_wrong_layer, swap_nibbles
from treespec import TreespecError
from treespec_export.pipeline import export
from treespec_export.quantization.gptq import GptqQuantizer
from treespec_export.quantization.rtn import pack_int4, quantize_int4, quantize_int8
from treespec_export.steps import calibrate
from treespec_export.steps.verify import measure_agreement

MAX_ERROR = 0.04  # in a model of width 64, the int8 activations alone cause up to 0.028


def error_against_stored_weights(folder, bundle, ids, weights_from=None):
    """Return the relative error of the bundle's logits, against transformers with the dequantized weights."""
    expected = reference_logits(model_with_stored_weights(folder, weights_from or bundle), ids)
    return np.sqrt(np.square(bundle_logits(bundle, ids) - expected).mean()) / expected.std()


@given(seed=st.integers(0, 999), size=st.integers(-12, 3), blocks=st.integers(1, 3), shift=st.sampled_from([-5, 0, 5]))
@pytest.mark.parametrize(("quantize", "bits", "steps"), [(quantize_int4, 4, 7), (quantize_int8, 8, 127)])
def test_no_weight_moves_by_more_than_half_a_step(quantize, bits, steps, seed, size, blocks, shift):
    matrix = ((np.random.default_rng(seed).standard_t(4, (3, 64 * blocks)) + shift) * 10.0**size).astype(np.float32)
    matrix[0, :64] = 0
    integers, scales = quantize(matrix)
    error = np.abs(dequantized(integers, scales, matrix.shape, bits) - matrix).reshape(*scales.shape, -1).max(axis=2)
    largest = np.abs(matrix).reshape(*scales.shape, -1).max(axis=2)
    assert (scales > 0).all()
    assert (error <= 0.501 * largest / steps + 6e-8).all()


@pytest.mark.parametrize("precision", ["int4", "int8"])
def test_the_graph_multiplies_by_the_weights_that_the_bundle_stores(tmp_path, precision):
    folder = make_checkpoint(tmp_path / "model", "qwen2", hidden_size=128, intermediate_size=192)
    bundle, ids = quick_export(folder, precision), random_ids(40)
    reference = model_with_stored_weights(folder, bundle)
    for stored, original in zip(reference.parameters(), reference_model(folder).parameters(), strict=True):
        assert (original - stored).std() < (0.12 if precision == "int4" else 0.01) * stored.std()
    assert error_against_stored_weights(folder, bundle, ids) < 0.06  # wider layers round more activations


@pytest.mark.parametrize("precision", ["int4", "int8"])
def test_a_matrix_whose_width_does_not_divide_stays_unquantized(tmp_path, precision):
    folder = make_checkpoint(tmp_path / "model", intermediate_size=100)
    bundle, ids = quick_export(folder, precision), random_ids(20)
    encodings = {name: tensor.encoding for name, tensor in bundle.manifest.tensors.items()}
    assert (encodings["layers.0.down"], encodings["layers.0.gate"], encodings["head"]) == ("fp32", precision, "int8")
    stored, original = model_with_stored_weights(folder, bundle).state_dict(), reference_model(folder).state_dict()
    for name, values in original.items():
        allowed = 0 if "down_proj" in name else 0.12 if precision == "int4" else 0.01
        assert (stored[name] - values).square().mean().sqrt() <= allowed * values.std(), name
    assert error_against_stored_weights(folder, bundle, ids) < MAX_ERROR


@pytest.mark.parametrize("fault", [swap_nibbles, inflate_scales, read_the_wrong_layer])
def test_the_comparison_notices_a_fault_in_one_matrix(tmp_path, monkeypatch, fault):
    folder, ids = make_checkpoint(tmp_path / "model", intermediate_size=100), random_ids(20)
    healthy = quick_export(folder, "int4", name="healthy")
    fault(monkeypatch)
    assert error_against_stored_weights(folder, quick_export(folder, "int4"), ids, healthy) > 2 * MAX_ERROR


def test_fp16_keeps_the_logits_and_refuses_weights_that_it_cannot_hold(tmp_path):
    folder, ids = make_checkpoint(tmp_path / "model"), random_ids(20)
    expected = reference_logits(reference_model(folder), ids)
    np.testing.assert_allclose(bundle_logits(quick_export(folder, "fp16"), ids), expected, atol=0.02)
    edit_tensors(folder, lambda tensors: tensors["lm_head.weight"][0].fill_(7e4))
    with pytest.raises(TreespecError, match=r"head has weights too large for fp16.*fp32"):
        quick_export(folder, "fp16")


def gptq_as_published(matrix, hessian, scales):
    """Quantize column by column with the Cholesky factor of the inverse Hessian, the largest inputs first."""
    order = np.argsort(-hessian.diagonal(), kind="stable")
    damped = (hessian + 0.2 * np.diag(hessian.diagonal()))[np.ix_(order, order)]
    factor, weights = np.linalg.cholesky(np.linalg.inv(damped)).T, matrix[:, order].astype(float)
    integers = np.zeros(matrix.shape, np.int8)
    for at, source in enumerate(order):
        step = scales[:, source // 64].astype(float)
        integers[:, source] = np.rint(weights[:, at] / step).clip(-8, 7)
        error = (weights[:, at] - integers[:, source] * step) / factor[at, at]
        weights[:, at:] -= np.outer(error, factor[at, at:])
    return integers


@settings(max_examples=8)
@given(seed=st.integers(0, 999), outlier=st.sampled_from([1, 3000]))
def test_the_quantizer_matches_gptq_as_published(seed, outlier):
    generator = np.random.default_rng(seed)
    inputs = generator.normal(size=(400, 40)) @ generator.normal(size=(40, 192)) + generator.normal(size=(400, 192))
    inputs[:, 5] *= outlier
    matrix, hessian = generator.normal(size=(6, 192)).astype(np.float32), inputs.T @ inputs
    scales = quantize_int4(matrix)[1]
    found, expected = (
        GptqQuantizer(hessian.astype(np.float32)).quantize(matrix, scales),
        gptq_as_published(matrix, hessian, scales),
    )
    assert (found == expected).all(axis=1).sum() >= 5  # a near-tie may send one row another way


def test_columns_whose_inputs_are_always_zero_are_rounded_to_nearest():
    matrix = np.random.default_rng(0).normal(size=(3, 64)).astype(np.float32)
    integers, scales = quantize_int4(matrix)
    assert (
        pack_int4(GptqQuantizer(np.zeros((64, 64), np.float32)).quantize(matrix, scales).view(np.uint8)) == integers
    ).all()


def test_calibration_lowers_the_divergence_even_if_the_hessians_need_several_runs(
    data, stories, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(calibrate, "built_in_prompts", lambda: [story["prompt"] for story in stories[:4]])
    reference, stages = reference_model(data / "storyteller"), set()

    def divergence(**settings):
        settings |= {"backends": ["cpu"], "warm_prompts": 0, "progress": lambda stage, *_: stages.add(stage)}
        bundle, _ = export(data / "storyteller", tmp_path / "bundle", **settings)
        unseen = [story["prompt_ids"] + story["greedy_ids"] for story in stories[4:]]
        return sum(
            measure_agreement(reference_logits(reference, ids), bundle_logits(bundle, ids)).divergence for ids in unseen
        )

    plain = divergence()
    assert divergence(calibrate=True) < 0.75 * plain
    assert "Calibrating will take about" in caplog.text
    memory = SimpleNamespace(available=1_100_000)
    monkeypatch.setattr(calibrate.psutil, "virtual_memory", lambda: memory)
    assert divergence(calibrate=True) < 0.75 * plain
    assert "Rounding weights (3 of 3)" in stages
    memory.available = 100_000
    with pytest.raises(TreespecError, match="Close other programs"):
        divergence(calibrate=True)
    with pytest.raises(TreespecError, match="int8 has no need"):
        divergence(calibrate=True, precision="int8")
