"""Views of a GGUF file's tensors, in the shapes and the order that transformers has, and taking them from the file."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from treespec.errors import TreespecError
from treespec.utils.arrays import Floats
from treespec_export.checkpoint.gguf.blocks import ID_TYPES, can_dequantize
from treespec_export.checkpoint.gguf.header import GgufTensor
from treespec_export.checkpoint.gguf.metadata import USE_ANOTHER_FILE, TranslatedConfig
from treespec_export.checkpoint.gguf.types import USE_A_COMMON_TYPE

Indices = NDArray[np.intp]


@dataclass(frozen=True)
class TensorView:
    """A tensor as transformers has it, in terms of a stored one."""

    stored: GgufTensor
    shape: list[int]
    rows: Indices | range  # for each index of the first axis, the stored one
    columns: Indices | None = None  # the same for equally wide groups of columns
    restore: Callable[[Floats], Floats] | None = None  # undoes a change of the values
    odd_columns: "TensorView | None" = None  # if set, the stored tensor holds only the even columns

    def select(self, rows: Indices | range) -> "TensorView":
        """Return a view of some of the rows, in this order."""
        return replace(self, shape=[len(rows), *self.shape[1:]], rows=np.asarray(self.rows)[rows])

    def unstack(self) -> list["TensorView"]:
        """Return a view of each matrix of a whole tensor with three axes."""
        count, height, width = self.shape
        return [TensorView(self.stored, [height, width], range(i * height, (i + 1) * height)) for i in range(count)]


@dataclass(frozen=True)
class Finder:
    """Moves tensors from `unused` to `views`. Its methods take names without the two prefixes."""

    config: TranslatedConfig
    unused: dict[str, GgufTensor]
    adds_one: bool  # the norms' weights are stored with the 1 that transformers adds when it runs
    stored_prefix: str = ""
    prefix: str = ""
    views: dict[str, TensorView] = field(default_factory=dict)

    @property
    def hidden(self) -> int:
        return self.config.count("hidden_size")

    def within(self, stored_prefix: str, prefix: str) -> "Finder":
        return replace(self, stored_prefix=self.stored_prefix + stored_prefix, prefix=self.prefix + prefix)

    def has(self, stored: str) -> bool:
        return self.stored_prefix + stored in self.unused

    def take(self, stored: str, shape: list[int], is_ids: bool = False) -> TensorView:
        """Return a view of a whole tensor, which must have this shape but for axes of length 1."""
        name, origin = self.stored_prefix + stored, self.config.origin
        if (tensor := self.unused.pop(name, None)) is None:
            raise TreespecError(f"{origin} lacks the tensor {name}. {USE_ANOTHER_FILE}")
        if not (tensor.type.name in ID_TYPES if is_ids else can_dequantize(tensor.type)):
            raise TreespecError(
                f"In {origin}, the tensor {name} has the type {tensor.type.name}, which treespec cannot read. "
                + USE_A_COMMON_TYPE
            )
        is_alike = [size for size in tensor.shape if size > 1] == [size for size in shape if size > 1]
        if not is_alike or math.prod(shape[1:]) % tensor.type.block:
            raise TreespecError(
                f"In {origin}, the tensor {name} is {tensor.type.name} of the shape {tensor.shape}, where the metadata "
                f"implies {shape}. {USE_ANOTHER_FILE}"
            )
        return TensorView(tensor, shape, range(shape[0]))

    def take_stacked(self, fused: str, heights: Mapping[str, int], rest: Sequence[int]) -> list[TensorView]:
        """Return views of several tensors, which the file may hold one above the other as the tensor `fused`."""
        if not self.has(fused):
            return [self.take(stored, [height, *rest]) for stored, height in heights.items()]
        whole, ends = self.take(fused, [sum(heights.values()), *rest]), np.cumsum(list(heights.values()))
        return [whole.select(range(end - height, end)) for end, height in zip(ends, heights.values(), strict=True)]

    def put(self, name: str, view: TensorView) -> None:
        self.views[self.prefix + name] = view

    def add(self, stored: str, name: str, shape: list[int]) -> None:
        self.put(name, self.take(stored, shape))

    def add_matrix(self, stored: str, module: str, outputs: int, inputs: int, has_bias: bool = False) -> None:
        self.add(f"{stored}.weight", f"{module}.weight", [outputs, inputs])
        if has_bias:
            self.add(f"{stored}.bias", f"{module}.bias", [outputs])

    def add_norm(self, stored: str, module: str, size: int) -> None:
        view = self.take(f"{stored}.weight", [size])
        self.put(f"{module}.weight", replace(view, restore=lambda values: values - 1) if self.adds_one else view)
