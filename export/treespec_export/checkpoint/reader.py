"""Reading a checkpoint's tensors from safetensors files, a slice at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import ml_dtypes  # noqa: F401 (importing it registers bfloat16 with NumPy)
import numpy as np
from safetensors import SafetensorError, safe_open

from treespec.errors import TreespecError
from treespec.utils.arrays import Floats
from treespec_export.checkpoint.config import DOWNLOAD_AGAIN, Config

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"

_SLICE_ELEMENTS = 1 << 20


@dataclass(frozen=True)
class SourceTensor:
    """A tensor of the checkpoint, as the header of its safetensors file describes it."""

    path: Path
    shape: list[int]
    dtype: str


class Checkpoint:
    """The tensors of a checkpoint folder. Only the files' headers are read until a tensor is asked for."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.tensors: dict[str, SourceTensor] = {}
        index = read_index(folder)
        for shard in shard_names(index):
            self._add_shard(shard, index)
        if absent := index.keys() - self.tensors.keys():
            name = min(absent)
            raise TreespecError(f"{folder / index[name]} lacks {name}, which {INDEX} places there. {DOWNLOAD_AGAIN}")

    def _add_shard(self, shard: str, index: dict[str, str]) -> None:
        path = self.folder / shard
        if not path.is_file():
            if not index and any(any(self.folder.glob(pattern)) for pattern in ("*.bin", "*.pt", "*.pth", "*.gguf")):
                raise TreespecError(
                    f"{self.folder} has no {SINGLE_FILE}, and treespec reads neither pickled nor GGUF weights. "
                    "Get the model's safetensors files."
                )
            raise TreespecError(f"The weights file {path} is missing. {DOWNLOAD_AGAIN}")
        with _open_safetensors(path) as file:
            for name in file.keys():  # noqa: SIM118 (the file cannot be iterated like a dict)
                if index.get(name, shard) == shard:  # if two shards hold a tensor, the index says which counts
                    view = file.get_slice(name)
                    self.tensors[name] = SourceTensor(path, list(view.get_shape()), view.get_dtype())

    def slices(self, name: str, rows: range | None = None) -> Iterator[Floats]:
        """Yield the tensor, or the given `rows` of it, in float32 and a few whole rows at a time."""
        tensor = self.tensors[name]
        rows = rows or range(tensor.shape[0])
        step = max(1, _SLICE_ELEMENTS // tensor.shape[1]) if len(tensor.shape) > 1 else len(rows)
        with _open_safetensors(tensor.path) as file:  # reopened for each tensor, so that mapped pages do not pile up
            view = file.get_slice(name)
            for start in rows[::step]:
                values = view[start : min(start + step, rows.stop)].astype(np.float32)
                if not np.isfinite(values).all():
                    raise TreespecError(f"{name} in {tensor.path} holds values that are not finite. {DOWNLOAD_AGAIN}")
                yield values

    def are_equal(self, name: str, other: "Checkpoint", other_name: str) -> bool:
        """Tell whether a tensor has the same values as one of the `other` checkpoint, which may be this one."""
        if self.tensors[name].shape != other.tensors[other_name].shape:
            return False
        return all(map(np.array_equal, self.slices(name), other.slices(other_name)))


def read_index(folder: Path) -> dict[str, str]:
    """Return the shard that holds each tensor. The result is empty for a checkpoint in a single file."""
    if not (folder / INDEX).exists():
        return {}
    config = Config.read(folder / INDEX)
    index = dict(config.section("weight_map"))
    if not index or not all(map(_is_inside_folder, index.values())):
        config.reject("weight_map", "a map from tensors to files inside the checkpoint's folder")
    return index


def shard_names(index: dict[str, str]) -> list[str]:
    return sorted(set(index.values())) or [SINGLE_FILE]


def _is_inside_folder(name: object) -> bool:
    # Windows' path rules are used on every system, because they recognise both separators and also drive letters.
    return isinstance(name, str) and not PureWindowsPath(name).anchor and ".." not in PureWindowsPath(name).parts


@contextmanager
def _open_safetensors(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise TreespecError(f"{path} is truncated or is not a safetensors file ({error}). {DOWNLOAD_AGAIN}") from None
