"""The sizes of the layouts in kernels/quantized.cuh, and the launches of kernels/packing.cu."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum

from treespec_trt.driver import Device, Launch, blocks_for
from treespec_trt.operation import Call, Tensor

BLOCK = 64  # inputs that are packed together, and activations that share a scale
PANEL = 16  # outputs that are packed together

# A matrix is padded with zeros to a multiple of this many outputs, so that no tile reads past its end.
_WIDEST_TILE = 64
_THREADS = 128
_BLOCK_32, _MINIMA, _FLOATS = 64, 128, 256


class Format(IntEnum):
    """How a matrix is encoded. The value, which programs store, is its number of bits plus flags."""

    INT4 = 4  # signed integers, with a scale for every 64 inputs
    INT4_BLOCK_32 = 4 | _BLOCK_32  # with one for every 32
    INT4_MINIMA = 4 | _MINIMA  # unsigned integers, with a minimum beside each scale
    INT4_BLOCK_32_MINIMA = 4 | _BLOCK_32 | _MINIMA
    MXFP4 = 4 | _BLOCK_32 | _FLOATS  # four-bit floats, with a power of two in one byte for every 32 inputs
    INT8 = 8  # with one scale for each output
    FP32 = 32  # not packed

    @classmethod
    def of(cls, bits: int, block: int | None, has_minima: bool) -> "Format":
        return cls(bits | _BLOCK_32 * (block == 32) | _MINIMA * has_minima)

    @property
    def bits(self) -> int:
        return self & (_BLOCK_32 - 1)

    @property
    def has_minima(self) -> bool:
        return bool(self & _MINIMA)

    def scales(self, inputs: int) -> int:
        """Count the scales of one output of a packed matrix."""
        return inputs // (32 if self & _BLOCK_32 else BLOCK) if self.bits == 4 else 1

    def coefficients(self, inputs: int) -> int:
        """Count its scales and minima together."""
        return self.scales(inputs) * (2 if self.has_minima else 1)


INT4_FORMATS = tuple(each for each in Format if each.bits == 4 and each is not Format.MXFP4)


def packed_size(outputs: int, inputs: int, encoding: Format) -> int:
    """Return the bytes of a packed matrix."""
    coefficient_lines = blocks_for(PANEL * encoding.coefficients(inputs) * (1 if encoding is Format.MXFP4 else 2), 128)
    panels = blocks_for(outputs, _WIDEST_TILE) * _WIDEST_TILE // PANEL
    return panels * (PANEL * inputs * encoding.bits // 8 + 128 * coefficient_lines)


def quantized_rows(width: int) -> Tensor:
    """Return the type of int8 activations with their scales.

    The shape gives only the right size. In memory, the data is ordered by block and then by token.
    """
    return Tensor.rows_of(width // 4 + width // BLOCK, "int32")


def floats_and_quantized(width: int) -> dict[str, Tensor]:
    """Return the outputs of a kernel that can give its `results` also as `quantized`, if their width allows that."""
    return {"results": Tensor.rows_of(width)} | ({} if width % BLOCK else {"quantized": quantized_rows(width)})


def repack(
    device: Device, stored: Sequence[int], packed: int, shape: tuple[int, int], encoding: Format, outputs: range
) -> Launch:
    """Return the launch that packs rows of a bundle's matrix into the given `outputs` of a packed matrix.

    `stored` has the addresses of the rows' integers, scales and any minima, and `shape` is their number and width.
    `packed` must start as zeros.
    """
    integers, scales, minima = stored if encoding.has_minima else (*stored, 0)
    count, blocks = shape[0], shape[1] // BLOCK
    return device.kernel("packing.cu", {}, "repack", _THREADS).launch(
        (blocks_for(count * blocks, _THREADS), 1, 1),
        [integers, scales, minima, packed],
        [count, blocks, int(encoding), outputs.start, outputs.step],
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
