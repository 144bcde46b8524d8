"""A test double for TensorRT. An "engine" is just the ONNX graph and its profiles, evaluated on the bound addresses.

Enums, descriptors and the base classes of plugins and loggers are those of the real tensorrt_rtx.
"""

import json
import os
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import tensorrt_rtx as real

from simulated import tensorrt_plugins as plugins
from simulated.driver import require
from simulated.evaluation import evaluator_of
from treespec_trt import CudaError

BORROWED = """BuilderFlag DataType ExecutionContextAllocationStrategy ILogger IProgressMonitor LayerType
NetworkDefinitionCreationFlag TensorIOMode TensorLocation nptype"""
BORROWED_FOR_PLUGINS = """IPluginCreatorV3One IPluginV3 IPluginV3OneBuild IPluginV3OneCore IPluginV3OneRuntime
PluginField PluginFieldCollection PluginFieldType TensorFormat TensorRTPhase"""
BORROWED_FOR_RTX = "ComputeCapability DynamicShapesKernelSpecializationStrategy"


class SimulatedTensorRt:
    def __init__(self, name, device):
        self.__name__, self._device, self._is_rtx = name, device, name == "tensorrt_rtx"
        self.__spec__ = ModuleSpec(name, None)
        self._fault = device.machine.faults.get(name.replace("_", "-"))
        self._registry = IPluginRegistry()
        for borrowed in f"{BORROWED} {BORROWED_FOR_RTX if self._is_rtx else BORROWED_FOR_PLUGINS}".split():
            setattr(self, borrowed, getattr(real, borrowed))

    def Builder(self, logger):
        return Builder(self, logger)

    def OnnxParser(self, network, logger):
        return OnnxParser(self, network, logger)

    def Runtime(self, logger):
        return Runtime(self, logger)

    @property
    def IAttentionInputLayer(self):
        return IAttentionInputLayer

    def DimsExprs(self, dimensions):
        return plugins.Expressions(dimensions)

    def get_plugin_registry(self):
        return self._registry

    def _create_plugin(self, node, settings, phase):
        require(not self._is_rtx, "TensorRT-RTX aborts on a plugin")
        attributes = {attribute.name: attribute.s.decode() for attribute in node.attribute}
        creator = self._registry._creators[node.op_type, attributes["plugin_version"], attributes["plugin_namespace"]]
        data = settings or {field.name: attributes[field.name] for field in creator.field_names}
        texts = {name: text.encode() + b"\0" for name, text in data.items()}
        fields = [real.PluginField(name, text, real.PluginFieldType.CHAR) for name, text in texts.items()]
        plugin = creator.create_plugin(node.name, real.PluginFieldCollection(fields), phase)
        require((plugin.plugin_name, plugin.plugin_version) == (creator.name, creator.plugin_version), "plugin's name")
        return plugin


class IPluginRegistry:
    def __init__(self):
        self._creators = {}

    def register_creator(self, creator, plugin_namespace):
        key = creator.name, creator.plugin_version, plugin_namespace
        return self._creators.setdefault(key, creator) is creator


class IAttention:
    """An attention layer as the real parser leaves it, with the keys multiplied by the square root of the scale."""

    def __init__(self, node):
        self._node, self._inputs = (
            node,
            [SimpleNamespace(name=name) for name in ("queries", "scaled keys", node.input[2])],
        )
        self.key_value_lengths, self.decomposable = None, False

    def get_input(self, index):
        return self._inputs[index]

    def set_input(self, index, tensor):
        require((index, tensor.name) == (1, self._node.input[1]), "attention was given another tensor than its keys")
        require(onnx.helper.get_node_attr_value(self._node, "scale") == 1, "the keys have lost their scale")
        self._inputs[index] = tensor
        return True


class IAttentionInputLayer:
    type = real.LayerType.ATTENTION_INPUT

    def __init__(self, node):
        self.attention = IAttention(node)


class INetworkDefinition:
    """A parsed network. The only layers that it exposes are the attention layers."""

    @property
    def num_layers(self):
        return len(self._layers)

    @property
    def num_outputs(self):
        return len(self._model.graph.output)

    def get_layer(self, index):
        return self._layers[index]

    def get_output(self, index):
        return SimpleNamespace(name=self._model.graph.output[index].name)

    def add_input(self, name, dtype, shape):
        element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(real.nptype(dtype)))
        self._model.graph.input.append(onnx.helper.make_tensor_value_info(name, element, shape))
        return SimpleNamespace(name=name, dtype=dtype)

    def add_cast(self, input, to_type):
        return SimpleNamespace(get_output=lambda index: SimpleNamespace(name=input.name, dtype=to_type))

    def _attach_lengths(self):
        for attention in (layer.attention for layer in self._layers):
            if lengths := attention.key_value_lengths:
                require(lengths.dtype == real.int32, "the type of key_value_lengths")
                attention._node.input[4:] = ["", "", lengths.name]


