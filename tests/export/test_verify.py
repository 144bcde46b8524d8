"""`--verify` refuses a broken export, and accepts a correct one however much it loses to rounding."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from checkpoints import edit_tensors, make_checkpoint, quick_export
from gpu_models import FAMILIES, GEMMA, wide_checkpoint
from stored_weights import edit_after_writing, inflate_scales, read_the_wrong_layer, shift_scales, swap_nibbles
from treespec import TreespecError
from treespec.bundle.manifest import Bundle
from treespec_export.checkpoint.reader import Checkpoint
from treespec_export.pipeline import export
from treespec_export.steps import calibrate, model_files, sources
from treespec_export.steps.verify_weights import read_checked_weights
from treespec_export.weights.expert_tensors import ExpertStack

WRONG_SCALES = r"layers\.1\.up has scales that do not fit"
WRONG_WEIGHTS = r"layers\.1\.up is .* rounding steps from model\.layers\.1\.mlp\.up_proj\.weight"
WRONG_LOGITS = "with the same rounded weights"


def verified(folder, tmp_path, precision="int4", **settings):
    settings |= {"precision": precision, "backends": ["cpu"], "warm_prompts": 0}
    return export(folder, tmp_path / "bundle", verify=True, **settings)[1]


def store_the_wrong_layer(monkeypatch):
    plan_tensors = sources.plan_tensors

    def plan_wrongly(*arguments):
        plan = {tensor.name: tensor for tensor in plan_tensors(*arguments)}
        return [*(plan | {"layers.1.up": replace(plan["layers.0.up"], name="layers.1.up")}).values()]

    monkeypatch.setattr(sources, "plan_tensors", plan_wrongly)


def misread_the_rope(monkeypatch):
    read_architecture = model_files.read_architecture

    def misread(*arguments):
        architecture = read_architecture(*arguments)
        ropes = tuple(replace(rope, frequencies=rope.frequencies * 1.02) for rope in architecture.ropes)
        return replace(architecture, ropes=ropes)

    monkeypatch.setattr(model_files, "read_architecture", misread)


@pytest.mark.parametrize(
    ("fault", "precision", "message"),
    [
        (swap_nibbles, "int4", WRONG_WEIGHTS),
        (inflate_scales, "int4", WRONG_SCALES),
        (shift_scales, "int4", WRONG_SCALES),
        (shift_scales, "int8", WRONG_SCALES),
        (store_the_wrong_layer, "int4", WRONG_SCALES),
        (store_the_wrong_layer, "fp16", WRONG_WEIGHTS),
        (read_the_wrong_layer, "int4", WRONG_LOGITS),
        (read_the_wrong_layer, "int8", WRONG_LOGITS),
        (misread_the_rope, "int4", WRONG_LOGITS),
        (misread_the_rope, "fp16", WRONG_LOGITS),
    ],
)
def test_a_planted_fault_is_refused(data, tmp_path, monkeypatch, fault, precision, message):
    fault(monkeypatch)
    with pytest.raises(TreespecError, match=message):
        verified(data / "storyteller", tmp_path, precision)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_passes_in_int4(tmp_path, family):
    assert verified(wide_checkpoint(tmp_path / "model", family), tmp_path).divergence > 1e-3


@pytest.mark.parametrize("precision", ["int4", "int8", "fp16"])
@pytest.mark.parametrize("model", ["storyteller", "sorters/large", "sorters/small"])
def test_the_trained_models_pass(data, tmp_path, model, precision):
    assert verified(data / model, tmp_path, precision).same_top_token > 0.7


def test_a_calibrated_bundle_passes_only_if_gptq_is_allowed(data, stories, tmp_path, monkeypatch):
    monkeypatch.setattr(calibrate, "built_in_prompts", lambda: [story["prompt"] for story in stories[:4]])
    assert verified(data / "storyteller", tmp_path, calibrate=True).same_top_token > 0.7
    with pytest.raises(TreespecError, match="rounding steps"):
        read_checked_weights(Checkpoint(data / "storyteller"), Bundle.open(tmp_path / "bundle"), allow_gptq=False)


def test_one_wrong_byte_is_refused_if_gptq_is_not_allowed(tmp_path, monkeypatch):
    folder = make_checkpoint(tmp_path / "model")
    read_checked_weights(Checkpoint(folder), quick_export(folder, "int4"), allow_gptq=False)
    edit_after_writing(monkeypatch, lambda integers, scales: np.put(integers, 99, integers[99] ^ 2))
    with pytest.raises(TreespecError, match=WRONG_WEIGHTS):
        read_checked_weights(Checkpoint(folder), quick_export(folder, "int4"), allow_gptq=False)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_the_text_model_of_a_multimodal_gemma_passes(tmp_path, prefix):
    folder = make_checkpoint(tmp_path / "model", "gemma3_text", **GEMMA)

    def nest(tensors):
        for name in list(tensors):
            tensors[name.replace("model.", prefix, 1)] = tensors.pop(name)
        tensors["vision_tower.vision_model.post_layernorm.weight"] = torch.ones(8)

    edit_tensors(folder, nest)
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = {"architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3", "vision_config": vision}
    text = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"text_config": text}))
    assert verified(folder, tmp_path).same_top_token > 0.7


def test_padded_experts_pass_unless_their_gate_and_up_rows_are_exchanged(tmp_path, monkeypatch):
    experts = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
    folder, read = make_checkpoint(tmp_path / "model", "qwen3_moe", **experts), ExpertStack.read
    verified(folder, tmp_path)

    def exchanged(self, expert):
        rows = read(self, expert)
        return rows if self.is_down else rows.reshape(-1, 2, self.hidden)[:, ::-1].reshape(rows.shape)

    monkeypatch.setattr(ExpertStack, "read", exchanged)
    with pytest.raises(TreespecError, match=r"experts\.gate_up"):
        verified(folder, tmp_path)
