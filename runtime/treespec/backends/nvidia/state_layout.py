"""Where a sequence's recurrent state and its logs lie in video memory, behind its KV cache."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from treespec.bundle.schema import Manifest
from treespec_trt.driver import aligned
from treespec_trt.layout import MAX_BATCH_TOKENS


class LayerArrays(NamedTuple):
    """A float32 array for each of some layers. Each is aligned, since a graph takes it as a tensor of its own."""

    offset: int  # of the first, in bytes from the start of the state
    layers: int
    shape: tuple[int, ...]

    @property
    def numbers(self) -> int:
        """The length of one layer's array."""
        return math.prod(self.shape)

    @property
    def pitch(self) -> int:
        """The bytes from one layer's array to the next."""
        return aligned(4 * self.numbers)


class StateLayout:
    """The arrays of `Manifest.state_shapes` come first, and then the logs. Most models have none, and a size of 0."""

    def __init__(self, manifest: Manifest) -> None:
        self.linear, self.hidden = manifest.shape.linear, manifest.mtp_hidden
        self.size = 0  # in bytes, of all arrays
        self.state: dict[str, LayerArrays] = {}
        for name, shape in manifest.state_shapes.items():
            self.state[name] = self._append(1, shape) if name == "last_hidden" else self._append(shape[0], shape[1:])
        self.state_size = self.size  # without the logs
        # A log has a row for each uncommitted token. ONNX's TensorScatter, which writes it, needs four dimensions.
        self.logs: dict[str, LayerArrays] = {}
        if self.linear:
            self.logs["log"] = self._append(self.linear.count, (1, 1, MAX_BATCH_TOKENS, self.linear.spec.log_width))
        if self.hidden:
            self.logs["hidden_log"] = self._append(1, (1, 1, MAX_BATCH_TOKENS, self.hidden))

    def _append(self, layers: int, shape: tuple[int, ...]) -> LayerArrays:
        arrays = LayerArrays(self.size, layers, shape)
        self.size += layers * arrays.pitch
        return arrays

    def tensors(self) -> Iterator[tuple[str, int, tuple[int, ...]]]:
        """Yield the name, offset and shape of each tensor of the graphs. A log's past and present are one array."""
        for kind, arrays in (self.state | self.logs).items():
            for layer in range(arrays.layers):
                name = kind if kind in ("last_hidden", "hidden_log") else f"{kind}.{layer}"
                for prefix in ("past_", "present_") if kind in self.logs else ("",):
                    yield prefix + name, arrays.offset + layer * arrays.pitch, arrays.shape
