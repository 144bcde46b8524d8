"""Formats that treespec cannot read are refused from the config alone, and damaged tensors by name."""

import json
import math
from contextlib import suppress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from checkpoints import edit_json, edit_tensors, make_checkpoint, quick_export
from mutations import mutated_json
from quantized_checkpoints import QUANTIZED, copy_quantized
from treespec import TreespecError
from treespec_export.checkpoint.quantized.reader import open_checkpoint
from treespec_export.checkpoint.quantized.settings import read_quantization

NAMES = sorted(path.name for path in QUANTIZED.iterdir())
DOWN = "model.layers.0.mlp.down_proj"
COMPRESSED = {"quant_method": "compressed-tensors"}


@pytest.mark.parametrize(
    ("word", "config"),
    [
        *((method, {"quant_method": method}) for method in ("bitsandbytes", "exl2", "exl3", "hqq", "quark")),
        ("bitsandbytes", {"load_in_4bit": True}),
        ("quant_method is missing", {"bits": 4}),
        ("marlin", {"quant_method": "gptq", "checkpoint_format": "marlin"}),
        ("is_marlin_format", {"quant_method": "gptq", "is_marlin_format": True}),
        ("gptq_p", {"quant_method": "gptq", "format": "gptq_p"}),
        ("hadamard", {"quant_method": "gptq", "rotation": "hadamard"}),
        ("bits to 5", {"quant_method": "gptq", "dynamic": {"+:.*q_proj": {"bits": 5}}}),
        ("group_size is 0", {"quant_method": "gptq", "group_size": 0}),
        *((version, {"quant_method": "awq", "version": version}) for version in ("gemv", "gemv_fast", "marlin")),
        ("llm-awq", {"quant_method": "awq", "backend": "llm-awq"}),
        ("mx_fp", {"quant_method": "auto-round", "data_type": "mx_fp"}),
        ("marlin-24", COMPRESSED | {"format": "marlin-24"}),
        ("sparse-24-bitmask", COMPRESSED | {"sparsity_config": {"format": "sparse-24-bitmask"}}),
        ("transform_config", COMPRESSED | {"transform_config": {"config_groups": {"R1": {"type": "hadamard"}}}}),
        ("lut-b", COMPRESSED | {"format": "mixed-precision", "config_groups": {"a": {"format": "lut-b"}}}),
        ("targets is", COMPRESSED | {"config_groups": {"a": {"weights": {"num_bits": 4}, "targets": ["re:("]}}}),
        ("weight_scale_semantics", {"quant_method": "fp8", "weight_scale_semantics": "inverse"}),
        ("W4A16_AWQ", {"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}),
        ("NVFP4_SVD", {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "NVFP4_SVD"}}}),
    ],
)
def test_a_format_is_refused_from_the_config_alone(word, config, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
    with pytest.raises(TreespecError, match=word):
        read_quantization(tmp_path)


def test_a_format_that_only_gptqs_own_file_names(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": "gptq"}}))
    (tmp_path / "quantize_config.json").write_text(json.dumps({"checkpoint_format": "marlin"}))
    with pytest.raises(TreespecError, match=r"quantize_config\.json .*marlin"):
        read_quantization(tmp_path)


def test_leftover_settings_do_not_make_floats_quantized(tmp_path):
    folder = make_checkpoint(tmp_path)
    (folder / "quantize_config.json").write_text(json.dumps({"per_channel": False, "reduce_range": False}))
    assert open_checkpoint(folder).is_standard
    edit_json(folder / "config.json", quantization_config={"quant_method": "awq"})
    assert open_checkpoint(folder).quantization is None


def poke(value):
    return lambda tensor: tensor.flatten().index_fill(0, torch.tensor([0]), value).view_as(tensor)


@pytest.mark.parametrize(
    ("name", "part", "change", "words"),
    [
        ("gptq", "scales", None, "lacks its scales"),
        ("gptq", "qweight", None, "lacks its qweight"),
        ("gptq", "scales", lambda scales: scales[:, 1:], r"\[2, 127\] for its scales"),
        ("gptq", "qweight", lambda words: words.float(), "qweight as F32"),
        ("gptq", "qzeros", lambda words: words[:, 1:], "fit no bits"),
        ("gptq", "g_idx", poke(2), "g_idx from 0 to 2"),
        ("gptq", "g_idx", poke(-1), "g_idx from -1 to 1"),
        ("gptq", "scales", poke(math.inf), "not finite"),
        ("gptq", "bias", lambda _: torch.ones(128), "does not use"),
        ("gptq", "weight", lambda _: torch.ones(128, 256), "does not use"),
        ("gptq-v2-shuffled", "scales", poke(math.nan), "not finite"),
        ("awq", "qweight", lambda words: words[:64], "fits no group size"),
        ("compressed-integers", "weight_shape", lambda shape: shape - 8, "fits no bits"),
        ("compressed-integers", "weight_zero_point", lambda words: words[1:], "for its weight_zero_point"),
        ("compressed-integers", "weight_zero_point", None, "lacks its weight_zero_point"),
        ("compressed-floats", "weight_global_scale", None, "lacks its weight_global_scale"),
        ("compressed-floats", "weight_global_scale", poke(0), "above zero"),
        ("modelopt-fp8", "weight_scale", None, "lacks its weight_scale"),
        ("modelopt-fp8", "weight", lambda weight: poke(math.nan)(weight.float()).to(weight.dtype), "not finite"),
        ("modelopt-fp8", "weight", lambda weight: weight.half(), "weight as F16"),
        ("mlx", "biases", None, "lacks its biases"),
        ("mlx", "biases", poke(math.nan), "not finite"),
        ("mlx", "scales", lambda scales: scales[:, :1], "not 4 bits in groups of 64"),
    ],
)
def test_a_damaged_tensor_is_named(name, part, change, words, tmp_path):
    def damage(tensors):
        tensor = tensors.pop(f"{DOWN}.{part}", None)
        if change:
            tensors[f"{DOWN}.{part}"] = change(tensor).contiguous()

    edit_tensors(folder := copy_quantized(name, tmp_path), damage)
    with pytest.raises(TreespecError, match=f"{DOWN}.*{words}"):
        quick_export(folder, None)
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize(
    ("symmetric", "asymmetric", "needs_zeros"),
    [
        ("Linear", "re:.*down_proj$", True),
        ("re:.*down_proj$", "Linear", False),
        ("re:.*mlp", DOWN, True),
        (DOWN.removeprefix("model."), "re:.*mlp", False),
        ("Linear", "Embedding", False),
        ("Linear", "re:down_proj", False),  # a pattern matches from the start
        ("SomeLinear", "OtherLinear", True),
    ],
)
def test_a_modules_own_scheme_says_whether_it_needs_zero_points(tmp_path, symmetric, asymmetric, needs_zeros):
    groups = {
        each: {"targets": [each], "weights": {"symmetric": each == symmetric}} for each in (symmetric, asymmetric)
    }
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": COMPRESSED | {"config_groups": groups}}))
    assert read_quantization(tmp_path).needs_zeros(DOWN) == needs_zeros


def test_quantized_tensors_without_their_settings(tmp_path):
    edit_json((folder := copy_quantized("awq", tmp_path)) / "config.json", drop=["quantization_config"])
    with pytest.raises(TreespecError, match="does not say how"):
        quick_export(folder, None)


def test_a_damaged_mtp_head_does_not_stop_its_model(tmp_path, caplog):
    folder = copy_quantized("fp8-hybrid-experts", tmp_path)
    edit_tensors(folder, lambda tensors: tensors.update({"mtp.fc.weight": torch.ones(64, 128).to(torch.float8_e4m3fn)}))
    assert quick_export(folder, None).manifest.mtp is None
    assert "MTP head is left out" in caplog.text


def read_everything(folder):
    checkpoint = open_checkpoint(folder)
    for name, tensor in checkpoint.tensors.items():
        if tensor.bits:
            assert list(checkpoint.read(name).shape) == tensor.shape
        if tensor.block_format:
            assert sum(rows.dequantize().size for rows in checkpoint.quantized_slices(name)) == math.prod(tensor.shape)


@settings(max_examples=100)
@given(st.sampled_from(NAMES), st.data())
def test_any_settings_are_read_or_refused(tmp_path_factory, name, data):
    folder = copy_quantized(name, tmp_path_factory.mktemp("settings"))
    config = json.loads((folder / "config.json").read_text())
    key = "quantization" if "quantization" in config else "quantization_config"
    (folder / "config.json").write_text(data.draw(mutated_json({key: config[key]})))
    with suppress(TreespecError):
        read_everything(folder)


_CHANGES = [
    *(lambda tensor, dtype=dtype: tensor.to(dtype) for dtype in (torch.int8, torch.uint8, torch.int32, torch.bool)),
    lambda tensor: tensor.float() * 1e38,
    lambda tensor: tensor[None],
    lambda tensor: tensor[None][:0],
    lambda tensor: tensor.flatten(),
    lambda tensor: tensor.flatten()[0],
    lambda tensor: torch.atleast_1d(tensor)[1:],
    lambda tensor: torch.atleast_1d(tensor)[..., :1],
    lambda tensor: torch.atleast_1d(tensor)[..., :0],
    lambda tensor: torch.atleast_2d(tensor).mT,
]


@settings(max_examples=100)
@given(st.sampled_from(NAMES), st.sampled_from(_CHANGES), st.data())
def test_any_tensors_are_read_or_refused(tmp_path_factory, name, change, data):
    def damage(tensors):
        key = data.draw(st.sampled_from([key for key in sorted(tensors) if "_proj" in key]))
        tensors[key] = change(tensors[key]).clone().contiguous()

    edit_tensors(folder := copy_quantized(name, tmp_path_factory.mktemp("tensors")), damage)
    with suppress(TreespecError):
        read_everything(folder)
