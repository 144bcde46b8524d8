"""Checking that a manifest's values are in range and agree with each other."""

import math

from treespec.bundle.schema import CORRECTION_TENSORS, DRAFTER, MAX_BLOCK_ROWS, BlockDrafter, Manifest, ModelDims
from treespec.core.layers import LayerSpec, find_invalid_field


def validate_manifest(manifest: Manifest) -> None:
    """Raise a ValueError that names the first field whose value is impossible."""
    dims, text, embedding = manifest.shape, manifest.text, manifest.tensors.get(manifest.embedding)
    counts = {**dims.counts(), "longest_token": text.longest_token, "token_count": text.token_count}
    counts |= {"max_context": manifest.max_context - 1, "default_context": manifest.default_context - 1}
    for name, count in {**counts, "window": 1 if manifest.window is None else manifest.window}.items():
        if count < 1:
            raise ValueError(f"{name} is too small")
    if not embedding or embedding.shape != [dims.vocab, dims.hidden] or embedding.encoding == "int4":
        raise ValueError("the embedding does not fit the shape")
    if manifest.diffusion and not all(0 <= token < text.token_count for token in vars(manifest.diffusion).values()):
        raise ValueError("a token of diffusion is out of range")
    if manifest.gpu and not 0 <= manifest.gpu.rounding < math.inf:
        raise ValueError("gpu.rounding is out of range")
    if manifest.gpu and not 0 <= (manifest.gpu.int8_rounding or 0) < math.inf:
        raise ValueError("gpu.int8_rounding is out of range")
    if not 0 < manifest.embedding_scale < math.inf:
        raise ValueError("embedding_scale is out of range")
    if not 0 <= manifest.logit_softcap < math.inf:
        raise ValueError("logit_softcap is out of range")
    if manifest.layers is not None:
        _check_layers("layers", manifest.layers, dims, manifest.window)
    for name in manifest.native_matrices or ():
        stored = manifest.tensors.get(name)
        if not stored or len(stored.shape) != 2 or min(*stored.shape, stored.block or 0, stored.scales_offset or 0) < 1:
            raise ValueError(f"{name} is not a quantized matrix")
        if stored.block and (stored.block % 64 or stored.shape[1] % stored.block):
            raise ValueError(f"the block of {name} does not fit its shape")
    if manifest.block_drafter:
        _check_block_drafter(manifest.block_drafter, manifest)


def _check_block_drafter(drafter: BlockDrafter, manifest: Manifest) -> None:
    vocab, hidden = manifest.shape.vocab, manifest.shape.hidden
    if not 0 <= drafter.first_row < drafter.rows <= MAX_BLOCK_ROWS or min(drafter.shape.counts().values()) < 1:
        raise ValueError("the sizes of block_drafter are out of range")
    if not 0 <= drafter.mask_token < vocab:
        raise ValueError("block_drafter.mask_token is out of range")
    for name in (drafter.embedding, *(DRAFTER + name for name in CORRECTION_TENSORS[drafter.correction])):
        if name not in manifest.tensors or manifest.tensors[name].encoding == "int4":
            raise ValueError(f"the drafter has no usable {name}")
    if manifest.tensors[drafter.embedding].shape != [vocab, hidden]:
        raise ValueError("the drafter's embedding does not fit the shape")
    if (drafter.layers is None) != (manifest.layers is None):
        raise ValueError("layers and block_drafter.layers must both be present, or neither")
    if drafter.layers is not None:
        _check_layers("block_drafter.layers", drafter.layers, drafter.shape, window=None)


def _check_layers(key: str, layers: list[LayerSpec], dims: ModelDims, window: int | None) -> None:
    """Check each layer, and that it agrees with the dims and the window, which size the KV caches and masks."""
    mixture = dims.experts
    if len(layers) != dims.layers or sum(bool(layer.experts) for layer in layers) != (mixture.layers if mixture else 0):
        raise ValueError(f"{key} does not fit the shape")
    for index, layer in enumerate(layers):
        attention, experts = layer.attention, layer.experts
        sizes = [attention.heads, attention.kv_heads, attention.head_dim, layer.mlp.width if layer.mlp else 0]
        expected = [dims.heads, dims.kv_heads, dims.head_dim, dims.intermediate]
        if experts and mixture:
            sizes += [experts.count, experts.chosen, experts.width]
            expected[-1:] = [mixture.shared, mixture.count, mixture.chosen, mixture.width]
        if sizes != expected:
            raise ValueError(f"{key}[{index}] does not fit the shape")
        if name := find_invalid_field(layer):
            raise ValueError(f"{key}[{index}].{name} is out of range")
        if attention.window not in (0, window):
            raise ValueError(f"{key}[{index}].attention.window is not the model's window")
        if layer.norm_epsilon != layers[0].norm_epsilon:
            raise ValueError(f"{key}[{index}].norm_epsilon differs from the first layer's")
