"""Counts the bytes, launches and tensor core instructions of cuda-native's forward passes, at real models' shapes.

It runs on the simulated GPU, so it needs Linux and g++ but no GPU. The weights are zeros, and each matmul has its
default tile. Bytes are counted in whole sectors of 32. The traffic to video memory is the distinct sectors of each
launch, and the traffic to L2 is the distinct sectors of each thread block. No cache is modelled beyond that.
"""

import sys
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import reduce
from importlib import import_module
from operator import add
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click
import numpy as np
from random_bundles import write_empty_checkpoint
from random_checkpoints import QWEN3_4B, QWEN3_5_27B, QWEN3_5_TOKENS, QWEN3_TOKENS, cut

from treespec.bundle.schema import TARGET, Manifest
from treespec.cli.terminal import run_program, write
from treespec.utils.paths import home
from treespec_export.graph.lowering.kernels import build_program
from treespec_trt.arrays import run_operation
from treespec_trt.attention import Attention
from treespec_trt.deltanet import DeltaNet, WalkPlan
from treespec_trt.driver import Device
from treespec_trt.experts import Experts
from treespec_trt.matmul import Product
from treespec_trt.operation import Call
from treespec_trt.packing import BLOCK, INT4_FORMATS, Format, packed_size, quantized_rows
from treespec_trt.program import Node

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
simulated, counted_pass = import_module("simulated"), import_module("simulated.counted_pass")
traffic = import_module("simulated.traffic")

Totals = Any  # of simulated.traffic

