"""The sizes in bytes from which backends estimate their video memory. Each covers a model and its block drafter."""

import math

from treespec.backends.nvidia.buffers import buckets_for, cache_shape
from treespec.backends.nvidia.kernel_support import is_looked_up_on_gpu
from treespec.bundle.schema import BYTES_PER_NUMBER, FloatType, Manifest
from treespec_trt.layout import MAX_BATCH_TOKENS


def cache_and_logits_size(manifest: Manifest, cache_type: FloatType, capacity: int) -> float:
    """Return the size of a graph's KV caches and logits. The logits count twice: as output and as scratch."""
    all_dims = manifest.parts.values()
    return sum(
        cache_shape(dims, capacity, cache_type).size + 2 * MAX_BATCH_TOKENS * dims.vocab * 4 for dims in all_dims
    )


def kernel_buffers_size(manifest: Manifest, capacity: int) -> float:
    """Return the size of the KV caches and logits of treespec's kernels.

    The logits count twice, since tuning the output head's kernel needs a copy of them.
    """
    caches = sum(cache_shape(dims, capacity, "fp16").size for dims in manifest.parts.values())
    return caches + 2 * buckets_for(manifest)[-1] * manifest.shape.vocab * 4


def stored_weights_size(manifest: Manifest) -> float:
    """Return the size of the tensors that treespec's kernels keep on the GPU.

    Before the export has written any tensors, it is estimated from the dims.
    """
    if not manifest.tensors:
        return sum(dims.matrices_size(manifest.precision) for dims in manifest.parts.values())
    embeddings = {manifest.embedding, *([manifest.block_drafter.embedding] if manifest.block_drafter else [])}
    return sum(
        math.prod(tensor.shape) * (BYTES_PER_NUMBER[tensor.encoding] + (2 / tensor.block if tensor.block else 0))
        for name, tensor in manifest.tensors.items()
        if name not in embeddings or is_looked_up_on_gpu(name, manifest)
    )


def graph_weights_size(manifest: Manifest, int8_bytes: int = 1) -> float:
    """Return the size of the weights as a library holds them, with a copy for each graph that uses one."""
    dims, precision, drafter = manifest.shape, manifest.precision, manifest.block_drafter
    size = sum(each.matrices_size(precision, int8_bytes) for each in manifest.parts.values())
    if drafter and drafter.correction == "gru":  # the beam search looks tokens up in a copy of the embedding
        size += dims.vocab * dims.hidden * max(BYTES_PER_NUMBER[precision], 1)
    return size


def standard_attention_size(manifest: Manifest, cache_type: FloatType, capacity: int) -> float:
    """Return the extra size of ONNX's attention: a mask over the whole KV cache, and a copy of one layer's cache."""
    size = 0
    for dims in manifest.parts.values():
        cache = cache_shape(dims, capacity, cache_type)
        size += MAX_BATCH_TOKENS * dims.heads // dims.kv_heads * cache.slots * cache.itemsize + 2 * cache.tensor_size
    return size
