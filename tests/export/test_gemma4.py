"""Gemma 4 is read from every form of checkpoint, every export option works, and other variants are refused."""

import json
import math

import numpy as np
import pytest
import torch
import transformers

import treespec
from checkpoints import assert_matches_transformers, edit_json, edit_tensors, quick_export, text_config
from gemma4_checkpoints import FULL, SLIDING, make_gemma4
from gguf_sources import gemma4_tokenizer
from published_configs import GEMMA4, headers_of, saved
from treespec import TreespecError
from treespec.bundle.manifest import Bundle
from treespec_export.checkpoint.tokenizer import read_tokenizer
from treespec_export.models.architecture import read_architecture
from treespec_export.pipeline import export
from treespec_export.steps import calibrate, verify
from treespec_export.weights.layout import lay_out
from treespec_export.weights.mapping import plan_tensors

_LINEAR = {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0}
_PROPORTIONAL = {"rope_type": "proportional", "rope_theta": 900.0, "factor": 3.0, "partial_rotary_factor": 0.3}


@pytest.mark.parametrize(
    "form",
    [
        {"multimodal": True, "dtype": torch.bfloat16},
        {"variant": "wide_heads", "unified": True, "multimodal": True},
        {"variant": "wide_heads", "unified": True, "tie_word_embeddings": False, "final_logit_softcapping": None},
        {"attention_bias": True, "attention_k_eq_v": True, "rope_parameters": {SLIDING: _LINEAR, FULL: _PROPORTIONAL}},
        {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 24},
    ],
    ids=["multimodal", "unified", "untied", "biased", "everything"],
)
def test_logits_match_transformers(tmp_path, form):
    bundle = assert_matches_transformers(make_gemma4(tmp_path / "model", **form))
    assert Bundle.open(bundle.folder).manifest.requires == ["gemma4"]


@pytest.mark.parametrize("variant", ["per_layer", "experts"])
def test_a_released_config_and_its_leftovers_give_the_same_bundle(tmp_path, variant):
    folder = make_gemma4(tmp_path / "model", variant)
    expected, kinds = quick_export(folder).manifest, text_config(folder)["layer_types"]
    # Without attention_k_eq_v the full layers' own count of heads is ignored, and so is the last layer's type.
    released = {"global_head_dim": 128, "num_global_key_value_heads": 1, "layer_types": [*kinds[:-1], SLIDING]}
    edit_json(folder / "config.json", ["per_layer_config"], rope_parameters=None, **released)
    if variant == "per_layer":
        leftovers = {
            f"model.layers.4.self_attn.{name}.weight": torch.ones(3) for name in ("k_proj", "v_proj", "k_norm")
        }
        edit_tensors(folder, lambda tensors: tensors.update(leftovers))
    assert quick_export(folder).manifest == expected


