"""The decoder that all models and backends share. Models differ in their layer specs, and backends in their `Lowering`.

The decoder never looks inside a value. Each value stands for float32 activations [tokens, width], which a lowering may
hold in a narrower type within its own operations.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic, Protocol, TypeVar

from treespec.bundle.schema import DRAFTER, PER_LAYER_EMBEDDING, TARGET, BlockDrafter, Manifest
from treespec.core.layers import Activation

Value = TypeVar("Value")

UNSCORED = -1e30  # the logit of a row outside the best clusters of a head


class Lowering(Protocol[Value]):
    """The operations of one part of a model (the target model or its drafter), as a backend implements them.

    Names are keys of the manifest's tensors. A lowering declares the graph inputs and outputs that it needs, and must
    accept values that the other part's lowering made.
    """

    def embed(self) -> Value:
        """Look up the embeddings of the batch's tokens, and multiply them by the part's embedding scale."""

    def look_up(self, table: str) -> Value:
        """Return the batch's rows of one of `Manifest.lookups`. The host reads them, as the input `lookup.{table}`."""

    def add(self, left: Value, right: Value) -> Value:
        """Compute left + right. The decoder does not read `left` again."""

    def concat(self, values: Sequence[Value]) -> Value:
        """Concatenate values that all have one width."""

    def norm(self, inputs: Value, name: str) -> Value:
        """Apply RMSNorm with the named weights."""

    def add_and_norm(
        self, residual: Value, update: Value, name: str, update_norm: str | None, scalar: str | None = None
    ) -> tuple[Value, Value]:
        """Return residual + update, and that sum's RMSNorm with the weights `name`.

        If `update_norm` names weights, the update goes through an RMSNorm with those before it is added. If
        `scalar` names an fp32 tensor of one number, the sum is multiplied by that.
        """

    def linear(self, inputs: Value, *names: str) -> Value:
        """Multiply by each named matrix, add its `.bias` if it has one, and concatenate the results."""

    def gated_linear(self, inputs: Value, gate: str, up: str, activation: Activation) -> Value:
        """Compute activation(linear(gate)) * linear(up)."""

    def attention(self, layer: int, packed: Value) -> Value:
        """Apply the heads' norms and RoPE to the concatenated queries, keys and values, write the KV cache, and attend.

        In a layer with a `kv_source`, `packed` has only queries. A token that attends to nothing gets zeros.
        """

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

    def per_layer_gate(self, layer: int, gates: Value, projected: Value, embeddings: Value) -> Value:
        """Compute gelu(gates) * (norm(projected / sqrt(hidden)) + sqrt(width) * embeddings) / sqrt(2).

        Of `projected` and `embeddings`, [tokens, layers * width], it reads only the layer's own `width` columns. The
        norm's weights are `per_layer_norm`, for all layers.
        """

    def experts(self, inputs: Value, layer: int, shared: Value | None, router_inputs: Value | None = None) -> Value:
        """Return the weighted sum of each token's chosen experts, plus `shared`, the output of the shared MLP.

        If the layer has a `shared_gate`, an fp32 vector, `shared` is multiplied by sigmoid(dot(inputs, shared_gate)).
        The router reads any `router_inputs`. Biases are fp32 vectors, in the order of their matrix's rows.
        """

    def log_hidden(self, hidden: Value) -> None:
        """Write each token's row of the log of hidden states, which the target model and its MTP head share."""

    def parent_hidden(self) -> Value:
        """Return the hidden state of each token's parent: its row of that log, or the last committed token's."""

    def compute_logits(self, normed: Value) -> None:
        """Output the logits of the part's head, and each token's top logits. The outputs' names begin with the part's.

        The target's head is soft-capped, and its padding tokens are left out, even if an MTP head shares it. A
        drafter's own head has neither. With `DRAFT_TOKEN_IDS`, the logits are in the order of its rows, and the top ids
        are tokens. With `top_clusters`, rows of the other clusters get a logit of `UNSCORED`.
        """

    def fuse_target_states(self, states: Sequence[Value]) -> Value:
        """Concatenate the values, and multiply them by the drafter's `fuse` matrix."""

    def compute_draft_logits(self, normed: Value, drafter: BlockDrafter) -> None:
        """Output a block drafter's logits, and also the beam search result if the backend searches on the GPU.

        Only the block's tokens from `first_row` on get logits, and row d of each output belongs to depth d + 1. The
        vocabulary's padding tokens keep their logits, as in the drafter's training. Any soft cap is the drafter's own.
        `DRAFT_TOKEN_IDS` applies as in `compute_logits`.
        """


@dataclass(frozen=True)
class LayersOutput(Generic[Value]):
    residual: Value  # after the last layer
    normed: Value  # that, after the final norm
    taps: list[Value]  # the outputs of the layers that were asked for


