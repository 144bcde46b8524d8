"""Launching kernels/cache.cu on a device's own stream."""

from dataclasses import dataclass

from treespec_trt.driver import Device, blocks_for
from treespec_trt.layout import MAX_BATCH_TOKENS

_THREADS = 128


@dataclass(frozen=True)
class CacheShape:
    """One allocation holds every layer: [layers, keys and values, kv_heads, slots, head_dim]."""

    layers: int
    kv_heads: int
    slots: int  # even
    head_dim: int  # a multiple of 8
    itemsize: int  # 2 or 4

    @property
    def tensor_size(self) -> int:
        """The bytes of one layer's keys."""
        return self.kv_heads * self.slots * self.head_dim * self.itemsize

    @property
    def size(self) -> int:
        return 2 * self.layers * self.tensor_size


class CacheKernels:
    def __init__(self, shape: CacheShape, device: Device, reach: int = MAX_BATCH_TOKENS) -> None:
        defines = {} if reach == MAX_BATCH_TOKENS else {"REACH": reach}
        self._shape, self._stream = shape, device.stream
        self._compact = device.kernel("cache.cu", defines, "compact", _THREADS)
        self._expand_mask = device.kernel("cache.cu", defines, "expand_mask", _THREADS)

    def compact(self, cache: int, moves: int) -> None:
        """Carry out the moves in all layers."""
        shape = self._shape
        planes, chunks = 2 * shape.layers * shape.kv_heads, shape.head_dim * shape.itemsize // 16
        grid = (blocks_for(planes * chunks, _THREADS), 1, 1)
        self._compact(grid, [cache, moves], [planes, shape.slots, chunks], self._stream)

    def expand_mask(self, mask: int, layout: int, visible: int, rows: int, group: int, window: int) -> None:
        """Write [group * rows, slots] in the cache's type."""
        slots, is_fp16 = self._shape.slots, int(self._shape.itemsize == 2)
        grid = (blocks_for(slots // 2, _THREADS), rows, 1)
        self._expand_mask(grid, [mask, layout, visible], [rows, slots, group, window, is_fp16], self._stream)
