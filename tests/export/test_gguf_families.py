"""What llama.cpp's converter makes of each family computes what transformers computes from the original."""

import re
import shutil
from contextlib import closing
from dataclasses import replace
from functools import cache

import gguf
import numpy as np
import pytest

from assistant_checkpoints import ReferenceAssistant
from checkpoints import bundle_logits, edit_json, edit_tensors, random_ids, reference_logits, reference_model
from eagle_checkpoints import ReferenceEagle3
from gguf_edits import GGUF, edited_gguf
from gguf_sources import DRAFTERS, HYBRIDS, MODELS, make_source
from hybrid_checks import SHAPES, make_mtp_drafts, make_script, mtp_errors
from stored_weights import stored_tensor
from treespec.backends.cpu.backend import CpuBackend
from treespec_export.checkpoint.gguf.model import GgufModel
from treespec_export.checkpoint.gguf.reader import GgufCheckpoint
from treespec_export.checkpoint.reader import Checkpoint
from treespec_export.models.architecture import read_config
from treespec_export.models.block_config import read_block_layout
from treespec_export.pipeline import export
from treespec_export.steps.gguf_files import GgufFiles

F32 = gguf.GGMLQuantizationType.F32


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return cache(lambda name: make_source(tmp_path_factory.mktemp(name) / "model", name))


def export_to(folder, model, precision="fp32", **settings):
    return export(model, folder, precision=precision, backends=["cpu"], warm_prompts=0, **settings)[0]


def assert_same_tensors(path, expected):
    found = GgufCheckpoint(GgufModel(path))
    assert found.tensors.keys() == expected.tensors.keys()
    for name in found.tensors:
        np.testing.assert_allclose(found.read(name), expected.read(name), atol=1e-6, err_msg=name, strict=True)


@pytest.mark.parametrize("name", [name for name in MODELS if name not in ("wide", "experts", "gpt-oss-mxfp4")])
def test_logits_match_transformers(tmp_path, source, name):
    bundle, ids = export_to(tmp_path / "bundle", GGUF / f"{name}-BF16.gguf"), random_ids(40)
    np.testing.assert_allclose(
        bundle_logits(bundle, ids), reference_logits(reference_model(source(name)), ids), atol=1e-4
    )
    assert (bundle.manifest.mtp is not None) == (name in HYBRIDS)


def test_phi_takes_its_long_factors_for_a_long_context(tmp_path, source):
    bundle, ids = export_to(tmp_path / "bundle", GGUF / "phi3-longrope-BF16.gguf", context=100), random_ids(64)
    expected = reference_logits(reference_model(source("phi3-longrope")), ids)
    np.testing.assert_allclose(bundle_logits(bundle, ids), expected, atol=1e-4)


@pytest.mark.parametrize("name", HYBRIDS)
def test_a_hybrid_and_its_mtp_head_have_the_originals_tensors(source, name):
    assert_same_tensors(GGUF / f"{name}-BF16.gguf", Checkpoint(source(name)))


@pytest.mark.parametrize(
    ("name", "kind", "error"),
    [
        ("wide", "Q4_0", 0.1),
        ("wide", "Q4_1", 0.09),
        ("wide", "Q4_K_M", 0.08),
        ("experts", "Q4_1", 0.09),
        ("hybrid", "Q4_0", 0.11),
    ],
)
def test_quantized_weights_are_within_their_types_error_of_the_originals(tmp_path, data, source, name, kind, error):
    original = export_to(tmp_path / "original", data / name if name == "hybrid" else source(name))
    imported = export_to(tmp_path / "imported", GGUF / f"{name}-{kind}.gguf", precision=None)
    assert {stored.block for stored in imported.manifest.tensors.values() if stored.encoding == "int4"} == {32}
    for key in original.manifest.tensors:
        parts = [key] if key in imported.manifest.tensors else [key.replace(".qkv", part) for part in (".qk", ".v")]
        found, expected = (
            np.concatenate([stored_tensor(imported, part) for part in parts]),
            stored_tensor(original, key),
        )
        assert np.linalg.norm(found - expected) <= error * np.linalg.norm(expected), key


