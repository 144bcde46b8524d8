"""Checks Gated DeltaNet's kernels against a token-by-token recurrence in NumPy. A row is a token."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from treespec_trt.arrays import Array, from_device, run_operation, to_device
from treespec_trt.deltanet import DeltaNet, WalkPlan
from treespec_trt.driver import Device, enqueue_all
from treespec_trt.layout import (
    LAYOUT_WORDS,
    MASK_WORDS,
    MAX_BATCH_TOKENS,
    MAX_SEQUENCES,
    SPAN_WORDS,
    write_layout,
    write_mask_bits,
    write_span,
)
from treespec_trt.replay import PATH_WORDS, Layers, Replay, ReplayAddresses, write_path


class State(NamedTuple):
    """What a layer remembers of a text."""

    matrices: Array  # [value_heads, key_dim, value_dim]
    window: Array  # the convolution's last inputs, oldest first


class Forest(NamedTuple):
    """A sequence's uncommitted tokens. Those from `pending` on are the batch."""

    tokens: Array  # each token's `input`, followed by its `packed`
    parents: Sequence[int]  # -1 for a root
    pending: int = 0

    def path_to(self, token: int) -> list[int]:
        path = [token]
        while self.parents[path[-1]] >= 0:
            path.append(self.parents[path[-1]])
        return path[::-1]


def random_parents(generator: np.random.Generator, count: int, chains: float = 0.5) -> list[int]:
    """Return a forest in which about this share of the tokens follow the token before them."""
    return [at - 1 if generator.random() < chains else int(generator.integers(-1, at)) for at in range(count)]


def batch_tensors(forests: Sequence[Forest], padding: int, region_size: int) -> dict[str, Array]:
    """Return `layout`, `visible` and `spans` for one pass, in which sequence i has region i.

    As in the runtime, the padding follows a lone sequence, and precedes those of a shared pass.
    """
    layouts, spans = (np.zeros((MAX_SEQUENCES, words), np.int32) for words in (LAYOUT_WORDS, SPAN_WORDS))
    rows = padding + sum(len(forest.parents) - forest.pending for forest in forests)
    masks, visible = [0] * padding * (len(forests) > 1), np.zeros((rows, MASK_WORDS), np.int32)
    for span in spans:
        write_span(span, 0, rows, 0)
    for index, forest in enumerate(forests):
        write_layout(layouts[index], 0, forest.pending, [])
        write_span(spans[index], index * region_size, len(masks), len(forest.parents) - forest.pending)
        masks += [sum(1 << at for at in forest.path_to(row)) for row in range(forest.pending, len(forest.parents))]
    write_mask_bits(visible, masks)
    return {"layout": layouts, "visible": visible, "spans": spans}


