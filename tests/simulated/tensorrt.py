"""TensorRT's double. An "engine" is its ONNX graph and profiles, and runs on the addresses that were bound.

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

from simulated.driver import POISON, require
from simulated.evaluation import evaluator_of
from treespec_trt import CudaError

BORROWED = """BuilderFlag DataType ExecutionContextAllocationStrategy ILogger IProgressMonitor LayerType
NetworkDefinitionCreationFlag TensorIOMode TensorLocation nptype"""
BORROWED_FOR_PLUGINS = """IPluginCreatorV3One IPluginV3 IPluginV3OneBuild IPluginV3OneCore IPluginV3OneRuntime
PluginField PluginFieldCollection PluginFieldType TensorFormat TensorRTPhase"""
BORROWED_FOR_RTX = "ComputeCapability DynamicShapesKernelSpecializationStrategy"

_TYPES = {"float32": real.float32, "float16": real.float16, "int32": real.int32, "int64": real.int64}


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
        return OnnxParser(self, network)

    def Runtime(self, logger):
        return Runtime(self, logger)

    @property
    def IAttentionInputLayer(self):
        return IAttentionInputLayer

    def DimsExprs(self, dimensions):
        return list(dimensions)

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


def _described(value):
    """A graph input's or output's type, and its sizes, of which those that vary are names."""
    tensor = value.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    return dtype, [dimension.dim_param or dimension.dim_value for dimension in tensor.shape.dim]


def _plugin_nodes(model):
    return [node for node in model.graph.node if node.domain]


def _plugin_tensors(node, shapes):
    """Descriptors of a plugin node's inputs, given the shapes of the graph's."""
    settings = json.loads(onnx.helper.get_node_attr_value(node, "settings"))
    packed = (1, shapes["embeddings"][1], (settings["heads"] + 2 * settings["kv_heads"]) * settings["head_dim"])
    types = [real.float16] * 3 + [real.int32] * 2
    return [
        _descriptor(*each) for each in zip(types, [packed, *(shapes[name] for name in node.input[1:])], strict=True)
    ]


def _descriptor(dtype, shape):
    descriptor = real.PluginTensorDesc()
    descriptor.type, descriptor.dims, descriptor.format = dtype, shape, real.TensorFormat.LINEAR
    return descriptor


def _plugin_outputs(plugin, inputs):
    shapes = plugin.get_output_shapes([list(each.dims) for each in inputs], [], SimpleNamespace(constant=int))
    types = plugin.get_output_data_types([each.type for each in inputs])
    require(len(shapes) == len(types) == plugin.num_outputs, "the number of a plugin's outputs")
    return [_descriptor(*each) for each in zip(types, shapes, strict=True)]


def _size(descriptor):
    return -(-int(np.prod(tuple(descriptor.dims))) * descriptor.type.itemsize // 256) * 256


class IAttention:
    """As the real parser leaves it: with the keys multiplied by the root of the scale."""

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
    """Of a network's layers it shows only the attentions."""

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
    def __init__(self, trt, network):
        self._trt, self._network, self.num_errors = trt, network, 0

    def parse(self, model, path):
        self._network._model = model = onnx.load_from_string(model)
        onnx.load_external_data_for_model(model, str(Path(path).parent))
        for value in model.graph.input:
            require(not value.name.startswith("past_") or str not in map(type, _described(value)[1]), "a dynamic cache")
        self._network._layers = [IAttentionInputLayer(node) for node in model.graph.node if node.op_type == "Attention"]
        phase = real.TensorRTPhase.BUILD
        self._network._plugins = [self._trt._create_plugin(node, None, phase) for node in _plugin_nodes(model)]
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
        declared = {value.name: _described(value)[1] for value in model.graph.input}
        profiles = [
            {name: given.get(name, [shape, shape]) for name, shape in declared.items()}
            for given in config._profiles or [{}]
        ]
        require(
            not any(isinstance(size, str) for each in profiles for least, _ in each.values() for size in least),
            "profiles",
        )
        monitor.phase_start("Building", None, len(profiles))
        scratch, fields = 256, []
        for step, profile in enumerate(profiles):
            pairs = zip(_plugin_nodes(model), network._plugins, strict=True)
            scratch = max([scratch, *(self._configure(node, plugin.clone(), profile) for node, plugin in pairs)])
            require(monitor.step_complete("Building", step), "the build was cancelled")
        monitor.phase_finish("Building")
        for plugin in network._plugins:
            fields.append({field.name: field.data.tobytes().decode() for field in plugin.get_fields_to_serialize()})
        header = {"profiles": profiles, "scratch": scratch, "fields": fields, "flags": list(config._flags)}
        header["capabilities"] = config._capabilities or [self._trt._device.machine.capability]
        return memoryview(json.dumps(header).encode() + b"\n" + model.SerializeToString())

    def _configure(self, node, plugin, profile):
        """Take a plugin through the build-time calls. Return the scratch that its node needs."""
        require(plugin.get_capability_interface(real.PluginCapabilityType.BUILD) is plugin, "the build interface")
        ends = [_plugin_tensors(node, {name: shapes[end] for name, shapes in profile.items()}) for end in (0, 1)]
        ends = [inputs + _plugin_outputs(plugin, inputs) for inputs in ends]
        tensors, count = [real.DynamicPluginTensorDesc() for _ in ends[0]], len(node.input)
        for tensor, least, most in zip(tensors, *ends, strict=True):
            dims = [low if low == high else -1 for low, high in zip(least.dims, most.dims, strict=True)]
            tensor.desc, tensor.min, tensor.opt, tensor.max = (
                _descriptor(most.type, dims),
                least.dims,
                most.dims,
                most.dims,
            )
        require(all(plugin.supports_format_combination(at, tensors, count) for at in range(len(tensors))), "formats")
        plugin.configure_plugin(tensors[:count], tensors[count:])
        workspace = plugin.get_workspace_size(tensors[:count], tensors[count:])
        return _size(ends[1][0]) + sum(map(_size, ends[1][count + 2 :])) + workspace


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
        self._trt, self._header = trt, header
        self._inputs = {value.name: _described(value) for value in model.graph.input}
        self._tensors = self._inputs | {value.name: _described(value) for value in model.graph.output}
        self._plugin_nodes = _plugin_nodes(model)
        self._plugins = self._create_plugins()
        self._running = running = {}  # the pass in progress: node name -> what runs its plugin
        self._evaluate = evaluator_of(model, lambda node, packed: running[node.name](packed))
        self.num_io_tensors, self.device_memory_size_v2 = len(self._tensors), header.scratch
        self.num_optimization_profiles = len(header.profiles)
        self._handle = trt._device._new(int, "engine")  # it counts as memory until it is freed

    def __del__(self):
        self._trt._device.handles.pop(getattr(self, "_handle", None), None)

    def _create_plugins(self):
        pairs = zip(self._plugin_nodes, self._header.fields, strict=True)
        return [(node, self._trt._create_plugin(node, fields, real.TensorRTPhase.RUNTIME)) for node, fields in pairs]

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_mode(self, name):
        return real.TensorIOMode.INPUT if name in self._inputs else real.TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name):
        return _TYPES[self._tensors[name][0].name]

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
        plugins = engine._create_plugins() if self._fault == "late plugins" else engine._plugins
        self._plugins = [(node, plugin.attach_to_context(None)) for node, plugin in plugins]
        self._shapes, self._addresses, self._profile = {}, {}, engine._header.profiles[0]
        self._changes, self._changes_when_run = 0, None

    def set_optimization_profile_async(self, profile_index, stream_handle):
        self._profile, self._shapes = self._engine._header.profiles[profile_index], {}
        self._changes += 1
        return True

    def set_device_memory(self, memory, size):
        require(size >= self._engine.device_memory_size_v2 and memory % 256 == 0, "the scratch's size or alignment")
        self._scratch = memory, size
        self._changes += 1

    def set_input_shape(self, name, shape):
        least, most = self._profile[name]
        self._shapes[name] = tuple(shape)
        self._changes += 1
        return len(shape) == len(least) and bool((np.diff([least, shape, most], axis=0) >= 0).all())

    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        self._changes += 1
        return name in self._engine._tensors and memory % 256 == 0

    def get_tensor_shape(self, name):
        rows = self._shapes["embeddings"][1]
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
            plugins = {node.name: self._enqueue_plugin(node, plugin, stream_handle) for node, plugin in self._plugins}
        except CudaError:  # the real bindings turn a plugin's exception into a failure without its text
            return False
        self._changes_when_run = changes

        def run():
            require(self._changes == changes, "a context changed between its launch or capture and its run")
            self._run(plugins)

        device.submit(stream_handle, lambda: run)
        return True

    def _enqueue_plugin(self, node, plugin, stream):
        """As in TensorRT, `enqueue` is called now, and never by a replay. Its launches wait for the node's turn."""
        device, inputs = self._device, _plugin_tensors(node, self._shapes)
        outputs = _plugin_outputs(plugin, inputs)
        if self._changes_when_run != self._changes:
            plugin.set_tactic(0)
            plugin.on_shape_change(inputs, outputs)
        packed, attended, workspace = self._scratch[0] + np.cumsum([0, _size(inputs[0]), sum(map(_size, outputs[2:]))])
        sources = [int(packed), *(self._addresses[name] for name in node.input[1:])]
        results = [*(self._addresses[name] for name in node.output[:2]), int(attended)][: len(outputs)]
        if self._fault == "staged cache":
            results[0] = int(workspace)
        with device.recording(stream) as launches:
            plugin.enqueue(inputs, outputs, sources, results, int(workspace), stream)

        def run(values):
            require(values.dtype == np.float16 and values.shape == tuple(inputs[0].dims), "the plugin's input")
            device.view(*self._scratch).fill(POISON)
            device.array(packed, np.float16, values.shape)[...] = values
            for launch in launches:
                launch()()
            return device.array(attended, np.float16, tuple(outputs[2].dims)).copy() if outputs[2:] else None

        return run

    def _run(self, plugins):
        engine = self._engine
        arrays = {
            name: self._device.array(self._addresses[name], dtype, self.get_tensor_shape(name))
            for name, (dtype, _) in engine._tensors.items()
        }
        spoil(arrays, self._fault)
        engine._running.update(plugins)
        results = engine._evaluate({name: arrays[name] for name in engine._inputs})
        engine._running.clear()  # or the engine would outlive its last reference
        for name, result in results.items():
            require(
                (result.dtype, result.shape) == (arrays[name].dtype, arrays[name].shape), f"{name} is not as declared"
            )
            arrays[name][...] = result


def spoil(arrays, fault):
    """Treat a tree as a chain in its mask or positions, cut attention short, or give a drafter the wrong tokens."""
    rows = np.arange(arrays["embeddings"].shape[1])
    if fault == "wrong search" and "search" in arrays:
        arrays["search"][0] += 1
    elif fault == "wrong block" and "drafter.logits" in arrays:
        arrays["embeddings"][0, 1:] = 0
    elif fault == "wrong length" and "used_slots" in arrays:
        arrays["used_slots"][:] = arrays["first_slot"] + 1
    elif fault == "wrong position" and "layout" in arrays:
        arrays["layout"][2 : 2 + len(rows)] = arrays["layout"][0] + rows
    elif fault == "wrong position":
        arrays["positions"][:] = arrays["first_slot"] + rows
    elif fault == "wrong mask" and "layout" in arrays:
        arrays["visible"].view(np.uint8)[:] = np.packbits(np.tri(len(rows), 256, dtype=bool), axis=1, bitorder="little")
    elif fault == "wrong mask":
        mask = arrays["mask"].reshape(-1, len(rows), arrays["mask"].shape[-1])
        mask[:, np.tri(*mask.shape[1:], arrays["first_slot"][0], dtype=bool)] = 0
