"""The sizes in bytes from which backends estimate their video memory. Each covers all of a bundle's parts."""

import math
from dataclasses import replace
from functools import partial

from treespec.backends.masks import mask_specs
from treespec.backends.nvidia.buffers import buckets_for, host_tables
from treespec.backends.nvidia.cache_layout import CacheLayout
from treespec.backends.nvidia.kernel_support import is_looked_up_on_gpu
from treespec.backends.nvidia.state_layout import StateLayout
from treespec.bundle.schema import BYTES_PER_NUMBER, TARGET, FloatType, Manifest


def region_size(manifest: Manifest, cache_type: FloatType, capacity: int, has_rings: bool = False) -> int:
    """Return the size of one sequence's KV caches, recurrent state and logs."""
    return CacheLayout(manifest, capacity, cache_type, has_rings).size + StateLayout(manifest).size


def cache_and_logits_size(manifest: Manifest, cache_type: FloatType, capacity: int, has_rings: bool = False) -> float:
    """Return the size of one region and of the logits.

    The logits count twice. A library keeps a copy as scratch, and tuning treespec's kernel for the head needs one too.
    """
    logits = sum(buckets_for(manifest, part)[-1] * dims.vocab * 4 for part, dims in manifest.parts.items())
    return region_size(manifest, cache_type, capacity, has_rings) + 2 * logits


def stored_weights_size(manifest: Manifest) -> float:
    """Return the size of the tensors that treespec's kernels keep on the GPU.

    For a manifest that has no tensors, it is estimated from the dims.
    """
    if not manifest.tensors:
        has_own_head = {part: part == TARGET or manifest.head_of(part) != "head" for part in manifest.parts}
        counted = (dims if has_own_head[part] else replace(dims, vocab=0) for part, dims in manifest.parts.items())
        return sum(dims.matrices_size(manifest.precision) for dims in counted)
    embeddings = {table for part in manifest.parts for table in host_tables(manifest, part).values()}
    return sum(
        tensor.nbytes
        for name, tensor in manifest.tensors.items()
        if name not in embeddings or is_looked_up_on_gpu(name, manifest)
    )


def graph_weights_size(manifest: Manifest, int8_bytes: int = 1) -> float:
    """Return the size of the weights as a library holds them, with a copy for each graph that uses one."""
    dims, precision, drafter = manifest.shape, manifest.precision, manifest.block_drafter
    size = 0.0
    for part in manifest.parts:
        size += manifest.matrices_size(part) + (int8_bytes - 1) * _count_int8_weights(manifest, part)
    if drafter and drafter.correction == "gru":  # the beam search looks tokens up in a copy of the embedding
        size += dims.vocab * dims.hidden * max(BYTES_PER_NUMBER[precision], 1)
    return size


def _count_int8_weights(manifest: Manifest, part: str) -> float:
    """Count the int8 weights among those of `Manifest.matrices_size`."""
    if not manifest.tensors:
        size = partial(manifest.parts[part].matrices_size, manifest.precision)
        return size(int8_bytes=2) - size(int8_bytes=1)
    matrices = [*manifest.layer_matrices(part).values(), manifest.tensors[manifest.head_of(part)]]
    return sum(math.prod(matrix.shape) for matrix in matrices if matrix.encoding == "int8")


def standard_attention_size(manifest: Manifest, cache_type: FloatType, capacity: int) -> float:
    """Return the extra size of ONNX's attention: masks over the whole KV cache, and a copy of one layer's cache."""
    size, caches = 0, CacheLayout(manifest, capacity, cache_type, has_rings=False)
    for part, dims in manifest.parts.items():
        mask_rows = len(mask_specs(manifest, part)) * buckets_for(manifest, part)[-1] * dims.heads // dims.kv_heads
        largest = max((group.shape.tensor_size for group in caches.groups if group.part == part), default=0)
        size += mask_rows * caches.slots * caches.itemsize + 2 * largest
    return size
