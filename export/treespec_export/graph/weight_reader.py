"""Reading a bundle's tensors back as float32, a slice at a time."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from treespec.bundle.schema import StoredTensor
from treespec.utils.arrays import Floats
from treespec_export.quantization.blocks import QuantizedRows

_SLICE_ELEMENTS = 1 << 22


class WeightReader:
    """Reads and dequantizes stored tensors. The file is not mapped, so its pages never count as process memory."""

    def __init__(self, file: BinaryIO, tensors: Mapping[str, StoredTensor]) -> None:
        self.tensors = tensors
        self._file = file

    def whole(self, name: str) -> Floats:
        """Read a whole tensor."""
        return self.rows(name, range(self.tensors[name].shape[0]))

    def slices(self, name: str, rows: range) -> Iterator[tuple[slice, Floats]]:
        """Yield these rows of a matrix in pieces, each with the slice of `rows` that it covers."""
        step = max(_SLICE_ELEMENTS // self.tensors[name].shape[1], 1)
        for start in range(0, len(rows), step):
            span = slice(start, min(start + step, len(rows)))
            yield span, self.rows(name, rows[span])

    def rows(self, name: str, rows: range) -> Floats:
        """Read consecutive rows, and dequantize them."""
        stored = self.tensors[name]
        width, shape = math.prod(stored.shape[1:]), (len(rows), *stored.shape[1:])
        if stored.block is None:
            dtype = np.float16 if stored.encoding == "fp16" else np.float32
            return self._read(stored.offset, dtype, rows, width).astype(np.float32, copy=False).reshape(shape)
        bits, starts = 8 if stored.encoding == "int8" else 4, (start for start, _ in stored.extents[1:])
        scale_type = np.uint8 if stored.encoding == "mxfp4" else np.float16
        scales, *minima = (self._read(start, scale_type, rows, width // stored.block) for start in starts)
        integers = self._read(stored.offset, np.uint8, rows, width * bits // 8)
        return QuantizedRows(bits, integers, scales, *minima).dequantize()

    def scales(self, name: str, rows: range) -> Floats:
        """Read the scales [rows, blocks] of consecutive rows of a quantized matrix."""
        stored = self.tensors[name]
        assert stored.block and stored.scales_offset is not None
        return self._read(stored.scales_offset, np.float16, rows, stored.shape[1] // stored.block).astype(np.float32)

    def _read(self, offset: int, dtype: type, rows: range, width: int) -> NDArray[Any]:
        row_bytes = width * np.dtype(dtype).itemsize
        self._file.seek(offset + rows.start * row_bytes)
        return np.frombuffer(self._file.read(len(rows) * row_bytes), dtype).reshape(len(rows), width)
