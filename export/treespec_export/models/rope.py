"""Computing the rotary (RoPE) frequencies from a config, in transformers' current layout or its older one."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from treespec.utils.arrays import Floats
from treespec_export.checkpoint.config import Config
from treespec_export.models.families import Family


@dataclass(frozen=True, eq=False)
class Rope:
    """The rotary embedding of one layer."""

    frequencies: Floats  # [pairs], in radians per position; they rotate the first 2 * pairs channels of a head
    attention_factor: float = 1.0  # multiplies cosine and sine
    max_positions: int = 0  # the longest context for which these frequencies are valid


NO_ROPE = Rope(np.zeros(0))


def read_rope(
    config: Config, family: Family, head_dim: int, context: int | None, layer_type: str = "full_attention"
) -> Rope:
    """Return the rotary embedding of the layers of one type. `context` matters only to LongRoPE."""
    max_positions = config.count("max_position_embeddings", minimum=2)
    # Older configs keep the base at the top level, and the scaling under `rope_scaling`, which wins if both exist.
    scaling, parameters = config.section("rope_scaling"), config.section("rope_parameters")
    if family.rope_by_layer_type:
        parameters = config.with_values(parameters).section(layer_type)
    if layer_type == "sliding_attention":
        scaling, theta = {}, config.get("rope_local_base_freq")
    else:
        theta = config.get("rope_theta")
    nested = scaling or parameters
    settings = config.with_values(
        {
            "rope_type": nested.get("type", "default"),
            "rope_theta": parameters.get("rope_theta", theta),
            "partial_rotary_factor": config.get("partial_rotary_factor"),
            **nested,
            "original_max_position_embeddings": config.get(
                "original_max_position_embeddings", nested.get("original_max_position_embeddings", max_positions)
            ),
        }
    )
    for key, value in nested.items():
        if isinstance(value, dict):
            settings.refuse(key, "Use a model with one rope setting for all layers.")
    if "proportional" in family.supported_keys:
        settings.positive("rope_theta")  # Gemma 4 has no default for it
        if settings.get("rope_type") == "proportional":
            return Rope(_compute_proportional(settings, head_dim), max_positions=max_positions)
    share = settings.positive("partial_rotary_factor", 1)
    if share != 1 and "partial_rotary_factor" not in family.supported_keys:
        settings.refuse("partial_rotary_factor", "Use a model that rotates whole heads.")
    if not 0 < (width := int(head_dim * share)) <= head_dim or width % 2:
        settings.reject("partial_rotary_factor", "a share of the head that is a whole number of pairs")
    frequencies = settings.positive("rope_theta", 10_000) ** -(np.arange(0, width, 2) / width)
    if settings.get("rope_freqs") is not None:  # a GGUF file has these factors in place of Llama 3's settings
        frequencies /= _read_factors(settings, "rope_freqs", len(frequencies))
    kind = settings.get("rope_type", "default")
    # In Phi's older configs, "su" and "yarn" both mean LongRoPE.
    if "longrope" in family.supported_keys and kind in ("longrope", "su", "yarn"):
        return _compute_longrope(frequencies, settings, max_positions, context)
    if not isinstance(kind, str) or kind not in _SCALINGS:
        settings.refuse("rope_type", f"For this architecture the rope types are {', '.join(_SCALINGS)}.")
    rope = _SCALINGS[kind](frequencies, settings, max_positions)
    return replace(rope, max_positions=max(rope.max_positions, max_positions))


def _read_factors(settings: Config, key: str, pairs: int) -> list[float]:
    """Return the numbers that each frequency is to be divided by."""
    factors: list[float] = settings.get(key)
    are_numbers = isinstance(factors, list) and all(type(each) in (int, float) and each > 0 for each in factors)
    if not are_numbers or len(factors) != pairs:
        settings.reject(key, f"a list of {pairs} numbers above zero")
    return factors


def _compute_default(frequencies: Floats, settings: Config, max_positions: int) -> Rope:
    return Rope(frequencies)


def _compute_linear(frequencies: Floats, settings: Config, max_positions: int) -> Rope:
    return Rope(frequencies / settings.positive("factor"))


def _compute_proportional(settings: Config, head_dim: int) -> Floats:
    """Return the frequencies of a whole head, with zeros for all but the first `partial_rotary_factor` of its pairs.

    Other families' `partial_rotary_factor` instead rotates a shorter head, which has other pairs and frequencies.
    """
    if (share := settings.positive("partial_rotary_factor", 1)) > 1:
        settings.reject("partial_rotary_factor", "at most 1")
    frequencies = settings.positive("rope_theta") ** -(np.arange(0, head_dim, 2) / head_dim)
    frequencies[int(share * head_dim // 2) :] = 0
    return frequencies / settings.positive("factor", 1)


def _compute_longrope(frequencies: Floats, settings: Config, max_positions: int, context: int | None) -> Rope:
    """Apply LongRoPE's long factors if `context` exceeds the original context, and otherwise its short ones.

    transformers switches factors when a text outgrows the original context, which invalidates the KV cache. A bundle
    keeps one set for all lengths.
    """
    original = settings.count("original_max_position_embeddings", minimum=2)
    is_long = isinstance(context, int) and context > original
    factors = _read_factors(settings, "long_factor" if is_long else "short_factor", len(frequencies))
    factor = max(settings.positive("factor", max_positions / original), 1)
    attention_factor = settings.positive("attention_factor", math.sqrt(1 + math.log(factor, original)))
    return Rope(frequencies / factors, attention_factor, max_positions if is_long else min(original, max_positions))


def _compute_llama3(frequencies: Floats, settings: Config, max_positions: int) -> Rope:
    rotations = frequencies * settings.count("original_max_position_embeddings") / (2 * math.pi)
    low, high = settings.positive("low_freq_factor"), settings.positive("high_freq_factor")
    interpolated_share = np.clip((high - rotations) / max(high - low, 1e-9), 0, 1)
    return Rope(_interpolate(frequencies, settings.positive("factor"), interpolated_share))


def _compute_yarn(frequencies: Floats, settings: Config, max_positions: int) -> Rope:
    original, pairs = settings.count("original_max_position_embeddings"), len(frequencies)
    factor = settings.positive("factor", max_positions / original)
    if (theta := settings.positive("rope_theta", 10_000)) <= 1:
        settings.reject("rope_theta", "above 1")

    def find_pair(rotations: float) -> float:
        """Return the fractional index of the pair that makes this many rotations over the original context."""
        return pairs * math.log(original / (2 * math.pi * rotations), theta)

    def get_mscale(mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(factor, 1))

    first = find_pair(settings.positive("beta_fast", 32))
    last = find_pair(settings.positive("beta_slow", 1))
    if settings.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    interpolated_share = np.clip((np.arange(pairs) - first) / (last - first or 0.001), 0, 1)

    attention_factor = get_mscale(1)
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        attention_factor = get_mscale(settings.positive("mscale")) / get_mscale(settings.positive("mscale_all_dim"))
    attention_factor = settings.positive("attention_factor", attention_factor)
    return Rope(_interpolate(frequencies, factor, interpolated_share), attention_factor, int(original * factor))


def _interpolate(frequencies: Floats, factor: float, share: Floats) -> Floats:
    """Blend each frequency with itself divided by `factor`, giving the divided one the weight `share`."""
    return frequencies * (1 - share + share / factor)


_SCALINGS: dict[str, Callable[[Floats, Config, int], Rope]] = {
    "default": _compute_default,
    "dynamic": _compute_default,  # it scales only past max_position_embeddings, where a bundle's context ends
    "linear": _compute_linear,
    "llama3": _compute_llama3,
    "yarn": _compute_yarn,
}
