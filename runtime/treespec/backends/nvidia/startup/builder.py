"""Building an engine from a bundle's graph. This module runs in a child process.

If the weights are inputs of the graph, the build takes no RAM for them. TensorRT may still allocate every input and
output on the GPU while it builds. That takes the video memory of a run plus a second KV cache, since TensorRT does not
know that the past and present caches share memory. All of it is freed before the model loads.
"""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import onnx

from treespec.backends.nvidia.executors.tensorrt import Library, load_library
from treespec.backends.nvidia.registry import SPECS
from treespec.backends.nvidia.startup.rewrites import rewrite_for_tensorrt
from treespec.utils.files import write_atomically
from treespec.utils.paths import home
from treespec.utils.progress import Progress
from treespec_trt import CudaError
from treespec_trt.driver import Device
from treespec_trt.operation import slots_in

_STAGE = "Building the engine"
_STEPS = 100


def build(
    backend: str,
    graph: str,
    engine: str,
    slots: int,
    profiles: Sequence[Sequence[int]],
    capabilities: Sequence[int],
    fused: bool,
    valid_length: bool,
    progress: Progress,
) -> None:
    """Build an engine from the file `graph`, and write it to the file `engine`.

    Each of `profiles` is a smallest, a usual and a largest batch size. `fused` says that TensorRT-RTX should have a
    single kernel for the attention; if it has none, it may assemble attention from several. With `valid_length`, the
    attention is told how many slots are in use.
    """
    progress(_STAGE, 0, _STEPS)
    library, model = load_library(backend), sized_graph(Path(graph), slots)
    rewrite_for_tensorrt(model, all(map(SPECS[backend].sums_in_fp32, capabilities)))
    trt, require, plugin_faults = library.trt, library.require, list[str]()
    with ExitStack() as stack:
        device = None if library.is_rtx else stack.enter_context(closing(Device(home() / "kernels")))
        stack.enter_context(library.plugins_on(device, plugin_faults))
        os.chdir(Path(graph).parent)  # TensorRT's parser may not open a path outside ASCII on Windows
        builder = require(trt.Builder(library.logger), "start")
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(require(network, "make a network"), library.logger)  # the parser owns the weights
        if not parser.parse(model.SerializeToString(), f"./{Path(graph).name}"):
            reason = plugin_faults[0] if plugin_faults else parser.get_error(0) if parser.num_errors else ""
            raise CudaError(f"TensorRT cannot read {graph} ({reason})")
        if library.is_rtx:
            read_keys_unscaled(trt, network)
        if valid_length:
            attach_valid_length(trt, network)
        config = require(builder.create_builder_config(), "configure a build")
        config.clear_flag(trt.BuilderFlag.TF32)
        config.max_aux_streams = 0  # a pass is one chain of kernels, and more streams would cost memory
        config.progress_monitor = monitor = _make_monitor(trt, progress)
        _add_profiles(builder, config, model, profiles)
        if library.is_rtx:
            _configure_rtx(library, config, capabilities)
        built = builder.build_serialized_network(network, config) if fused or not library.is_rtx else None
        if built is None and library.is_rtx and (not fused or any("decomposable" in error for error in library.errors)):
            library.errors.clear()
            for attention in attentions_of(trt, network):
                attention.decomposable = True
            built = builder.build_serialized_network(network, config)
        engine_bytes: Any = require(built, "build the engine", plugin_faults)
        del monitor
    # An operator's input that TensorRT does not implement is dropped with no more than a warning.
    if unused := [warning for warning in library.warnings if "unused input" in warning.lower()]:
        raise CudaError(f"TensorRT would ignore part of the graph ({unused[0].strip()})")
    write_atomically(Path(engine), memoryview(engine_bytes))
    progress(_STAGE, _STEPS, _STEPS)


