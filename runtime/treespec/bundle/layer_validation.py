"""Checking what the kernels take on trust about a model's layers: their shared caches and their small tensors."""

from treespec.bundle.schema import PER_LAYER_EMBEDDING, Manifest
from treespec.core.layers import AttentionSpec, LayerSpec


def validate_target_layers(manifest: Manifest, layers: list[LayerSpec]) -> None:
    """Raise a ValueError that names the first impossible field or tensor. The layers must fit the manifest's shape."""
    dims = manifest.shape
    for index, layer in enumerate(layers):
        if name := _find_unusable_field(layer, layers[:index], has_groups=dims.groups is not None):
            raise ValueError(f"layers[{index}].{name} does not fit the model")
        for name, size in _list_vectors(layer, dims.hidden).items():
            _require_tensor(manifest, f"layers.{index}.{name}", [size], "fp32")
    if width := dims.per_layer_width:
        _require_tensor(manifest, PER_LAYER_EMBEDDING, [dims.vocab, dims.layers * width], "int8", "fp16", "fp32")
        _require_tensor(manifest, "per_layer_projection", [dims.layers * width, dims.hidden])
        _require_tensor(manifest, "per_layer_norm", [width], "fp32")


def _find_unusable_field(layer: LayerSpec, earlier: list[LayerSpec], has_groups: bool) -> str | None:
    valid = {"per_layer_width": layer.post_norms or not layer.per_layer_width}
    if experts := layer.experts:
        valid["experts.own_norms"] = not experts.own_norms or bool(layer.mlp and not experts.shared_gate)
    if attention := layer.attention:
        valid |= {
            "attention.kv_heads": attention.heads % attention.kv_heads == 0,
            "attention.kv_source": attention.kv_source is None or (has_groups and _can_share(attention, earlier)),
            "attention.committed_only": not attention.committed_only,  # only drafters have these two
            "attention.window_from_root": not attention.window_from_root,
        }
    return next((name for name, is_valid in valid.items() if not is_valid), None)


def _can_share(attention: AttentionSpec, earlier: list[LayerSpec]) -> bool:
    """Tell whether `kv_source` names one of the `earlier` layers, which has the very cache that this one would."""
    source = next((layer.attention for index, layer in enumerate(earlier) if index == attention.kv_source), None)
    if source is None or source.kv_source is not None:
        return False
    return all(getattr(source, key) == getattr(attention, key) for key in ("kv_heads", "head_dim", "window", "causal"))


def _list_vectors(layer: LayerSpec, hidden: int) -> dict[str, int]:
    """Return the sizes of the vectors that a layer's optional fields call for."""
    sizes = {"scalar": 1} if layer.has_scalar else {}
    if layer.per_layer_width:
        sizes["after_per_layer_norm"] = hidden
    if layer.attention and layer.attention.sinks:
        sizes["sinks"] = layer.attention.heads
    if (experts := layer.experts) and experts.has_biases:
        sizes["router.bias"] = experts.count
        sizes["experts.gate_up.bias"] = experts.count * 2 * experts.width
        sizes["experts.down.bias"] = experts.count * hidden
    if experts and experts.own_norms:
        sizes |= dict.fromkeys(("router_norm", "experts_norm", "after_experts_norm", "after_dense_norm"), hidden)
        sizes["expert_scales"] = experts.count
    return sizes


def _require_tensor(manifest: Manifest, name: str, shape: list[int], *encodings: str) -> None:
    stored = manifest.tensors.get(name)
    if not stored or stored.shape != shape or (encodings and stored.encoding not in encodings):
        raise ValueError(f"{name} is missing, or does not fit its layer")
