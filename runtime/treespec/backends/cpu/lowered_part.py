"""A program for treespec's CPU kernels, with the memory of its activations. lowering.py fills it with operations."""

import weakref
from collections import defaultdict
from collections.abc import Mapping
from ctypes import Structure
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treespec.bundle.schema import DRAFTER, TARGET, Manifest
from treespec.utils.arrays import Floats
from treespec_cpu.program import Clusters, MatMul, Program

_LINE = 16  # floats in a cache line


@dataclass(eq=False)
class Value:
    array: Floats  # [rows, width]
    # If these are set, the value is the RMS norm of `source`, which has not been computed. A matmul does that itself.
    norm: int | None = None  # the address of the norm's weights
    source: "Value | None" = None

    @property
    def address(self) -> int:
        return int(self.array.ctypes.data)

    @property
    def width(self) -> int:
        return int(self.array.shape[1])


class SplitProgram(NamedTuple):
    """A program cut where its last KV cache has been written. From there on, only tokens that get logits matter."""

    before: Program
    after: Program
    arrays: list[Floats]  # the values that `before` leaves for `after`


class LoweredPart:
    """One part's program, with the memory for a batch of up to `rows` tokens. The output head is left to the caller."""

    def __init__(self, manifest: Manifest, part: str, weights: Mapping[str, NDArray[Any]], rows: int) -> None:
        """`weights` holds the packed matrices and the fp32 tensors, by their names in the manifest."""
        self.manifest, self.spec, self.weights, self.rows = manifest, manifest.decoder(part), weights, rows
        self.operations: list[Structure] = []
        self.arrays: list[NDArray[Any]] = []  # all that the operations point to, besides the weights
        self._free: defaultdict[int, list[Floats]] = defaultdict(list)  # by width
        self.embeddings: Floats  # the input
        self.lookups: dict[str, Floats] = {}  # further inputs, by table
        self.hidden: Floats  # the output
        self.head: MatMul  # it reads `hidden`, and its results are for the caller to set
        self.clusters, self.softcap = Clusters(), 0.0  # of the head
        self._in_use = weakref.WeakSet[Value]()
        self._cut: tuple[int, list[Floats]] | None = None
        self.program: Program
        self.split: SplitProgram | None = None

    def finish(self) -> None:
        """Make the program from the operations."""
        self.program, manifest = Program(self.operations), self.manifest
        # A drafter with a cache of its own writes that for every token, after the target's last layer.
        if self._cut and self.spec.part == TARGET and not (DRAFTER in manifest.parts and manifest.kv_shapes(DRAFTER)):
            cut, arrays = self._cut
            self.split = SplitProgram(Program(self.operations[:cut]), Program(self.operations[cut:]), arrays)

    def note_attention(self, writes_cache: bool) -> None:
        """Keep track of where the attentions begin that only read a cache."""
        arrays = [*(value.array for value in self._in_use), *self.lookups.values()]
        self._cut = None if writes_cache else self._cut or (len(self.operations), arrays)

    def new_value(self, width: int) -> Value:
        """Return memory for a result. It is used again once the decoder drops the value, so it stays in the cache.

        That follows Python's reference counts. A later collection would only take more memory.
        """
        free = self._free[width]
        if not free:
            memory = np.empty(self.rows * width + _LINE, np.float32)
            free.append(memory[-memory.ctypes.data // 4 % _LINE :][: self.rows * width].reshape(self.rows, width))
            self.arrays.append(memory)
        self._in_use.add(value := Value(free.pop()))
        weakref.finalize(value, free.append, value.array).atexit = False
        return value
