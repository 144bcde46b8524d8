"""Wraps our launches and PyTorch's operations for timing: as a CUDA graph that is replayed a few times and awaited."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from gpu_steps import IS_SIMULATED
from treespec_trt.driver import Device, Launch, blocks_for, enqueue_all

TORCH_DEVICE = "cpu" if IS_SIMULATED else "cuda"
REPLAYS = 1 if IS_SIMULATED else 8  # replays for each wait, so that the cost of waiting hardly counts

_L2_FILLS = 4
_MAX_COPIES = 200


def copies_beyond_l2(device: Device, size: int) -> int:
    """Return how many copies of an operand it takes so that none is still in the L2 cache when it is read again."""
    return min(blocks_for(_L2_FILLS * device.attribute("L2_CACHE_SIZE"), size), _MAX_COPIES)


def replay_ours(device: Device, launches: Sequence[Launch]) -> Callable[[], None]:
    return partial(_replay, device.capture(partial(enqueue_all, launches, device.stream)), device.synchronize)


def replay_torch(operations: Callable[[], object]) -> Callable[[], object]:
    operations()  # a first call may allocate and choose kernels, which a capture forbids
    if IS_SIMULATED:
        return operations
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        operations()
    return partial(_replay, graph.replay, torch.cuda.synchronize, operations)


def _replay(replay: Callable[[], None], wait: Callable[[], None], kept_alive: object = None) -> None:
    """Replay a graph and wait. `kept_alive` holds the owner of its tensors, since a graph does not own them."""
    for _ in range(REPLAYS):
        replay()
    wait()
