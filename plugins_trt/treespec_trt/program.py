"""A forward pass as a list of operations. docs/internals/kernels.md gives the format in which a bundle stores it."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from treespec_trt.attention import Attention
from treespec_trt.clusters import ClusteredHead
from treespec_trt.deltanet import DeltaNet, WalkPlan
from treespec_trt.elementwise import BlockConv, SigmoidGate
from treespec_trt.experts import Experts
from treespec_trt.hidden_log import LogHidden, ParentHidden
from treespec_trt.matmul import Product
from treespec_trt.norm import Concat, Normalize, PerLayerGate, Quantize
from treespec_trt.operation import Operation, Tensor, stored_settings
from treespec_trt.packing import Embed
from treespec_trt.search import BeamSearch
from treespec_trt.top_logits import TopLogits

_FORMAT = {"format": "treespec-program", "format_version": 1}
_KINDS: list[type[Operation]] = [Attention, BeamSearch, Embed, Experts, Normalize, Product, Quantize, TopLogits]
_KINDS += [BlockConv, DeltaNet, LogHidden, ParentHidden, SigmoidGate, WalkPlan]
_KINDS += [ClusteredHead, Concat, PerLayerGate]
OPERATIONS = {kind.__name__: kind for kind in _KINDS}


@dataclass(frozen=True)
class Weight:
    """How a weight on the GPU is made from the bundle's tensors: by concatenating or interleaving their rows."""

    sources: tuple[str, ...]
    interleaved: bool = False


@dataclass(frozen=True)
class Node:
    """One use of an operation. `inputs` and `outputs` map the operation's names for its tensors to the program's."""

    operation: Operation
    inputs: dict[str, str]
    outputs: dict[str, str]
    rows: int | None = None  # a fixed number of rows, or None for the batch's tokens

    def to_record(self) -> dict[str, Any]:
        return {**asdict(self), "operation": type(self.operation).__name__, "settings": stored_settings(self.operation)}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Node":
        operation = OPERATIONS[record["operation"]](**_with_tuples(record["settings"]))
        return cls(operation, record["inputs"], record["outputs"], record["rows"])


@dataclass
class Program:
    """The nodes of a forward pass, in launch order. Tensors other than inputs, outputs and weights are scratch."""

    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    weights: dict[str, Weight] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)

    def add(self, operation: Operation, rows: int | None, **inputs: str | None) -> dict[str, str]:
        """Append a node with the inputs that are not None. Return the names of all its outputs."""
        outputs = {}
        for name, tensor in operation.outputs().items():
            outputs[name] = f"{name}.{len(self.nodes)}"
            self.tensors[outputs[name]] = tensor.with_rows(rows)
        self.nodes.append(Node(operation, {name: at for name, at in inputs.items() if at}, outputs, rows))
        return dict(outputs)

    def expose(self, tensor: str, name: str) -> None:
        """Make a node's result an output of the program, and rename it to `name`."""
        for ports in (ports for node in self.nodes for ports in (node.inputs, node.outputs)):
            ports.update({port: name for port, at in ports.items() if at == tensor})
        self.tensors[name] = self.tensors.pop(tensor)
        self.outputs.append(name)

    def prune(self) -> None:
        """Drop the results that nothing reads, so that the kernels do not write them, and the nodes left with none."""
        needed = set(self.outputs)
        for node in reversed(self.nodes):
            for port in [port for port, name in node.outputs.items() if name not in needed]:
                del self.tensors[node.outputs.pop(port)]
            needed.update(node.inputs.values() if node.outputs else ())
        self.nodes = [node for node in self.nodes if node.outputs]

    def to_json(self) -> str:
        return json.dumps({**_FORMAT, **asdict(self), "nodes": [node.to_record() for node in self.nodes]})

    @classmethod
    def from_json(cls, text: str | bytes) -> "Program":
        """Parse a stored program. Raise a ValueError if it is not one that this release can run."""
        try:
            record = json.loads(text)
            if {key: record[key] for key in _FORMAT} != _FORMAT:
                raise ValueError("it has another format")
            weights = {name: Weight(**_with_tuples(weight)) for name, weight in record["weights"].items()}
            tensors = {name: Tensor(**_with_tuples(tensor)) for name, tensor in record["tensors"].items()}
            nodes = [Node.from_record(node) for node in record["nodes"]]
            return cls(record["inputs"], record["outputs"], weights, tensors, nodes)
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"it has an unknown or missing part ({error})") from None


def _with_tuples(record: dict[str, Any]) -> dict[str, Any]:
    """Turn the lists in a JSON record into tuples, so that the dataclass made from it is hashable."""
    return {key: tuple(value) if isinstance(value, list) else value for key, value in record.items()}