@dataclass(frozen=True)
class RandomLayer:
    """A layer with random weights, some of whose heads remember for hundreds of tokens."""

    operation: DeltaNet
    weights: dict[str, Array]

    @classmethod
    def of(cls, operation: DeltaNet, generator: np.random.Generator) -> "RandomLayer":
        heads = operation.value_heads
        weights = {
            "conv": generator.normal(0, 0.5, (operation.conv_kernel, operation.conv_width)),
            "decay_and_beta": generator.normal(0, operation.hidden**-0.5, (2 * heads, operation.hidden)),
            "a_log": np.linspace(-6, 0, heads),
            "dt_bias": generator.normal(size=heads),
            "state_norm": generator.normal(1, 0.2, operation.value_dim),
        }
        return cls(operation, {name: array.astype(np.float32) for name, array in weights.items()})

    def random_state(self, generator: np.random.Generator) -> State:
        sizes = self.operation
        shapes = (sizes.value_heads, sizes.key_dim, sizes.value_dim), (sizes.conv_kernel - 1, sizes.conv_width)
        return State(*(generator.standard_normal(shape, np.float32) / 2 for shape in shapes))

    def random_tokens(self, generator: np.random.Generator, count: int) -> Array:
        sizes = self.operation
        return generator.standard_normal((count, sizes.hidden + sizes.conv_width + sizes.value_width), np.float32)

    def step(self, state: State, token: Array) -> tuple[State, Array]:
        """Return the state after one more token, and that token's result, in float64."""
        sizes, weights, heads = self.operation, self.weights, self.operation.value_heads
        inputs, newest, gate = np.split(token.astype(np.float64), np.cumsum([sizes.hidden, sizes.conv_width]))
        window = np.vstack([state.window, newest])
        both, values = np.split(_silu((window * weights["conv"]).sum(axis=0)), [-sizes.value_width])
        both = both.reshape(2, sizes.key_heads, -1).repeat(heads // sizes.key_heads, axis=1)
        queries, keys = both / np.sqrt(np.square(both).sum(axis=2, keepdims=True) + 1e-6)
        rate, strength = (weights["decay_and_beta"] @ inputs).reshape(2, heads)
        decay = np.exp(-np.exp(weights["a_log"]) * np.logaddexp(0, rate + weights["dt_bias"]))
        matrices = decay[:, None, None] * state.matrices
        deltas = (values.reshape(heads, -1) - np.einsum("hk,hkv->hv", keys, matrices)) / (1 + np.exp(-strength))[
            :, None
        ]
        matrices += keys[:, :, None] * deltas[:, None]
        outputs = np.einsum("hk,hkv->hv", queries, matrices) / np.sqrt(sizes.key_dim)
        outputs /= np.sqrt(np.square(outputs).mean(axis=1, keepdims=True) + sizes.norm_epsilon)
        return State(matrices, window[1:]), (outputs * weights["state_norm"]).ravel() * _silu(gate)

    def expected(self, state: State, forest: Forest) -> tuple[list[State], Array]:
        """Return the state after each uncommitted token, and the results of the batch."""
        states, results = list[State](), []
        for token, parent in zip(forest.tokens, forest.parents, strict=True):
            after, result = self.step(states[parent] if parent >= 0 else state, token)
            states.append(after)
            results.append(result)
        return states, np.array(results[forest.pending :])


def _silu(values: Array) -> Array:
    return np.asarray(values / (1 + np.exp(-values)))


class LayerOnDevice:
    """A layer with the states and logs of some sequences on the GPU. The logs start as NaN."""

    def __init__(self, device: Device, layer: RandomLayer, states: Sequence[State]) -> None:
        self._device, self._operation, self._like = device, layer.operation, states[0]
        log = np.full(MAX_BATCH_TOKENS * layer.operation.log_width, np.nan, np.float32)
        regions = np.array([np.concatenate([state.matrices.ravel(), state.window.ravel(), log]) for state in states])
        self._region_size, address = regions[0].nbytes, to_device(device, regions)
        starts = np.cumsum([address, self._like.matrices.nbytes, self._like.window.nbytes]).tolist()
        self._arrays = ReplayAddresses(Layers(starts[0], 0), Layers(starts[1], 0), Layers(starts[2], 0))
        self.addresses = dict(zip(("state", "conv_state", "present_log"), starts, strict=True))
        self.addresses |= {name: to_device(device, array) for name, array in layer.weights.items()}

    def inputs(self, forests: Sequence[Forest], padding: int = 0) -> dict[str, Array]:
        """Return the inputs of a pass, with its plan. Several forests make it a shared pass."""
        tensors, is_shared = batch_tensors(forests, padding, self._region_size), len(forests) > 1
        tokens = np.vstack([forest.tokens[forest.pending :] for forest in forests])
        tokens = np.pad(tokens, [(padding, 0) if is_shared else (0, padding), (0, 0)], constant_values=np.nan)
        tensors |= run_operation(self._device, WalkPlan(), len(tokens), tensors, is_shared=is_shared)
        return tensors | dict(zip(("input", "packed"), np.hsplit(tokens, [self._operation.hidden]), strict=True))

    def run(self, *forests: Forest, padding: int = 0) -> dict[str, Array]:
        """Run a pass over the batches of the first sequences, and return the operation's outputs."""
        inputs = self.inputs(forests, padding)
        tensors: dict[str, Array | int] = {**inputs, **self.addresses}
        return run_operation(self._device, self._operation, len(inputs["input"]), tensors, is_shared=len(forests) > 1)

    def commit(self, *paths: Sequence[int]) -> None:
        """Replay a path for each of the first sequences."""
        words, spans = (np.zeros((len(paths), size), np.int32) for size in (PATH_WORDS, SPAN_WORDS))
        for index, path in enumerate(paths):
            write_path(words[index], path)
            write_span(spans[index], index * self._region_size, 0, 0)
        with self._device.temporary():
            paths_at, spans_at = (to_device(self._device, array) for array in (words, spans))
            launches = Replay(self._device, self._operation, 1).launches(self._arrays, paths_at, spans_at, len(paths))
            enqueue_all(launches, self._device.stream)

    def state(self, sequence: int = 0) -> State:
        starts = (self.addresses[name] + sequence * self._region_size for name in ("state", "conv_state"))
        return State(*(from_device(self._device, start, like) for start, like in zip(starts, self._like, strict=True)))


def deltanet_error(device: Device, operation: DeltaNet, rows: int, pending: int = 0, seed: int = 0) -> float:
    """Return the largest error in two rounds, each a random forest of which one path is then committed.

    The results and the committed state are compared. A round's first `pending` tokens have a pass of their own.
    """
    generator = np.random.default_rng(seed)
    layer, errors = RandomLayer.of(operation, generator), list[Array]()
    state = layer.random_state(generator)
    with device.temporary():
        on_device = LayerOnDevice(device, layer, [state])
        for _ in range(2):
            count = pending + rows
            forest = Forest(layer.random_tokens(generator, count), random_parents(generator, count), pending)
            if pending:
                on_device.run(Forest(forest.tokens[:pending], forest.parents[:pending]))
            found = on_device.run(forest, padding=min(-rows % 4, MAX_BATCH_TOKENS - count))["results"][0]
            states, expected = layer.expected(state, forest)
            on_device.commit(forest.path_to(count - 1))
            state = states[-1]
            errors += [found[:rows] - expected, found[rows:], *map(np.subtract, on_device.state(), state)]
    worst = np.max([np.abs(error).max(initial=0) for error in errors])
    return float(worst) if np.isfinite(worst) else np.inf


def deltanet_bits_differ(device: Device, operation: DeltaNet, rows: int, seed: int = 0) -> bool:
    """Tell whether the deepest path of a random tree gets other results, or leaves another state, token by token."""
    generator = np.random.default_rng(seed)
    layer = RandomLayer.of(operation, generator)
    state = layer.random_state(generator)
    tree = Forest(layer.random_tokens(generator, rows), random_parents(generator, rows))
    path = max(map(tree.path_to, range(rows)), key=len)
    with device.temporary():
        at_once, stepwise = (LayerOnDevice(device, layer, [state]) for _ in range(2))
        in_tree, alone = at_once.run(tree)["results"][0, path], []
        at_once.commit(path)
        for token in path:
            alone.append(stepwise.run(Forest(tree.tokens[[token]], [-1]))["results"][0, 0])
            stepwise.commit([0])
        pairs = [(in_tree, np.array(alone)), *zip(at_once.state(), stepwise.state(), strict=True)]
    return not all(np.array_equal(*pair) for pair in pairs)
