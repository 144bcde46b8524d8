"""The operations that launch kernels/elementwise.cu. Either of their two outputs may be left out."""

from collections.abc import Iterator
from dataclasses import dataclass

from treespec_trt.driver import Launch, blocks_for
from treespec_trt.operation import Call, Tensor
from treespec_trt.packing import floats_and_quantized

_THREADS = 128


def _launch(call: Call, kernel: str, width: int, inputs: list[int], numbers: list[int]) -> Launch:
    return call.device.kernel("elementwise.cu", {}, kernel, _THREADS).launch(
        (call.rows, blocks_for(width // 4, _THREADS), 1), [*inputs, *call.at("results", "quantized")], numbers
    )


@dataclass(frozen=True)
class SigmoidGate:
    """Multiply `values` by the sigmoid of `gates`."""

    width: int

    def outputs(self) -> dict[str, Tensor]:
        return floats_and_quantized(self.width)

    def launches(self, call: Call) -> Iterator[Launch]:
        yield _launch(call, "sigmoid_gate", self.width, call.at("values", "gates"), [self.width // 4])


@dataclass(frozen=True)
class BlockConv:
    """Convolve `values` along a drafter's block, with zeros before it, as DFlash 2 does.

    A tap is the sum of the fp32 `base`, [2, taps, width], and of the token's row of `kernels`, [2, taps, groups].
    """

    width: int
    taps: int
    group_size: int  # the neighbouring columns that share a number of `kernels`
    side: int  # which of the two convolutions in `base` and `kernels`

    def outputs(self) -> dict[str, Tensor]:
        return floats_and_quantized(self.width)

    def launches(self, call: Call) -> Iterator[Launch]:
        numbers = [self.width, self.taps, self.group_size, self.side]
        yield _launch(call, "block_conv", self.width, call.at("values", "kernels", "base"), numbers)
