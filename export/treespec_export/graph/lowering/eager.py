"""The decoder's operations carried out at once in NumPy, on one batch of rows and without a cache.

Values are float32 [rows, width]. Only a slice of one matrix is in memory at a time, so any model fits.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from treespec.bundle.manifest import DRAFTER, BlockDrafter, Manifest
from treespec.core.layers import Activation, AttentionSpec, MoeSpec
from treespec.utils.arrays import Bools, Floats, Ints
from treespec_export.graph.logit_summary import LogitSummary
from treespec_export.graph.lowering.standard import LARGEST_TAP
from treespec_export.graph.rounding import ATTENTION, Rounding
from treespec_export.graph.weight_reader import WeightReader

_QUERY_ROWS = 128  # whose attention scores are in memory at a time


@dataclass(frozen=True)
class Batch:
    """All the rows of one part. A block drafter also has a context: the target's rows, whose keys it stores."""

    tokens: Ints  # [rows]
    positions: Ints  # [rows]
    context_positions: Ints  # [context]
    visible: Bools  # [rows, context + rows], before any sliding window
    scored: Ints  # the rows that go through the head


class EagerLowering:
    """A `Lowering` of one part that computes the batch, and puts the scored rows' logits into `summary`."""

    def __init__(
        self,
        manifest: Manifest,
        part: str,
        weights: WeightReader,
        rounding: Rounding,
        batch: Batch,
        summary: LogitSummary,
        on_layer: Callable[[], None],
    ) -> None:
        """`on_layer` is called once in each layer, to report progress."""
        self._manifest, self._spec = manifest, manifest.decoder(part)
        self._weights, self._rounding = weights, rounding
        self._batch, self._summary, self._on_layer = batch, summary, on_layer
        self._context: dict[int, Floats] = {}  # by layer, the stored keys and values [context, 2 * kv_heads, head_dim]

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
        self, residual: Floats, update: Floats, name: str, update_norm: str | None
    ) -> tuple[Floats, Floats]:
        total = residual + (self.norm(update, update_norm) if update_norm else update)
        return total, self.norm(total, name)

    def linear(self, inputs: Floats, *names: str) -> Floats:
        products = []
        for name in names:
            outputs = range(self._manifest.tensors[name].shape[0])
            product = self._product(self._rounding.graph_value(inputs, name), name, outputs)
            product = self._rounding.graph_value(product, name)
            if f"{name}.bias" in self._manifest.tensors:
                product += self._weights.whole(f"{name}.bias")
            products.append(product)
        return np.hstack(products) if len(products) > 1 else products[0]

    def _product(self, inputs: Floats, name: str, outputs: range) -> Floats:
        product = np.empty((len(inputs), len(outputs)), np.float32)
        for place, columns in self._product_slices(inputs, name, outputs):
            product[:, place] = columns
        return product

    def _product_slices(self, inputs: Floats, name: str, outputs: range) -> Iterator[tuple[slice, Floats]]:
        """Multiply by these rows of a matrix. Yield some columns of the result at a time, with their place in it."""
        inputs = self._rounding.product_inputs(inputs, self._manifest.tensors[name])
        for place, matrix in self._weights.slices(name, outputs):
            yield place, inputs @ matrix.T

    def gated_linear(self, inputs: Floats, gate: str, up: str, activation: Activation) -> Floats:
        return (_gelu if activation == "gelu" else _silu)(self.linear(inputs, gate)) * self.linear(inputs, up)

    def attention(self, layer: int, packed: Floats) -> Floats:
        self._on_layer()
        spec, batch = self._spec.layers[layer].attention, self._batch
        queries, cached = np.split(self._heads(layer, packed, spec.heads, batch.positions), [spec.heads], axis=1)
        if len(batch.context_positions):
            cached = np.concatenate([self._context.pop(layer), cached])
        visible = batch.visible
        if spec.window:
            distances = batch.positions[:, None] - np.concatenate([batch.context_positions, batch.positions])
            visible = visible & (distances < spec.window)
        keys, values = np.split(np.ascontiguousarray(cached.swapaxes(0, 1)), 2)
        pieces = (slice(start, start + _QUERY_ROWS) for start in range(0, len(queries), _QUERY_ROWS))
        return np.concatenate([_attend(spec, queries[rows], keys, values, visible[rows]) for rows in pieces])

    def store(self, layer: int, packed: Floats) -> None:
        self._context[layer] = self._heads(layer, packed, 0, self._batch.context_positions)

    def _heads(self, layer: int, packed: Floats, query_heads: int, positions: Ints) -> Floats:
        """Norm and rotate the queries and keys. Return them and the values as [rows, all heads, head_dim]."""
        spec = self._spec.layers[layer].attention
        heads, first_value = packed.reshape(len(packed), -1, spec.head_dim).copy(), query_heads + spec.kv_heads
        if spec.qk_norm:
            for name, group in (("q_norm", heads[:, :query_heads]), ("k_norm", heads[:, query_heads:first_value])):
                group[...] = self.norm(group, self._spec.tensor(layer, name))
        heads = self._rounding.graph_value(heads, ATTENTION)

        pairs = len(spec.rope.frequencies)
        angles = positions.astype(np.float32)[:, None, None] * np.array(spec.rope.frequencies, np.float32)
        cosines, sines = (wave(angles) * spec.rope.attention_factor for wave in (np.cos, np.sin))
        first, second = heads[:, :first_value, :pairs], heads[:, :first_value, pairs : 2 * pairs]
        first[...], second[...] = first * cosines - second * sines, second * cosines + first * sines
        return self._rounding.rotated_heads(heads)

    def experts(self, inputs: Floats, layer: int, shared: Floats | None) -> Floats:
        spec, hidden = self._spec.layers[layer].experts, self._spec.hidden
        assert spec
        router, bias, gate_up, down = (
            self._spec.tensor(layer, name) for name in ("router", "expert_bias", "experts.gate_up", "experts.down")
        )
        inputs = self._rounding.graph_value(inputs, down)
        biases = self._weights.whole(bias) if spec.scoring == "sigmoid" else np.zeros(spec.count, np.float32)
        chosen, shares = _route(spec, inputs @ self._weights.whole(router).T, biases)
        mixed = np.zeros_like(inputs)
        for expert in np.unique(chosen).tolist():
            rows, ranks = np.nonzero(chosen == expert)
            # The experts' matrices are stacked. In the first, a row of the gate and one of `up` take turns.
            both = self._product(inputs[rows], gate_up, range(2 * spec.width * expert, 2 * spec.width * (expert + 1)))
            gated = _silu(both[:, 0::2]) * both[:, 1::2]
            outputs = self._product(gated, down, range(hidden * expert, hidden * (expert + 1)))
            mixed[rows] += shares[rows, ranks, None] * outputs
        mixed = self._rounding.graph_value(mixed, down)
        return mixed if shared is None else mixed + shared

    def fuse_taps(self, states: Sequence[Floats]) -> Floats:
        # Each row is scaled down as in the ONNX graphs, so that it overflows here only if it would there.
        taps = np.hstack(states)
        scales: Floats = np.sqrt(np.square(taps).sum(axis=1, keepdims=True) / LARGEST_TAP**2 + 1)
        taps /= scales
        return self.linear(taps, f"{DRAFTER}fuse") * scales

    def score(self, normed: Floats) -> None:
        self._summarise(normed, "head", self._manifest.text.token_count, self._manifest.logit_softcap)

    def score_block(self, normed: Floats, drafter: BlockDrafter) -> None:
        self._summarise(normed, drafter.head, drafter.shape.vocab, softcap=0)

    def _summarise(self, normed: Floats, head: str, tokens: int, softcap: float) -> None:
        inputs = self._rounding.graph_value(normed, head)[self._batch.scored]
        for place, logits in self._product_slices(inputs, head, range(tokens)):
            self._summary.add(place.start, _soft_capped(self._rounding.graph_value(logits, head), softcap))


