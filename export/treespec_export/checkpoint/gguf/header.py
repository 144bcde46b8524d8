"""Parsing the header of a GGUF file: its metadata, and the shape, type and place of each tensor.

gguf's own reader makes an object of every token, which takes seconds. Here an array is only stepped over until it is
used. Nothing is allocated or read before its length has been checked against the size of the file.
"""

import math
import struct
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, BinaryIO, NoReturn

import numpy as np

from treespec.bundle.gguf_files import MAGIC
from treespec.errors import TreespecError
from treespec_export.checkpoint.gguf.metadata import DOWNLOAD_AGAIN, LazyValues, Metadata
from treespec_export.checkpoint.gguf.types import TensorType, find_type
from treespec_export.checkpoint.weights_files import LFS_POINTER, refuse_lfs_pointer

# The largest published headers have some 20 MB, a hundred keys and two thousand tensors.
_MAX_HEADER_BYTES = 1 << 28
_MAX_ENTRIES = 1 << 16  # keys, tensors, or arrays within arrays
_MAX_ARRAY_LENGTH = 1 << 22
_MAX_NAME_BYTES = 1 << 16
_MAX_NESTING = 4
_MAX_DIMENSIONS = 4
_READ_AHEAD = 1 << 20
_FLOAT32, _STRING, _ARRAY = 6, 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}  # as in struct
_unpack_length = struct.Struct("<Q").unpack_from


@dataclass(frozen=True)
class GgufTensor:
    """A tensor as the header describes it."""

    name: str
    shape: list[int]  # in NumPy's order, so the inputs are last
    type: TensorType
    offset: int  # from the start of the file

    @property
    def nbytes(self) -> int:
        return self.type.nbytes(math.prod(self.shape))


@dataclass(frozen=True)
class Header:
    """The header of one file, which may be a part of a split model."""

    metadata: Metadata
    tensors: dict[str, GgufTensor]


