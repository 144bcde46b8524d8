"""Loading a checkpoint as a transformers model. None of the checkpoint's own code is run."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from treespec.errors import TreespecError
from treespec.utils.arrays import Floats
from treespec_cpu import BLOCK
from treespec_export.checkpoint.gguf.reader import GgufCheckpoint
from treespec_export.checkpoint.reader import Checkpoint
from treespec_export.checkpoint.tensor_names import name_in_text_model
from treespec_export.graph.rounding import round_to_int8
from treespec_export.models.architecture import Architecture
from treespec_export.steps.locating import open_files
from treespec_export.weights.mapping import plan_tensors

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_OFF_IF_NONE = ("sliding_window", "attn_logit_softcapping", "final_logit_softcapping")  # if left out, some are on
_EXPERT_MODULE = re.compile(r"(.+\.experts)\.(\d+)\.(\w+)\.(weight|bias)")
_FP32_MODULES = (".in_proj_a", ".in_proj_b", ".shared_expert_gate", ".router.proj")


def load_reference(
    checkpoint: Checkpoint | Path,
    context: int = 0,
    dtype: torch.dtype = torch.float32,
    weights: Mapping[str, Floats] | None = None,
) -> Any:
    """Load the checkpoint in transformers. `weights`, under the checkpoint's names, replace those in its files.

    transformers reads the files itself wherever it can, so that it also checks how treespec read them. Of a GGUF file
    or a quantized checkpoint, it gets the weights that treespec dequantizes.
    """
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if not isinstance(checkpoint, Checkpoint):
        checkpoint = open_files(checkpoint).checkpoint()
    folder = checkpoint.folder
    architecture = open_files(folder).architecture(None, checkpoint.vocab)
    try:
        if architecture.family.diffusion:
            return _load_as_glm(checkpoint, architecture, weights)
        config = _load_config(checkpoint)
        if architecture.tied:  # a multimodal config may say so only outside its text model
            config.get_text_config().tie_word_embeddings = True
        rope = getattr(config, "rope_parameters", None) or {}
        if "long_factor" in rope and context > rope["original_max_position_embeddings"]:
            rope["short_factor"] = rope["long_factor"]  # a bundle for this context uses the long factors throughout
        if weights or not checkpoint.is_standard or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return _load_text_model(config.get_text_config(), checkpoint, architecture, dtype, weights)
        return transformers.AutoModelForCausalLM.from_pretrained(
            folder, config=config, dtype=dtype, use_safetensors=True, trust_remote_code=False
        )
    except Exception as error:  # transformers has no error class of its own
        raise TreespecError(f"transformers cannot load {folder} ({error}). Try a later release of it.") from None


def _load_config(checkpoint: Checkpoint) -> Any:
    """Return the checkpoint's config in transformers, as that of an unquantized model."""
    if isinstance(checkpoint, GgufCheckpoint):
        items = checkpoint.config.values.items()
        values = {key: value for key, value in items if value is not None or key in _OFF_IF_NONE}
        if flags := values.get("no_rope_layers"):
            values["no_rope_layers"] = list(map(int, flags))
        return transformers.AutoConfig.for_model(**values, pad_token_id=None)  # its default may be past the vocabulary
    config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)
    return config


def _load_text_model(
    config: Any,
    checkpoint: Checkpoint,
    architecture: Architecture,
    dtype: torch.dtype,
    weights: Mapping[str, Floats] | None,
) -> Any:
    """Build the text model from `weights`, or else from the checkpoint's tensors as treespec reads them."""
    state = {}
    for name in weights or {
        name for tensor in plan_tensors(architecture, checkpoint, "fp32") for name in tensor.sources
    }:
        values, inner = weights[name] if weights else checkpoint.read(name), name_in_text_model(name)
        state[inner if inner == _HEAD else f"model.{inner}"] = torch.from_numpy(values).to(dtype)
    _stack_experts(state)
    _fuse_experts(state, architecture.family.interleaves_experts)
    config.vocab_size, config.tie_word_embeddings = architecture.shape.vocab, not {_EMBEDDING, _HEAD} <= state.keys()
    if _EMBEDDING not in state:
        state[_EMBEDDING] = state.pop(_HEAD)
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    model = model_class.from_pretrained(None, config=config, dtype=dtype, state_dict=state)
    if divisors := (getattr(config, "rope_parameters", None) or {}).get("rope_freqs"):  # only a GGUF file has them
        model.model.rotary_emb.inv_freq /= torch.tensor(divisors)
    return model