def _attend(spec: AttentionSpec, queries: Floats, keys: Floats, values: Floats, visible: Bools) -> Floats:
    """Attend from [rows, heads, head_dim] to [kv_heads, slots, head_dim]. Return [rows, heads * head_dim]."""
    rows, slots = len(queries), np.flatnonzero(visible.any(axis=0))
    by_group = queries.swapaxes(0, 1).reshape(spec.kv_heads, -1, spec.head_dim) * spec.scale
    scores = _soft_capped(by_group @ keys[:, slots].swapaxes(1, 2), spec.softcap).reshape(spec.heads, rows, -1)
    scores += np.where(visible[:, slots], np.float32(0), np.float32(-np.inf))
    attended: Floats = _softmax(scores).reshape(spec.kv_heads, -1, len(slots)) @ values[:, slots]
    return attended.reshape(spec.heads, rows, -1).swapaxes(0, 1).reshape(rows, -1)


def _route(spec: MoeSpec, logits: Floats, biases: Floats) -> tuple[Ints, Floats]:
    """Choose each row's experts, the first of equals first. Return them and their weights, both [rows, chosen]."""
    scores = _sigmoid(logits) if spec.scoring == "sigmoid" else _softmax(logits)
    merits = (scores + biases).reshape(len(scores), spec.groups, -1)
    group_merits = np.sort(merits, axis=2)[..., -2:].sum(axis=2)
    barred = np.argsort(-group_merits, axis=1, kind="stable")[:, spec.kept_groups :]
    merits[np.arange(len(merits))[:, None], barred] = -np.inf
    chosen = np.argsort(-merits.reshape(scores.shape), axis=1, kind="stable")[:, : spec.chosen]
    weights = np.take_along_axis(scores, chosen, axis=1)
    if spec.normalize:
        weights /= weights.sum(axis=1, keepdims=True) + 1e-20
    return chosen, weights * spec.scale


def _softmax(scores: Floats) -> Floats:
    weights: Floats = scores - scores.max(axis=-1, keepdims=True)
    np.exp(weights, out=weights)
    weights /= weights.sum(axis=-1, keepdims=True)
    return weights


def _soft_capped(values: Floats, cap: float) -> Floats:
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