class Decoder(Generic[Value]):
    """Calls a lowering's operations in the order of one part's layers."""

    def __init__(self, manifest: Manifest, part: str, lowering: Lowering[Value]) -> None:
        self.lowering = lowering
        self.spec = manifest.decoder(part)
        self._tensors = manifest.tensors

    def run_layers(
        self, residual: Value, layer_ids: Sequence[int] = (), normed: Value | None = None
    ) -> LayersOutput[Value]:
        """Run all layers on the first one's input. `normed` takes the place of that layer's first norm.

        As in transformers, layer -1 of `layer_ids` gives the input, and the last layer has been through the final norm.
        """
        spec, lowering, states = self.spec, self.lowering, {-1: residual}
        if normed is None:
            normed = lowering.norm(residual, spec.tensor(0, "attention_norm"))
        per_layer = None
        if spec.layers[0].per_layer_width:
            per_layer = lowering.linear(residual, "per_layer_projection"), lowering.look_up(PER_LAYER_EMBEDDING)
        for layer in range(len(spec.layers)):
            is_last = layer + 1 == len(spec.layers)
            next_norm = f"{spec.part}final_norm" if is_last else spec.tensor(layer + 1, "attention_norm")
            residual, normed = self._run_layer(layer, residual, normed, next_norm, per_layer)
            if layer in layer_ids:  # the other layers' outputs are not kept, since each may be a large array
                states[layer] = normed if is_last else residual
        return LayersOutput(residual, normed, [states[layer] for layer in layer_ids])

    def store_kv(self, inputs: Value) -> None:
        """Write the keys and values of every layer from the same input, without running any."""
        for layer in range(len(self.spec.layers)):
            self.lowering.store_kv(layer, self.lowering.linear(inputs, self.spec.tensor(layer, "kv")))

    def _run_layer(
        self, layer: int, residual: Value, normed: Value, next_norm: str, per_layer: tuple[Value, Value] | None
    ) -> tuple[Value, Value]:
        """Return the residual stream after a layer, and its norm with the weights `next_norm`."""
        spec, lowering, tensor = self.spec.layers[layer], self.lowering, partial(self.spec.tensor, layer)
        mixer = self._attention if spec.attention else self._linear_attention
        update = self._convolved(mixer, normed, layer, "attention_conv")
        update_norm = tensor("after_attention_norm") if spec.post_norms else None
        residual, normed = lowering.add_and_norm(residual, update, tensor("mlp_norm"), update_norm)

        update = self._convolved(partial(self._feed_forward, residual), normed, layer, "mlp_conv")
        update_norm = tensor("after_mlp_norm") if spec.post_norms else None
        if per_layer:
            residual = lowering.add(lowering.norm(update, tensor("after_mlp_norm")), residual)
            gated = lowering.per_layer_gate(layer, lowering.linear(residual, tensor("per_layer_gate")), *per_layer)
            update, update_norm = lowering.linear(gated, tensor("per_layer_out")), tensor("after_per_layer_norm")
        scalar = tensor("scalar") if spec.has_scalar else None
        return lowering.add_and_norm(residual, update, next_norm, update_norm, scalar)

    def _convolved(self, step: Callable[[Value, int], Value], inputs: Value, layer: int, name: str) -> Value:
        """Run one of a layer's two steps, between DFlash 2's convolutions if the layer has them."""
        if not self.spec.layers[layer].block_conv:
            return step(inputs, layer)
        lowering, base = self.lowering, self.spec.tensor(layer, f"{name}.base")
        kernels = lowering.linear(inputs, self.spec.tensor(layer, name))
        update = step(lowering.block_conv(layer, inputs, kernels, base, 0), layer)
        return lowering.block_conv(layer, update, kernels, base, 1)

    def _attention(self, inputs: Value, layer: int) -> Value:
        spec, lowering, tensor = self.spec.attention(layer), self.lowering, partial(self.spec.tensor, layer)
        if spec.kv_source is not None:
            names = ["q"]
        elif tensor("qkv") in self._tensors:
            names = ["qkv"]
        else:  # the values' matrix has an encoding of its own, which the keys' shares if the two are one
            names = ["q", "kv"] if tensor("q") in self._tensors else ["qk", "v"]
        attended = lowering.attention(layer, lowering.linear(inputs, *map(tensor, names)))
        if spec.output_gate:
            attended = lowering.sigmoid_gate(attended, lowering.linear(inputs, tensor("attention_gate")))
        return lowering.linear(attended, tensor("attention_out"))

    def _linear_attention(self, inputs: Value, layer: int) -> Value:
        lowering, tensor = self.lowering, partial(self.spec.tensor, layer)
        mixed = lowering.linear_attention(layer, inputs, lowering.linear(inputs, tensor("attention_in")))
        return lowering.linear(mixed, tensor("attention_out"))

    def _feed_forward(self, residual: Value, inputs: Value, layer: int) -> Value:
        spec, lowering, tensor = self.spec.layers[layer], self.lowering, partial(self.spec.tensor, layer)
        if not spec.mlp:
            return lowering.experts(inputs, layer, None)
        gated = lowering.gated_linear(inputs, tensor("gate"), tensor("up"), spec.mlp.activation)
        dense = lowering.linear(gated, tensor("down"))
        if not spec.experts:
            return dense
        if not spec.experts.own_norms:
            return lowering.experts(inputs, layer, dense)
        inputs, router_inputs = (lowering.norm(residual, tensor(name)) for name in ("experts_norm", "router_norm"))
        mixed = lowering.norm(lowering.experts(inputs, layer, None, router_inputs), tensor("after_experts_norm"))
        return lowering.add(mixed, lowering.norm(dense, tensor("after_dense_norm")))