class OnnxParser:
    def __init__(self, trt, network, logger):
        self._trt, self._network, self._logger, self.num_errors = trt, network, logger, 0

    def parse(self, model, path):
        self._network._model = model = onnx.load_from_string(model)
        onnx.load_external_data_for_model(model, str(Path(path).parent))
        for value in model.graph.input:
            require(
                not value.name.startswith("past_") or str not in map(type, plugins.described(value)[1]),
                "a dynamic cache",
            )
        self._network._layers = [IAttentionInputLayer(node) for node in model.graph.node if node.op_type == "Attention"]
        # The real parser looks up its own operators by the node's type alone, and ignores the domain.
        require(not any(onnx.defs.has(node.op_type) for node in plugins.nodes_of(model)), "a plugin with ONNX's name")
        if unused := {value.name for value in model.graph.input}.difference(*(node.input for node in model.graph.node)):
            self._logger.log(real.ILogger.WARNING, f"Unused Input: {min(unused)}")
        phase = real.TensorRTPhase.BUILD
        self._network._plugins = [self._trt._create_plugin(node, None, phase) for node in plugins.nodes_of(model)]
        return True


class IOptimizationProfile:
    def __init__(self):
        self._shapes = {}

    def set_shape(self, input, min, opt, max):
        require((np.diff([min, opt, max], axis=0) >= 0).all(), f"the profile of {input}")
        self._shapes[input] = [min, max]


class IBuilderConfig:
    __slots__ = (
        "_capabilities",
        "_flags",
        "_profiles",
        "max_aux_streams",
        "num_compute_capabilities",
        "progress_monitor",
    )

    def __init__(self):
        self._profiles, self._flags, self._capabilities = [], set(), []

    def set_flag(self, flag):
        self._flags.add(flag.name)

    def clear_flag(self, flag):
        self._flags.discard(flag.name)

    def add_optimization_profile(self, profile):
        self._profiles.append(profile._shapes)
        return len(self._profiles) - 1

    def set_compute_capability(self, compute_capability, index):
        self._capabilities.append(int(compute_capability.name.removeprefix("SM")))
        return index < self.num_compute_capabilities


class Builder:
    def __init__(self, trt, logger):
        self._trt, self._logger = trt, logger
        require(
            trt._is_rtx or trt._device.has_context, "a builder without the context that the plugin's kernels are in"
        )

    def create_network(self, flags):
        return INetworkDefinition()

    def create_builder_config(self):
        return IBuilderConfig()

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network(self, network, config):
        if self._trt._fault == "no build":
            self._logger.log(real.ILogger.ERROR, "Could not find any implementation")
            return None
        network._attach_lengths()
        model, monitor = network._model, config.progress_monitor
        declared = {value.name: plugins.described(value)[1] for value in model.graph.input}
        profiles = [
            {name: given.get(name, [shape, shape]) for name, shape in declared.items()}
            for given in config._profiles or [{}]
        ]
        require(
            not any(isinstance(size, str) for each in profiles for smallest, _ in each.values() for size in smallest),
            "profiles",
        )
        monitor.phase_start("Building", None, len(profiles))
        scratch, workspaces, fields = 256, [], []
        for step, profile in enumerate(profiles):
            clones = [plugin.clone() for plugin in network._plugins]
            smallest, largest = (
                plugins.layers_of(model, clones, {name: ends[end] for name, ends in profile.items()}) for end in (0, 1)
            )
            workspaces.append([plugins.configure(*ends) for ends in zip(smallest, largest, strict=True)])
            scratch = max(
                [scratch, *(layer.scratch_size(size) for layer, size in zip(largest, workspaces[-1], strict=True))]
            )
            for layer, size in zip(smallest, workspaces[-1], strict=True) if step == 0 else ():
                layer.time(self._trt._device, size)
            require(monitor.step_complete("Building", step), "the build was cancelled")
        monitor.phase_finish("Building")
        for plugin in network._plugins:
            fields.append({field.name: field.data.tobytes().decode() for field in plugin.get_fields_to_serialize()})
        header = {"profiles": profiles, "scratch": scratch, "fields": fields, "flags": list(config._flags)}
        header["workspaces"] = workspaces  # of each plugin, in each profile
        header["capabilities"] = config._capabilities or [self._trt._device.machine.capability]
        return memoryview(json.dumps(header).encode() + b"\n" + model.SerializeToString())


