"""Stacking a layer's experts into two tall matrices, from any of the layouts that checkpoints store them in."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from treespec.bundle.schema import Experts
from treespec.utils.arrays import Floats
from treespec_export.checkpoint.reader import Checkpoint


@dataclass(frozen=True)
class ExpertMatrices:
    """The `gate_up` or the `down` matrices of all of a layer's experts, stacked.

    In `gate_up`, the rows of the gate and of the up projection are interleaved, as ONNX Runtime expects.
    """

    checkpoint: Checkpoint
    prefix: str  # starts the names of the experts' tensors
    is_down: bool
    experts: Experts
    hidden: int
    width: int  # an expert's intermediate size in the checkpoint, before padding

    @property
    def shape(self) -> list[int]:
        count, padded = self.experts.count, self.experts.width
        return [count * self.hidden, padded] if self.is_down else [count * 2 * padded, self.hidden]

    @property
    def sources(self) -> dict[str, list[int]]:
        """The names and shapes of the checkpoint's tensors, in the order of the experts."""
        count, present = self.experts.count, self.checkpoint.tensors
        names = ["down_proj"] if self.is_down else ["gate_proj", "up_proj"]
        shape = [self.hidden, self.width] if self.is_down else [self.width, self.hidden]
        if not self.is_down and (fused := f"{self.prefix}.gate_up_proj") in present:
            return {fused: [count, 2 * self.width, self.hidden]}
        if f"{self.prefix}.{names[0]}" in present:
            return {f"{self.prefix}.{name}": [count, *shape] for name in names}
        return {f"{self.prefix}.{expert}.{name}.weight": shape for expert in range(count) for name in names}

    def slices(self) -> Iterator[Floats]:
        """Yield one expert's rows at a time, padded with zeros to the bundle's expert width."""
        padding = self.experts.width - self.width
        for pieces in self._read_each_expert():
            rows = np.concatenate([piece.reshape(-1, piece.shape[-1]) for piece in pieces])
            if self.is_down:
                yield np.pad(rows, [(0, 0), (0, padding)])
            else:
                interleaved = rows.reshape(2, self.width, self.hidden).swapaxes(0, 1).reshape(-1, self.hidden)
                yield np.pad(interleaved, [(0, 2 * padding), (0, 0)])

    def split_into_sources(self, values: Floats) -> dict[str, Floats]:
        """Undo `slices`: drop the padding, and return the matrices in the checkpoint's layout."""
        count, sources = self.experts.count, self.sources
        if self.is_down:
            matrices = values.reshape(count, 1, self.hidden, -1)[..., : self.width]
        else:
            matrices = values.reshape(count, -1, 2, self.hidden)[:, : self.width].swapaxes(1, 2)
        # The axes are now [expert, projection, outputs, inputs].
        if next(iter(sources)).endswith(".weight"):
            parts = [matrix for expert in matrices for matrix in expert]
        else:
            parts = np.split(matrices, len(sources), axis=1)
        return {name: part.reshape(shape) for (name, shape), part in zip(sources.items(), parts, strict=True)}

    def _read_each_expert(self) -> Iterator[list[Floats]]:
        sources, count = list(self.sources), self.experts.count
        is_stacked, per_expert = not sources[0].endswith(".weight"), len(sources) // count
        for expert in range(count):
            names = sources if is_stacked else sources[expert * per_expert :][:per_expert]
            rows = range(expert, expert + 1) if is_stacked else None
            yield [piece for name in names for piece in self.checkpoint.slices(name, rows)]
