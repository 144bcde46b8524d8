"""The description of a plugin's node, and its form as an ONNX attribute. This module does not need TensorRT."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

from treespec_trt import CudaError
from treespec_trt.attention import Attention, AttentionSettings
from treespec_trt.driver import Device, Launch
from treespec_trt.layout import LAYOUT_WORDS, MASK_WORDS
from treespec_trt.operation import ROWS, SLOTS, Call, Operation, Tensor, stored_settings
from treespec_trt.program import Node

NAMESPACE, VERSION = "treespec", "1"  # of every plugin. The namespace is also the nodes' ONNX domain
NODE_FIELD = "node"  # the attribute of an operation's plugin, which holds a `PluginNode` as JSON
# The attribute of the TreeAttention plugin holds an `AttentionSettings` as JSON.
TREE_ATTENTION, SETTINGS_FIELD = "TreeAttention", "settings"

Size = TypeVar("Size")  # a number, or TensorRT's expression for one


def plugin_name(kind: type[Operation]) -> str:
    """Return the name of an operation's plugin.

    It needs the prefix because TensorRT's parser ignores the domain, and would take `Attention` for ONNX's operator.
    """
    return f"Treespec{kind.__name__}"


@dataclass(frozen=True)
class PluginNode:
    """An operation with the types of its tensors, in the order of the ONNX node's inputs and outputs.

    The tensors are keyed by the operation's names for them, not the program's, so identical layers have equal nodes.
    """

    operation: Operation
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    rows: int | None = None  # a fixed number of rows, or None for the batch's tokens

    @classmethod
    def of(cls, node: Node, tensors: Mapping[str, Tensor]) -> "PluginNode":
        """Describe a program's node, given the types of the program's tensors."""
        inputs, outputs = ({port: tensors[name] for port, name in each.items()} for each in (node.inputs, node.outputs))
        return cls(node.operation, inputs, outputs, node.rows)

    def to_json(self) -> str:
        operation = {"operation": type(self.operation).__name__, "settings": stored_settings(self.operation)}
        return json.dumps(asdict(self) | operation)

    @classmethod
    def from_json(cls, text: bytes) -> "PluginNode":
        record = json.loads(text)
        node, inputs, outputs = (
            Node.from_record(record),
            _read_tensors(record["inputs"]),
            _read_tensors(record["outputs"]),
        )
        return cls(node.operation, inputs, outputs, node.rows)

    @classmethod
    def from_attention_settings(cls, text: bytes) -> "PluginNode":
        """Describe a TreeAttention node, which is `Attention` in fp16 and with any attention mask."""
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
        """Return the sizes of the dimensions that vary, each taken from the first input that has it."""
        sizes: dict[str, Size] = {}
        for tensor, shape in zip(self.inputs.values(), input_shapes, strict=True):
            for axis, size in enumerate(tensor.shape):
                if isinstance(size, str):
                    sizes.setdefault(size, shape[axis])
        return sizes

    def rows_and_slots(self, input_shapes: Sequence[tuple[int, ...]]) -> tuple[int, int]:
        """Return the rows and slots of a call with these shapes, or raise a CudaError if the shapes do not fit."""
        if [len(shape) for shape in input_shapes] == [len(tensor.shape) for tensor in self.inputs.values()]:
            sizes = self.varying_sizes(input_shapes)
            rows = self.rows or sizes[ROWS]
            slots = next((size for name, size in sizes.items() if name.startswith(SLOTS)), 0)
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
        if at.get("past_log") != at.get("present_log"):
            raise CudaError("TensorRT gave a plugin a copy of the recurrent layers' log, which it must update in place")
        return self.operation.launches(Call(device, at, rows, slots, workspace))


def _read_tensors(records: Mapping[str, Any]) -> dict[str, Tensor]:
    return {port: Tensor(record["dtype"], tuple(record["shape"])) for port, record in records.items()}
