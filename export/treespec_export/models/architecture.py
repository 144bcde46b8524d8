"""What one checkpoint's config.json says of its model."""

from dataclasses import dataclass, replace
from pathlib import Path

from treespec.bundle.manifest import TARGET, ModelDims
from treespec.core.layers import AttentionSpec, LayerSpec, MlpSpec, MoeSpec, RopeSpec
from treespec.errors import TreespecError
from treespec_export.checkpoint.config import Config
from treespec_export.models.families import FAMILIES, MULTIMODAL, Family
from treespec_export.models.moe_config import Routing, read_experts
from treespec_export.models.rope import NO_ROPE, Rope, read_rope

# Keys that would change the arithmetic, with the values that the graph builder implements.
_IMPLEMENTED: dict[str, tuple[object, ...]] = {
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "use_bidirectional_attention": (False,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
}
_ACTIVATIONS = {"silu": ("hidden_act", "silu", "swish"), "gelu": ("hidden_activation", "gelu_pytorch_tanh")}


@dataclass(frozen=True)
class Architecture:
    family: Family
    shape: ModelDims
    max_context: int
    norm_epsilon: float
    ropes: tuple[Rope, ...]  # for each layer
    biased: frozenset[str]  # among qkv, attention_out, gate, up and down
    tied: bool
    window: int | None
    sliding_layers: frozenset[int]
    score_scale: float
    score_cap: float  # attention's scaled scores become cap * tanh(score / cap); 0 is none
    logit_cap: float  # the same for the logits
    part: str = TARGET
    causal: bool = True  # if not, a row may see later rows of its pass
    routing: Routing | None = None

    def has_experts(self, layer: int) -> bool:
        return self.routing is not None and layer in self.routing.layers

    def layer_specs(self) -> list[LayerSpec]:
        """Describe each layer for the manifest, which is all that the decoder is built from."""
        return [self._layer_spec(layer) for layer in range(self.shape.layers)]

    def _layer_spec(self, layer: int) -> LayerSpec:
        shape, rope, routing = self.shape, self.ropes[layer], self.routing
        attention = AttentionSpec(
            heads=shape.heads,
            kv_heads=shape.kv_heads,
            head_dim=shape.head_dim,
            rope=RopeSpec(tuple(rope.frequencies.tolist()), float(rope.amplitude)),
            window=self.window if self.window and layer in self.sliding_layers else 0,
            scale=self.score_scale,
            softcap=self.score_cap,
            qk_norm=self.family.qk_norm,
            causal=self.causal,
        )
        experts, width = None, shape.intermediate
        if shape.experts and routing and self.has_experts(layer):
            width = shape.experts.shared
            experts = MoeSpec(
                count=shape.experts.count,
                chosen=shape.experts.chosen,
                width=shape.experts.width,
                scoring="sigmoid" if routing.sigmoid else "softmax",
                groups=routing.groups,
                kept_groups=routing.kept_groups,
                normalize=routing.normalises,
                scale=routing.scale,
            )
        mlp = MlpSpec(width, self.family.activation) if width else None
        return LayerSpec(attention, mlp, experts, self.family.post_norms, self.norm_epsilon)


def read_config(folder: Path) -> Config:
    if not (folder / "config.json").is_file():
        raise TreespecError(f"{folder} has no config.json. Pass a Hugging Face checkpoint folder or a model id.")
    return Config.read(folder / "config.json")


def is_block_drafter(config: Config) -> bool:
    """In a layout that treespec reads or in another."""
    keys = ("dflash_config", "target_layer_ids", "num_target_layers", "transformer_layer_config", "draft_vocab_size")
    return any(key in config.values for key in keys)


def read_architecture(folder: Path, context: int | None = None) -> Architecture:
    """`context` chooses between the two ropes of a model that has one for long texts."""
    config = read_config(folder)
    if is_block_drafter(config):
        raise TreespecError(
            f"{folder} is a drafter that reads another model's hidden states, so it runs only if it is exported with "
            "that model. Name that model's checkpoint, and not a bundle, as MODEL, and this one with --drafter."
        )
    for name, text_model in MULTIMODAL.items():
        if config.get("architectures") == [name]:
            config = Config(
                {**config.values, **config.section("text_config"), "architectures": [text_model]}, config.origin
            )
    return architecture_of(config, _family_of(config), context)


def architecture_of(config: Config, family: Family, context: int | None = None) -> Architecture:
    config = Config({**family.defaults, **config.values}, config.origin)
    if config.get("quantization_config"):
        config.refuse("quantization_config", "Export the unquantised checkpoint; treespec quantises it itself.")
    activation_key, *activations = _ACTIVATIONS[family.activation]
    for key, values in {**_IMPLEMENTED, activation_key: activations}.items():
        if key not in family.reads and config.get(key) not in (None, *values):
            config.refuse(key, "Use a model without it.")

    shape = _read_shape(config)
    experts, routing = read_experts(config, family, shape.layers)
    rope = local_rope = read_rope(config, family, shape.head_dim, context)
    if "rope_local_base_freq" in family.reads:
        local_rope = read_rope(config, family, shape.head_dim, context, "sliding_attention")
    switched = [name for key, names in family.bias_switches.items() if config.flag(key) for name in names]
    rotates = _rotating_layers(config, family, shape.layers)
    sliding_layers = _sliding_layers(config, family, rotates)
    ropes = (local_rope if layer in sliding_layers else rope for layer in range(shape.layers))

    def optional(key: str) -> float:
        return config.positive(key) if key in family.reads and config.get(key) is not None else 0.0

    return Architecture(
        family=family,
        shape=replace(shape, experts=experts),
        max_context=rope.max_positions,
        norm_epsilon=config.positive("rms_norm_eps", 1e-6),
        ropes=tuple(each if used else NO_ROPE for each, used in zip(ropes, rotates, strict=True)),
        biased=frozenset([*family.always_biased, *switched]),
        tied=config.flag("tie_word_embeddings"),
        window=config.count("sliding_window") if sliding_layers else None,
        sliding_layers=sliding_layers,
        score_scale=(optional("query_pre_attn_scalar") or shape.head_dim) ** -0.5,
        score_cap=optional("attn_logit_softcapping"),
        logit_cap=optional("final_logit_softcapping"),
        causal=not family.diffusion,
        routing=routing,
    )


def _family_of(config: Config) -> Family:
    named = config.get("architectures")
    candidates = [family for name, family in FAMILIES.items() if not named or named == [name]]
    if not candidates:
        config.refuse("architectures", f"The architectures are {', '.join([*FAMILIES, *MULTIMODAL])}.")
    for family in candidates:
        model_type = config.get("model_type", family.model_type if named else None)
        if model_type in (family.model_type, f"{family.model_type}_veomni"):  # as LLaDA2's trainer has it
            return family
    config.refuse("model_type", f"Here it can be {', '.join(family.model_type for family in candidates)}.")


def _read_shape(config: Config) -> ModelDims:
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    shape = ModelDims(
        layers=config.count("num_hidden_layers"),
        hidden=hidden,
        intermediate=config.count("intermediate_size"),
        heads=heads,
        kv_heads=config.count("num_key_value_heads", heads),
        head_dim=config.count("head_dim", hidden // heads),
        vocab=config.count("vocab_size"),
    )
    if heads % shape.kv_heads:
        config.reject("num_key_value_heads", f"a divisor of num_attention_heads ({heads})")
    if shape.head_dim % 8:
        Config({"head_dim": shape.head_dim}, config.origin).refuse("head_dim", "It must be a multiple of 8.")
    if shape.layers > 1000:
        config.reject("num_hidden_layers", "at most 1000")
    return shape


def _rotating_layers(config: Config, family: Family, layers: int) -> list[bool]:
    if "no_rope_layers" not in family.reads:
        return [True] * layers
    interval = config.count("no_rope_layer_interval")
    flags = config.get("no_rope_layers", [(layer + 1) % interval != 0 for layer in range(layers)])
    if not isinstance(flags, list) or len(flags) < layers or any(flag not in (0, 1) for flag in flags):
        config.reject("no_rope_layers", f"a list of {layers} zeros and ones")
    return [bool(flag) for flag in flags[:layers]]  # despite its name, 1 rotates


def _sliding_layers(config: Config, family: Family, rotates: list[bool]) -> frozenset[int]:
    kinds, layers = config.get("layer_types"), range(len(rotates))
    allowed = ["full_attention"] if family.slides == "never" else ["full_attention", "sliding_attention"]
    if kinds is not None:
        if not isinstance(kinds, list) or len(kinds) != len(layers):
            config.reject("layer_types", f"a list of {len(layers)} names")
        if unknown := [kind for kind in kinds if kind not in allowed]:
            Config({"layer_types": unknown[0]}, config.origin).refuse("layer_types", "Use a model without it.")
    is_off = family.slides in ("if_switched_on", "from_a_layer", "if_unrotated") and not config.flag(
        "use_sliding_window"
    )
    if family.slides == "never" or is_off or (config.get("sliding_window") is None and family.slides != "by_pattern"):
        return frozenset()
    if kinds is not None:
        return frozenset(layer for layer in layers if kinds[layer] == "sliding_attention")
    if family.slides == "by_pattern":
        return frozenset(layer for layer in layers if (layer + 1) % config.count("sliding_window_pattern"))
    if family.slides == "if_unrotated":
        return frozenset(layer for layer in layers if not rotates[layer])
    return frozenset(layers[config.count("max_window_layers", least=0) if family.slides == "from_a_layer" else 0 :])
