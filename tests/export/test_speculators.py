"""DFlash, DFlash 2 and DSpark in the speculators layout, against what that library's own classes have computed."""

import json
import shutil
from contextlib import closing
from functools import cache

import numpy as np
import pytest

import treespec
from checkpoints import edit_json, edit_tensors, quick_export, reference_model
from dflash_checkpoints import ReferenceDflash, make_sliding_dflash
from dflash_checks import block_error, cache_after_a_tree, drafted_tree
from eagle_checkpoints import make_deep_target
from gemma4_checkpoints import make_gemma4
from gpt_oss_checkpoints import make_gpt_oss
from mock_hub import files_of, serve_hub, use_environment
from record_speculators import FOR_GEMMA, LENGTHS, RECORDED
from speculator_checkpoints import TAPS, VARIANTS, make_speculator
from treespec import TreespecError
from treespec.backends.cpu.backend import CpuBackend
from treespec.backends.forward_pass import UNSCORED
from treespec.backends.nvidia.startup.gpu_info import find_gpu
from treespec.backends.nvidia.startup.prepared import PreparedBackend
from treespec.bundle.manifest import Bundle
from treespec.core.beam_search import BeamSearchConfig
from treespec.drafters.neural.rules import RULES
from treespec.utils.progress import no_progress
from treespec_export.pipeline import export

EXACT = 1e-4  # the logits' deviation is about 1.7
ROUNDED = 0.2  # in int8, where the target's own logits are off by up to 0.16


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return make_deep_target(tmp_path_factory.mktemp("speculators") / "target")


@pytest.fixture(scope="module")
def bundle_of(target):
    @cache
    def make(variant, precision, backend="cpu"):
        drafter = make_speculator(target.parent / variant, target, **VARIANTS[variant])
        settings = {"name": f"{variant} {precision} {backend}", "drafter": drafter, "backends": [backend]}
        return Bundle.open(quick_export(target, precision, **settings).folder)

    return make


def errors_of(backend, variant):
    """Return the root mean square of the differences from the recorded logits, for each text and depth."""
    errors = []
    for length, expected in zip(LENGTHS, np.load(RECORDED)[f"{variant} logits"], strict=True):
        cache, text = cache_after_a_tree(backend, length)
        block = backend.draft(text[-1], BeamSearchConfig(0, len(expected)), cache)
        found, is_scored = np.array([block.full(depth) for depth in range(len(expected))]), np.isfinite(expected[0])
        assert (found[:, ~is_scored] == np.float32(UNSCORED)).all() and is_scored[block.ids].all()
        np.testing.assert_allclose(np.take_along_axis(found, block.ids, 1), block.values, atol=0.02)
        errors.append(np.sqrt(np.square(found - expected)[:, is_scored].mean(axis=1)))
    return np.array(errors)


def cpu_errors(bundle, variant):
    with closing(CpuBackend(bundle, 64, 1)) as backend:
        return errors_of(backend, variant)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", EXACT), ("int8", ROUNDED)], ids=["stock", "native"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_within_and_beyond_the_window(bundle_of, variant, precision, tolerance):
    manifest = (bundle := bundle_of(variant, precision)).manifest
    assert cpu_errors(bundle, variant).max() < tolerance
    assert ("speculators" in manifest.requires) == (variant != "unanchored dspark")
    assert ("drafter.head" in manifest.tensors) == ("draft_vocab_size" in VARIANTS[variant])
    assert "drafter.embedding" not in manifest.tensors


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_chain_goes_through_the_correction_head(bundle_of, variant):
    with closing(CpuBackend(bundle := bundle_of(variant, "fp32"), 64, 1)) as backend:
        for length, chain in zip(LENGTHS, np.load(RECORDED)[f"{variant} chains"].tolist(), strict=True):
            for rule in ("chain", "dominotree"):  # the first corrects the whole vocabulary, and the second the best
                tree = drafted_tree(backend, bundle, rule, *cache_after_a_tree(backend, length), 16)
                assert tree.tokens[1:] == chain if rule == "chain" else tree.tokens[1] == chain[0]


