"""The operations that launch kernels/norm.cu: the RMS norm and quantization. A row is a token."""

from collections.abc import Iterator
from dataclasses import dataclass

from treespec_trt.driver import Kernel, Launch, blocks_for
from treespec_trt.operation import Call, Tensor
from treespec_trt.packing import BLOCK, floats_and_quantized, quantized_rows

_THREADS = 256
DEFINES = {"THREADS": _THREADS}


def _kernel(call: Call, name: str = "normalize") -> Kernel:
    return call.device.kernel("norm.cu", DEFINES, name, _THREADS)


@dataclass(frozen=True)
class Normalize:
    """Add `update` to `input`, apply the RMS norm with `weights`, and quantize the result for a matmul.

    With `update_weights`, the update gets an RMS norm before it is added. With an update, `scalar` is one number that
    multiplies the sum. Only `input` is required, and any output may be left out.
    """

    width: int
    epsilon: float = 0.0
    first_row: int = 0  # rows of `input` to skip; only for use without an `update`

    def outputs(self) -> dict[str, Tensor]:
        floats = Tensor.rows_of(self.width)
        return {"sum": floats, "normed": floats, "quantized": quantized_rows(self.width)}

    def launches(self, call: Call) -> Iterator[Launch]:
        inputs, *others = call.at("input", "update", "update_weights", "weights", "scalar", *self.outputs())
        numbers = [self.width, self.width, 0, float(self.epsilon)]
        yield _kernel(call).launch((call.rows, 1, 1), [inputs + 4 * self.width * self.first_row, *others], numbers)


@dataclass(frozen=True)
class Concat:
    """Concatenate `input.0`, `input.1`, ... along each row. With `weights.0`, `input.0` gets an RMS norm, and so on."""

    width: int  # of each input
    count: int = 1
    epsilon: float = 0.0

    def outputs(self) -> dict[str, Tensor]:
        joined = floats_and_quantized(self.count * self.width)
        return {"results": joined["results"]} if self.width % BLOCK else joined

    def launches(self, call: Call) -> Iterator[Launch]:
        for index in range(self.count):
            inputs, weights, *outputs = call.at(f"input.{index}", f"weights.{index}", "results", "quantized")
            grid = (call.rows, 1 if weights else blocks_for(self.width // 4, _THREADS), 1)
            numbers = [self.width, self.count * self.width, index * self.width, float(self.epsilon)]
            yield _kernel(call).launch(grid, [inputs, 0, 0, weights, 0, 0, *outputs], numbers)


class Quantize(Concat):
    """Quantize `input.0`, `input.1`, ... to int8, concatenated along each row."""

    def outputs(self) -> dict[str, Tensor]:
        return {"quantized": quantized_rows(self.count * self.width)}


@dataclass(frozen=True)
class PerLayerGate:
    """Compute gelu(`gates`) * (norm(`projected` / sqrt(hidden)) + sqrt(width) * `embeddings`) / sqrt(2), for Gemma 4.

    `projected` and `embeddings` have `width` numbers for each layer. The RMS norm has the given `weights`.
    """

    width: int
    layer: int
    layers: int
    hidden: int
    epsilon: float

    def outputs(self) -> dict[str, Tensor]:
        return floats_and_quantized(self.width)

    def launches(self, call: Call) -> Iterator[Launch]:
        own = [address + 4 * self.layer * self.width for address in call.at("projected", "embeddings")]
        addresses = [*call.at("gates"), *own, *call.at("weights", "results", "quantized")]
        # Dividing a norm's input by sqrt(hidden) is the same as multiplying its epsilon by `hidden`.
        numbers = [self.width, self.layers * self.width, float(self.epsilon * self.hidden)]
        yield _kernel(call, "per_layer_gate").launch((call.rows, 1, 1), addresses, numbers)
