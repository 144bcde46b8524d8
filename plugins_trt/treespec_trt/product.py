"""Launching kernels/product.cu, and for unquantised matrices kernels/float_product.cu."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from treespec_trt.driver import Launch, blocks_for
from treespec_trt.operation import Call, Tensor
from treespec_trt.packing import BLOCK, PANEL

GROUP_ROWS = 8  # that one instruction of the tensor cores takes

_THREADS = 256
_FLOAT_THREADS = 64  # few, so that a router's hundred outputs spread over the whole GPU
MOST_FLOAT_OUTPUTS = 65_535 * _FLOAT_THREADS // 16  # that a grid has room for, with two for each warp
_GATES = {"": 0, "silu": 1, "gelu": 2}


class Tile(NamedTuple):
    """What one thread block computes. It changes the speed, and no bit of the result."""

    outputs: int
    rows: int
    ahead: int  # blocks of int4 weights that a warp has in flight
    resident: int  # thread blocks that fit a multiprocessor's registers together

    def defines(self) -> dict[str, object]:
        sizes = {"PANELS": self.outputs // PANEL, "GROUPS": self.rows // GROUP_ROWS}
        return {**sizes, "AHEAD": self.ahead, "RESIDENT": self.resident}


TILES = {
    f"{tile.outputs}x{tile.rows}": tile
    for tile in (Tile(16, 8, 4, 3), Tile(32, 8, 4, 2), Tile(32, 16, 2, 2), Tile(32, 32, 1, 2), Tile(64, 32, 2, 1))
}


def tiles_for(rows: int) -> list[str]:
    """Return the tiles that are worth timing for this many rows. The first serves until they have been timed."""
    if rows < 16:
        return ["16x8", "32x8"]
    return ["32x16", "32x8"] if rows < 32 else ["32x32", "64x32", "32x16"]


@dataclass(frozen=True)
class Product:
    """Multiply `quantized` activations by the packed matrix `first`, and by `second` beside it if there is one.

    It adds `bias` if that is given. With `first_scored`, the results of earlier rows may be left unwritten.
    A plain fp32 matrix, with `bits` of 32, takes the floats of `input` instead, and has no second one.
    """

    inputs: int
    widths: tuple[int, ...]  # the outputs of each matrix
    bits: tuple[int, ...]  # of each matrix
    gate: str = ""  # "silu" or "gelu" if the matrix's rows are a gate's and an up projection's, in turns
    cap: float = 0.0  # results become cap * tanh(result / cap); 0 is none

    @property
    def width(self) -> int:
        """The results in a row."""
        return sum(self.widths) // (2 if self.gate else 1)

    def outputs(self) -> dict[str, Tensor]:
        return {"results": Tensor.rows_of(self.width)}

    @property
    def is_quantized(self) -> bool:
        return self.bits != (32,)

    def tuning_key(self, rows: int) -> str:
        """Name all that decides which tile is fastest."""
        matrices = "+".join(f"{width}xint{bits}" for width, bits in zip(self.widths, self.bits, strict=True))
        return f"{rows} x {self.inputs} -> {matrices}"

    def launches(self, call: Call) -> Iterator[Launch]:
        tile = TILES[call.device.tiles.get(self.tuning_key(call.rows)) or tiles_for(call.rows)[0]]
        yield self.launch(call, tile)

    def launch(self, call: Call, tile: Tile, expert_groups: int = 0, reads_choices: bool = False) -> Launch:
        """With `expert_groups`, the call has that many of them, and `first` stacks the experts' matrices."""
        options = [_GATES[self.gate], int(reads_choices), float(self.cap)]
        if not self.is_quantized:  # it has one tile of its own
            return call.device.kernel("float_product.cu", {}, "float_product", _FLOAT_THREADS).launch(
                (
                    expert_groups or blocks_for(call.rows, GROUP_ROWS),
                    blocks_for(self.widths[0], _FLOAT_THREADS // 16),
                    1,
                ),
                call.at("input", "first", "bias", "expert_groups", "results"),
                [call.rows, self.inputs, self.widths[0], *options],
            )
        if tile.rows > GROUP_ROWS and (expert_groups or call.rows < tile.rows):
            raise ValueError(f"a tile of {tile.rows} rows cannot serve {call.rows} rows, or experts")
        columns = sum(blocks_for(width, tile.outputs) for width in self.widths)
        first, second, *_ = *zip(self.widths, self.bits, strict=True), (0, 0)
        return call.device.kernel("product.cu", tile.defines(), "product", _THREADS).launch(
            (expert_groups or blocks_for(call.rows, tile.rows), columns, 1),
            call.at("quantized", "first", "second", "bias", "expert_groups", "first_scored", "results"),
            [call.rows, self.inputs // BLOCK, *first, *second, *options],
        )
