"""What a TensorRT plugin knows of its node, and how an ONNX node says it. Nothing here needs TensorRT."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

from treespec_trt import CudaError
from treespec_trt.attention import Attention, AttentionSettings
from treespec_trt.driver import Device, Launch
from treespec_trt.layout import LAYOUT_WORDS, MASK_WORDS
from treespec_trt.operation import ROWS, SLOTS, Call, Operation, Tensor
from treespec_trt.program import Node

NAMESPACE, VERSION = "treespec", "1"  # of every plugin. The namespace is also the nodes' ONNX domain
NODE_FIELD = "node"  # the attribute of an operation's plugin: a `PluginNode` as JSON
TREE_ATTENTION, SETTINGS_FIELD = "TreeAttention", "settings"  # its attribute is an `AttentionSettings` as JSON

Size = TypeVar("Size")  # a number, or TensorRT's expression for one


def plugin_name(kind: type[Operation]) -> str:
    """Name an operation's plugin. TensorRT's parser ignores the domain, and would take `Attention` for ONNX's own."""
    return f"Treespec{kind.__name__}"


@dataclass(frozen=True)
class PluginNode:
    """An operation with the tensors that one use of it has, in the order of the ONNX node's inputs and outputs.

    They go by the operation's names for them and not by the program's, so layers that are alike have equal nodes.
    """

    operation: Operation
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    rows: int | None = None  # if they are not the pass's

    @classmethod
    def of(cls, node: Node, tensors: Mapping[str, Tensor]) -> "PluginNode":
        inputs, outputs = ({port: tensors[name] for port, name in each.items()} for each in (node.inputs, node.outputs))
        return cls(node.operation, inputs, outputs, node.rows)

    def to_json(self) -> str:
        record = asdict(self) | {"operation": type(self.operation).__name__, "settings": asdict(self.operation)}
        return json.dumps(record)

    @classmethod
    def from_json(cls, text: bytes) -> "PluginNode":
        record = json.loads(text)
        node, inputs, outputs = Node.from_record(record), _tensors(record["inputs"]), _tensors(record["outputs"])
        return cls(node.operation, inputs, outputs, node.rows)

    @classmethod
    def from_attention_settings(cls, text: bytes) -> "PluginNode":
        """Describe a TreeAttention node, which is `Attention` in fp16 and under any mask."""
        attention = Attention(**vars(AttentionSettings.from_json(text)), is_fp16=True)
        outputs = attention.outputs()
        inputs = {
            "packed": Tensor.rows_of((attention.heads + 2 * attention.kv_heads) * attention.head_dim, "float16"),
            "past_keys": outputs["present_keys"],
            "past_values": outputs["present_values"],
            "layout": Tensor("int32", (LAYOUT_WORDS,)),
            "visible": Tensor("int32", (ROWS, MASK_WORDS)),
        }
        return cls(attention, inputs, outputs)

    def varying_sizes(self, input_shapes: Sequence[Sequence[Size]]) -> dict[str, Size]:
        """Read ROWS and SLOTS, each from the first input that has it."""
        sizes: dict[str, Size] = {}
        for tensor, shape in zip(self.inputs.values(), input_shapes, strict=True):
            for axis, size in enumerate(tensor.shape):
                if isinstance(size, str):
                    sizes.setdefault(size, shape[axis])
        return sizes

    def rows_and_slots(self, input_shapes: Sequence[tuple[int, ...]]) -> tuple[int, int]:
        """Return those of a call with these shapes. Shapes that the kernels would overrun are a CudaError."""
        if [len(shape) for shape in input_shapes] == [len(tensor.shape) for tensor in self.inputs.values()]:
            sizes = self.varying_sizes(input_shapes)
            rows, slots = self.rows or sizes[ROWS], sizes.get(SLOTS, 0)
            if list(input_shapes) == [tensor.dimensions(rows, slots) for tensor in self.inputs.values()]:
                return rows, slots
        wanted = [tensor.shape for tensor in self.inputs.values()]
        raise CudaError(f"{type(self.operation).__name__} takes the shapes {wanted}, not {list(input_shapes)}")

    def launches(
        self, device: Device, input_shapes: Sequence[tuple[int, ...]], addresses: Sequence[int], workspace: int
    ) -> Iterator[Launch]:
        """List the operation's launches. `addresses` are those of the inputs and then of the outputs."""
        rows, slots = self.rows_and_slots(input_shapes)
        if slots and rows > slots:
            raise CudaError(f"a pass of {rows} rows does not fit a cache of {slots} slots")
        at = dict(zip([*self.inputs, *self.outputs], addresses, strict=True))
        if any(at.get(f"past_{cache}") != at.get(f"present_{cache}") for cache in ("keys", "values")):
            raise CudaError("TensorRT gave the attention plugin a copy of the cache, which it must update in place")
        return self.operation.launches(Call(device, at, rows, slots, workspace))


def _tensors(records: Mapping[str, Any]) -> dict[str, Tensor]:
    return {port: Tensor(record["dtype"], tuple(record["shape"])) for port, record in records.items()}
