"""Qwen3.5's architecture and its MTP head are read from every form of checkpoint, and every export option works."""

import json
from contextlib import closing
from functools import cache

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import treespec
from byte_text import EOS
from checkpoints import (
    assert_matches_transformers,
    bundle_logits,
    edit_json,
    edit_tensors,
    make_checkpoint,
    quick_export,
    random_ids,
    reference_logits,
    reference_model,
)
from dflash_checkpoints import make_dflash2, make_sliding_dflash
from drafter_checkpoints import make_drafter
from hybrid_checkpoints import FULL, LINEAR, make_hybrid
from mock_hub import files_of, serve_hub, use_environment
from treespec import TreespecError
from treespec.backends.base import Batch
from treespec.backends.cpu.backend import CpuBackend
from treespec.backends.cpu.recurrent_state import RecurrentState
from treespec.bundle.manifest import WARM_TABLE, Bundle
from treespec.drafters.ngram.warm_table import WarmTable
from treespec.utils.progress import no_progress
from treespec_export.pipeline import export
from treespec_export.steps import calibrate, memory, verify
from treespec_export.steps.batch_generate import generate_answers
from treespec_export.steps.preview import preview
from treespec_export.steps.sources import read_source

FORMS = {
    "dense": {"mtp": True},
    "experts": {"moe": True, "mtp": True, "vision": True},
    "tied": {"tied": True, "vision": True, "dtype": torch.bfloat16},
    "odd": {"attention_bias": True, "linear_conv_kernel_dim": 2, "layer_types": [FULL, LINEAR, LINEAR]},
    "never-linear": {"layer_types": [FULL], "mtp": True},
}


@pytest.fixture(scope="module")
def forms(tmp_path_factory):
    """Call it with a key of FORMS for that checkpoint. Tests must not change it."""
    return cache(lambda name: make_hybrid(tmp_path_factory.mktemp(name) / "model", **FORMS[name]))


def read(model, drafter=None):
    return read_source(model, drafter, "fp32", None, no_progress)


def edit_text_config(folder, drop=(), **changes):
    values = json.loads((folder / "config.json").read_text())["text_config"]
    edit_json(folder / "config.json", text_config={key: values[key] for key in values.keys() - drop} | changes)


@pytest.mark.parametrize("form", FORMS)
def test_logits_match_transformers(forms, form):
    assert_matches_transformers(forms(form), tokens=300)


@pytest.mark.parametrize("precision", ["int4", "int8", "fp16"])
@pytest.mark.parametrize("form", ["dense", "experts"])
def test_every_precision_matches_transformers_with_the_same_weights(forms, monkeypatch, form, precision):
    monkeypatch.setattr(verify, "_MAX_TOKENS", 200)
    settings = {"precision": precision, "backends": ["cpu"], "warm_prompts": 0}
    _, agreement = export(forms(form), forms(form).parent / "verified", verify=True, **settings)
    assert 0 < agreement.divergence < {"int4": 1, "int8": 0.1, "fp16": 1e-3}[precision]


def test_a_sparse_config_gets_the_defaults_of_transformers(tmp_path):
    folder = make_hybrid(tmp_path / "model", tied=True, vision=True, layer_types=[LINEAR] * 3 + [FULL])
    ids = random_ids(40)
    expected = reference_logits(reference_model(folder), ids)
    dropped = ["layer_types", "rope_parameters", "partial_rotary_factor", "tie_word_embeddings", "model_type"]
    edit_text_config(folder, dropped, output_gate_type="swish", attn_output_gate=True, eos_token_id=9)
    np.testing.assert_allclose(bundle_logits(bundle := quick_export(folder), ids), expected, atol=2e-4)
    assert bundle.manifest.text.end_ids == [9, EOS]
    np.testing.assert_allclose(verify.reference_logits(folder, ids), expected, atol=1e-5)


def test_experts_may_come_one_by_one_and_names_may_repeat_their_prefix(forms, tmp_path):
    def rearrange(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            prefix, _, kind = name.rpartition(".")
            parts = ["down"] if kind == "down_proj" else ["gate", "up"]
            for index, expert in enumerate(tensors.pop(name)):
                for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True):
                    tensors[f"{prefix}.{index}.{part}_proj.weight"] = matrix.clone()
        for name in list(tensors):
            repeated = name.replace("language_model.", "language_model." * 3).replace("visual", "language_model.visual")
            tensors[repeated] = tensors.pop(name)

    edit_tensors(folder := make_hybrid(tmp_path / "model", **FORMS["experts"]), rearrange)
    assert quick_export(folder).manifest.files == quick_export(forms("experts")).manifest.files


