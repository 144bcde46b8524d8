"""The decoder's operations in standard ONNX operators, which the lowering of each ONNX backend extends.

Values are float32 [1, tokens, width].
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from treespec.backends.base import DRAFT_LOGITS, TOP_LOGITS
from treespec.backends.forward_pass import UNSCORED
from treespec.backends.masks import mask_spec
from treespec.bundle.schema import DRAFT_TOKEN_IDS, DRAFTER, BlockDrafter, Manifest
from treespec.core.layers import Activation
from treespec_export.graph import ir
from treespec_export.graph.ancestry import Ancestry
from treespec_export.graph.builder import FLOAT, INT32, INT64, Graph
from treespec_export.graph.delta_net import DeltaNet
from treespec_export.graph.operators import gelu, silu, soft_cap
from treespec_export.graph.tree_graph import add_tree_builder

MAX_TARGET_STATE_NORM = 128  # each token's target hidden states are scaled below this L2 norm for `fuse`


def head_limits(manifest: Manifest, head: str) -> tuple[int, float]:
    """Return how many of a head's rows `compute_logits` scores, and their soft cap. The other rows are padding."""
    if head == "head":
        return manifest.text.token_count, manifest.logit_softcap
    return manifest.tensors[head].shape[0], 0


class OnnxLowering(ABC):
    """A `Lowering` that adds one part's nodes to an ONNX graph. Backends differ mostly in the abstract methods."""

    # On a GPU, shapes depend only on the number of tokens, and the host normally copies just a summary of the logits.
    on_gpu: bool
    scatters_logs = True  # if not, a pass writes the whole log of a recurrent state, and not just its own rows

    def __init__(self, graph: Graph, manifest: Manifest, part: str) -> None:
        self._graph = graph
        self._manifest = manifest
        self._spec = manifest.decoder(part)
        self._ancestry = Ancestry(graph, self.on_gpu, self.scatters_logs)
        self._delta_net = DeltaNet(graph, self._spec, self._ancestry, self.on_gpu)
        self._hidden_log: ir.Value | None = None  # once this pass has written it

    @abstractmethod
    def _matmul(self, inputs: ir.Value, name: str) -> ir.Value:
        """Multiply by the stored matrix of that name."""

    @abstractmethod
    def _attention(self, layer: int, packed: ir.Value) -> ir.Value:
        """Apply RoPE to the concatenated queries, keys and values, write the KV cache, and attend.

        The heads' norms have already been applied. In a layer with a `kv_source`, `packed` has only queries.
        """

    @abstractmethod
    def _store_kv(self, layer: int, packed: ir.Value) -> None:
        """Apply RoPE to the concatenated keys and values and write the KV cache, without attending."""

    @abstractmethod
    def _mixture(self, inputs: ir.Value, layer: int, router_inputs: ir.Value) -> ir.Value:
        """Return the weighted sum of each token's chosen experts."""

    def embed(self) -> ir.Value:
        graph, scale = self._graph, self._spec.embedding_scale
        embeddings = graph.input("embeddings", FLOAT, [1, "rows", graph.tensors[self._spec.embedding].shape[1]])
        return embeddings if scale == 1 else graph.op("Mul", embeddings, graph.scalar(scale))

    def look_up(self, table: str) -> ir.Value:
        return self._graph.input(f"lookup.{table}", FLOAT, [1, "rows", self._graph.tensors[table].shape[1]])

    def add(self, left: ir.Value, right: ir.Value) -> ir.Value:
        return self._graph.op("Add", left, right)

    def concat(self, values: Sequence[ir.Value]) -> ir.Value:
        return self._graph.op("Concat", *values, axis=2)

    def norm(self, inputs: ir.Value, name: str) -> ir.Value:
        return self._graph.op("RMSNormalization", inputs, self._graph.weight(name), epsilon=self._spec.norm_epsilon)

    def add_and_norm(
        self, residual: ir.Value, update: ir.Value, name: str, update_norm: str | None, scalar: str | None = None
    ) -> tuple[ir.Value, ir.Value]:
        update = self.norm(update, update_norm) if update_norm else update
        if not scalar:
            return self._add_and_norm(residual, update, name)
        total = self._graph.op("Mul", self.add(residual, update), self._graph.weight(scalar))
        return total, self.norm(total, name)

    def _add_and_norm(self, residual: ir.Value, update: ir.Value, name: str) -> tuple[ir.Value, ir.Value]:
        total = self.add(residual, update)
        return total, self.norm(total, name)

    def linear(self, inputs: ir.Value, *names: str) -> ir.Value:
        products = [self._matmul_with_bias(inputs, name) for name in names]
        return self.concat(products) if len(products) > 1 else products[0]

    def gated_linear(self, inputs: ir.Value, gate: str, up: str, activation: Activation) -> ir.Value:
        gates = (gelu if activation == "gelu" else silu)(self._graph, self._matmul_with_bias(inputs, gate))
        return self._graph.op("Mul", gates, self._matmul_with_bias(inputs, up))

    def _matmul_with_bias(self, inputs: ir.Value, name: str) -> ir.Value:
        product = self._matmul(inputs, name)
        if f"{name}.bias" in self._graph.tensors:
            return self._graph.op("Add", product, self._graph.weight(f"{name}.bias"))
        return product

    def attention(self, layer: int, packed: ir.Value) -> ir.Value:
        return self._attention(layer, self._norm_heads(layer, packed, self._spec.attention(layer).heads))

    def store_kv(self, layer: int, packed: ir.Value) -> None:
        self._store_kv(layer, self._norm_heads(layer, packed, query_heads=0))

    def _mask_name(self, layer: int) -> str:
        """Return the name of the graph input that holds a layer's additive attention mask."""
        return mask_spec(self._manifest, self._spec.part, self._spec.attention(layer)).input_name(self._spec.part)

    def _sinks(self, layer: int) -> ir.Value | None:
        return self._graph.weight(self._spec.tensor(layer, "sinks")) if self._spec.attention(layer).sinks else None

    def _norm_heads(self, layer: int, packed: ir.Value, query_heads: int) -> ir.Value:
        """Apply QK-norm and the values' norm, if the layer has them, to the heads within `packed`."""
        graph, spec = self._graph, self._spec.attention(layer)
        if not spec.qk_norm and not spec.value_norm:
            return packed
        kv_heads = spec.kv_heads if spec.kv_source is None else 0
        counts = {kind: count for kind, count in zip("qkv", (query_heads, kv_heads, kv_heads), strict=True) if count}
        groups: Sequence[ir.Value] = [graph.reshape(packed, 0, 0, -1, spec.head_dim)]
        if kv_heads:
            groups = graph.node("Split", *groups, graph.constant([*counts.values()]), outputs=len(counts), axis=2)

        def norm(kind: str, heads: ir.Value) -> ir.Value:
            if kind == "v" and spec.value_norm:
                ones = graph.constant(np.ones(spec.head_dim), np.float32)
                return graph.op("RMSNormalization", heads, ones, epsilon=self._spec.norm_epsilon)
            return self.norm(heads, self._spec.tensor(layer, f"{kind}_norm")) if kind != "v" and spec.qk_norm else heads

        normed = [norm(kind, heads) for kind, heads in zip(counts, groups, strict=True)]
        return graph.reshape(self.concat(normed) if kv_heads else normed[0], 0, 0, -1)

    def sigmoid_gate(self, values: ir.Value, gates: ir.Value) -> ir.Value:
        return self._graph.op("Mul", values, self._graph.op("Sigmoid", gates))

    def linear_attention(self, layer: int, inputs: ir.Value, packed: ir.Value) -> ir.Value:
        return self._delta_net.add_layer(layer, inputs, packed)

    def block_conv(self, layer: int, values: ir.Value, kernels: ir.Value, base: str, side: int) -> ir.Value:
        graph, op, spec = self._graph, self._graph.op, self._spec.layers[layer].block_conv
        assert spec
        groups = self._spec.hidden // spec.group_size
        values = graph.reshape(values, -1, groups, spec.group_size)
        zeros, terms = graph.constant(np.zeros((1, groups, spec.group_size)), np.float32), []
        for row in range(side * spec.kernel, (side + 1) * spec.kernel):
            fixed = graph.reshape(graph.slice(graph.weight(base), 0, row, row + 1), 1, groups, -1)
            varying = graph.reshape(graph.slice(kernels, 2, row * groups, (row + 1) * groups), -1, groups, 1)
            terms.append(op("Mul", op("Add", fixed, varying), values))
            values = graph.slice(op("Concat", zeros, values, axis=0), 0, 0, -1)  # one token later
        return graph.reshape(op("Sum", *terms), 1, -1, self._spec.hidden)

    def per_layer_gate(self, layer: int, gates: ir.Value, projected: ir.Value, embeddings: ir.Value) -> ir.Value:
        graph, op, width = self._graph, self._graph.op, self._spec.layers[layer].per_layer_width
        projected, embeddings = (
            op("Mul", graph.slice(whole, 2, layer * width, (layer + 1) * width), graph.scalar(scale))
            for whole, scale in ((projected, self._spec.hidden**-0.5), (embeddings, width**0.5))
        )
        total = self.add(self.norm(projected, "per_layer_norm"), embeddings)
        return op("Mul", gelu(graph, gates), op("Mul", total, graph.scalar(2**-0.5)))

    def experts(
        self, inputs: ir.Value, layer: int, shared: ir.Value | None, router_inputs: ir.Value | None = None
    ) -> ir.Value:
        graph, spec = self._graph, self._spec.layers[layer].experts
        mixed = self._mixture(inputs, layer, router_inputs or inputs)
        if shared is None:
            return mixed
        if spec and spec.shared_gate:
            products = graph.op("Mul", inputs, graph.weight(self._spec.tensor(layer, "shared_gate")))
            shared = self.sigmoid_gate(shared, graph.op("ReduceSum", products, graph.constant([2])))
        return graph.op("Add", mixed, shared)

    def log_hidden(self, hidden: ir.Value) -> None:
        self._hidden_log = self._ancestry.write_log("hidden_log", self._manifest.mtp_hidden, hidden)

    def parent_hidden(self) -> ir.Value:
        graph, width = self._graph, self._manifest.mtp_hidden
        log = graph.reshape(self._hidden_log or self._ancestry.past_log("hidden_log", width), -1, width)
        last_committed = graph.input("last_hidden", FLOAT, [1, width])
        return graph.reshape(self._ancestry.parent_rows(last_committed, log), 1, -1, width)

    def fuse_target_states(self, states: Sequence[ir.Value]) -> ir.Value:
        # A residual stream has outliers that would overflow fp16, so each token is scaled down for the matmul.
        graph, joined = self._graph, self.concat(states)
        squares = graph.op("ReduceSum", graph.op("Mul", joined, joined), graph.constant([2]))
        squares = graph.op("Div", squares, graph.scalar(MAX_TARGET_STATE_NORM**2))
        scales = graph.op("Sqrt", graph.op("Add", squares, graph.scalar(1)))
        return graph.op("Mul", self.linear(graph.op("Div", joined, scales), f"{DRAFTER}fuse"), scales)

    def compute_logits(self, normed: ir.Value) -> None:
        graph, manifest, head = self._graph, self._manifest, self._spec.head
        if not self.on_gpu:  # "first_scored" is the stored name of the batch's `logits_start`
            normed = graph.slice(normed, 1, graph.input("first_scored", INT64, [1]))
        logits, (width, softcap) = self.linear(normed, head), head_limits(manifest, head)
        if width < graph.tensors[head].shape[0]:
            logits = graph.slice(logits, 2, 0, width)
        if softcap:
            logits = soft_cap(graph, logits, softcap)
        if self._spec.part == DRAFTER and manifest.mtp and manifest.mtp.top_clusters:
            logits = self._keep_best_clusters(logits, normed, manifest.mtp.top_clusters)
        _, top_logits = self._output_logits(logits, "rows" if self.on_gpu else "scored", width, TOP_LOGITS)
        if self.on_gpu:
            self._output_logsumexps(logits, top_logits, "rows", graph.input("temperature", FLOAT, [1]))

    def _keep_best_clusters(self, logits: ir.Value, normed: ir.Value, count: int) -> ir.Value:
        """Replace the logits outside each token's `count` best clusters. Any that tie with the last are kept too."""
        graph, op, name = self._graph, self._graph.op, f"{DRAFTER}centroids"
        scores = op("MatMul", normed, op("Transpose", graph.weight(name), perm=[1, 0]))
        best, _ = graph.node("TopK", scores, graph.constant([count]), outputs=2)
        is_left_out = graph.reshape(op("Less", scores, graph.slice(best, 2, count - 1)), 0, 0, -1, 1)
        by_cluster = graph.reshape(logits, 0, 0, graph.tensors[name].shape[0], -1)
        return graph.reshape(op("Where", is_left_out, graph.scalar(UNSCORED), by_cluster), 0, 0, -1)

    def compute_draft_logits(self, normed: ir.Value, drafter: BlockDrafter) -> None:
        graph = self._graph
        depths = drafter.depth if self.on_gpu else "depths"  # the CPU may run a shorter block
        hidden = graph.slice(normed, 1, drafter.first_row)
        graph.output(hidden, f"{DRAFTER}hidden", FLOAT, [1, depths, drafter.shape.hidden])
        logits = self.linear(hidden, drafter.head)
        if drafter.logit_softcap:
            logits = soft_cap(graph, logits, drafter.logit_softcap)
        ids, top_logits = self._output_logits(logits, depths, graph.tensors[drafter.head].shape[0], DRAFT_LOGITS)
        logsumexps = self._output_logsumexps(logits, top_logits, depths, graph.scalar(1))
        if self.on_gpu and drafter.correction != "none":
            add_tree_builder(graph, self.linear, drafter, hidden, ids, graph.op("Sub", top_logits, logsumexps))

    def _output_logits(
        self, logits: ir.Value, num_tokens: int | str, width: int, top: int
    ) -> tuple[ir.Value, ir.Value]:
        """Output the logits, and each token's top ids and top logits. Return the top ids and the top logits."""
        graph, part, top = self._graph, self._spec.part, min(top, width)
        id_type = INT32 if self.on_gpu else INT64
        top_logits, top_ids = graph.node("TopK", logits, graph.constant([top]), outputs=2)
        if part == DRAFTER and DRAFT_TOKEN_IDS in graph.tensors:
            top_ids = graph.op("Cast", graph.op("Gather", graph.weight(DRAFT_TOKEN_IDS), top_ids), to=id_type)
        else:
            top_ids = graph.cast(top_ids, INT64, id_type)
        graph.output(top_ids, f"{part}top_ids", id_type, [1, num_tokens, top])
        graph.output(top_logits, f"{part}top_logits", FLOAT, [1, num_tokens, top])
        graph.output(logits, f"{part}logits", FLOAT, [1, num_tokens, width])
        return top_ids, top_logits

    def _output_logsumexps(
        self, logits: ir.Value, top_logits: ir.Value, num_tokens: int | str, temperature: ir.Value
    ) -> ir.Value:
        """Output and return each token's log-sum-exp, under its stored name "log_totals".

        It is spelled out because a backend's ReduceLogSumExp need not guard against overflow.
        """
        graph, best = self._graph, self._graph.slice(top_logits, 2, 0, 1)
        weights = graph.op("Exp", graph.op("Div", graph.op("Sub", logits, best), temperature))
        log_sums = graph.op("Log", graph.op("ReduceSum", weights, graph.constant([2])))
        totals = graph.op("Add", log_sums, graph.op("Div", best, temperature))
        graph.output(totals, f"{self._spec.part}log_totals", FLOAT, [1, num_tokens, 1])
        return totals
