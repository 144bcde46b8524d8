"""The values and nodes of an ONNX graph, and their conversion to ONNX's protobuf messages.

The onnx-ir package would serve too, but importing and using it adds over half a second to a first run.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, helper, numpy_helper


class DataType(IntEnum):
    FLOAT = TensorProto.FLOAT
    FLOAT16 = TensorProto.FLOAT16
    INT4 = TensorProto.INT4
    INT8 = TensorProto.INT8
    INT32 = TensorProto.INT32
    INT64 = TensorProto.INT64
    UINT8 = TensorProto.UINT8
    BOOL = TensorProto.BOOL

    @classmethod
    def from_numpy(cls, dtype: np.dtype[Any]) -> "DataType":
        return cls(helper.np_dtype_to_tensor_dtype(dtype))

    @property
    def bitwidth(self) -> int:
        return 4 if self is DataType.INT4 else 8 * helper.tensor_dtype_to_np_dtype(self).itemsize


@dataclass(eq=False)
class Value:
    """A tensor in a graph. Only inputs, outputs and initializers have a `dtype` and a `shape`."""

    name: str
    dtype: DataType | None = None
    shape: Sequence[int | str] = ()
    denotations: Mapping[int, str] = field(default_factory=dict)  # by axis
    external: tuple[str, int] | None = None  # the file that holds an initializer, and its offset there
    producer: "Node | None" = None
    is_used: bool = False  # whether any node has been added that reads it


@dataclass(eq=False)
class Node:
    """An operator. An attribute is a number, a string, a list of numbers, an array, or the `Body` of a loop."""

    name: str
    op_type: str
    domain: str
    inputs: list[Value | None]
    attributes: Mapping[str, Any]
    outputs: Sequence[Value] = ()


@dataclass(eq=False)
class Body:
    """The contents of a graph or of a subgraph, with the nodes in the order in which they run."""

    name: str
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    initializers: list[Value] = field(default_factory=list)

    def write(self, proto: onnx.GraphProto) -> None:
        """Fill `proto`, leaving out the nodes and initializers that no output depends on."""
        nodes, needed = self._prune()
        proto.name = self.name
        for node in nodes:
            _write_node(node, proto.node.add())
        for values, protos in ((self.inputs, proto.input), (self.outputs, proto.output)):
            for value in values:
                _write_type(value, protos.add())
        for value in self.initializers:
            if value in needed:
                _write_initializer(value, proto.initializer.add())

    def _prune(self) -> tuple[list[Node], set[Value | None]]:
        """Return the nodes that the outputs depend on, and all the values that those read."""
        nodes, needed = [], set[Value | None](self.outputs)
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                nodes.append(node)
                needed.update(node.inputs, *(body._prune()[1] for body in _bodies(node)))
        return nodes[::-1], needed


def _bodies(node: Node) -> Iterator[Body]:
    return (value for value in node.attributes.values() if isinstance(value, Body))


def _write_node(node: Node, proto: onnx.NodeProto) -> None:
    proto.name, proto.op_type = node.name, node.op_type
    if node.domain:
        proto.domain = node.domain
    inputs = [value.name if value else "" for value in node.inputs]
    while inputs and not inputs[-1]:
        inputs.pop()
    proto.input.extend(inputs)
    proto.output.extend([value.name for value in node.outputs])
    for name, value in node.attributes.items():
        if isinstance(value, int):  # nearly all are, and `make_attribute` is slow
            proto.attribute.add(name=name, type=AttributeProto.INT, i=int(value))
        elif isinstance(value, np.ndarray):
            proto.attribute.add(name=name, type=AttributeProto.TENSOR, t=numpy_helper.from_array(value))
        elif isinstance(value, Body):
            value.write(proto.attribute.add(name=name, type=AttributeProto.GRAPH).g)
        else:
            proto.attribute.append(helper.make_attribute(name, value))


def _write_type(value: Value, proto: onnx.ValueInfoProto) -> None:
    assert value.dtype
    proto.CopyFrom(helper.make_tensor_value_info(value.name, value.dtype, value.shape))
    for axis, denotation in value.denotations.items():
        proto.type.tensor_type.shape.dim[axis].denotation = denotation


def _write_initializer(value: Value, proto: TensorProto) -> None:
    assert value.dtype and value.external
    dims, (location, offset) = [int(size) for size in value.shape], value.external
    proto.name, proto.data_type, proto.data_location = value.name, value.dtype, TensorProto.EXTERNAL
    proto.dims.extend(dims)
    length = math.prod(dims) * value.dtype.bitwidth // 8
    for key, entry in (("location", location), ("offset", offset), ("length", length)):
        proto.external_data.add(key=key, value=str(entry))