def assert_same_weights(found, expected):
    assert found.manifest.tensors.keys() == expected.manifest.tensors.keys()
    for key, stored in expected.manifest.tensors.items():
        assert found.manifest.tensors[key].encoding == stored.encoding, key
        np.testing.assert_array_equal(stored_tensor(found, key), stored_tensor(expected, key), key)


def test_gpt_oss_in_mxfp4_gives_the_bundle_of_its_checkpoint(tmp_path, source):
    original = export_to(tmp_path / "original", source("gpt-oss-mxfp4"), precision=None)
    imported = export_to(tmp_path / "imported", GGUF / "gpt-oss-mxfp4-BF16.gguf", precision=None)
    assert imported.manifest.tensors["layers.1.experts.down"].encoding == "mxfp4"
    assert_same_weights(imported, original)
    assert imported.manifest.layers[0].experts == original.manifest.layers[0].experts


def test_other_families_keep_their_experts_in_mxfp4_too(tmp_path):
    bundle = export_to(tmp_path / "bundle", path := GGUF / "experts-MXFP4_MOE.gguf", precision=None)
    weights = {each.name: gguf.dequantize(each.data, each.tensor_type) for each in gguf.GGUFReader(path).tensors}
    gate, up, down = (weights[f"blk.1.ffn_{part}_exps.weight"] for part in ("gate", "up", "down"))
    for name, expected in {"gate_up": np.stack([gate, up], axis=2), "down": down}.items():
        key = f"layers.1.experts.{name}"
        assert bundle.manifest.tensors[key].encoding == "mxfp4"
        np.testing.assert_array_equal(stored_tensor(bundle, key), expected.reshape(-1, 64))


def test_ollamas_gemma_4_is_read(tmp_path, source):
    def as_ollama(tensors):
        for name in list(tensors):
            if "gate_up_exps" in name:
                data, kind = tensors.pop(name)
                for part, half in zip(("gate", "up"), np.split(data, 2, axis=1), strict=True):
                    tensors[name.replace("gate_up", part)] = half.copy(), kind
            elif name.endswith("ffn_down_exps.scale"):
                tensors[name.replace("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")] = tensors.pop(name)
        tensors |= dict.fromkeys(["a.conv1d.weight", "model.vision_tower.std_bias"], tensors["output_norm.weight"])

    values = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.pre": "gemma4",
        "gemma4.expert_feed_forward_length": None,
    }
    found = export_to(tmp_path / "found", edited_gguf("gemma4-experts-BF16", tmp_path / "blob.gguf", values, as_ollama))
    assert_same_weights(found, export_to(tmp_path / "expected", source("gemma4-experts")))


def test_ollamas_gpt_oss_is_read(tmp_path):
    def as_ollama(tensors):
        names = {"attn_output": "attn_out", "attn_sinks.weight": "attn_sinks", "post_attention_norm": "ffn_norm"}
        for usual, own in names.items():
            tensors |= {name.replace(usual, own): tensors.pop(name) for name in [*tensors] if usual in name}

    usual = GgufFiles.open(GGUF / "gpt-oss-BF16.gguf")
    keys = [key for key in usual.model.metadata.values if key.startswith("gpt-oss.")]
    kept = [key for key in keys if not re.search("feed_forward|scaling.type|yarn", key)]
    values = dict.fromkeys(keys) | {key.replace("-", ""): usual.model.metadata.get(key) for key in kept}
    path = edited_gguf("gpt-oss-BF16", tmp_path / "blob.gguf", values | {"general.architecture": "gptoss"}, as_ollama)
    assert_same_tensors(path, usual.checkpoint())
    assert GgufFiles.open(path).architecture().layer_specs() == usual.architecture().layer_specs()