@pytest.mark.parametrize(
    "change",
    [
        {TAPS: [1, 5]},
        {TAPS: [2, 6]},
        {TAPS: [3, 6]},
        {"sliding_window_non_causal": True},
        {"layer": VARIANTS["dflash"]["layer"] | {"sliding_window": 11}},
    ],
    ids=str,
)
def test_a_tap_or_a_mask_that_is_off_by_one_is_outside_the_tolerance(target, tmp_path, change):
    drafter = make_speculator(tmp_path / "drafter", target, **VARIANTS["dflash"] | change)
    bundle = quick_export(target, "fp32", name=tmp_path.name, drafter=drafter)
    assert cpu_errors(bundle, "dflash").max() > ROUNDED


def test_a_dspark_from_before_sample_from_anchor_is_known_by_its_draft_tokens(target, tmp_path):
    drafter = make_speculator(tmp_path / "drafter", target, **VARIANTS["unanchored dspark"])
    edit_json(drafter / "config.json", ["sample_from_anchor"])
    assert cpu_errors(quick_export(target, "fp32", name="old", drafter=drafter), "unanchored dspark").max() < EXACT


def test_on_gemma_4_the_embeddings_are_not_scaled_and_the_logits_not_capped(tmp_path):
    target = make_gemma4(tmp_path / "target")
    bundle = quick_export(target, "fp32", drafter=make_speculator(tmp_path / "drafter", target, **FOR_GEMMA))
    assert cpu_errors(bundle, "gemma").max() < EXACT


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 2e-4), ("int8", 0.25)], ids=["stock", "native"])
@pytest.mark.parametrize("make_target", [make_gemma4, make_gpt_oss])
def test_z_labs_dflash_takes_gemma_4s_embedding_scale(tmp_path, make_target, precision, tolerance):
    target = make_target(tmp_path / "target")
    drafter = make_sliding_dflash(tmp_path / "drafter", target, final_logit_softcapping=3.0)
    reference, bundle = (
        ReferenceDflash(drafter, reference_model(target)),
        quick_export(target, precision, drafter=drafter),
    )
    scale = float(getattr(reference.target.get_input_embeddings(), "embed_scale", 1))
    reference.config["dflash_config"]["input_embedding_scale"] = scale
    assert (scale > 1, "drafter.head" in bundle.manifest.tensors) == (make_target is make_gemma4, False)
    with closing(CpuBackend(bundle, 64, 1)) as backend:
        assert block_error(backend, reference, *cache_after_a_tree(backend, 40)) < tolerance


def test_a_stated_embedding_scale_takes_the_place_of_gemma_4s(tmp_path):
    target = make_gemma4(tmp_path / "target")
    drafter = make_sliding_dflash(tmp_path / "drafter", target, {"input_embedding_scale": 1})
    assert quick_export(target, "fp32", drafter=drafter).manifest.block_drafter.embedding_scale == 1


def assert_every_rule_gives_the_plain_text(model, max_tokens):
    settings = {"prompt": "Once upon a time, there was", "max_tokens": max_tokens, "temperature": 0}
    expected = model.generate(tree="off", **settings).token_ids
    for rule in ("auto", *RULES):
        reply = model.generate(tree=rule, budget=7, **settings)
        assert len(expected) == max_tokens and reply.token_ids == expected and max(reply.tree_sizes) > 1


@pytest.mark.parametrize(
    ("variant", "precision"), [("dflash", "int8"), ("dspark", "int8"), ("dspark", "fp32"), ("anchored dflash2", "int8")]
)
def test_every_tree_rule_gives_the_text_of_plain_decoding(bundle_of, variant, precision):
    with treespec.load(bundle_of(variant, precision).folder, backend="cpu") as model:
        assert_every_rule_gives_the_plain_text(model, 16)


def first_tokens(backend, bundle):
    """Return the probabilities that the beam search gives the root's children, by token."""
    tree = drafted_tree(backend, bundle, "dominotree", *cache_after_a_tree(backend, LENGTHS[0]), 32)
    return {
        token: p for token, p, depth in zip(tree.tokens, tree.probabilities, tree.depths, strict=True) if depth == 1
    }


