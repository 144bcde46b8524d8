"""The decoder's operations, computed immediately in NumPy, on one batch and without a KV cache.

Values are float32 [tokens, width]. Only a slice of one matrix is in memory at a time, so any model fits.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from treespec.backends.masks import mask_spec
from treespec.bundle.schema import DRAFTER, BlockDrafter, Manifest
from treespec.core.layers import Activation, AttentionSpec, MoeSpec
from treespec.utils.arrays import Bools, Floats, Ints
from treespec_export.graph.logit_summary import LogitSummary
from treespec_export.graph.lowering.eager_delta_net import convolve_paths, walk_paths
from treespec_export.graph.lowering.standard import MAX_TARGET_STATE_NORM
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
    ) -> None:
        """Prepare to compute `batch`. `on_layer` is called once in each layer, to report progress."""
        self._manifest, self._spec = manifest, manifest.decoder(part)
        self._weights, self._rounding = weights, rounding
        self._batch, self._summary, self._on_layer = batch, summary, on_layer
        self._context: dict[int, Floats] = {}  # by layer, the stored keys and values [context, 2 * kv_heads, head_dim]
        self._is_mtp = part == DRAFTER and manifest.mtp is not None
        # An MTP head's hidden states: a row for each column of the mask, and last the zeros before a text.
        self._hidden_log = np.zeros((batch.attention_mask.shape[1] + 1, self._spec.hidden * self._is_mtp), np.float32)
        # How many more times `build_part` must run for this part. Each run of an MTP head gets one more depth right,
        # since a token reads its parent's output, and only the last run adds to the summary.
        self.runs_left = _count_depths(batch) if self._is_mtp else 1

    def embed(self) -> Floats:
        drafter = self._manifest.block_drafter if self._spec.part == DRAFTER else None
        table = drafter.embedding if drafter else self._manifest.embedding
        rows = [self._weights.rows(table, range(token, token + 1)) for token in self._batch.tokens.tolist()]
        return np.concatenate(rows) * np.float32(self._spec.embedding_scale)

    def norm(self, inputs: Floats, name: str) -> Floats:
        mean_squares = np.mean(np.square(inputs), axis=-1, keepdims=True)
        normed: Floats = inputs / np.sqrt(mean_squares + self._spec.norm_epsilon) * self._weights.whole(name)
        return normed

    def add_and_norm(
        self, residual: Floats, update: Floats, name: str, update_norm: str | None, scalar: str | None = None
    ) -> tuple[Floats, Floats]:
        total = residual + (self.norm(update, update_norm) if update_norm else update)
        return total, self.norm(total, name)

    def linear(self, inputs: Floats, *names: str) -> Floats:
        products = []
        for name in names:
            outputs = range(self._manifest.tensors[name].shape[0])
            product = self._matmul(self._rounding.round_graph_value(inputs, name), name, outputs)
            product = self._rounding.round_graph_value(product, name)
            if f"{name}.bias" in self._manifest.tensors:
                product += self._weights.whole(f"{name}.bias")
            products.append(product)
        return np.hstack(products) if len(products) > 1 else products[0]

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
        return (_gelu if activation == "gelu" else _silu)(self.linear(inputs, gate)) * self.linear(inputs, up)

    def attention(self, layer: int, packed: Floats) -> Floats:
        self._on_layer()
        spec, batch = self._spec.attention(layer), self._batch
        queries, cached = np.split(
            self._prepare_heads(layer, packed, spec.heads, batch.positions), [spec.heads], axis=1
        )
        if len(batch.context_positions):
            cached = np.concatenate([self._context[layer] if self._is_mtp else self._context.pop(layer), cached])
        attended = np.concatenate([batch.context_positions, batch.positions])
        hidden = mask_spec(self._manifest, self._spec.part, spec).hides(batch.positions[:, None] - attended, attended)
        attention_mask = batch.attention_mask & ~hidden
        keys, values = np.split(np.ascontiguousarray(cached.swapaxes(0, 1)), 2)
        pieces = (slice(start, start + _QUERY_CHUNK) for start in range(0, len(queries), _QUERY_CHUNK))
        return np.concatenate([_attend(spec, queries[part], keys, values, attention_mask[part]) for part in pieces])

    def store_kv(self, layer: int, packed: Floats) -> None:
        self._context[layer] = self._prepare_heads(layer, packed, 0, self._batch.context_positions)

    def _prepare_heads(self, layer: int, packed: Floats, query_heads: int, positions: Ints) -> Floats:
        """Apply QK-norm and RoPE. Return the queries, keys and values as one array [tokens, all heads, head_dim]."""
        spec = self._spec.attention(layer)
        heads, first_value = packed.reshape(len(packed), -1, spec.head_dim).copy(), query_heads + spec.kv_heads
        if spec.qk_norm:
            for name, group in (("q_norm", heads[:, :query_heads]), ("k_norm", heads[:, query_heads:first_value])):
                group[...] = self.norm(group, self._spec.tensor(layer, name))
        heads = self._rounding.round_graph_value(heads, ATTENTION)

        pairs = len(spec.rope.frequencies)
        angles = positions.astype(np.float32)[:, None, None] * np.array(spec.rope.frequencies, np.float32)
        cosines, sines = (wave(angles) * spec.rope.attention_factor for wave in (np.cos, np.sin))
        first, second = heads[:, :first_value, :pairs], heads[:, :first_value, pairs : 2 * pairs]
        first[...], second[...] = first * cosines - second * sines, second * cosines + first * sines
        return self._rounding.round_qkv(heads)

    def sigmoid_gate(self, values: Floats, gates: Floats) -> Floats:
        return values * _sigmoid(gates)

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
        convolved = _silu(convolve_paths(conv_inputs, taps, parents))
        outputs = walk_paths(spec, convolved, log_decays, _sigmoid(betas), parents)
        return self.norm(outputs, self._spec.tensor(layer, "state_norm")).reshape(gates.shape) * _silu(gates)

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

    def experts(self, inputs: Floats, layer: int, shared: Floats | None) -> Floats:
        spec, hidden = self._spec.layers[layer].experts, self._spec.hidden
        assert spec
        router, bias, gate_up, down = (
            self._spec.tensor(layer, name) for name in ("router", "expert_bias", "experts.gate_up", "experts.down")
        )
        if shared is not None and spec.shared_gate:
            gate = self._weights.whole(self._spec.tensor(layer, "shared_gate"))
            shared = self.sigmoid_gate(shared, inputs @ gate[:, None])
        inputs = self._rounding.round_graph_value(inputs, down)
        biases = self._weights.whole(bias) if spec.scoring == "sigmoid" else np.zeros(spec.count, np.float32)
        chosen, shares = _route(spec, inputs @ self._weights.whole(router).T, biases)
        mixed = np.zeros_like(inputs)
        for expert in np.unique(chosen).tolist():
            tokens, ranks = np.nonzero(chosen == expert)
            # The experts' matrices are stacked. In `gate_up`, the rows of the two projections are interleaved.
            both = self._matmul(inputs[tokens], gate_up, range(2 * spec.width * expert, 2 * spec.width * (expert + 1)))
            gated = _silu(both[:, 0::2]) * both[:, 1::2]
            outputs = self._matmul(gated, down, range(hidden * expert, hidden * (expert + 1)))
            mixed[tokens] += shares[tokens, ranks, None] * outputs
        mixed = self._rounding.round_graph_value(mixed, down)
        return mixed if shared is None else mixed + shared

    def log_hidden(self, hidden: Floats) -> None:
        start = len(self._batch.context_positions) if self._context else 0  # the target's pass comes before any context
        self._hidden_log[start : start + len(hidden)] = hidden

    def parent_hidden(self) -> Floats:
        parents = self._batch.parents if self._context else self._batch.context_parents
        assert parents is not None
        return self._hidden_log[parents]

    def fuse_target_states(self, states: Sequence[Floats]) -> Floats:
        # Each token is scaled down as in the ONNX graphs, so that it overflows here only if it would there.
        joined = np.hstack(states)
        scales: Floats = np.sqrt(np.square(joined).sum(axis=1, keepdims=True) / MAX_TARGET_STATE_NORM**2 + 1)
        joined /= scales
        return self.linear(joined, f"{DRAFTER}fuse") * scales

    def compute_logits(self, normed: Floats) -> None:
        self._summarize_logits(normed, "head", self._manifest.text.token_count, self._manifest.logit_softcap)

    def compute_draft_logits(self, normed: Floats, drafter: BlockDrafter) -> None:
        self._summarize_logits(normed, drafter.head, drafter.shape.vocab, drafter.logit_softcap)

    def _summarize_logits(self, normed: Floats, head: str, vocab: int, softcap: float) -> None:
        self.runs_left -= 1
        if self.runs_left > 0:
            return
        inputs = self._rounding.round_graph_value(normed, head)[self._batch.logits_indices]
        for span, logits in self._matmul_slices(inputs, head, range(vocab)):
            self._summary.add(span.start, _soft_cap(self._rounding.round_graph_value(logits, head), softcap))


def _count_depths(batch: EagerBatch) -> int:
    """Return the length of the longest path within the batch, without its context."""
    return int(batch.attention_mask[:, len(batch.context_positions) :].sum(axis=1).max())


def _attend(spec: AttentionSpec, queries: Floats, keys: Floats, values: Floats, attention_mask: Bools) -> Floats:
    """Attend from [tokens, heads, head_dim] to [kv_heads, slots, head_dim]. Return [tokens, heads * head_dim]."""
    count, slots = len(queries), np.flatnonzero(attention_mask.any(axis=0))
    by_group = queries.swapaxes(0, 1).reshape(spec.kv_heads, -1, spec.head_dim) * spec.scale
    scores = _soft_cap(by_group @ keys[:, slots].swapaxes(1, 2), spec.softcap).reshape(spec.heads, count, -1)
    scores += np.where(attention_mask[:, slots], np.float32(0), np.float32(-np.inf))
    attended: Floats = _softmax(scores).reshape(spec.kv_heads, -1, len(slots)) @ values[:, slots]
    return attended.reshape(spec.heads, count, -1).swapaxes(0, 1).reshape(count, -1)


def _route(spec: MoeSpec, logits: Floats, biases: Floats) -> tuple[Ints, Floats]:
    """Return each token's chosen experts and their weights, both [tokens, chosen]. The lower index wins a tie."""
    scores = _sigmoid(logits) if spec.scoring == "sigmoid" else _softmax(logits)
    choice_scores = (scores + biases).reshape(len(scores), spec.groups, -1)
    group_scores = np.sort(choice_scores, axis=2)[..., -2:].sum(axis=2)
    masked_groups = np.argsort(-group_scores, axis=1, kind="stable")[:, spec.kept_groups :]
    choice_scores[np.arange(len(choice_scores))[:, None], masked_groups] = -np.inf
    chosen = np.argsort(-choice_scores.reshape(scores.shape), axis=1, kind="stable")[:, : spec.chosen]
    weights = np.take_along_axis(scores, chosen, axis=1)
    if spec.normalize:
        weights /= weights.sum(axis=1, keepdims=True) + 1e-20
    return chosen, weights * spec.scale


def _softmax(scores: Floats) -> Floats:
    weights: Floats = scores - scores.max(axis=-1, keepdims=True)
    np.exp(weights, out=weights)
    weights /= weights.sum(axis=-1, keepdims=True)
    return weights


def _soft_cap(values: Floats, cap: float) -> Floats:
    return np.tanh(values / cap) * cap if cap else values


def _sigmoid(values: Floats) -> Floats:
    with np.errstate(over="ignore"):  # an infinite denominator gives the right answer, zero
        denominators: Floats = 1 + np.exp(-values)
    return np.reciprocal(denominators)


def _silu(values: Floats) -> Floats:
    return values * _sigmoid(values)


def _gelu(values: Floats) -> Floats:
    gates: Floats = 1 + np.tanh((2 / np.pi) ** 0.5 * (values + 0.044715 * values * values * values))
    return 0.5 * values * gates
