"""Stacking a layer's experts into two tall matrices, from any of the layouts that checkpoints store them in."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treespec.bundle.schema import Experts
from treespec.utils.arrays import Floats
from treespec_export.checkpoint.reader import Checkpoint
from treespec_export.quantization.blocks import BlockFormat, QuantizedRows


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

    def read(self, expert: int) -> Floats:
        """Return one expert's rows, padded with zeros to the bundle's expert width."""
        pieces = [piece for each in self._rows_of(expert) for piece in self.checkpoint.slices(*each)]
        return self._arrange([piece.reshape(-1, piece.shape[-1]) for piece in pieces], self.shape[1], 0)

    def read_quantized(self, expert: int, stored: BlockFormat) -> QuantizedRows:
        """Return what `read` does as the checkpoint's own integers, in the `stored` format."""
        slices = (piece for each in self._rows_of(expert) for piece in self.checkpoint.quantized_slices(*each))
        arrays = zip(*(piece.widen(stored).arrays for piece in slices), strict=True)
        inputs = self.shape[1]
        columns = (inputs * stored.bits // 8, inputs // stored.block, inputs // stored.block)
        paddings = (0, 1, 0)  # of the integers, the scales and any minima. Some backends need scales above zero
        return QuantizedRows(stored.bits, *map(self._arrange, arrays, columns, paddings))

    def split_into_sources(self, values: Floats) -> dict[str, Floats]:
        """Undo `read`: drop the padding, and return the matrices in the checkpoint's layout."""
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

    def _rows_of(self, expert: int) -> list[tuple[str, range | None]]:
        """Return the checkpoint's tensors that hold an expert, each with its rows if it holds the others too."""
        names = self._names
        if not names[0].endswith(".weight"):
            return [(name, range(expert, expert + 1)) for name in names]
        per_expert = len(names) // self.experts.count
        return [(name, None) for name in names[expert * per_expert :][:per_expert]]

    @cached_property
    def _names(self) -> list[str]:
        return list(self.sources)

    def _arrange(self, pieces: Sequence[NDArray[Any]], columns: int, padding: int) -> NDArray[Any]:
        """Join the pieces of an expert's weights, integers, scales or minima. Pad `down` to this many `columns`."""
        rows = np.concatenate(pieces)
        if self.is_down:
            added = [(0, 0), (0, columns - rows.shape[1])]
        else:
            rows = rows.reshape(2, self.width, -1).swapaxes(0, 1).reshape(2 * self.width, -1)
            added = [(0, 2 * (self.experts.width - self.width)), (0, 0)]
        return np.pad(rows, added, constant_values=padding)