def sized_graph(path: Path, slots: int) -> onnx.ModelProto:
    """Load a graph without its weights, and give its KV cache the fixed size that TensorRT needs."""
    model = onnx.load(path, load_external_data=False)
    for value in (*model.graph.input, *model.graph.output):
        for dimension in value.type.tensor_type.shape.dim:
            if dimension.denotation.startswith("slots"):
                dimension.dim_value = slots_in(dimension.denotation, slots)
    return model


def _add_profiles(builder: Any, config: Any, model: onnx.ModelProto, profiles: Sequence[Sequence[int]]) -> None:
    """Add the optimisation profiles. A dimension that varies is named `rows`, or for a multiple, like `4*rows`."""

    def size(dimension: Any, rows: int) -> int:
        return int(dimension.dim_value) or rows * int(dimension.dim_param.rpartition("*")[0] or 1)

    shapes = {value.name: value.type.tensor_type.shape.dim for value in model.graph.input}
    varying = {name: dimensions for name, dimensions in shapes.items() if any(each.dim_param for each in dimensions)}
    for batch_sizes in profiles if varying else ():  # a drafter's block has one size
        profile = builder.create_optimization_profile()
        for name, dimensions in varying.items():
            profile.set_shape(name, *([size(each, rows) for each in dimensions] for rows in batch_sizes))
        if config.add_optimization_profile(profile) < 0:
            raise CudaError(f"TensorRT refuses a profile for the batch sizes {batch_sizes}")


def _configure_rtx(library: Library, config: Any, capabilities: Sequence[int]) -> None:
    trt = library.trt
    config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # or no CUDA graph can record the engine
    config.num_compute_capabilities = len(capabilities)
    for index, capability in enumerate(capabilities):
        chosen = config.set_compute_capability(getattr(trt.ComputeCapability, f"SM{capability}"), index)
        library.require(chosen, f"build for SM {capability}")


def attentions_of(trt: Any, network: Any) -> Iterator[Any]:
    """Yield the attention layers of a TensorRT network."""
    for layer in map(network.get_layer, range(network.num_layers)):
        if layer.type == trt.LayerType.ATTENTION_INPUT:
            layer.__class__ = trt.IAttentionInputLayer
            yield layer.attention


def read_keys_unscaled(trt: Any, network: Any) -> None:
    """Make each attention read the key cache directly, in place of the parser's copy that is multiplied by 1."""
    outputs = {output.name: output for output in map(network.get_output, range(network.num_outputs))}
    for attention in attentions_of(trt, network):
        # A layer's keys are found by the name of its values, which the parser passes on as they are.
        values = attention.get_input(2).name
        if values.startswith("present_values."):
            attention.set_input(1, outputs[values.replace("values", "keys")])


def attach_valid_length(trt: Any, network: Any) -> None:
    """Add the input `used_slots`, past which attention need not read. The parser would drop it from an ONNX node."""
    if attentions := list(attentions_of(trt, network)):
        used_slots = network.add_input("used_slots", trt.DataType.INT64, (1,))
        lengths = network.add_cast(used_slots, trt.DataType.INT32).get_output(0)
        for attention in attentions:
            attention.key_value_lengths = lengths


def _make_monitor(trt: Any, progress: Progress) -> Any:
    class Monitor(trt.IProgressMonitor):
        """Reports a build's progress. Phases nest, and each one subdivides the current step of its parent."""

        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self._lock = threading.Lock()
            self._phases: dict[str, list[int]] = {}  # steps done and in all, outermost first
            self._shown = 0

        def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
            with self._lock:
                self._phases[phase] = [0, max(steps, 1)]

        def phase_finish(self, phase: str) -> None:
            with self._lock:
                self._phases.pop(phase, None)

        def step_complete(self, phase: str, step: int) -> bool:
            with self._lock:
                self._phases.get(phase, [0])[0] = step + 1
                share = 0.0
                for done, steps in reversed(self._phases.values()):
                    share = (done + share) / steps
                if (shown := min(int(share * _STEPS), _STEPS - 1)) > self._shown:
                    self._shown = shown
                    progress(_STAGE, shown, _STEPS)
            return True

    return Monitor()