def _stack_experts(state: dict[str, torch.Tensor]) -> None:
    """Replace the tensors of experts that have a module each with one stack for each projection."""
    stacks: dict[str, dict[int, torch.Tensor]] = defaultdict(dict)
    for match in filter(None, map(_EXPERT_MODULE.fullmatch, list(state))):
        prefix, expert, projection, kind = match.groups()
        stacks[f"{prefix}.{projection}{'_bias' * (kind == 'bias')}"][int(expert)] = state.pop(match[0])
    for name in list(stacks):
        state[name] = torch.stack([tensor for _, tensor in sorted(stacks.pop(name).items())])


def _fuse_experts(state: dict[str, torch.Tensor], interleaves: bool) -> None:
    """Join the stacks of gate and up projections as transformers does. For gpt-oss it `interleaves` and transposes."""
    for name in [name for name in state if name.endswith((".experts.gate_proj", ".experts.gate_proj_bias"))]:
        pair = [state.pop(name), state.pop(name.replace("gate_proj", "up_proj"))]
        fused = torch.stack(pair, dim=2 if interleaves else 1).flatten(1, 2)
        state[name.replace("gate_proj", "gate_up_proj")] = fused
        if interleaves and name.endswith("_proj"):
            for each in (name.replace("gate_proj", kind) for kind in ("gate_up_proj", "down_proj")):
                state[each] = state[each].mT
    for name in [name for name in state if name.endswith("_proj_blocks")]:
        state[name.removesuffix("_blocks")] = state.pop(name).mT


def round_activations(model: Any) -> None:
    """Make the model round the inputs of its matrices to int8 from now on, as the CPU backend does."""

    def round_inputs(module: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        inputs, *others = arguments
        if inputs.shape[-1] % BLOCK:  # a matrix of this width is not quantized
            return arguments
        return torch.from_numpy(round_to_int8(inputs.flatten(0, -2).numpy())).view_as(inputs), *others

    for name, module in model.named_modules():
        if name.endswith(_FP32_MODULES):
            continue
        if isinstance(module, torch.nn.Linear) or name.endswith(".experts"):
            module.register_forward_pre_hook(round_inputs)


def _load_as_glm(checkpoint: Checkpoint, architecture: Architecture, weights: Mapping[str, Floats] | None) -> Any:
    """Load LLaDA2, which transformers lacks, as a GLM-4 MoE, which computes the same function under other names."""
    values = architecture.family.defaults | transformers.PretrainedConfig.get_config_dict(checkpoint.folder)[0]
    values["vocab_size"] = architecture.shape.vocab
    shared_keys = ["vocab_size", "hidden_size", "intermediate_size", "moe_intermediate_size", "num_hidden_layers"]
    shared_keys += ["num_attention_heads", "num_key_value_heads", "max_position_embeddings", "rms_norm_eps", "n_group"]
    shared_keys += ["topk_group", "num_experts_per_tok", "routed_scaling_factor", "first_k_dense_replace", "head_dim"]
    rope = {"rope_type": "default", **{key: values[key] for key in ("rope_theta", "partial_rotary_factor")}}
    config = transformers.Glm4MoeConfig(
        **{key: values[key] for key in shared_keys if key in values},
        n_routed_experts=values["num_experts"],
        n_shared_experts=values["num_shared_experts"],
        norm_topk_prob=values["num_experts_per_tok"] > 1,
        use_qk_norm=True,
        rope_parameters=rope | (values.get("rope_scaling") or {}),
    )
    model, dims = transformers.Glm4MoeForCausalLM(config).eval(), architecture.shape

    def read(name: str) -> Any:
        return torch.from_numpy(weights[name] if weights else checkpoint.read(name))

    def read_experts(prefix: str, name: str) -> Any:
        if f"{prefix}.{name}" in checkpoint.tensors:
            return read(f"{prefix}.{name}")
        if name == "gate_up_proj":
            return torch.cat([read_experts(prefix, "gate_proj"), read_experts(prefix, "up_proj")], dim=1)
        return torch.stack([read(f"{prefix}.{expert}.{name}.weight") for expert in range(config.n_routed_experts)])

    heights = [heads * dims.head_dim for heads in (dims.heads, dims.kv_heads, dims.kv_heads)]
    for name, tensor in model.state_dict().items():
        prefix, _, last = name.rpartition(".")
        layer, _, matrix = prefix.rpartition(".self_attn.")
        if prefix.endswith(".experts"):
            tensor.copy_(read_experts(prefix, last))
        elif matrix in (parts := ("q_proj", "k_proj", "v_proj")):
            tensor.copy_(read(f"{layer}.attention.query_key_value.weight").split(heights)[parts.index(matrix)])
        else:
            tensor.copy_(
                read(architecture.family.checkpoint_name(name).replace("e_score_correction_bias", "expert_bias"))
            )
    return model
