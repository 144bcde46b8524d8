"""Checks and times the kernels of Qwen3.5's recurrent layers at 27B's widths, and finds their share of a pass.

Their time is that of the walk's plan, of each layer's three launches, and of the replay. It leaves out the layers'
matmuls. The pass has fewer layers than 27B and a tiny output head, and a real head would make the share smaller.
"""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
from random_bundles import write_random_bundle
from random_checkpoints import QWEN3_5_27B, cut

from gpu_steps import IS_SIMULATED, Result, at_most, time_in_turns
from gpu_steps.models import BACKEND
from gpu_steps.replays import REPLAYS, copies_beyond_l2, replay_ours
from treespec.backends.base import Batch
from treespec.backends.nvidia.executors.kernel_model import read_program
from treespec.backends.nvidia.startup.gpu_info import find_gpu
from treespec.backends.nvidia.startup.prepared import PreparedBackend
from treespec.bundle.manifest import Bundle
from treespec.bundle.schema import TARGET
from treespec.utils.paths import home
from treespec.utils.progress import no_progress
from treespec_trt.arrays import to_device
from treespec_trt.deltanet import DeltaNet, WalkPlan
from treespec_trt.deltanet_check import (
    Forest,
    LayerOnDevice,
    RandomLayer,
    deltanet_bits_differ,
    deltanet_error,
    random_parents,
)
from treespec_trt.driver import Device, aligned
from treespec_trt.layout import MAX_BATCH_TOKENS
from treespec_trt.operation import Call, workspace_size
from treespec_trt.replay import PATH_WORDS, Layers, Replay, ReplayAddresses, write_path

_TINY = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
_TINY |= {
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
_CONFIG = cut(QWEN3_5_27B | {"vocab_size": 512} | (_TINY if IS_SIMULATED else {}), 4 if IS_SIMULATED else 8, mtp=False)
_ROWS = (1, 16) if IS_SIMULATED else (1, 16, 32, 64, 128, MAX_BATCH_TOKENS)
_ACCEPTED = 4  # tokens that a tree commits
_TOLERANCE, _MAX_SHARE = 1e-4, 0.15


def run(work: Path, output: Path) -> Iterator[Result]:
    bundle = write_random_bundle(work / "recurrent", _CONFIG, 500)
    layers = [node.operation for node in read_program(bundle, TARGET).nodes if isinstance(node.operation, DeltaNet)]
    seconds = {}
    with closing(Device(home() / "kernels")) as device:
        error, differs = deltanet_error(device, layers[0], 37, pending=5), deltanet_bits_differ(device, layers[0], 64)
        yield {"error": error, "same_bits_in_a_tree": not differs, "passed": error < _TOLERANCE and not differs}
        for rows in _ROWS:
            with device.temporary():
                seconds[rows] = _time_kernels(device, layers[0], rows)
            yield {"rows": rows, **{f"{name}_us": round(1e6 * each, 1) for name, each in seconds[rows].items()}}
    own, whole = seconds[16]["plan"] + len(layers) * (seconds[16]["layer"] + seconds[16]["replay"]), _time_pass(bundle)
    share = own / whole
    yield {"rows": 16, "pass_ms": round(1000 * whole, 3), "share": round(share, 3), **at_most(share, _MAX_SHARE)}


def _time_kernels(device: Device, operation: DeltaNet, rows: int) -> dict[str, float]:
    """Return the seconds of the plan, and those of one layer's launches and replay. No state is found in L2."""
    generator, is_prompt = np.random.default_rng(0), rows == MAX_BATCH_TOKENS
    layer = RandomLayer.of(operation, generator)
    on_device = LayerOnDevice(device, layer, [state := layer.random_state(generator)])
    forest = Forest(layer.random_tokens(generator, rows), random_parents(generator, rows, 1 if is_prompt else 0.5))
    tensors = {name: to_device(device, array) for name, array in on_device.inputs([forest]).items()}
    tensors["quantized"] = device.allocate(operation.outputs()["quantized"].size(rows))
    write_path(path := np.zeros(PATH_WORDS, np.int32), range(rows if is_prompt else min(rows, _ACCEPTED)))

    copies = 2 if IS_SIMULATED else copies_beyond_l2(device, state.matrices.nbytes)
    sizes = {"state": state.matrices.nbytes, "conv_state": state.window.nbytes}
    sizes |= {"present_log": 4 * rows * operation.log_width, "decay_and_beta": layer.weights["decay_and_beta"].nbytes}
    arrays = {name: Layers(device.allocate(copies * aligned(size)), aligned(size)) for name, size in sizes.items()}
    workspace, launches = device.allocate(workspace_size(operation, device, rows)), []
    for index in range(copies):
        own = {name: array.address + index * array.stride for name, array in arrays.items()}
        launches += list(operation.launches(Call(device, on_device.addresses | tensors | own, rows, 0, workspace)))
    at = ReplayAddresses(arrays["state"], arrays["conv_state"], arrays["present_log"])
    graphs = {
        "plan": list(WalkPlan().launches(Call(device, tensors, rows))) * copies,
        "layer": launches,
        "replay": Replay(device, operation, copies).launches(at, to_device(device, path)),
    }
    seconds = time_in_turns({name: replay_ours(device, each) for name, each in graphs.items()}, 7)
    return {name: each / (copies * REPLAYS) for name, each in seconds.items()}


def _time_pass(bundle: Bundle) -> float:
    """Return the seconds of a 16-row pass through the backend, which begins by committing the last one's path."""
    with closing(PreparedBackend.prepare(BACKEND, bundle, 256, find_gpu(), no_progress).open()) as gpu:
        cache = gpu.new_cache()

        def one_round() -> None:
            gpu.forward(Batch.causal([*range(16)], len(cache.tokens)), cache)
            cache.commit([*range(_ACCEPTED)])

        return time_in_turns({"pass": one_round}, 31)["pass"]
