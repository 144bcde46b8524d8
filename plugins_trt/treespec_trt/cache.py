"""Launches the kernels of kernels/cache.cu, which compact and copy the KV cache, and expand the attention mask."""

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
    ring: int = 0  # if not 0, slot i is stored at i % ring. `slots` is then at most this

    @property
    def planes(self) -> int:
        """The number of planes. A plane is the keys or the values of one KV head in one layer."""
        return 2 * self.layers * self.kv_heads

    @property
    def slot_size(self) -> int:
        """The bytes of one slot in one plane."""
        return self.head_dim * self.itemsize

    @property
    def tensor_size(self) -> int:
        """The bytes of one layer's keys."""
        return self.kv_heads * self.slots * self.slot_size

    @property
    def size(self) -> int:
        return 2 * self.layers * self.tensor_size


class CacheKernels:
    """The kernels for a KV cache of one shape. They run on the device's own stream."""

    def __init__(self, shape: CacheShape, device: Device, max_batch_tokens: int = MAX_BATCH_TOKENS) -> None:
        defines = {} if max_batch_tokens == MAX_BATCH_TOKENS else {"MAX_BATCH_TOKENS": max_batch_tokens}
        self._shape, self._stream = shape, device.stream
        self._compact = device.kernel("cache.cu", defines, "compact", _THREADS)
        self._copy_slots = device.kernel("cache.cu", defines, "copy_slots", _THREADS)
        self._expand_mask = device.kernel("cache.cu", defines, "expand_mask", _THREADS)

    def compact(self, cache: int, moves: int, spans: int = 0, sequences: int = 1) -> None:
        """Move each sequence's accepted path into place in all layers. `layout.write_moves` describes the moves."""
        shape, chunks = self._shape, self._shape.slot_size // 16
        grid = (blocks_for(shape.planes * chunks, _THREADS), sequences, 1)
        self._compact(grid, [cache, moves, spans], [shape.planes, shape.slots, chunks, shape.ring], self._stream)

    def copy_slots(self, destination: int, source: int, count: int) -> None:
        """Copy `count` slots in all layers. The addresses are those of each range's first slot in the first plane."""
        shape, chunks = self._shape, self._shape.slot_size // 16
        grid = (blocks_for(count * chunks, _THREADS), shape.planes, 1)
        self._copy_slots(grid, [destination, source], [shape.slots * chunks, count * chunks], self._stream)

    def expand_mask(
        self,
        mask: int,
        layout: int,
        mask_bits: int,
        rows: int,
        group: int,
        window: int,
        hides_later: bool = False,
        skips_first: bool = False,
        window_from_root: bool = False,
        committed_only: bool = False,
    ) -> None:
        """Write the additive attention mask, [group * rows, slots] in the cache's type, from its bits.

        Beyond what the bits hide, `hides_later` hides the slots after a token's own, and `skips_first` hides slot 0
        from all tokens but its own. `committed_only` hides all uncommitted slots. With `window_from_root`, all tokens
        have the first uncommitted position's window.
        """
        slots, is_fp16 = self._shape.slots, self._shape.itemsize == 2
        grid = (blocks_for(slots // 2, _THREADS), rows, 1)
        flags = map(int, (hides_later, skips_first, window_from_root, committed_only, is_fp16))
        self._expand_mask(grid, [mask, layout, mask_bits], [rows, slots, group, window, *flags], self._stream)
