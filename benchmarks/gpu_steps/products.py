"""Times our int4 matmul against PyTorch's int4 matmul and its fp16 `linear`, and in the formats of imported models.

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

from gpu_steps import IS_SIMULATED, Result, at_least, at_most, time_in_turns
from gpu_steps.bits import IMPORTED, MODELS
from gpu_steps.replays import REPLAYS, TORCH_DEVICE, copies_beyond_l2, replay_ours, replay_torch
from treespec.utils.paths import home
from treespec_trt.arrays import to_device
from treespec_trt.driver import Device
from treespec_trt.matmul import GROUP_ROWS, Product
from treespec_trt.matmul_check import Quantized
from treespec_trt.operation import Call
from treespec_trt.packing import BLOCK, Format, packed_size
from treespec_trt.tuning import time_tiles

# The target for our speed over that of PyTorch's int4 matmul, for each number of rows.
_TARGETS = {1: 1.0, 4: 1.0, 8: 1.0, 16: None, 32: 1.5, 64: 1.5, 256: None}
_MAX_TIME_PER_BYTE = 1.1  # of an imported format, over that of plain int4
_AMPERE = 80  # the oldest compute capability that the int4 peer runs on
_INNER_TILES = 8  # the peer's widest packing, which gpt-fast uses

Seconds = dict[str, float]


def run(work: Path, output: Path) -> Iterator[Result]:
    with closing(Device(home() / "kernels")) as device:
        for index, (model, matrices) in enumerate(MODELS.items()):
            imported = IMPORTED if index == 0 else []
            layer: dict[int, list[Seconds]] = {rows: [] for rows in _TARGETS}
            for name, (outputs, inputs, bits) in matrices.items():
                with device.temporary():
                    for rows, tile, seconds in _compare(device, outputs, inputs, imported) if bits == 4 else ():
                        layer[rows].append(seconds)
                        yield {"model": model, "matrix": name, "rows": rows, "tile": tile, **_figures(seconds)}
            for rows, target in _TARGETS.items():
                seconds = {name: sum(each[name] for each in layer[rows]) for name in layer[rows][0]}
                case, figures = {"model": model, "matrix": "all four", "rows": rows}, _figures(seconds)
                speed = figures.get("speed_over_int4")
                yield case | figures | (at_least(speed, target) if target and speed is not None else {})
                for encoding in imported if rows <= GROUP_ROWS else ():
                    yield case | _time_per_byte(seconds, encoding)


def _figures(seconds: Seconds) -> Result:
    ratios = {f"speed_over_{peer}": round(seconds[peer] / seconds["ours"], 2) for peer in seconds if peer != "ours"}
    return {f"{name}_us": round(1e6 * each, 1) for name, each in seconds.items()} | ratios


def _time_per_byte(seconds: Seconds, encoding: Format) -> Result:
    """Compare an imported format with plain int4. With few rows, it should cost only its further bytes."""
    more_bytes = packed_size(64, 4096, encoding) / packed_size(64, 4096, Format.INT4)
    ratio = seconds[encoding.name.lower()] / seconds["ours"] / more_bytes
    return {"format": encoding.name, "time_per_byte": round(ratio, 2), **at_most(ratio, _MAX_TIME_PER_BYTE)}


def _compare(device: Device, outputs: int, inputs: int, imported: list[Format]) -> Iterator[tuple[int, str, Seconds]]:
    """Yield each number of rows, with our fastest tile and each contender's seconds for one matmul."""
    count = copies_beyond_l2(device, packed_size(outputs, inputs, Format.INT4))
    formats = {"ours": Format.INT4} | {encoding.name.lower(): encoding for encoding in imported}
    ours = {name: _Copies(device, outputs, inputs, encoding, count) for name, encoding in formats.items()}
    int4 = [random_int4_peer(outputs, inputs, TORCH_DEVICE) for _ in range(count) if device.capability >= _AMPERE]
    fp16 = [
        partial(torch.nn.functional.linear, weight=torch.randn(outputs, inputs, device=TORCH_DEVICE).half())
        for _ in range(count)
    ]
    for rows in _TARGETS:
        floats = torch.randn(rows, inputs, device=TORCH_DEVICE)
        contenders = {
            **{name: copies.replay(rows) for name, copies in ours.items()},
            **({"int4": replay_torch(partial(_apply_all, int4, floats.bfloat16()))} if int4 else {}),
            "fp16": replay_torch(partial(_apply_all, fp16, floats.half())),
        }
        tile = device.tiles[ours["ours"].matmul.tuning_key(rows)]
        yield rows, tile, {name: seconds / (count * REPLAYS) for name, seconds in time_in_turns(contenders, 9).items()}


class _Copies:
    """Copies of a random packed matrix on the GPU."""

    def __init__(self, device: Device, outputs: int, inputs: int, encoding: Format, count: int) -> None:
        self._device, self._generator = device, np.random.default_rng(0)
        self.matmul, size = Product(inputs, (outputs,), (encoding,)), packed_size(outputs, inputs, encoding)
        first = Quantized.random_matrix(self._generator, outputs, inputs, encoding).pack_on(device)
        self._matrices = [{"first": first}] + [{"first": device.allocate(size)} for _ in range(count - 1)]
        for matrix in self._matrices[1:]:
            device.copy(matrix["first"], first, size)

    def replay(self, rows: int) -> Callable[[], None]:
        """Choose the fastest tile, and return a function that multiplies this many rows by every copy."""
        device, matmul = self._device, self.matmul
        tiles = time_tiles(device, matmul, self._matrices, rows)
        device.tiles[matmul.tuning_key(rows)] = min(tiles, key=tiles.__getitem__)
        activations = Quantized.random_activations(self._generator, rows, matmul.inputs).as_activations()
        tensors = {"quantized": to_device(device, activations), "results": device.allocate(4 * rows * matmul.width)}
        calls = [Call(device, tensors | matrix, rows) for matrix in self._matrices]
        return replay_ours(device, [launch for call in calls for launch in matmul.launches(call)])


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
