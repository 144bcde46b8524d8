"""The exported graph computes what transformers computes."""

import json
import shutil
from contextlib import closing

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from caches import cache_of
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
from treespec import TreespecError
from treespec.backends.base import Batch
from treespec.backends.cpu.backend import CpuBackend
from treespec.core.tree import Tree
from treespec.utils.cpu_info import default_threads
from treespec_export.steps import verify

GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 20, "sliding_window": 12}
FAMILIES = {
    "llama": ("llama", {}),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    "llama-wide-heads": ("llama", {"head_dim": 32, "num_key_value_heads": 1, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": None}),
    "mistral-sliding": ("mistral", {"sliding_window": 12}),
    "qwen2": ("qwen2", {}),
    "qwen2-sliding": ("qwen2", {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 24}),
    "qwen3-biased": ("qwen3", {"head_dim": 32, "attention_bias": True}),
    "phi3": ("phi3", {"sliding_window": 12}),
    "phi4-mini": ("phi3", {"hidden_size": 128, "partial_rotary_factor": 0.5, "tie_word_embeddings": True}),
    "phi3-odd-rotary": ("phi3", {"partial_rotary_factor": 0.75}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", GEMMA | {"num_hidden_layers": 7}),
    "smollm3": ("smollm3", {"num_hidden_layers": 5}),
    "smollm3-sliding": ("smollm3", {"no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": 12}),
}
ROPES = {
    "default": {"rope_type": "default"},
    "linear": {"rope_type": "linear", "factor": 4.0},
    "llama3": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": {"rope_type": "yarn", "factor": 16.0},
    "yarn-tuned": {"rope_type": "yarn", "factor": 16.0, "beta_fast": 2.0, "beta_slow": 0.1, "truncate": False},
    "yarn-attention-factor": {"rope_type": "yarn", "factor": 16.0, "attention_factor": 1.5},
    "yarn-mscale": {"rope_type": "yarn", "factor": 16.0, "mscale": 2.0, "mscale_all_dim": 0.5},
}


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_match_transformers(tmp_path, name):
    family, changes = FAMILIES[name]
    bundle = assert_matches_transformers(make_checkpoint(tmp_path / "model", family, **changes))
    onnx.checker.check_model(bundle.folder / "cpu.onnx")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_checkpoints_are_widened_exactly(tmp_path, dtype):
    assert_matches_transformers(make_checkpoint(tmp_path / "model", dtype=dtype))


@pytest.mark.parametrize(
    ("name", "older"),
    [
        ("qwen2-sliding", {}),
        ("gemma2", {"hidden_act": "gelu_pytorch_tanh"}),
        ("gemma3", {}),
        ("gemma3", {"sliding_window_pattern": 2, "rope_theta": 900.0, "rope_local_base_freq": 50.0}),
        ("gemma3", {"rope_scaling": ROPES["linear"], "final_logit_softcapping": 3.0}),
        ("smollm3", {"no_rope_layers": None}),
        ("smollm3-sliding", {"rope_theta": 500.0}),
    ],
)
def test_older_configs_that_list_no_layers(tmp_path, name, older):
    folder = make_checkpoint(tmp_path / "model", FAMILIES[name][0], **FAMILIES[name][1])
    edit_json(folder / "config.json", drop=["layer_types", "rope_parameters", "tie_word_embeddings"], **older)
    assert_matches_transformers(folder)


def test_phi_has_one_rope_for_short_texts_and_one_for_long(tmp_path, caplog):
    folder = make_checkpoint(tmp_path / "model", "phi3")
    factors = {"short_factor": [1, 1.1, 1.2, 1.5, 2, 2], "long_factor": [1.5, 2, 4, 8, 9, 9.5]}
    published = {"rope_scaling": {"type": "longrope", **factors}, "rope_theta": 100.0, "partial_rotary_factor": 0.75}
    edit_json(folder / "config.json", drop=["rope_parameters"], original_max_position_embeddings=40, **published)
    assert assert_matches_transformers(folder, tokens=40).manifest.max_context == 40
    assert "holds up to 40 tokens. For up to 256" in caplog.text
    long, ids = quick_export(folder, context=100), random_ids(64)
    assert long.manifest.max_context == 256
    np.testing.assert_allclose(bundle_logits(long, ids), reference_logits(reference_model(folder), ids), atol=2e-4)
    np.testing.assert_allclose(bundle_logits(long, ids[:30]), verify.reference_logits(folder, ids[:30], 256), atol=2e-4)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_the_text_model_is_taken_out_of_a_multimodal_gemma(tmp_path, prefix):
    folder = make_checkpoint(tmp_path / "model", "gemma3_text", **GEMMA)
    expected = quick_export(folder, name="expected").manifest.files

    def nest(tensors):
        for name in list(tensors):
            tensors[name.replace("model.", prefix, 1)] = tensors.pop(name)
        tensors["vision_tower.vision_model.post_layernorm.weight"] = torch.ones(4)

    edit_tensors(folder, nest)
    text = json.loads((folder / "config.json").read_text())
    outer = {"architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3", "text_config": text}
    (folder / "config.json").write_text(json.dumps(outer))
    assert quick_export(folder).manifest.files == expected


@pytest.mark.parametrize("layout", ["new", "old", "oldest"])
@pytest.mark.parametrize("name", ROPES)
def test_rope_is_read_from_every_layout(tmp_path, name, layout):
    scaling = ROPES[name] | ({} if name in ("default", "linear") else {"original_max_position_embeddings": 16})
    folder = make_checkpoint(tmp_path / "model", rope_parameters=scaling | {"rope_theta": 500.0})
    if layout == "oldest":
        scaling = {"type" if key == "rope_type" else key: value for key, value in scaling.items()}
    if layout != "new":
        scaling = None if name == "default" else scaling
        edit_json(folder / "config.json", drop=["rope_parameters"], rope_theta=500.0, rope_scaling=scaling)
    assert_matches_transformers(folder)


def tie(folder, flag, head):
    edit_json(folder / "config.json", tie_word_embeddings=flag)
    changes = {
        "absent": lambda tensors: tensors.pop("lm_head.weight"),
        "alone": lambda tensors: tensors.pop("model.embed_tokens.weight"),
        "copy": lambda tensors: tensors["lm_head.weight"].copy_(tensors["model.embed_tokens.weight"]),
        "own": lambda tensors: None,
    }
    edit_tensors(folder, changes[head])
    return folder


@pytest.mark.parametrize(
    ("flag", "head", "tables"),
    [(True, "absent", 1), (True, "alone", 1), (True, "copy", 1), (True, "own", 2), (False, "own", 2)],
)
def test_tied_and_untied_heads(tmp_path, flag, head, tables):
    bundle = assert_matches_transformers(tie(make_checkpoint(tmp_path / "model"), flag, head))
    assert len(bundle.manifest.tensors.keys() & {"embedding", "head"}) == tables


def test_a_missing_head_is_not_tied_without_asking(tmp_path):
    with pytest.raises(TreespecError, match=r"lm_head\.weight.*tie_word_embeddings"):
        quick_export(tie(make_checkpoint(tmp_path / "model"), False, "absent"))


def test_the_index_decides_which_shards_are_read(tmp_path):
    whole = quick_export(make_checkpoint(tmp_path / "whole"), name="expected")
    folder = make_checkpoint(tmp_path / "sharded", shard_size="150KB")
    index = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    shards = sorted(set(index.values()))
    assert len(shards) >= 3
    (folder / shards[1]).rename(folder / "odd name.weights")
    renamed = {name: "odd name.weights" if shard == shards[1] else shard for name, shard in index.items()}
    edit_json(folder / "model.safetensors.index.json", weight_map=renamed)
    edit_tensors(tmp_path / "whole", lambda tensors: [tensor.zero_() for tensor in tensors.values()])
    for stray in ("model-00009-of-00009.safetensors", "consolidated.safetensors"):
        shutil.copy(tmp_path / "whole/model.safetensors", folder / stray)

    assert quick_export(folder).manifest.files == whole.manifest.files

    (folder / shards[2]).unlink()
    with pytest.raises(TreespecError, match=shards[2]):
        quick_export(folder, name="nested/never")
    assert not (tmp_path / "nested").exists()


@pytest.fixture(scope="module", params=["qwen3", "llama-wide-heads", "mistral-sliding", "gemma2"])
def pair(request, tmp_path_factory):
    family, changes = FAMILIES[request.param]
    folder = make_checkpoint(tmp_path_factory.mktemp("pair") / "model", family, **changes)
    with closing(CpuBackend(quick_export(folder), 128, threads=default_threads())) as backend:
        yield backend, reference_model(folder)


@given(past=st.integers(0, 30), choices=st.lists(st.integers(0, 3), max_size=24), leaf=st.integers(0, 99))
def test_each_node_of_a_tree_gets_the_logits_of_its_own_path(pair, past, choices, leaf):
    """It also checks that once a path is committed, the next token attends to just that path."""
    backend, reference = pair
    text, tree = random_ids(past, seed=past), Tree.root(7)
    paths = [[0]]
    for token, back in enumerate(choices, 10):
        parent = max(len(tree) - 1 - back**2, 0)
        paths.append([*paths[parent], tree.add(parent, token, 0)])

    def expected(path, *more):
        return reference_logits(reference, [*text, *(tree.tokens[node] for node in path), *more])[-1]

    cache_of(backend).truncate(0)
    if text:
        backend.forward(Batch.causal(text, 0), cache_of(backend))
        cache_of(backend).commit(range(past))
    output = backend.forward(
        Batch(np.array(tree.tokens), past + np.array(tree.depths), tree.attention_mask()), cache_of(backend)
    )
    for node, path in enumerate(paths):
        np.testing.assert_allclose(output.full(node), expected(path), atol=2e-4)
        np.testing.assert_array_equal(output.ids[node], np.argsort(-output.full(node), kind="stable")[:64])

    path = paths[leaf % len(paths)]
    cache_of(backend).commit(path)
    following = backend.forward(Batch.causal([99], past + len(path)), cache_of(backend))
    np.testing.assert_allclose(following.full(0), expected(path, 99), atol=2e-4)


def test_padding_rows_of_the_head_get_no_logits(tmp_path):
    folder = make_checkpoint(tmp_path / "model", vocab_size=272)
    ids = random_ids(10)
    expected = reference_logits(reference_model(folder), ids)[:, :258]
    np.testing.assert_allclose(bundle_logits(quick_export(folder), ids), expected, atol=2e-4)