def test_a_bundle_requires_only_the_features_that_it_uses(forms, tmp_path):
    hybrid, llama = forms("dense"), make_checkpoint(tmp_path / "llama")
    plain = {"layer_types": ["full_attention"] * 2}
    for model, drafter, features in [
        (hybrid, None, ["linear-attention", "mtp"]),
        (hybrid, "mtp", ["linear-attention", "mtp"]),
        (hybrid, "none", ["linear-attention"]),
        (hybrid, make_drafter(tmp_path / "a", hybrid, "dflash"), ["linear-attention"]),
        (llama, make_dflash2(tmp_path / "b", llama), ["dflash2"]),
        (llama, make_sliding_dflash(tmp_path / "c", llama), ["dflash2"]),
        (llama, make_sliding_dflash(tmp_path / "d", llama, is_causal=True, **plain), ["dflash2"]),
        (llama, make_sliding_dflash(tmp_path / "e", llama, {"final_logit_softcapping": 9}, **plain), ["dflash2"]),
        (llama, make_sliding_dflash(tmp_path / "f", llama, {"output_multiplier": 2}, **plain), []),
    ]:
        assert Bundle.open(quick_export(model, drafter=drafter).folder).manifest.requires == features
    assert quick_export(hybrid, drafter="none", on_first_use=True).manifest.mtp
    with pytest.raises(TreespecError, match="no MTP head"):
        quick_export(forms("tied"), drafter="mtp")


@pytest.mark.parametrize(
    ("changes", "edit", "named"),
    [
        ({"mtp_num_hidden_layers": 2}, dict, "mtp_num_hidden_layers"),
        ({"mtp_use_dedicated_embeddings": True}, dict, "mtp_use_dedicated_embeddings"),
        ({}, lambda tensors: tensors.pop("mtp.norm.weight"), "lacks mtp.norm.weight"),
        ({}, lambda tensors: tensors.update({"mtp.fc.weight": torch.ones(3)}), "mtp.fc.weight has the shape"),
        ({}, lambda tensors: tensors.update({"mtp.fc.weight_scale_inv": torch.ones(3)}), "quantised"),
        ({}, lambda tensors: tensors["mtp.fc.weight"][5].fill_(torch.nan), "not finite"),
    ],
)
def test_a_head_that_cannot_serve_costs_a_notice(tmp_path, caplog, changes, edit, named):
    edit_tensors(folder := make_hybrid(tmp_path / "model", mtp=True), edit)
    edit_json(folder / "config.json", **changes)
    manifest = quick_export(folder).manifest
    assert manifest.mtp is None and not any("drafter" in name for name in manifest.tensors)
    assert "MTP head is left out" in caplog.text and named in caplog.text


def test_a_shard_of_vision_weights_is_not_downloaded_and_a_preview_finds_the_head(forms, tmp_path, monkeypatch):
    folder, index = make_hybrid(tmp_path / "model", **FORMS["experts"]), {}
    tensors = load_file(folder / "model.safetensors")
    for shard, is_encoder in [("text.safetensors", False), ("vision.safetensors", True)]:
        save_file(
            own := {name: each for name, each in tensors.items() if ("visual" in name) == is_encoder}, folder / shard
        )
        index |= dict.fromkeys(own, shard)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    repositories = {"acme/sharded": files_of(folder), "acme/single": files_of(forms("dense"))}
    with serve_hub(repositories, tmp_path / "hf") as hub:
        use_environment(monkeypatch, hub.online)
        assert [preview(name).drafter for name in (*repositories, str(forms("tied")))] == ["mtp", "mtp", None]
        source, ids = read("acme/sharded"), random_ids(9)
        assert {name for name in hub.downloads if name.endswith(".safetensors")} == {"text.safetensors"}
        use_environment(monkeypatch, hub.online | {"HF_HUB_OFFLINE": "1"})
        assert read("acme/sharded").manifest == source.manifest
    expected = reference_logits(reference_model(forms("experts")), ids)
    np.testing.assert_allclose(verify.reference_logits(source.checkpoint, ids), expected, atol=1e-4)


@pytest.mark.filterwarnings("ignore:::peft")
@pytest.mark.parametrize(("form", "use_dora"), [("dense", True), ("experts", False)])
def test_a_lora_on_every_matrix_is_merged(forms, tmp_path, form, use_dora):
    config = peft.LoraConfig(r=4, target_modules="all-linear", use_dora=use_dora, task_type="CAUSAL_LM")
    torch.manual_seed(1)
    model, ids = peft.get_peft_model(reference_model(forms(form)), config).eval(), random_ids(40)
    with torch.no_grad():
        for parameter in filter(lambda each: each.requires_grad, model.parameters()):
            parameter += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path / "adapter")
    bundle = quick_export(tmp_path / "adapter")
    np.testing.assert_allclose(bundle_logits(bundle, ids), reference_logits(model, ids), atol=3e-4)
    assert bundle.manifest.mtp


