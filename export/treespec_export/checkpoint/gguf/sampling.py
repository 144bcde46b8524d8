"""The sampling defaults of a GGUF file, and of the parameters that Ollama keeps beside it."""

import logging
from collections.abc import Mapping
from typing import Any

from treespec_export.checkpoint.config import Config
from treespec_export.checkpoint.tokenizer import check_sampling_defaults

# treespec's options, by the names that each source has for them.
_FILTERS = {name: name for name in ("top_k", "top_p", "min_p")}
_GGUF_OPTIONS = _FILTERS | {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_OLLAMA_OPTIONS = _FILTERS | {name: name for name in ("temperature", "presence_penalty", "frequency_penalty")}
_OLLAMA_OPTIONS["repeat_penalty"] = "repetition_penalty"
_OLLAMA_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}
# Settings that change the text and that a bundle has no default for, with the value that turns each off.
_NOT_APPLIED = {"mirostat": 0, "xtc_probability": 0, "typical_p": 1, "num_predict": -1}
_PREFIX = "general.sampling."

logger = logging.getLogger("treespec.export")


def read_sampling_defaults(metadata: Config, ollama_params: Mapping[str, Any] | None = None) -> dict[str, float]:
    """Return the default sampling options. `ollama_params` win, and are None unless the model is from Ollama's store.

    A file that sets none is decoded greedily, like a checkpoint that sets none, or else with Ollama's own defaults.
    """
    stored = {key.removeprefix(_PREFIX): value for key, value in metadata.values.items() if key.startswith(_PREFIX)}
    defaults = _translate(stored, _GGUF_OPTIONS, metadata.origin)
    if ollama_params is not None:
        params = _translate(ollama_params, _OLLAMA_OPTIONS, "the model's parameters in Ollama")
        defaults = (defaults or _OLLAMA_DEFAULTS) | params
    # The converter drops do_sample, and transformers omits a temperature of 1. A filter shows that the model samples.
    return {"temperature": 1.0 if defaults.keys() & _FILTERS else 0.0} | defaults


def _translate(values: Mapping[str, Any], options: Mapping[str, str], origin: str) -> dict[str, float]:
    numbers = {key: value for key, value in values.items() if isinstance(value, int | float)}
    if ignored := [key for key, off in _NOT_APPLIED.items() if numbers.get(key, off) != off]:
        logger.warning("treespec does not apply %s, which is set in %s.", ", ".join(ignored), origin)
    defaults = {option: _without_float32_noise(values.get(key)) for key, option in options.items()}
    if isinstance(penalty := defaults["repetition_penalty"], int | float) and penalty == 0:  # another spelling of "off"
        defaults["repetition_penalty"] = 1.0
    return check_sampling_defaults(defaults, origin)


def _without_float32_noise(value: Any) -> Any:
    """Turn 0.949999988 back into 0.95."""
    return float(f"{value:.6g}") if isinstance(value, float) else value
