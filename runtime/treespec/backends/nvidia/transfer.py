"""Copying large arrays between ordinary host memory and the GPU, through a small buffer of pinned memory."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treespec_trt.driver import Device

_BUFFER_BYTES = 16 << 20  # pinning memory for a whole cache would take longer than the copies


class Transfer:
    """Each `array[i]` lies at `address + i * pitch` on the GPU. A copy is complete when its method returns."""

    def __init__(self, device: Device, largest_row: int, largest_array: int) -> None:
        """Prepare for arrays, and for rows of them, of up to these many bytes."""
        self._device, self._size = device, max(min(_BUFFER_BYTES, largest_array), largest_row)
        self._buffer: NDArray[np.uint8] | None = None  # allocated on first use

    def download(self, array: NDArray[Any], address: int, pitch: int) -> None:
        for first, rows, pinned in self._pieces(array):
            self._device.download_rows(pinned, address + first * pitch, pitch)
            self._device.synchronize()
            rows[...] = pinned

    def upload(self, address: int, pitch: int, array: NDArray[Any]) -> None:
        for first, rows, pinned in self._pieces(array):
            pinned[...] = rows
            self._device.upload_rows(address + first * pitch, pitch, pinned)
            self._device.synchronize()

    def _pieces(self, array: NDArray[Any]) -> Iterator[tuple[int, NDArray[Any], NDArray[Any]]]:
        """Yield a few rows at a time, after the index of the first and before pinned memory of their shape."""
        if not array.size:
            return
        if self._buffer is None:
            self._buffer = self._device.allocate_pinned([self._size], np.uint8)
        self._device.synchronize()  # a copy that Ctrl-C left running may still use the pinned memory
        step = self._size // array[0].nbytes
        for first in range(0, len(array), step):
            rows = array[first : first + step]
            yield first, rows, self._buffer[: rows.nbytes].view(array.dtype).reshape(rows.shape)
