"""The sizes in bytes from which backends estimate their video memory. Each covers a model and its block drafter."""

import math

from treespec.backends.nvidia.buffers import buckets_for, cache_shape
from treespec.backends.nvidia.kernel_support import is_looked_up_on_card
from treespec.bundle.manifest import BYTES_PER_NUMBER, FloatType, Manifest
from treespec_trt.layout import MAX_BATCH_TOKENS


def cache_and_logits_size(manifest: Manifest, cache_type: FloatType, capacity: int) -> float:
    """The logits count twice: as the output, and as scratch."""
    shapes = manifest.parts.values()
    return sum(
        cache_shape(shape, capacity, cache_type).size + 2 * MAX_BATCH_TOKENS * shape.vocab * 4 for shape in shapes
    )


def kernel_buffers_size(manifest: Manifest, capacity: int) -> float:
    """The caches and logits of treespec's kernels. The logits count twice, since timing the head needs a copy."""
    caches = sum(cache_shape(shape, capacity, "fp16").size for shape in manifest.parts.values())
    return caches + 2 * buckets_for(manifest)[-1] * manifest.shape.vocab * 4


def stored_weights_size(manifest: Manifest) -> float:
    """The tensors that treespec's kernels keep on the card. Before export has written any, it goes by the shapes."""
    if not manifest.tensors:
        return sum(shape.matrices_size(manifest.precision) for shape in manifest.parts.values())
    embeddings = {manifest.embedding, *([manifest.block_drafter.embedding] if manifest.block_drafter else [])}
    return sum(
        math.prod(tensor.shape) * (BYTES_PER_NUMBER[tensor.encoding] + (2 / tensor.block if tensor.block else 0))
        for name, tensor in manifest.tensors.items()
        if name not in embeddings or is_looked_up_on_card(name, manifest)
    )


def graph_weights_size(manifest: Manifest, int8_bytes: int = 1) -> float:
    """The weights as a library holds them, with a copy for each graph that uses one."""
    shape, precision, drafter = manifest.shape, manifest.precision, manifest.block_drafter
    size = sum(each.matrices_size(precision, int8_bytes) for each in manifest.parts.values())
    if drafter and drafter.correction == "gru":  # the search looks tokens up in a copy of the embedding
        size += shape.vocab * shape.hidden * max(BYTES_PER_NUMBER[precision], 1)
    return size


def standard_attention_size(manifest: Manifest, cache_type: FloatType, capacity: int) -> float:
    """ONNX's attention takes a mask over the whole cache, and copies one layer's keys and values."""
    size = 0
    for shape in manifest.parts.values():
        cache = cache_shape(shape, capacity, cache_type)
        size += MAX_BATCH_TOKENS * shape.heads // shape.kv_heads * cache.slots * cache.itemsize + 2 * cache.tensor_size
    return size
