"""One tensor of a bundle, and how its values follow from a checkpoint's."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from treespec.bundle.schema import Precision
from treespec.utils.arrays import Floats
from treespec_export.checkpoint.reader import Checkpoint
from treespec_export.weights.expert_tensors import ExpertMatrices


@dataclass(frozen=True)
class PlannedTensor:
    """A tensor of the bundle, and the checkpoint's tensors whose rows are stacked to make it."""

    name: str
    checkpoint: Checkpoint
    sources: dict[str, list[int]]  # name in the checkpoint -> shape
    min_precision: Precision = "int4"  # used instead of the export's precision if that is lower
    rows: Mapping[str, list[range]] = field(default_factory=dict)  # for each source that gives only some of its rows
    offset: float = 0.0  # added to every element
    scale: float = 1.0  # multiplies every element, after the offset
    reshaped: list[int] | None = None  # set if the tensor is one small source in another shape
    is_transposed: bool = False  # that source's axes are reversed before it is reshaped
    experts: ExpertMatrices | None = None  # if set, it arranges the sources, instead of plain stacking

    @property
    def shape(self) -> list[int]:
        if self.experts:
            return self.experts.shape
        return self.reshaped or [sum(map(self._height, self.sources)), *next(iter(self.sources.values()))[1:]]

    def row_ranges(self, source: str) -> list[range]:
        """Return the rows that the tensor takes from one of its sources."""
        return self.rows.get(source) or [range(self.sources[source][0])]

    def slices(self) -> Iterator[Floats]:
        """Yield the tensor in float32, a few whole rows at a time."""
        for values in self._arranged_slices():
            yield (values + self.offset) * self.scale if self.offset or self.scale != 1 else values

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

    def _arranged_slices(self) -> Iterator[Floats]:
        if self.experts:
            yield from self.experts.slices()
        elif self.reshaped:
            values = self.checkpoint.read(next(iter(self.sources)))
            yield np.ascontiguousarray(values.T if self.is_transposed else values).reshape(self.reshaped)
        else:
            for source in self.sources:
                for rows in self.row_ranges(source):
                    yield from self.checkpoint.slices(source, rows)
