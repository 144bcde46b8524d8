"""The decoder's operations, computed immediately in NumPy, on one batch and without a KV cache.

Values are float32 [tokens, width]. Only a slice of one matrix is in memory at a time, so any model fits.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from treespec.backends.forward_pass import UNSCORED
from treespec.backends.masks import mask_spec
from treespec.bundle.schema import DRAFT_TOKEN_IDS, DRAFTER, BlockDrafter, Manifest
from treespec.core.layers import Activation
from treespec.utils.arrays import Bools, Floats, Ints
from treespec_export.graph.logit_summary import LogitSummary
from treespec_export.graph.lowering.eager_delta_net import convolve_paths, walk_paths
from treespec_export.graph.lowering.eager_math import (
    ACTIVATIONS,
    activate_expert,
    attend,
    gelu,
    route,
    sigmoid,
    silu,
    soft_cap,
)
from treespec_export.graph.lowering.standard import MAX_TARGET_STATE_NORM, head_limits
from treespec_export.graph.rounding import ATTENTION, Rounding
from treespec_export.graph.weight_reader import WeightReader

_QUERY_CHUNK = 128  # the attention scores of this many tokens are in memory at a time


@dataclass(frozen=True)
class EagerBatch:
    """All the tokens of one part. A drafter also has a context: the target model's tokens that it attends to."""

    tokens: Ints  # [tokens]
    positions: Ints  # [tokens]
    context_positions: Ints  # [context]
    attention_mask: Bools  # [tokens, context + tokens], before any sliding window
    logits_indices: Ints  # the tokens that go through the output head
    context_parents: Ints | None = None  # for an MTP head: the `parents` of the target model's batch

    @property
    def parents(self) -> Ints:
        """The column of the mask that holds each token's parent, or -1 for the first token of a text."""
        earlier = np.tril(self.attention_mask, len(self.context_positions) - 1)
        parents: Ints = np.where(earlier, np.arange(earlier.shape[1]), -1).max(axis=1)
        return parents