class Runtime:
    def __init__(self, trt, logger):
        self._trt, self._logger = trt, logger

    def deserialize_cuda_engine(self, serialized_engine):
        require(self._trt._device.has_context, "loading an engine without a context")
        if self._trt._fault == "crash":
            os.abort()
        header, _, model = bytes(serialized_engine).partition(b"\n")
        header = SimpleNamespace(**json.loads(header))
        require(self._trt._device.machine.capability in header.capabilities, "an engine for another GPU was loaded")
        return ICudaEngine(self._trt, header, onnx.load_from_string(model))


class IRuntimeCache:
    def __init__(self):
        self._compiled = set()

    def deserialize(self, blob):
        if valid := blob.startswith(b"rows") and blob.endswith(b"."):
            self._compiled |= set(blob[4:-1].decode().split())
        return valid

    def serialize(self):
        return memoryview(f"rows {' '.join(sorted(self._compiled))}.".encode())


class IRuntimeConfig:
    __slots__ = ("_cache", "_strategy", "dynamic_shapes_kernel_specialization_strategy")

    def create_runtime_cache(self):
        return IRuntimeCache()

    def set_runtime_cache(self, cache):
        self._cache = cache
        return True

    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy


class ICudaEngine:
    def __init__(self, trt, header, model):
        self._trt, self._header, self._model = trt, header, model
        self._inputs = {value.name: plugins.described(value) for value in model.graph.input}
        self._tensors = self._inputs | {value.name: plugins.described(value) for value in model.graph.output}
        self._plugin_nodes = plugins.nodes_of(model)
        self._plugins = self._create_plugins()
        # During a forward pass, this maps each plugin node's name to the function that runs it.
        self._running = running = {}
        self._evaluate = evaluator_of(model, lambda node, inputs: running[node.name](inputs))
        self.num_io_tensors, self.device_memory_size_v2 = len(self._tensors), header.scratch
        self.num_optimization_profiles = len(header.profiles)
        self._handle = trt._device._new(int, "engine")  # a handle, so that tests notice an engine that is not freed

    def __del__(self):
        self._trt._device.handles.pop(getattr(self, "_handle", None), None)

    def _create_plugins(self):
        pairs = zip(self._plugin_nodes, self._header.fields, strict=True)
        return [self._trt._create_plugin(node, fields, real.TensorRTPhase.RUNTIME) for node, fields in pairs]

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_mode(self, name):
        return real.TensorIOMode.INPUT if name in self._inputs else real.TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name):
        return plugins.TYPES[self._tensors[name][0].name]

    def get_tensor_location(self, name):
        return real.TensorLocation.DEVICE

    def create_runtime_config(self):
        require(self._trt._is_rtx, "only TensorRT-RTX needs a runtime config")
        return IRuntimeConfig()

    def create_execution_context(self, settings):
        return IExecutionContext(self, settings)


