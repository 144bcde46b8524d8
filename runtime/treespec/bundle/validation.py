"""Checking that a manifest's values are in range and agree with each other."""

import math
from collections import Counter
from dataclasses import astuple

from treespec.bundle.layer_validation import validate_target_layers
from treespec.bundle.mtp_validation import check_mtp_head
from treespec.bundle.schema import (
    CORRECTION_TENSORS,
    DRAFT_TOKEN_IDS,
    DRAFTER,
    MAX_BLOCK_ROWS,
    TENSOR_ALIGNMENT,
    BlockDrafter,
    LayerGroup,
    Manifest,
    ModelDims,
    StoredTensor,
)
from treespec.core.layers import LayerSpec, find_invalid_field

_MAX_COUNT = 2**31 - 1  # graphs and kernels hold sizes and positions in int32
# The only blocks that are no multiple of 64, in a matrix whose width still is one.
_BLOCKS_OF_32 = (("int4", 32, 0), ("mxfp4", 32, 0))


def validate_manifest(manifest: Manifest) -> None:
    """Raise a ValueError that names the first field whose value is impossible."""
    dims, text, embedding = manifest.shape, manifest.text, manifest.tensors.get(manifest.embedding)
    counts = {**dims.counts(), "longest_token": text.longest_token, "token_count": text.token_count}
    counts |= {"max_context": manifest.max_context - 1, "default_context": manifest.default_context - 1}
    for name, count in {**counts, "window": 1 if manifest.window is None else manifest.window}.items():
        if count < 1:
            raise ValueError(f"{name} is too small")
        if count > _MAX_COUNT:
            raise ValueError(f"{name} is too large")
    if dims.experts and not (0 <= dims.experts.shared <= _MAX_COUNT and dims.experts.chosen <= dims.experts.count):
        raise ValueError("shape.experts is out of range")
    if text.token_count > dims.vocab:
        raise ValueError("token_count is larger than the vocabulary")
    if not all(0 <= token <= _MAX_COUNT for token in text.end_ids):
        raise ValueError("a token of end_ids is out of range")
    if not all(0 <= token < text.token_count for token in text.suppressed_ids or ()):
        raise ValueError("a token of suppressed_ids is out of range")
    weights = manifest.files.get("weights.bin")
    for name, tensor in manifest.tensors.items():
        _check_tensor(name, tensor, weights.size if weights else math.inf)
    if "head" in manifest.tensors and manifest.tensors["head"].minima_offset is not None:
        raise ValueError("the head cannot have minima")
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
        validate_target_layers(manifest, manifest.layers)
    elif dims.groups is not None or dims.per_layer_width:
        raise ValueError("layers is missing")
    for name in manifest.native_matrices or ():
        stored = manifest.tensors.get(name)
        if not stored or len(stored.shape) != 2 or min(*stored.shape, stored.block or 0, stored.scales_offset or 0) < 1:
            raise ValueError(f"{name} is not a quantized matrix")
        block = stored.block or 0
        if block % 64 and (stored.encoding, block, stored.shape[1] % 64) not in _BLOCKS_OF_32:
            raise ValueError(f"the block of {name} does not fit its shape")
    if manifest.block_drafter:
        _check_block_drafter(manifest.block_drafter, manifest)
    if mtp := manifest.mtp:
        window = max((layer.attention.window for layer in mtp.layers if layer.attention), default=0)
        if manifest.block_drafter or not all(0 < n <= _MAX_COUNT for n in [*mtp.shape.counts().values(), window or 1]):
            raise ValueError("mtp does not fit the model")
        _check_layers("mtp.layers", mtp.layers, mtp.shape, window)
        check_mtp_head(mtp, manifest)


def _check_tensor(name: str, stored: StoredTensor, file_size: float) -> None:
    """Check that a tensor's fields agree, and that it lies within the weights file."""
    if len(stored.shape) not in (1, 2) or not all(0 < size <= _MAX_COUNT for size in stored.shape):
        raise ValueError(f"the shape of {name} is out of range")
    is_quantized = stored.encoding in ("int4", "int8", "mxfp4")
    if not is_quantized == (stored.block is not None) == (stored.scales_offset is not None):
        raise ValueError(f"the encoding of {name} does not fit its scales")
    if stored.encoding == "mxfp4" and not (stored.block == 32 and name.endswith((".experts.gate_up", ".experts.down"))):
        raise ValueError(f"{name} cannot be mxfp4, which is for experts, in blocks of 32")
    if stored.minima_offset is not None and stored.encoding != "int4":
        raise ValueError(f"the encoding of {name} does not fit its minima")
    if stored.block is not None and (len(stored.shape) != 2 or stored.block < 1 or stored.shape[1] % stored.block):
        raise ValueError(f"the block of {name} does not fit its shape")
    if not all(0 <= start < end <= file_size for start, end in stored.extents):
        raise ValueError(f"{name} does not lie within the weights file")


def validate_layout(manifest: Manifest, size: int) -> None:
    """Raise a ValueError unless the tensors fill a weights file of `size` bytes, one after another.

    In a manifest without checksums, this is how a changed offset, shape or encoding is noticed.
    """
    extents = []
    for name, stored in manifest.tensors.items():
        whole = manifest.tensors.get(name.replace(".kv", ".qkv")) if ".kv" in name else None
        if whole is None:
            extents += [(*extent, name) for extent in stored.extents]
        elif [end for _, end in stored.extents] != [end for _, end in whole.extents]:
            raise ValueError(f"{name} is not the last rows of its qkv")
    filled, last = 0, ""
    for start, end, name in sorted(extents):
        if start != filled + -filled % TENSOR_ALIGNMENT:
            raise ValueError(f"{name} does not begin where {last or 'the weights file'} {'ends' if last else 'does'}")
        filled, last = end, name
    if filled != size:
        raise ValueError(f"{last} does not end where the weights file does")


