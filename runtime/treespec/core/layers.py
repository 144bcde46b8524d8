"""What each layer of a decoder computes, as a bundle's manifest stores it. The fields' names are its JSON keys."""

import math
from dataclasses import dataclass
from typing import Literal

Activation = Literal["silu", "gelu"]  # the second in its tanh form


@dataclass(frozen=True)
class RopeSpec:
    """The rotary position embedding. Pair i of a head is its numbers i and i + pairs."""

    frequencies: tuple[float, ...]  # [pairs], in radians per position; empty in a layer that does not rotate
    attention_factor: float  # multiplies cosine and sine


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    rope: RopeSpec
    window: int  # the positions that a row sees, its own included; 0 is all
    scale: float  # multiplies the scores
    softcap: float  # the scaled scores become softcap * tanh(score / softcap); 0 is none
    qk_norm: bool  # each head of the queries and keys goes through an RMS norm before it is rotated
    causal: bool  # if not, a row may see later rows of its pass


@dataclass(frozen=True)
class MlpSpec:
    """A gated MLP: down(activation(gate(x)) * up(x))."""

    width: int
    activation: Activation


@dataclass(frozen=True)
class MoeSpec:
    """A mixture of experts, each an MLP that is gated with SiLU, and how a row's experts are chosen and weighted."""

    count: int
    chosen: int  # for each row
    width: int  # of an expert
    scoring: Literal["softmax", "sigmoid"]  # a sigmoid comes with a bias, which steers the choice but not the weights
    groups: int  # of consecutive experts
    kept_groups: int  # a row chooses within those groups whose best two experts have the largest sum
    normalize: bool  # the chosen experts' scores are divided by their sum
    scale: float  # multiplies the weighted sum


@dataclass(frozen=True)
class LayerSpec:
    """Attention, then an MLP or experts or the sum of both. Each reads the RMS norm of the residual and adds to it."""

    attention: AttentionSpec
    mlp: MlpSpec | None
    experts: MoeSpec | None
    post_norms: bool  # each update goes through an RMS norm of its own before it is added
    norm_epsilon: float


@dataclass(frozen=True)
class DecoderSpec:
    """One part of a model, the target or its block drafter, as `Manifest.decoder` gathers it. It is not stored."""

    part: str  # begins the names of its tensors
    hidden: int
    layers: list[LayerSpec]
    embedding_scale: float

    @property
    def norm_epsilon(self) -> float:
        """The epsilon of every norm, the final one included. A manifest whose layers differ in it is refused."""
        return self.layers[0].norm_epsilon

    def tensor(self, layer: int, name: str) -> str:
        """The manifest's key for a layer's tensor."""
        return f"{self.part}layers.{layer}.{name}"


def invalid_field(layer: LayerSpec) -> str | None:
    """Name a field whose value no layer can have, if there is one."""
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