class IExecutionContext:
    def __init__(self, engine, settings):
        self._engine, self._device, self._fault = engine, engine._trt._device, engine._trt._fault
        self._config = settings if isinstance(settings, IRuntimeConfig) else None
        strategy = settings._strategy if self._config else settings
        require(
            strategy == real.ExecutionContextAllocationStrategy.USER_MANAGED, "the double needs scratch from outside"
        )
        originals = engine._create_plugins() if self._fault == "late plugins" else engine._plugins
        self._plugins = [plugin.attach_to_context(None) for plugin in originals]
        self._shapes, self._addresses = {}, {}
        self._profile, self._workspaces = engine._header.profiles[0], engine._header.workspaces[0]
        self._changes, self._changes_when_run = 0, None

    def set_optimization_profile_async(self, profile_index, stream_handle):
        self._profile, self._shapes = self._engine._header.profiles[profile_index], {}
        self._workspaces = self._engine._header.workspaces[profile_index]
        self._changes += 1
        return True

    def set_device_memory(self, memory, size):
        require(size >= self._engine.device_memory_size_v2 and memory % 256 == 0, "the scratch's size or alignment")
        self._scratch = memory, size
        self._changes += 1

    def set_input_shape(self, name, shape):
        smallest, largest = self._profile[name]
        self._shapes[name] = tuple(shape)
        self._changes += 1
        return len(shape) == len(smallest) and bool((np.diff([smallest, shape, largest], axis=0) >= 0).all())

    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        self._changes += 1
        return name in self._engine._tensors and memory % 256 == 0

    def get_tensor_shape(self, name):
        rows = self._shapes["visible"][0] if "visible" in self._shapes else self._shapes["embeddings"][1]
        return self._shapes.get(name) or [rows if size == "rows" else size for size in self._engine._tensors[name][1]]

    def is_stream_capturable(self, stream):
        require(self._engine._trt._is_rtx, "only TensorRT-RTX has is_stream_capturable")
        return "REQUIRE_USER_ALLOCATION" in self._engine._header.flags and self._fault != "no capture"

    def execute_async_v3(self, stream_handle):
        device, changes = self._device, self._changes
        require(device.has_context, "running an engine without a context")
        require(self._addresses.keys() == self._engine._tensors.keys(), "a tensor has no address")
        for name, address in self._addresses.items():
            require(address == self._addresses[name.replace("present_", "past_")], f"{name} is not updated in place")
        if device.is_capturing:
            require(self._changes_when_run == changes, "capturing a context that has not run since it changed")
            require(not self._config or self.is_stream_capturable(stream_handle), "capturing what cannot be captured")
            eager = real.DynamicShapesKernelSpecializationStrategy.EAGER
            require(
                not self._config or self._config.dynamic_shapes_kernel_specialization_strategy == eager, "lazy kernels"
            )
            if self._fault == "empty graph":
                return True
        elif self._config and (rows := str(self._shapes["embeddings"][1])) not in self._config._cache._compiled:
            self._config._cache._compiled.add(rows)
            device.calls["compilations"] += 1
        try:
            runners = dict(self._enqueue_plugins(stream_handle))
        except CudaError:  # the real bindings turn a plugin's exception into a failure without its text
            return False
        self._changes_when_run = changes

        def run():
            require(self._changes == changes, "a context changed between its launch or capture and its run")
            self._run(runners)

        device.submit(stream_handle, lambda: run)
        return True

    def _enqueue_plugins(self, stream):
        """Yield each plugin node's name and its runner. As in TensorRT, `enqueue` is called now, not on a replay."""
        bound = self._addresses
        if self._fault == "staged cache":
            bound = {name: address for name, address in bound.items() if not name.startswith("present_keys")}
        layers = plugins.layers_of(self._engine._model, self._plugins, self._shapes)
        for layer, workspace in zip(layers, self._workspaces, strict=True):
            if self._changes_when_run != self._changes:
                layer.change_shapes()
            yield layer.node.name, layer.enqueue(self._device, bound, self._scratch[0], workspace, stream)

    def _run(self, runners):
        engine = self._engine
        arrays = {
            name: self._device.array(self._addresses[name], dtype, self.get_tensor_shape(name))
            for name, (dtype, _) in engine._tensors.items()
        }
        inject_fault(arrays, self._fault)
        engine._running.update(runners)
        results = engine._evaluate({name: arrays[name] for name in engine._inputs})
        engine._running.clear()  # the runners refer to the engine, and would keep it alive
        for name, result in results.items():
            require(
                (result.dtype, result.shape) == (arrays[name].dtype, arrays[name].shape), f"{name} is not as declared"
            )
            arrays[name][...] = result


def inject_fault(arrays, fault):
    """Corrupt the inputs: treat a tree as a chain, cut attention short, or give a drafter the wrong tokens."""
    tokens = arrays["tokens"] if "tokens" in arrays else arrays["embeddings"][0]
    rows = np.arange(len(tokens))
    if fault == "wrong search" and "search" in arrays:
        arrays["search"][0] += 1
    elif fault == "wrong block" and "drafter.logits" in arrays:
        tokens[1:] = 0
    elif fault == "wrong length" and "used_slots" in arrays:
        arrays["used_slots"][:] = arrays["first_slot"] + 1
    elif fault == "wrong position" and "layout" in arrays:
        arrays["layout"][2 : 2 + len(rows)] = arrays["layout"][0] + rows
    elif fault == "wrong position":
        arrays["positions"][:] = arrays["first_slot"] + rows
    elif fault == "wrong mask" and "layout" in arrays:
        chain = np.tri(len(rows), 32 * arrays["visible"].shape[1], dtype=bool)
        arrays["visible"].view(np.uint8)[:] = np.packbits(chain, axis=1, bitorder="little")
    elif fault == "wrong mask":
        mask = arrays["mask"].reshape(-1, len(rows), arrays["mask"].shape[-1])
        mask[:, np.tri(*mask.shape[1:], arrays["first_slot"][0], dtype=bool)] = 0
