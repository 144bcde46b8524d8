"""Counts the memory traffic of a model's forward pass, by running the nodes of its cuda-native program on zeros."""

import numpy as np

from simulated.traffic import Totals, counting
from treespec.bundle.schema import TARGET
from treespec.utils.progress import no_progress
from treespec_export.graph.lowering.kernels import build_program
from treespec_export.steps.sources import read_source
from treespec_trt.arrays import run_operation, to_device
from treespec_trt.deltanet import WalkPlan
from treespec_trt.driver import enqueue_all
from treespec_trt.layout import write_layout, write_mask
from treespec_trt.operation import Call, workspace_size
from treespec_trt.replay import PATH_WORDS, Layers, Replay, ReplayAddresses, write_path
from treespec_trt.selfcheck import BatchCase


def planned_manifest(checkpoint, precision, drafter=None):
    """Return the manifest that an export would write, without reading a weight."""
    return read_source(checkpoint, drafter, precision, None, no_progress).manifest


def planned_model(checkpoint, precision):
    """Return that manifest, and the target model's program."""
    manifest = planned_manifest(checkpoint, precision)
    return manifest, build_program(manifest, TARGET)


def count_node(driver, device, program, node, rows, context, is_prompt=False):
    """Return the Totals of one node, for a batch of `rows` tokens after `context` committed ones.

    The batch is a random tree in which every token needs logits, or with `is_prompt` a chunk of a prompt in which only
    the last does. The node gets tensors of its own, so the whole model need not fit in memory. Their addresses change
    no count.
    """
    case, slots = BatchCase(context, rows, kind="prefill" if is_prompt else "tree"), context + rows + 128
    with device.temporary():
        addresses = {}
        for port, name in (node.inputs | node.outputs).items():
            tensor = program.tensors[name]
            if port in ("layout", "visible", "first_scored", "skipped", "temperature"):
                array = np.zeros(tensor.dimensions(rows), tensor.dtype)
                _fill(port, array, case)
                addresses[port] = to_device(device, array)
            elif not port.startswith("past_"):  # the kernels use the `present_` names
                addresses[port] = device.allocate(tensor.size(rows, slots))
        if "plan" in node.inputs:
            run_operation(device, WalkPlan(), rows, addresses)
        workspace = device.allocate(workspace_size(node.operation, device, rows))
        with counting(driver) as launches:
            enqueue_all(node.operation.launches(Call(device, addresses, rows, slots, workspace)), device.stream)
            device.synchronize()
    return sum((launch.totals() for launch in launches), Totals())


def count_replay(driver, device, sizes, tokens):
    """Return the Totals of committing this many tokens to one linear layer."""
    write_path(path := np.zeros(PATH_WORDS, np.int32), range(tokens))
    floats = sizes.value_width * sizes.key_dim, (sizes.conv_kernel - 1) * sizes.conv_width, tokens * sizes.log_width
    with device.temporary():
        at = ReplayAddresses(*(Layers(device.allocate(4 * count), 0) for count in floats))
        launches = Replay(device, sizes, 1).launches(at, to_device(device, path))
        with counting(driver) as counted:
            enqueue_all(launches, device.stream)
            device.synchronize()
    return counted[0].totals()


def _fill(port, array, case):
    positions, mask = case.positions_and_mask()
    if port == "layout":
        write_layout(array, case.committed, 0, positions)
    elif port == "visible":
        write_mask(array, mask)
    elif port == "temperature":
        array[:] = 1
    elif port == "first_scored" and case.kind == "prefill":
        array[:] = case.rows - 1
