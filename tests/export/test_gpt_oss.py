"""gpt-oss is read from every layout of its experts, and MXFP4 reaches the bundle unchanged."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from checkpoints import (
    assert_matches_transformers,
    bundle_logits,
    edit_json,
    edit_tensors,
    quick_export,
    random_ids,
    reference_logits,
    reference_model,
)
from gpt_oss_checkpoints import decode_mxfp4, make_gpt_oss, make_mxfp4_gpt_oss
from published_configs import GPT_OSS_20B, headers_of, saved
from stored_weights import stored_tensor
from treespec import TreespecError
from treespec.bundle.manifest import Bundle
from treespec.diagnostics.description import describe_model
from treespec.utils.progress import no_progress
from treespec_export.models.architecture import read_architecture
from treespec_export.pipeline import export
from treespec_export.quantization.blocks import MXFP4_FORMAT, MXFP4_MAX_SCALE, QuantizedRows
from treespec_export.steps import verify
from treespec_export.weights.layout import lay_out
from treespec_export.weights.mapping import plan_tensors

DOWN = "model.layers.1.mlp.experts.down_proj"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A checkpoint in MXFP4, and its weights as floats. Its experts need padding. Tests must not change either."""
    return make_mxfp4_gpt_oss(tmp_path_factory.mktemp("gpt-oss") / "model", intermediate_size=96, num_local_experts=4)


@given(arrays(np.uint8, (3, 2, 16)), arrays(np.uint8, (3, 2), elements=st.integers(0, MXFP4_MAX_SCALE)))
def test_mxfp4_decodes_as_in_ml_dtypes(blocks, scales):
    found = QuantizedRows(4, blocks.reshape(3, -1), scales).dequantize()
    assert found.dtype == np.float32 and np.isfinite(found).all()
    np.testing.assert_array_equal(found, decode_mxfp4(blocks, scales).reshape(3, -1))


@pytest.mark.parametrize(("precision", "attention"), [(None, "int8"), ("int4", "int4")])
def test_experts_keep_the_weights_that_transformers_decodes(folders, precision, attention):
    bundle = Bundle.open(quick_export(folders[0], precision).folder)
    manifest, tensors = bundle.manifest, load_file(folders[0] / "model.safetensors")
    assert (manifest.precision, manifest.quantization, manifest.requires) == ("int4", "MXFP4", ["gpt-oss", "mxfp4"])
    assert manifest.tensors["layers.0.attention_out"].encoding == attention
    for name in ("gate_up", "down"):
        parts = (tensors[f"model.layers.1.mlp.experts.{name}_proj_{part}"] for part in ("blocks", "scales"))
        expected = convert_moe_packed_tensors(*parts, dtype=torch.float32).mT.numpy()
        found = stored_tensor(bundle, f"layers.1.experts.{name}").reshape(4, -1, 128)
        padding = [(0, size - own) for size, own in zip(found.shape, expected.shape, strict=True)]
        np.testing.assert_array_equal(found, np.pad(expected, padding))
        assert manifest.tensors[f"layers.1.experts.{name}"].encoding == "mxfp4"


def test_an_original_in_mxfp4_is_not_shown_as_a_copy_of_itself(tmp_path):
    bundle = quick_export(make_mxfp4_gpt_oss(tmp_path / "gpt-oss-20b")[0], None)
    assert bundle.manifest.base_model == "gpt-oss-20b"  # which finds its drafters
    assert describe_model(str(bundle.folder), no_progress).base_model is None


def test_every_layout_of_the_experts_gives_the_same_bundle(folders, tmp_path):
    def give_each_a_module(tensors):  # as llm-compressor does
        for name in [name for name in tensors if ".experts." in name]:
            prefix, _, kind = name.rpartition(".")
            parts, suffix = ["down"] if "down" in kind else ["gate", "up"], "bias" if "bias" in kind else "weight"
            for index, expert in enumerate(tensors.pop(name)):
                for start, part in enumerate(parts):
                    tensors[f"{prefix}.{index}.{part}_proj.{suffix}"] = expert.t()[start :: len(parts)].contiguous()

    edit_tensors(modules := shutil.copytree(folders[1], tmp_path / "model"), give_each_a_module)
    expected, ids = assert_matches_transformers(folders[1]).manifest.files, random_ids(9)
    logits = reference_logits(reference_model(folders[1]), ids)
    edit_json(modules / "config.json", quantization_config={"quant_method": "fp8"})  # so that --verify rearranges them
    for folder in (folders[0], modules):
        assert quick_export(folder).manifest.files == expected
        np.testing.assert_allclose(verify.reference_logits(folder, ids), logits, atol=1e-4)


