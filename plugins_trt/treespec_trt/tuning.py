"""Finds the fastest tile for a matmul, by timing each candidate on the GPU."""

import math
import time
from collections.abc import Mapping, Sequence
from functools import partial

from treespec_trt.driver import Device, blocks_for, enqueue_all
from treespec_trt.matmul import Product
from treespec_trt.operation import Call
from treespec_trt.packing import packed_size, quantized_rows

_REPEATS = 5
_TIME_LIMIT_S = 0.2  # no further repeat begins after this
_L2_FILLS = 4  # read this many times the size of L2, so that a matrix has left it before it is read again


def time_tiles(device: Device, matmul: Product, matrices: Sequence[Mapping[str, int]], rows: int) -> dict[str, float]:
    """Return the seconds that one launch takes with each tile that suits this many rows. The tiles take turns.

    `matrices` has the addresses of `first` and `second` in each layer that has this matmul. In a real forward pass the
    weights come from video memory rather than from L2, so the timed launches also go through several layers.
    """
    size = sum(packed_size(n, matmul.inputs, each) for n, each in zip(matmul.widths, matmul.formats, strict=True))
    matrices = matrices[: blocks_for(_L2_FILLS * device.attribute("L2_CACHE_SIZE"), size)]
    with device.temporary():
        tensors = {"quantized": quantized_rows(matmul.inputs), **matmul.outputs()}
        addresses = {name: device.allocate(tensor.size(rows)) for name, tensor in tensors.items()}
        calls, graphs = [Call(device, {**addresses, **each}, rows) for each in matrices], {}
        for name in matmul.tiles_for(rows):
            launches = [matmul.launch(call, name) for call in calls]
            graphs[name] = device.capture(partial(enqueue_all, launches, device.stream))
        device.synchronize()

        best, deadline = dict.fromkeys(graphs, math.inf), time.perf_counter() + _TIME_LIMIT_S
        for _ in range(_REPEATS):
            for name, replay in graphs.items():
                started = time.perf_counter()
                replay()
                device.synchronize()
                best[name] = min(best[name], (time.perf_counter() - started) / len(calls))
            if time.perf_counter() > deadline:
                break
    return best
