"""Times our int4 matmul against PyTorch's int4 matmul and its fp16 `linear`.

Each matrix is copied until the copies exceed L2. Each side gets its activations in the type that it wants, so no
conversion is timed.
"""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gpu_steps import IS_SIMULATED, Result, at_least, time_in_turns
from gpu_steps.bits import MODELS
from gpu_steps.replays import REPLAYS, TORCH_DEVICE, copies_beyond_l2, replay_ours, replay_torch
from treespec.utils.paths import home
from treespec_trt.arrays import to_device
from treespec_trt.driver import Device
from treespec_trt.matmul import Product
from treespec_trt.matmul_check import Quantized
from treespec_trt.operation import Call
from treespec_trt.packing import BLOCK, packed_size
from treespec_trt.tuning import time_tiles

# The target for our speed over that of PyTorch's int4 matmul, for each number of rows.
_TARGETS = {1: 1.0, 4: 1.0, 8: 1.0, 16: None, 32: 1.5, 64: 1.5, 256: None}
_AMPERE = 80  # the oldest compute capability that the int4 peer runs on
_INNER_TILES = 8  # the peer's widest packing, which gpt-fast uses

Seconds = dict[str, float]


def run(work: Path, output: Path) -> Iterator[Result]:
    with closing(Device(home() / "kernels")) as device:
        for model, matrices in MODELS.items():
            layer: dict[int, list[Seconds]] = {rows: [] for rows in _TARGETS}
            for name, (outputs, inputs, bits) in matrices.items():
                with device.temporary():
                    for rows, tile, seconds in _compare(device, outputs, inputs) if bits == 4 else ():
                        layer[rows].append(seconds)
                        yield {"model": model, "matrix": name, "rows": rows, "tile": tile, **_figures(seconds)}
            for rows, target in _TARGETS.items():
                figures = _figures({name: sum(each[name] for each in layer[rows]) for name in layer[rows][0]})
                verdict = (
                    at_least(figures["speed_over_int4"], target) if target and "speed_over_int4" in figures else {}
                )
                yield {"model": model, "matrix": "all four", "rows": rows, **figures, **verdict}


def _figures(seconds: Seconds) -> Result:
    ratios = {f"speed_over_{peer}": round(seconds[peer] / seconds["ours"], 2) for peer in seconds if peer != "ours"}
    return {f"{name}_us": round(1e6 * each, 1) for name, each in seconds.items()} | ratios


def _compare(device: Device, outputs: int, inputs: int) -> Iterator[tuple[int, str, Seconds]]:
    """Yield each number of rows, with our fastest tile and each contender's seconds for one matmul."""
    generator, matmul = np.random.default_rng(0), Product(inputs, (outputs,), (4,))
    count = copies_beyond_l2(device, size := packed_size(outputs, inputs, 4))
    ours = [Quantized.random_matrix(generator, outputs, inputs, 4).pack_on(device)]
    for _ in range(count - 1):
        ours.append(device.allocate(size))
        device.copy(ours[-1], ours[0], size)
    int4 = [random_int4_peer(outputs, inputs, TORCH_DEVICE) for _ in range(count) if device.capability >= _AMPERE]
    fp16 = [
        partial(torch.nn.functional.linear, weight=torch.randn(outputs, inputs, device=TORCH_DEVICE).half())
        for _ in range(count)
    ]
    for rows in _TARGETS:
        tiles = time_tiles(device, matmul, [{"first": address} for address in ours], rows)
        tile = device.tiles[matmul.tuning_key(rows)] = min(tiles, key=tiles.__getitem__)
        tensors = {
            "quantized": to_device(device, Quantized.random_activations(generator, rows, inputs).as_activations())
        }
        tensors["results"] = device.allocate(4 * rows * outputs)
        launches = [each for first in ours for each in matmul.launches(Call(device, tensors | {"first": first}, rows))]
        floats = torch.randn(rows, inputs, device=TORCH_DEVICE)
        contenders = {
            "ours": replay_ours(device, launches),
            **({"int4": replay_torch(partial(_apply_all, int4, floats.bfloat16()))} if int4 else {}),
            "fp16": replay_torch(partial(_apply_all, fp16, floats.half())),
        }
        yield rows, tile, {name: seconds / (count * REPLAYS) for name, seconds in time_in_turns(contenders, 9).items()}


def random_int4_peer(outputs: int, inputs: int, on: str) -> Callable[[Any], Any]:
    """Return a function that multiplies bf16 activations by a random int4 matrix in PyTorch."""
    scales_and_zeros = torch.rand(inputs // BLOCK, outputs, 2, device=on).bfloat16()
    if IS_SIMULATED and on == "cpu":
        packed = torch._convert_weight_to_int4pack_for_cpu(torch.randint(16, (outputs, inputs), dtype=torch.int32), 1)
        return lambda activations: torch._weight_int4pack_mm_for_cpu(activations, packed, BLOCK, scales_and_zeros)
    pairs = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8, device=on)
    packed = torch._convert_weight_to_int4pack(pairs, _INNER_TILES)
    return lambda activations: torch._weight_int4pack_mm(activations, packed, BLOCK, scales_and_zeros)


def _apply_all(matmuls: list[Any], activations: Any) -> None:
    for matmul in matmuls:
        matmul(activations)