class MtpDecoder(Decoder[Value]):
    """The steps around the layers of an MTP head, in which its three families differ."""

    def __init__(self, manifest: Manifest, lowering: Lowering[Value]) -> None:
        super().__init__(manifest, DRAFTER, lowering)
        assert manifest.mtp
        self._head, self._last_target_layer = manifest.mtp, manifest.shape.layers - 1

    def follow_target(self, embeddings: Value, target: LayersOutput[Value]) -> None:
        """Within the target's pass, log its tokens' hidden states, and write any keys and values for them."""
        head, lowering = self._head, self.lowering
        # The log is written first, since a token's parent may be in the same batch.
        lowering.log_hidden(self._fuse_taps(target) if head.family == "eagle3" else target.normed)
        if head.family != "assistant":
            self.store_kv(self._inputs(lowering.look_up(head.embedding) if head.embedding else embeddings)[1])

    def draft(self, embeddings: Value) -> None:
        """Run the head's own pass."""
        head, lowering = self._head, self.lowering
        residual, normed = self._inputs(embeddings)
        output = self.run_layers(residual, normed=normed)
        if head.family == "assistant":
            lowering.log_hidden(lowering.linear(output.normed, f"{DRAFTER}post_projection"))
        else:
            lowering.log_hidden(output.normed if head.family == "mtp" or head.norms_output else output.residual)
        lowering.compute_logits(output.normed)

    def _inputs(self, embeddings: Value) -> tuple[Value, Value]:
        """Return the first layer's residual and its attention's input, from each token and its parent's state."""
        head, lowering, first_norm = self._head, self.lowering, self.spec.tensor(0, "attention_norm")
        hidden = lowering.parent_hidden()
        if head.family == "eagle3":
            normed = lowering.norm(hidden, f"{DRAFTER}hidden_norm")
            joined = lowering.concat([lowering.norm(embeddings, first_norm), normed])
            return normed if head.norms_residual else hidden, joined
        if head.family == "mtp":
            hidden = lowering.norm(hidden, f"{DRAFTER}hidden_norm")
            embeddings = lowering.norm(embeddings, f"{DRAFTER}embedding_norm")
        residual = lowering.fuse_target_states([embeddings, hidden])
        return residual, lowering.norm(residual, first_norm)

    def _fuse_taps(self, target: LayersOutput[Value]) -> Value:
        """Apply EAGLE-3's `fuse` matrix, after any norm of all the taps together, or of each."""
        lowering, taps = self.lowering, target.taps
        if self._head.taps[-1] == self._last_target_layer:  # unlike a block drafter, it reads that before its norm
            taps = [*taps[:-1], target.residual]
        if f"{DRAFTER}taps_norm" in self._tensors:
            return lowering.linear(lowering.norm(lowering.concat(taps), f"{DRAFTER}taps_norm"), f"{DRAFTER}fuse")
        if f"{DRAFTER}tap_norm.0" in self._tensors:
            taps = [lowering.norm(tap, f"{DRAFTER}tap_norm.{index}") for index, tap in enumerate(taps)]
        return lowering.fuse_target_states(taps)


def build_part(manifest: Manifest, part: str, lower: Callable[[str], Lowering[Value]]) -> None:
    """Call the operations of one part's forward pass.

    `lower` returns the lowering for a given part. The target model's pass may ask it for the drafter's too,
    since it also writes the drafter's KV cache, from the target hidden states. So those states never leave the
    device, and committing or truncating the target's tokens does the same to the drafter's.
    """
    lowering, drafter = lower(part), manifest.drafter_part
    embeddings = lowering.embed()
    if part == TARGET:
        output = Decoder(manifest, part, lowering).run_layers(embeddings, drafter.taps if drafter else ())
        lowering.compute_logits(output.normed)
        if manifest.block_drafter:
            block = Decoder(manifest, DRAFTER, lower(DRAFTER))
            taps = [*output.taps[:-1], output.residual] if manifest.block_drafter.taps_before_norm else output.taps
            block.store_kv(block.lowering.norm(block.lowering.fuse_target_states(taps), f"{DRAFTER}context_norm"))
        elif manifest.mtp:
            MtpDecoder(manifest, lower(DRAFTER)).follow_target(embeddings, output)
    elif manifest.block_drafter:
        output = Decoder(manifest, part, lowering).run_layers(embeddings)
        lowering.compute_draft_logits(output.normed, manifest.block_drafter)
    else:
        MtpDecoder(manifest, lowering).draft(embeddings)
