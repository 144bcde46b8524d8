"""The sizes of the layouts in kernels/quantized.cuh, and the launches of kernels/packing.cu."""

from collections.abc import Iterator
from dataclasses import dataclass

from treespec_trt.driver import Device, Launch, blocks_for
from treespec_trt.operation import Call, Tensor

BLOCK = 64  # inputs that share a scale
PANEL = 16  # outputs that are packed together

# A matrix is padded with zeros to a multiple of this many outputs, so that no tile reads past its end.
_WIDEST_TILE = 64
_THREADS = 128


def packed_size(outputs: int, inputs: int, bits: int) -> int:
    """Return the bytes of a packed matrix."""
    blocks = inputs // BLOCK
    scale_lines = blocks_for(blocks if bits == 4 else 1, 4)
    panels = blocks_for(outputs, _WIDEST_TILE) * _WIDEST_TILE // PANEL
    return panels * (PANEL * inputs * bits // 8 + 128 * scale_lines)


def quantized_rows(width: int) -> Tensor:
    """Return the type of int8 activations with their scales.

    The shape gives only the right size. In memory, the data is ordered by block and then by token.
    """
    return Tensor.rows_of(width // 4 + width // BLOCK, "int32")


def floats_and_quantized(width: int) -> dict[str, Tensor]:
    """Return the outputs of a kernel that can give its `results` also as `quantized`, if their width allows that."""
    return {"results": Tensor.rows_of(width)} | ({} if width % BLOCK else {"quantized": quantized_rows(width)})


def repack(
    device: Device, integers: int, scales: int, packed: int, shape: tuple[int, int], bits: int, outputs: range
) -> Launch:
    """Return the launch that packs rows of a bundle's matrix into the given `outputs` of a packed matrix.

    `integers` and `scales` hold the rows, and `shape` is their number and width. `packed` must start as zeros.
    """
    count, blocks = shape[0], shape[1] // BLOCK
    return device.kernel("packing.cu", {}, "repack", _THREADS).launch(
        (blocks_for(count * blocks, _THREADS), 1, 1),
        [integers, scales, packed],
        [count, blocks, bits, outputs.start, outputs.step],
    )


@dataclass(frozen=True)
class Embed:
    """Look up the embeddings of `tokens` in `table`, and multiply them by `scale`."""

    vocab: int
    width: int
    bits: int  # 8 for a packed table, and 32 for an fp32 one
    scale: float = 1.0

    def outputs(self) -> dict[str, Tensor]:
        return {"embeddings": Tensor.rows_of(self.width)}

    def launches(self, call: Call) -> Iterator[Launch]:
        yield call.device.kernel("packing.cu", {}, "embed", _THREADS).launch(
            (call.rows, blocks_for(self.width, _THREADS), 1),
            call.at("tokens", "table", "embeddings"),
            [self.bits, self.vocab, self.width, float(self.scale)],
        )
