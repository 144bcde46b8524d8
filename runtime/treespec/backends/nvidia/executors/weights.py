"""Uploading a bundle's weights to the GPU, in the layouts that treespec's kernels read."""

import math
from collections.abc import Mapping
from io import BufferedReader
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treespec.bundle.manifest import WEIGHTS, Bundle
from treespec.bundle.schema import StoredTensor
from treespec.errors import TreespecError
from treespec.utils.paths import wrap_os_errors
from treespec_trt.driver import ALIGNMENT, Device, aligned
from treespec_trt.packing import Format, packed_size, repack
from treespec_trt.program import Weight
from treespec_trt.search import padded

BITS = {"int4": 4, "int8": 8, "fp16": 16, "fp32": 32}

_STAGING_BYTES = 32 << 20
_PIECES = 4  # the staging buffer holds this many pieces, so that one is uploaded while the next is read


def format_of(matrix: StoredTensor) -> Format:
    """Return the format in which the matmul kernels take a quantized or fp32 matrix."""
    if matrix.encoding == "mxfp4":
        return Format.MXFP4
    return Format.of(BITS[matrix.encoding], matrix.block, matrix.minima_offset is not None)


def weight_size(weight: Weight, tensors: Mapping[str, StoredTensor]) -> int:
    """Return a weight's bytes on the GPU. Quantized matrices are packed, fp16 ones padded, and fp32 ones plain."""
    sources = [tensors[name] for name in weight.sources]
    first, outputs = sources[0], sum(source.shape[0] for source in sources)
    if first.block:
        return packed_size(outputs, first.shape[1], format_of(first))
    if first.encoding == "fp16":
        return 2 * padded(outputs) * padded(first.shape[1])
    return 4 * outputs * math.prod(first.shape[1:])


def upload_weights(bundle: Bundle, weights: Mapping[str, Weight], device: Device) -> dict[str, int]:
    """Upload the weights and return their addresses. The file is read in pieces, so this takes little RAM."""
    tensors, path = bundle.manifest.tensors, bundle.folder / WEIGHTS
    offsets = list(accumulate((aligned(weight_size(weight, tensors)) for weight in weights.values()), initial=0))
    start = device.allocate(offsets[-1])  # one allocation, since the driver rounds each one up to 2 MB
    addresses = {name: start + offset for name, offset in zip(weights, offsets, strict=False)}
    with wrap_os_errors(path), path.open("rb") as file, device.temporary():
        uploader = _Uploader(file, device, min(_STAGING_BYTES, _PIECES * offsets[-1]))
        for name, weight in weights.items():
            sources = [tensors[source] for source in weight.sources]
            (uploader.pack if sources[0].block else uploader.copy)(sources, weight.interleaved, addresses[name])
    return addresses


class _Uploader:
    """Moves tensors from the weights file to the GPU, through a staging buffer in pinned and in video memory."""

    def __init__(self, file: BufferedReader, device: Device, size: int) -> None:
        self._file, self._device = file, device
        self._pinned, self._staged = device.allocate_pinned((size,), np.uint8), device.allocate(size)
        self._piece_size, self._used = size // _PIECES, 0

    def pack(self, sources: list[StoredTensor], interleaved: bool, address: int) -> None:
        """Upload quantized matrices a few rows at a time, and have the GPU pack them."""
        starts = accumulate((source.shape[0] for source in sources), initial=0)
        for index, (source, start) in enumerate(zip(sources, starts, strict=False)):
            count, width = source.shape
            outputs = range(index, count * len(sources), len(sources)) if interleaved else range(start, start + count)
            step = max((self._piece_size - len(source.extents) * ALIGNMENT) * count // source.nbytes, 1)
            for first in range(0, count, step):
                piece = outputs[first : first + step]
                staged = self._stage_rows(source, first, len(piece))
                launch = repack(self._device, staged, address, (len(piece), width), format_of(source), piece)
                launch(self._device.stream)

    def _stage_rows(self, matrix: StoredTensor, first: int, count: int) -> list[int]:
        """Upload some rows of a quantized matrix, and return the addresses of their integers, scales and any minima."""
        row_sizes = [(end - start) // matrix.shape[0] for start, end in matrix.extents]
        *places, size = accumulate((aligned(count * row_size) for row_size in row_sizes), initial=0)
        pinned, staged = self._reserve(size)
        for (start, _), row_size, place in zip(matrix.extents, row_sizes, places, strict=True):
            self._read(pinned[place : place + count * row_size], start + first * row_size)
        self._device.upload(staged, pinned)
        return [staged + place for place in places]

    def copy(self, sources: list[StoredTensor], interleaved: bool, address: int) -> None:
        """Arrange unquantized tensors on the host, since they are small, and upload them."""
        arrays = [np.empty(source.shape, f"float{BITS[source.encoding]}") for source in sources]
        for array, source in zip(arrays, sources, strict=True):
            self._read(array, source.offset)
        joined = np.stack(arrays, axis=1) if interleaved else np.concatenate(arrays)
        if joined.dtype == np.float16:
            joined = np.pad(joined, [(0, padded(size) - size) for size in joined.shape])
        data = joined.reshape(-1).view(np.uint8)
        for first in range(0, len(data), self._piece_size):
            pinned, _ = self._reserve(len(piece := data[first : first + self._piece_size]))
            pinned[:] = piece
            self._device.upload(address + first, pinned)

    def _reserve(self, size: int) -> tuple[NDArray[np.uint8], int]:
        """Return pinned bytes that no upload is still reading, and the address of their counterpart on the GPU."""
        if self._used + size > len(self._pinned):
            self._device.synchronize()
            self._used = 0
        start, self._used = self._used, self._used + aligned(size)
        return self._pinned[start : start + size], self._staged + start

    def _read(self, into: NDArray[Any], offset: int) -> None:
        self._file.seek(offset)
        if self._file.readinto(into.data) != into.nbytes:
            raise TreespecError(f"{self._file.name} is shorter than its manifest says. Export the model again.")
