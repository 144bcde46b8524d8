"""The operations on the log of hidden states that an MTP head reads, which launch kernels/hidden_log.cu.

Both find a token's row of the log and its parent in `layout` and `visible`, and take `spans` as `DeltaNet` does.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from treespec_trt.driver import Launch, blocks_for
from treespec_trt.operation import Call, Tensor

_THREADS = 128


def _launch(call: Call, kernel: str, width: int, *tensors: str) -> Launch:
    return call.device.kernel("hidden_log.cu", {}, kernel, _THREADS).launch(
        (call.rows, blocks_for(width // 4, _THREADS), 1),
        call.at(*tensors, "layout", "visible", "spans"),
        [call.rows, call.sequences, width // 4],
    )


@dataclass(frozen=True)
class LogHidden:
    """Write each token's `hidden` state to the log in place, so `present_log` must have the address of `past_log`."""

    width: int

    def outputs(self) -> dict[str, Tensor]:
        return {"present_log": Tensor.log_of(self.width)}

    def launches(self, call: Call) -> Iterator[Launch]:
        yield _launch(call, "log_hidden", self.width, "hidden", "present_log")


@dataclass(frozen=True)
class ParentHidden:
    """Gather the hidden state of each token's parent: its row of `log`, or for a root `last_hidden`."""

    width: int

    def outputs(self) -> dict[str, Tensor]:
        return {"parents": Tensor.rows_of(self.width)}

    def launches(self, call: Call) -> Iterator[Launch]:
        yield _launch(call, "parent_hidden", self.width, "last_hidden", "log", "parents")
