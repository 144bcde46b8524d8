"""Published configs give the tensors of their authors' models, and variants are refused before any weights arrive."""

import json
import math
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from dflash_checkpoints import authors_class, published_tensors
from hybrid_checkpoints import mtp_tensors, new_mtp_model
from mock_hub import files_of, serve_hub, use_environment
from published_configs import DRAFTERS, MODELS, headers_of, saved
from treespec import TreespecError
from treespec_export.models.architecture import read_architecture, read_config
from treespec_export.models.block_config import read_block_layout, require_fit
from treespec_export.pipeline import export
from treespec_export.weights.block_drafters import plan_drafter
from treespec_export.weights.mapping import plan_tensors
from treespec_export.weights.mtp_head import plan_mtp_head


def count(tensors):
    return sum(math.prod(tensor.shape) for tensor in tensors)


@pytest.mark.parametrize(
    ("name", "billions", "state_megabytes"),
    [("Qwen3.5-27B", 26.9, 151), ("Qwen3.6-27B", 26.9, 151), ("Qwen3.5-35B-A3B", 34.7, 63)],
)
def test_a_model_has_the_tensors_of_transformers(tmp_path, name, billions, state_megabytes):
    architecture = read_architecture(saved(tmp_path, MODELS[name]))
    config, dims = transformers.AutoConfig.from_pretrained(tmp_path), architecture.shape
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(config)
        head = mtp_tensors(new_mtp_model(model).layers[0])
    checkpoint = headers_of(model.state_dict() | head)
    parameters = count(each for name, each in model.named_parameters() if "visual" not in name)
    assert count(plan_tensors(architecture, checkpoint, "int4")) == parameters
    assert count(plan_mtp_head(architecture, checkpoint)) == count(head.values())
    assert round(parameters / 1e9, 1) == billions
    assert sum(dims.matrix_weights()) + dims.vocab * dims.hidden == pytest.approx(parameters, rel=2e-3)
    assert round(4 * dims.linear.count * math.prod(dims.linear.spec.state_shape) / 1e6) == state_megabytes

    layers, decoder = architecture.layer_specs(), model.get_decoder()
    assert [bool(layer.attention) for layer in layers] == [hasattr(layer, "self_attn") for layer in decoder.layers]
    rotary = type(decoder.rotary_emb)(config.text_config)
    np.testing.assert_allclose(layers[3].attention.rope.frequencies, rotary.inv_freq, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *((name, {}) for name in DRAFTERS),
        ("Qwen3.6-27B-DFlash", {"is_causal": True}),
        ("Qwen3.6-27B-DFlash", {"is_causal": False}),
        ("Qwen3.6-27B-DFlash", {"use_sliding_window": False}),
        ("Qwen3.6-27B-DFlash", {"layer_types": None, "max_window_layers": 2}),
        ("Qwen3.8-27B-DFlash2", {"is_causal": None}),
    ],
)
def test_a_drafter_has_the_tensors_and_the_masks_of_dflash(tmp_path, name, changes):
    config = DRAFTERS[name] | changes
    layout, settings = read_block_layout(read_config(saved(tmp_path, config)), name), config["dflash_config"]
    with torch.device("meta"):
        model = authors_class(config)(transformers.Qwen3Config.from_pretrained(tmp_path))
    for tensors in (published_tensors(model), model.state_dict()):
        drafter, plan = plan_drafter(layout, headers_of(tensors), [SimpleNamespace(name="head")])
        assert count(plan) == count(model.parameters())
    masks = [(layer.self_attn.is_causal, layer.self_attn.sliding_window or 0) for layer in model.layers]
    assert [(layer.attention.causal, layer.attention.window) for layer in drafter.layers] == masks
    assert (drafter.rows, drafter.mask_token) == (model.block_size, model.mask_token_id)
    assert (drafter.taps, drafter.first_row) == (model.target_layer_ids, 1)
    assert drafter.candidates == settings.get("selector_top_k")
    assert drafter.logit_softcap == settings.get("final_logit_softcapping", 0)
    assert layout.output_multiplier == settings.get("output_multiplier", 1)


def test_only_qwens_drafters_fit_qwen(tmp_path):
    target = read_architecture(saved(tmp_path / "model", MODELS["Qwen3.6-27B"])).shape

    def fit(name):
        config = read_config(saved(tmp_path, DRAFTERS[name]))
        require_fit(config, read_block_layout(config, name).drafter, target)

    fit("Qwen3.6-27B-DFlash")
    fit("Qwen3.8-27B-DFlash2")
    with pytest.raises(TreespecError, match="hidden_size is 6656"):
        fit("Muse-Glimmer-30B-DFlash2")


