"""The decoder that all models and backends share. Models differ in their layer specs, and backends in their `Lowering`.

The decoder never looks inside a value. Each value stands for float32 activations [tokens, width], which a lowering may
hold in a narrower type within its own operations.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, Protocol, TypeVar

from treespec.bundle.schema import DRAFTER, TARGET, BlockDrafter, Manifest
from treespec.core.layers import Activation

Value = TypeVar("Value")


class Lowering(Protocol[Value]):
    """The operations of one part of a model (the target model or its drafter), as a backend implements them.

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

    def sigmoid_gate(self, values: Value, gates: Value) -> Value:
        """Compute values * sigmoid(gates)."""

    def linear_attention(self, layer: int, inputs: Value, packed: Value) -> Value:
        """Run Gated DeltaNet from its convolution to its gated norm, with each token continuing from its parent.

        `packed` is the convolution's input and then the norm's gate, and `inputs` is what they were projected from. The
        committed state is only read, and each token writes its row of the log. The layer's tensors are all fp32:
        `conv` [conv_kernel, conv_width], oldest tap first; `decay_and_beta` [2 * value_heads, hidden], which multiplies
        `inputs`; `a_log` and `dt_bias` [value_heads]; and `state_norm` [value_dim].
        """

    def block_conv(self, layer: int, values: Value, kernels: Value, base: str, side: int) -> Value:
        """Convolve along a block, with zeros before it: result[i] = sum(tap(i, t) * values[i - t] for each tap t).

        tap(i, t) is base[side, t] + kernels[i, side, t, each channel's group]. `base` names the fp32 tensor
        [2 * kernel, hidden], and a row of `kernels` is [2, kernel, groups].
        """

    def experts(self, inputs: Value, layer: int, shared: Value | None) -> Value:
        """Return the weighted sum of each token's chosen experts, plus `shared`, the output of the shared MLP.

        If the layer has a `shared_gate`, an fp32 vector, `shared` is multiplied by sigmoid(dot(inputs, shared_gate)).
        """

    def log_hidden(self, hidden: Value) -> None:
        """Write each token's row of the log of hidden states, which the target model and its MTP head share."""

    def parent_hidden(self) -> Value:
        """Return the hidden state of each token's parent: its row of that log, or the last committed token's."""

    def compute_logits(self, normed: Value) -> None:
        """Output the logits of the target's head, soft-capped and without padding tokens, and each token's top logits.

        An MTP head calls this too. The outputs' names begin with the part's.
        """

    def fuse_target_states(self, states: Sequence[Value]) -> Value:
        """Concatenate the values, and multiply them by the drafter's `fuse` matrix."""

    def compute_draft_logits(self, normed: Value, drafter: BlockDrafter) -> None:
        """Output a block drafter's logits, and also the beam search result if the backend searches on the GPU.

        Only the block's tokens from `first_row` on get logits, and row d of each output belongs to depth d + 1. The
        vocabulary's padding tokens keep their logits, as in the drafter's training. Any soft cap is the drafter's own.
        """


