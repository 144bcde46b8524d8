"""Launches the kernels of kernels/cache.cu, which compact the KV cache and expand the attention mask."""

from dataclasses import dataclass

from treespec_trt.driver import Device, blocks_for
from treespec_trt.layout import MAX_BATCH_TOKENS

_THREADS = 128


@dataclass(frozen=True)
class CacheShape:
    """The shape of a KV cache in one allocation: [layers, keys or values, kv_heads, slots, head_dim]."""

    layers: int
    kv_heads: int
    slots: int  # an even number
    head_dim: int  # a multiple of 8
    itemsize: int  # 2 for fp16, or 4 for fp32

    @property
    def tensor_size(self) -> int:
        """The bytes of one layer's keys."""
        return self.kv_heads * self.slots * self.head_dim * self.itemsize

    @property
    def size(self) -> int:
        return 2 * self.layers * self.tensor_size


class CacheKernels:
    """The kernels for a KV cache of one shape. They run on the device's own stream."""

    def __init__(self, shape: CacheShape, device: Device, max_batch_tokens: int = MAX_BATCH_TOKENS) -> None:
        defines = {} if max_batch_tokens == MAX_BATCH_TOKENS else {"MAX_BATCH_TOKENS": max_batch_tokens}
        self._shape, self._stream = shape, device.stream
        self._compact = device.kernel("cache.cu", defines, "compact", _THREADS)
        self._expand_mask = device.kernel("cache.cu", defines, "expand_mask", _THREADS)

    def compact(self, cache: int, moves: int) -> None:
        """Move an accepted path's slots into place in all layers. `layout.write_moves` describes the moves."""
        shape = self._shape
        planes, chunks = 2 * shape.layers * shape.kv_heads, shape.head_dim * shape.itemsize // 16
        grid = (blocks_for(planes * chunks, _THREADS), 1, 1)
        self._compact(grid, [cache, moves], [planes, shape.slots, chunks], self._stream)

    def expand_mask(self, mask: int, layout: int, mask_bits: int, rows: int, group: int, window: int) -> None:
        """Write the additive attention mask, [group * rows, slots] in the cache's type, from its bits."""
        slots, is_fp16 = self._shape.slots, int(self._shape.itemsize == 2)
        grid = (blocks_for(slots // 2, _THREADS), rows, 1)
        self._expand_mask(grid, [mask, layout, mask_bits], [rows, slots, group, window, is_fp16], self._stream)
