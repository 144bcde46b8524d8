"""The reference logits and rounding errors that export computes in NumPy, and their use in the GPU start-up check."""

import tracemalloc
from contextlib import closing
from dataclasses import replace
from itertools import cycle

import numpy as np
import pytest
import torch
from scipy.special import logsumexp

from caches import cache_of
from checkpoints import edit_tensors, make_checkpoint, quick_export, reference_logits, reference_model
from cpu_nodes import LIBRARY
from drafter_checkpoints import ReferenceDrafter, make_drafter
from gpu_models import FAMILIES, scaled_checkpoint, wide_checkpoint
from stored_weights import model_with_stored_weights, stored_tensor
from treespec import TreespecError
from treespec.backends.cpu.backend import CpuBackend
from treespec.backends.cpu.native import STOCK
from treespec.backends.nvidia.startup.probe import CAPACITY, TEMPERATURE
from treespec.backends.nvidia.startup.reference import Reference
from treespec.bundle.manifest import Bundle
from treespec.utils.progress import no_progress
from treespec_export.graph import weight_reader
from treespec_export.graph.rounding import round_to_int8
from treespec_export.pipeline import export
from treespec_export.steps.numerics import measure_numerics

SHORT_PASSES = [130, 66, 34, 18, 10, 6, 3, 1]  # one for each bucket
LONG_PASSES = [256, 256, 256, 256, 158, 18, 1]  # the tree begins three slots before the end of a ring of 1,344


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    """Make even a tiny matrix come in several slices, and a head's last slice have fewer rows than the top logits."""
    monkeypatch.setattr(weight_reader, "_SLICE_ELEMENTS", 100 * 128)


@pytest.fixture(scope="module")
def long_bundle(tmp_path_factory):
    """Return a bundle whose window begins to slide only in the probe's long passes."""
    folder = tmp_path_factory.mktemp("long") / "model"
    wide_checkpoint(folder, "mistral", max_position_embeddings=2048, sliding_window=1024)
    return quick_export(folder, backends=["cuda"])


def texts_of_rows(probe):
    """Yield, for each row of the reference, the text that ends with its token, and its depth if it is a drafter's."""
    committed, start = [], 0
    for size, depths, logits_start in zip(probe.sizes, probe.drafts, probe.logits_start, strict=True):
        tokens, parents, kept = (array[start : start + size] for array in (probe.tokens, probe.parents, probe.kept))
        for row in range(logits_start, size):
            path = [row]
            while parents[path[0]] >= 0:
                path.insert(0, parents[path[0]])
            yield committed + tokens[path].tolist(), None
        committed, start = committed + tokens[kept].tolist(), start + size
        yield from (([*committed, int(tokens[-1])], depth) for depth in range(depths))


def assert_row_is(reference, row, expected, temperature):
    np.testing.assert_allclose(reference.logits[row], expected[reference.ids[row]], atol=3e-4)
    np.testing.assert_allclose(reference.logits[row], -np.sort(-expected)[:64], atol=3e-4)
    assert reference.logsumexps[row] == pytest.approx(logsumexp(expected / temperature), abs=5e-4)


