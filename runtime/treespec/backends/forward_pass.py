"""The decoder that all models and backends share. Models differ in their layer specs, and backends in their `Lowering`.

The decoder never looks inside a value. Each value stands for float32 activations [tokens, width], which a lowering may
hold in a narrower type within its own operations.
"""

from collections.abc import Callable, Sequence
from typing import Generic, Protocol, TypeVar

from treespec.bundle.schema import DRAFTER, TARGET, BlockDrafter, Manifest
from treespec.core.layers import Activation

Value = TypeVar("Value")


class Lowering(Protocol[Value]):
    """The operations of one part of a model (the target model or its block drafter), as a backend implements them.

    Names are keys of the manifest's tensors. A lowering declares the graph inputs and outputs that it needs, and must
    accept values that the other part's lowering made.
    """

    def embed(self) -> Value:
        """Look up the embeddings of the batch's tokens, and multiply them by the part's embedding scale."""

    def norm(self, inputs: Value, name: str) -> Value:
        """Apply RMSNorm with the named weights."""

    def add_and_norm(self, residual: Value, update: Value, name: str, update_norm: str | None) -> tuple[Value, Value]:
        """Return residual + update, and that sum's RMSNorm with the weights `name`.

        If `update_norm` names weights, the update goes through an RMSNorm with those before it is added.
        """

    def linear(self, inputs: Value, *names: str) -> Value:
        """Multiply by each named matrix, add its `.bias` if it has one, and concatenate the results."""

    def gated_linear(self, inputs: Value, gate: str, up: str, activation: Activation) -> Value:
        """Compute activation(linear(gate)) * linear(up)."""

    def attention(self, layer: int, packed: Value) -> Value:
        """Apply QK-norm and RoPE to the concatenated queries, keys and values, write the KV cache, and attend."""

    def store_kv(self, layer: int, packed: Value) -> None:
        """Apply QK-norm and RoPE to the concatenated keys and values and write the KV cache, without attending."""

    def experts(self, inputs: Value, layer: int, shared: Value | None) -> Value:
        """Return the weighted sum of each token's chosen experts, plus `shared`, the output of the shared MLP."""

    def compute_logits(self, normed: Value) -> None:
        """Output the target model's logits, soft-capped and without padding tokens, and each token's top logits."""

    def fuse_target_states(self, states: Sequence[Value]) -> Value:
        """Concatenate the target hidden states, and multiply them by the drafter's `fuse` matrix."""

    def compute_draft_logits(self, normed: Value, drafter: BlockDrafter) -> None:
        """Output a block drafter's logits, and also the beam search result if the backend searches on the GPU.

        Only the block's tokens from `first_row` on get logits, and row d of each output belongs to depth d + 1. The
        vocabulary's padding tokens keep their logits, as in the drafter's training.
        """


class Decoder(Generic[Value]):
    """Calls a lowering's operations in the order of one part's layers."""

    def __init__(self, manifest: Manifest, part: str, lowering: Lowering[Value]) -> None:
        self.lowering = lowering
        self._spec = manifest.decoder(part)
        self._tensors = manifest.tensors

    def hidden_states(self, layer_ids: Sequence[int] = ()) -> tuple[Value, list[Value]]:
        """Run all layers. Return the final norm's output, and the outputs of the `layer_ids` layers.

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
            if layer in layer_ids:  # the other layers' outputs are not kept, since each may be a large array
                states[layer] = normed if is_last else residual
        return normed, [states[layer] for layer in layer_ids]

    def store_target_states(self, target_states: Sequence[Value]) -> None:
        """Write a block drafter's keys and values for the target model's tokens, without running its layers."""
        spec, lowering = self._spec, self.lowering
        context = lowering.norm(lowering.fuse_target_states(target_states), f"{spec.part}context_norm")
        for layer in range(len(spec.layers)):
            lowering.store_kv(layer, lowering.linear(context, spec.tensor(layer, "kv")))

    def _post_norm(self, layer: int, name: str) -> str | None:
        return self._spec.tensor(layer, name) if self._spec.layers[layer].post_norms else None

    def _attention(self, inputs: Value, layer: int) -> Value:
        whole, *parts = (self._spec.tensor(layer, name) for name in ("qkv", "qk", "v"))  # int4 stores `v` apart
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


def build_part(manifest: Manifest, part: str, lower: Callable[[str], Lowering[Value]]) -> None:
    """Call the operations of one part's forward pass.

    `lower` returns the lowering for a given part. The target model's pass may ask it for the drafter's too,
    since it also writes a block drafter's KV cache, from the target hidden states. So those states never leave the
    device, and committing or truncating the target's tokens does the same to the drafter's.
    """
    decoder, drafter = Decoder(manifest, part, lower(part)), manifest.block_drafter
    normed, target_states = decoder.hidden_states(drafter.taps if drafter and part == TARGET else ())
    if part == TARGET:
        decoder.lowering.compute_logits(normed)
        if drafter:
            Decoder(manifest, DRAFTER, lower(DRAFTER)).store_target_states(target_states)
    else:
        assert drafter
        decoder.lowering.compute_draft_logits(normed, drafter)
