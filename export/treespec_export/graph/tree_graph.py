"""A block drafter's beam search, unrolled into static ONNX operators, so that a GPU runs it in one launch.

It computes what `core.beam_search.grow` computes with `backends.correction_head`, and those modules explain the
algorithm. All BEAMS beams are always computed. A beam that the search does not ask for, or cannot fill, gets the score
DEAD.
"""

import numpy as np

from treespec.bundle.schema import DRAFTER, BlockDrafter
from treespec.core.beam_search import BEAMS, CANDIDATES, CHILDREN, DEAD
from treespec_export.graph import ir
from treespec_export.graph.builder import FLOAT, INT32, INT64, Graph
from treespec_export.graph.correction_head import HEADS, Linear
from treespec_export.graph.operators import lookup


def add_tree_builder(
    graph: Graph, linear: Linear, drafter: BlockDrafter, hidden: ir.Value, top_ids: ir.Value, top_log_probs: ir.Value
) -> None:
    """Add the beam search and its outputs to the drafter's graph.

    `hidden`, `top_ids` and `top_log_probs` are each [1, depths, width]. The graph input `search` holds the root token,
    the number of beams, and the number of children of each beam.
    """
    op, head = graph.op, HEADS[drafter.correction](graph, linear)
    root, beams, children = (graph.slice(graph.input("search", INT32, [3]), 0, at, at + 1) for at in range(3))
    beam_mask, child_mask = _mask_from(graph, beams, BEAMS), _mask_from(graph, children, CHILDREN)
    count = drafter.candidates or CANDIDATES
    parent_of = graph.constant(np.arange(BEAMS * CHILDREN) // CHILDREN, np.int32)

    def slice_depth(value: ir.Value, depth: int, width: int) -> ir.Value:
        return graph.reshape(graph.slice(graph.slice(value, 1, depth, depth + 1), 2, 0, width), -1)

    states = head.step(None, lookup(graph, drafter.correction_table, op("Expand", root, graph.constant([BEAMS]))))
    scores = graph.constant([0] + [DEAD] * (BEAMS - 1), np.float32)
    outputs: dict[str, list[ir.Value]] = {"ids": [], "log_probs": [], "chosen": [], "scores": []}
    for depth in range(drafter.depth):
        candidates, log_probs = slice_depth(top_ids, depth, count), slice_depth(top_log_probs, depth, count)
        if depth < drafter.plain_depths:
            log_probs = _repeat_for_beams(graph, log_probs)
        else:
            features = head.features(states, _repeat_for_beams(graph, slice_depth(hidden, depth, drafter.shape.hidden)))
            readout = op("Transpose", lookup(graph, f"{DRAFTER}readout", candidates), perm=[1, 0])
            log_probs = op("LogSoftmax", op("Add", log_probs, op("MatMul", features, readout)), axis=1)
        ids, log_probs = _best_children(graph, candidates, log_probs, count)
        paths = op("Add", op("Add", log_probs, child_mask), graph.reshape(scores, BEAMS, 1))
        scores, chosen = graph.node("TopK", graph.reshape(paths, -1), graph.constant([BEAMS]), outputs=2)
        scores, chosen = op("Add", scores, beam_mask), graph.cast(chosen, INT64, INT32)
        parents = op("Gather", states, op("Gather", parent_of, chosen))
        tokens = op("Gather", graph.reshape(ids, -1), chosen)
        states = head.step(parents, lookup(graph, drafter.correction_table, tokens))
        for values, value in zip(outputs.values(), (ids, log_probs, chosen, scores), strict=True):
            values.append(value)

    # "lattice" is the stored name of the beam search result.
    for name, values in outputs.items():
        shape = [drafter.depth, BEAMS, CHILDREN] if name in ("ids", "log_probs") else [drafter.depth, BEAMS]
        stacked = graph.reshape(op("Concat", *values, axis=0), *shape)
        graph.output(stacked, f"lattice.{name}", INT32 if name in ("ids", "chosen") else FLOAT, shape)


def _best_children(graph: Graph, candidates: ir.Value, log_probs: ir.Value, count: int) -> tuple[ir.Value, ir.Value]:
    """Return the ids and log-probabilities [BEAMS, CHILDREN] of each beam's best among the `count` candidates."""
    log_probs, ranks = graph.node("TopK", log_probs, graph.constant([min(count, CHILDREN)]), outputs=2)
    ids = graph.op("Gather", candidates, ranks)
    if count < CHILDREN:
        empty = np.zeros((BEAMS, CHILDREN - count))
        ids = graph.op("Concat", ids, graph.constant(empty, np.int32), axis=1)
        log_probs = graph.op("Concat", log_probs, graph.constant(empty + DEAD, np.float32), axis=1)
    return ids, log_probs


def _repeat_for_beams(graph: Graph, row: ir.Value) -> ir.Value:
    return graph.op("Expand", graph.reshape(row, 1, -1), graph.constant([BEAMS, 1]))


def _mask_from(graph: Graph, first: ir.Value, count: int) -> ir.Value:
    """Return `count` scores that are zero before the index `first`, and DEAD from there on."""
    alive = graph.op("Less", graph.constant(np.arange(count), np.int32), first)
    return graph.op("Where", alive, graph.scalar(0), graph.scalar(DEAD))