def test_a_sparse_config_gets_the_defaults_of_transformers(tmp_path):
    folder, ids = make_gpt_oss(tmp_path / "model", sliding_window=128, swiglu_limit=7.0), random_ids(140)
    expected = reference_logits(reference_model(folder), ids)
    dropped = ["layer_types", "rope_parameters", "sliding_window", "swiglu_limit", "attention_bias", "rms_norm_eps"]
    edit_json(folder / "config.json", [*dropped, "head_dim", "model_type", "max_position_embeddings"])
    np.testing.assert_allclose(bundle_logits(quick_export(folder), ids), expected, atol=2e-4)


def test_the_bundle_of_20b_takes_at_most_13_gb(tmp_path):
    architecture = read_architecture(saved(tmp_path, GPT_OSS_20B))
    with torch.device("meta"):
        model = transformers.GptOssForCausalLM(config := transformers.AutoConfig.from_pretrained(tmp_path))
    checkpoint = headers_of(model.state_dict())
    for name in [name for name in checkpoint.tensors if name.endswith("_proj")]:
        count, inputs, outputs = (floats := checkpoint.tensors.pop(name)).shape
        quantized = {"shape": [count, outputs, inputs], "bits": 4, "block_format": MXFP4_FORMAT}
        checkpoint.tensors[f"{name}_blocks"] = replace(floats, **quantized)
    tensors = lay_out(plan_tensors(architecture, checkpoint, None), None).values()
    assert sum(np.prod(each.shape) for each in tensors) == model.num_parameters() > 20e9
    assert max(each.extents[-1][1] for each in tensors) < 13e9

    rotary, rope = type(model.model.rotary_emb)(config), architecture.ropes[0]
    np.testing.assert_allclose(rope.frequencies, rotary.inv_freq, rtol=1e-5)
    assert rope.attention_factor == pytest.approx(rotary.attention_scaling)


@pytest.mark.parametrize(
    ("key", "value"),
    [("swiglu_alpha", 1.0), ("swiglu_limit", None), ("hidden_act", "gelu"), ("num_experts_per_tok", 33)],
)
def test_a_variant_is_refused_by_name_from_its_config(tmp_path, key, value):
    with pytest.raises(TreespecError, match=key):
        read_architecture(saved(tmp_path, GPT_OSS_20B | {key: value}))


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda tensors: tensors.pop(f"{DOWN}_scales"), "lacks its scales"),
        (lambda tensors: tensors.pop(f"{DOWN}_blocks"), "lacks its blocks"),
        (lambda tensors: tensors.pop(f"{DOWN}_bias"), "lacks .*down_proj_bias"),
        (lambda tensors: tensors[f"{DOWN}_scales"][3, 5].fill_(255), "not finite"),
        (lambda tensors: tensors.update({f"{DOWN}_scales": tensors[f"{DOWN}_scales"].float()}), "must be U8"),
        (lambda tensors: tensors.update({f"{DOWN}_scales": tensors[f"{DOWN}_scales"][:3]}), "for its scales"),
        (lambda tensors: tensors.update({f"{DOWN}_blocks": tensors[f"{DOWN}_blocks"].flatten(2)}), "for its blocks"),
    ],
)
def test_damaged_experts_are_named(folders, tmp_path, edit, named):
    edit_tensors(folder := shutil.copytree(folders[0], tmp_path / "model"), edit)
    with pytest.raises(TreespecError, match=named):
        quick_export(folder, None)


def test_mxfp4_needs_its_config_and_no_calibration(folders, tmp_path):
    with pytest.raises(TreespecError, match="quantized already, as MXFP4"):
        quick_export(folders[0], None, calibrate=True)
    edit_json((folder := shutil.copytree(folders[0], tmp_path / "model")) / "config.json", ["quantization_config"])
    with pytest.raises(TreespecError, match="Restore the config's quantization_config"):
        quick_export(folder)


@pytest.mark.parametrize(
    ("is_float", "precision"),
    [
        (False, None),
        (True, "int4"),
        *(pytest.param(False, each, marks=pytest.mark.large) for each in ("int4", "int8", "fp16", "fp32")),
        *(pytest.param(True, each, marks=pytest.mark.large) for each in ("int8", "fp16", "fp32")),
    ],
)
def test_a_bundle_passes_verification(folders, tmp_path, monkeypatch, is_float, precision):
    monkeypatch.setattr(verify, "_MAX_TOKENS", 100)
    settings = {"precision": precision, "backends": ["cpu"], "warm_prompts": 0}
    _, agreement = export(folders[is_float], tmp_path / "out", verify=True, **settings)
    assert agreement.divergence < (0.2 if precision == "int4" else 0.01)
