"""Translating what the metadata of a Gemma has beyond a Llama's."""

from typing import Any

from treespec.errors import TreespecError
from treespec_export.checkpoint.gguf.architectures import ASSISTANT
from treespec_export.checkpoint.gguf.metadata import FULL, SLIDING, USE_ANOTHER_FILE, TranslatedConfig
from treespec_export.checkpoint.gguf.model import GgufModel

SIZES_BY_LAYER = ("intermediate_size", "num_key_value_heads")  # those in which Gemma 4's layers may differ

# Gemma's sizes, by their layers. What differs between them is not all stored.
_GEMMA_27B = {"gemma2": 46, "gemma3": 62}
_GEMMA3_1B, _GEMMA3_FROM_4B = 26, (34, 48, 62)
_NO_ROTATION = 1e20  # a pair that does not rotate has its frequency divided by more than this


def translate_gemma(config: TranslatedConfig, model: GgufModel) -> None:
    """Add the settings of Gemma 2 or 3."""
    values, layers = config.values, config.count("num_hidden_layers")
    is_gemma2, is_27b = config.architecture == "gemma2", layers == _GEMMA_27B[config.architecture]
    scalar = config.count("hidden_size") / config.count("num_attention_heads") if is_27b else config.count("head_dim")
    values["query_pre_attn_scalar"] = scalar
    for key, default in (("attn_logit_softcapping", 50.0), ("final_logit_softcapping", 30.0)):
        values[key] = config.take(key, key, default=default if is_gemma2 else None) or None
    config.translate("sliding_window", "attention.sliding_window", default=4096 if is_gemma2 else None)
    config.translate_layer_types(default_period=2 if is_gemma2 else 6)
    if not config.get("sliding_window"):
        values["layer_types"] = [FULL] * layers
    if is_gemma2:
        return
    full = _add_sliding_rope(config)
    # Ollama's converter left out the larger models' rope scaling, and gave the 1B model Gemma 2's soft cap.
    is_ollamas = any(name.startswith("v.") for name in model.tensors)
    is_ollamas |= config.own_key("rope.local.freq_base") in config.file.values
    if is_ollamas and SLIDING in values["layer_types"]:
        if layers in _GEMMA3_FROM_4B and full["rope_type"] == "default":
            full |= {"rope_type": "linear", "factor": 8.0}
        if layers == _GEMMA3_1B:
            values["final_logit_softcapping"] = None


def translate_gemma4(config: TranslatedConfig, model: GgufModel) -> None:
    """Add the settings of Gemma 4 or of its assistant. So far, the config has the heads of the full layers."""
    values, layers = config.values, config.count("num_hidden_layers")
    values["final_logit_softcapping"] = config.take("final_logit_softcapping", "final_logit_softcapping") or None
    config.translate("sliding_window", "attention.sliding_window")
    config.count("sliding_window")
    config.translate_layer_types()
    if values["layer_types"][-1] != FULL:
        config.refuse("layer_types", "Use a model whose last layer attends to the whole text.")
    config.translate("num_kv_shared_layers", "attention.shared_kv_layers", default=0)
    if config.architecture == ASSISTANT:  # whatever its config said
        values["num_kv_shared_layers"] = layers
    if (unshared := layers - config.count("num_kv_shared_layers", minimum=0)) < 0:
        config.reject("num_kv_shared_layers", "at most num_hidden_layers")
    config.translate("hidden_size_per_layer_input", "embedding_length_per_layer_input", default=0)
    if config.count("hidden_size_per_layer_input", minimum=0):
        if not (table := model.tensors.get("per_layer_token_embd.weight")):
            raise TreespecError(f"{model.origin} lacks its per-layer embeddings. Use a GGUF file of the whole model.")
        values["vocab_size_per_layer_input"] = table.shape[0]

    _translate_heads(config)
    first_full = values["layer_types"].index(FULL)
    has_values = any(f"blk.{first_full}.attn_{part}.weight" in model.tensors for part in ("v", "qkv"))
    values["attention_k_eq_v"] = not has_values and first_full < unshared
    has_equal_heads = values["num_global_key_value_heads"] == values["num_key_value_heads"]
    if unshared and not (has_equal_heads or values["attention_k_eq_v"]):  # transformers has no such model
        config.refuse("num_key_value_heads", "Use a model whose layers all have the same size.")
    widths = _split_sizes(config, "intermediate_size", "feed_forward_length", [i >= unshared for i in range(layers)])
    if widths[1] not in (widths[0], 2 * widths[0]):
        config.refuse("intermediate_size", "Use a model whose later layers are as wide as the first, or twice as wide.")
    values["intermediate_size"], values["use_double_wide_mlp"] = widths[0], widths[1] > widths[0]
    values["enable_moe_block"] = "blk.0.ffn_gate_inp.weight" in model.tensors
    if values["enable_moe_block"]:
        config.translate("num_experts", "expert_count")
        config.translate("top_k_experts", "expert_used_count")
        down = model.tensors.get("blk.0.ffn_down_exps.weight")  # Ollama's converter may leave the width out
        config.translate("moe_intermediate_size", "expert_feed_forward_length", default=down and down.shape[-1])
    _restore_proportional_rope(config)


