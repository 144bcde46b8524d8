"""Checkpoints as trainers leave them export, and compute what transformers does, or are refused with the remedy."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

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
from treespec_export.checkpoint.tokenizer import read_sampling_defaults, read_tokenizer
from treespec_export.pipeline import export
from treespec_export.steps import staging


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("original"), tie_word_embeddings=True)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def rename_tensors(folder, rename):
    edit_tensors(folder, lambda tensors: tensors.update({rename(name): tensors.pop(name) for name in list(tensors)}))


def leave_files(folder):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"x": "gone.safetensors"}}))
    for name in ("training_args.bin", "optimizer.pt", "consolidated.safetensors", "model.fp16.safetensors"):
        (folder / name).write_bytes(b"not to be read")


def leave_tensors(folder):
    names = ("v_head.summary.weight", "model.rotary_emb.cos_cached", "model.norm._extra_state", "model.position_ids")
    edit_tensors(folder, lambda tensors: tensors.update({name: torch.zeros(2, dtype=torch.uint8) for name in names}))


def save_without_head(folder):
    transformers.AutoModel.from_pretrained(folder).save_pretrained(folder)


def name_the_weights(folder):
    (folder / "model.safetensors").rename(folder / "tuned.safetensors")
    edit_json(folder / "config.json", transformers_weights="tuned.safetensors")


def resize(folder):
    (model := reference_model(folder)).resize_token_embeddings(259, mean_resizing=False)
    edit_json(folder / "tokenizer_config.json", pad_token="<pad>")
    model.save_pretrained(folder)


@pytest.mark.parametrize(
    "change",
    [
        leave_files,
        leave_tensors,
        save_without_head,
        name_the_weights,
        resize,
        lambda folder: reference_model(folder).double().save_pretrained(folder),
        lambda folder: rename_tensors(folder, lambda name: name.replace("model.embed_tokens", "lm_head")),
        lambda folder: edit_json(folder / "config.json", drop=["architectures"]),
        lambda folder: edit_json(folder / "config.json", architectures=["FSDPLlamaForCausalLM"]),
        lambda folder: edit_json(folder / "config.json", architectures=["LLaMAForCausalLM"]),
        lambda folder: edit_json(folder / "config.json", model_type="mistral", sliding_window=8),
        lambda folder: edit_json(
            folder / "config.json",
            ["rope_parameters"],
            rope_theta=500.0,
            rope_scaling={"type": "dynamic", "factor": 2.0},
        ),
    ],
)
def test_what_transformers_loads_exports(folder, change):
    change(folder)
    assert_matches_transformers(folder, tokens=32)


@pytest.mark.parametrize(
    "change",
    [
        lambda folder: rename_tensors(folder, "module._orig_mod.{}".format),
        lambda folder: rename_tensors(folder, "base_model.model.{}".format),
        lambda folder: rename_tensors(folder, lambda name: name.replace(".mlp", "._checkpoint_wrapped_module.mlp")),
        lambda folder: (folder / "model.safetensors").rename(folder / "model.bf16.safetensors"),
        lambda folder: (folder / "adapter_config.json").write_text("{}"),
    ],
)
def test_what_has_one_reading_exports_and_verifies_though_transformers_needs_help(original, folder, change):
    change(folder)
    bundle, agreement = export(
        folder, folder.with_name("bundle"), precision="fp32", backends=["cpu"], warm_prompts=0, verify=True
    )
    ids = random_ids(32)
    np.testing.assert_allclose(bundle_logits(bundle, ids), reference_logits(reference_model(original), ids), atol=2e-4)
    assert agreement.divergence < 1e-6


def test_the_text_model_of_a_multimodal_mistral(tmp_path):
    folder = make_checkpoint(tmp_path / "model", "mistral")
    text = transformers.AutoConfig.from_pretrained(folder)
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Mistral3Config(
        text_config=text.to_dict(), vision_config=vision, image_token_index=257, tie_word_embeddings=False
    )
    model = transformers.Mistral3ForConditionalGeneration(config).eval()
    model.model.language_model.load_state_dict(reference_model(folder).model.state_dict())
    model.save_pretrained(folder)
    edit_json(folder / "config.json", drop=["architectures"])
    bundle, _ = export(folder, tmp_path / "bundle", precision="fp32", backends=["cpu"], warm_prompts=0, verify=True)
    ids = random_ids(32)
    np.testing.assert_allclose(bundle_logits(bundle, ids), reference_logits(model, ids), atol=2e-4)


@pytest.mark.parametrize(
    ("drop", "add", "words"),
    [
        ("", ["hf_quant_config.json"], "hf_quant_config.json is not valid JSON"),
        ("model.safetensors", ["training_args.bin"], "nor any other weights"),
        ("model.safetensors", ["model.fp16.safetensors", "model.bf16.safetensors"], "transformers_weights"),
        ("model.safetensors", ["model-00001-of-00002.safetensors"], "lack their model.safetensors.index.json"),
        ("model.safetensors", ["consolidated.safetensors"], "Mistral's own format"),
        ("model.safetensors", ["global_step10/state.pt"], "zero_to_fp32"),
        ("model.safetensors", ["story.gguf"], "Git LFS pointer"),
        ("model.safetensors", ["model.safetensors"], "git lfs pull"),
        ("config.json", ["checkpoint-900/config.json", "checkpoint-1000/adapter_config.json"], "checkpoint-1000."),
        ("config.json", ["story.gguf"], "Git LFS pointer"),
        ("config.json", ["params.json"], "own format"),
        ("tokenizer.json", ["tokenizer.model"], "cannot build one from tokenizer.model"),
    ],
)
def test_a_refusal_names_what_the_folder_holds(folder, drop, add, words):
    if drop:
        (folder / drop).unlink()
    for name in add:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(TreespecError, match=words):
        quick_export(folder)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("model.layers.0.mlp.up_proj.qweight", "is quantised"),
        ("model.layers.0.mlp.up_proj.lora_A.default.weight", "had not been merged"),
        ("_orig_mod.model.norm.weight", "holds both"),
    ],
)
def test_a_refusal_names_what_the_tensors_are(folder, name, words):
    edit_tensors(folder, lambda tensors: tensors.update({name: tensors.pop("model.layers.0.mlp.up_proj.weight")}))
    with pytest.raises(TreespecError, match=words):
        quick_export(folder)


def test_sampling_defaults_come_from_the_config_if_there_is_no_generation_config(folder):
    edit_json(folder / "config.json", do_sample=True, temperature=0.5, top_p=0.9)
    assert read_sampling_defaults(folder) == {"temperature": 0.0}
    (folder / "generation_config.json").unlink()
    expected = reference_model(folder).generation_config
    assert read_sampling_defaults(folder) == {"temperature": expected.temperature, "top_p": expected.top_p}


TEXT = (
    "It's 2024, isn't it?  Caf\u00e9 cafe\u0301 12345 the theme\n\n\tthen THE END'S near \u0939\u093f\u0902\u0926\u0940"
)


@pytest.fixture(scope="module", params=["Qwen2Tokenizer", "GPT2TokenizerFast", "legacy", "fast", "qwen3_5"])
def tokenizer_pair(request, tmp_path_factory):
    """Our tokenizer and transformers', from the same files."""
    folder, tokenizer = tmp_path_factory.mktemp("tokenizer"), Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([TEXT], trainer)
    tokenizer.model.save(str(folder))
    size = tokenizer.get_vocab_size()
    config = {"tokenizer_class": request.param, "eos_token": "<|endoftext|>", "additional_special_tokens": ["<x>"]}
    if request.param == "legacy":
        config |= {"tokenizer_class": "GPT2Tokenizer", "bos_token": "<|endoftext|>", "add_bos_token": True}
        (folder / "added_tokens.json").write_text(json.dumps({"<tool>": size + 1, "<|endoftext|>": size}))
    elif request.param == "fast":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
        tokenizer.save(str(folder / "tokenizer.json"))
    else:
        listed = [{"content": "<|endoftext|>", "special": True}, {"content": "<tool>", "special": False}]
        config["added_tokens_decoder"] = dict(enumerate(listed, size))
    given = {}
    if request.param == "qwen3_5":  # its class in transformers does not look for these files
        given = {"vocab": str(folder / "vocab.json"), "merges": str(folder / "merges.txt")}
        config["tokenizer_class"] = "Qwen2Tokenizer"
        (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_5"}))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return read_tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder, **given)


@given(st.lists(st.sampled_from([TEXT, *TEXT.split(" "), " ", "<tool>", "<x>", "<|endoftext|>"]) | st.text(max_size=3)))
def test_a_tokenizer_in_older_files_gives_transformers_ids(tokenizer_pair, pieces):
    ours, theirs = tokenizer_pair
    ids = theirs.encode("".join(pieces))
    assert ours.encode("".join(pieces)).ids == ids
    assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("vocabulary", "merges"), [({"a": 0}, "a b"), ({"a": "0"}, "#version: 0.2"), ({"a": 0}, ""), ({"ab": 0}, "a b")]
)
def test_a_vocabulary_that_does_not_fit_its_merges(tmp_path, vocabulary, merges):
    (tmp_path / "vocab.json").write_text(json.dumps(vocabulary))
    (tmp_path / "merges.txt").write_text(merges)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen2"}))
    with pytest.raises(TreespecError, match="do not match"):
        read_tokenizer(tmp_path)


@pytest.mark.parametrize(
    ("size", "free", "words"),
    [
        (360_100, 4096, "needs 361 KB, and the disk has 4 KB free"),
        (1_800_000_000, 250_400_000, "needs 1,800 MB, and the disk has 250 MB free"),
        (50_000_100, 50_000_000, "needs 50,000,100 bytes, and the disk has 50,000,000 bytes free"),
    ],
)
def test_a_full_disk_is_described_in_a_unit_that_shows_the_shortage(tmp_path, monkeypatch, size, free, words):
    usage = shutil.disk_usage(tmp_path)._replace(free=free)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(TreespecError, match=words), staging.staged(tmp_path / "bundle", size):
        pass