def read_header(file: BinaryIO, size: int, origin: str) -> Header:
    """Parse the header of a file of `size` bytes, reading forwards from its start. Errors call the file `origin`."""
    parser = _Parser(file, size, origin)
    parser.check_signature()
    tensor_count, key_count = parser.count("tensors", _MAX_ENTRIES, 24), parser.count("keys", _MAX_ENTRIES, 13)
    values: dict[str, Any] = {}
    for _ in range(key_count):
        if (key := parser.name()) in values:
            parser.fail(f"it has the key {key!r:.80} twice")
        values[key] = parser.value(parser.number("I"))
    metadata = Metadata(LazyValues(values), origin)
    entries = [parser.tensor() for _ in range(tensor_count)]
    alignment = metadata.count("general.alignment", 32)
    if alignment & (alignment - 1):
        metadata.reject("general.alignment", "a power of two")
    start = -(-parser.position // alignment) * alignment
    tensors = {each.name: GgufTensor(each.name, each.shape, each.type, start + each.offset) for each in entries}
    if len(tensors) < len(entries):
        parser.fail("two of its tensors have the same name")
    _check_places(parser, sorted(tensors.values(), key=lambda tensor: tensor.offset), alignment)
    return Header(metadata, tensors)


def _check_places(parser: "_Parser", tensors: list[GgufTensor], alignment: int) -> None:
    """Raise unless the tensors, which are sorted by offset, are aligned, apart and within the file."""
    if misplaced := next((tensor for tensor in tensors if tensor.offset % alignment), None):
        parser.fail(f"the tensor {misplaced.name!r:.80} is not aligned")
    for first, second in pairwise(tensors):
        if first.offset + first.nbytes > second.offset:
            parser.fail(f"the tensors {first.name!r:.80} and {second.name!r:.80} overlap")
    if tensors and (end := tensors[-1].offset + tensors[-1].nbytes) > parser.size:
        raise TreespecError(
            f"{parser.origin} is truncated: it has {parser.size:,} bytes, and its header places tensors up to {end:,}. "
            f"{DOWNLOAD_AGAIN}"
        )


class _Parser:
    """A position in the file, and all of the file's bytes up to there."""

    def __init__(self, file: BinaryIO, size: int, origin: str) -> None:
        self.file, self.size, self.origin = file, size, origin
        self.data, self.position, self.inner_arrays = bytearray(), 0, 0

    def fail(self, problem: str) -> NoReturn:
        raise TreespecError(f"{self.origin} is truncated or damaged: {problem}. {DOWNLOAD_AGAIN}")

    def check_signature(self) -> None:
        self._load(min(self.size, len(LFS_POINTER)))
        refuse_lfs_pointer(bytes(self.data), self.origin)
        if not self.data.startswith(MAGIC):
            found = f"begins with {bytes(self.data[:4])!r}" if self.data else "is empty"
            raise TreespecError(f"{self.origin} is not a GGUF file: it {found}. {DOWNLOAD_AGAIN}")
        self._skip(len(MAGIC))
        version = self.number("I")
        if version in (1 << 24, 2 << 24, 3 << 24):
            raise TreespecError(f"{self.origin} is a big-endian GGUF file. Use the model's usual, little-endian one.")
        if version not in (2, 3):
            remedy = "Use a newer file of this model." if version == 1 else "Download it again, or upgrade treespec."
            raise TreespecError(f"{self.origin} has GGUF version {version}, and treespec reads 2 and 3. {remedy}")

    def number(self, code: str) -> Any:
        return struct.unpack_from(f"<{code}", self.data, self._skip(struct.calcsize(f"<{code}")))[0]

    def count(self, things: str, limit: int, least_bytes: int = 1) -> int:
        """Read the number of some things, each of which takes at least `least_bytes`."""
        count: int = self.number("Q")
        if count * least_bytes > self.size - self.position:
            self.fail(f"its header counts {count:,} {things}, and only {self.size - self.position:,} bytes follow")
        if count > limit:
            self.fail(f"its header counts {count:,} {things}, which is more than any model has")
        return count

    def name(self) -> str:
        return self._string(_MAX_NAME_BYTES)

    def value(self, kind: int, depth: int = 0) -> Any:
        """Read a value. For an array, return a function that gives it as a list."""
        if kind == _STRING:
            return self._string(_MAX_HEADER_BYTES)
        if kind == _ARRAY:
            return self._array(depth)
        number = self.number(self._number_code(kind))
        return float(str(np.float32(number))) if kind == _FLOAT32 else number  # 0.6, and not 0.6000000238

    def tensor(self) -> GgufTensor:
        """Read a tensor's entry, whose offset counts from the end of the header."""
        name, rank = self.name(), self.number("I")
        if rank > _MAX_DIMENSIONS:
            self.fail(f"the tensor {name!r:.80} has {rank} dimensions")
        shape = [self.number("Q") for _ in range(rank)][::-1] or [1]
        number, offset = self.number("I"), self.number("Q")
        tensor_type = find_type(number, name, self.origin)
        if 0 in shape or shape[-1] % tensor_type.block:
            self.fail(f"the tensor {name!r:.80} has the shape {shape}, which no {tensor_type.name} tensor can have")
        return GgufTensor(name, shape, tensor_type, offset)

    def _string(self, limit: int) -> str:
        start = self._skip(self.count("bytes in a string", limit))
        return self.data[start : self.position].decode(errors="replace")

    def _array(self, depth: int) -> partial[list[Any]]:
        kind = self.number("I")
        item_bytes = 8 if kind in (_STRING, _ARRAY) else struct.calcsize(f"<{self._number_code(kind)}")
        count, start = self.count("items in an array", _MAX_ARRAY_LENGTH, item_bytes), self.position
        if kind == _STRING:
            self._skip_strings(count)
            return partial(_decode_strings, self.data, start, count)
        if kind == _ARRAY:
            self.inner_arrays += count
            if depth >= _MAX_NESTING or self.inner_arrays > _MAX_ENTRIES:
                self.fail("its header nests more arrays than any model has")
            return partial(_decode_arrays, [self._array(depth + 1) for _ in range(count)])
        self._skip(count * item_bytes)
        return partial(_decode_numbers, self.data, start, count, _NUMBERS[kind])

    def _number_code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            self.fail(f"its header has a value of the unknown type {kind}")
        return _NUMBERS[kind]

    def _skip_strings(self, count: int) -> None:
        """Step over strings. This loop is nearly all of the parser's time, so it leaves the bounds to `struct`."""
        data, position = self.data, self.position
        for _ in range(count):
            try:
                position += 8 + _unpack_length(data, position)[0]
            except (struct.error, OverflowError):
                self._load(position + 8)
                position += 8 + _unpack_length(data, position)[0]
        self._skip(position - self.position)

    def _skip(self, length: int) -> int:
        """Step over some bytes, and return where they start in `data`."""
        start, self.position = self.position, self.position + length
        self._load(self.position)
        return start

    def _load(self, end: int) -> None:
        if end <= len(self.data):
            return
        if end > self.size:
            self.fail(f"it ends within its header, after {self.size:,} bytes")
        if end > _MAX_HEADER_BYTES:
            self.fail(f"its header would be over {_MAX_HEADER_BYTES >> 20} MB long")
        wanted = min(max(end, 2 * len(self.data), _READ_AHEAD), self.size)
        while len(self.data) < end:
            if not (chunk := self.file.read(wanted - len(self.data))):
                self.fail(f"it ends within its header, after {len(self.data):,} bytes")
            self.data += chunk


def _decode_strings(data: bytearray, position: int, count: int) -> list[str]:
    strings = []
    for _ in range(count):
        start = position + 8
        position = start + _unpack_length(data, position)[0]
        strings.append(data[start:position].decode("utf-8", "replace"))
    return strings


def _decode_numbers(data: bytearray, position: int, count: int, code: str) -> list[Any]:
    return list(struct.unpack_from(f"<{count}{code}", data, position))


def _decode_arrays(arrays: list[partial[list[Any]]]) -> list[Any]:
    return [decode() for decode in arrays]