def test_calibration_comes_closer_than_rounding(forms, monkeypatch):
    prompts = calibrate.built_in_prompts()[:16]
    monkeypatch.setattr(calibrate, "built_in_prompts", lambda: prompts)
    monkeypatch.setattr(verify, "_MAX_TOKENS", 200)
    settings = {"backends": ["cpu"], "warm_prompts": 0, "verify": True}
    rounded, calibrated = (
        export(forms("dense"), forms("dense").parent / "calibrated", calibrate=each, **settings)[1].divergence
        for each in (False, True)
    )
    assert calibrated < 0.9 * rounded


@pytest.mark.parametrize("precision", ["int8", "fp32"])
def test_a_batch_of_answers_is_what_each_prompt_gets_alone_and_logs_little(forms, monkeypatch, precision):
    prompts, rows, reserve = [random_ids(length, length) for length in (1, 9, 140, 30)], [], RecurrentState.reserve
    monkeypatch.setattr(RecurrentState, "reserve", lambda *given: rows.append(given[1]) or reserve(*given))
    with closing(CpuBackend(quick_export(forms("dense"), precision), 1000, 1)) as backend:
        answers = generate_answers(backend, prompts, 20, end_ids=range(0, 250, 19))
        assert max(rows) == backend.prefill_chunk and len({len(answer.tokens) for answer in answers}) > 1
        for answer in answers:
            alone = backend.forward(Batch.causal(answer.prompt + answer.tokens[:-1], 0), backend.new_cache())
            np.testing.assert_allclose(answer.logits, alone.values, atol=1e-3)
            assert answer.tokens == alone.ids[len(answer.prompt) - 1 :, 0].tolist()


def test_only_a_small_model_without_a_head_is_warmed_unasked(forms, tmp_path, monkeypatch, caplog):
    def is_warmed(**settings):
        bundle, _ = export(forms("dense"), tmp_path / "out", backends=["cpu"], **settings)
        return WarmTable.load(bundle.folder / WARM_TABLE).keys.size > 0

    assert (is_warmed(), is_warmed(drafter="none"), caplog.text) == (False, True, "")
    monkeypatch.setattr(memory, "_MAX_LOADED_BYTES", 0)
    assert is_warmed(drafter="none", warm_prompts=2)
    monkeypatch.setattr(CpuBackend, "__init__", lambda *arguments: pytest.fail("The model was loaded."))
    assert not is_warmed(drafter="none") and "--warm-only" in caplog.text


@pytest.mark.parametrize("precision", ["int8", "fp32"])
def test_the_estimate_for_warming_covers_what_its_caches_hold(tmp_path, monkeypatch, precision):
    bundle, caches = quick_export(make_hybrid(tmp_path / "model"), precision), []
    with closing(CpuBackend(bundle, 64, 1)) as backend:
        new_cache = backend.new_cache
        monkeypatch.setattr(backend, "new_cache", lambda: caches.append(new_cache()) or caches[-1])
        generate_answers(backend, [random_ids(28, seed) for seed in range(16)], 4, ())
    held = sum(cache.nbytes for cache in caches)
    estimate = memory.running_size(bundle.manifest, 16, 32, 2 if precision == "int8" else 4)
    assert held <= estimate < 1.5 * held
    monkeypatch.setattr(memory, "_MAX_RUNNING_BYTES", held)
    assert not memory.is_small(bundle, 16, 32)


def test_an_index_may_list_an_mtp_head_that_the_weights_lack(tmp_path):
    folder, shard = make_hybrid(tmp_path / "model", mtp=True), "model.safetensors-00001-of-00001.safetensors"
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict.fromkeys(tensors, shard)}))
    save_file({name: each for name, each in tensors.items() if not name.startswith("mtp.")}, folder / shard)
    assert quick_export(folder, "fp32").manifest.mtp is None
    del tensors["model.norm.weight"]
    save_file(tensors, folder / shard)
    with pytest.raises(TreespecError, match=r"lacks model\.norm\.weight, which"):
        quick_export(folder, "fp32")


@pytest.mark.parametrize("layer", ["model.layers.3", "mtp.layers.0"])
@pytest.mark.parametrize(("factor", "overflows"), [(5e3, False), (5e4, True)])
def test_a_large_model_is_checked_for_overflow_without_loading_it(tmp_path, monkeypatch, layer, factor, overflows):
    def scale(tensors):
        tensors[f"{layer}.self_attn.v_proj.weight"] *= factor

    edit_tensors(folder := make_hybrid(tmp_path / "model", mtp=True), scale)
    bundle = quick_export(folder, "int4")
    assert memory.overflows_cache(bundle, no_progress) == overflows
    monkeypatch.setattr(memory, "_MAX_LOADED_BYTES", 0)
    assert memory.overflows_cache(bundle, no_progress) == overflows


def test_a_hybrid_may_be_a_draft_model(forms):
    bundle = quick_export(forms("dense"), "int8", name="pair", drafter=forms("dense"))
    with treespec.load(bundle.folder) as model:
        plain, drafted = (model.generate("Once", tree=rule, max_tokens=24) for rule in ("off", "chain"))
    assert drafted.token_ids == plain.token_ids and np.mean(drafted.accepted) > 1.5
