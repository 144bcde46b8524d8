"""A GGUF model, which is one file or several parts."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from io import BufferedReader
from pathlib import Path

import numpy as np
from gguf.constants import LlamaFileType
from numpy.typing import NDArray

from treespec.bundle.gguf_files import gguf_parts
from treespec.errors import TreespecError
from treespec_export.checkpoint.gguf.header import GgufTensor, Header, read_header
from treespec_export.checkpoint.gguf.identity import Identity
from treespec_export.checkpoint.gguf.metadata import DOWNLOAD_AGAIN

_ALL_PARTS = "Download or copy all of the model's parts again, into one folder and under their own names."
_MAX_PARTS = 99_999


class GgufModel:
    """A GGUF model, opened from any of its parts. Only the headers are read until rows are asked for."""

    def __init__(self, path: Path) -> None:
        given = _read_local_header(path)
        index, count = _read_place(given)
        self.paths = [path] if count == 1 else _find_parts(path, index, count)
        self._join([given if each == path else _read_local_header(each) for each in self.paths])

    @classmethod
    def from_headers(cls, headers: Sequence[Header]) -> "GgufModel":
        """Describe a model whose files are elsewhere, from the headers of its parts, in order."""
        model = cls.__new__(cls)
        model.paths = []
        model._join(headers)
        return model

    @property
    def path(self) -> Path:
        """The first part, which has the metadata."""
        return self.paths[0]

    @property
    def identity(self) -> Identity:
        return Identity.read(self.metadata)

    @property
    def quantization(self) -> str | None:
        """The file's type as users know it, such as Q4_K_M, or None if no tensor is quantized."""
        sizes: Counter[str] = Counter()
        for tensor in self.tensors.values():
            if tensor.type.block > 1:
                sizes[tensor.type.name] += tensor.nbytes
        if not sizes:
            return None
        declared = ""
        with suppress(ValueError):
            declared = LlamaFileType(self.metadata.get("general.file_type")).name.partition("_")[2]
        return sizes.most_common(1)[0][0] if declared in ("", "F32", "F16", "BF16") else declared

    def path_of(self, tensor: GgufTensor) -> Path:
        return self.paths[self._parts[tensor.name]] if self.paths else Path(self.origin)

    def read_rows(self, tensor: GgufTensor, row_bytes: int, runs: Sequence[range]) -> NDArray[np.uint8]:
        """Return some runs of a tensor's rows as they are stored, [rows, row_bytes]. Any thread may call this."""
        path, data, done = self.path_of(tensor), np.empty((sum(map(len, runs)), row_bytes), np.uint8), 0
        with _open(path) as file:
            for run in runs:
                file.seek(tensor.offset + run.start * row_bytes)
                if file.readinto(data[done : done + len(run)].data) != len(run) * row_bytes:
                    raise TreespecError(f"{path} became shorter while it was being read. {DOWNLOAD_AGAIN}")
                done += len(run)
        return data

    def _join(self, headers: Sequence[Header]) -> None:
        self.metadata = headers[0].metadata
        self.origin, count = self.metadata.origin, _read_place(headers[0])[1]
        self.tensors: dict[str, GgufTensor] = {}
        self._parts: dict[str, int] = {}  # tensor -> index of the file that holds it
        total = self.metadata.get("split.tensors.count")
        for index, header in enumerate(headers):
            origin, (own_index, own_count) = header.metadata.origin, _read_place(header)
            if (own_index, own_count) != (index, count):
                raise TreespecError(
                    f"{origin} should be part {index + 1} of {count}, but is part {own_index + 1} of {own_count}. "
                    + _ALL_PARTS
                )
            if header.metadata.get("split.tensors.count") != total or header.tensors.keys() & self.tensors.keys():
                raise TreespecError(f"{origin} and {self.origin} are parts of different models. {_ALL_PARTS}")
            self.tensors |= header.tensors
            self._parts |= dict.fromkeys(header.tensors, index)
        if count > 1 and total != len(self.tensors):
            raise TreespecError(
                f"The parts of {self.origin} hold {len(self.tensors)} tensors, where it counts {total}. {_ALL_PARTS}"
            )


def _read_local_header(path: Path) -> Header:
    with _open(path) as file:
        return read_header(file, os.fstat(file.fileno()).st_size, str(path))


@contextmanager
def _open(path: Path) -> Iterator[BufferedReader]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise TreespecError(f"{path} cannot be read: {error.strerror}. Check its path and permissions.") from None


def _read_place(header: Header) -> tuple[int, int]:
    """Return a file's index among its model's parts, and their number. A file that was merged counts 0 parts."""
    metadata = header.metadata
    index, count = metadata.count("split.no", 0, minimum=0), max(metadata.count("split.count", 1, minimum=0), 1)
    if count > _MAX_PARTS:
        metadata.reject("split.count", f"at most {_MAX_PARTS}")
    if index >= count:
        metadata.reject("split.no", f"below split.count ({count})")
    return index, count


def _find_parts(path: Path, index: int, count: int) -> list[Path]:
    """Return the paths of all parts, which differ from the given one's in its number."""
    paths = gguf_parts(path)
    if len(paths) != count or paths[index] != path:
        raise TreespecError(
            f"{path} is part {index + 1} of {count} of a model, so its name must end in "
            f"-{index + 1:05}-of-{count:05}.gguf for the others to be found. {_ALL_PARTS}"
        )
    if missing := [each.name for each in paths if not each.is_file()]:
        others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise TreespecError(
            f"{path} is one of {count} parts, and its folder lacks {missing[0]}{others}. "
            "Download or copy all parts into one folder."
        )
    return paths
