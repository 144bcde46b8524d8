"""Rotary frequencies, from either layout of the config."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from treespec.utils.arrays import Floats
from treespec_export.checkpoint.config import Config
from treespec_export.models.families import Family


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: Floats  # [pairs], in radians per position. They turn the first 2 * pairs numbers of a head
    amplitude: float = 1.0  # multiplies cosine and sine
    max_positions: int = 0  # the context that it holds for


NO_ROPE = Rope(np.zeros(0))


def read_rope(
    config: Config, family: Family, head_dim: int, context: int | None, layer_type: str = "full_attention"
) -> Rope:
    max_positions = config.count("max_position_embeddings", least=2)
    # Older configs keep the base at the top level, and the scaling under `rope_scaling`, which wins if both exist.
    scaling, parameters = config.section("rope_scaling"), config.section("rope_parameters")
    if "rope_local_base_freq" in family.reads:
        parameters = Config(parameters, config.origin).section(layer_type)
    if layer_type == "sliding_attention":
        scaling, theta = {}, config.get("rope_local_base_freq")
    else:
        theta = config.get("rope_theta")
    nested = scaling or parameters
    settings = Config(
        {
            "rope_type": nested.get("type", "default"),
            "rope_theta": parameters.get("rope_theta", theta),
            "partial_rotary_factor": config.get("partial_rotary_factor"),
            **nested,
            "original_max_position_embeddings": config.get(
                "original_max_position_embeddings", nested.get("original_max_position_embeddings", max_positions)
            ),
        },
        config.origin,
    )
    for key, value in nested.items():
        if isinstance(value, dict):
            settings.refuse(key, "Use a model with one rope setting for all layers.")
    share = settings.positive("partial_rotary_factor", 1)
    if share != 1 and "partial_rotary_factor" not in family.reads:
        settings.refuse("partial_rotary_factor", "Use a model that rotates whole heads.")
    if not 0 < (width := int(head_dim * share)) <= head_dim or width % 2:
        settings.reject("partial_rotary_factor", "a share of the head that is a whole number of pairs")
    frequencies = settings.positive("rope_theta", 10_000) ** -(np.arange(0, width, 2) / width)
    kind = settings.get("rope_type", "default")
    if "longrope" in family.reads and kind in ("longrope", "su", "yarn"):  # the last two are Phi's older names for it
        return _longrope(frequencies, settings, max_positions, context)
    if not isinstance(kind, str) or kind not in _SCALINGS:
        settings.refuse("rope_type", f"For this architecture the rope types are {', '.join(_SCALINGS)}.")
    rope = _SCALINGS[kind](frequencies, settings, max_positions)
    return replace(rope, max_positions=max(rope.max_positions, max_positions))


def _default(frequencies: Floats, settings: Config, max_positions: int) -> Rope:
    return Rope(frequencies)


def _linear(frequencies: Floats, settings: Config, max_positions: int) -> Rope:
    return Rope(frequencies / settings.positive("factor"))


def _longrope(frequencies: Floats, settings: Config, max_positions: int, context: int | None) -> Rope:
    """transformers changes ropes when a text outgrows the short one, which voids the cache. A bundle has just one."""
    original = settings.count("original_max_position_embeddings", least=2)
    is_long = isinstance(context, int) and context > original
    factors = settings.get(key := "long_factor" if is_long else "short_factor")
    numbers = isinstance(factors, list) and all(type(each) in (int, float) and each > 0 for each in factors)
    if not numbers or len(factors) != len(frequencies):
        settings.reject(key, f"a list of {len(frequencies)} numbers above zero")
    stretch = max(settings.positive("factor", max_positions / original), 1)
    amplitude = settings.positive("attention_factor", math.sqrt(1 + math.log(stretch, original)))
    return Rope(frequencies / factors, amplitude, max_positions if is_long else min(original, max_positions))


def _llama3(frequencies: Floats, settings: Config, max_positions: int) -> Rope:
    turns = frequencies * settings.count("original_max_position_embeddings") / (2 * math.pi)
    fewest, most = settings.positive("low_freq_factor"), settings.positive("high_freq_factor")
    slowed_share = np.clip((most - turns) / max(most - fewest, 1e-9), 0, 1)
    return Rope(_slowed(frequencies, settings.positive("factor"), slowed_share))


def _yarn(frequencies: Floats, settings: Config, max_positions: int) -> Rope:
    original, pairs = settings.count("original_max_position_embeddings"), len(frequencies)
    factor = settings.positive("factor", max_positions / original)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(original / (2 * math.pi * times), settings.positive("rope_theta", 10_000))

    def amplitude_for(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    first = pair_that_turns(settings.positive("beta_fast", 32))
    last = pair_that_turns(settings.positive("beta_slow", 1))
    if settings.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed_share = np.clip((np.arange(pairs) - first) / (last - first or 0.001), 0, 1)

    amplitude = amplitude_for(1)
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        amplitude = amplitude_for(settings.positive("mscale")) / amplitude_for(settings.positive("mscale_all_dim"))
    amplitude = settings.positive("attention_factor", amplitude)
    return Rope(_slowed(frequencies, factor, slowed_share), amplitude, int(original * factor))


def _slowed(frequencies: Floats, factor: float, share: Floats) -> Floats:
    return frequencies * (1 - share + share / factor)


_SCALINGS: dict[str, Callable[[Floats, Config, int], Rope]] = {
    "default": _default,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
}
