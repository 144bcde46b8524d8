"""Writing the bundle's one weights file. A few threads convert the tensors' pieces, and one hashes and writes them."""

import hashlib
import math
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from treespec.bundle.hashing import StoredFile, sampled_hash
from treespec.bundle.schema import StoredTensor
from treespec.errors import TreespecError
from treespec.utils.arrays import Floats
from treespec.utils.cpu_info import default_threads
from treespec.utils.progress import Progress
from treespec_export.quantization.blocks import BlockFormat, are_finite
from treespec_export.quantization.rtn import quantize_int4, quantize_int8
from treespec_export.weights.planned import Piece, PlannedTensor

_MAX_THREADS = 4  # more would wait for the one that hashes
_FLUSHED_BYTES = 64 << 20
_LARGEST_REUSED_BYTES = 31 << 20  # just below glibc's limit for blocks that it does not map one by one

_Encoded = list[NDArray[Any]]  # a few rows as they are stored: their values, any scales, and any minima


def write_weights(
    path: Path, plan: list[PlannedTensor], tensors: Mapping[str, StoredTensor], progress: Progress
) -> StoredFile:
    """Write every planned tensor where and how `tensors` says. Return the file's size and hashes."""
    done, total = 0, sum(math.prod(tensor.shape) for tensor in plan)
    jobs = [_list_jobs(tensor, tensors[tensor.name]) for tensor in plan]
    pieces = _run_in_order(job for each in jobs for job in each)
    with path.open("wb") as file, closing(_HashedOutput(file)) as output, closing(pieces):
        for tensor, own_jobs in zip(plan, jobs, strict=True):
            stored, held = tensors[tensor.name], []
            output.pad_to(stored.offset)
            for piece in islice(pieces, len(own_jobs)):
                for values, *others in piece:
                    output.write(values)
                    held.append(others)
                    done += len(values) * math.prod(stored.shape[1:])
                progress("Converting weights", done, total)
            for (start, _), arrays in zip(stored.extents[1:], zip(*held, strict=True), strict=True):
                output.pad_to(start)
                for array in arrays:
                    output.write(array)
            assert file.tell() == stored.extents[-1][1]
    return StoredFile(path.stat().st_size, output.digest.hexdigest(), sampled_hash(path))


def kept_format(tensor: PlannedTensor, stored: StoredTensor) -> BlockFormat | None:
    """Return the stored format if the tensor keeps its sources' integers in it, and None if it is converted."""
    source = tensor.source_format
    if not (source and stored.block and stored.encoding == source.encoding):
        return None
    return replace(source, block=stored.block, has_minima=stored.minima_offset is not None)


class _HashedOutput:
    """Hashes what it writes. A thread flushes the file meanwhile, so that the export's last sync is short."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.digest = file, hashlib.sha256()
        self._flusher, self._flushed = ThreadPoolExecutor(1), 0
        self._flush: Future[None] = self._flusher.submit(lambda: None)

    def write(self, array: NDArray[Any]) -> None:
        data = np.ascontiguousarray(array).data
        self.digest.update(data)
        self._file.write(data)
        if self._flush.done() and self._file.tell() - self._flushed >= _FLUSHED_BYTES:
            self._flush.result()  # the system reports a failure only once
            self._flush, self._flushed = self._flusher.submit(os.fsync, self._file.fileno()), self._file.tell()

    def close(self) -> None:
        self._flusher.shutdown()
        self._flush.result()

    def pad_to(self, offset: int) -> None:
        self.write(np.zeros(offset - self._file.tell(), np.uint8))


def _run_in_order(jobs: Iterable[Callable[[], list[_Encoded]]]) -> Generator[list[_Encoded], None, None]:
    """Yield the jobs' results in order. Only a few run ahead, which bounds the memory."""
    # Once so large a block has been freed, glibc reuses smaller ones. Fresh pages for each would be slower.
    np.empty(_LARGEST_REUSED_BYTES, np.uint8)
    threads = min(default_threads(), _MAX_THREADS)
    pool, pending = ThreadPoolExecutor(threads), deque[Future[list[_Encoded]]]()
    try:
        for job in jobs:
            pending.append(pool.submit(job))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _list_jobs(tensor: PlannedTensor, stored: StoredTensor) -> list[Callable[[], list[_Encoded]]]:
    kept = kept_format(tensor, stored)
    return [partial(_encode_piece, tensor, stored, kept, piece) for piece in tensor.pieces()]


def _encode_piece(
    tensor: PlannedTensor, stored: StoredTensor, kept: BlockFormat | None, piece: Piece
) -> list[_Encoded]:
    if kept:
        slices = [rows.arrays for rows in tensor.quantized_slices(piece, kept)]
    else:
        slices = [_convert(values, stored) for values in tensor.slices(piece)]
    if not all(are_finite(array) for arrays in slices for array in arrays if array.dtype == np.float16):
        raise TreespecError(f"{tensor.name} has weights too large for {stored.encoding}. Export with --precision fp32.")
    return slices


def _convert(values: Floats, stored: StoredTensor) -> _Encoded:
    if stored.block:
        return list(quantize_int4(values) if stored.encoding == "int4" else quantize_int8(values))
    with np.errstate(over="ignore"):  # the result is checked
        return [values.astype(np.float16 if stored.encoding == "fp16" else np.float32, copy=False)]
