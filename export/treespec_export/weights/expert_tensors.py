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
from treespec_export.quantization.blocks import MXFP4_UNIT_SCALE, BlockFormat, QuantizedRows


@dataclass(frozen=True)
class ExpertStack:
    """The `gate_up` or the `down` matrices of all of a layer's experts, stacked, or the biases of those.

    In `gate_up`, the rows of the gate and of the up projection are interleaved, as ONNX Runtime expects.

    A checkpoint has a module for each expert, or stacks the experts in `gate_proj`, `up_proj` and `down_proj`, or fuses
    the first two of those as `gate_up_proj`. gpt-oss has a fused layout of its own, whose rows are interleaved already.
    There the matrices are transposed, unless they are in MXFP4, and then their names end in `_blocks`.
    """

    checkpoint: Checkpoint
    prefix: str  # starts the names of the experts' tensors
    is_down: bool
    experts: Experts
    hidden: int
    width: int  # an expert's intermediate size in the checkpoint, before padding
    interleaves: bool = False  # the family's fused layout is gpt-oss's
    is_bias: bool = False

    @property
    def shape(self) -> list[int]:
        count, padded = self.experts.count, self.experts.width
        shape = [count * self.hidden, padded] if self.is_down else [count * 2 * padded, self.hidden]
        return shape[:1] if self.is_bias else shape

    @cached_property
    def sources(self) -> dict[str, list[int]]:
        """The names and shapes of the checkpoint's tensors, in the order of the experts."""
        count, names = self.experts.count, ["gate_proj", "up_proj"]
        shape = [self.width, self.hidden]
        if self.is_down:
            names, shape = ["down_proj"], [self.hidden, self.width]
        elif self._is_fused:
            names, shape = ["gate_up_proj"], [2 * self.width, self.hidden]
        shape = shape[:1] if self.is_bias else shape[::-1] if self.is_transposed else shape
        if self._has_modules:
            suffix = ".bias" if self.is_bias else ".weight"
            return {f"{self.prefix}.{expert}.{name}{suffix}": shape for expert in range(count) for name in names}
        suffix = "_bias" if self.is_bias else "_blocks" * self._has("gate_up_proj_blocks")
        return {f"{self.prefix}.{name}{suffix}": [count, *shape] for name in names}

    @property
    def is_transposed(self) -> bool:
        return self.interleaves and not self.is_bias and self._has("gate_up_proj")

    def read(self, expert: int) -> Floats:
        """Return one expert's rows, padded with zeros to the bundle's expert width."""
        pieces = [piece for each in self._rows_of(expert) for piece in self.checkpoint.slices(*each)]
        if self.is_bias:
            return self._arrange([piece.reshape(-1, 1) for piece in pieces], 1, 0).ravel()
        pieces = [piece.reshape(-1, piece.shape[-1]) for piece in pieces]
        return self._arrange([np.concatenate(pieces).T] if self.is_transposed else pieces, self.shape[1], 0)

    def read_quantized(self, expert: int, stored: BlockFormat) -> QuantizedRows:
        """Return what `read` does as the checkpoint's own integers, in the `stored` format."""
        slices = (piece for each in self._rows_of(expert) for piece in self.checkpoint.quantized_slices(*each))
        arrays = zip(*(piece.widen(stored).arrays for piece in slices), strict=True)
        inputs = self.shape[1]
        columns = (inputs * stored.bits // 8, inputs // stored.block, inputs // stored.block)
        # The paddings of the integers, the scales and any minima. Some backends need scales above zero.
        paddings = (0, MXFP4_UNIT_SCALE if stored.is_mxfp4 else 1, 0)
        return QuantizedRows(stored.bits, *map(self._arrange, arrays, columns, paddings))

    def split_into_sources(self, values: Floats) -> dict[str, Floats]:
        """Undo `read`: drop the padding, and return the matrices in the checkpoint's layout."""
        count, sources = self.experts.count, self.sources
        if self.is_down:
            matrices = values.reshape(count, 1, self.hidden, -1)[..., : self.width]
        else:
            projections = 1 if self._is_interleaved else 2
            rows = values.reshape(count, 2 * self.experts.width, -1)[:, : 2 * self.width]
            matrices = rows.reshape(count, -1, projections, rows.shape[2]).swapaxes(1, 2)
        # The axes are now [expert, projection, outputs, inputs].
        if self._has_modules:
            parts = [matrix for expert in matrices for matrix in expert]
        else:
            parts = np.split(matrices.swapaxes(2, 3) if self.is_transposed else matrices, len(sources), axis=1)
        return {name: part.reshape(shape) for (name, shape), part in zip(sources.items(), parts, strict=True)}

    @property
    def _is_fused(self) -> bool:
        return self._has("gate_up_proj") or self._has("gate_up_proj_blocks")

    @property
    def _is_interleaved(self) -> bool:
        return self.interleaves and self._is_fused

    @property
    def _has_modules(self) -> bool:
        return not (self._is_fused or self._has("gate_proj") or self._has("down_proj"))

    def _has(self, name: str) -> bool:
        """Tell whether the checkpoint has this stack. Biases may have another layout than their matrices."""
        return f"{self.prefix}.{name}{'_bias' * self.is_bias}" in self.checkpoint.tensors

    def _rows_of(self, expert: int) -> list[tuple[str, range | None]]:
        """Return the checkpoint's tensors that hold an expert, each with its rows if it holds the others too."""
        names = list(self.sources)
        if not self._has_modules:
            return [(name, range(expert, expert + 1)) for name in names]
        per_expert = len(names) // self.experts.count
        return [(name, None) for name in names[expert * per_expert :][:per_expert]]

    def _arrange(self, pieces: Sequence[NDArray[Any]], columns: int, padding: int) -> NDArray[Any]:
        """Join the pieces of an expert's weights, integers, scales or minima. Pad `down` to this many `columns`."""
        rows = np.ascontiguousarray(np.concatenate(pieces))
        if self.is_down:
            return np.pad(rows, [(0, 0), (0, columns - rows.shape[1])], constant_values=padding)
        if not self._is_interleaved:
            rows = rows.reshape(2, self.width, -1).swapaxes(0, 1).reshape(2 * self.width, -1)
        return np.pad(rows, [(0, 2 * (self.experts.width - self.width)), (0, 0)], constant_values=padding)
