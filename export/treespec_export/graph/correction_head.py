"""The heads that make a block drafter's guess depend on the path to it, and the graph of one step of them.

Each lane has a state, which its newest token steps. From that come features, and a candidate's logit gains their
product with its row of the `readout` table. Domino's state is a GRU's, and DSpark's is a row for the token alone.
"""

from collections.abc import Callable

import onnx_ir as ir

from treespec.bundle.manifest import DRAFTER, BlockDrafter
from treespec_export.graph.builder import FLOAT, INT64, Graph
from treespec_export.graph.operators import silu

Linear = Callable[[ir.Value, str], ir.Value]  # a lowering's product with the stored matrix of that name


class Markov:
    def __init__(self, graph: Graph, linear: Linear) -> None:
        self._graph, self._linear = graph, linear

    def step(self, states: ir.Value | None, tokens: ir.Value) -> ir.Value:
        """`tokens` are their rows of the drafter's `correction_table`."""
        return tokens

    def features(self, states: ir.Value, hidden: ir.Value) -> ir.Value:
        return states


class Gru(Markov):
    def step(self, states: ir.Value | None, tokens: ir.Value) -> ir.Value:
        op, inputs = self._graph.op, self._gates(tokens, "gru_input")
        if states is None:  # all zeros
            return op("Mul", op("Sigmoid", op("Neg", inputs[1])), op("Tanh", inputs[2]))
        earlier = self._gates(states, "gru_state")
        reset, update = (op("Sigmoid", op("Add", inputs[gate], earlier[gate])) for gate in (0, 1))
        new = op("Tanh", op("Add", inputs[2], op("Mul", reset, earlier[2])))
        return op("Add", new, op("Mul", update, op("Sub", states, new)))

    def _gates(self, inputs: ir.Value, name: str) -> list[ir.Value]:
        return list(self._graph.node("Split", self._linear(inputs, DRAFTER + name), outputs=3, axis=1, num_outputs=3))

    def features(self, states: ir.Value, hidden: ir.Value) -> ir.Value:
        joined = self._graph.op("Concat", hidden, states, axis=1)
        return silu(self._graph, self._linear(joined, f"{DRAFTER}mix"))


HEADS = {"gru": Gru, "markov": Markov}


def build_step(graph: Graph, linear: Linear, drafter: BlockDrafter) -> None:
    """For a search on the host. docs/bundle.md gives its inputs and outputs."""
    head = HEADS[drafter.correction](graph, linear)
    vocab, rank = graph.tensors[f"{DRAFTER}readout"].shape
    size = graph.tensors[f"{DRAFTER}gru_state"].shape[1] if drafter.correction == "gru" else rank
    widths = {
        "tokens": graph.tensors[drafter.correction_table].shape[1],
        "states": size,
        "hidden": drafter.shape.hidden,
    }
    tokens, states, hidden = (graph.input(name, FLOAT, ["lanes", width]) for name, width in widths.items())
    states = head.step(states, tokens)
    features = head.features(states, hidden)
    candidates = graph.input("candidates", FLOAT, ["candidates", rank])
    exact = graph.slice(features, 0, graph.input("first_exact", INT64, [1]))
    graph.output(graph.op("Identity", states), "stepped", FLOAT, ["lanes", size])
    graph.output(graph.op("Gemm", features, candidates, transB=1), "corrections", FLOAT, ["lanes", "candidates"])
    graph.output(linear(exact, f"{DRAFTER}readout"), "exact_corrections", FLOAT, ["exact_lanes", vocab])
