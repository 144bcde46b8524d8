"""Launching a mixture of experts: kernels/experts.cu, around two products."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from treespec_trt.driver import Launch, blocks_for
from treespec_trt.norm import Quantize
from treespec_trt.operation import Call, Tensor
from treespec_trt.packing import quantized_rows
from treespec_trt.product import GROUP_ROWS, TILES, Product

_THREADS = 256
_MOST_EXPERTS = 1024
_GROUP_BYTES = 4 * (2 + 2 * GROUP_ROWS)  # of an ExpertGroup
DEFINES = {"THREADS": _THREADS, "MOST_EXPERTS": _MOST_EXPERTS}


@dataclass(frozen=True)
class Experts:
    """Route each row, and add up its chosen experts' results by weight, with `shared` if that is given.

    It takes the rows as floats in `input` and as `quantized`, the fp32 `router` and perhaps its `bias`, and the packed
    stacks `gate_up` and `down`. Only the chosen experts' weights are read. With 32 `bits`, the stacks are plain.
    """

    hidden: int
    width: int  # of an expert
    bits: int
    count: int
    chosen: int  # for each row
    groups: int = 1
    kept_groups: int = 1
    sigmoid: bool = False  # else the scores are a softmax
    normalizes: bool = False  # the chosen scores, to a sum of one
    scale: float = 1.0

    def __post_init__(self) -> None:
        if not 1 <= self.chosen <= self.count // self.groups * self.kept_groups <= self.count <= _MOST_EXPERTS:
            raise ValueError(f"{self.chosen} of {self.count} experts cannot be chosen")

    def outputs(self) -> dict[str, Tensor]:
        return {"mixed": Tensor.rows_of(self.hidden)}

    def launches(self, call: Call) -> Iterator[Launch]:
        device, rows = call.device, call.rows
        count = rows * self.chosen  # of choices, each a row and one of its experts
        kernel = partial(device.kernel, "experts.cu", DEFINES, threads=_THREADS)
        # The grid is sized for the most groups that there can be: each chosen expert may leave one almost empty.
        most_groups = (count + (GROUP_ROWS - 1) * min(self.count, count)) // GROUP_ROWS
        logits, choices, weights, gated, results = (
            call.scratch(4 * size)
            for size in (rows * self.count, count, count, count * self.width, count * self.hidden)
        )
        groups, requantized = map(call.scratch, (most_groups * _GROUP_BYTES, quantized_rows(self.width).size(count)))
        floats, quantized, router, bias, gate_up, down, shared, mixed = call.at(
            "input", "quantized", "router", "bias", "gate_up", "down", "shared", "mixed"
        )

        scoring = Call(device, {"input": floats, "first": router, "results": logits}, rows)
        yield from Product(self.hidden, (self.count,), (32,)).launches(scoring)
        rules = [self.count, self.chosen, self.groups, self.kept_groups, int(self.sigmoid), int(self.normalizes)]
        yield kernel("route").launch((rows, 1, 1), [logits, bias, choices, weights], [*rules, float(self.scale)])
        sizes = [rows, self.chosen, self.count, most_groups]
        yield kernel("group_by_expert").launch((1, 1, 1), [choices, groups], sizes)

        up = {"input": floats, "quantized": quantized, "first": gate_up, "expert_groups": groups, "results": gated}
        product = Product(self.hidden, (2 * self.width,), (self.bits,), "silu")
        yield product.launch(Call(device, up, rows), TILES["16x8"], most_groups)
        if product.is_quantized:
            yield from Quantize(self.width).launches(Call(device, {"input.0": gated, "quantized": requantized}, count))
        back = {"input": gated, "quantized": requantized, "first": down, "expert_groups": groups, "results": results}
        product = Product(self.width, (self.hidden,), (self.bits,))
        # An expert is narrow, so a warp has few blocks of inputs, and needs two panels to keep enough loads in flight.
        yield product.launch(Call(device, back, count), TILES["32x8"], most_groups, reads_choices=True)

        grid = (rows, blocks_for(self.hidden, _THREADS), 1)
        yield kernel("combine").launch(grid, [results, weights, shared, mixed], [self.chosen, self.hidden])
