"""Launching kernels/norm.cu."""

from collections.abc import Iterator
from dataclasses import dataclass

from treespec_trt.driver import Kernel, Launch, blocks_for
from treespec_trt.operation import Call, Tensor
from treespec_trt.packing import BLOCK, quantized_rows

_THREADS = 256
DEFINES = {"THREADS": _THREADS}


def _kernel(call: Call) -> Kernel:
    return call.device.kernel("norm.cu", DEFINES, "normalize", _THREADS)


@dataclass(frozen=True)
class Normalize:
    """Add `update` to `input`, take the RMS norm with `weights`, and round it to int8 for a product.

    With `update_weights`, the update is normed before it is added. Only `input` is required, and any output may be
    left out.
    """

    width: int
    epsilon: float = 0.0
    first_row: int = 0  # of `input`, where it has no update

    def outputs(self) -> dict[str, Tensor]:
        floats = Tensor.rows_of(self.width)
        return {"sum": floats, "normed": floats, "quantized": quantized_rows(self.width)}

    def launches(self, call: Call) -> Iterator[Launch]:
        inputs, *others = call.at("input", "update", "update_weights", "weights", "sum", "normed", "quantized")
        numbers = [self.width, self.width // BLOCK, 0, float(self.epsilon)]
        yield _kernel(call).launch((call.rows, 1, 1), [inputs + 4 * self.width * self.first_row, *others], numbers)


@dataclass(frozen=True)
class Quantize:
    """Round `input.0`, `input.1`, ... to int8, side by side."""

    width: int  # of each
    count: int = 1

    def outputs(self) -> dict[str, Tensor]:
        return {"quantized": quantized_rows(self.count * self.width)}

    def launches(self, call: Call) -> Iterator[Launch]:
        grid = (call.rows, blocks_for(self.width // 4, _THREADS), 1)
        for index in range(self.count):
            addresses = [*call.at(f"input.{index}"), 0, 0, 0, 0, 0, *call.at("quantized")]
            numbers = [self.width, self.count * self.width // BLOCK, index * self.width, 0.0]
            yield _kernel(call).launch(grid, addresses, numbers)
