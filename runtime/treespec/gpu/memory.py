"""Whether a model will fit, worked out before anything slow begins."""

import psutil

from treespec.backends.buffers import SPARE_SLOTS, cache_shape
from treespec.bundle import BYTES_PER_NUMBER, BlockDrafter, FloatType, Shape
from treespec.errors import TreespecError
from treespec.gpu.card import Card
from treespec_trt.layout import REACH

_OVERHEAD = 600e6  # an allowance for the CUDA context, the libraries' kernels and activations
_CUDA_EXPANSION = 450e6  # ONNX Runtime dequantises matrices for wide passes; it allocated this for Qwen3-4B's
_BUILD_FACTOR = 5.5  # a build's peak RAM over the weights' size


def video_memory(
    backend: str,
    shape: Shape,
    precision: str,
    cache_type: FloatType,
    capacity: int,
    drafter: BlockDrafter | None = None,
) -> float:
    """An estimate in bytes, beyond what any process takes."""
    if drafter:
        # The tree builder looks tokens up in a copy of the embedding.
        embedding = shape.vocab * shape.hidden * max(BYTES_PER_NUMBER[precision], 1) * (drafter.correction == "gru")
        graphs = (video_memory(backend, each, precision, cache_type, capacity) for each in (shape, drafter.shape))
        return embedding + sum(graphs)
    cache = cache_shape(shape, capacity, cache_type)
    logits = 2 * REACH * shape.vocab * 4  # the output, and as much scratch
    # Standard attention takes a mask over the whole cache, and copies one layer's keys and values.
    mask = REACH * shape.heads // shape.kv_heads * cache.slots * cache.itemsize
    attention = 0 if backend == "tensorrt" else mask + 2 * cache.tensor_size
    # TensorRT multiplies by int4 weights as they are, but not by int8 ones.
    weights = shape.matrices_size(precision, int8_bytes=2 if backend == "tensorrt" else 1)
    expanded = _CUDA_EXPANSION if backend == "cuda" and precision.startswith("int") else 0
    return weights + expanded + cache.size + logits + attention


def video_shortage(
    backend: str,
    shape: Shape,
    precision: str,
    cache_type: FloatType,
    capacity: int,
    card: Card,
    drafter: BlockDrafter | None = None,
) -> str | None:
    """If the card's free memory is too little, sentences that say so and name a context that would fit."""

    def needed(context: int) -> float:
        return _OVERHEAD + video_memory(backend, shape, precision, cache_type, context, drafter)

    if needed(capacity) <= card.free_memory:
        return None
    smallest, per_step = needed(REACH), needed(REACH + SPARE_SLOTS) - needed(REACH)
    fitting = REACH + int((card.free_memory - smallest) // per_step) * SPARE_SLOTS
    remedy = (
        f"--context {fitting} would fit" if fitting >= REACH else "No context fits; use a smaller model or precision"
    )
    return (
        f"With a context of {capacity}, the weights and cache need about {needed(capacity) / 1e9:.1f} GB of video "
        f"memory, and the {card.name} has {card.free_memory / 1e9:.1f} GB free. {remedy}."
    )


def require_memory_to_build(shape: Shape, precision: str) -> None:
    needed = _BUILD_FACTOR * shape.matrices_size(precision)
    free = psutil.virtual_memory().available + psutil.swap_memory().free
    if needed > free:
        raise TreespecError(
            f"Building the engine takes about {needed / 1e9:.1f} GB of RAM, and {free / 1e9:.1f} GB are free, swap "
            "included. Close other programs, add swap, or use the cuda backend, which builds nothing."
        )
