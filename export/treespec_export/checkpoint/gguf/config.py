"""Translating a GGUF file's metadata into the config that transformers would have for its model."""

from treespec.errors import TreespecError
from treespec_export.checkpoint.gguf.architectures import (
    ASSISTANT,
    DFLASH,
    DRAFTERS,
    EAGLE3,
    MODEL_TYPES,
    read_architecture_name,
)
from treespec_export.checkpoint.gguf.drafter_config import translate_assistant, translate_dflash, translate_eagle3
from treespec_export.checkpoint.gguf.gemma_config import SIZES_BY_LAYER, translate_gemma, translate_gemma4
from treespec_export.checkpoint.gguf.metadata import USE_ANOTHER_FILE, TranslatedConfig
from treespec_export.checkpoint.gguf.model import GgufModel
from treespec_export.checkpoint.gguf.rope import translate_rope

_SIZES = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
}
# Keys that would change the arithmetic, with the values that change nothing.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.scale": (0,),
    "attention.temperature_scale": (0,),
    "attention.value_scale": (1,),
    "hidden_activation": ("silu",),
    "residual_scale": (0, 1),
    "rope.scaling_beta": (0,),  # Ollama's name for attention.temperature_scale
    "rope.scaling.yarn_log_multiplier": (0,),
    "rope.scaling.mscale_all_dim": (0,),  # Ollama's name for that
}
_NEUTRAL_UNLESS_DFLASH = {"attention.causal": (True,), "embedding_scale": (0, 1), "logit_scale": (0, 1)}
_MAX_LAYERS = 1000
_TRANSLATE_DRAFTER = {DFLASH: translate_dflash, EAGLE3: translate_eagle3, ASSISTANT: translate_assistant}


def read_gguf_config(model: GgufModel) -> TranslatedConfig:
    """Return the model's config, and refuse a file that holds no model, or one that treespec does not implement."""
    architecture = read_architecture_name(model)
    config = TranslatedConfig(model.metadata, architecture)
    config.values["model_type"] = MODEL_TYPES[architecture]
    _refuse_unsupported(config)
    _translate_sizes(config, model)
    translate_rope(config, model)
    if architecture.endswith("moe"):
        _translate_experts(config)
    if architecture.startswith("qwen35"):
        _translate_linear_layers(config, model)
    elif architecture.startswith("gemma4"):
        translate_gemma4(config, model)
    elif architecture.startswith("gemma"):
        translate_gemma(config, model)
    elif architecture == "gpt-oss":
        _translate_gpt_oss(config, model)
    elif architecture == "phi3":
        config.values["sliding_window"] = config.take("sliding_window", "attention.sliding_window") or None
    elif architecture == "smollm3":
        config.translate("no_rope_layers", "attention.rope_pattern")  # without it, the default holds
    config.values.setdefault("sliding_window", None)
    if architecture in DRAFTERS:
        _TRANSLATE_DRAFTER[architecture](config, model)
    return config


def _refuse_unsupported(config: TranslatedConfig) -> None:
    file, architecture = config.file, config.architecture
    if file.get(key := config.own_key("pooling_type")):
        file.refuse(key, "It is an embedding or ranking model. Use one that writes text.")
    neutral = _NEUTRAL_VALUES | ({} if architecture == DFLASH else _NEUTRAL_UNLESS_DFLASH)
    if not architecture.endswith(("moe", "gemma4", "gpt-oss")):
        neutral["expert_count"] = (0,)  # Mixtral is a llama with experts
    if architecture.startswith("gemma"):
        neutral["hidden_activation"] = ("gelu", "gelu_pytorch_tanh")
    if unsupported := file.find_unsupported({config.own_key(key): values for key, values in neutral.items()}):
        file.refuse(unsupported, "Use a model without it.")


