"""Calls plugins as TensorRT does: in the same order, and on tensors in scratch memory, which is poisoned each time."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import onnx
import tensorrt_rtx as real

from simulated.driver import POISON, require
from treespec_trt import CudaError

TYPES = {"float32": real.float32, "float16": real.float16, "int32": real.int32, "int64": real.int64}

_GAP = 256  # poisoned bytes after each tensor in scratch memory, and after the workspace


class Expression:
    """A size as a plugin sees it during a build. It can be passed on, but cannot be used as a number."""

    def __init__(self, size):
        require(type(size) is int, f"{size!r} is no size")
        self._size = size


class Expressions(tuple):
    def __new__(cls, sizes):
        require(all(isinstance(size, Expression) for size in sizes), "a shape that is not made of expressions")
        return super().__new__(cls, sizes)


def described(value):
    """Return the type and shape of a graph's input or output. Dimensions that vary are given as names."""
    tensor = value.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    return dtype, [dimension.dim_param or dimension.dim_value for dimension in tensor.shape.dim]


def nodes_of(model):
    return [node for node in model.graph.node if node.domain]


def layers_of(model, plugins, input_shapes):
    """Return a `Layer` for each plugin node. Tensors between nodes get the types and shapes that the plugins report."""
    known = {
        each.name: _descriptor(TYPES[described(each)[0].name], input_shapes[each.name]) for each in model.graph.input
    }
    layers = []
    for node, plugin in zip(nodes_of(model), plugins, strict=True):
        if node.op_type == "TreeAttention":  # its first input comes from standard operators
            settings = json.loads(onnx.helper.get_node_attr_value(node, "settings"))
            width = (settings["heads"] + 2 * settings["kv_heads"]) * settings["head_dim"]
            known[node.input[0]] = _descriptor(real.float16, (1, input_shapes["embeddings"][1], width))
        inputs = [known[name] for name in node.input]
        expressions = [Expressions([Expression(size) for size in each.dims]) for each in inputs]
        shapes = plugin.get_output_shapes(expressions, [], SimpleNamespace(constant=Expression))
        types = plugin.get_output_data_types([each.type for each in inputs])
        require(0 < len(node.output) == len(shapes) == len(types) == plugin.num_outputs, "a plugin's outputs")
        outputs = [
            _descriptor(dtype, [each._size for each in shape]) for dtype, shape in zip(types, shapes, strict=True)
        ]
        known.update(zip(node.output, outputs, strict=True))
        layers.append(Layer(node, plugin, inputs, outputs))
    return layers


def configure(smallest, largest):
    """Make the build's calls to a plugin, given its layer at both ends of a profile. Return its workspace size."""
    plugin, count, tensors = largest.plugin, len(largest.inputs), []
    require(plugin.get_capability_interface(real.PluginCapabilityType.BUILD) is plugin, "the build interface")
    for low, high in zip(smallest.inputs + smallest.outputs, largest.inputs + largest.outputs, strict=True):
        tensors.append(tensor := real.DynamicPluginTensorDesc())
        tensor.desc = _descriptor(high.type, [a if a == b else -1 for a, b in zip(low.dims, high.dims, strict=True)])
        tensor.min, tensor.opt, tensor.max = low.dims, high.dims, high.dims
    require(all(plugin.supports_format_combination(at, tensors, count) for at in range(len(tensors))), "formats")
    plugin.configure_plugin(tensors[:count], tensors[count:])
    with suppress(CudaError):  # the real bindings print the exception, and go on without a workspace
        return plugin.get_workspace_size(tensors[:count], tensors[count:])
    return 0


@dataclass
class Layer:
    """A plugin node with the descriptors of its tensors, for one set of shapes."""

    node: onnx.NodeProto
    plugin: object
    inputs: list
    outputs: list

    def scratch_size(self, workspace):
        """Return the bytes of scratch memory for the workspace and for every tensor but the weights and past caches."""
        return self._place(
            {name: 0 for name in self.node.input if name.startswith(("weights.", "past_"))}, 0, workspace
        )[-1]

    def change_shapes(self):
        self.plugin.set_tactic(0)
        self.plugin.on_shape_change(self.inputs, self.outputs)

    def time(self, device, workspace):
        """Run the plugin as a builder may: on arbitrary bytes, with a separate buffer for every input and output."""
        size = self._place({}, 0, workspace)[-1]
        (_, memory), (_, stream) = device.cuMemAlloc(size), device.cuStreamCreate(0)
        self.change_shapes()
        run = self.enqueue(device, {}, int(memory), workspace, int(stream))
        generator = np.random.default_rng(0)
        run(
            [
                np.frombuffer(generator.bytes(_size(each)), _dtype(each)).reshape(tuple(each.dims))
                for each in self.inputs
            ]
        )
        device.cuStreamDestroy(stream)
        device.cuMemFree(memory)

    def enqueue(self, device, bound, scratch, workspace, stream):
        """Call the plugin's `enqueue`, and return a function that later runs its launches on the node's inputs.

        `bound` has the addresses of the engine's inputs and outputs. Every other tensor is in scratch memory.
        """
        addresses, workspace_at, end = self._place(bound, scratch, workspace)
        count, names = len(self.inputs), [*self.node.input, *self.node.output]
        device.calls["plugin enqueues"] += 1
        with device.recording(stream) as launches:
            self.plugin.enqueue(self.inputs, self.outputs, addresses[:count], addresses[count:], workspace_at, stream)
        tensors = [
            (at, _dtype(each), tuple(each.dims)) for at, each in zip(addresses, self.inputs + self.outputs, strict=True)
        ]

        def run(values):
            device.view(scratch, end - scratch).fill(POISON)
            arrays = [device.array(*tensor) for tensor in tensors]
            staged = [
                (array, value) for name, array, value in zip(names, arrays, values, strict=False) if name not in bound
            ]
            for array, value in zip(arrays, values, strict=False):
                require((value.dtype, value.shape) == (array.dtype, array.shape), "a plugin's input")
            for array, value in staged:
                array[...] = value
            for launch in launches:
                launch()()
            require(all(array.tobytes() == value.tobytes() for array, value in staged), "a plugin wrote to its input")
            ends = [
                at + array.nbytes for name, at, array in zip(names, addresses, arrays, strict=True) if name not in bound
            ]
            for at in (*ends, workspace_at + workspace):
                require((device.view(at, _GAP) == POISON).all(), "a plugin wrote past a tensor or its workspace")
            return [array if name in bound else array.copy() for name, array in zip(names, arrays, strict=True)][count:]

        return run

    def _place(self, bound, start, workspace):
        """Return the addresses of the inputs and outputs, that of the workspace, and the end of the scratch in use."""
        addresses, free = [], start
        for name, descriptor in zip([*self.node.input, *self.node.output], self.inputs + self.outputs, strict=True):
            addresses.append(bound.get(name, free))
            free += 0 if name in bound else -(-_size(descriptor) // 256) * 256 + _GAP
        return addresses, free, free + workspace + _GAP


def _descriptor(dtype, shape):
    require(math.prod(shape) < 2**31, "a tensor of more elements than TensorRT allows")
    descriptor = real.PluginTensorDesc()
    descriptor.type, descriptor.dims, descriptor.format = dtype, shape, real.TensorFormat.LINEAR
    return descriptor


def _dtype(descriptor):
    return np.dtype(real.nptype(descriptor.type))


def _size(descriptor):
    return math.prod(descriptor.dims) * descriptor.type.itemsize
