"""Translating a GGUF file's rotary embedding, which is partly keys and partly tensors, into `rope_parameters`."""

from typing import Any

import numpy as np

from treespec.errors import TreespecError
from treespec_export.checkpoint.gguf.blocks import dequantize
from treespec_export.checkpoint.gguf.metadata import USE_ANOTHER_FILE, TranslatedConfig
from treespec_export.checkpoint.gguf.model import GgufModel

# Each holds a divisor for every frequency. The first is what remains of Llama 3's settings, and the others are Phi's.
FACTOR_TENSORS = {
    "rope_freqs": "rope_freqs.weight",
    "short_factor": "rope_factors_short.weight",
    "long_factor": "rope_factors_long.weight",
}
# The second spellings are Ollama's.
_YARN = {
    "beta_fast": ("rope.scaling.yarn_beta_fast", "rope.scaling.beta_fast"),
    "beta_slow": ("rope.scaling.yarn_beta_slow", "rope.scaling.beta_slow"),
    "truncate": ("rope.scaling.yarn_truncate",),
    "attention_factor": ("rope.scaling.yarn_attn_factor",),
}


def translate_rope(config: TranslatedConfig, model: GgufModel) -> None:
    """Add `rope_parameters` to a config that has its sizes."""
    head_dim, base = config.count("head_dim"), 1e6 if config.architecture.startswith(("gemma3", "gemma4")) else 1e4
    config.translate("partial_rotary_factor", "rope.dimension_count", default=head_dim)
    width = config.count("partial_rotary_factor")
    if width > head_dim or width % 2:
        config.reject("partial_rotary_factor", f"an even number, and at most the head's size ({head_dim})")
    # The share is multiplied back and rounded down, so it must not be a hair too small.
    share = width / head_dim if int(width / head_dim * head_dim) == width else (width + 0.5) / head_dim
    config.values["partial_rotary_factor"] = share
    parameters = {"rope_theta": config.take("rope_theta", "rope.freq_base", "rope.global.freq_base", default=base)}
    parameters |= {key: _read_factors(model, name, width // 2) for key, name in FACTOR_TENSORS.items()}
    parameters |= _translate_scaling(config, is_longrope=bool(parameters["short_factor"] or parameters["long_factor"]))
    config.values["rope_parameters"] = {key: value for key, value in parameters.items() if value is not None}


def _translate_scaling(config: TranslatedConfig, is_longrope: bool) -> dict[str, Any]:
    is_gpt_oss = config.architecture == "gpt-oss"
    # The oldest files have only a factor, and so have Ollama's of gpt-oss.
    kind = config.take("rope_type", "rope.scaling.type") or ("yarn" if is_gpt_oss else "linear")
    factor = config.take("factor", "rope.scaling.factor", "rope.scale_linear")
    original = config.take("original_max_position_embeddings", "rope.scaling.original_context_length")
    config.values["original_max_position_embeddings"] = original or config.get("max_position_embeddings")
    if is_longrope:
        return {
            "rope_type": "longrope",
            "attention_factor": config.take("attention_factor", "rope.scaling.attn_factor"),
        }
    neutral = {config.own_key("rope.scaling.attn_factor"): (1,), config.own_key("rope.scaling.yarn_ext_factor"): (1,)}
    if unsupported := config.file.find_unsupported(neutral):
        config.file.refuse(unsupported, "Use a model without it.")
    if kind in ("none", "default") or (kind in ("linear", "yarn") and factor in (None, 0, 1)):
        return {"rope_type": "default"}
    if kind not in ("linear", "yarn"):
        config.refuse("rope_type", "It can be none, linear or yarn, or longrope in a file that has its factors.")
    settings = {key: config.take(key, *endings) for key, endings in _YARN.items()} if kind == "yarn" else {}
    if is_gpt_oss and settings.get("truncate", False) is None:  # only later converters store it
        settings["truncate"] = False
    # The converter also writes vLLM's attn_factor to this key, as for DeepSeek-R1-0528-Qwen3-8B. That is a share of
    # YaRN's factor, where transformers' is the whole and at least 1. transformers and llama.cpp both ignore it.
    if type(settings.get("attention_factor")) is float and 0 < settings["attention_factor"] < 1:
        del settings["attention_factor"]
    return {"rope_type": kind, "factor": factor, **settings}


def _read_factors(model: GgufModel, name: str, pairs: int) -> list[float] | None:
    """Return the values of a tensor, if the file has it. They count as 1 while only the header is at hand."""
    if (tensor := model.tensors.get(name)) is None:
        return None
    if tensor.shape == [pairs] and tensor.type.name in ("F32", "F16", "BF16"):
        if not model.paths:
            return [1.0] * pairs
        factors = dequantize(model.read_rows(tensor, tensor.nbytes, [range(1)]), tensor.type)[0]
        if np.isfinite(factors).all() and (factors > 0).all():
            return list(map(float, factors))
    raise TreespecError(f"In {model.origin}, the tensor {name} must be {pairs} numbers above zero. {USE_ANOTHER_FILE}")