def _translate_sizes(config: TranslatedConfig, model: GgufModel) -> None:
    values, tensors, is_gemma4 = config.values, model.tensors, config.architecture.startswith("gemma4")
    for key, ending in _SIZES.items():
        config.translate(key, ending)
        # A size may be given for each layer, with 0 where a layer has no such part.
        if isinstance(sizes := values[key], list) and (used := [size for size in sizes if size]):
            if used.count(used[0]) < len(used) and not (is_gemma4 and key in SIZES_BY_LAYER):
                config.refuse(key, "Use a model whose layers all have the same size.")
            values[key] = used[0]
    if config.count("num_hidden_layers") > _MAX_LAYERS:
        config.reject("num_hidden_layers", f"at most {_MAX_LAYERS}")
    heads = config.count("num_attention_heads")
    values["num_key_value_heads"] = config.count("num_key_value_heads", heads)
    values["head_dim"] = config.count("head_dim", config.count("hidden_size") // heads)
    if config.file.get(key := config.own_key("attention.value_length"), values["head_dim"]) != values["head_dim"]:
        config.file.refuse(key, "Use a model whose keys and values have the same size.")
    config.translate("rms_norm_eps", "attention.layer_norm_rms_epsilon")
    values["tie_word_embeddings"] = "output.weight" not in tensors
    # Qwen2 has biases on q, k and v whatever these say.
    values["attention_bias"] = any(name.endswith(".attn_output.bias") for name in tensors if name.startswith("blk."))
    values["mlp_bias"] = "blk.0.ffn_down.bias" in tensors
    if embedding := tensors.get("token_embd.weight"):
        values["vocab_size"] = embedding.shape[0]
    elif config.architecture not in (DFLASH, EAGLE3):
        raise TreespecError(f"{model.origin} lacks the tensor token_embd.weight. {USE_ANOTHER_FILE}")


def _translate_experts(config: TranslatedConfig) -> None:
    config.translate("num_experts", "expert_count")
    config.translate("num_experts_per_tok", "expert_used_count")
    config.translate("moe_intermediate_size", "expert_feed_forward_length")
    config.values["norm_topk_prob"] = True  # not stored, and llama.cpp always does it
    if config.architecture == "qwen35moe":
        config.translate("shared_expert_intermediate_size", "expert_shared_feed_forward_length")
    if not config.get("intermediate_size"):  # no layer uses it
        config.values["intermediate_size"] = config.count("moe_intermediate_size")


def _translate_linear_layers(config: TranslatedConfig, model: GgufModel) -> None:
    """Add Qwen3.5's sizes and kinds of layers. A file counts an MTP head as a further layer, unless it is Ollama's."""
    file, values = config.file, config.values
    config.translate("linear_conv_kernel_dim", "ssm.conv_kernel")
    config.translate("linear_key_head_dim", "ssm.state_size")
    config.translate("linear_num_key_heads", "ssm.group_count")
    config.translate("linear_num_value_heads", "ssm.time_step_rank")
    config.translate("linear_value_head_dim", "ssm.inner_size")
    heads = config.count("linear_num_value_heads")
    if heads % config.count("linear_num_key_heads"):
        config.reject("linear_num_key_heads", f"a divisor of linear_num_value_heads ({heads})")
    values["linear_value_head_dim"], remainder = divmod(config.count("linear_value_head_dim"), heads)
    if remainder:
        config.reject("linear_value_head_dim", f"a multiple of linear_num_value_heads ({heads})")

    config.translate("mtp_num_hidden_layers", "nextn_predict_layers", default=0)
    if (layers := config.count("num_hidden_layers") - config.count("mtp_num_hidden_layers", minimum=0)) < 1:
        config.reject("mtp_num_hidden_layers", "below num_hidden_layers")
    values["num_hidden_layers"] = layers
    if any(name.startswith("mtp.") for name in model.tensors):
        values["mtp_num_hidden_layers"] = 1

    interval = file.count(config.own_key("full_attention_interval"), 4)
    regular = [(layer + 1) % interval != 0 for layer in range(layers)]
    if isinstance(kv_heads := file.get(config.own_key("attention.head_count_kv")), list):
        regular = [not count for count in kv_heads]
    is_linear = config.take("layer_types", "attention.recurrent_layers", "full_attention_interval")
    is_linear = is_linear if isinstance(is_linear, list) else regular
    if len(is_linear) < layers:
        config.reject("layer_types", f"a list of {layers} flags")
    values["layer_types"] = ["linear_attention" if flag else "full_attention" for flag in is_linear[:layers]]


def _translate_gpt_oss(config: TranslatedConfig, model: GgufModel) -> None:
    """Add gpt-oss's settings. The limit of its SwiGLU is not stored, and is 7 in llama.cpp as in transformers."""
    config.translate("num_local_experts", "expert_count")
    config.translate("num_experts_per_tok", "expert_used_count")
    biases = model.tensors.get("blk.0.ffn_up_exps.bias")  # some of Ollama's files give the width nowhere else
    widths = ("expert_feed_forward_length", "feed_forward_length")
    config.translate("intermediate_size", *widths, default=biases and biases.shape[-1])
    config.translate("sliding_window", "attention.sliding_window")
    config.count("sliding_window")
    config.translate_layer_types(default_period=2)
    config.values["attention_bias"] = True
