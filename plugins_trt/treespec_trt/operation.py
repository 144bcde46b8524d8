"""The interface that all GPU operations share.

An operation is a frozen dataclass of its settings. Given the addresses of its tensors, it lists its kernel launches.
The cuda-native backend and the TensorRT plugins both run exactly these launches.

Bundles store the names of the operations' classes, of their fields and of their inputs and outputs, so none of those
can be renamed. A row of an activation tensor is a token.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, ClassVar, Protocol

import numpy as np

from treespec_trt.driver import Device, Launch, aligned
from treespec_trt.layout import MAX_BATCH_TOKENS, MAX_SEQUENCES

ROWS, SLOTS = "rows", "slots"  # the dimensions that vary: the batch's tokens, and the KV cache's slots


def ring_slots(ring: int) -> str:
    """Return the dimension of a KV cache that has at most `ring` slots, or SLOTS for a `ring` of 0."""
    return f"{SLOTS}:{ring}" if ring else SLOTS


def slots_in(dimension: str, slots: int) -> int:
    """Return the size of a dimension from `ring_slots`, given that of a whole cache."""
    return min(slots, int(dimension.partition(":")[2] or slots))


@dataclass(frozen=True)
class Tensor:
    """The type and shape of a tensor."""

    dtype: str  # NumPy's name
    shape: tuple[int | str, ...]

    @classmethod
    def rows_of(cls, width: int, dtype: str = "float32") -> "Tensor":
        """Return the type of a tensor with `width` numbers for each token."""
        return cls(dtype, (1, ROWS, width))

    @classmethod
    def log_of(cls, width: int) -> "Tensor":
        """Return the type of a log, which has `width` numbers for each uncommitted token."""
        return cls("float32", (1, 1, MAX_BATCH_TOKENS, width))

    def with_rows(self, rows: int | None) -> "Tensor":
        """Return this type with its ROWS dimension fixed at `rows`, or unchanged if that is None."""
        return Tensor(self.dtype, tuple(rows if size == ROWS and rows else size for size in self.shape))

    def dimensions(self, rows: int, slots: int = 0) -> tuple[int, ...]:
        """Return the shape, with these sizes for the dimensions that vary."""
        return tuple(
            size if isinstance(size, int) else rows if size == ROWS else slots_in(size, slots) for size in self.shape
        )

    def size(self, rows: int, slots: int = 0) -> int:
        """Return the size in bytes."""
        return math.prod(self.dimensions(rows, slots)) * np.dtype(self.dtype).itemsize


@dataclass
class Call:
    """One call of an operation: the addresses of its tensors, and the sizes of the dimensions that vary."""

    device: Device
    addresses: Mapping[str, int]  # by the operation's own names for its inputs and outputs
    rows: int
    slots: int = 0
    workspace: int = 0  # the address of the scratch memory that is still free
    is_shared: bool = False  # whether the rows belong to several sequences, as kernels/layout.cuh describes

    @property
    def sequences(self) -> int:
        """The number of entries in `spans` and in `layout`."""
        return MAX_SEQUENCES if self.is_shared else 1

    def at(self, *names: str) -> list[int]:
        """Return the addresses of these tensors. A tensor that the call leaves out gets a null pointer."""
        return [self.addresses.get(name, 0) for name in names]

    def scratch(self, size: int) -> int:
        """Reserve `size` uninitialized bytes of the workspace, and return their address."""
        address, self.workspace = self.workspace, self.workspace + aligned(size)
        return address


class Operation(Protocol):
    """One step of a forward pass, made of one or more kernel launches."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def outputs(self) -> dict[str, Tensor]:
        """Return the type of each output that the operation can write."""

    def launches(self, call: Call) -> Iterator[Launch]:
        """Yield the kernel launches. They never depend on a tensor's contents, so a CUDA graph can record them."""


def stored_settings(settings: Any) -> dict[str, Any]:
    """Return the fields that are not at their default. So an earlier release can read what uses no later field."""
    values = asdict(settings)
    return {field.name: values[field.name] for field in fields(settings) if values[field.name] != field.default}


def workspace_size(operation: Operation, device: Device, rows: int) -> int:
    """Return the bytes of scratch memory needed for up to `rows` tokens. This also loads the kernels for `rows`."""
    list(operation.launches(call := Call(device, {}, rows)))
    return call.workspace
