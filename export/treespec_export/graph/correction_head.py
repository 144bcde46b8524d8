"""The correction heads, which make a block drafter's logits depend on the draft tokens chosen before them.

Each beam has a state, which is updated with the beam's newest token. Features are computed from the state, and a
candidate's logit gains the dot product of the features and the candidate's row of the `readout` table. Domino's state
is that of a GRU. DSpark's and DFlash 2's is just a table's row for the newest token.
"""

from collections.abc import Callable

from treespec.bundle.schema import DRAFTER, BlockDrafter
from treespec_export.graph import ir
from treespec_export.graph.builder import FLOAT, INT64, Graph
from treespec_export.graph.operators import silu

Linear = Callable[[ir.Value, str], ir.Value]  # multiplies a value by the named stored matrix


class MarkovHead:
    """DSpark's head, whose state depends on the newest token alone."""

    def __init__(self, graph: Graph, linear: Linear) -> None:
        self._graph, self._linear = graph, linear

    def step(self, states: ir.Value | None, tokens: ir.Value) -> ir.Value:
        """Return the beams' next states. `tokens` holds the newest tokens' rows of the drafter's `correction_table`."""
        return tokens

    def features(self, states: ir.Value, hidden: ir.Value) -> ir.Value:
        """Return the vectors to multiply by `readout`. `hidden` is the drafter's hidden state at this depth."""
        return states


class GruHead(MarkovHead):
    """Domino's head, whose state is that of a GRU over the beam's tokens."""

    def step(self, states: ir.Value | None, tokens: ir.Value) -> ir.Value:
        op, inputs = self._graph.op, self._compute_gates(tokens, "gru_input")
        if states is None:  # the initial state is all zeros, which simplifies the update
            return op("Mul", op("Sigmoid", op("Neg", inputs[1])), op("Tanh", inputs[2]))
        state_gates = self._compute_gates(states, "gru_state")
        reset, update = (op("Sigmoid", op("Add", inputs[gate], state_gates[gate])) for gate in (0, 1))
        new = op("Tanh", op("Add", inputs[2], op("Mul", reset, state_gates[2])))
        return op("Add", new, op("Mul", update, op("Sub", states, new)))

    def _compute_gates(self, inputs: ir.Value, name: str) -> list[ir.Value]:
        return list(self._graph.node("Split", self._linear(inputs, DRAFTER + name), outputs=3, axis=1, num_outputs=3))

    def features(self, states: ir.Value, hidden: ir.Value) -> ir.Value:
        joined = self._graph.op("Concat", hidden, states, axis=1)
        return silu(self._graph, self._linear(joined, f"{DRAFTER}mix"))


class SelectorHead(MarkovHead):
    """DFlash 2's selector, whose features also depend on the drafter's hidden state."""

    def features(self, states: ir.Value, hidden: ir.Value) -> ir.Value:
        return self._graph.op("Mul", states, self._linear(hidden, f"{DRAFTER}markov_gate"))


HEADS = {"gru": GruHead, "markov": MarkovHead, "selector": SelectorHead}


def build_correction_step(graph: Graph, linear: Linear, drafter: BlockDrafter) -> None:
    """Build the graph of one step of the head, for a search on the CPU. docs/reference/bundle.md lists its inputs."""
    head = HEADS[drafter.correction](graph, linear)
    vocab, rank = graph.tensors[f"{DRAFTER}readout"].shape
    size = graph.tensors[f"{DRAFTER}gru_state"].shape[1] if drafter.correction == "gru" else rank
    widths = {
        "tokens": graph.tensors[drafter.correction_table].shape[1],
        "states": size,
        "hidden": drafter.shape.hidden,
    }
    # "lanes" is the stored name of the dimension that counts the beams.
    tokens, states, hidden = (graph.input(name, FLOAT, ["lanes", width]) for name, width in widths.items())
    states = head.step(states, tokens)
    features = head.features(states, hidden)
    candidates = graph.input("candidates", FLOAT, ["candidates", rank])
    exact = graph.slice(features, 0, graph.input("first_exact", INT64, [1]))
    graph.output(graph.op("Identity", states), "stepped", FLOAT, ["lanes", size])
    graph.output(graph.op("Gemm", features, candidates, transB=1), "corrections", FLOAT, ["lanes", "candidates"])
    graph.output(linear(exact, f"{DRAFTER}readout"), "exact_corrections", FLOAT, ["exact_lanes", vocab])
