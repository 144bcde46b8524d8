"""Reading a checkpoint's tensors from safetensors files, a slice at a time."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (importing it registers bfloat16 with NumPy)
import numpy as np
from safetensors import SafetensorError, safe_open

from treespec.bundle.checkpoint_files import ADAPTER_CONFIG, CONFIG
from treespec.errors import TreespecError
from treespec.utils.arrays import Floats
from treespec_export.checkpoint.config import DOWNLOAD_AGAIN, Config
from treespec_export.checkpoint.tensor_names import is_mtp
from treespec_export.checkpoint.weights_files import (
    INDEX,
    LFS_POINTER,
    SINGLE_FILE,
    list_files,
    read_index,
    refuse_lfs_pointer,
    require_weights,
    shard_names,
)
from treespec_export.quantization.blocks import BlockFormat, QuantizedRows

FLOAT_TYPES = ("F32", "F16", "BF16", "F64")

_SLICE_ELEMENTS = 1 << 21  # with smaller slices, the threads that convert them wait for the GIL more often
_SLICES_PER_MAPPING = 32  # the file is then opened anew, so that its mapped pages do not pile up
# What the wrappers of PEFT, DistributedDataParallel, torch.compile and FSDP add to the names of a model's tensors.
# Some releases of transformers also repeat `language_model.` when they save a multimodal model.
_WRAPPERS = re.compile(
    r"^(?:base_model\.model\.|module\.|_orig_mod\.)+|\b(?:_orig_mod|_(?:fsdp|checkpoint)_wrapped_module)\."
    r"|(?<=language_model\.)(?:language_model\.)+"
)


@dataclass(frozen=True)
class SourceTensor:
    """A tensor of the checkpoint, as the header of its safetensors file describes it."""

    path: Path
    key: str  # its name in the file
    shape: list[int]
    dtype: str  # as safetensors names it, or the name of its quantization, like Q4_K or AWQ
    bits: int | None = None  # set if it is a quantized matrix that can be read: the bits of each integer or small float
    block_format: BlockFormat | None = None  # set if a bundle can keep its own integers, which `quantized_slices` gives


class Checkpoint:
    """The tensors of a checkpoint folder. Only the files' headers are read until a tensor is asked for.

    `weights` names the safetensors file or the index, if it is not the one that transformers would choose.
    """

    vocab: int | None = None  # set if an adapter decides the size of the vocabulary, in place of config.json
    quantization: str | None = None  # what its users call a quantized checkpoint's format, like Q4_K_M or AWQ
    optional: frozenset[str] = frozenset()  # biases that are all zeros, which a model that has none may leave unused

    def __init__(self, folder: Path, weights: str | None = None) -> None:
        self.folder = folder
        self.tensors: dict[str, SourceTensor] = {}
        files = list_files(folder)
        weights = weights or require_weights(files, Config.read(folder / CONFIG), folder)
        index, shards = read_index(folder, weights), shard_names(folder, weights, files)
        is_index_stale = set(shards).isdisjoint(index.values())
        for shard in shards:
            self._add_shard(shard, {} if is_index_stale else index)
        # A fine-tune may keep its base's index without the MTP head, which is optional.
        listed = {name for name, shard in index.items() if shard in shards and not is_mtp(name)}
        if absent := listed - {tensor.key for tensor in self.tensors.values()}:
            name = min(absent)
            raise TreespecError(f"{folder / index[name]} lacks {name}, which {weights} places there. {DOWNLOAD_AGAIN}")
        is_renamed = any(name != tensor.key for name, tensor in self.tensors.items())
        # Whether transformers, given just the folder, loads these same tensors.
        is_whole = all((folder / shard).is_file() for shard in set(index.values()))
        self.is_standard = (
            weights in (SINGLE_FILE, INDEX) and is_whole and not is_renamed and ADAPTER_CONFIG not in files
        )

    def _add_shard(self, shard: str, index: dict[str, str]) -> None:
        path = self.folder / shard
        if not path.is_file():
            raise TreespecError(f"The weights file {path} is missing. {DOWNLOAD_AGAIN}")
        with _open_safetensors(path) as file:
            for key in file.keys():  # noqa: SIM118 (the file cannot be iterated like a dict)
                if index.get(key, shard) == shard:  # if two shards hold a tensor, the index says which counts
                    view, name = file.get_slice(key), _WRAPPERS.sub("", key)
                    if other := self.tensors.get(name):
                        raise TreespecError(f"{self.folder} holds both {other.key} and {key}. Save the model again.")
                    self.tensors[name] = SourceTensor(path, key, list(view.get_shape()), view.get_dtype())

    def slices(self, name: str, rows: range | None = None) -> Iterator[Floats]:
        """Yield the tensor, or the given `rows` of it, in float32 and a few whole rows at a time."""
        tensor = self.tensors[name]
        ranges = list(row_ranges(tensor.shape, rows))
        for first in range(0, len(ranges), _SLICES_PER_MAPPING):
            with _open_safetensors(tensor.path) as file:
                view = file.get_slice(tensor.key)
                for each in ranges[first : first + _SLICES_PER_MAPPING]:
                    values = view[each.start : each.stop].astype(np.float32)
                    if not np.isfinite(values).all():
                        raise TreespecError(
                            f"{name} in {tensor.path} holds values that are not finite. {DOWNLOAD_AGAIN}"
                        )
                    yield values
                del view  # it keeps the file mapped

    def quantized_slices(self, name: str, rows: range | None = None) -> Iterator[QuantizedRows]:
        """Yield what `slices` does as the tensor's own integers. Only a tensor with a `block_format` has them."""
        raise NotImplementedError

    def read(self, name: str, rows: range | None = None) -> Floats:
        """Return the tensor, or the given `rows` of it, in float32 and in one piece."""
        return np.concatenate(list(self.slices(name, rows)))

    def are_equal(self, name: str, other: "Checkpoint", other_name: str) -> bool:
        """Tell whether a tensor has the same values as one of the `other` checkpoint, which may be this one."""
        if self.tensors[name].shape != other.tensors[other_name].shape:
            return False
        return all(map(np.array_equal, self.slices(name), other.slices(other_name)))


def row_ranges(shape: list[int], rows: range | None = None) -> Iterator[range]:
    """Split a tensor's rows, or the given `rows` of it, into the slices in which it is read."""
    rows = rows or range(shape[0])
    step = max(1, _SLICE_ELEMENTS // shape[1]) if len(shape) > 1 else len(rows)
    return (range(start, min(start + step, rows.stop)) for start in rows[::step])


@contextmanager
def _open_safetensors(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except (SafetensorError, OSError) as error:
        with suppress(OSError), path.open("rb") as stream:
            refuse_lfs_pointer(stream.read(len(LFS_POINTER)), str(path))
        raise TreespecError(f"{path} is truncated or is not a safetensors file ({error}). {DOWNLOAD_AGAIN}") from None
