"""A drafter that does not fit is refused by name, before anything is written."""

import json
import shutil

import pytest

import treespec
from checkpoints import edit_json, edit_tensors, make_checkpoint, quick_export
from commands import assert_one_error, run_export, run_treespec
from drafter_checkpoints import make_drafter
from treespec import TreespecError
from treespec.bundle.manifest import DRAFT_MODEL, Bundle
from treespec_export.checkpoint.config import Config
from treespec_export.models.block_config import read_block_layout
from treespec_export.pipeline import export


def refusal(data, tmp_path, drafter, target=None):
    with pytest.raises(TreespecError) as error:
        export(target or data / "storyteller", tmp_path / "out" / "bundle", drafter=drafter, backends=["cpu"])
    assert not (tmp_path / "out").exists()
    return str(error.value)


def edited_drafter(data, tmp_path, name, nested=(), **changes):
    folder = shutil.copytree(data / "drafters" / name, tmp_path / name)
    settings = json.loads((folder / "config.json").read_text()).get("dflash_config", {})
    edit_json(folder / "config.json", dflash_config=settings | dict(nested), **changes)
    return folder


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("dflash", {"hidden_size": 128}, ["hidden_size is 128", "width is 64"]),
        ("dflash", {"num_target_layers": 36}, ["num_target_layers is 36", "4 layers"]),
        ("domino", {"vocab_size": 1024}, ["vocab_size is 1024", "512"]),
        ("dflash", {"nested": {"target_layer_ids": [0, 4]}}, ["target_layer_ids is [0, 4]"]),
        ("dspark", {"target_layer_ids": [0, 1, 3]}, ["target_layer_ids", "is 2"]),
        ("dflash", {"nested": {"target_layer_ids": [0, "1"]}}, ["target_layer_ids", "list"]),
        ("dflash", {"nested": {"target_layer_ids": [0]}}, ["fc.weight", "[64, 128]"]),
        ("dflash", {"nested": {"mask_token_id": 512}}, ["mask_token_id", "below"]),
        ("dflash", {"nested": {"mask_token_id": None}}, ["mask_token_id"]),
        ("dflash", {"block_size": 1}, ["block_size"]),
        ("dflash", {"block_size": 10**9}, ["block_size", "64"]),
        ("dflash", {"architectures": ["DFlash3DraftModel"]}, ["DFlash3DraftModel"]),
        ("dflash", {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": 9}, ["Eagle3"]),
        ("dflash", {"transformer_layer_config": {"a": 1}}, ["transformer_layer_config"]),
        ("dflash", {"nested": {"conv_kernel_size": 2}}, ["conv_kernel_size"]),
        ("domino", {"layer_types": ["sliding_attention", "full_attention"]}, ["sliding_attention"]),
        ("dflash", {"nested": {"causal_head": True}}, ["causal_head"]),
        ("dspark", {"use_sliding_window": True, "sliding_window": 9, "layer_types": None}, ["use_sliding_window"]),
        ("dflash", {"nested": {"shift_label": True}}, ["shift_label"]),
        ("dflash", {"sample_from_anchor": True}, ["sample_from_anchor"]),
        ("dspark", {"architectures": ["Gemma4DSparkModel"]}, ["Gemma4DSparkModel", "Qwen3's layers"]),
        ("dflash", {"rope_is_neox_style": False}, ["rope_is_neox_style"]),
        ("domino", {"draft_vocab_size": 256}, ["draft_vocab_size"]),
        ("dflash", {"num_target_layers": 10**400, "nested": {"target_layer_ids": None}}, ["at most 1000"]),
        ("dspark", {"is_causal": True}, ["is_causal"]),
        ("domino", {"nested": {"final_logit_softcapping": 30}}, ["final_logit_softcapping"]),
        ("domino", {"nested": {"input_embedding_scale": 8}}, ["input_embedding_scale"]),
        ("domino", {"nested": {"projector_type": "mlp"}}, ["projector_type", "mlp"]),
        ("domino", {"nested": {"projector_type": None, "shift_label": None}}, ["does not use"]),
        ("dspark", {"markov_head_type": "gated"}, ["markov_head_type", "gated"]),
    ],
)
def test_a_block_drafter_that_cannot_serve(data, tmp_path, name, changes, words):
    message = refusal(data, tmp_path, edited_drafter(data, tmp_path, name, **changes))
    assert all(word in message for word in words), message


