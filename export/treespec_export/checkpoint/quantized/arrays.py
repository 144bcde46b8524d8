"""Reading parts of a safetensors file's tensors as they are stored, FP8 included, which its own library cannot."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from treespec.errors import TreespecError
from treespec_export.checkpoint.config import DOWNLOAD_AGAIN

DTYPES: dict[str, Any] = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "I64": np.int64,
    "I32": np.int32,
    "U32": np.uint32,
    "I8": np.int8,
    "U8": np.uint8,
}


@dataclass(frozen=True)
class StoredArray:
    """Where a tensor lies in a file. No file stays open, so any thread may read it."""

    path: Path
    key: str
    dtype: str
    shape: tuple[int, ...]
    offset: int

    def at(self, index: int) -> "StoredArray":
        """Return one entry of the first axis."""
        return replace(self, shape=self.shape[1:], offset=self.offset + index * self._row_bytes)

    def read(self, rows: range | None = None) -> NDArray[Any]:
        """Return the tensor, or the given `rows` of it."""
        shape, start = (self.shape, 0) if rows is None else ((len(rows), *self.shape[1:]), rows.start)
        try:
            offset = self.offset + start * self._row_bytes
            return np.fromfile(self.path, DTYPES[self.dtype], math.prod(shape), offset=offset).reshape(shape)
        except (OSError, ValueError) as error:
            raise self._unreadable(error) from None

    def read_columns(self, columns: range) -> NDArray[Any]:
        """Return these columns of a matrix. They are scattered, so the file is mapped, for the time of one copy."""
        try:
            mapped = np.memmap(self.path, DTYPES[self.dtype], "r", self.offset, self.shape)
        except (OSError, ValueError) as error:
            raise self._unreadable(error) from None
        return np.array(mapped[:, columns.start : columns.stop])

    @property
    def _row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * int(np.dtype(DTYPES[self.dtype]).itemsize)

    def _unreadable(self, error: Exception) -> TreespecError:
        return TreespecError(f"{self.key} cannot be read from {self.path} ({error}). {DOWNLOAD_AGAIN}")


def locate_arrays(path: Path) -> dict[str, StoredArray]:
    """Return a file's tensors by their keys. The safetensors library must have checked the file."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    header.pop("__metadata__", None)
    return {
        key: StoredArray(path, key, entry["dtype"], tuple(entry["shape"]), start + entry["data_offsets"][0])
        for key, entry in header.items()
    }
