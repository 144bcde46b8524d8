"""The packed weights and quantised activations of kernels/quantized.cuh: their sizes, and the kernels of packing.cu."""

from collections.abc import Iterator
from dataclasses import dataclass

from treespec_trt.driver import Device, Launch, blocks_for
from treespec_trt.operation import Call, Tensor

BLOCK = 64  # inputs that share a scale
PANEL = 16  # outputs that are packed together

_WIDEST_TILE = 64  # outputs. A matrix is padded with zeros to a multiple, so that no tile reads past its end
_THREADS = 128


def packed_size(outputs: int, inputs: int, bits: int) -> int:
    """Return the bytes of a packed matrix."""
    blocks = inputs // BLOCK
    scale_lines = blocks_for(blocks if bits == 4 else 1, 4)
    panels = blocks_for(outputs, _WIDEST_TILE) * _WIDEST_TILE // PANEL
    return panels * (PANEL * inputs * bits // 8 + 128 * scale_lines)


def quantized_rows(width: int) -> Tensor:
    """Describe int8 activations with their scales. Only the size is by rows: the contents lie block by block."""
    return Tensor.rows_of(width // 4 + width // BLOCK, "int32")


def repack(
    device: Device, integers: int, scales: int, packed: int, shape: tuple[int, int], bits: int, outputs: range
) -> Launch:
    """Pack rows of the bundle's layout, of this `shape`, as these `outputs` of a matrix that began as zeros."""
    count, blocks = shape[0], shape[1] // BLOCK
    return device.kernel("packing.cu", {}, "repack", _THREADS).launch(
        (blocks_for(count * blocks, _THREADS), 1, 1),
        [integers, scales, packed],
        [count, blocks, bits, outputs.start, outputs.step],
    )


@dataclass(frozen=True)
class Embed:
    """Look `tokens` up in a `table`, and scale them."""

    vocab: int
    width: int
    bits: int  # 8 for a packed table, and 32 for a plain one
    scale: float = 1.0

    def outputs(self) -> dict[str, Tensor]:
        return {"embeddings": Tensor.rows_of(self.width)}

    def launches(self, call: Call) -> Iterator[Launch]:
        yield call.device.kernel("packing.cu", {}, "embed", _THREADS).launch(
            (call.rows, blocks_for(self.width, _THREADS), 1),
            call.at("tokens", "table", "embeddings"),
            [self.bits, self.vocab, self.width, float(self.scale)],
        )
