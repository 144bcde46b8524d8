"""The eager lowering's arithmetic that reads no weights file: attention, routing and activations."""

import numpy as np

from treespec.core.layers import SWIGLU_OAI_ALPHA, AttentionSpec, MoeSpec
from treespec.utils.arrays import Bools, Floats, Ints


def attend(
    spec: AttentionSpec, queries: Floats, keys: Floats, values: Floats, attention_mask: Bools, sinks: Floats | None
) -> Floats:
    """Attend from [tokens, heads, head_dim] to [kv_heads, slots, head_dim]. Return [tokens, heads * head_dim]."""
    count, slots = len(queries), np.flatnonzero(attention_mask.any(axis=0))
    by_group = queries.swapaxes(0, 1).reshape(spec.kv_heads, -1, spec.head_dim) * spec.scale
    scores = soft_cap(by_group @ keys[:, slots].swapaxes(1, 2), spec.softcap).reshape(spec.heads, count, len(slots))
    scores += np.where(attention_mask[:, slots], np.float32(0), np.float32(-np.inf))
    # Without a sink, the further score counts only for a token that attends to nothing.
    further = np.full(spec.heads, -1e30, np.float32) if sinks is None else sinks
    weights = _softmax(np.dstack([scores, further[:, None].repeat(count, axis=1)]))[..., :-1]
    attended: Floats = weights.reshape(*by_group.shape[:2], len(slots)) @ values[:, slots]
    return attended.reshape(spec.heads, count, -1).swapaxes(0, 1).reshape(count, -1)


def route(spec: MoeSpec, logits: Floats, biases: Floats) -> tuple[Ints, Floats]:
    """Return each token's chosen experts and their weights, both [tokens, chosen]. The lower index wins a tie."""
    scores = sigmoid(logits) if spec.scoring == "sigmoid" else _softmax(logits)
    choice_scores = (scores + biases).reshape(len(scores), spec.groups, -1)
    group_scores = np.sort(choice_scores, axis=2)[..., -2:].sum(axis=2)
    masked_groups = np.argsort(-group_scores, axis=1, kind="stable")[:, spec.kept_groups :]
    choice_scores[np.arange(len(choice_scores))[:, None], masked_groups] = -np.inf
    chosen = np.argsort(-choice_scores.reshape(scores.shape), axis=1, kind="stable")[:, : spec.chosen]
    weights = np.take_along_axis(scores, chosen, axis=1)
    if spec.normalize:
        weights /= weights.sum(axis=1, keepdims=True) + 1e-20
    return chosen, weights * spec.scale


def activate_expert(spec: MoeSpec, gates: Floats, ups: Floats) -> Floats:
    if spec.activation != "swiglu_oai":
        return ACTIVATIONS[spec.activation](gates) * ups
    gates, ups = np.minimum(gates, spec.swiglu_limit), ups.clip(-spec.swiglu_limit, spec.swiglu_limit)
    return (ups + 1) * gates * sigmoid(SWIGLU_OAI_ALPHA * gates)


def _softmax(scores: Floats) -> Floats:
    weights: Floats = scores - scores.max(axis=-1, keepdims=True)
    np.exp(weights, out=weights)
    weights /= weights.sum(axis=-1, keepdims=True)
    return weights


def soft_cap(values: Floats, cap: float) -> Floats:
    return np.tanh(values / cap) * cap if cap else values


def sigmoid(values: Floats) -> Floats:
    with np.errstate(over="ignore"):  # an infinite denominator gives the right answer, zero
        denominators: Floats = 1 + np.exp(-values)
    return np.reciprocal(denominators)


def silu(values: Floats) -> Floats:
    return values * sigmoid(values)


def gelu(values: Floats) -> Floats:
    gates: Floats = 1 + np.tanh((2 / np.pi) ** 0.5 * (values + 0.044715 * values * values * values))
    return 0.5 * values * gates


ACTIVATIONS = {"silu": silu, "gelu": gelu}
