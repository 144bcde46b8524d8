"""Gated DeltaNet over a tree in standard ONNX operators: the chunked form, masked to each token's ancestors.

All is float32. docs/internals/recurrent-layers.md has the arithmetic. Past the convolution, values are
[heads, tokens, width].
"""

from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from treespec.backends.cpu.graphs import MAX_RECURRENT_TOKENS
from treespec.core.layers import DecoderSpec, LinearAttentionSpec
from treespec_export.graph import ir
from treespec_export.graph.ancestry import Ancestry
from treespec_export.graph.builder import FLOAT, Graph
from treespec_export.graph.operators import silu, softplus
from treespec_trt.layout import MAX_BATCH_TOKENS

L2_EPSILON = 1e-6  # added to the squared length of each query and key


class _Decays(NamedTuple):
    """How much of an earlier update is left at each new token. It is zero for an update off the token's path."""

    state: ir.Value  # [value_heads, tokens, 1]: of the committed state
    pending: ir.Value  # [value_heads, tokens, pending]
    new: ir.Value  # [value_heads, tokens, tokens]


class DeltaNet:
    """Adds a part's linear attention layers to its graph."""

    def __init__(self, graph: Graph, decoder: DecoderSpec, ancestry: Ancestry, on_gpu: bool) -> None:
        self._graph, self._decoder, self._ancestry = graph, decoder, ancestry
        self._max_tokens = MAX_BATCH_TOKENS if on_gpu else MAX_RECURRENT_TOKENS

    def add_layer(self, layer: int, inputs: ir.Value, packed: ir.Value) -> ir.Value:
        """Do what `Lowering.linear_attention` describes."""
        graph, op, ancestry = self._graph, self._graph.op, self._ancestry
        spec, index = self._decoder.linear_attention(layer), self._decoder.cache_index(layer)
        state = graph.input(f"state.{index}", FLOAT, spec.state_shape)
        log = graph.reshape(ancestry.past_log(f"log.{index}", spec.log_width), -1, spec.log_width)
        pending_keys, pending_deltas, pending_log_decays = self._read_pending(spec, log)

        packed = graph.reshape(packed, -1, spec.conv_width + spec.value_width)
        conv_inputs, gates = self._split(packed, spec.conv_width, spec.value_width)
        queries, keys, values = self._split(
            self._convolve(layer, conv_inputs, log), *[spec.key_width] * 2, spec.value_width
        )
        queries, keys = (self._normalize(self._by_head(each, spec.key_heads, spec.key_dim)) for each in (queries, keys))
        queries = op("Mul", queries, graph.scalar(spec.key_dim**-0.5))
        log_decays, betas = self._decays_and_betas(layer, inputs)
        decays = self._decays(pending_log_decays, log_decays)

        def scores(probes: ir.Value, others: ir.Value, decay: ir.Value) -> ir.Value:
            products = op("MatMul", probes, op("Transpose", others, perm=[0, 2, 1]))
            return op("Mul", self._for_value_heads(spec, products), decay)

        def read_past(probes: ir.Value) -> ir.Value:
            """Multiply by each token's state, as it would be without the updates of the batch."""
            committed = op("Mul", op("MatMul", self._for_value_heads(spec, probes), state), decays.state)
            return op("Add", committed, op("MatMul", scores(probes, pending_keys, decays.pending), pending_deltas))

        errors = op("Sub", self._by_head(values, spec.value_heads, spec.value_dim), read_past(keys))
        inverse = self._invert(op("Mul", scores(keys, keys, decays.new), betas))
        deltas = op("MatMul", inverse, op("Mul", errors, betas))
        outputs = op("Add", read_past(queries), op("MatMul", scores(queries, keys, decays.new), deltas))

        logged = [self._by_token(keys, spec.key_width), self._by_token(deltas, spec.value_width), log_decays]
        ancestry.write_log(f"log.{index}", spec.log_width, op("Concat", conv_inputs, *logged, axis=1))
        normed = op("RMSNormalization", outputs, self._weight(layer, "state_norm"), epsilon=self._decoder.norm_epsilon)
        gated = op("Mul", self._by_token(normed, spec.value_width), silu(graph, gates))
        return graph.reshape(gated, 1, -1, spec.value_width)

    def _read_pending(self, spec: LinearAttentionSpec, log: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value]:
        """Return the pending tokens' keys and deltas by head, and their log-decays [pending, value_heads]."""
        rows, bounds = self._ancestry.pending_rows(log), pairwise(accumulate(spec.log_widths))
        keys, deltas, log_decays = (self._graph.slice(rows, 1, start, stop) for start, stop in bounds)
        keys = self._by_head(keys, spec.key_heads, spec.key_dim)
        return keys, self._by_head(deltas, spec.value_heads, spec.value_dim), log_decays

    def _convolve(self, layer: int, inputs: ir.Value, log: ir.Value) -> ir.Value:
        """Convolve [tokens, conv_width] along each token's path, and apply SiLU."""
        graph, spec = self._graph, self._decoder.linear_attention(layer)
        committed = graph.input(f"conv_state.{self._decoder.cache_index(layer)}", FLOAT, spec.conv_state_shape)
        preceding = self._ancestry.preceding_rows(spec.conv_kernel - 1, committed, log, inputs, spec.conv_width)
        windows = graph.op("Concat", preceding, graph.reshape(inputs, -1, 1, spec.conv_width), axis=1)
        products = graph.op("Mul", windows, self._weight(layer, "conv"))
        return silu(graph, graph.op("ReduceSum", products, graph.constant([1]), keepdims=0))

    def _decays_and_betas(self, layer: int, inputs: ir.Value) -> tuple[ir.Value, ir.Value]:
        """Return the log-decays [tokens, value_heads], and the betas [value_heads, tokens, 1]."""
        graph, op, heads = self._graph, self._graph.op, self._decoder.linear_attention(layer).value_heads
        matrix = op("Transpose", self._weight(layer, "decay_and_beta"), perm=[1, 0])
        steps, betas = self._split(op("MatMul", graph.reshape(inputs, -1, self._decoder.hidden), matrix), heads, heads)
        steps = softplus(graph, op("Add", steps, self._weight(layer, "dt_bias")))
        rates = op("Neg", op("Exp", self._weight(layer, "a_log")))
        return op("Mul", steps, rates), self._by_head(op("Sigmoid", betas), heads, 1)

    def _decays(self, pending_log_decays: ir.Value, log_decays: ir.Value) -> _Decays:
        """Add up the log-decays [tokens, value_heads] along each path.

        Each stretch of a path has a sum of its own, of masked terms. So no exponent is positive, and none is the
        difference of two large numbers.
        """
        graph, op, ancestry = self._graph, self._graph.op, self._ancestry
        decays, total = [], graph.scalar(0)
        for mask, each in ((ancestry.among_new, log_decays), (ancestry.among_pending, pending_log_decays)):
            terms = op("Mul", graph.reshape(op("Transpose", each, perm=[1, 0]), 0, 1, -1), mask.on_path)
            decays.append(op("Mul", op("Exp", op("Add", op("MatMul", terms, mask.later), total)), mask.on_path))
            total = op("Add", total, op("ReduceSum", terms, graph.constant([2])))
        return _Decays(state=op("Exp", total), pending=decays[1], new=decays[0])

    def _invert(self, matrix: ir.Value) -> ir.Value:
        """Return the inverse of I + N, where N is the part of `matrix` below its diagonal.

        The inverses of the diagonal's blocks are joined in pairs, until one block is left. The shorter product
        (I - N)(I + N^2)(I + N^4)... would lose all accuracy where a key repeats.
        """
        op, (first, *others) = self._graph.op, self._joining_masks
        inverse = op("Sub", self._ancestry.identity, op("Mul", matrix, first))
        for mask in others:
            inverse = op("Sub", inverse, op("MatMul", op("MatMul", inverse, op("Mul", matrix, mask)), inverse))
        return inverse

    @cached_property
    def _joining_masks(self) -> list[ir.Value]:
        """For s = 1, 2, 4, ...: the entries below the diagonal that share a block of 2s, but none of s."""
        below = [self._ancestry.below_blocks(1 << level) for level in range(self._max_tokens.bit_length())]
        return [self._graph.op("Sub", small, large) for small, large in pairwise(below)]

    def _normalize(self, heads: ir.Value) -> ir.Value:
        graph, op = self._graph, self._graph.op
        squares = op("ReduceSum", op("Mul", heads, heads), graph.constant([2]))
        return op("Div", heads, op("Sqrt", op("Add", squares, graph.scalar(L2_EPSILON))))

    def _for_value_heads(self, spec: LinearAttentionSpec, key_heads: ir.Value) -> ir.Value:
        """Repeat each key head's matrix for the value heads that read it."""
        group = spec.value_heads // spec.key_heads
        if group == 1:
            return key_heads
        return self._graph.op("Gather", key_heads, self._graph.constant(np.arange(spec.value_heads) // group, np.int32))

    def _by_head(self, rows: ir.Value, heads: int, width: int) -> ir.Value:
        return self._graph.op("Transpose", self._graph.reshape(rows, -1, heads, width), perm=[1, 0, 2])

    def _by_token(self, heads: ir.Value, width: int) -> ir.Value:
        return self._graph.reshape(self._graph.op("Transpose", heads, perm=[1, 0, 2]), -1, width)

    def _split(self, rows: ir.Value, *widths: int) -> list[ir.Value]:
        return list(self._graph.node("Split", rows, self._graph.constant(widths), outputs=len(widths), axis=1))

    def _weight(self, layer: int, name: str) -> ir.Value:
        return self._graph.weight(self._decoder.tensor(layer, name))