def _check_block_drafter(drafter: BlockDrafter, manifest: Manifest) -> None:
    vocab, hidden = manifest.shape.vocab, manifest.shape.hidden
    are_sizes_valid = all(0 < count <= _MAX_COUNT for count in drafter.shape.counts().values())
    if not are_sizes_valid or not 0 <= drafter.first_row < drafter.rows <= MAX_BLOCK_ROWS:
        raise ValueError("the sizes of block_drafter are out of range")
    if not 0 <= drafter.mask_token < vocab:
        raise ValueError("block_drafter.mask_token is out of range")
    for name in (drafter.embedding, *(DRAFTER + name for name in CORRECTION_TENSORS[drafter.correction])):
        if name not in manifest.tensors or manifest.tensors[name].encoding == "int4":
            raise ValueError(f"the drafter has no usable {name}")
    if manifest.tensors[drafter.embedding].shape != [vocab, hidden]:
        raise ValueError("the drafter's embedding does not fit the shape")
    _check_block_inputs_and_head(drafter, manifest)
    if drafter.correction != "none":
        tables = (manifest.tensors[name] for name in (drafter.correction_table, f"{DRAFTER}readout"))
        if any(table.shape[:-1] != [vocab] for table in tables):
            raise ValueError("a table of the drafter's correction head does not fit the shape")
    if (drafter.layers is None) != (manifest.layers is None):
        raise ValueError("layers and block_drafter.layers must both be present, or neither")
    if drafter.layers is not None:
        _check_layers("block_drafter.layers", drafter.layers, drafter.shape, drafter.window)


def _check_block_inputs_and_head(drafter: BlockDrafter, manifest: Manifest) -> None:
    dims, token_ids = manifest.shape, manifest.tensors.get(DRAFT_TOKEN_IDS)
    if not drafter.taps or not all(-1 <= tap < dims.layers for tap in drafter.taps):
        raise ValueError("block_drafter.taps does not fit the model")
    if drafter.taps_before_norm and drafter.taps[-1] != dims.layers - 1:
        raise ValueError("block_drafter.taps_before_norm does not fit its taps")
    if token_ids and (token_ids.encoding != "fp32" or len(token_ids.shape) != 1 or drafter.head != f"{DRAFTER}head"):
        raise ValueError(f"{DRAFT_TOKEN_IDS} does not fit block_drafter")
    head = manifest.tensors.get(drafter.head)
    if not head or head.shape != [token_ids.shape[0] if token_ids else dims.vocab, dims.hidden]:
        raise ValueError("the drafter's head does not fit the shape")
    for spec in (layer.attention for layer in drafter.layers or ()):
        if not spec or spec.kv_source is not None or spec.committed_only or spec.skips_first or spec.sinks:
            raise ValueError("block_drafter.layers has attention that no block drafter has")


def _group_of(layer: LayerSpec) -> tuple[int, ...]:
    """Return a layer's values for the fields of `LayerGroup` after the count, or nothing if no group can hold it."""
    mlp, attention = layer.mlp, layer.attention
    if not (mlp and attention):
        return ()
    return mlp.width, attention.kv_heads, attention.head_dim, attention.kv_source is not None


def _count_groups(groups: tuple[LayerGroup, ...]) -> Counter[tuple[int, ...]]:
    return sum((Counter({astuple(group)[1:]: group.count}) for group in groups), Counter[tuple[int, ...]]())


def _check_layers(key: str, layers: list[LayerSpec], dims: ModelDims, window: int | None) -> None:
    """Check each layer, and that it agrees with the dims and the window, which size the KV caches and masks."""
    mixture = dims.experts
    if len(layers) != dims.layers or sum(bool(layer.experts) for layer in layers) != (mixture.layers if mixture else 0):
        raise ValueError(f"{key} does not fit the shape")
    linear_specs = [layer.linear_attention for layer in layers if layer.linear_attention]
    if linear_specs != ([dims.linear.spec] * dims.linear.count if dims.linear else []):
        raise ValueError(f"{key} does not fit the shape")
    if dims.groups is not None and Counter(map(_group_of, layers)) != _count_groups(dims.groups):
        raise ValueError(f"{key} does not fit the shape's groups")
    for index, layer in enumerate(layers):
        attention, experts = layer.attention, layer.experts
        sizes, expected = [layer.per_layer_width], [dims.per_layer_width or 0]
        if experts and mixture:
            sizes += [experts.count, experts.chosen, experts.width]
            expected += [mixture.count, mixture.chosen, mixture.width]
        if attention:
            sizes, expected = [*sizes, attention.heads], [*expected, dims.heads]
        if dims.groups is None or index == 0:
            sizes += [layer.mlp.width if layer.mlp else 0]
            expected += [mixture.shared if experts and mixture else dims.intermediate]
            if attention:
                sizes += [attention.kv_heads, attention.head_dim]
                expected += [dims.kv_heads, dims.head_dim]
        if sizes != expected:
            raise ValueError(f"{key}[{index}] does not fit the shape")
        if name := find_invalid_field(layer):
            raise ValueError(f"{key}[{index}].{name} is out of range")
        if attention and attention.window not in (0, window):
            raise ValueError(f"{key}[{index}].attention.window is not the model's window")
        if layer.norm_epsilon != layers[0].norm_epsilon:
            raise ValueError(f"{key}[{index}].norm_epsilon differs from the first layer's")
