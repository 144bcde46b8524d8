"""What export cannot do faithfully, it refuses by name, before it writes anything."""

import json
import shutil

import pytest
import torch

from checkpoints import assert_matches_transformers, edit_json, edit_tensors, make_checkpoint, quick_export
from treespec import TreespecError


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("original"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def assert_refused(folder, *words):
    with pytest.raises(TreespecError) as caught:
        quick_export(folder, "int4")
    for word in words:
        assert word in str(caught.value)
    assert [path.name for path in folder.parent.iterdir()] == ["model"]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"architectures": ["MambaForCausalLM"]}, ["MambaForCausalLM", "Qwen3ForCausalLM"]),
        ({"architectures": None, "model_type": "gpt2"}, ["gpt2"]),
        ({"model_type": "gemma"}, ["gemma"]),
        ({"hidden_act": "gelu"}, ["hidden_act", "gelu"]),
        ({"quantization_config": {"quant_method": "exl2"}}, ["quantization_config", "exl2"]),
        ({"attn_logit_softcapping": 50.0}, ["attn_logit_softcapping"]),
        ({"rope_interleaved": True}, ["rope_interleaved"]),
        ({"rope_parameters": {"rope_type": "longrope"}}, ["longrope"]),
        ({"architectures": ["LlamaForSequenceClassification"]}, ["LlamaForSequenceClassification"]),
        ({"quantization": {"bits": 4}}, ["quantization", "group_size"]),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, ["low_freq_factor", "missing"]),
        ({"rope_parameters": {"full_attention": {"rope_type": "yarn"}}}, ["full_attention"]),
        ({"partial_rotary_factor": 0.5}, ["partial_rotary_factor", "0.5"]),
        ({"layer_types": ["full_attention", "linear_attention"]}, ["linear_attention"]),
        ({"head_dim": 20}, ["head_dim", "20"]),
        ({"num_key_value_heads": 3}, ["num_key_value_heads"]),
        ({"hidden_size": "64"}, ["hidden_size", "whole number"]),
        ({"vocab_size": None}, ["vocab_size"]),
        ({"num_hidden_layers": 3}, ["lacks model.layers.2."]),
        ({"num_hidden_layers": 1}, ["holds model.layers.1."]),
        ({"num_hidden_layers": 10**12}, ["num_hidden_layers"]),
        ({"intermediate_size": 256}, ["gate_proj", "[128, 64]", "[256, 64]"]),
        ({"attention_bias": True}, ["q_proj.bias"]),
        ({"eos_token_id": "two"}, ["eos_token_id"]),
    ],
)
def test_config_values(folder, changes, words):
    edit_json(folder / "config.json", **changes)
    assert_refused(folder, *words)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda tensors: tensors.update({"model.adapter.weight": torch.ones(2)}), ["model.adapter.weight"]),
        (lambda tensors: tensors.pop("model.norm.weight"), ["model.norm.weight"]),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(64, dtype=torch.int8)}), ["I8"]),
        (lambda tensors: tensors["lm_head.weight"][3].fill_(torch.nan), ["lm_head.weight", "not finite"]),
        (lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"][3].fill_(1e9), ["too large", "fp32"]),
    ],
)
def test_tensors(folder, change, words):
    edit_tensors(folder, change)
    assert_refused(folder, *words)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"])
@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: b"<html>"])
def test_truncated_and_foreign_files(folder, name, damage):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    assert_refused(folder, name)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_missing_files(folder, name):
    (folder / name).unlink()
    assert_refused(folder, name)


def test_pickled_weights(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert_refused(folder, "pickled", "safetensors")


@pytest.mark.parametrize("shard", ["../other/model.safetensors", "/model.safetensors", "C:model.safetensors", 7])
def test_an_index_that_points_outside_the_checkpoint(folder, shard):
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"lm_head.weight": shard}}))
    assert_refused(folder, "inside the checkpoint's folder")


def test_a_template_that_does_not_compile(folder):
    (folder / "chat_template.jinja").write_text("\n{% if %}")
    assert_refused(folder, "chat template", "line 2")


def test_sampling_defaults_out_of_range(folder):
    edit_json(folder / "generation_config.json", top_p=7)
    assert_refused(folder, "generation_config.json", "top-p")


def test_stored_rotary_frequencies_are_accounted_for(folder):
    name = "model.layers.0.self_attn.rotary_emb.inv_freq"
    edit_tensors(folder, lambda tensors: tensors.update({name: torch.ones(8)}))
    assert_matches_transformers(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_files_saved_by_windows_editors(folder, encoding):
    expected = quick_export(folder, name="expected").manifest
    for path in folder.glob("*.json"):
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert quick_export(folder).manifest == expected
