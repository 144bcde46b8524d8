"""What each layer of a decoder computes, as a bundle's manifest stores it. The fields' names are its JSON keys."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

Activation = Literal["silu", "gelu"]  # "gelu" is the tanh approximation

SWIGLU_OAI_ALPHA = 1.702
MAX_RING_PENDING = 256  # the most uncommitted tokens in a cache that has a ring
_RING_SPARE = 64  # further slots, so that a short rewind needs no checkpoint. A ring's size is a multiple of this too


@dataclass(frozen=True)
class RopeSpec:
    """The rotary position embedding. Rotation i mixes a head's elements i and i + len(frequencies)."""

    frequencies: tuple[float, ...]  # [pairs], in radians per position; empty in a layer that does not rotate
    attention_factor: float  # multiplies cosine and sine


@dataclass(frozen=True)
class AttentionSpec:
    """A layer's grouped-query attention."""

    heads: int
    kv_heads: int
    head_dim: int
    rope: RopeSpec
    window: int  # how many positions a token attends to, its own included; 0 means all
    scale: float  # multiplies the attention scores
    softcap: float  # the scaled scores become softcap * tanh(score / softcap); 0 means no cap
    qk_norm: bool  # each head of the queries and keys goes through an RMS norm before it is rotated
    causal: bool  # if False, a token may attend to later tokens of its batch
    output_gate: bool = False  # the attended values are multiplied by the sigmoid of `attention_gate`'s output
    # No other token attends to position 0. In an MTP head, the token there has no hidden state before it.
    skips_first: bool = False
    sinks: bool = False  # each query head's softmax has one more score, its entry of the layer's `sinks`, and no value
    value_norm: bool = False  # each head of the values goes through an RMS norm without weights
    # If set, the layer has only queries, and reads the KV cache of this layer of the target model.
    kv_source: int | None = None
    committed_only: bool = False  # tokens attend to no uncommitted token, not even to themselves
    window_from_root: bool = False  # every token has the window of the first position after the committed ones


class KvShape(NamedTuple):
    """The sizes of one layer's KV cache."""

    kv_heads: int
    head_dim: int
    ring: int = 0  # if not 0, treespec's kernels need only this many slots, and keep slot i in slot i % ring

    def slots(self, context: int) -> int:
        return min(self.ring or context, context)


def ring_size(window: int) -> int:
    """Return the slots of a ring that holds a sliding window and any uncommitted tokens."""
    return (window + MAX_RING_PENDING + 2 * _RING_SPARE - 1) // _RING_SPARE * _RING_SPARE


@dataclass(frozen=True)
class LinearAttentionSpec:
    """A Gated DeltaNet layer, which keeps a recurrent state in place of a KV cache.

    docs/internals/recurrent-layers.md has the arithmetic. Value head h reads key head h // (value_heads // key_heads).
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_kernel: int  # the causal convolution's taps: a token and the `conv_kernel - 1` before it

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def conv_width(self) -> int:
        """The convolution's channels: all queries, then all keys, then all values."""
        return 2 * self.key_width + self.value_width

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.value_heads, self.key_dim, self.value_dim

    @property
    def conv_state_shape(self) -> tuple[int, int]:
        """The shape of the convolution's inputs for the last committed tokens, oldest first."""
        return self.conv_kernel - 1, self.conv_width

    @property
    def log_widths(self) -> tuple[int, int, int, int]:
        """The parts of what a pass logs for each token, from which a commit replays it.

        They are the convolution's input p, the normalized keys k, the deltas u, and each value head's log-decay g.
        The replay is S = exp(g) * S + outer(k, u).
        """
        return self.conv_width, self.key_width, self.value_width, self.value_heads

    @property
    def log_width(self) -> int:
        return sum(self.log_widths)


@dataclass(frozen=True)
class BlockConvSpec:
    """DFlash 2's convolutions along a block, one before and one after each of a layer's two steps."""

    kernel: int  # taps: a token and the `kernel - 1` before it
    group_size: int  # this many neighbouring channels share the part of a tap that depends on the token


@dataclass(frozen=True)
class MlpSpec:
    """A gated MLP: down(activation(gate(x)) * up(x))."""

    width: int
    activation: Activation


