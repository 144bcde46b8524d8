"""The matmul operation, which launches kernels/matmul.cu, or kernels/float_matmul.cu for an fp32 matrix.

Bundles store this operation under the name `Product`. A row of the activations is a token.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from treespec_trt.driver import Launch, blocks_for
from treespec_trt.operation import Call, Tensor
from treespec_trt.packing import BLOCK, PANEL, Format

GROUP_ROWS = 8  # the rows that one tensor core instruction takes

_THREADS = 256
_FLOAT_THREADS = 64  # few, so that a router's hundred or so outputs spread over the whole GPU
# The fp32 kernel computes two outputs in each warp, and a grid's second dimension is limited to 65,535.
MAX_FLOAT_OUTPUTS = 65_535 * _FLOAT_THREADS // 16
_GATES = {"": 0, "silu": 1, "gelu": 2, "swiglu_oai": 3}


class Tile(NamedTuple):
    """The share of a matmul that one thread block computes. It affects the speed, but no bit of the result."""

    outputs: int
    rows: int
    ahead: int  # blocks of int4 weights that a warp is loading at a time
    resident: int  # thread blocks that fit in a multiprocessor's registers together
    is_general: bool = False  # whether its kernel also has the formats with blocks of 32 and with minima
    is_mxfp4: bool = False  # whether it has that format instead of any other

    def defines(self) -> dict[str, object]:
        sizes = {"PANELS": self.outputs // PANEL, "GROUPS": self.rows // GROUP_ROWS}
        formats = {"GENERAL": int(self.is_general), "ONLY_MXFP4": int(self.is_mxfp4)}
        return {**sizes, "AHEAD": self.ahead, "RESIDENT": self.resident, **formats}


def _by_name(*tiles: Tile) -> dict[str, Tile]:
    return {f"{tile.outputs}x{tile.rows}": tile for tile in tiles}


TILES = _by_name(Tile(16, 8, 4, 3), Tile(32, 8, 4, 2), Tile(32, 16, 2, 2), Tile(32, 32, 1, 2), Tile(64, 32, 2, 1))
# Blocks of 32 and minima take more registers, which the tiles above would spill.
GENERAL_TILES = _by_name(
    Tile(16, 8, 4, 2, True), Tile(32, 8, 3, 2, True), Tile(32, 16, 1, 2, True), Tile(32, 32, 3, 1, True)
)
MXFP4_TILES = _by_name(Tile(16, 8, 4, 3, is_mxfp4=True), Tile(32, 8, 4, 2, is_mxfp4=True))  # those that experts use


def tiles_of(formats: Collection[Format]) -> dict[str, Tile]:
    """Return the tiles that can multiply by matrices of these formats, by name."""
    if Format.MXFP4 in formats:
        return MXFP4_TILES
    return GENERAL_TILES if any(each.coefficients(BLOCK) > 1 for each in formats) else TILES


def skipped_words(outputs: int) -> int:
    """Return the size of a `Product`'s input `skipped`, which has one bit for each panel of outputs."""
    return blocks_for(outputs, 32 * PANEL)


@dataclass(frozen=True)
class Product:
    """A matmul of `quantized` activations with the packed matrix `first`, and with `second` if there is one.

    The two matrices' results are concatenated, and `bias` is added if it is given. `first_scored` is the first row
    whose result is needed, and earlier rows may be left unwritten. For a lone packed matrix, `skipped` marks the panels
    whose results are not needed, and each of those may be given as -1e30. With `bits` of (32,), `first` is a plain fp32
    matrix, the activations are the floats of `input`, and there is no `second`.
    """

    inputs: int
    widths: tuple[int, ...]  # the number of outputs of each matrix
    bits: tuple[int, ...]  # each matrix's `Format`
    gate: str = ""  # the activation, if the matrix interleaves the rows of a gate and an up projection
    cap: float = 0.0  # results become cap * tanh(result / cap); 0 turns this off. For "swiglu_oai", its limit

    def __post_init__(self) -> None:
        if len(self.formats) != len(self.widths):
            raise ValueError("a matmul needs one format for each matrix")
        if Format.MXFP4 in self.formats and len(self.formats) > 1:
            raise ValueError("a matmul in MXFP4 has only one matrix")

    @property
    def formats(self) -> list[Format]:
        return [Format(each) for each in self.bits]

    @property
    def width(self) -> int:
        """The number of results in a row."""
        return sum(self.widths) // (2 if self.gate else 1)

    def outputs(self) -> dict[str, Tensor]:
        return {"results": Tensor.rows_of(self.width)}

    @property
    def is_quantized(self) -> bool:
        return self.bits != (32,)

    def tuning_key(self, rows: int) -> str:
        """Return a key made of everything that decides which tile is fastest."""
        matrices = "+".join(f"{n}x{each.name.lower()}" for n, each in zip(self.widths, self.formats, strict=True))
        return f"{rows} x {self.inputs} -> {matrices}"

    def tiles_for(self, rows: int) -> list[str]:
        """Return the tiles that are worth timing for this many rows. The first is the default until they are timed."""
        names = ["16x8", "32x8"] if rows < 16 else ["32x16", "32x8"] if rows < 32 else ["32x32", "64x32", "32x16"]
        return [name for name in names if name in tiles_of(self.formats)] or ["32x8"]

    def launches(self, call: Call) -> Iterator[Launch]:
        yield self.launch(call, call.device.tiles.get(self.tuning_key(call.rows)) or self.tiles_for(call.rows)[0])

    def launch(self, call: Call, tile_name: str, expert_groups: int = 0, reads_choices: bool = False) -> Launch:
        """Return the launch with a given tile.

        For a mixture of experts, `expert_groups` is the number of groups in the call's tensor of that name, and `first`
        and `bias` stack those of all experts. kernels/matmul.cu explains `reads_choices`.
        """
        options = [_GATES[self.gate], int(reads_choices), float(self.cap)]
        if not self.is_quantized:  # the fp32 kernel has a fixed tile
            return call.device.kernel("float_matmul.cu", {}, "float_matmul", _FLOAT_THREADS).launch(
                (
                    expert_groups or blocks_for(call.rows, GROUP_ROWS),
                    blocks_for(self.widths[0], _FLOAT_THREADS // 16),
                    1,
                ),
                call.at("input", "first", "bias", "expert_groups", "results"),
                [call.rows, self.inputs, self.widths[0], *options],
            )
        tile = tiles_of(self.formats)[tile_name]
        if tile.rows > GROUP_ROWS and (expert_groups or call.rows < tile.rows):
            raise ValueError(f"a tile of {tile.rows} rows needs at least that many, and cannot be used for experts")
        columns = sum(blocks_for(width, tile.outputs) for width in self.widths)
        first, second, *_ = *zip(self.widths, map(int, self.bits), strict=True), (0, 0)
        return call.device.kernel("matmul.cu", tile.defines(), "matmul", _THREADS).launch(
            (expert_groups or blocks_for(call.rows, tile.rows), columns, 1),
            call.at("quantized", "first", "second", "bias", "expert_groups", "first_scored", "skipped", "results"),
            [call.rows, self.inputs // BLOCK, *first, *second, *options],
        )