@pytest.mark.parametrize("size", ["27B", "35B-A3B"])
def test_the_benchmarks_random_models_have_the_published_shapes(data, tmp_path, monkeypatch, size):
    monkeypatch.syspath_prepend(data.parents[1] / "benchmarks")
    benchmarks = import_module("random_checkpoints")
    published = read_architecture(saved(tmp_path, MODELS[f"Qwen3.5-{size}"]))
    config = benchmarks.QWEN3_5_SHAPES[size]
    random = read_architecture(saved(tmp_path, config))
    assert (random.shape, random.tied, random.layer_specs()) == (published.shape, False, published.layer_specs())
    shapes = (item for shard in benchmarks.list_shapes(config) for item in shard.items())
    checkpoint = headers_of({name: SimpleNamespace(shape=shape) for name, shape in shapes})
    assert plan_tensors(published, checkpoint, "int4") and plan_mtp_head(published, checkpoint)


def variant(config, section, outer=(), **changes):
    return config | {section: config[section] | changes} | dict(outer)


def dense(outer=(), **changes):
    return variant(MODELS["Qwen3.6-27B"], "text_config", outer, **changes)


def dflash2(outer=(), **changes):
    return variant(DRAFTERS["Qwen3.8-27B-DFlash2"], "dflash_config", outer, **changes)


def flat(architecture, model_type):
    return MODELS["Qwen3.5-35B-A3B"]["text_config"] | {"architectures": [architecture], "model_type": model_type}


VARIANTS = [
    ('output_gate_type to "sigmoid"', dense(output_gate_type="sigmoid")),
    ("attn_output_gate to false", dense(attn_output_gate=False)),
    ("full attention in at least one layer", dense(layer_types=["linear_attention"] * 64)),
    ("full_attention_interval to 65", dense(layer_types=None, full_attention_interval=65)),
    ('"indexed_attention"', dense(layer_types=["linear_attention", "indexed_attention"] * 32)),
    ('"sliding_attention"', dense(layer_types=["linear_attention", "sliding_attention"] * 32)),
    ("linear_key_head_dim to 24", dense(linear_key_head_dim=24)),
    ("linear_value_head_dim to 512", dense(linear_value_head_dim=512)),
    ("linear_conv_kernel_dim to 1", dense(linear_conv_kernel_dim=1)),
    ("linear_conv_kernel_dim to 9", dense(linear_conv_kernel_dim=9)),
    ("linear_num_key_heads is 32", dense(linear_num_key_heads=32)),
    ('hidden_act to "gelu"', dense(hidden_act="gelu")),
    ('"exl3"', dense({"quantization_config": {"quant_method": "exl3"}})),
    ('"hqq"', dense(quantization_config={"quant_method": "hqq"})),
    ("mlp_only_layers", variant(MODELS["Qwen3.5-35B-A3B"], "text_config", mlp_only_layers=[0])),
    ("Qwen3NextForCausalLM", flat("Qwen3NextForCausalLM", "qwen3_next")),
    ('"qwen3_next"', flat("Qwen3_5MoeForCausalLM", "qwen3_next")),
    (
        "Qwen4ForConditionalGeneration",
        dense({"architectures": ["Qwen4ForConditionalGeneration"], "model_type": "qwen4"}),
    ),
    ('"qwen4_text"', dense(model_type="qwen4_text")),
    (
        "speculators_model_type",
        {"speculators_model_type": "xpress", "transformer_layer_config": {"model_type": "qwen3"}},
    ),
    ("selector_depth", dflash2(selector_depth=2)),
    ("attention_sink", variant(DRAFTERS["Qwen3.6-27B-DFlash"], "dflash_config", attention_sink=True)),
    ("sets causal to false", variant(DRAFTERS["Qwen3.6-27B-DFlash"], "dflash_config", causal=False)),
    ("sliding_window to 7", dflash2({"sliding_window": 7})),
    ("draft_vocab_size", dflash2({"draft_vocab_size": 32_000})),
    ("quantization_config", dflash2({"quantization_config": {"quant_method": "exl3"}})),
    ("selector_top_k to 65", dflash2(selector_top_k=65)),
    ("conv_group_size is 48", dflash2(conv_group_size=48)),
    ("conv_kernel_size is null", dflash2(conv_kernel_size=None)),
    ("output_multiplier is -1", dflash2(output_multiplier=-1)),
    ("projector_type", dflash2(projector_type="domino")),
]


@pytest.mark.parametrize(("named", "config"), VARIANTS, ids=[named for named, _ in VARIANTS])
def test_a_variant_is_refused_by_name_from_its_config_alone(data, tmp_path, monkeypatch, named, config):
    files = files_of(data / "storyteller") | {"config.json": json.dumps(config).encode()}
    is_drafter = "dflash_config" in config or "transformer_layer_config" in config
    model, drafter = ("acme/model", "acme/variant") if is_drafter else ("acme/variant", None)
    with serve_hub({"acme/variant": files}, tmp_path / "hf") as hub:
        use_environment(monkeypatch, hub.online)
        with pytest.raises(TreespecError, match=named):
            export(model, tmp_path / "bundle", drafter=drafter, backends=["cpu"])
        assert hub.downloads == {"config.json"}
