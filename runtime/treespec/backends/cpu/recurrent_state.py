"""A sequence's recurrent state in host memory, and the log of its uncommitted tokens."""

import ctypes
import math
import struct
from collections.abc import Sequence
from dataclasses import asdict
from itertools import accumulate

import numpy as np

from treespec.backends.cpu.pages import allocate_dense
from treespec.bundle.schema import Manifest
from treespec.utils.arrays import Floats
from treespec_cpu import STATE_DIM_STEP, Library, program

LOG_STEP = 16  # the logs grow by this many rows. Doubling would waste hundreds of megabytes on a large model


class RecurrentState:
    """A commit only notes the accepted path. treespec's kernels replay it in the next pass, which reads the state.

    Whatever else reads the state, or grows or frees the logs, must call `replay` first.
    """

    def __init__(self, manifest: Manifest) -> None:
        self._linear, shapes = manifest.shape.linear, manifest.state_shapes
        self._hidden = manifest.mtp_hidden
        self._numbers: Floats = allocate_dense((manifest.state_bytes // 4,), np.float32, "a recurrent state")
        pieces = np.split(self._numbers, list(accumulate(map(math.prod, shapes.values()))))
        self.arrays = {name: piece.reshape(shape) for (name, shape), piece in zip(shapes.items(), pieces, strict=False)}
        self.accepted: list[int] = []  # the rows of the log that are committed but have not been replayed
        self.log: Floats  # [linear layers, rows, log_width]
        self.hidden_log: Floats  # [rows, hidden]
        self._allocate_logs(0)

    @property
    def rows(self) -> int:
        """The number of uncommitted tokens that the logs have room for."""
        return len(self.hidden_log)

    @property
    def nbytes(self) -> int:
        return self._numbers.nbytes + self.log.nbytes + self.hidden_log.nbytes

    def reserve(self, rows: int, kept: int) -> None:
        """Move the logs to memory with room for `rows` tokens, and keep their first `kept` rows."""
        log, hidden_log = self.log, self.hidden_log
        self._allocate_logs(rows + -rows % LOG_STEP)
        self.log[:, :kept], self.hidden_log[:kept] = log[:, :kept], hidden_log[:kept]

    def commit(self, path: Sequence[int]) -> None:
        if path and self._hidden:
            self.arrays["last_hidden"][0] = self.hidden_log[path[-1]]
        self.accepted = list(path) if self._linear else []

    def replay(self) -> None:
        """Apply the accepted rows, of which there must be some."""
        self._replay_accepted()
        self.accepted = []

    def read(self) -> Floats:
        return self._numbers.copy()

    def write(self, numbers: Floats | None) -> None:
        self._numbers[:], self.accepted = 0 if numbers is None else numbers, []

    def free_logs(self) -> None:
        self._allocate_logs(0)

    def _allocate_logs(self, rows: int) -> None:
        layers, width = (self._linear.count, self._linear.spec.log_width) if self._linear else (0, 0)
        log = allocate_dense((layers, rows, width), np.float32, "the log of a recurrent state")
        self.log, self.hidden_log = log, np.zeros((rows, self._hidden), np.float32)

    def _replay_accepted(self) -> None:
        """Replay the whole path at once, as a decay of the state plus a product of its keys and deltas."""
        assert self._linear
        spec, count = self._linear.spec, len(self.accepted)
        for state, conv_state, log in zip(self.arrays["state"], self.arrays["conv_state"], self.log, strict=True):
            inputs, keys, deltas, log_decays = np.split(log[self.accepted], list(accumulate(spec.log_widths[:-1])), 1)
            conv_state[:] = np.concatenate([conv_state, inputs])[count:]
            from_each = np.cumsum(log_decays[::-1], axis=0)[::-1]  # [count, value_heads]: to the end of the path
            after_each = np.concatenate([from_each[1:], np.zeros_like(from_each[:1])])
            deltas = deltas.reshape(count, spec.value_heads, -1) * np.exp(after_each)[..., None]
            keys = keys.reshape(count, spec.key_heads, -1).repeat(spec.value_heads // spec.key_heads, axis=1)
            state *= np.exp(from_each[0])[:, None, None]
            state += np.einsum("thk,thv->hkv", keys, deltas)  # matmul would start threads that go on spinning


class NativeRecurrentState(RecurrentState):
    """A state that treespec's kernels replay, so that it has the same bits whether or not a pass does that."""

    def __init__(self, manifest: Manifest, library: Library, variant: int) -> None:
        self._library, self._variant = library, variant
        self._described = program.RecurrentState(**asdict(manifest.shape.linear.spec) if manifest.shape.linear else {})
        self.pointer = ctypes.pointer(self._described)
        super().__init__(manifest)
        for name, array in self.arrays.items():
            setattr(self._described, name, array.ctypes.data)

    def commit(self, path: Sequence[int]) -> None:
        super().commit(path)
        described = self._described
        described.accepted = struct.pack(f"{len(path)}i", *path)
        described.accepted_count, described.replayed_layers = len(path), 0

    def write(self, numbers: Floats | None) -> None:
        self._described.accepted_count = 0
        super().write(numbers)

    def _allocate_logs(self, rows: int) -> None:
        super()._allocate_logs(rows)
        described = self._described
        described.log, described.hidden_log = self.log.ctypes.data, self.hidden_log.ctypes.data
        described.log_rows = rows

    def _replay_accepted(self) -> None:
        self._library.replay(self._variant, self._described, len(self.log))


def new_native_state(manifest: Manifest, library: Library, variant: int) -> RecurrentState:
    """Make the state for a cache of treespec's operators. NumPy replays one whose sizes the kernels cannot take."""
    if (linear := manifest.shape.linear) and (linear.spec.key_dim | linear.spec.value_dim) % STATE_DIM_STEP:
        return RecurrentState(manifest)
    return NativeRecurrentState(manifest, library, variant)
