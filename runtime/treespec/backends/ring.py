"""`Ring`: the part of a KV cache in which sliding layers keep only their latest slots."""

from typing import NamedTuple

from treespec.bundle.schema import TARGET, Manifest


class Ring(NamedTuple):
    """The sizes of a cache's rings, which are the same in all its sliding layers. Slot i lies at i % slots."""

    window: int
    slots: int
    token_bytes: int  # of one slot in all those layers together

    def window_start(self, length: int) -> int:
        """Return the first slot that must be in the ring for a text of this length to go on."""
        return max(length - self.window, 0)

    def pieces(self, start: int, end: int) -> list[tuple[int, int]]:
        """Return where a range of slots lies in the ring: one range, or two if it wraps."""
        assert 0 <= end - start <= self.slots
        first, count = start % self.slots, end - start
        beyond = first + count - self.slots
        return [(first, self.slots), (0, beyond)] if beyond > 0 else [(first, first + count)]


def find_ring(manifest: Manifest, capacity: int) -> Ring | None:
    """Return the ring of a model's fp16 cache, or None if it has no sliding layers or the ring would never wrap."""
    shapes = [shape for shape in manifest.kv_shapes(TARGET) if shape.ring] if manifest.window else []
    if not shapes or shapes[0].ring >= capacity:
        return None
    assert manifest.window and all(shape.ring == shapes[0].ring for shape in shapes)
    return Ring(manifest.window, shapes[0].ring, sum(4 * shape.kv_heads * shape.head_dim for shape in shapes))
