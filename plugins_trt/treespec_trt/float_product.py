"""Launching kernels/float_product.cu."""

from collections.abc import Iterator
from dataclasses import dataclass

from treespec_trt.driver import Launch, blocks_for
from treespec_trt.operation import Call, Tensor

_THREADS = 64  # few, so that a router's hundred outputs spread over the whole GPU
_ROWS = 8
DEFINES = {"THREADS": _THREADS, "ROWS": _ROWS}


@dataclass(frozen=True)
class FloatProduct:
    """Multiply the floats of `input` by a plain fp32 `matrix`, and add `bias` if that is given."""

    inputs: int
    width: int  # the results in a row

    def outputs(self) -> dict[str, Tensor]:
        return {"results": Tensor.rows_of(self.width)}

    def launches(self, call: Call) -> Iterator[Launch]:
        yield call.device.kernel("float_product.cu", DEFINES, "float_product", _THREADS).launch(
            (blocks_for(call.rows, _ROWS), blocks_for(self.width, _THREADS // 32), 1),
            call.at("input", "matrix", "bias", "results"),
            [call.rows, self.inputs, self.width],
        )
