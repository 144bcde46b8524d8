"""Reading how a model's layers differ in their sizes, and which of them share keys and values, as Gemma 4's do."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from treespec.bundle.schema import LayerGroup, ModelDims
from treespec_export.checkpoint.config import Config
from treespec_export.models.families import Family

_MAX_HEAD_DIM = 4096  # a rope's frequencies are computed before any tensor has confirmed the size
_PER_LAYER_KEYS = ("head_dim", "num_key_value_heads")


@dataclass(frozen=True)
class LayerConfig:
    """The sizes of one layer, and where its keys and values come from."""

    intermediate: int
    kv_heads: int
    head_dim: int
    kv_source: int | None = None  # as in `AttentionSpec`
    k_eq_v: bool = False  # the checkpoint has no v_proj, because k_proj gives the values too


def read_heads(config: Config, heads: int, head_dim: int) -> tuple[int, int]:
    """Return the number of key heads and the size of a head. `head_dim` is the default for the latter."""
    kv_heads, head_dim = config.count("num_key_value_heads", heads), config.count("head_dim", head_dim)
    if heads % kv_heads:
        config.reject("num_key_value_heads", f"a divisor of num_attention_heads ({heads})")
    if head_dim % 8 or head_dim > _MAX_HEAD_DIM:
        remedy = f"It must be a multiple of 8, and at most {_MAX_HEAD_DIM}."
        config.with_values({"head_dim": head_dim}).refuse("head_dim", remedy)
    return kv_heads, head_dim


def read_layer_configs(
    config: Config, family: Family, dims: ModelDims, sliding_layers: Collection[int]
) -> tuple[LayerConfig, ...]:
    """Return each layer's config, or nothing in a family whose layers all have the model's `dims`."""
    if "per_layer_config" not in family.supported_keys:
        return ()
    is_sliding = [layer in sliding_layers for layer in range(dims.layers)]
    overrides, sources = _read_overrides(config, is_sliding), _read_kv_sources(config, is_sliding)
    heads = [read_heads(config.with_values({**config.values, **each}), dims.heads, dims.head_dim) for each in overrides]
    if any(heads[layer] != heads[source] for layer, source in sources.items()):
        config.reject("per_layer_config", "the same for layers that share keys and values")
    return tuple(
        LayerConfig(
            dims.intermediate * (2 if layer in sources and config.flag("use_double_wide_mlp") else 1),
            *heads[layer],
            kv_source=sources.get(layer),
            k_eq_v=config.flag("attention_k_eq_v") and not is_sliding[layer],
        )
        for layer in range(dims.layers)
    )


def group_layers(layers: Sequence[LayerConfig]) -> tuple[LayerGroup, ...]:
    """Count the layers that are alike. The first group has the first layer."""
    counts = Counter((each.intermediate, each.kv_heads, each.head_dim, each.kv_source is not None) for each in layers)
    return tuple(LayerGroup(count, *sizes) for sizes, count in counts.items())


def read_per_layer_width(config: Config, family: Family, vocab: int) -> int | None:
    """Return the size of the embedding that each layer has of a token, if the model has those."""
    key = "hidden_size_per_layer_input"
    if key not in family.supported_keys or not (width := config.count(key, 0, minimum=0)):
        return None
    if config.count("vocab_size_per_layer_input") != vocab:
        config.refuse("vocab_size_per_layer_input", f"Use a model with per-layer embeddings for all {vocab} tokens.")
    return width


def _read_overrides(config: Config, is_sliding: Sequence[bool]) -> list[Mapping[str, Any]]:
    """Return the keys that each layer sets anew. Released configs have two keys in place of `per_layer_config`."""
    if "per_layer_config" not in config.values:
        full = {"head_dim": config.count("global_head_dim")}
        if config.flag("attention_k_eq_v") and config.get("num_global_key_value_heads") is not None:
            full["num_key_value_heads"] = config.count("num_global_key_value_heads")
        return [{} if sliding else full for sliding in is_sliding]
    by_layer = config.with_values(config.section("per_layer_config"))
    overrides: list[Mapping[str, Any]] = [{}] * len(is_sliding)
    for key in by_layer.values:
        if not (key.isdecimal() and len(key) < 10 and int(key) < len(overrides)):
            config.reject("per_layer_config", f"an object whose keys are layers, from 0 to {len(overrides) - 1}")
        overrides[int(key)] = own = by_layer.section(key)
        if other := next((name for name in own if name not in _PER_LAYER_KEYS), None):
            name = f"per_layer_config.{key}.{other}"
            config.with_values({name: own[other]}).refuse(
                name, f"Layers may differ in {' and '.join(_PER_LAYER_KEYS)}."
            )
    return overrides


def _read_kv_sources(config: Config, is_sliding: Sequence[bool]) -> dict[int, int]:
    """Return, for each of the last layers that have only queries, the last layer of its type that has a KV cache."""
    first = len(is_sliding) - config.count("num_kv_shared_layers", 0, minimum=0)
    last_of_type = {is_sliding[layer]: layer for layer in range(first)}
    if len(last_of_type) < len(set(is_sliding)):
        config.reject("num_kv_shared_layers", "few enough to leave a layer of each type its own keys and values")
    return {layer: last_of_type[is_sliding[layer]] for layer in range(first, len(is_sliding))}
