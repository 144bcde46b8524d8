"""Translating the metadata of a drafter. llama.cpp calls DFlash, DFlash 2 and DSpark all `dflash`."""

import math

from treespec_export.checkpoint.gguf.metadata import TranslatedConfig
from treespec_export.checkpoint.gguf.model import GgufModel

_KEYS = {
    "block_size": "block_size",
    "is_causal": "attention.causal",
    "input_embedding_scale": "embedding_scale",
    "output_multiplier": "logit_scale",
    "final_logit_softcapping": "final_logit_softcapping",
    "sample_from_anchor": "sample_from_anchor",
    "sliding_window": "attention.sliding_window",
    **{key: key for key in ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")},
}


def translate_dflash(config: TranslatedConfig, model: GgufModel) -> None:
    """Add what a block drafter's config has beyond the sizes of its layers."""
    file, values = config.file, config.values
    for key, ending in _KEYS.items():
        config.translate(key, ending)
    _translate_vocabulary(config, model)
    values["mask_token_id"] = file.count("tokenizer.ggml.mask_token_id", minimum=0)

    values["target_layer_ids"] = [layer - 1 for layer in _read_taps(config, "target_layer_ids")]
    if config.get("sliding_window"):
        values["use_sliding_window"] = True
        if not isinstance(slides := config.take("layer_types", "attention.sliding_window_pattern"), list):
            config.reject("layer_types", "a list with a flag for each layer")
        values["layer_types"] = ["sliding_attention" if flag else "full_attention" for flag in slides] or None
    if markov := model.tensors.get("markov_w1.weight"):
        values["markov_rank"] = markov.shape[-1]
    if markov or config.get("sample_from_anchor") is not None:  # a DSpark may have no Markov head
        _translate_dspark(config)
    else:
        values["architectures"] = ["DFlash2DraftModel" if config.get("selector_rank") else "DFlashDraftModel"]


def _translate_dspark(config: TranslatedConfig) -> None:
    """Give a DSpark the speculators layout. The file does not tell its own, and the authors' has only fewer options."""
    values = config.values
    # The converter adds the scale of a Gemma's embeddings, which no DSpark was trained with.
    scale = values["input_embedding_scale"]
    if isinstance(scale, float) and math.isclose(scale, config.count("hidden_size") ** 0.5, rel_tol=1e-6):
        values["input_embedding_scale"] = None
    values["sliding_window_non_causal"] = values.pop("is_causal") is False
    values.setdefault("draft_vocab_size", values["vocab_size"])
    values.setdefault("markov_rank", 0)
    values["transformer_layer_config"] = {"model_type": values["model_type"]}  # its other keys are at the top level
    values["speculators_model_type"] = "dspark"
    values["aux_hidden_state_layer_ids"] = taps = _read_taps(config, "aux_hidden_state_layer_ids")
    if taps != sorted(taps):
        config.refuse("aux_hidden_state_layer_ids", "Use the drafter's safetensors checkpoint.")


def translate_eagle3(config: TranslatedConfig, model: GgufModel) -> None:
    """Add what EAGLE-3's config has. At its top level, taps are counted as in the file."""
    values = config.values
    _translate_vocabulary(config, model)
    values["architectures"] = ["LlamaForCausalLMEagle3"]
    values["tie_word_embeddings"] = False  # without a head of its own, it has the target's
    values["eagle_aux_hidden_state_layer_ids"] = _read_taps(config, "eagle_aux_hidden_state_layer_ids")
    config.translate("target_hidden_size", "target_hidden_size", default=config.count("hidden_size"))
    for key in ("norm_before_residual", "norm_before_fc"):
        config.translate(key, key, default=False)


def translate_assistant(config: TranslatedConfig, model: GgufModel) -> None:
    """Wrap a Gemma 4's config in its assistant's. The converter drops any clusters, so all tokens are scored."""
    values = config.values
    values["attention_k_eq_v"] = True  # with no keys of its own, this only lets the full layers have other heads
    values["text_config"] = dict(values)
    values["model_type"], values["architectures"] = "gemma4_assistant", ["Gemma4AssistantForCausalLM"]
    config.translate("backbone_hidden_size", "embedding_length_out")


def _read_taps(config: TranslatedConfig, key: str) -> list[int]:
    """Return the target's layers whose inputs the drafter reads."""
    layers = config.take(key, "target_layers")
    if not isinstance(layers, list) or not all(type(layer) is int for layer in layers):
        config.reject(key, "a list of the target's layers")
    return layers


def _translate_vocabulary(config: TranslatedConfig, model: GgufModel) -> None:
    if "vocab_size" not in config.values:  # it shares its target's embedding, and has a token for each row of that
        if not isinstance(tokens := config.file.get("tokenizer.ggml.tokens"), list):
            config.file.reject("tokenizer.ggml.tokens", "a list of tokens")
        config.values["vocab_size"] = config.file.count(config.own_key("vocab_size"), len(tokens))
    if reduced := model.tensors.get("d2t"):
        config.values["draft_vocab_size"] = reduced.shape[0]
