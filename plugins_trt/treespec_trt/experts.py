"""The mixture-of-experts operation: the kernels of kernels/experts.cu around two matmuls. A row is a token."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from treespec_trt.driver import Launch, blocks_for
from treespec_trt.matmul import GROUP_ROWS, Product
from treespec_trt.norm import Quantize
from treespec_trt.operation import Call, Tensor
from treespec_trt.packing import quantized_rows

_THREADS = 256
_MAX_EXPERTS = 1024
_GROUP_BYTES = 4 * (2 + 2 * GROUP_ROWS)  # the size of an ExpertGroup in kernels/matmul.cuh
DEFINES = {"THREADS": _THREADS, "MAX_EXPERTS": _MAX_EXPERTS}


@dataclass(frozen=True)
class Experts:
    """Route each token to its experts, and add up their weighted results, plus `shared` if that is given.

    It takes the tokens both as floats, in `input`, and as `quantized`. The weights are the fp32 `router`, its optional
    `bias`, and the stacked matrices of all experts, `gate_up` and `down`. These are packed, unless they are fp32. Only
    the chosen experts' weights are read. With the fp32 vector `shared_gate`, `shared` is multiplied by the sigmoid of
    its product with `input`.

    The router reads `router_input` if that is given. Four more fp32 vectors are optional: `router_bias`, `gate_up_bias`
    and `down_bias` are added to those matrices' results, and `expert_scales` multiplies the chosen experts' weights.
    `bias` only steers the choice.
    """

    hidden: int
    width: int  # the intermediate size of one expert
    bits: int  # the `Format` of `gate_up`
    count: int  # the number of experts
    chosen: int  # the number of experts for each token
    groups: int = 1
    kept_groups: int = 1
    sigmoid: bool = False  # whether the router's scores are sigmoids rather than a softmax
    normalizes: bool = False  # whether the chosen experts' weights are scaled to a sum of one
    scale: float = 1.0
    down_bits: int | None = None  # the `Format` of `down`. Programs of earlier releases have `bits` alone
    activation: str = "silu"  # as `Product.gate`
    swiglu_limit: float = 0.0

    def __post_init__(self) -> None:
        if not 1 <= self.chosen <= self.count // self.groups * self.kept_groups <= self.count <= _MAX_EXPERTS:
            raise ValueError(f"{self.chosen} of {self.count} experts cannot be chosen")

    def outputs(self) -> dict[str, Tensor]:
        return {"mixed": Tensor.rows_of(self.hidden)}

    def launches(self, call: Call) -> Iterator[Launch]:
        device, rows = call.device, call.rows
        count = rows * self.chosen  # a choice is a pair of a token and one of its experts
        kernel = partial(device.kernel, "experts.cu", DEFINES, threads=_THREADS)
        # The grid must not depend on the routing, so it covers the worst case: each chosen expert's last group of eight
        # rows holds only one.
        max_groups = (count + (GROUP_ROWS - 1) * min(self.count, count)) // GROUP_ROWS
        logits, choices, weights, gated, results = (
            call.scratch(4 * size)
            for size in (rows * self.count, count, count, count * self.width, count * self.hidden)
        )
        groups, requantized = map(call.scratch, (max_groups * _GROUP_BYTES, quantized_rows(self.width).size(count)))
        floats, quantized, router, bias, gate_up, down, shared, mixed = call.at(
            "input", "quantized", "router", "bias", "gate_up", "down", "shared", "mixed"
        )
        router_input, router_bias, gate_up_bias, down_bias, expert_scales = call.at(
            "router_input", "router_bias", "gate_up_bias", "down_bias", "expert_scales"
        )

        router_tensors = {"input": router_input or floats, "first": router, "bias": router_bias, "results": logits}
        yield from Product(self.hidden, (self.count,), (32,)).launches(Call(device, router_tensors, rows))
        rules = [self.count, self.chosen, self.groups, self.kept_groups, int(self.sigmoid), int(self.normalizes)]
        addresses = [logits, bias, expert_scales, choices, weights]
        yield kernel("route").launch((rows, 1, 1), addresses, [*rules, float(self.scale)])
        sizes = [rows, self.chosen, self.count, max_groups]
        yield kernel("group_by_expert").launch((1, 1, 1), [choices, groups], sizes)

        up_tensors = {
            "input": floats,
            "quantized": quantized,
            "first": gate_up,
            "bias": gate_up_bias,
            "expert_groups": groups,
            "results": gated,
        }
        matmul = Product(self.hidden, (2 * self.width,), (self.bits,), self.activation, self.swiglu_limit)
        yield matmul.launch(Call(device, up_tensors, rows), "16x8", max_groups)
        matmul = Product(self.width, (self.hidden,), (self.down_bits or self.bits,))
        if matmul.is_quantized:
            yield from Quantize(self.width).launches(Call(device, {"input.0": gated, "quantized": requantized}, count))
        down_tensors = {
            "input": gated,
            "quantized": requantized,
            "first": down,
            "bias": down_bias,
            "expert_groups": groups,
            "results": results,
        }
        # An expert is narrow, so each warp has few blocks of inputs. Two panels keep enough loads in flight.
        yield matmul.launch(Call(device, down_tensors, count), "32x8", max_groups, reads_choices=True)

        grid = (rows, blocks_for(self.hidden, _THREADS), 1)
        addresses = [results, weights, shared, floats, *call.at("shared_gate"), mixed]
        yield kernel("combine").launch(grid, addresses, [self.chosen, self.hidden])