def _translate_heads(config: TranslatedConfig) -> None:
    values = config.values
    config.translate("global_head_dim", "attention.key_length")
    config.translate("head_dim", "attention.key_length_swa")
    sizes = {"value_length_swa": "attention", "dimension_count_swa": "rope"}
    same_sizes = {config.own_key(f"{group}.{key}"): (config.count("head_dim"),) for key, group in sizes.items()}
    same_sizes[config.own_key("rope.dimension_count")] = (config.count("global_head_dim"),)
    if unsupported := config.file.find_unsupported(same_sizes):
        config.file.refuse(unsupported, "Use a model in which it is the size of the keys.")
    are_full = [kind == FULL for kind in values["layer_types"]]
    heads = _split_sizes(config, "num_key_value_heads", "attention.head_count_kv", are_full)
    config.take("num_global_key_value_heads", "attention.head_count_kv")
    values["num_key_value_heads"], values["num_global_key_value_heads"] = heads


def _split_sizes(config: TranslatedConfig, key: str, ending: str, flags: list[bool]) -> tuple[int, int]:
    """Return a size of the layers whose flag is false, and of the others. The file has one size, or each layer's."""
    if not isinstance(sizes := config.take(key, ending), list):
        return config.count(key), config.count(key)
    if len(sizes) != len(flags) or not all(type(size) is int and size > 0 for size in sizes):
        config.reject(key, f"a list of {len(flags)} whole numbers above zero")
    by_flag: dict[bool, int] = dict(zip(flags, sizes, strict=True))
    if [by_flag[flag] for flag in flags] != sizes:
        config.refuse(key, "Use a model in which layers of one kind have the same size.")
    return by_flag.get(False) or by_flag[True], by_flag.get(True) or by_flag[False]


def _restore_proportional_rope(config: TranslatedConfig) -> None:
    """Find the share of a full layer's pairs that rotate, which the file has as a divisor for each frequency."""
    del config.values["partial_rotary_factor"]
    full = _add_sliding_rope(config)
    if full["rope_type"] != "default":
        config.file.refuse(config.own_key("rope.scaling.factor"), "Use a model without it.")
    divisors = full.pop("rope_freqs", [])
    rotating = divisors.count(1.0)
    if not rotating or any(each < _NO_ROTATION for each in divisors[rotating:]):
        raise TreespecError(
            f"In {config.origin}, the tensor rope_freqs.weight is missing, or does more than stop the last pairs from "
            f"rotating. {USE_ANOTHER_FILE}"
        )
    share = min((rotating + 0.25) / len(divisors), 1)  # it is multiplied back and rounded down
    full |= {"rope_type": "proportional", "partial_rotary_factor": share}


def _add_sliding_rope(config: TranslatedConfig) -> dict[str, Any]:
    """Give `rope_parameters` an entry for each type of layer, and return that of the full layers."""
    full: dict[str, Any] = config.values["rope_parameters"]
    config.translate("rope_local_base_freq", "rope.freq_base_swa", "rope.local.freq_base", default=10_000.0)
    sliding = {"rope_type": "default", "rope_theta": config.positive("rope_local_base_freq")}
    config.values["rope_parameters"] = {FULL: full, SLIDING: sliding}
    return full
