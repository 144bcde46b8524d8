"""A checkpoint as a transformers model. None of the checkpoint's code is run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from treespec.errors import TreespecError
from treespec.utils.arrays import Floats
from treespec_cpu import BLOCK
from treespec_export.checkpoint.reader import Checkpoint
from treespec_export.graph.rounding import round_to_int8
from treespec_export.models.architecture import Architecture, read_architecture


def load_reference(
    folder: Path, context: int = 0, dtype: torch.dtype = torch.float32, weights: Mapping[str, Floats] | None = None
) -> Any:
    """Load the checkpoint in transformers. `weights`, under the checkpoint's names, replace those in its files."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    architecture = read_architecture(folder)
    try:
        if architecture.family.diffusion:
            return _as_glm(folder, architecture, weights)
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        rope = getattr(config, "rope_parameters", None) or {}
        if "long_factor" in rope and context > rope["original_max_position_embeddings"]:
            rope["short_factor"] = rope["long_factor"]  # as in a bundle for that context
        if weights:
            state = {name: torch.from_numpy(values) for name, values in weights.items()}
            model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
            return model_class.from_pretrained(None, config=config, dtype=dtype, state_dict=state)
        return transformers.AutoModelForCausalLM.from_pretrained(
            folder, config=config, dtype=dtype, use_safetensors=True, trust_remote_code=False
        )
    except Exception as error:  # it has no error class of its own
        raise TreespecError(f"transformers cannot load {folder} ({error}). Try a later release of it.") from None


def round_activations(model: Any) -> None:
    """Make the model round the inputs of its matrices to int8 from now on, as the CPU backend does."""

    def round_inputs(module: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        inputs, *others = arguments
        if inputs.shape[-1] % BLOCK:  # a matrix of this width is not quantized
            return arguments
        return torch.from_numpy(round_to_int8(inputs.flatten(0, -2).numpy())).view_as(inputs), *others

    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) or name.endswith(".experts"):
            module.register_forward_pre_hook(round_inputs)


def _as_glm(folder: Path, architecture: Architecture, weights: Mapping[str, Floats] | None) -> Any:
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
        if weights:
            return torch.from_numpy(weights[name])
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
