"""One tensor of a bundle, and how its values follow from a checkpoint's."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from treespec.bundle.schema import Precision
from treespec.utils.arrays import Floats
from treespec_export.checkpoint.reader import Checkpoint, row_ranges
from treespec_export.quantization.blocks import BlockFormat, QuantizedRows, common_format
from treespec_export.weights.expert_tensors import ExpertStack

_SLICES_PER_PIECE = 2


class Piece(NamedTuple):
    """Consecutive rows of one source. For stacked experts, `rows` are the experts, and `source` is empty."""

    source: str
    rows: range


@dataclass(frozen=True)
class PlannedTensor:
    """A tensor of the bundle, and the checkpoint's tensors whose rows are stacked to make it."""

    name: str
    checkpoint: Checkpoint
    sources: dict[str, list[int]]  # name in the checkpoint -> shape
    min_precision: Precision = "int4"  # used instead of the export's precision if that is lower
    rows: Mapping[str, list[range]] = field(default_factory=dict)  # for each source that is not used just once, whole
    offset: float = 0.0  # added to every element
    scale: float = 1.0  # multiplies every element, after the offset
    reshaped: list[int] | None = None  # set if the tensor is one small source in another shape
    is_transposed: bool = False  # that source's axes are reversed before it is reshaped
    experts: ExpertStack | None = None  # if set, it arranges the sources, instead of plain stacking

    @property
    def shape(self) -> list[int]:
        if self.experts:
            return self.experts.shape
        return self.reshaped or [sum(map(self._height, self.sources)), *next(iter(self.sources.values()))[1:]]

    def row_ranges(self, source: str) -> list[range]:
        """Return the rows that the tensor takes from one of its sources."""
        return self.rows.get(source) or [range(self.sources[source][0])]

    @property
    def source_format(self) -> BlockFormat | None:
        """The format in which it could keep the integers of its sources, if there is one."""
        if self.reshaped or self.offset or self.scale != 1 or (self.experts and self.experts.is_transposed):
            return None
        kept = common_format(self.checkpoint.tensors[name].block_format for name in self.sources)
        return None if kept and kept.is_mxfp4 and not self.experts else kept  # only experts have kernels for it

    def pieces(self) -> Iterator[Piece]:
        """Yield the runs of rows that make up the tensor, in order. Several threads may read one each."""
        if self.experts:
            yield from (Piece("", range(expert, expert + 1)) for expert in range(self.experts.experts.count))
            return
        for source, shape in self.sources.items():
            for rows in self.row_ranges(source):
                slices = [rows] if self.reshaped else list(row_ranges(shape, rows))
                for first in range(0, len(slices), _SLICES_PER_PIECE):
                    yield Piece(source, range(slices[first].start, slices[first:][:_SLICES_PER_PIECE][-1].stop))

    def slices(self, piece: Piece | None = None) -> Iterator[Floats]:
        """Yield the tensor, or one piece of it, in float32 and a few whole rows at a time."""
        for each in [piece] if piece else self.pieces():
            for values in self._arranged_slices(each):
                yield (values + self.offset) * self.scale if self.offset or self.scale != 1 else values

    def quantized_slices(self, piece: Piece, stored: BlockFormat) -> Iterator[QuantizedRows]:
        """Yield a piece as its source's own integers. `stored` is the `source_format`, or a wider one."""
        if self.experts:
            yield self.experts.read_quantized(piece.rows.start, stored)
        else:
            yield from (rows.widen(stored) for rows in self.checkpoint.quantized_slices(*piece))

    def split_into_sources(self, values: Floats) -> dict[str, Floats]:
        """Undo `slices`: return each source's part of the whole tensor, which holds the rows of its `row_ranges`."""
        if self.offset or self.scale != 1:
            values = values / self.scale - self.offset
        if self.experts:
            return self.experts.split_into_sources(values)
        if self.reshaped:
            ((source, shape),) = self.sources.items()
            return {source: values.reshape(shape[::-1]).T if self.is_transposed else values.reshape(shape)}
        starts = np.cumsum(list(map(self._height, self.sources)))[:-1]
        return dict(zip(self.sources, np.split(values, starts), strict=True))

    def _height(self, source: str) -> int:
        return sum(map(len, self.row_ranges(source)))

    def _arranged_slices(self, piece: Piece) -> Iterator[Floats]:
        if self.experts:
            yield self.experts.read(piece.rows.start)
        elif self.reshaped:
            values = self.checkpoint.read(piece.source)
            yield np.ascontiguousarray(values.T if self.is_transposed else values).reshape(self.reshaped)
        else:
            yield from self.checkpoint.slices(*piece)


def require_readable(tensors: Iterable[PlannedTensor]) -> None:
    """Read all of these tensors' values, which raises if a file is damaged or a value is not finite."""
    for tensor in tensors:
        deque(tensor.slices(), maxlen=0)
