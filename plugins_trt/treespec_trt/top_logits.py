"""The operation that finds each token's largest logits, which launches kernels/top_logits.cu."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from treespec_trt.driver import Launch, blocks_for
from treespec_trt.operation import Call, Tensor

_THREADS = 256
_PART = 4096  # logits that one thread block searches
_MAX_PARTS, _MAX_TOP = 80, 128  # up to these limits, the merge's candidates fit in shared memory
DEFINES = {"THREADS": _THREADS, "PART": _PART, "MAX_PARTS": _MAX_PARTS, "MAX_TOP": _MAX_TOP}

MAX_VOCAB = _MAX_PARTS * _PART  # the largest vocabulary


@dataclass(frozen=True)
class TopLogits:
    """Find each token's `top` largest `logits`, best first and with ties to the lower id, and their logsumexp.

    The output `log_totals` is the logsumexp of all the token's logits, divided by `temperature` if that is given.
    `first_scored` is the first token whose logits are needed, and the results of earlier tokens are left unwritten.
    In a shared pass, `temperature` has a number for each token. With `token_ids`, fp32 [width], `top_ids` has that
    vector's entries in place of the logits' indices.
    """

    width: int
    top: int

    def __post_init__(self) -> None:
        if not 1 <= self.top <= min(_MAX_TOP, self.width) or self.width > MAX_VOCAB:
            limits = f"the limits are {_MAX_TOP} and {MAX_VOCAB}"
            raise ValueError(f"the top {self.top} of {self.width} logits cannot be found: {limits}")

    def outputs(self) -> dict[str, Tensor]:
        tops = {"top_ids": Tensor.rows_of(self.top, "int32"), "top_logits": Tensor.rows_of(self.top)}
        return {**tops, "log_totals": Tensor.rows_of(1)}

    def launches(self, call: Call) -> Iterator[Launch]:
        kernel = partial(call.device.kernel, "top_logits.cu", DEFINES, threads=_THREADS)
        parts, options = blocks_for(self.width, _PART), call.at("first_scored", "temperature")
        step = int(call.is_shared)
        found = [call.scratch(8 * call.rows * parts * self.top), call.scratch(4 * call.rows * parts)]
        addresses = [*call.at("logits"), *options, *found]
        yield kernel("top_parts").launch((parts, call.rows, 1), addresses, [self.width, self.top, step])
        addresses = [*found, *options, *call.at("token_ids", "top_ids", "top_logits", "log_totals")]
        yield kernel("top_merge").launch((call.rows, 1, 1), addresses, [parts, self.top, step])
