"""What every operation of a pass has in common.

An operation is a frozen dataclass of its settings. Given the addresses of its tensors, it lists its kernel launches.
The cuda-native backend and the TensorRT plugin both put exactly those on their stream.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np

from treespec_trt.driver import Device, Launch, aligned

ROWS, SLOTS = "rows", "slots"  # the dimensions that vary: a pass's rows, and a cache's slots


@dataclass(frozen=True)
class Tensor:
    """The type and shape of a tensor."""

    dtype: str  # NumPy's name
    shape: tuple[int | str, ...]

    @classmethod
    def rows_of(cls, width: int, dtype: str = "float32") -> "Tensor":
        return cls(dtype, (1, ROWS, width))

    def with_rows(self, rows: int | None) -> "Tensor":
        """Fix its rows, if a number is given."""
        return Tensor(self.dtype, tuple(rows if size == ROWS and rows else size for size in self.shape))

    def dimensions(self, rows: int, slots: int = 0) -> tuple[int, ...]:
        return tuple({ROWS: rows, SLOTS: slots}[size] if isinstance(size, str) else size for size in self.shape)

    def size(self, rows: int, slots: int = 0) -> int:
        """Return its bytes."""
        return math.prod(self.dimensions(rows, slots)) * np.dtype(self.dtype).itemsize


@dataclass
class Call:
    """One use of an operation: where its tensors are, and how large."""

    device: Device
    addresses: Mapping[str, int]  # by the operation's own names for its inputs and outputs
    rows: int
    slots: int = 0
    workspace: int = 0  # where the scratch memory that is still free begins

    def at(self, *names: str) -> list[int]:
        """Return these tensors' addresses. One that the call leaves out gets a null pointer."""
        return [self.addresses.get(name, 0) for name in names]

    def scratch(self, size: int) -> int:
        """Take that many bytes of the workspace, which may hold anything, and return their address."""
        address, self.workspace = self.workspace, self.workspace + aligned(size)
        return address


class Operation(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]

    def outputs(self) -> dict[str, Tensor]:
        """Describe all that it can write."""

    def launches(self, call: Call) -> Iterator[Launch]:
        """List its launches. They depend on no tensor's contents, so a CUDA graph can record them."""


def workspace_size(operation: Operation, device: Device, rows: int) -> int:
    """Return the scratch bytes that serve up to this many rows. It also loads the kernels for that many."""
    list(operation.launches(call := Call(device, {}, rows)))
    return call.workspace
