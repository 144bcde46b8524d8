"""Each token's ancestors, as graphs of standard operators need them for a recurrent state.

The log has a row for each uncommitted token: first the pending ones, and then those of the batch. Indices are held in
float32 here, for which every backend has all the operators.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from treespec_export.graph import ir
from treespec_export.graph.builder import FLOAT, INT32, INT64, Graph
from treespec_trt.layout import MASK_WORDS, MAX_BATCH_TOKENS


class AncestorMask(NamedTuple):
    """Which of some uncommitted tokens lie on each new token's path. Both matrices hold zeros and ones."""

    on_path: ir.Value  # [tokens, columns]
    later: ir.Value  # [columns, columns]: one below the diagonal


class Ancestry:
    """Derives what it offers from the attention mask, once for all layers."""

    def __init__(self, graph: Graph, on_gpu: bool, scatters_logs: bool) -> None:
        self._graph, self._on_gpu, self._scatters_logs = graph, on_gpu, scatters_logs
        self._nearest: dict[int, tuple[ir.Value, ir.Value, ir.Value]] = {}

    def past_log(self, name: str, width: int) -> ir.Value:
        """Return the input that holds a log. It has the four axes of a KV cache."""
        return self._graph.input(f"past_{name}", FLOAT, self._log_shape(width))

    def write_log(self, name: str, width: int, rows: ir.Value) -> ir.Value:
        """Write the new tokens' rows of a log, and return the whole log."""
        graph, op, past = self._graph, self._graph.op, self.past_log(name, width)
        if self._scatters_logs:
            log = op("TensorScatter", past, graph.reshape(rows, 1, 1, -1, width), self._pending_count, axis=2)
        else:
            # This is safe in place, in any order: a pending row keeps its value, and no other is used before the write.
            is_pending, sources = self._log_sources
            log = op("Where", is_pending, past, self._gather(graph.reshape(rows, -1, width), sources))
        graph.output(log, f"present_{name}", FLOAT, self._log_shape(width))
        return log

    @cached_property
    def _log_sources(self) -> tuple[ir.Value, ir.Value]:
        """Whether each row of a log is pending, and the new token whose row it gets if not. The last one repeats."""
        graph, op = self._graph, self._graph.op
        offsets = op("Sub", op("Min", self._columns, graph.slice(self._own, 0, -1)), self._first)
        return graph.reshape(op("Less", offsets, graph.scalar(0)), -1, 1), op("Relu", offsets)

    def _log_shape(self, width: int) -> list[int | str]:
        return [1, 1, MAX_BATCH_TOKENS if self._on_gpu else "log_rows", width]

    def pending_rows(self, log: ir.Value) -> ir.Value:
        """Return the rows of a log [rows, width] that `among_pending` describes. On a GPU those are all."""
        return log if self._on_gpu else self._graph.slice(log, 0, 0, self._pending_count)

    @cached_property
    def among_new(self) -> AncestorMask:
        """Each token's path within the batch, the token itself included."""
        op = self._graph.op
        ancestors = op("Gather", self._ancestors, self._log_indices, axis=1)
        return AncestorMask(op("Add", ancestors, self.identity), self.below_blocks(1))

    @cached_property
    def among_pending(self) -> AncestorMask:
        """Each token's ancestors among `pending_rows`."""
        graph = self._graph
        if self._on_gpu:
            on_path = graph.op("Mul", self._ancestors, self._compare("Less", self._columns, self._first))
        else:
            on_path = graph.slice(self._ancestors, 1, 0, self._pending_count)
        return AncestorMask(on_path, self._compare_all("Greater", self.pending_rows(self._columns)))

    @cached_property
    def identity(self) -> ir.Value:
        """The identity matrix [tokens, tokens]."""
        return self._graph.op("Sub", self._compare_all("GreaterOrEqual", self._own), self.below_blocks(1))

    def below_blocks(self, size: int) -> ir.Value:
        """Return the matrix [tokens, tokens] that is one below the square blocks of this size along its diagonal."""
        op = self._graph.op
        blocks = op("Floor", op("Div", op("Sub", self._own, self._first), self._graph.scalar(size)))
        return self._compare_all("Greater", blocks)

    def parent_rows(self, last_committed: ir.Value, log: ir.Value) -> ir.Value:
        """Return each token's parent's row of a log [rows, width], or `last_committed` [1, width] for a root."""
        graph, parents = self._graph, self._parents(self._graph.reshape(self._own, -1, 1))
        logged = self._gather(log, graph.reshape(graph.op("Relu", parents), -1))
        return graph.op("Where", graph.op("Less", parents, graph.scalar(0)), last_committed, logged)

    def preceding_rows(self, count: int, committed: ir.Value, log: ir.Value, new: ir.Value, width: int) -> ir.Value:
        """Return the rows of each token's `count` nearest ancestors, oldest first: [tokens, count, width].

        They come from `committed` [count, width], from the first columns of `log`, or from `new` [tokens, width].
        """
        graph, op, zero = self._graph, self._graph.op, self._graph.scalar(0)
        if count not in self._nearest:
            chain = [graph.reshape(self._own, -1, 1)]
            for _ in range(count):
                chain.append(self._parents(chain[-1]))
            nearest = op("Concat", *chain[:0:-1], axis=1)
            is_pending = op("And", op("GreaterOrEqual", nearest, zero), op("Less", nearest, self._first))
            without_pending = op("Add", op("Min", nearest, zero), op("Relu", op("Sub", nearest, self._first)))
            self._nearest[count] = (
                graph.reshape(is_pending, -1, count, 1),
                op("Relu", nearest),
                op("Add", without_pending, graph.scalar(count)),
            )
        is_pending, in_log, in_others = self._nearest[count]
        logged = graph.slice(self._gather(log, in_log), 2, 0, width)
        return op("Where", is_pending, logged, self._gather(op("Concat", committed, new, axis=0), in_others))

    def _parents(self, indices: ir.Value) -> ir.Value:
        """Step back from one token [tokens, 1] on each path. The committed tokens count down from -1."""
        graph, op = self._graph, self._graph.op
        earlier = op("Mul", self._ancestors, self._compare("Less", self._columns, indices))
        numbered = op("Mul", earlier, op("Add", self._columns, graph.scalar(1)))
        after, _ = graph.node("TopK", numbered, graph.constant([1]), outputs=2)
        return op("Sub", op("Min", after, indices), graph.scalar(1))

    def _gather(self, rows: ir.Value, indices: ir.Value) -> ir.Value:
        return self._graph.op("Gather", rows, self._graph.cast(indices, FLOAT, INT32))

    def _compare(self, operator: str, left: ir.Value, right: ir.Value) -> ir.Value:
        return self._graph.op("Cast", self._graph.op(operator, left, right), to=FLOAT)

    def _compare_all(self, operator: str, vector: ir.Value) -> ir.Value:
        return self._compare(operator, self._graph.reshape(vector, -1, 1), vector)

    @property
    def _log_indices(self) -> ir.Value:
        """[tokens]: each new token's row of the log."""
        return self._graph.input("log_indices", INT32, ["rows"])

    @cached_property
    def _own(self) -> ir.Value:
        return self._graph.op("Cast", self._log_indices, to=FLOAT)

    @cached_property
    def _first(self) -> ir.Value:
        return self._graph.slice(self._own, 0, 0, 1)

    @cached_property
    def _pending_count(self) -> ir.Value:
        return self._graph.op("Cast", self._graph.slice(self._log_indices, 0, 0, 1), to=INT64)

    @cached_property
    def _columns(self) -> ir.Value:
        """0, 1, 2, ... for the columns of `_mask`."""
        graph = self._graph
        if self._on_gpu:
            return graph.constant(np.arange(MAX_BATCH_TOKENS), np.float32)
        count = graph.op("Cast", graph.op("Squeeze", graph.op("Shape", self._mask, start=1)), to=FLOAT)
        return graph.op("Range", graph.constant(0, np.float32), count, graph.constant(1, np.float32))

    @cached_property
    def _mask(self) -> ir.Value:
        """[tokens, uncommitted tokens]: the attention mask, as zeros and ones."""
        graph, op = self._graph, self._graph.op
        if not self._on_gpu:
            return graph.input("ancestors", FLOAT, ["rows", "uncommitted"])
        # TensorRT has no bitwise operators, so the bits are unpacked by division.
        words = graph.reshape(op("Cast", graph.input("visible", INT32, ["rows", MASK_WORDS]), to=INT64), 0, 0, 1)
        shifted = op("Div", op("Add", words, graph.constant([1 << 32])), graph.constant(1 << np.arange(32)))
        bits = op("Sub", shifted, op("Mul", op("Div", shifted, graph.constant([2])), graph.constant([2])))
        return graph.reshape(op("Cast", bits, to=FLOAT), -1, MAX_BATCH_TOKENS)

    @cached_property
    def _ancestors(self) -> ir.Value:
        """`_mask` without each token itself. A padding row repeats the last token's mask, and so becomes its child."""
        before = self._compare("Less", self._columns, self._graph.reshape(self._own, -1, 1))
        return self._graph.op("Mul", self._mask, before)