def assert_matches(reference, model):
    texts = [text for text, _ in texts_of_rows(reference.probe)]
    assert len(texts) == len(reference.ids)
    counts = reference.probe.sizes - reference.probe.logits_start
    starts = counts.cumsum() - counts
    # The first, middle and last token of every pass, and a sample of the others.
    for row in {*starts, *(starts + counts // 2), *(starts + counts - 1), *range(0, len(texts), 17), len(texts) - 2}:
        assert_row_is(reference, row, reference_logits(model, texts[row])[-1, :258], TEMPERATURE)


def error_on_cpu(reference, bundle, capacity, kernels=STOCK):
    """Run the check on the CPU. Return its error, and the number of tokens that it committed."""
    with closing(CpuBackend(bundle, capacity, 1, kernels)) as backend:
        return reference.error_of(backend, cache_of(backend)), len(cache_of(backend).tokens)


@pytest.mark.parametrize(("family", "precision"), [*zip(FAMILIES, cycle(["int4", "int8", "fp16"]))])
def test_the_reference_logits_are_those_of_the_dequantized_weights_in_fp32(tmp_path, family, precision):
    folder = wide_checkpoint(tmp_path / "model", family)
    bundle = quick_export(folder, precision)
    numerics = measure_numerics(bundle, no_progress)
    assert_matches(numerics.reference, model_with_stored_weights(folder, bundle))
    assert (numerics.int8_rounding is None) == (precision == "fp16")


@pytest.mark.parametrize("normalises", [False, True])
def test_the_reference_of_a_mixture_matches_transformers(tmp_path, normalises):
    experts = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40, "norm_topk_prob": normalises}
    folder = make_checkpoint(tmp_path / "model", "qwen3_moe", **experts)
    assert_matches(measure_numerics(quick_export(folder), no_progress).reference, reference_model(folder))


def test_the_reference_of_grouped_and_shared_experts_matches_onnx_runtime(data, tmp_path):
    bundle, _ = export(data / "sorters" / "large", tmp_path / "bundle", precision="fp32", backends=["cpu"])
    assert error_on_cpu(measure_numerics(bundle, no_progress).reference, bundle, 2048)[0] < 1e-3


@pytest.mark.parametrize(("family", "changes"), [("dflash", {"target_layer_ids": [1, -1]}), ("dspark", {})])
def test_the_reference_of_a_block_drafter_matches_torch(tmp_path, family, changes):
    target = wide_checkpoint(tmp_path / "model", "gemma2", max_position_embeddings=2048)
    folder = make_drafter(tmp_path / "drafter", target, family, own_tables=family == "dspark", **changes)
    reference = measure_numerics(quick_export(target, drafter=folder), no_progress).reference
    drafter, lengths = ReferenceDrafter(folder, reference_model(target)), set()
    for row, (text, depth) in enumerate(texts_of_rows(reference.probe)):
        if depth is not None:
            with torch.inference_mode():
                assert_row_is(reference, row, (drafter.head @ drafter.hidden(text)[depth]).numpy(), temperature=1)
            lengths.add(len(text))
    assert len(lengths) == 3
    assert max(lengths) > 1100


def test_the_probe_goes_round_the_ring_and_computes_few_logits_on_the_way(long_bundle):
    reference = Reference.load(long_bundle.folder / "reference.npz")
    assert reference.probe.sizes.tolist() == SHORT_PASSES + LONG_PASSES
    assert len(reference.ids) == sum(SHORT_PASSES) + 5 * 2 + 18 + 1
    assert_matches(reference, reference_model(long_bundle.folder.parent / "model"))


@pytest.mark.parametrize(("context", "long_passes"), [(64, 0), (414, 0), (415, 1), (1358, 5), (1359, 7)])
def test_the_probe_and_the_check_stop_where_the_context_ends(long_bundle, context, long_passes):
    shorter = Bundle(long_bundle.folder, replace(long_bundle.manifest, max_context=context))
    probe = measure_numerics(shorter, no_progress).reference.probe
    assert probe.sizes.tolist() == SHORT_PASSES + LONG_PASSES[:long_passes]
    whole = Reference.load(long_bundle.folder / "reference.npz")
    error, reached = error_on_cpu(whole, long_bundle, max(context, CAPACITY))
    assert error < 1e-3
    assert reached == probe.kept.sum()


def test_only_the_long_passes_notice_a_window_that_never_slides(long_bundle):
    reference = Reference.load(long_bundle.folder / "reference.npz")
    faulty = Bundle(long_bundle.folder, replace(long_bundle.manifest, window=2048))
    assert error_on_cpu(reference, faulty, CAPACITY)[0] < 1e-3
    assert error_on_cpu(reference, faulty, 2048)[0] > 0.05


def test_the_reference_of_the_first_release_still_works(data):
    bundle = Bundle.open(data / "format-1" / "gpu-bundle")
    error, reached = error_on_cpu(Reference.load(bundle.folder / "reference.npz"), bundle, 2048)
    assert reached == 159
    assert error < 1  # the CPU rounds activations to int8; misaligned rows would be off by far more


def test_the_first_release_finds_only_the_passes_that_it_can_run(long_bundle):
    with np.load(long_bundle.folder / "reference.npz") as stored:
        assert stored["sizes"].tolist() == SHORT_PASSES
        assert {len(stored[name]) for name in ("tokens", "parents", "kept", "ids", "logits", "log_totals")} == {268}


@pytest.mark.skipif(LIBRARY is None, reason="needs treespec's CPU operators")
@pytest.mark.parametrize("precision", ["int4", "int8"])
def test_the_imitated_int8_activations_err_about_as_the_cpus_real_ones(data, tmp_path, precision):
    bundle, _ = export(data / "storyteller", tmp_path / "bundle", precision=precision, backends=["cpu"], warm_prompts=0)
    numerics = measure_numerics(bundle, no_progress)
    real, _ = error_on_cpu(numerics.reference, bundle, 2048, kernels=None)
    assert real / 2 < numerics.int8_rounding < 2 * real
    assert 0 < numerics.rounding < numerics.int8_rounding / 4


def test_progress_is_reported_for_each_layer_of_each_run(long_bundle):
    reports = []
    measure_numerics(long_bundle, lambda stage, done, total: reports.append((done, total)))
    assert reports == [(done, 4) for done in range(5)]


def test_activations_are_rounded_with_a_scale_for_each_64():
    values = np.zeros((1, 192), np.float32)
    values[0, :3], values[0, 64:67] = [-127, 0.4, 2.6], [254, 0.9, -3.2]
    expected = np.zeros_like(values)
    expected[0, :3], expected[0, 64:67] = [-127, 0, 3], [254, 0, -4]
    np.testing.assert_array_equal(round_to_int8(values), expected)


def test_attention_that_overflows_fp16_leaves_the_errors_finite(tmp_path):
    folder = scaled_checkpoint(tmp_path / "model", self_attn__v_proj=3e4, self_attn__o_proj=1e-4)
    numerics = measure_numerics(quick_export(folder, "int4"), no_progress)
    assert "attention" in numerics.overflowing
    assert numerics.rounding < numerics.int8_rounding < 1


def test_a_model_whose_logits_are_not_finite_is_refused(tmp_path):
    folder = wide_checkpoint(tmp_path / "model")
    edit_tensors(folder, lambda tensors: tensors["model.norm.weight"].fill_(3e38))
    with pytest.raises(TreespecError, match="not finite"):
        quick_export(folder, backends=["cuda"])


@pytest.mark.parametrize("precision", ["int4", "int8", "fp16", "fp32"])
def test_slices_of_a_matrix_are_what_onnx_dequantizes(tmp_path, precision):
    bundle = quick_export(wide_checkpoint(tmp_path / "model"), precision)
    with (bundle.folder / "weights.bin").open("rb") as file:
        reader = weight_reader.WeightReader(file, bundle.manifest.tensors)
        places, slices = zip(*reader.slices("layers.1.up", range(5, 190)), strict=True)
    assert places == (slice(0, 100), slice(100, 185))
    np.testing.assert_array_equal(np.concatenate(slices), stored_tensor(bundle, "layers.1.up")[5:190])


def test_neither_a_whole_matrix_nor_all_the_logits_are_ever_in_memory(tmp_path):
    folder = make_checkpoint(tmp_path / "model", hidden_size=256, vocab_size=40_000, tie_word_embeddings=True)
    bundle = quick_export(folder, "int8")
    bundle = Bundle(bundle.folder, replace(bundle.manifest, text=replace(bundle.manifest.text, token_count=40_000)))
    tracemalloc.start()
    try:
        # The count begins with the first report, after the tokenizer has been read.
        measure_numerics(bundle, lambda stage, done, total: done or tracemalloc.reset_peak())
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4 * 256 * 40_000 / 4  # a quarter of the head in float32; the logits are larger still
