"""The one decoder. A model changes it only through its layers' specifications, and a backend through its `Lowering`.

The decoder never looks inside a value. Each stands for float32 activations [rows, width], which a lowering may
narrow within its own operations.
"""

from collections.abc import Sequence
from typing import Generic, Protocol, TypeVar

from treespec.bundle.manifest import BlockDrafter, Manifest
from treespec.core.layers import Activation

Value = TypeVar("Value")


class Lowering(Protocol[Value]):
    """The operations of one part of a model, as a backend carries them out. Names are keys of the manifest's tensors.

    A lowering declares the inputs and outputs that it needs. It also takes values that another part's lowering made.
    """

    def embed(self) -> Value:
        """Look up the embeddings of the pass's tokens, times the part's embedding scale."""

    def norm(self, inputs: Value, name: str) -> Value:
        """Take the RMS norm, with the weights of that name."""

    def add_and_norm(self, residual: Value, update: Value, name: str, update_norm: str | None) -> tuple[Value, Value]:
        """Return the sum, and its norm with the weights of that name. With `update_norm`, norm the update first."""

    def linear(self, inputs: Value, *names: str) -> Value:
        """Multiply by each matrix, add its `.bias` if it has one, and put the results side by side."""

    def gated_linear(self, inputs: Value, gate: str, up: str, activation: Activation) -> Value:
        """Compute activation(linear(gate)) * linear(up)."""

    def attention(self, layer: int, packed: Value) -> Value:
        """Attend, from queries, keys and values side by side: norm and rotate their heads, and write the cache."""

    def store(self, layer: int, packed: Value) -> None:
        """Do the same for keys and values alone, without attending."""

    def experts(self, inputs: Value, layer: int, shared: Value | None) -> Value:
        """Take the weighted sum of each row's chosen experts, and add the output of the `shared` MLP."""

    def score(self, normed: Value) -> None:
        """Make the target's outputs: the head's logits without padding, soft-capped, and each row's best of them."""

    def fuse_taps(self, states: Sequence[Value]) -> Value:
        """Put the target's tapped hidden states side by side, and multiply them by the drafter's `fuse`."""

    def score_block(self, normed: Value, drafter: BlockDrafter) -> None:
        """Make a block drafter's outputs from its rows from `first_row` on, and the search if the device runs it.

        Row d of each output belongs to depth d + 1. Padding keeps its logits, as in the drafter's training.
        """


class Decoder(Generic[Value]):
    """Calls a lowering's operations in the order of one part's layers."""

    def __init__(self, manifest: Manifest, part: str, lowering: Lowering[Value]) -> None:
        self.lowering = lowering
        self._spec = manifest.decoder(part)
        self._tensors = manifest.tensors

    def hidden_states(self, wanted: Sequence[int] = ()) -> tuple[Value, list[Value]]:
        """Run all layers. Return the final norm's output, and the outputs of the `wanted` layers.

        As in transformers, layer -1 gives the embeddings, and the last layer's output has been through the final norm.
        """
        spec, lowering = self._spec, self.lowering
        residual = lowering.embed()
        normed, states = lowering.norm(residual, spec.tensor(0, "attention_norm")), {-1: residual}
        for layer in range(len(spec.layers)):
            is_last = layer + 1 == len(spec.layers)
            next_norm = f"{spec.part}final_norm" if is_last else spec.tensor(layer + 1, "attention_norm")
            residual, normed = lowering.add_and_norm(
                residual,
                self._attention(normed, layer),
                spec.tensor(layer, "mlp_norm"),
                self._post_norm(layer, "after_attention_norm"),
            )
            residual, normed = lowering.add_and_norm(
                residual, self._feed_forward(normed, layer), next_norm, self._post_norm(layer, "after_mlp_norm")
            )
            if layer in wanted:  # no others are kept, since a value may be a large array
                states[layer] = normed if is_last else residual
        return normed, [states[layer] for layer in wanted]

    def store_taps(self, taps: Sequence[Value]) -> None:
        """Cache a block drafter's keys and values for the target's rows, without running its layers on them."""
        spec, lowering = self._spec, self.lowering
        context = lowering.norm(lowering.fuse_taps(taps), f"{spec.part}context_norm")
        for layer in range(len(spec.layers)):
            lowering.store(layer, lowering.linear(context, spec.tensor(layer, "kv")))

    def _post_norm(self, layer: int, name: str) -> str | None:
        return self._spec.tensor(layer, name) if self._spec.layers[layer].post_norms else None

    def _attention(self, inputs: Value, layer: int) -> Value:
        whole, *parts = (self._spec.tensor(layer, name) for name in ("qkv", "qk", "v"))  # values may be stored apart
        packed = self.lowering.linear(inputs, *([whole] if whole in self._tensors else parts))
        return self.lowering.linear(self.lowering.attention(layer, packed), self._spec.tensor(layer, "attention_out"))

    def _feed_forward(self, inputs: Value, layer: int) -> Value:
        spec, update = self._spec.layers[layer], None
        if spec.mlp:
            gate, up, down = (self._spec.tensor(layer, name) for name in ("gate", "up", "down"))
            update = self.lowering.linear(self.lowering.gated_linear(inputs, gate, up, spec.mlp.activation), down)
        if spec.experts:
            update = self.lowering.experts(inputs, layer, update)
        assert update is not None
        return update