_LARGEST_TREE = 128  # a larger batch is a chunk of a prompt
_SMALL = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "vocab_size": 512}
_SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 1}
_SMALL_LINEAR = {"num_hidden_layers": 4, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
_EXPERTS = {
    "gpt-oss-20b": Experts(2880, 2880, Format.MXFP4, count=32, chosen=4, activation="swiglu_oai", swiglu_limit=7),
    "Gemma 4 26B-A4B": Experts(2816, 704, Format.INT4, count=128, chosen=8, activation="gelu"),
}


class CountedModel:
    """A model's program on a simulated GPU that counts its accesses."""

    def __init__(self, checkpoint: Path, driver: Any, device: Device) -> None:
        self.manifest, self.program = counted_pass.planned_model(checkpoint, "int4")
        self.device, self._driver = device, driver
        self._known: dict[object, Totals] = {}

    def count(self, node: Node, rows: int, context: int) -> Totals:
        """Run the node, and return its Totals."""
        is_prompt = rows > _LARGEST_TREE
        return counted_pass.count_node(self._driver, self.device, self.program, node, rows, context, is_prompt)

    def count_replay(self, operation: DeltaNet, tokens: int) -> Totals:
        return counted_pass.count_replay(self._driver, self.device, operation, tokens)

    def count_once(self, node: Node, rows: int, context: int) -> Totals:
        """Return the node's Totals, reusing those of an identical node, such as one in an earlier layer."""
        setting = (context, self.device.multiprocessors) if isinstance(node.operation, Attention) else ()
        if (key := (node.operation, *node.inputs, *node.outputs, rows, setting)) not in self._known:
            self._known[key] = self.count(node, rows, context)
        return self._known[key]


@contextmanager
def counting_gpu() -> Iterator[tuple[Any, Device]]:
    """Yield the driver of a simulated GPU that counts its accesses, and the device."""
    (libraries := home() / "simulated").mkdir(parents=True, exist_ok=True)  # keeps compiled kernels for the next run
    with (
        simulated.simulating(simulated.Machine(str(libraries), counts=True), kernels_only=True) as driver,
        closing(Device()) as device,
    ):
        yield driver, device


@contextmanager
def counted_model(
    small: bool, config: Mapping[str, Any] = QWEN3_4B, tokens: int = QWEN3_TOKENS
) -> Iterator[CountedModel]:
    if small:
        config = {**config, **_SMALL, **(_SMALL_LINEAR if "linear_num_key_heads" in config else {})}
        tokens = config["vocab_size"]
    with TemporaryDirectory() as work, counting_gpu() as (driver, device):
        yield CountedModel(write_empty_checkpoint(Path(work), config, tokens), driver, device)


def in_format(manifest: Manifest, encoding: Format) -> Manifest:
    """Describe the model as if its int4 matrices had this format. Their offsets then mean nothing."""
    layout: dict[str, Any] = {
        "block": BLOCK // encoding.scales(BLOCK),
        "minima_offset": 1 if encoding.has_minima else None,
    }
    int4 = {name: replace(tensor, **layout) for name, tensor in manifest.tensors.items() if tensor.encoding == "int4"}
    return replace(manifest, tensors=manifest.tensors | int4)


@click.group()
def main() -> None:
    """Count what cuda-native's passes do, on the simulated GPU."""


_small = click.option("--small", is_flag=True, help="Take a tiny model, to try the script.")
_multiprocessors = click.option("--multiprocessors", multiple=True, default=[28, 128], show_default=True)


@main.command()
@click.option("--context", "contexts", multiple=True, default=[0, 4096], show_default=True)
@_multiprocessors
@_small
def one_row(contexts: tuple[int, ...], multiprocessors: tuple[int, ...], small: bool) -> None:
    """Count the bytes read in a pass of one token at Qwen3-4B's shape, against the weights plus the used KV cache.

    Every node of every layer is run. Only attention depends on the context and the GPU, so only attention is run again.
    """
    with counted_model(small) as model:
        shape, nodes = model.manifest.shape, model.program.nodes
        attending = [index for index, node in enumerate(nodes) if isinstance(node.operation, Attention)]
        counts = [model.count(node, 1, 0) for node in nodes]
        layer = reduce(add, counts[attending[0] : attending[1]])
        write(f"{layer.launches} launches in a layer, and {reduce(add, counts).launches} in a pass\n")
        for model.device.multiprocessors in multiprocessors:
            for context in contexts:
                for index in attending:
                    counts[index] = model.count(nodes[index], 1, context)
                total, cache = reduce(add, counts), 4 * shape.layers * shape.kv_heads * shape.head_dim * (context + 1)
                needed = sum(tensor.nbytes for tensor in model.manifest.tensors.values()) + cache
                write(
                    f"{model.device.multiprocessors} multiprocessors, context {context}: weights and cache {needed:,}; "
                    f"read from video memory {total.memory_read:,} ({total.memory_read / needed:.4f}x), "
                    f"from L2 {total.l2_read:,} ({total.l2_read / needed:.4f}x); written {total.memory_written:,}\n"
                )


@main.command()
@click.option("--rows", "row_counts", multiple=True, default=[1, 8, 32, 64, 256], show_default=True)
@click.option("--context", "contexts", multiple=True, default=[512, 4096], show_default=True)
@_multiprocessors
@_small
def attention(
    row_counts: tuple[int, ...], contexts: tuple[int, ...], multiprocessors: tuple[int, ...], small: bool
) -> None:
    """Count what exact attention, which gives a token the same bits in any tree, costs over causal=False.

    Each distinct node is run once, and counted for every layer that has it. Bytes are those read plus those written.
    Both sides split the cache in the same way, so this leaves out what choosing the splits by batch size would save.
    """
    write("rows  context  multiprocessors    video memory, MB              L2, MB    tensor instructions\n")
    with counted_model(small) as model:
        exact = model.program.nodes
        plain = [
            replace(node, operation=replace(node.operation, causal=False))
            if isinstance(node.operation, Attention)
            else node
            for node in exact
        ]
        for rows in row_counts:
            for context in contexts:
                for model.device.multiprocessors in multiprocessors:
                    new, old = (
                        _figures(reduce(add, (model.count_once(node, rows, context) for node in nodes)))
                        for nodes in (exact, plain)
                    )
                    cells = (f"{own:>12,.0f} {own / other - 1:+7.2%}" for own, other in zip(new, old, strict=True))
                    write(f"{rows:>4}{context:>9}{model.device.multiprocessors:>17}{''.join(cells)}\n")


@main.command()
@click.option("--rows", "row_counts", multiple=True, default=[1, 16, 64], show_default=True)
@click.option("--accepted", default=4, show_default=True, help="The most tokens that a pass commits.")
@click.option("--gb-per-s", default=900.0, show_default=True, help="The bandwidth that the estimate assumes.")
@click.option("--launch-us", default=2.5, show_default=True, help="The time that it assumes for a launch.")
@click.option("--step-us", default=0.25, show_default=True, help="The time that it assumes for a row of a walk.")
@_small
def recurrent(
    row_counts: tuple[int, ...], accepted: int, gb_per_s: float, launch_us: float, step_us: float, small: bool
) -> None:
    """Count the launches and bytes of the recurrent layers' own kernels at Qwen3.5-27B's shape, with the replay.

    One layer is run, and counted for all. The rest of the pass is taken to move only its matrices, so the share of
    bytes is an upper bound. That of time is an estimate: bytes / bandwidth + launches and steps times their costs.
    """
    write("rows  launches  of all  video memory, MB  L2, MB  share of bytes  estimated ms  estimated share of time\n")
    with counted_model(small, cut(QWEN3_5_27B, mtp=False), QWEN3_5_TOKENS) as model:
        program = model.program
        (plan,) = (node for node in program.nodes if isinstance(node.operation, WalkPlan))
        layers = [node for node in program.nodes if isinstance(node.operation, DeltaNet)]
        operation = layers[0].operation
        assert isinstance(operation, DeltaNet)
        own_weights = {name for node in layers for name in node.inputs.values()}
        matrices = sum(program.tensors[name].size(0) for name in program.weights.keys() - own_weights)
        # The two more are `compact` and `replay`.
        launches = 2 + sum(len([*node.operation.launches(Call(model.device, {}, 1))]) for node in program.nodes)
        for rows in row_counts:
            layer = model.count(layers[0], rows, 0) + model.count_replay(operation, min(rows, accepted))
            own = reduce(add, [layer] * len(layers), model.count(plan, rows, 0))
            own_launches, (megabytes, l2_megabytes, _) = own.launches - len(layers) + 1, _figures(own)  # one replay
            own_ms = megabytes / gb_per_s + (own_launches * launch_us + len(layers) * rows * step_us) / 1000
            other_ms = matrices / 1e6 / gb_per_s + (launches - own_launches) * launch_us / 1000
            of_bytes, of_time = megabytes / (megabytes + matrices / 1e6), own_ms / (own_ms + other_ms)
            write(
                f"{rows:>4}{own_launches:>10}{launches:>8}{megabytes:>18,.0f}{l2_megabytes:>8,.0f}"
                f"{of_bytes:>16.1%}{own_ms:>14.2f}{of_time:>25.1%}\n"
            )
        write(f"The other weights are {matrices / 1e6:,.0f} MB.\n")


@main.command()
@click.option("--rows", "row_counts", multiple=True, default=[1], show_default=True)
@_small
def formats(row_counts: tuple[int, ...], small: bool) -> None:
    """Count the reads and instructions of one layer's matmuls at Qwen3-4B's shape, in each format of int4."""
    write("format                rows  weights, bytes  read from video memory  read from L2  tensor instructions\n")
    with counted_model(small) as model:
        for encoding in INT4_FORMATS:
            manifest = in_format(model.manifest, encoding)
            model.program = build_program(manifest, TARGET)
            matmuls = [node for node in model.program.nodes if isinstance(node.operation, Product)]
            layer = [node for node in matmuls if ".layers.0." in node.inputs["first"]]
            size = sum(each.nbytes for name, each in manifest.layer_matrices(TARGET).items() if "layers.0." in name)
            for rows in row_counts:
                total = reduce(add, (model.count(node, rows, 0) for node in layer))
                reads = f"{total.memory_read / size:>23.4f}x{total.l2_read / size:>13.4f}x"
                write(f"{encoding.name:<22}{rows:>4}{size:>16,}{reads}{total.int8_instructions:>21,}\n")


@main.command()
@click.option("--rows", "row_counts", multiple=True, default=[1, 16], show_default=True)
@_small
def experts(row_counts: tuple[int, ...], small: bool) -> None:
    """Count the bytes that one layer reads of its experts' matrices, against those of the experts that are chosen.

    The router and its inputs are random.
    """
    write("model            rows  chosen experts     their bytes  read from video memory  read from L2\n")
    with counting_gpu() as (driver, device):
        for name, real in _EXPERTS.items():
            layer = replace(real, hidden=128, width=128) if small else real
            weights = 3 * layer.hidden * layer.width
            expert_size = weights // 2 + weights // 32  # two bytes of scales for 64 weights, in both formats
            for rows in row_counts:
                with device.temporary():
                    chosen, from_memory, from_l2 = _count_experts(driver, device, layer, rows)
                size = chosen * expert_size
                write(
                    f"{name:<17}{rows:>4}{chosen:>16}{size:>16,}{from_memory / size:>23.4f}x{from_l2 / size:>13.4f}x\n"
                )


def _count_experts(driver: Any, device: Device, layer: Experts, rows: int) -> tuple[int, int, int]:
    """Return how many experts NumPy chooses, and the bytes of the matrices that are read from video memory and L2."""
    generator, shapes = np.random.default_rng(0), {"gate_up": (2 * layer.width, layer.hidden)}
    shapes["down"] = layer.hidden, layer.width
    inputs, router = (generator.standard_normal((count, layer.hidden), np.float32) for count in (rows, layer.count))
    router /= layer.hidden**0.5
    sizes = {name: packed_size(layer.count * n, k, Format(layer.bits)) for name, (n, k) in shapes.items()}
    at = {name: device.allocate(size) for name, size in sizes.items()}
    at["quantized"] = device.allocate(quantized_rows(layer.hidden).size(rows))
    with traffic.counting(driver) as launches:
        run_operation(device, layer, rows, {"input": inputs, "router": router, **at})
    readers = [launch.loads(at[name], size)["blocks"] for launch in launches for name, size in sizes.items()]
    from_memory, from_l2 = (
        traffic.SECTOR_BYTES * int(sum(map(total, readers))) for total in (np.count_nonzero, np.sum)
    )
    return len(np.unique(np.argsort(-inputs @ router.T)[:, : layer.chosen])), from_memory, from_l2


def _figures(totals: Totals) -> tuple[float, float, float]:
    sizes = (totals.memory_read + totals.memory_written) / 1e6, (totals.l2_read + totals.l2_written) / 1e6
    return *sizes, totals.fp16_instructions + totals.int8_instructions


if __name__ == "__main__":
    run_program(main)