def test_keys_and_values_that_a_sharing_layer_still_holds_are_ignored(tmp_path, source):
    def add_leftovers(tensors):
        tensors |= {f"blk.3.attn_{part}.weight": tensors[f"blk.0.attn_{part}.weight"] for part in ("k", "v", "k_norm")}

    path = edited_gguf("gemma4-BF16", tmp_path / "model.gguf", edit_tensors=add_leftovers)
    assert_same_tensors(path, Checkpoint(source("gemma4")))


def _unmerge_inputs(tensors):
    """Store a hybrid's inputs as the converter did before it merged them, and as Ollama's does."""
    for name in [name for name in tensors if "attn_qkv_gate" in name or "ssm_beta_alpha" in name]:
        data, kind = tensors.pop(name)
        parts, cut = (("attn_qkv", "attn_gate"), -96) if "qkv" in name else (("ssm_beta", "ssm_alpha"), 6)
        for part, rows in zip(parts, (data[:cut], data[cut:]), strict=True):
            tensors[re.sub(r"\w+(?=\.weight)", part, name)] = rows, kind


def test_ollamas_hybrid_is_read_with_its_mtp_head(tmp_path, source):
    original = Checkpoint(source("qwen35"))
    layer = {"attn_norm": "input_layernorm", "post_attention_norm": "post_attention_layernorm"}
    layer |= {f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"}

    def as_ollama(tensors):
        _unmerge_inputs(tensors)
        for name in list(tensors):
            if name.startswith("blk.5."):
                tensors[name.replace("blk.5.", "mtp.layers.0.")] = tensors.pop(name)
            elif name.endswith("ssm_dt.bias"):
                tensors[name.removesuffix(".bias")] = tensors.pop(name)
        for name in [name for name in tensors if ".nextn." in name]:
            del tensors[name]
        tensors |= {name: (original.read(name), F32) for name in original.tensors if re.match(r"mtp\.(?!layers)", name)}
        for stored, module in layer.items():
            tensors[f"mtp.layers.0.{stored}.weight"] = original.read(f"mtp.layers.0.{module}.weight"), F32
        tensors["v.patch_embed.weight"] = np.ones((2, 3), np.float32), F32

    values = {"block_count": 5, "nextn_predict_layers": None, "attention.recurrent_layers": None}
    values |= {"attention.head_count_kv": [0, 2, 0, 0, 2], "ssm.v_head_reordered": True}
    path = edited_gguf("qwen35-BF16", tmp_path / "blob", {f"qwen35.{key}": values[key] for key in values}, as_ollama)
    assert_same_tensors(path, original)
    assert GgufFiles.open(path).architecture().linear_layers == {0, 2, 3}


@pytest.mark.parametrize("fault", ["absent", "incomplete", "unknown"])
def test_a_faulty_mtp_head_costs_only_a_notice(tmp_path, caplog, fault):
    def spoil(tensors):
        if fault == "unknown":
            tensors["blk.5.nextn.embed_tokens.weight"] = tensors["token_embd.weight"]
        else:
            for name in [
                name for name in tensors if name.startswith("blk.5." if fault == "absent" else "blk.5.ffn_up")
            ]:
                del tensors[name]

    bundle = export_to(tmp_path / "bundle", edited_gguf("qwen35-BF16", tmp_path / "model.gguf", edit_tensors=spoil))
    assert bundle.manifest.mtp is None and bundle.manifest.shape.layers == 5
    assert ("MTP head is left out" in caplog.text) == (fault != "absent") and "config.json" not in caplog.text


def _gemma_with_layers(tmp_path, name, layers, values, extra=()):
    def repeat_first_layer(tensors):
        first = {key.removeprefix("blk.0."): each for key, each in tensors.items() if key.startswith("blk.0.")}
        tensors |= {f"blk.{index}.{key}": each for index in range(layers) for key, each in first.items()}
        tensors |= dict.fromkeys(extra, first["attn_norm.weight"])

    values = {f"{name}.{key}": value for key, value in {"block_count": layers, **values}.items()}
    return GgufFiles.open(edited_gguf(f"{name}-BF16", tmp_path / "blob", values, repeat_first_layer)).architecture()


@pytest.mark.parametrize(("name", "layers", "scalar"), [("gemma2", 46, 8), ("gemma3", 62, 8), ("gemma3", 46, 16)])
def test_only_the_largest_gemmas_scale_attention_by_width_over_heads(tmp_path, name, layers, scalar):
    assert _gemma_with_layers(tmp_path, name, layers, {}).attention_scale == scalar**-0.5


def test_what_ollamas_gemmas_leave_out_or_get_wrong_is_supplied(tmp_path):
    left_out = ["rope.freq_base", "rope.freq_base_swa", "rope.scaling.type", "rope.scaling.factor"]
    bare = dict.fromkeys([*left_out, "attention.layer_norm_rms_epsilon"])
    large = _gemma_with_layers(tmp_path, "gemma3", 34, bare, ["v.post_layernorm.weight", "mm.mm_soft_emb_norm.weight"])
    powers = -np.arange(8) / 8
    np.testing.assert_allclose([large.ropes[0].frequencies, large.ropes[5].frequencies], [1e4**powers, 1e6**powers / 8])
    assert large.norm_epsilon == 1e-6

    own = {"rope.global.freq_base": 900.0, "rope.local.freq_base": 70.0, "final_logit_softcapping": 30.0}
    small = _gemma_with_layers(
        tmp_path, "gemma3", 26, bare | own | {"attention.sliding_window_pattern": [False, True] * 13}
    )
    np.testing.assert_allclose([small.ropes[0].frequencies, small.ropes[1].frequencies], [900.0**powers, 70.0**powers])
    assert small.logit_softcap == 0


def test_vllms_attn_factor_does_not_replace_yarns_own(tmp_path):
    path = edited_gguf("qwen2-BF16", tmp_path / "model.gguf", {"qwen2.rope.scaling.yarn_attn_factor": 0.878})
    assert GgufFiles.open(path).architecture().ropes[0].attention_factor == pytest.approx(1 + 0.1 * np.log(16))


def test_older_files_that_list_no_layers_get_the_familys_pattern(tmp_path):
    older = edited_gguf("smollm3-BF16", tmp_path / "smollm3.gguf", {"smollm3.attention.rope_pattern": None})
    assert [len(rope.frequencies) for rope in GgufFiles.open(older).architecture().ropes] == [4, 4, 4, 0, 4]
    older = edited_gguf("hybrid-Q4_0", tmp_path / "hybrid.gguf", {"qwen35.attention.recurrent_layers": None})
    assert GgufFiles.open(older).architecture().linear_layers == {0, 1, 2}


@pytest.mark.parametrize("name", ["dflash-Q4_0", "dspark-Q8_0", "dflash2-BF16"])
def test_a_drafter_has_the_layout_of_its_original(data, source, name):
    family, checkpoint = name.partition("-")[0], GgufCheckpoint(GgufModel(GGUF / f"{name}.gguf"))
    folder = source(family) if family == "dflash2" else data / "drafters" / family
    found, expected = read_block_layout(checkpoint.config, family), read_block_layout(read_config(folder), family)
    assert replace(found, architecture=None) == replace(expected, architecture=None)
    original, error = Checkpoint(folder), {"Q4_0": 0.1, "Q8_0": 0.01, None: 0}[checkpoint.quantization]
    for key in checkpoint.tensors:
        values = original.read(key.replace("codebook.weight", "codebook"))
        assert np.linalg.norm(checkpoint.read(key) - values) <= error * np.linalg.norm(values), key


@pytest.mark.parametrize("name", ["dflash-Q4_0", "dspark-Q8_0", "dflash2-BF16"])
def test_a_drafter_is_exported_with_a_gguf_model(tmp_path, name):
    bundle = export_to(tmp_path / "bundle", GGUF / "storyteller-Q4_0.gguf", None, drafter=GGUF / f"{name}.gguf")
    assert bundle.manifest.block_drafter.family == name.partition("-")[0]


def test_a_dspark_with_windows_gets_those_of_speculators(tmp_path):
    keys = {"dflash.attention.sliding_window": 12, "dflash.attention.sliding_window_pattern": [True, False]}
    edited_gguf("dspark-Q8_0", tmp_path / "drafter.gguf", keys | {"dflash.sample_from_anchor": False})
    plain, found = (
        read_block_layout(GgufCheckpoint(GgufModel(path)).config, "").drafter
        for path in (GGUF / "dspark-Q8_0.gguf", tmp_path / "drafter.gguf")
    )
    sliding = replace(plain.layers[0].attention, window=13, window_from_root=True, causal=True)
    assert found == replace(plain, first_row=1, layers=[replace(plain.layers[0], attention=sliding), plain.layers[1]])


def _drafting_error(bundle, target, reference):
    script = make_script(target, 0, 30, SHAPES[:2])
    with closing(CpuBackend(bundle, 256, 1)) as backend:
        return mtp_errors(backend, script, make_mtp_drafts(reference, script, size=5))[1].max()


def test_eagle_3_drafts_as_its_reference_does(tmp_path, source):
    bundle = export_to(tmp_path / "bundle", GGUF / "smollm3-BF16.gguf", drafter=GGUF / "eagle3-BF16.gguf")
    target, original = reference_model(source("smollm3")), shutil.copytree(source("eagle3"), tmp_path / "original")
    edit_tensors(original, lambda old: old.update({key: old[key].float() for key in old if key.endswith("weight")}))
    assert bundle.manifest.mtp.taps == [-1, 0, 2]
    assert _drafting_error(bundle, target, ReferenceEagle3(target, original)) < 2e-4


def test_eagle_3_from_its_authors_layout_gives_the_same_bundle(tmp_path, source):
    name, target = "eagle3-authors", source(DRAFTERS["eagle3-authors"])
    found = export_to(tmp_path / "found", target, drafter=GGUF / f"{name}-BF16.gguf")
    expected = export_to(tmp_path / "expected", target, drafter=source(name))
    assert_same_weights(found, expected)
    assert found.manifest.mtp.taps == expected.manifest.mtp.taps
    ropes = (bundle.manifest.mtp.layers[0].attention.rope.frequencies for bundle in (found, expected))
    np.testing.assert_allclose(*ropes, rtol=1e-6)


def test_a_dspark_from_the_speculators_layout_gives_the_same_bundle(tmp_path, source):
    name, target = "dspark-speculators", source(DRAFTERS["dspark-speculators"])
    found = export_to(tmp_path / "found", target, drafter=GGUF / f"{name}-BF16.gguf")
    expected = export_to(tmp_path / "expected", target, drafter=source(name))
    assert_same_weights(found, expected)
    found, expected = found.manifest.block_drafter, expected.manifest.block_drafter
    assert replace(found, source="", layers=None) == replace(expected, source="", layers=None)
    assert [layer.attention for layer in found.layers] == [layer.attention for layer in expected.layers]


def test_gemmas_assistant_drafts_as_transformers_does_without_its_clusters(tmp_path, source):
    name, target = "gemma4-assistant", reference_model(source(DRAFTERS["gemma4-assistant"]))
    bundle = export_to(tmp_path / "bundle", GGUF / f"{DRAFTERS[name]}-BF16.gguf", drafter=GGUF / f"{name}-BF16.gguf")
    edit_json(shutil.copytree(source(name), tmp_path / name) / "config.json", use_ordered_embeddings=False)
    assert _drafting_error(bundle, target, ReferenceAssistant(target, tmp_path / name)) < 1e-3