@pytest.mark.large
@pytest.mark.parametrize(
    ("variant", "backend"),
    [
        *((each, "cuda-native") for each in VARIANTS),
        *(("dspark", each) for each in ("tensorrt", "tensorrt-rtx", "cuda")),
        ("dflash", "tensorrt"),
    ],
)
def test_the_simulated_gpu_matches_too(bundle_of, simulate, variant, backend):
    if backend != "cuda-native":
        pytest.importorskip("tensorrt_rtx")
    bundle = bundle_of(variant, "int8", "cuda")
    simulate()
    with closing(PreparedBackend.prepare(backend, bundle, 64, find_gpu(), no_progress).open()) as gpu:
        assert errors_of(gpu, variant).max() < ROUNDED
        found = first_tokens(gpu, bundle)
    with closing(CpuBackend(exact := bundle_of(variant, "fp32"), 64, 1)) as cpu:
        expected = first_tokens(cpu, exact)
    assert sum(abs(found.get(token, 0) - expected.get(token, 0)) for token in found | expected) < 0.2


@pytest.mark.large
@pytest.mark.parametrize("backend", ["cuda-native", "tensorrt"])
def test_the_simulated_gpu_passes_its_check_and_runs_every_rule(bundle_of, simulate, backend):
    bundle = bundle_of("dspark", "int8", "cuda")
    simulate()
    with treespec.load(bundle.folder, backend=backend, context=64) as model:
        assert_every_rule_gives_the_plain_text(model, 4)


@pytest.mark.parametrize(
    ("variant", "changes", "words"),
    [
        ("dflash", {"speculators_model_type": "xpress"}, "xpress"),
        ("dflash", {"layer": {"model_type": "gemma4_text"}}, "gemma4_text"),
        ("dflash", {"layer": {"hidden_act": "relu"}}, "relu"),
        ("dflash", {"layer": {"layer_types": ["linear_attention"] * 2}}, "linear_attention"),
        ("dflash", {"target_hidden_size": 256}, "target_hidden_size"),
        ("dflash", {TAPS: None}, TAPS),
        ("dflash", {TAPS: [2, 2]}, "distinct"),
        ("dflash", {TAPS: [2, 9]}, "has 8 layers"),
        ("dflash", {"mask_token_id": None}, "mask_token_id"),
        ("dflash", {"draft_vocab_size": None}, "at most vocab_size"),
        ("dflash", {"draft_vocab_size": 8}, "at least 64"),
        ("dflash", {"sample_from_anchor": "yes"}, "true or false"),
        ("dflash2", {"draft_vocab_size": 100}, "whole vocabulary"),
        ("dspark", {"markov_head_type": "rnn"}, "rnn"),
    ],
)
def test_other_variants_are_refused_before_the_download(target, tmp_path, monkeypatch, variant, changes, words):
    drafter = make_speculator(tmp_path / "drafter", target, **VARIANTS[variant])
    config, changes = json.loads((drafter / "config.json").read_text()), dict(changes)
    config["transformer_layer_config"] |= changes.pop("layer", {})
    (drafter / "config.json").write_text(json.dumps(config | changes))
    with serve_hub({"acme/drafter": files_of(drafter), "acme/model": files_of(target)}, tmp_path / "hf") as hub:
        use_environment(monkeypatch, hub.online)
        with pytest.raises(TreespecError, match=words):
            export("acme/model", tmp_path / "out", drafter="acme/drafter", backends=["cpu"])
    # A misfit shows in the model's config, which is read after the drafter's download.
    assert len(list((tmp_path / "hf").rglob("*.safetensors"))) == (words == "has 8 layers")


@pytest.mark.parametrize("name", ["d2t", "lm_head.weight", "markov_head.markov_w2.weight"])
def test_a_missing_tensor_is_named(target, tmp_path, name):
    edit_tensors(drafter := make_speculator(tmp_path, target, **VARIANTS["dspark"]), lambda tensors: tensors.pop(name))
    with pytest.raises(TreespecError, match=name):
        quick_export(target, drafter=drafter)


@pytest.mark.parametrize("change", [{"head": "head"}, {"taps": [1, 8]}, {"taps": []}, {"taps_before_norm": True}])
def test_a_damaged_record_is_noticed(bundle_of, tmp_path, change):
    path = shutil.copytree(bundle_of("dspark", "int8").folder, tmp_path / "bundle") / "manifest.json"
    edit_json(path, ["checksums"], block_drafter=json.loads(path.read_text())["block_drafter"] | change)
    with pytest.raises(TreespecError, match="does not fit"):
        Bundle.open(path.parent)