class Decoder(Generic[Value]):
    """Calls a lowering's operations in the order of one part's layers."""

    def __init__(self, manifest: Manifest, part: str, lowering: Lowering[Value]) -> None:
        self.lowering = lowering
        self._spec = manifest.decoder(part)
        self._tensors = manifest.tensors

    def hidden_states(self, residual: Value, layer_ids: Sequence[int] = ()) -> tuple[Value, list[Value]]:
        """Run all layers on the first one's input. Return the final norm's output, and those of the `layer_ids` layers.

        As in transformers, layer -1 gives the input, and the last layer's output has been through the final norm.
        """
        spec, lowering = self._spec, self.lowering
        normed, states = lowering.norm(residual, spec.tensor(0, "attention_norm")), {-1: residual}
        for layer in range(len(spec.layers)):
            is_last = layer + 1 == len(spec.layers)
            next_norm = f"{spec.part}final_norm" if is_last else spec.tensor(layer + 1, "attention_norm")
            mixer = self._attention if spec.layers[layer].attention else self._linear_attention
            residual, normed = lowering.add_and_norm(
                residual,
                self._convolved(mixer, normed, layer, "attention_conv"),
                spec.tensor(layer, "mlp_norm"),
                self._post_norm(layer, "after_attention_norm"),
            )
            residual, normed = lowering.add_and_norm(
                residual,
                self._convolved(self._feed_forward, normed, layer, "mlp_conv"),
                next_norm,
                self._post_norm(layer, "after_mlp_norm"),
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

    def mtp_input(self, embeddings: Value) -> Value:
        """Return the input of an MTP head's layer, made from each token's embedding and its parent's hidden state."""
        part, lowering = self._spec.part, self.lowering
        hidden = lowering.norm(lowering.parent_hidden(), f"{part}hidden_norm")
        return lowering.fuse_target_states([lowering.norm(embeddings, f"{part}embedding_norm"), hidden])

    def store_mtp_kv(self, embeddings: Value) -> None:
        """Write an MTP head's keys and values for the target model's tokens, without running its layer."""
        spec, lowering = self._spec, self.lowering
        normed = lowering.norm(self.mtp_input(embeddings), spec.tensor(0, "attention_norm"))
        lowering.store_kv(0, lowering.linear(normed, spec.tensor(0, "kv")))

    def _post_norm(self, layer: int, name: str) -> str | None:
        return self._spec.tensor(layer, name) if self._spec.layers[layer].post_norms else None

    def _convolved(self, step: Callable[[Value, int], Value], inputs: Value, layer: int, name: str) -> Value:
        """Run one of a layer's two steps, between DFlash 2's convolutions if the layer has them."""
        if not self._spec.layers[layer].block_conv:
            return step(inputs, layer)
        lowering, base = self.lowering, self._spec.tensor(layer, f"{name}.base")
        kernels = lowering.linear(inputs, self._spec.tensor(layer, name))
        update = step(lowering.block_conv(layer, inputs, kernels, base, 0), layer)
        return lowering.block_conv(layer, update, kernels, base, 1)

    def _attention(self, inputs: Value, layer: int) -> Value:
        lowering, tensor = self.lowering, partial(self._spec.tensor, layer)
        whole, *parts = map(tensor, ("qkv", "qk", "v"))  # `v` is stored apart if its encoding differs
        attended = lowering.attention(layer, lowering.linear(inputs, *([whole] if whole in self._tensors else parts)))
        if self._spec.attention(layer).output_gate:
            attended = lowering.sigmoid_gate(attended, lowering.linear(inputs, tensor("attention_gate")))
        return lowering.linear(attended, tensor("attention_out"))

    def _linear_attention(self, inputs: Value, layer: int) -> Value:
        lowering, tensor = self.lowering, partial(self._spec.tensor, layer)
        mixed = lowering.linear_attention(layer, inputs, lowering.linear(inputs, tensor("attention_in")))
        return lowering.linear(mixed, tensor("attention_out"))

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
    since it also writes the drafter's KV cache, from the target hidden states. So those states never leave the
    device, and committing or truncating the target's tokens does the same to the drafter's.
    """
    decoder, drafter = Decoder(manifest, part, lowering := lower(part)), manifest.block_drafter
    embeddings = lowering.embed()
    if part == TARGET:
        normed, target_states = decoder.hidden_states(embeddings, drafter.taps if drafter else ())
        lowering.compute_logits(normed)
        if drafter:
            Decoder(manifest, DRAFTER, lower(DRAFTER)).store_target_states(target_states)
        elif manifest.mtp:
            head = Decoder(manifest, DRAFTER, lower(DRAFTER))
            head.lowering.log_hidden(normed)  # first, since a token's parent may be in the same batch
            head.store_mtp_kv(embeddings)
    elif drafter:
        lowering.compute_draft_logits(decoder.hidden_states(embeddings)[0], drafter)
    else:
        normed, _ = decoder.hidden_states(decoder.mtp_input(embeddings))
        lowering.log_hidden(normed)
        lowering.compute_logits(normed)
