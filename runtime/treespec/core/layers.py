"""What each layer of a decoder computes, as a bundle's manifest stores it. The fields' names are its JSON keys."""

import math
from dataclasses import dataclass
from typing import Literal

Activation = Literal["silu", "gelu"]  # "gelu" is the tanh approximation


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


@dataclass(frozen=True)
class MlpSpec:
    """A gated MLP: down(activation(gate(x)) * up(x))."""

    width: int
    activation: Activation


@dataclass(frozen=True)
class MoeSpec:
    """A mixture of experts, each a SiLU-gated MLP, and how a token's experts are chosen and weighted."""

    count: int
    chosen: int  # experts for each token
    width: int  # the intermediate size of one expert
    scoring: Literal["softmax", "sigmoid"]  # a sigmoid comes with a bias, which steers the choice but not the weights
    groups: int  # the experts are divided into this many groups of neighbours
    kept_groups: int  # a token chooses only within this many groups, ranked by the sum of their best two scores
    normalize: bool  # the chosen experts' scores are divided by their sum
    scale: float  # multiplies the weighted sum


@dataclass(frozen=True)
class LayerSpec:
    """One decoder layer: attention, and then an MLP, experts or the sum of both.

    Each of the two steps reads the RMS norm of the residual stream, and adds its output to the stream.
    """

    attention: AttentionSpec
    mlp: MlpSpec | None
    experts: MoeSpec | None
    post_norms: bool  # each update goes through an RMS norm of its own before it is added
    norm_epsilon: float


@dataclass(frozen=True)
class DecoderSpec:
    """The description of the target model or of its block drafter. `Manifest.decoder` builds it; it is not stored."""

    part: str  # the prefix of its tensors' names
    hidden: int
    layers: list[LayerSpec]
    embedding_scale: float

    @property
    def norm_epsilon(self) -> float:
        """The epsilon of every norm, the final one included. A manifest whose layers differ in it is refused."""
        return self.layers[0].norm_epsilon

    def tensor(self, layer: int, name: str) -> str:
        """Return the manifest's key for one of a layer's tensors."""
        return f"{self.part}layers.{layer}.{name}"


def find_invalid_field(layer: LayerSpec) -> str | None:
    """Return the name of a field whose value no layer can have, or None."""
    attention, rope, experts = layer.attention, layer.attention.rope, layer.experts
    valid = {
        "attention.rope.frequencies": 2 * len(rope.frequencies) <= attention.head_dim
        and all(0 <= frequency < math.inf for frequency in rope.frequencies),
        "attention.rope.attention_factor": 0 < rope.attention_factor < math.inf,
        "attention.scale": 0 < attention.scale < math.inf,
        "attention.softcap": 0 <= attention.softcap < math.inf,
        "norm_epsilon": 0 < layer.norm_epsilon < math.inf,
    }
    if experts:
        valid |= {
            "experts.groups": experts.groups > 0 and experts.count % experts.groups == 0,
            "experts.kept_groups": 0 < experts.kept_groups <= experts.groups,
            "experts.chosen": experts.chosen * experts.groups <= experts.count * experts.kept_groups,
            "experts.scale": 0 < experts.scale < math.inf,
        }
    return next((name for name, is_valid in valid.items() if not is_valid), None)
