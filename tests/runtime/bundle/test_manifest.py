"""The manifest describes each layer, and says which features a release needs to read the bundle."""

import json
import math
import shutil
from dataclasses import replace
from functools import reduce
from operator import getitem

import numpy as np
import pytest

import treespec
from checkpoints import edit_json, make_checkpoint, quick_export, reference_model
from gemma4_checkpoints import make_gemma4
from gpt_oss_checkpoints import make_mxfp4_gpt_oss
from treespec import TreespecError
from treespec.bundle.manifest import Bundle, graph_file
from treespec.bundle.schema import DRAFTER, GPU_KERNELS, TARGET
from treespec.core.layers import MlpSpec, MoeSpec
from treespec.errors import NewerFormatError
from treespec_export.pipeline import export


@pytest.fixture(scope="module")
def originals(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    settings = {"backends": ["cuda"], "warm_prompts": 0}
    export(data / "storyteller", folder / "drafted", drafter=data / "drafters" / "domino", **settings)
    export(data / "sorters" / "small", folder / "mixture", **settings)
    experts = {"enable_moe_block": True, "num_experts": 2, "top_k_experts": 1, "moe_intermediate_size": 64}
    quick_export(make_gemma4(folder / "gemma4-model", **experts), None, "gemma4")
    quick_export(make_mxfp4_gpt_oss(folder / "gpt-oss-model")[0], None, "gpt-oss")
    return folder


@pytest.fixture
def bundle(originals, tmp_path):
    return shutil.copytree(originals / "drafted", tmp_path / "bundle")


def stored_manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


def test_gemmas_layers_are_described_as_transformers_builds_them(tmp_path):
    sizes = {"head_dim": 32, "query_pre_attn_scalar": 20, "sliding_window": 12, "num_hidden_layers": 7}
    folder = make_checkpoint(tmp_path / "model", "gemma3_text", **sizes, final_logit_softcapping=3.0, rms_norm_eps=1e-4)
    exported, model = quick_export(folder), reference_model(folder).model
    manifest = Bundle.open(exported.folder).manifest
    assert manifest == exported.manifest
    assert (manifest.embedding_scale, manifest.logit_softcap) == (model.embed_tokens.embed_scale.item(), 3.0)
    assert {layer.attention.window for layer in manifest.layers} == {0, 12}
    for layer, theirs, kind in zip(manifest.layers, model.layers, model.config.layer_types, strict=True):
        attention = layer.attention
        assert (attention.heads, attention.kv_heads, attention.head_dim) == (4, 2, 32)
        assert (attention.window, attention.scale) == (theirs.self_attn.sliding_window or 0, theirs.self_attn.scaling)
        np.testing.assert_allclose(attention.rope.frequencies, getattr(model.rotary_emb, f"{kind}_inv_freq"), rtol=1e-6)
        assert (attention.qk_norm, attention.causal, attention.softcap) == (True, True, 0)
        assert (layer.mlp, layer.experts) == (MlpSpec(128, "gelu"), None)
        assert (layer.post_norms, layer.norm_epsilon) == (True, 1e-4)


def test_experts_are_described_as_the_config_has_them(originals, data):
    config = json.loads((data / "sorters" / "small" / "config.json").read_text())
    layers, dense = Bundle.open(originals / "mixture").manifest.layers, config["first_k_dense_replace"]
    width = config["moe_intermediate_size"]
    expected = MoeSpec(
        count=config["num_experts"],
        chosen=config["num_experts_per_tok"],
        width=math.ceil(width / 64) * 64,
        scoring="sigmoid",
        groups=config["n_group"],
        kept_groups=config["topk_group"],
        normalize=True,
        scale=config["routed_scaling_factor"],
    )
    assert [layer.experts for layer in layers] == [None] * dense + [expected] * (config["num_hidden_layers"] - dense)
    assert layers[-1].mlp == MlpSpec(width * config["num_shared_experts"], "silu")
    assert not any(layer.attention.causal for layer in layers)


def test_a_block_drafter_has_layers_of_its_own(bundle):
    manifest = Bundle.open(bundle).manifest
    target, drafter = manifest.decoder(TARGET), manifest.decoder(DRAFTER)
    assert (target.layers, drafter.layers) == (manifest.layers, manifest.block_drafter.layers)
    assert all(layer.attention.qk_norm and not layer.attention.causal for layer in drafter.layers)
    assert all(layer.attention.causal for layer in target.layers)
    assert drafter.tensor(0, "kv") in manifest.tensors


def test_a_bundle_of_the_first_release_has_no_layers_and_requires_nothing(data):
    manifest = Bundle.open(data / "format-1" / "drafted-bundle").manifest
    assert (manifest.layers, manifest.block_drafter.layers, manifest.gpu.int8_rounding) == (None, None, None)
    assert manifest.requires == []


@pytest.mark.parametrize(
    ("name", "path", "value", "message"),
    [
        ("drafted", "layers", [], "layers does not fit"),
        ("drafted", "layers", None, "block_drafter.layers must both"),
        ("drafted", "layers.0.attention.kv_heads", 7, r"layers\[0\] does not fit"),
        ("drafted", "layers.0.mlp", None, r"layers\[0\] does not fit"),
        ("drafted", "layers.0.mlp.activation", "relu", "activation"),
        ("drafted", "layers.0.attention.window", 5, "window"),
        ("drafted", "layers.0.attention.scale", math.nan, "scale"),
        ("drafted", "layers.0.attention.softcap", -1, "softcap"),
        ("drafted", "layers.0.attention.rope.frequencies", [1.0] * 500, "frequencies"),
        ("drafted", "layers.0.attention.rope.frequencies", ["1"], "frequencies"),
        ("drafted", "layers.0.attention.rope.attention_factor", 0, "attention_factor"),
        ("drafted", "layers.1.norm_epsilon", 0.5, "norm_epsilon differs"),
        ("drafted", "block_drafter.layers.0.norm_epsilon", 0, r"block_drafter.layers\[0\].norm_epsilon"),
        ("drafted", "embedding_scale", 0, "embedding_scale"),
        ("drafted", "logit_softcap", math.inf, "logit_softcap"),
        ("drafted", "gpu.int8_rounding", -1, "int8_rounding"),
        ("drafted", "gpu.int8_rounding", math.nan, "int8_rounding"),
        ("drafted", "requires", "gpu-kernels", "requires"),
        ("drafted", "requires", [{}], "requires"),
        ("mixture", "layers.-1.experts", None, "layers does not fit"),
        ("mixture", "layers.-1.experts.count", 3, "does not fit"),
        ("mixture", "layers.-1.experts.groups", 0, "experts.groups"),
        ("mixture", "layers.-1.experts.kept_groups", 99, "experts.kept_groups"),
        *(("gemma4", "layers.3.attention.kv_source", source, "kv_source") for source in (-3, 1, 3, 4, 99)),
        ("gemma4", "layers.3.attention.kv_source", None, "groups"),
        ("gemma4", "layers.3.attention.window", 0, "kv_source"),
        ("gemma4", "layers.1.attention.head_dim", 256, "groups"),
        ("gemma4", "layers.4.mlp.width", 64, "groups"),
        ("gemma4", "layers.1.attention.committed_only", True, "committed_only"),
        ("gemma4", "layers.1.attention.sinks", True, "layers.1.sinks is missing"),
        ("gemma4", "layers.1.per_layer_width", 0, r"layers\[1\] does not fit"),
        ("gemma4", "layers.1.post_norms", False, "per_layer_width"),
        ("gemma4", "layers.1.experts.has_biases", True, "router.bias is missing"),
        ("gemma4", "layers", None, "layers is missing"),
        ("gemma4", "shape.groups", None, "does not fit"),
        ("gemma4", "shape.groups.0.count", 3, "groups"),
        ("gemma4", "shape.head_dim", 128, r"layers\[0\] does not fit"),
        ("gemma4", "tensors.per_layer_embedding.shape.0", 100, "per_layer_embedding"),
        ("gpt-oss", "layers.1.attention.kv_source", 0, "kv_source"),
        ("gpt-oss", "layers.1.has_scalar", True, "layers.1.scalar is missing"),
        ("gpt-oss", "layers.1.experts.own_norms", True, "own_norms"),
        ("gpt-oss", "layers.1.experts.swiglu_limit", 0, "swiglu_limit"),
        ("gpt-oss", "tensors.head.encoding", "mxfp4", "head cannot be mxfp4"),
    ],
)
def test_a_damaged_field_is_named(originals, tmp_path, name, path, value, message):
    folder = shutil.copytree(originals / name, tmp_path / "bundle")
    manifest = stored_manifest(folder)
    *parents, key = (step if step.isidentifier() else int(step) for step in path.split("."))
    reduce(getitem, parents, manifest)[key] = value
    edit_json(folder / "manifest.json", **manifest)
    with pytest.raises(TreespecError, match=f"is damaged: .*{message}"):
        Bundle.open(folder)


@pytest.mark.parametrize(("requires", "version"), [([], 1), ([GPU_KERNELS], 2)])
def test_only_a_bundle_that_requires_a_feature_is_closed_to_the_first_release(bundle, requires, version):
    manifest = replace(Bundle.open(bundle).manifest, requires=requires)
    (bundle / "manifest.json").write_text(manifest.to_json())
    assert stored_manifest(bundle)["format_version"] == version
    assert Bundle.open(bundle).manifest == manifest


def test_a_bundle_that_requires_an_unknown_feature_is_neither_read_nor_overwritten(bundle, data):
    edit_json(bundle / "manifest.json", format_version=2, requires=[GPU_KERNELS, "zero-points"], drop=["shape"])
    for action in (lambda: treespec.load(bundle), lambda: export(data / "storyteller", bundle)):
        with pytest.raises(NewerFormatError, match=r"requires 'zero-points', which.*Upgrade treespec"):
            action()


def test_the_programs_of_our_own_kernels_are_json():
    assert [graph_file("cuda-native", part) for part in (TARGET, DRAFTER)] == [
        "cuda-native.json",
        "drafter.cuda-native.json",
    ]
    assert graph_file("cuda") == "cuda.onnx"
