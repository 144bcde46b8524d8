"""Finding the fastest tile of a product, by timing each on the card."""

import math
import time
from collections.abc import Mapping, Sequence
from functools import partial

from treespec_trt.driver import Device, blocks_for, enqueue_all
from treespec_trt.operation import Call
from treespec_trt.packing import packed_size, quantized_rows
from treespec_trt.product import TILES, Product, tiles_for

_TURNS = 5
_ENOUGH_S = 0.2  # after which no further turn begins
_L2_FILLS = 4  # so that a matrix has left the L2 cache by the time it is read again


def time_tiles(device: Device, product: Product, matrices: Sequence[Mapping[str, int]], rows: int) -> dict[str, float]:
    """Return the seconds that one launch takes with each tile that suits this many rows. The tiles take turns.

    `matrices` has the addresses of `first` and `second` in each layer that has this product. In a pass their weights
    come from video memory and not from the L2 cache, so the launches here go through several layers too.
    """
    size = sum(
        packed_size(width, product.inputs, bits) for width, bits in zip(product.widths, product.bits, strict=True)
    )
    matrices = matrices[: blocks_for(_L2_FILLS * device.attribute("L2_CACHE_SIZE"), size)]
    with device.temporary():
        tensors = {"quantized": quantized_rows(product.inputs), **product.outputs()}
        addresses = {name: device.allocate(tensor.size(rows)) for name, tensor in tensors.items()}
        calls, graphs = [Call(device, {**addresses, **each}, rows) for each in matrices], {}
        for name in tiles_for(rows):
            launches = [product.launch(call, TILES[name]) for call in calls]
            graphs[name] = device.capture(partial(enqueue_all, launches, device.stream))
        device.synchronize()

        best, deadline = dict.fromkeys(graphs, math.inf), time.perf_counter() + _ENOUGH_S
        for _ in range(_TURNS):
            for name, replay in graphs.items():
                started = time.perf_counter()
                replay()
                device.synchronize()
                best[name] = min(best[name], (time.perf_counter() - started) / len(calls))
            if time.perf_counter() > deadline:
                break
    return best