def test_a_missing_tensor_is_named_by_the_command(data, tmp_path):
    folder = edited_drafter(data, tmp_path, "domino")
    edit_tensors(folder, lambda tensors: tensors.pop("prefix_gru.weight_hh_l0"))
    assert_one_error(run_export(data / "storyteller", "--drafter", folder, "-o", tmp_path / "out"), "weight_hh_l0")
    assert not (tmp_path / "out").exists()


def test_keys_that_change_nothing_are_accepted(data):
    values = json.loads((data / "drafters" / "dspark" / "config.json").read_text())
    harmless = {"projector_type": "dspark", "draft_vocab_size": 512, "sample_from_anchor": True, "causal": False}
    assert (
        read_block_layout(Config(values | harmless, ""), "").drafter
        == read_block_layout(Config(values, ""), "").drafter
    )


def test_a_rule_that_needs_a_drafter_is_refused_before_an_export_or_a_chat(data, storyteller, empty_home):
    assert_one_error(run_treespec("chat", data / "storyteller", "--tree", "dartree"), "--drafter")
    assert not empty_home.exists()
    with pytest.raises(TreespecError, match="needs a neural drafter"):
        storyteller.chat(tree="ddtree")


def test_a_block_drafter_is_refused_as_the_target_model(data, tmp_path):
    assert "--drafter" in refusal(data, tmp_path, data / "storyteller", target=data / "drafters" / "dflash")


@pytest.mark.parametrize(("layers", "layer_ids"), [(5, [1, 9, 17, 25, 33]), (1, [18])])
def test_target_layers_that_are_not_listed_are_spread_evenly(data, layers, layer_ids):
    values = json.loads((data / "drafters" / "dflash" / "config.json").read_text())
    values |= {"dflash_config": {"mask_token_id": 1}, "num_target_layers": 36, "num_hidden_layers": layers}
    assert read_block_layout(Config(values | {"layer_types": None}, "config"), "name").drafter.taps == layer_ids


def test_two_swapped_ids_are_refused_in_a_block_drafter_and_not_in_a_draft_model(data, tmp_path):
    target, drafter = (make_checkpoint(tmp_path / name) for name in ("target", "drafter"))
    tokenizer = json.loads((drafter / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["z"] = vocabulary["z"], vocabulary["a"]
    (drafter / "tokenizer.json").write_text(json.dumps(tokenizer))
    named = f"its id {vocabulary['z']} is 'z', and the model's is 'a'"
    block_drafter = make_drafter(tmp_path / "block", target, "dflash")
    shutil.copy(drafter / "tokenizer.json", block_drafter)
    assert named in refusal(data, tmp_path, block_drafter, target)
    alone, small = quick_export(target).folder, quick_export(drafter, name="small").folder
    for bundle, separate in [(quick_export(target, name="pair", drafter=drafter).folder, None), (alone, small)]:
        with treespec.load(bundle, drafter=separate) as model:
            plain, drafted = (model.generate("az", tree=rule, max_tokens=12) for rule in ("off", "chain"))
            assert (model.drafter, drafted.token_ids) == ("drafter", plain.token_ids)


def test_a_damaged_drafter_is_noticed_and_a_new_export_drops_it(drafted_story, data, tmp_path):
    for name, lost in [("itself", f"{DRAFT_MODEL}/manifest.json"), ("domino", "drafter.cpu.onnx")]:
        folder = shutil.copytree(drafted_story(name).folder, tmp_path / name)
        (folder / lost).unlink()
        with pytest.raises(TreespecError, match=f"damaged: {lost.partition('/')[0]} is missing"):
            Bundle.open(folder)
        export(data / "storyteller", folder, backends=["cpu"], warm_prompts=0)
        assert not list(folder.glob("draft*"))


@pytest.mark.parametrize(
    "change", [{"rows": 0}, {"rows": 10**6}, {"mask_token": 512}, {"correction": "markov"}, {"embedding": "final_norm"}]
)
def test_a_damaged_record_of_the_drafter_is_noticed(drafted_story, tmp_path, change):
    path = shutil.copytree(drafted_story("domino").folder, tmp_path / "bundle") / "manifest.json"
    edit_json(path, block_drafter=json.loads(path.read_text())["block_drafter"] | change)
    with pytest.raises(TreespecError, match="damaged"):
        Bundle.open(path.parent)
