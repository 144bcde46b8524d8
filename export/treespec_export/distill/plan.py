"""Planning a distillation from the target model's files, before torch is imported."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treespec.bundle.places import is_bundle
from treespec.bundle.schema import Manifest
from treespec.core.beam_search import CANDIDATES
from treespec.errors import TreespecError
from treespec.utils.paths import digest
from treespec.utils.progress import Progress
from treespec_export.distill.prompts import PromptPool
from treespec_export.distill.workspace import Workspace
from treespec_export.steps.sources import ExportSource, read_source

_NUM_TARGET_LAYERS = 5  # whose hidden states the drafter reads


@dataclass(frozen=True)
class Plan:
    """What a job will train, and where."""

    target: ExportSource
    config: dict[str, Any]  # the drafter's config.json
    workspace: Workspace
    max_tokens: int
    batch_size: int


def make_plan(
    model: str,
    output: Path,
    prompts: PromptPool,
    progress: Progress,
    head: bool,
    layers: int | None,
    block_size: int | None,
    max_tokens: int,
    batch_size: int,
) -> Plan:
    """Choose the drafter's sizes, and raise if the model or the output folder is unsuitable."""
    if is_bundle(model):
        raise TreespecError(f"{model} is a bundle. Name the checkpoint that it was exported from.")
    workspace = Workspace(output)
    target = read_source(model, None, "fp32", None, progress, with_mtp=False)
    if target.manifest.diffusion:
        raise TreespecError(
            f"{model} is a diffusion model, which has no trees to draft. Use a smaller sibling instead."
        )
    if target.manifest.shape.vocab < CANDIDATES:
        raise TreespecError(f"A block drafter needs at least {CANDIDATES} tokens in the vocabulary. Use another model.")
    config = drafter_config(target.manifest, head, layers, block_size)
    last_layer = (each for each in target.plan if each.name.startswith(f"layers.{target.manifest.shape.layers - 1}."))
    weights = [next(each.slices())[:2].tolist() for each in (*last_layer, target.plan[-1])]  # to tell fine-tunes apart
    identity = {"model": [target.manifest.source, weights], "prompts": prompts.digest, "drafter's sizes": config}
    workspace.require_same({name: digest(value) for name, value in identity.items()})
    return Plan(target, config, workspace, min(max_tokens, target.manifest.max_context // 2), batch_size)


def drafter_config(target: Manifest, head: bool, layers: int | None, block_size: int | None) -> dict[str, Any]:
    """Return the drafter's config.json.

    It has the published sizes for a target of three billion weights or more, and smaller ones otherwise.
    """
    dims = target.shape
    billions = sum(dims.matrix_weights()) / 1e9
    layers = layers or (2 if billions < 1 else 3 if billions < 3 else 5)
    # Unlike the published drafters, this one also reads the target's last layer, which helps a small drafter most.
    target_layers = sorted(
        {max(round(dims.layers * (index + 1) / _NUM_TARGET_LAYERS) - 1, 0) for index in range(_NUM_TARGET_LAYERS)}
    )
    # The embedding is frozen, so any rare token can stand for the mask.
    own: dict[str, Any] = {"mask_token_id": target.text.token_count - 1, "target_layer_ids": target_layers}
    if head:
        state, rank = (max(round(share * dims.hidden / 64) * 64, min(128, dims.hidden)) for share in (0.4, 0.1))
        own |= {"projector_type": "domino", "gru_hidden_dim": state, "emb_dim": rank}
        own |= {"pure_draft_prefix_len": 1, "shift_label": True}
    active_width = dims.experts.chosen * dims.experts.width + dims.experts.shared if dims.experts else 0
    return {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "dflash_config": own | ({"input_embedding_scale": 1} if target.embedding_scale != 1 else {}),  # plain rows
        "block_size": block_size or (8 if billions < 3 else 16),
        "num_target_layers": dims.layers,
        "num_hidden_layers": layers,
        "layer_types": ["full_attention"] * layers,
        "hidden_size": dims.hidden,
        "intermediate_size": min(max(dims.intermediate, active_width), 4 * dims.hidden),
        "num_attention_heads": dims.heads,
        "num_key_value_heads": dims.kv_heads,
        "head_dim": dims.head_dim,
        "vocab_size": dims.vocab,
        "max_position_embeddings": target.max_context,
        "rope_theta": 1_000_000,
        "rms_norm_eps": 1e-6,
        "hidden_act": "silu",
        "attention_bias": False,
        "tie_word_embeddings": False,
        "dtype": "bfloat16",
    }
