"""Launching kernels/top_logits.cu."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from treespec_trt.driver import Launch, blocks_for
from treespec_trt.operation import Call, Tensor

_THREADS = 256
_PART = 4096  # logits that one thread block searches
_MOST_PARTS, _MOST_TOP = 80, 128  # whose candidates fit the merge's shared memory
DEFINES = {"THREADS": _THREADS, "PART": _PART, "MOST_PARTS": _MOST_PARTS, "MOST_TOP": _MOST_TOP}

MOST_TOKENS = _MOST_PARTS * _PART


@dataclass(frozen=True)
class TopLogits:
    """Find each row's largest `logits`, best first and with ties to the lower id, and its log-sum-exp.

    The sum is at `temperature`, if that is given. With `first_scored`, the results of earlier rows are left unwritten.
    """

    width: int
    top: int

    def __post_init__(self) -> None:
        if not 1 <= self.top <= min(_MOST_TOP, self.width) or self.width > MOST_TOKENS:
            raise ValueError(f"the top {self.top} of {self.width} logits cannot be found")

    def outputs(self) -> dict[str, Tensor]:
        tops = {"top_ids": Tensor.rows_of(self.top, "int32"), "top_logits": Tensor.rows_of(self.top)}
        return {**tops, "log_totals": Tensor.rows_of(1)}

    def launches(self, call: Call) -> Iterator[Launch]:
        kernel = partial(call.device.kernel, "top_logits.cu", DEFINES, threads=_THREADS)
        parts, options = blocks_for(self.width, _PART), call.at("first_scored", "temperature")
        found = [call.scratch(8 * call.rows * parts * self.top), call.scratch(4 * call.rows * parts)]
        addresses = [*call.at("logits"), *options, *found]
        yield kernel("top_parts").launch((parts, call.rows, 1), addresses, [self.width, self.top])
        addresses = [*found, *options, *call.at("top_ids", "top_logits", "log_totals")]
        yield kernel("top_merge").launch((call.rows, 1, 1), addresses, [parts, self.top])
