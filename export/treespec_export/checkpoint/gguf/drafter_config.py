"""Translating the metadata of a block drafter. llama.cpp calls DFlash, DFlash 2 and DSpark all `dflash`."""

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


def translate_drafter(config: TranslatedConfig, model: GgufModel) -> None:
    """Add what a drafter's config has beyond the sizes of its layers."""
    file, values = config.file, config.values
    for key, ending in _KEYS.items():
        config.translate(key, ending)
    if markov := model.tensors.get("markov_w1.weight"):
        values["markov_rank"] = markov.shape[-1]
    if markov or config.get("sample_from_anchor") is not None:  # a DSpark may have no Markov head
        values["architectures"] = ["Qwen3DSparkModel"]
    else:
        values["architectures"] = ["DFlash2DraftModel" if config.get("selector_rank") else "DFlashDraftModel"]
    if "vocab_size" not in values:  # it shares its target's embedding, and has a token for each row of that
        if not isinstance(tokens := file.get("tokenizer.ggml.tokens"), list):
            file.reject("tokenizer.ggml.tokens", "a list of tokens")
        values["vocab_size"] = len(tokens)
    values["mask_token_id"] = file.count("tokenizer.ggml.mask_token_id", minimum=0)

    layers = config.take("target_layer_ids", "target_layers")
    if not isinstance(layers, list) or not all(type(layer) is int for layer in layers):
        config.reject("target_layer_ids", "a list of the target's layers")
    values["target_layer_ids"] = [layer - 1 for layer in layers]  # the file names the layer whose input is read
    if config.get("sliding_window"):
        values["use_sliding_window"] = True
        if not isinstance(slides := config.take("layer_types", "attention.sliding_window_pattern"), list):
            config.reject("layer_types", "a list with a flag for each layer")
        values["layer_types"] = ["sliding_attention" if flag else "full_attention" for flag in slides] or None
