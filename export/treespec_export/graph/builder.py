"""A thin layer over onnx-ir: nodes, constants, and weights that stay in the bundle's weights file."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from treespec.bundle.manifest import WEIGHTS
from treespec.bundle.schema import StoredTensor

MICROSOFT = "com.microsoft"
FLOAT, HALF, INT32, INT64 = ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.INT32, ir.DataType.INT64

_OPSET = 24  # the first opset that has TensorScatter
_END = np.iinfo(np.int64).max

Dimensions = Sequence[int | str]


class Graph:
    """An ONNX graph under construction.

    In shapes, the symbolic dimension "rows" is the number of tokens in the batch, and "slots" is the length of the KV
    cache. Both names are part of the bundle's format.
    """

    def __init__(
        self, tensors: Mapping[str, StoredTensor], slots: int | None = None, num_tokens: int | None = None
    ) -> None:
        """Start an empty graph. `slots` and `num_tokens` replace "slots" and "rows" with fixed sizes.

        A fixed slots dimension keeps "slots" as its ONNX denotation, so that the runtime can find it and resize it.
        """
        self.tensors = tensors
        self._slots, self._num_tokens = slots, num_tokens
        self._graph = ir.Graph([], [], nodes=[], opset_imports={"": _OPSET}, name="decoder")
        self._casts: dict[tuple[ir.Value, ir.DataType], ir.Value] = {}
        self._inputs: dict[str, ir.Value] = {}
        self._externals: dict[tuple[object, ...], ir.Value] = {}

    def input(self, name: str, dtype: ir.DataType, shape: Dimensions) -> ir.Value:
        """Return the named input. It is declared on first use, so that a graph has no input that it ignores."""
        if name not in self._inputs:
            self._inputs[name] = ir.val(name, dtype, self._shape(shape))
            self._graph.inputs.append(self._inputs[name])
        return self._inputs[name]

    def output(self, value: ir.Value, name: str, dtype: ir.DataType, shape: Dimensions) -> None:
        value.name, value.type, value.shape = name, ir.TensorType(dtype), self._shape(shape)
        self._graph.outputs.append(value)

    def token_dimension(self, times: int = 1) -> int | str:
        """Return the dimension for `times` times the number of tokens in the batch, as a size or a symbol."""
        return times * self._num_tokens if self._num_tokens else "rows" if times == 1 else f"{times}*rows"

    def _shape(self, shape: Dimensions) -> ir.Shape:
        shape = [self.token_dimension() if size == "rows" else size for size in shape]
        if self._slots is None:
            return ir.Shape(shape)
        sizes = [self._slots if size == "slots" else size for size in shape]
        return ir.Shape(sizes, denotations=["slots" if size == "slots" else None for size in shape])

    def node(
        self, operator: str, *inputs: ir.Value | None, outputs: int, domain: str = "", **attributes: Any
    ) -> Sequence[ir.Value]:
        """Add a node, and return its outputs."""
        node = ir.node(operator, inputs, attributes, domain=domain, num_outputs=outputs)
        self._graph.opset_imports.setdefault(domain, 1)
        self._graph.append(node)
        return node.outputs

    def op(self, operator: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        """Add a node with one output, and return that output."""
        return self.node(operator, *inputs, outputs=1, **attributes)[0]

    def constant(self, values: Any, dtype: type = np.int64) -> ir.Value:
        return self.op("Constant", value=ir.tensor(np.asarray(values, dtype)))

    def scalar(self, value: float) -> ir.Value:
        """Return a float32 constant of the shape [1]."""
        return self.constant([value], np.float32)

    def reshape(self, value: ir.Value, *shape: int) -> ir.Value:
        return self.op("Reshape", value, self.constant(shape))

    def slice(self, value: ir.Value, axis: int, start: int | ir.Value, stop: int | ir.Value = _END) -> ir.Value:
        bounds = (self.constant([bound]) if isinstance(bound, int) else bound for bound in (start, stop))
        return self.op("Slice", value, *bounds, self.constant([axis]))

    def cast(self, value: ir.Value, source: ir.DataType, target: ir.DataType) -> ir.Value:
        """Cast a value, reusing any earlier cast of it. Narrowing a value that was widened returns the original."""
        if source != target and (value, target) not in self._casts:
            self._casts[value, target] = cast = self.op("Cast", value, to=target)
            if target.bitwidth > source.bitwidth:
                self._casts[cast, source] = value
        return self._casts.get((value, target), value)

    def weight(self, name: str, dtype: ir.DataType = FLOAT) -> ir.Value:
        """Return an unquantized tensor of the weights file, cast to `dtype`."""
        stored = self.tensors[name]
        stored_type = HALF if stored.encoding == "fp16" else FLOAT
        return self.cast(self.external(name, stored.offset, stored_type, stored.shape), stored_type, dtype)

    def scales(self, name: str, dtype: ir.DataType, shape: Sequence[int]) -> ir.Value:
        """Return the scales of a quantized matrix, cast to `dtype`."""
        offset = self.tensors[name].scales_offset
        assert offset is not None
        return self.cast(self.external(f"{name}.scales", offset, HALF, shape), HALF, dtype)

    def external(self, name: str, offset: int, dtype: ir.DataType, shape: Sequence[int]) -> ir.Value:
        """Return an initializer that points into the weights file, so the graph stays far below protobuf's 2 GB."""
        if (key := (offset, dtype, *shape)) in self._externals:
            return self._externals[key]
        if name in self._graph.initializers:
            name = f"{name}.{len(self._externals)}"
        length = math.prod(shape) * dtype.bitwidth // 8
        tensor = ir.ExternalTensor(WEIGHTS, offset, length, dtype, shape=ir.Shape(shape), name=name)
        value = self._externals[key] = ir.val(name, dtype, shape, const_value=tensor)
        self._graph.register_initializer(value)
        return value

    def serialize(self) -> bytes:
        """Drop the unused nodes, and return the contents of the ONNX file."""
        model = ir.Model(self._graph, ir_version=12, producer_name="treespec")
        RemoveUnusedNodesPass()(model)
        serialized: bytes = ir.to_proto(model).SerializeToString()
        return serialized