@pytest.mark.parametrize(
    ("name", "billions"), [("E2B", 4.6), ("E4B", 7.5), ("12B", 11.9), ("26B-A4B", 25.2), ("31B", 30.7)]
)
def test_a_real_shape_has_the_tensors_of_transformers(tmp_path, name, billions):
    architecture = read_architecture(saved(tmp_path, GEMMA4[name]))
    config, dims = transformers.AutoConfig.from_pretrained(tmp_path).text_config, architecture.shape
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    headers = headers_of({name: each for name, each in model.state_dict().items() if name != "lm_head.weight"})
    tensors = lay_out(plan_tensors(architecture, headers, None), None)
    assert round(model.num_parameters() / 1e9, 1) == billions
    matrices = {name: each for name, each in tensors.items() if len(each.shape) == 2 and ".router" not in name}
    assert all(each.block for each in matrices.values())
    small = [each for name, each in matrices.items() if name.endswith((".v", ".kv")) or "per_layer" in name]
    assert {each.encoding for each in small} == {"int8"} and not any(name.endswith(".qkv") for name in matrices)
    in_layers = sum(math.prod(each.shape) for name, each in matrices.items() if name.startswith("layers."))
    assert dims.matrix_weights()[0] == pytest.approx(in_layers, rel=0.01)

    rotary = type(model.model.rotary_emb)(config)
    for layer, theirs, kind in zip(architecture.layer_specs(), model.model.layers, config.layer_types, strict=True):
        np.testing.assert_allclose(layer.attention.rope.frequencies, getattr(rotary, f"{kind}_inv_freq"), rtol=1e-5)
        assert layer.attention.window == (theirs.self_attn.sliding_window or 0)
        source = layer.attention.kv_source
        assert source is None or (config.kv_sharing_modes[source], config.layer_types[source]) == ("store", kind)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"hidden_activation": "silu"}, "hidden_activation"),
        ({"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ({"vocab_size_per_layer_input": 1000}, "vocab_size_per_layer_input"),
        ({"hidden_size_per_layer_input": -1}, "hidden_size_per_layer_input"),
        ({"num_kv_shared_layers": 31}, "num_kv_shared_layers"),
        ({"num_kv_shared_layers": 99}, "num_kv_shared_layers"),
        ({"global_head_dim": 100}, "head_dim"),
        ({"global_head_dim": 2**40}, "head_dim"),
        ({"attention_k_eq_v": True, "num_global_key_value_heads": 3}, "key_value_heads"),
        ({"per_layer_config": {"04": {"sliding_window": 7}}}, "per_layer_config.04.sliding_window"),
        ({"per_layer_config": {"35": {}}}, "per_layer_config"),
        ({"per_layer_config": {"full_attention": {}}}, "per_layer_config"),
        ({"per_layer_config": {"34": {"head_dim": 512}}}, "per_layer_config"),
        ({"per_layer_config": []}, "per_layer_config"),
        ({"layer_types": ["chunked_attention"] * 35}, "layer_types"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2}}, "rope_scaling"),
        ({"rope_parameters": {SLIDING: _LINEAR}}, "rope_theta"),
        ({"rope_parameters": {SLIDING: _LINEAR, FULL: _LINEAR | {"partial_rotary_factor": 0.5}}}, "partial_rotary"),
        ({"rope_parameters": {SLIDING: _LINEAR, FULL: _PROPORTIONAL | {"partial_rotary_factor": 2}}}, "partial_rotary"),
        ({"rope_parameters": {SLIDING: _LINEAR, FULL: _LINEAR | {"rope_type": "longrope"}}}, "rope_type"),
        ({"enable_moe_block": True}, "num_experts"),
        ({"enable_moe_block": True, "num_experts": 2, "top_k_experts": 3, "moe_intermediate_size": 8}, "top_k_experts"),
        ({"model_type": "gemma4_unified_text", "hidden_size_per_layer_input": 256}, "hidden_size_per_layer_input"),
        ({"quantization_config": {"quant_method": "gemma"}}, "quant_method"),
        ({"quantization_config": {"quant_method": "mxfp4"}}, "quant_method"),
    ],
)
def test_a_variant_is_refused_by_name_from_its_config(tmp_path, changes, named):
    config = GEMMA4["E2B"] | {"text_config": GEMMA4["E2B"]["text_config"] | changes}
    with pytest.raises(TreespecError, match=named):
        read_architecture(saved(tmp_path, config))


@pytest.mark.parametrize(
    ("form", "precision"),
    [
        ({"multimodal": True}, "int4"),
        ({"variant": "experts"}, "int4"),
        *(pytest.param({"variant": "experts"}, each, marks=pytest.mark.large) for each in ("int8", "fp16", "fp32")),
        pytest.param({}, "fp16", marks=pytest.mark.large),
        pytest.param({"variant": "wide_heads", "unified": True, "multimodal": True}, "int8", marks=pytest.mark.large),
    ],
)
def test_a_bundle_passes_verification(tmp_path, monkeypatch, form, precision):
    monkeypatch.setattr(verify, "_MAX_TOKENS", 100)
    settings = {"precision": precision, "backends": ["cpu"], "warm_prompts": 0}
    _, agreement = export(make_gemma4(tmp_path / "model", **form), tmp_path / "out", verify=True, **settings)
    assert agreement.divergence < {"int4": 1, "int8": 0.1, "fp16": 1e-3, "fp32": 1e-6}[precision]


def test_a_reply_never_has_the_checkpoints_suppressed_tokens(tmp_path):
    folder = make_gemma4(tmp_path / "model", "experts")
    with treespec.load(quick_export(folder, "int8").folder, backend="cpu") as model:
        usual = model.generate("Once", max_tokens=8, tree="off").token_ids
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": [*usual, 10**6]}))
    with treespec.load(quick_export(folder, "int8").folder, backend="cpu") as model:
        reply = model.generate("Once", max_tokens=8, tree="off").token_ids
    assert reply and set(reply).isdisjoint(usual)


def test_a_raw_prompt_begins_with_bos_though_the_tokenizer_adds_none(tmp_path):
    gemma4_tokenizer().save_pretrained(tmp_path)
    edit_json(tmp_path / "tokenizer.json", post_processor=None)
    assert read_tokenizer(tmp_path).encode("a").tokens == ["<bos>", "a"]


@pytest.mark.large
def test_calibration_comes_closer_than_rounding(tmp_path, monkeypatch):
    prompts, folder = calibrate.built_in_prompts()[:16], make_gemma4(tmp_path / "model", attention_k_eq_v=True)
    monkeypatch.setattr(calibrate, "built_in_prompts", lambda: prompts)
    monkeypatch.setattr(verify, "_MAX_TOKENS", 300)
    settings = {"backends": ["cpu"], "warm_prompts": 0, "verify": True}
    rounded, calibrated = (
        export(folder, tmp_path / "out", calibrate=each, **settings)[1].divergence for each in (False, True)
    )
    assert calibrated < 0.9 * rounded