@dataclass(frozen=True)
class MoeSpec:
    """A mixture of experts, each a gated MLP, and how a token's experts are chosen and weighted."""

    count: int
    chosen: int  # experts for each token
    width: int  # the intermediate size of one expert
    scoring: Literal["softmax", "sigmoid"]  # a sigmoid comes with a bias, which steers the choice but not the weights
    groups: int  # the experts are divided into this many groups of neighbours
    kept_groups: int  # a token chooses only within this many groups, ranked by the sum of their best two scores
    normalize: bool  # the chosen experts' scores are divided by their sum
    scale: float  # multiplies the weighted sum
    shared_gate: bool = False  # the layer's MLP is multiplied by the sigmoid of the input's product with `shared_gate`
    # With "swiglu_oai", an expert computes (up + 1) * gate * sigmoid(SWIGLU_OAI_ALPHA * gate), after limiting `gate`
    # to at most `swiglu_limit`, and `up` to that on either side.
    activation: Activation | Literal["swiglu_oai"] = "silu"
    swiglu_limit: float = 0.0
    has_biases: bool = False  # `router`, `experts.gate_up` and `experts.down` each have a `.bias`
    # The router and the experts each read a norm of their own, and the outputs of the experts and of the layer's MLP
    # have one each. A chosen expert's weight is also multiplied by its entry of `expert_scales`.
    own_norms: bool = False


@dataclass(frozen=True)
class LayerSpec:
    """One decoder layer: attention or linear attention, and then an MLP, experts or the sum of both.

    Each of the two steps reads the RMS norm of the residual stream, and adds its output to the stream.
    """

    attention: AttentionSpec | None
    mlp: MlpSpec | None
    experts: MoeSpec | None
    post_norms: bool  # each update goes through an RMS norm of its own before it is added
    norm_epsilon: float
    linear_attention: LinearAttentionSpec | None = None  # set if and only if `attention` is not
    block_conv: BlockConvSpec | None = None
    per_layer_width: int = 0  # if not 0, a third step adds the token's per-layer embedding, which has this size
    has_scalar: bool = False  # the residual stream is multiplied by `scalar` at the layer's end


@dataclass(frozen=True)
class DecoderSpec:
    """The description of the target model or of its drafter. `Manifest.decoder` builds it; it is not stored."""

    part: str  # the prefix of its tensors' names
    hidden: int
    layers: list[LayerSpec]
    embedding_scale: float
    embedding: str  # the name of its embedding table, which for Gemma's assistant is wider than `hidden`
    head: str  # the name of its output head

    @property
    def norm_epsilon(self) -> float:
        """The epsilon of every norm, the final one included. A manifest whose layers differ in it is refused."""
        return self.layers[0].norm_epsilon

    def tensor(self, layer: int, name: str) -> str:
        """Return the manifest's key for one of a layer's tensors."""
        return f"{self.part}layers.{layer}.{name}"

    def attention(self, layer: int) -> AttentionSpec:
        """Return the attention of a layer that has one."""
        spec = self.layers[layer].attention
        assert spec
        return spec

    def linear_attention(self, layer: int) -> LinearAttentionSpec:
        """Return the linear attention of a layer that has one."""
        spec = self.layers[layer].linear_attention
        assert spec
        return spec

    def cache_index(self, layer: int) -> int:
        """Return a layer's index among those that have a KV cache of their own, or else a recurrent state."""
        earlier = self.layers[:layer]
        if self.layers[layer].attention is None:
            return sum(each.attention is None for each in earlier)
        return sum(each.attention is not None and each.attention.kv_source is None for each in earlier)


def find_invalid_field(layer: LayerSpec) -> str | None:
    """Return the name of a field whose value no layer can have, or None."""
    valid = {
        "attention": (layer.attention is None) != (layer.linear_attention is None),
        "norm_epsilon": 0 < layer.norm_epsilon < math.inf,
    }
    if attention := layer.attention:
        valid |= {
            "attention.rope.frequencies": 2 * len(attention.rope.frequencies) <= attention.head_dim
            and all(0 <= frequency < math.inf for frequency in attention.rope.frequencies),
            "attention.rope.attention_factor": 0 < attention.rope.attention_factor < math.inf,
            "attention.scale": 0 < attention.scale < math.inf,
            "attention.softcap": 0 <= attention.softcap < math.inf,
        }
    if linear := layer.linear_attention:
        valid |= {
            "linear_attention.key_heads": linear.key_heads > 0 and linear.value_heads % linear.key_heads == 0,
            "linear_attention.conv_kernel": linear.conv_kernel > 1,
        }
    if conv := layer.block_conv:
        valid["block_conv"] = conv.kernel > 0 and conv.group_size > 0
    if experts := layer.experts:
        valid |= {
            "experts.groups": experts.groups > 0 and experts.count % experts.groups == 0,
            "experts.kept_groups": 0 < experts.kept_groups <= experts.groups,
            "experts.chosen": experts.chosen * experts.groups <= experts.count * experts.kept_groups,
            "experts.scale": 0 < experts.scale < math.inf,
            "experts.swiglu_limit": (0 < experts.swiglu_limit < math.inf) == (experts.activation == "swiglu_oai"),
        }
    return next((name for name, is_valid in valid.items() if not is_valid), None)
