"""The operations that launch kernels/norm.cu: the RMS norm and quantization. A row is a token."""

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
    """Add `update` to `input`, apply the RMS norm with `weights`, and quantize the result for a matmul.

    With `update_weights`, the update gets an RMS norm before it is added. Only `input` is required, and any output may
    be left out.
    """

    width: int
    epsilon: float = 0.0
    first_row: int = 0  # rows of `input` to skip; only for use without an `update`

    def outputs(self) -> dict[str, Tensor]:
        floats = Tensor.rows_of(self.width)
        return {"sum": floats, "normed": floats, "quantized": quantized_rows(self.width)}

    def launches(self, call: Call) -> Iterator[Launch]:
        inputs, *others = call.at("input", "update", "update_weights", "weights", "sum", "normed", "quantized")
        numbers = [self.width, self.width // BLOCK, 0, float(self.epsilon)]
        yield _kernel(call).launch((call.rows, 1, 1), [inputs + 4 * self.width * self.first_row, *others], numbers)


@dataclass(frozen=True)
class Quantize:
    """Quantize `input.0`, `input.1`, ... to int8, concatenated along each row."""

    width: int  # of each input
    count: int = 1

    def outputs(self) -> dict[str, Tensor]:
        return {"quantized": quantized_rows(self.count * self.width)}

    def launches(self, call: Call) -> Iterator[Launch]:
        grid = (call.rows, blocks_for(self.width // 4, _THREADS), 1)
        for index in range(self.count):
            addresses = [*call.at(f"input.{index}"), 0, 0, 0, 0, 0, *call.at("quantized")]
            numbers = [self.width, self.count * self.width // BLOCK, index * self.width, 0.0]
            yield _kernel(call).launch(grid, addresses, numbers)
