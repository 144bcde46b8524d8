"""Building an ONNX graph: nodes, constants, and weights that stay in the bundle's weights file."""

from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np
from onnx import ModelProto, helper

from treespec.bundle.manifest import WEIGHTS
from treespec.bundle.schema import StoredTensor
from treespec_export.graph import ir
from treespec_trt.operation import SLOTS, slots_in

MICROSOFT = "com.microsoft"
FLOAT, HALF, INT32, INT64 = ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.INT32, ir.DataType.INT64

_OPSET = 24  # the first opset that has TensorScatter
_END = np.iinfo(np.int64).max

Dimensions = Sequence[int | str]


class Graph:
    """An ONNX graph under construction.

    In shapes, the symbolic dimension "rows" is the number of tokens in the batch, and "slots" is the length of the KV
    cache, or as "slots:N" that of a ring of at most N. These names are part of the bundle's format.
    """

    def __init__(
        self, tensors: Mapping[str, StoredTensor], slots: int | None = None, num_tokens: int | None = None
    ) -> None:
        """Start an empty graph. `slots` and `num_tokens` replace "slots" and "rows" with fixed sizes.

        A fixed slots dimension keeps its name as its ONNX denotation, so that the runtime can find it and resize it.
        """
        self.tensors = tensors
        self._slots, self._num_tokens = slots, num_tokens
        self._graph = ir.Body("decoder")
        self._nodes = self._graph.nodes  # or those of a loop, while it is being built
        self._opsets, self._value_ids, self._node_ids = {"": _OPSET}, count(), count()
        self._casts: dict[tuple[ir.Value, ir.DataType], ir.Value] = {}
        self._inputs: dict[str, ir.Value] = {}
        self._externals: dict[tuple[object, ...], ir.Value] = {}
        self._external_names: set[str] = set()

    def input(self, name: str, dtype: ir.DataType, shape: Dimensions) -> ir.Value:
        """Return the named input. It is declared on first use, so that a graph has no input that it ignores."""
        if name not in self._inputs:
            self._inputs[name] = self._declare(ir.Value(name), dtype, shape)
            self._graph.inputs.append(self._inputs[name])
        return self._inputs[name]

    def output(self, value: ir.Value, name: str, dtype: ir.DataType, shape: Dimensions) -> None:
        value.name = name
        self._graph.outputs.append(self._declare(value, dtype, shape))

    def token_dimension(self, times: int = 1) -> int | str:
        """Return the dimension for `times` times the number of tokens in the batch, as a size or a symbol."""
        return times * self._num_tokens if self._num_tokens else "rows" if times == 1 else f"{times}*rows"

    def _declare(self, value: ir.Value, dtype: ir.DataType, shape: Dimensions) -> ir.Value:
        sizes: dict[int | str, int | str] = {"rows": self.token_dimension()}
        slots = {axis: size for axis, size in enumerate(shape) if isinstance(size, str) and size.startswith(SLOTS)}
        if self._slots:
            sizes |= {name: slots_in(name, self._slots) for name in slots.values()}
        value.dtype, value.shape = dtype, [sizes.get(size, size) for size in shape]
        value.denotations = slots if self._slots else {}
        return value

    def _new_value(self, producer: ir.Node | None = None) -> ir.Value:
        return ir.Value(f"val_{next(self._value_ids)}", producer=producer)

    def node(
        self, operator: str, *inputs: ir.Value | None, outputs: int, domain: str = "", **attributes: Any
    ) -> Sequence[ir.Value]:
        """Add a node, and return its outputs."""
        node = ir.Node(f"node_{operator}_{next(self._node_ids)}", operator, domain, list(inputs), attributes)
        node.outputs = [self._new_value(node) for _ in range(outputs)]
        for value in filter(None, inputs):
            value.is_used = True
        self._opsets.setdefault(domain, 1)
        self._nodes.append(node)
        return node.outputs

    def op(self, operator: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        """Add a node with one output, and return that output."""
        return self.node(operator, *inputs, outputs=1, **attributes)[0]

    def loop(
        self, times: ir.Value, initial: ir.Value, shape: Dimensions, step: Callable[[ir.Value, ir.Value], ir.Value]
    ) -> ir.Value:
        """Add a loop over a float32 value of this shape, and return its last value.

        `step` adds the nodes that make the next value from the iteration's number and the current value.
        """
        types: list[tuple[ir.DataType, Dimensions]] = [(INT64, []), (ir.DataType.BOOL, []), (FLOAT, shape)]
        body = ir.Body("loop", [self._declare(self._new_value(), *each) for each in types])
        iteration, condition, current = body.inputs
        outside, self._nodes, self._casts = (self._nodes, self._casts), body.nodes, dict(self._casts)
        results = self.op("Identity", condition), step(iteration, current)
        self._nodes, self._casts = outside
        body.outputs = [self._declare(result, *each) for result, each in zip(results, types[1:], strict=True)]
        return self.op("Loop", times, None, initial, body=body)

    def constant(self, values: Any, dtype: type = np.int64) -> ir.Value:
        return self.op("Constant", value=np.asarray(values, dtype))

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
        if name in self._external_names:
            name = f"{name}.{len(self._externals)}"
        value = self._externals[key] = ir.Value(name, dtype, shape, external=(WEIGHTS, offset))
        self._external_names.add(name)
        self._graph.initializers.append(value)
        return value

    def serialize(self) -> bytes:
        """Drop the unused nodes, and return the contents of the ONNX file."""
        opsets = [helper.make_opsetid(domain, version) for domain, version in self._opsets.items()]
        model = ModelProto(ir_version=12, producer_name="treespec", opset_import=opsets)
        self._graph.write(model.graph)
        serialized: bytes = model.SerializeToString()
        return serialized
