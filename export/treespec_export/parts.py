"""The graph of each part of a model: the target, and its block drafter if it has one.

The target's graph also writes the drafter's cache, from the hidden states that the drafter taps. So the taps never
leave the device, and whatever keeps or rewinds the target's rows does the same to the drafter's.
"""

from collections.abc import Callable, Mapping

import numpy as np
import onnx_ir as ir

from treespec.backends import DRAFT_LOGITS
from treespec.bundle import DRAFTER, TARGET, BlockDrafter, Manifest
from treespec_export.architecture import Architecture
from treespec_export.decoder import Decoder, Lowering
from treespec_export.graph.builder import FLOAT, Graph
from treespec_export.tree_graph import add_tree_builder

Architectures = Mapping[str, Architecture]  # by part

_LARGEST_TAP = 128


def build_part(
    graph: Graph, part: str, architectures: Architectures, manifest: Manifest, lower: Callable[[Architecture], Lowering]
) -> None:
    decoder, drafter = Decoder(graph, architectures[part], lower(architectures[part])), manifest.block_drafter
    states = decoder.hidden_states()
    if part == TARGET:
        decoder.score(states[-1], manifest.text.token_count)
    if part == TARGET and drafter:
        taps = graph.op("Concat", *(states[layer + 1] for layer in drafter.taps), axis=2)
        _store_taps(Decoder(graph, architectures[DRAFTER], lower(architectures[DRAFTER])), taps)
    elif drafter:
        _score_block(decoder, states[-1], drafter)


def _store_taps(drafter: Decoder, taps: ir.Value) -> None:
    # A residual stream has outliers that would overflow fp16, so each row is scaled down for the product.
    graph = drafter.graph
    squares = graph.op("ReduceSum", graph.op("Mul", taps, taps), graph.constant([2]))
    squares = graph.op("Div", squares, graph.constant([_LARGEST_TAP**2], np.float32))
    scales = graph.op("Sqrt", graph.op("Add", squares, graph.constant([1], np.float32)))
    fused = graph.op("Mul", drafter.linear(graph.op("Div", taps, scales), f"{DRAFTER}fuse"), scales)
    drafter.store_context(drafter.norm(fused, f"{DRAFTER}context_norm"))


def _score_block(decoder: Decoder, normed: ir.Value, drafter: BlockDrafter) -> None:
    """Row d of each output belongs to depth d + 1. Padding keeps its logits, as in the drafter's training."""
    graph, on_gpu = decoder.graph, decoder.lowering.on_gpu
    depths = drafter.depth if on_gpu else "depths"  # the CPU may run a shorter block
    hidden = graph.slice(normed, 1, drafter.first_row)
    graph.output(hidden, f"{DRAFTER}hidden", FLOAT, [1, depths, drafter.shape.hidden])
    logits = decoder.linear(hidden, drafter.head)
    ids, top_logits = decoder.rank(logits, depths, drafter.shape.vocab, DRAFT_LOGITS)
    log_totals = decoder.total(logits, top_logits, depths, graph.constant([1], np.float32))
    if on_gpu and drafter.correction != "none":
        add_tree_builder(decoder, drafter, hidden, ids, graph.op("Sub", top_logits, log_totals))
