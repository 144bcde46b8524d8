"""Reading a GGUF model's tensors as transformers would have them, a slice at a time."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from treespec.errors import TreespecError
from treespec.utils.arrays import Floats
from treespec_cpu import BLOCK
from treespec_export.checkpoint.gguf.blocks import BLOCK_FORMATS, Bytes, dequantize, unpack
from treespec_export.checkpoint.gguf.config import read_gguf_config
from treespec_export.checkpoint.gguf.layout import find_tensors
from treespec_export.checkpoint.gguf.metadata import DOWNLOAD_AGAIN, USE_ANOTHER_FILE
from treespec_export.checkpoint.gguf.model import GgufModel
from treespec_export.checkpoint.gguf.views import Indices, TensorView
from treespec_export.checkpoint.reader import Checkpoint, SourceTensor, row_ranges
from treespec_export.quantization.blocks import MXFP4_MAX_SCALE, BlockFormat, QuantizedRows, are_finite

_LAYER_NORM = re.compile(r"blk\.\d+\.(attn|ffn)_norm\.weight")  # never all zeros, as a file includes any added 1


class GgufCheckpoint(Checkpoint):
    """The tensors of a GGUF model. Making one checks them against the metadata, from the headers alone."""

    def __init__(self, model: GgufModel) -> None:
        self.model, self.config = model, read_gguf_config(model)
        self.folder, self.quantization, self.is_standard = Path(model.origin), model.quantization, False
        self._views = find_tensors(model, self.config)
        self.tensors = {name: self._describe(view) for name, view in self._views.items()}

    def slices(self, name: str, rows: range | None = None) -> Iterator[Floats]:
        view = self._views[name]
        if odd := view.odd_columns:
            halves = (
                np.concatenate([*self._read_floats(each, rows)]) for each in (replace(view, shape=odd.shape), odd)
            )
            yield np.stack([*halves], axis=-1).reshape(-1, view.shape[1])
        else:
            yield from self._read_floats(view, rows)

    def _read_floats(self, view: TensorView, rows: range | None) -> Iterator[Floats]:
        for stored in self._read_stored(view, rows):
            if _LAYER_NORM.fullmatch(view.stored.name) and not stored.any():  # a downloader reserved the space
                raise TreespecError(
                    f"{view.stored.name} in {self.model.path_of(view.stored)} holds only zeros, so the file was not "
                    f"written to its end. {DOWNLOAD_AGAIN}"
                )
            values = _reorder_columns(dequantize(stored, view.stored.type), view.columns)
            if view.restore:
                values = view.restore(values)
            if not np.isfinite(values).all():
                self._refuse_values(view)
            yield values.reshape(-1, *view.shape[1:])

    def quantized_slices(self, name: str, rows: range | None = None) -> Iterator[QuantizedRows]:
        view = self._views[name]
        for stored in self._read_stored(view, rows):
            part = unpack(stored.reshape(-1, view.stored.type.nbytes(view.shape[-1])), view.stored.type)
            if not _has_finite_weights(part):
                self._refuse_values(view)
            integers, scales = (_reorder_columns(each, view.columns) for each in (part.integers, part.scales))
            minima = None if part.minima is None else _reorder_columns(part.minima, view.columns)
            yield QuantizedRows(part.bits, integers, scales, minima)

    def _describe(self, view: TensorView) -> SourceTensor:
        stored = view.stored
        path, kind = self.model.path_of(stored), stored.type
        return SourceTensor(path, stored.name, view.shape, kind.name, kind.bits, _find_block_format(view))

    def _read_stored(self, view: TensorView, rows: range | None) -> Iterator[Bytes]:
        """Yield the view's rows as they are stored, [rows, bytes]. A row is all that shares a first index."""
        weights = math.prod(view.shape[1:])
        row_bytes = view.stored.type.nbytes(weights)
        for each in row_ranges([view.shape[0], weights], rows):
            wanted = view.rows[each.start : each.stop]
            if isinstance(wanted, range):
                yield self.model.read_rows(view.stored, row_bytes, [wanted])
            else:
                ascending = np.sort(wanted)
                runs = np.split(ascending, np.flatnonzero(np.diff(ascending) > 1) + 1)
                stored = self.model.read_rows(view.stored, row_bytes, [range(run[0], run[-1] + 1) for run in runs])
                yield stored[np.searchsorted(ascending, wanted)]

    def _refuse_values(self, view: TensorView) -> NoReturn:
        path = self.model.path_of(view.stored)
        raise TreespecError(f"{view.stored.name} in {path} holds values that are not finite. {USE_ANOTHER_FILE}")


def _find_block_format(view: TensorView) -> BlockFormat | None:
    """Return the format in which a bundle can keep the view's integers, if there is one."""
    block_format, width = BLOCK_FORMATS.get(view.stored.type.name), view.shape[-1]
    if not block_format or width % BLOCK or width % view.stored.type.block:
        return None
    splits_blocks = view.columns is not None and width // len(view.columns) % block_format.block
    return None if splits_blocks else block_format


def _has_finite_weights(part: QuantizedRows) -> bool:
    if part.format.is_mxfp4:
        return bool(part.scales.max() <= MXFP4_MAX_SCALE)
    return are_finite(part.scales) and (part.minima is None or are_finite(part.minima))


def _reorder_columns(rows: NDArray[Any], groups: Indices | None) -> NDArray[Any]:
    return rows if groups is None else rows.reshape(len(rows), len(groups), -1).take(groups, 1).reshape(rows.shape)
