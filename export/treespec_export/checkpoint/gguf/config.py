"""Translating a GGUF file's metadata into the config that transformers would have for its model."""

from treespec.errors import TreespecError
from treespec_export.checkpoint.gguf.architectures import DRAFTER_ARCHITECTURE, MODEL_TYPES, read_architecture_name
from treespec_export.checkpoint.gguf.drafter_config import translate_drafter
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
_NEUTRAL_UNLESS_DRAFTER = {"attention.causal": (True,), "embedding_scale": (0, 1), "logit_scale": (0, 1)}
_MAX_LAYERS = 1000
# Gemma's sizes, by their layers. What differs between them is not all stored.
_GEMMA_27B = {"gemma2": 46, "gemma3": 62}
_GEMMA3_1B, _GEMMA3_FROM_4B = 26, (34, 48, 62)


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
    elif architecture.startswith("gemma"):
        _translate_gemma(config, model)
    elif architecture == "phi3":
        config.values["sliding_window"] = config.take("sliding_window", "attention.sliding_window") or None
    elif architecture == "smollm3":
        config.translate("no_rope_layers", "attention.rope_pattern")  # without it, the default holds
    elif architecture == DRAFTER_ARCHITECTURE:
        translate_drafter(config, model)
    config.values.setdefault("sliding_window", None)
    return config


def _refuse_unsupported(config: TranslatedConfig) -> None:
    file, architecture = config.file, config.architecture
    if file.get(key := config.own_key("pooling_type")):
        file.refuse(key, "It is an embedding or ranking model. Use one that writes text.")
    neutral = _NEUTRAL_VALUES | ({} if architecture == DRAFTER_ARCHITECTURE else _NEUTRAL_UNLESS_DRAFTER)
    if not architecture.endswith("moe"):
        neutral["expert_count"] = (0,)  # Mixtral is a llama with experts
    if architecture.startswith("gemma"):
        neutral["hidden_activation"] = ("gelu", "gelu_pytorch_tanh")
    if unsupported := file.find_unsupported({config.own_key(key): values for key, values in neutral.items()}):
        file.refuse(unsupported, "Use a model without it.")


def _translate_sizes(config: TranslatedConfig, model: GgufModel) -> None:
    values, tensors = config.values, model.tensors
    for key, ending in _SIZES.items():
        config.translate(key, ending)
        # A size may be given for each layer, with 0 where a layer has no such part.
        if isinstance(sizes := values[key], list) and (used := [size for size in sizes if size]):
            if used.count(used[0]) < len(used):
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
    elif config.architecture != DRAFTER_ARCHITECTURE:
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


def _translate_gemma(config: TranslatedConfig, model: GgufModel) -> None:
    values, layers = config.values, config.count("num_hidden_layers")
    is_gemma2, is_27b = config.architecture == "gemma2", layers == _GEMMA_27B[config.architecture]
    scalar = config.count("hidden_size") / config.count("num_attention_heads") if is_27b else config.count("head_dim")
    values["query_pre_attn_scalar"] = scalar
    for key, default in (("attn_logit_softcapping", 50.0), ("final_logit_softcapping", 30.0)):
        values[key] = config.take(key, key, default=default if is_gemma2 else None) or None
    config.translate("sliding_window", "attention.sliding_window", default=4096 if is_gemma2 else None)
    config.translate("sliding_window_pattern", "attention.sliding_window_pattern", default=2 if is_gemma2 else 6)
    if not config.get("sliding_window"):
        values["sliding_window_pattern"] = 1
    if not isinstance(slides := values["sliding_window_pattern"], list):
        slides = [(layer + 1) % config.count("sliding_window_pattern") for layer in range(layers)]
    if len(slides) != layers:
        config.reject("sliding_window_pattern", f"a list of {layers} flags")
    values["layer_types"] = ["sliding_attention" if flag else "full_attention" for flag in slides]
    del values["sliding_window_pattern"]
    if is_gemma2:
        return
    full = values["rope_parameters"]
    config.translate("rope_local_base_freq", "rope.freq_base_swa", "rope.local.freq_base", default=10_000.0)
    sliding = {"rope_type": "default", "rope_theta": config.positive("rope_local_base_freq")}
    values["rope_parameters"] = {"full_attention": full, "sliding_attention": sliding}
    # Ollama's converter left out the larger models' rope scaling, and gave the 1B model Gemma 2's soft cap.
    is_ollamas = any(name.startswith("v.") for name in model.tensors)
    is_ollamas |= config.own_key("rope.local.freq_base") in config.file.values
    if is_ollamas and any(slides):
        if layers in _GEMMA3_FROM_4B and full["rope_type"] == "default":
            full |= {"rope_type": "linear", "factor": 8.0}
        if layers == _GEMMA3_1B:
            values["final_logit_softcapping"] = None
