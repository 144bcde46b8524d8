"""Reading a checkpoint's tensors from safetensors files, a slice at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16)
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
    path: Path
    shape: list[int]
    dtype: str


class Checkpoint:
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
        with _opened(path) as file:
            for name in file.keys():  # noqa: SIM118 (it is no dict)
                if index.get(name, shard) == shard:  # the index settles which of two copies counts
                    view = file.get_slice(name)
                    self.tensors[name] = SourceTensor(path, list(view.get_shape()), view.get_dtype())

    def slices(self, name: str, rows: range | None = None) -> Iterator[Floats]:
        """The tensor in float32, in pieces of whole rows."""
        tensor = self.tensors[name]
        rows = rows or range(tensor.shape[0])
        step = max(1, _SLICE_ELEMENTS // tensor.shape[1]) if len(tensor.shape) > 1 else len(rows)
        with _opened(tensor.path) as file:  # for this tensor alone, so that mapped pages do not pile up
            view = file.get_slice(name)
            for start in rows[::step]:
                values = view[start : min(start + step, rows.stop)].astype(np.float32)
                if not np.isfinite(values).all():
                    raise TreespecError(f"{name} in {tensor.path} holds values that are not finite. {DOWNLOAD_AGAIN}")
                yield values

    def are_equal(self, name: str, other: "Checkpoint", other_name: str) -> bool:
        if self.tensors[name].shape != other.tensors[other_name].shape:
            return False
        return all(map(np.array_equal, self.slices(name), other.slices(other_name)))


def read_index(folder: Path) -> dict[str, str]:
    """Tensor name -> shard. Empty for a checkpoint in one file."""
    if not (folder / INDEX).exists():
        return {}
    config = Config.read(folder / INDEX)
    index = dict(config.section("weight_map"))
    if not index or not all(map(_stays_inside, index.values())):
        config.reject("weight_map", "a map from tensors to files inside the checkpoint's folder")
    return index


def shard_names(index: dict[str, str]) -> list[str]:
    return sorted(set(index.values())) or [SINGLE_FILE]


def _stays_inside(name: object) -> bool:
    # Windows' rules know both kinds of separator, and drives too.
    return isinstance(name, str) and not PureWindowsPath(name).anchor and ".." not in PureWindowsPath(name).parts


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise TreespecError(f"{path} is truncated or is not a safetensors file ({error}). {DOWNLOAD_AGAIN}") from None
