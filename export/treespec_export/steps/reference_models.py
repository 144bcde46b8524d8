"""A checkpoint as a transformers model. None of the checkpoint's code is run."""

from pathlib import Path
from typing import Any

import torch
import transformers

from treespec.errors import TreespecError
from treespec_export.checkpoint.reader import Checkpoint
from treespec_export.models.architecture import Architecture, read_architecture


def load_reference(folder: Path, context: int = 0, dtype: torch.dtype = torch.float32) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    architecture = read_architecture(folder)
    try:
        if architecture.family.diffusion:
            return _as_glm(folder, architecture)
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        rope = getattr(config, "rope_parameters", None) or {}
        if "long_factor" in rope and context > rope["original_max_position_embeddings"]:
            rope["short_factor"] = rope["long_factor"]  # as in a bundle for that context
        return transformers.AutoModelForCausalLM.from_pretrained(
            folder, config=config, dtype=dtype, use_safetensors=True, trust_remote_code=False
        )
    except Exception as error:  # it has no error class of its own
        raise TreespecError(f"transformers cannot load {folder} ({error}). Try a later release of it.") from None


def _as_glm(folder: Path, architecture: Architecture) -> Any:
    """transformers has no LLaDA2, but its GLM-4 computes the same function under other names."""
    values = architecture.family.defaults | transformers.PretrainedConfig.get_config_dict(folder)[0]
    same = ["vocab_size", "hidden_size", "intermediate_size", "moe_intermediate_size", "num_hidden_layers", "head_dim"]
    same += ["num_attention_heads", "num_key_value_heads", "max_position_embeddings", "rms_norm_eps", "n_group"]
    same += ["topk_group", "num_experts_per_tok", "routed_scaling_factor", "first_k_dense_replace"]
    rope = {"rope_type": "default", **{key: values[key] for key in ("rope_theta", "partial_rotary_factor")}}
    config = transformers.Glm4MoeConfig(
        **{key: values[key] for key in same if key in values},
        n_routed_experts=values["num_experts"],
        n_shared_experts=values["num_shared_experts"],
        norm_topk_prob=values["num_experts_per_tok"] > 1,
        use_qk_norm=True,
        rope_parameters=rope | (values.get("rope_scaling") or {}),
    )
    model, checkpoint, shape = transformers.Glm4MoeForCausalLM(config).eval(), Checkpoint(folder), architecture.shape

    def read(name: str) -> Any:
        return torch.cat([torch.from_numpy(piece) for piece in checkpoint.slices(name)])

    def stacked(prefix: str, name: str) -> Any:
        if f"{prefix}.{name}" in checkpoint.tensors:
            return read(f"{prefix}.{name}")
        if name == "gate_up_proj":
            return torch.cat([stacked(prefix, "gate_proj"), stacked(prefix, "up_proj")], dim=1)
        return torch.stack([read(f"{prefix}.{expert}.{name}.weight") for expert in range(config.n_routed_experts)])

    heights = [heads * shape.head_dim for heads in (shape.heads, shape.kv_heads, shape.kv_heads)]
    for name, tensor in model.state_dict().items():
        prefix, _, last = name.rpartition(".")
        layer, _, matrix = prefix.rpartition(".self_attn.")
        if prefix.endswith(".experts"):
            tensor.copy_(stacked(prefix, last))
        elif matrix in (parts := ("q_proj", "k_proj", "v_proj")):
            tensor.copy_(read(f"{layer}.attention.query_key_value.weight").split(heights)[parts.index(matrix)])
        else:
            tensor.copy_(read(architecture.family.own_name(name).replace("e_score_correction_bias", "expert_bias")))
    return model
