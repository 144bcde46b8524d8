"""Gated DeltaNet in NumPy, one token at a time. docs/internals/recurrent-layers.md has the arithmetic."""

from collections import Counter

import numpy as np

from treespec.core.layers import LinearAttentionSpec
from treespec.utils.arrays import Floats, Ints
from treespec_export.graph.delta_net import L2_EPSILON


def convolve_paths(inputs: Floats, taps: Floats, parents: Ints) -> Floats:
    """Convolve [tokens, width] along each token's path. The oldest tap comes first, and a root's parent is -1."""
    padded, steps = np.vstack([inputs, np.zeros_like(inputs[:1])]), np.append(parents, -1)
    total, indices = np.zeros_like(inputs), np.arange(len(inputs))
    for tap in taps[::-1]:
        total += tap * padded[indices]
        indices = steps[indices]
    return total


def walk_paths(spec: LinearAttentionSpec, packed: Floats, log_decays: Floats, betas: Floats, parents: Ints) -> Floats:
    """Apply the delta rule to each token's queries, keys and values, starting from its parent's state.

    `log_decays` and `betas` are [tokens, value_heads]. Return [tokens, value_heads, value_dim].
    """
    queries, keys, values = np.split(packed, [spec.key_width, 2 * spec.key_width], axis=1)
    queries, keys = _unit_heads(spec, queries) * spec.key_dim**-0.5, _unit_heads(spec, keys)
    values = values.reshape(len(packed), spec.value_heads, 1, spec.value_dim)
    outputs = np.empty_like(values)
    states = {-1: np.zeros(spec.state_shape, np.float32)}  # of the tokens that still have children to come
    children = Counter(parents.tolist())
    for token, parent in enumerate(parents.tolist()):
        state = states[parent] * np.exp(log_decays[token, :, None, None])
        deltas = betas[token, :, None, None] * (values[token] - keys[token] @ state)
        state += keys[token].swapaxes(1, 2) * deltas
        outputs[token] = queries[token] @ state
        children[parent] -= 1
        if not children[parent]:
            del states[parent]
        if children[token]:
            states[token] = state
    return outputs[:, :, 0]


def _unit_heads(spec: LinearAttentionSpec, rows: Floats) -> Floats:
    """Normalize queries or keys, and repeat them for the value heads: [tokens, value_heads, 1, key_dim]."""
    heads = rows.reshape(len(rows), spec.key_heads, 1, spec.key_dim)
    unit: Floats = heads / np.sqrt(np.square(heads).sum(axis=3, keepdims=True) + L2_EPSILON)
    return unit.repeat(spec.value_heads // spec.key_heads, axis=1)