class EagerLowering:
    """A `Lowering` of one part that computes the batch, and adds the logits to `summary`."""

    def __init__(
        self,
        manifest: Manifest,
        part: str,
        weights: WeightReader,
        rounding: Rounding,
        batch: EagerBatch,
        summary: LogitSummary,
        on_layer: Callable[[], None],
        target: "EagerLowering | None" = None,
    ) -> None:
        """Prepare to compute `batch`. `on_layer` is called once in each layer, to report progress.

        A drafter needs the `target` model's lowering if it has an embedding of its own, or reads that model's cache.
        """
        self._manifest, self._spec = manifest, manifest.decoder(part)
        self._weights, self._rounding = weights, rounding
        self._batch, self._summary, self._on_layer = batch, summary, on_layer
        self._context: dict[int, Floats] = {}  # by layer, the stored keys and values [context, 2 * kv_heads, head_dim]
        self._target = target or self
        layers = (layer for each in manifest.parts for layer in manifest.decoder(each).layers)
        self._sources = {layer.attention.kv_source for layer in layers if layer.attention}
        self._shared: dict[int, Floats] = {}  # the keys and values of those layers, which others read
        self._is_own_pass = False  # a drafter's lowering is first called within the target's pass
        self._is_mtp = part == DRAFTER and manifest.mtp is not None
        # An MTP head's hidden states: a row for each column of the mask, and last the zeros before a text.
        self._hidden_log = np.zeros((batch.attention_mask.shape[1] + 1, manifest.mtp_hidden * self._is_mtp), np.float32)
        # How many more times `build_part` must run for this part. Each run of an MTP head gets one more depth right,
        # since a token reads its parent's output, and only the last run adds to the summary.
        self.runs_left = _count_depths(batch) if self._is_mtp else 1

    def embed(self) -> Floats:
        self._is_own_pass = True
        return self._table_rows(self._spec.embedding) * np.float32(self._spec.embedding_scale)

    def look_up(self, table: str) -> Floats:
        return self._target._table_rows(table)

    def _table_rows(self, table: str) -> Floats:
        tokens = self._batch.tokens.tolist()
        return np.concatenate([self._weights.rows(table, range(token, token + 1)) for token in tokens])

    def add(self, left: Floats, right: Floats) -> Floats:
        return left + right

    def concat(self, values: Sequence[Floats]) -> Floats:
        return np.hstack(values)

    def norm(self, inputs: Floats, name: str) -> Floats:
        return self._normalize(inputs) * self._weights.whole(name)

    def _normalize(self, inputs: Floats) -> Floats:
        mean_squares = np.mean(np.square(inputs), axis=-1, keepdims=True)
        normed: Floats = inputs / np.sqrt(mean_squares + self._spec.norm_epsilon)
        return normed

    def add_and_norm(
        self, residual: Floats, update: Floats, name: str, update_norm: str | None, scalar: str | None = None
    ) -> tuple[Floats, Floats]:
        total = residual + (self.norm(update, update_norm) if update_norm else update)
        if scalar:
            total *= self._weights.whole(scalar)
        return total, self.norm(total, name)

    def linear(self, inputs: Floats, *names: str) -> Floats:
        products = []
        for name in names:
            outputs = range(self._manifest.tensors[name].shape[0])
            product = self._matmul(self._rounding.round_graph_value(inputs, name), name, outputs)
            products.append(self._add_bias(self._rounding.round_graph_value(product, name), name, outputs))
        return np.hstack(products) if len(products) > 1 else products[0]

    def _add_bias(self, product: Floats, name: str, outputs: range) -> Floats:
        """Add the bias of these rows of a matrix in place, if it has one."""
        if f"{name}.bias" in self._manifest.tensors:
            product += self._weights.rows(f"{name}.bias", outputs)
        return product

    def _matmul(self, inputs: Floats, name: str, outputs: range) -> Floats:
        product = np.empty((len(inputs), len(outputs)), np.float32)
        for span, columns in self._matmul_slices(inputs, name, outputs):
            product[:, span] = columns
        return product

    def _matmul_slices(self, inputs: Floats, name: str, outputs: range) -> Iterator[tuple[slice, Floats]]:
        """Multiply by these rows of a matrix. Yield a few columns of the result at a time, after their slice of it."""
        inputs = self._rounding.round_matmul_inputs(inputs, self._manifest.tensors[name])
        for span, matrix in self._weights.slices(name, outputs):
            yield span, inputs @ matrix.T

    def gated_linear(self, inputs: Floats, gate: str, up: str, activation: Activation) -> Floats:
        return ACTIVATIONS[activation](self.linear(inputs, gate)) * self.linear(inputs, up)

    def attention(self, layer: int, packed: Floats) -> Floats:
        self._on_layer()
        spec, batch = self._spec.attention(layer), self._batch
        queries, cached = np.split(
            self._prepare_heads(layer, packed, spec.heads, batch.positions), [spec.heads], axis=1
        )
        context = len(batch.context_positions)
        attended = np.concatenate([batch.context_positions, batch.positions])
        mask = mask_spec(self._manifest, self._spec.part, spec)
        committed = batch.attention_mask[:, :context].sum(axis=1)
        attention_mask = batch.attention_mask & ~mask.hides(batch.positions, attended, committed)
        if spec.kv_source is not None:
            cached = self._target._shared[spec.kv_source]
        elif context:
            cached = np.concatenate([self._context[layer] if self._is_mtp else self._context.pop(layer), cached])
        elif layer in self._sources:
            self._shared[layer] = cached
        keys, values = np.split(np.ascontiguousarray(cached.swapaxes(0, 1)), 2)
        sinks = self._weights.whole(self._spec.tensor(layer, "sinks")) if spec.sinks else None
        pieces = (slice(start, start + _QUERY_CHUNK) for start in range(0, len(queries), _QUERY_CHUNK))
        return np.concatenate([attend(spec, queries[at], keys, values, attention_mask[at], sinks) for at in pieces])

    def store_kv(self, layer: int, packed: Floats) -> None:
        self._context[layer] = self._prepare_heads(layer, packed, 0, self._batch.context_positions)

    def _prepare_heads(self, layer: int, packed: Floats, query_heads: int, positions: Ints) -> Floats:
        """Apply the norms and RoPE. Return any queries, keys and values as one array [tokens, heads, head_dim]."""
        spec = self._spec.attention(layer)
        heads, first_value = packed.reshape(len(packed), -1, spec.head_dim).copy(), query_heads + spec.kv_heads
        if spec.qk_norm:
            for name, group in (("q_norm", heads[:, :query_heads]), ("k_norm", heads[:, query_heads:first_value])):
                if group.size:
                    group[...] = self.norm(group, self._spec.tensor(layer, name))
        if spec.value_norm:
            heads[:, first_value:] = self._normalize(heads[:, first_value:])
        heads = self._rounding.round_graph_value(heads, ATTENTION)

        pairs = len(spec.rope.frequencies)
        angles = positions.astype(np.float32)[:, None, None] * np.array(spec.rope.frequencies, np.float32)
        cosines, sines = (wave(angles) * spec.rope.attention_factor for wave in (np.cos, np.sin))
        first, second = heads[:, :first_value, :pairs], heads[:, :first_value, pairs : 2 * pairs]
        first[...], second[...] = first * cosines - second * sines, second * cosines + first * sines
        return self._rounding.round_qkv(heads)

    def sigmoid_gate(self, values: Floats, gates: Floats) -> Floats:
        return values * sigmoid(gates)

    def linear_attention(self, layer: int, inputs: Floats, packed: Floats) -> Floats:
        self._on_layer()
        spec, parents = self._spec.linear_attention(layer), self._batch.parents
        taps, matrix, a_log, dt_bias = (
            self._weights.whole(self._spec.tensor(layer, name))
            for name in ("conv", "decay_and_beta", "a_log", "dt_bias")
        )
        conv_inputs, gates = np.split(packed, [spec.conv_width], axis=1)
        steps, betas = np.split(inputs @ matrix.T, 2, axis=1)
        log_decays = -np.exp(a_log) * np.logaddexp(0, steps + dt_bias)
        convolved = silu(convolve_paths(conv_inputs, taps, parents))
        outputs = walk_paths(spec, convolved, log_decays, sigmoid(betas), parents)
        return self.norm(outputs, self._spec.tensor(layer, "state_norm")).reshape(gates.shape) * silu(gates)

    def block_conv(self, layer: int, values: Floats, kernels: Floats, base: str, side: int) -> Floats:
        spec, drafter = self._spec.layers[layer].block_conv, self._manifest.block_drafter
        assert spec and drafter
        blocks = values.reshape(-1, drafter.rows, self._spec.hidden)  # the batch holds whole blocks, one after another
        varying = kernels.reshape(*blocks.shape[:2], 2, spec.kernel, -1)[:, :, side].repeat(spec.group_size, axis=3)
        taps = varying + self._weights.whole(base).reshape(2, spec.kernel, -1)[side]
        total = np.zeros_like(blocks)
        for tap in range(min(spec.kernel, drafter.rows)):
            total[:, tap:] += taps[:, tap:, tap] * blocks[:, : drafter.rows - tap]
        return total.reshape(values.shape)

    def per_layer_gate(self, layer: int, gates: Floats, projected: Floats, embeddings: Floats) -> Floats:
        width = self._spec.layers[layer].per_layer_width
        own = np.s_[:, layer * width : (layer + 1) * width]
        normed = self.norm(projected[own] * self._spec.hidden**-0.5, "per_layer_norm")
        gated: Floats = gelu(gates) * (normed + width**0.5 * embeddings[own]) * 2**-0.5
        return gated

    def experts(self, inputs: Floats, layer: int, shared: Floats | None, router_inputs: Floats | None = None) -> Floats:
        spec = self._spec.layers[layer].experts
        assert spec
        router, bias, gate_up, down = (
            self._spec.tensor(layer, name) for name in ("router", "expert_bias", "experts.gate_up", "experts.down")
        )
        if shared is not None and spec.shared_gate:
            gate = self._weights.whole(self._spec.tensor(layer, "shared_gate"))
            shared = self.sigmoid_gate(shared, inputs @ gate[:, None])
        inputs = self._rounding.round_graph_value(inputs, down)
        biases = self._weights.whole(bias) if spec.scoring == "sigmoid" else np.zeros(spec.count, np.float32)
        logits = (inputs if router_inputs is None else router_inputs) @ self._weights.whole(router).T
        chosen, shares = route(spec, self._add_bias(logits, router, range(spec.count)), biases)
        if spec.own_norms:
            shares *= self._weights.whole(self._spec.tensor(layer, "expert_scales"))[chosen]

        def multiply(values: Floats, stack: str, expert: int) -> Floats:
            size = self._manifest.tensors[stack].shape[0] // spec.count
            rows = range(size * expert, size * (expert + 1))
            return self._add_bias(self._matmul(values, stack, rows), stack, rows)

        mixed = np.zeros_like(inputs)
        for expert in np.unique(chosen).tolist():
            tokens, ranks = np.nonzero(chosen == expert)
            both = multiply(inputs[tokens], gate_up, expert)  # the rows of the two projections are interleaved
            outputs = multiply(activate_expert(spec, both[:, 0::2], both[:, 1::2]), down, expert)
            mixed[tokens] += shares[tokens, ranks, None] * outputs
        mixed = self._rounding.round_graph_value(mixed, down)
        return mixed if shared is None else mixed + shared

    def log_hidden(self, hidden: Floats) -> None:
        start = len(self._batch.context_positions) if self._is_own_pass else 0
        self._hidden_log[start : start + len(hidden)] = hidden

    def parent_hidden(self) -> Floats:
        parents = self._batch.parents if self._is_own_pass else self._batch.context_parents
        assert parents is not None
        return self._hidden_log[parents]

    def fuse_target_states(self, states: Sequence[Floats]) -> Floats:
        # Each token is scaled down as in the ONNX graphs, so that it overflows here only if it would there.
        joined = np.hstack(states)
        scales: Floats = np.sqrt(np.square(joined).sum(axis=1, keepdims=True) / MAX_TARGET_STATE_NORM**2 + 1)
        joined /= scales
        return self.linear(joined, f"{DRAFTER}fuse") * scales

    def compute_logits(self, normed: Floats) -> None:
        self._summarize_logits(normed, self._spec.head, *head_limits(self._manifest, self._spec.head))

    def compute_draft_logits(self, normed: Floats, drafter: BlockDrafter) -> None:
        self._summarize_logits(
            normed, drafter.head, self._manifest.tensors[drafter.head].shape[0], drafter.logit_softcap
        )

    def _summarize_logits(self, normed: Floats, head: str, vocab: int, softcap: float) -> None:
        self.runs_left -= 1
        if self.runs_left > 0:
            return
        inputs = self._rounding.round_graph_value(normed, head)[self._batch.logits_indices]
        tokens, left_out = np.arange(vocab), self._left_out_clusters(normed[self._batch.logits_indices])
        if self._spec.part == DRAFTER and DRAFT_TOKEN_IDS in self._manifest.tensors:
            tokens = self._weights.whole(DRAFT_TOKEN_IDS).astype(np.int64)
        for span, logits in self._matmul_slices(inputs, head, range(vocab)):
            logits = soft_cap(self._rounding.round_graph_value(logits, head), softcap)
            if left_out is not None:
                logits[left_out[:, np.arange(span.start, span.stop) * left_out.shape[1] // vocab]] = UNSCORED
            self._summary.add(tokens[span], logits)

    def _left_out_clusters(self, normed: Floats) -> Bools | None:
        """Tell which clusters of the head each token does not score, or return None if the head has no clusters."""
        if not (self._is_mtp and self._manifest.mtp and (count := self._manifest.mtp.top_clusters)):
            return None
        scores = normed @ self._weights.whole(f"{DRAFTER}centroids").T
        left_out: Bools = scores < np.sort(scores, axis=1)[:, -count, None]
        return left_out


def _count_depths(batch: EagerBatch) -> int:
    """Return the length of the longest path within the batch, without its context."""
    return int(batch.attention_mask[:, len(batch.context_positions) :].sum(axis=1).max())
