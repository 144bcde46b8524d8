"""Reading a model's architecture from its config."""

from dataclasses import dataclass, replace
from pathlib import Path

from treespec.bundle.checkpoint_files import CONFIG, explain_missing_config
from treespec.bundle.manifest import WEIGHTS
from treespec.bundle.schema import TARGET, ModelDims
from treespec.core.layers import AttentionSpec, BlockConvSpec, LayerSpec, MlpSpec, MoeSpec, RopeSpec
from treespec.errors import TreespecError
from treespec_export.checkpoint.config import Config, drafter_kind
from treespec_export.checkpoint.quantized.settings import read_quantization
from treespec_export.models.families import FAMILIES, MULTIMODAL, Family
from treespec_export.models.layer_config import (
    LayerConfig,
    group_layers,
    read_heads,
    read_layer_configs,
    read_per_layer_width,
)
from treespec_export.models.linear_config import read_linear_layers
from treespec_export.models.moe_config import SHARED_WIDTH, Routing, read_experts
from treespec_export.models.rope import NO_ROPE, Rope, read_rope

# Keys that would change the arithmetic, with the values that the graph builder implements.
_SUPPORTED_VALUES: dict[str, tuple[object, ...]] = {
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "use_bidirectional_attention": (False,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
}
# The same for an MTP head. With another value, the model runs without its head.
_SUPPORTED_MTP_VALUES: dict[str, tuple[object, ...]] = {
    "mtp_num_hidden_layers": (0, 1),
    "num_mtp_layers": (0, 1),
    "mtp_layer_types": (["full_attention"],),
    "mtp_use_dedicated_embeddings": (False,),
    "mtp_hidden_states_first": (False,),
}
# For each activation: the config key that names it, and then the names that it may have there.
_ACTIVATIONS = {"silu": ("hidden_act", "silu", "swish"), "gelu": ("hidden_activation", "gelu_pytorch_tanh")}


@dataclass(frozen=True)
class Architecture:
    """Everything in a checkpoint's config that decides what the model computes."""

    family: Family
    shape: ModelDims
    max_context: int
    norm_epsilon: float
    ropes: tuple[Rope, ...]  # one for each layer
    biased: frozenset[str]  # which of qkv, attention_out, gate, up and down have a bias
    tied: bool  # the config's tie_word_embeddings
    window: int | None
    sliding_layers: frozenset[int]
    attention_scale: float
    attention_softcap: float  # attention's scaled scores become cap * tanh(score / cap); 0 is none
    logit_softcap: float  # the soft cap of the final logits; 0 is none
    part: str = TARGET
    bidirectional_layers: frozenset[int] = frozenset()  # in these, a token may attend to later tokens of its batch
    linear_layers: frozenset[int] = frozenset()
    routing: Routing | None = None
    block_conv: BlockConvSpec | None = None
    declares_mtp: bool = False  # a fine-tune's config may do so though its weights have no head
    mtp_refusal: str | None = None  # why an MTP head of this model could not be used
    layer_configs: tuple[LayerConfig, ...] = ()  # one for each layer, if they may differ from `shape`

    def layer_config(self, layer: int) -> LayerConfig:
        """Return a layer's sizes. Beside experts, `intermediate` is that of the shared MLP, or 0 without one."""
        if self.layer_configs:
            return self.layer_configs[layer]
        dims = self.shape
        width = dims.experts.shared if dims.experts and self.has_experts(layer) else dims.intermediate
        return LayerConfig(width, dims.kv_heads, dims.head_dim)

    def with_layer_configs(self, layers: tuple[LayerConfig, ...]) -> "Architecture":
        """Return the architecture with these layers, and with a `shape` that describes them."""
        first = layers[0]
        sizes = replace(self.shape, intermediate=first.intermediate, kv_heads=first.kv_heads, head_dim=first.head_dim)
        return replace(self, shape=replace(sizes, groups=group_layers(layers)), layer_configs=layers)

    def has_experts(self, layer: int) -> bool:
        return self.routing is not None and layer in self.routing.layers

    def layer_specs(self) -> list[LayerSpec]:
        """Describe each layer for the manifest, which is all that the decoder is built from."""
        return [self._layer_spec(layer) for layer in range(self.shape.layers)]

    def _layer_spec(self, layer: int) -> LayerSpec:
        dims, own, rope, routing = self.shape, self.layer_config(layer), self.ropes[layer], self.routing
        attention = AttentionSpec(
            heads=dims.heads,
            kv_heads=own.kv_heads,
            head_dim=own.head_dim,
            rope=RopeSpec(tuple(rope.frequencies.tolist()), float(rope.attention_factor)),
            window=self.window if self.window and layer in self.sliding_layers else 0,
            scale=self.attention_scale,
            softcap=self.attention_softcap,
            qk_norm=self.family.qk_norm,
            causal=layer not in self.bidirectional_layers,
            output_gate=self.family.output_gate,
            sinks=self.family.sinks,
            value_norm=self.family.value_norm,
            kv_source=own.kv_source,
        )
        experts = None
        if dims.experts and routing and self.has_experts(layer):
            experts = MoeSpec(
                count=dims.experts.count,
                chosen=dims.experts.chosen,
                width=dims.experts.width,
                scoring="sigmoid" if routing.sigmoid else "softmax",
                groups=routing.groups,
                kept_groups=routing.kept_groups,
                normalize=routing.normalize,
                scale=routing.scale,
                shared_gate=routing.shared_gate,
                activation="swiglu_oai" if routing.swiglu_limit else self.family.activation,
                swiglu_limit=routing.swiglu_limit,
                has_biases=routing.has_biases,
                own_norms=routing.own_norms,
            )
        spec = LayerSpec(
            attention=attention,
            mlp=MlpSpec(own.intermediate, self.family.activation) if own.intermediate else None,
            experts=experts,
            post_norms=self.family.post_norms,
            norm_epsilon=self.norm_epsilon,
            block_conv=self.block_conv,
            per_layer_width=dims.per_layer_width or 0,
            has_scalar=self.family.has_scalar,
        )
        if dims.linear and layer in self.linear_layers:
            return replace(spec, attention=None, linear_attention=dims.linear.spec)
        return spec


def read_config(folder: Path) -> Config:
    if (folder / CONFIG).is_file():
        return Config.read(folder / CONFIG)
    if (folder / WEIGHTS).is_file():
        raise TreespecError(f"{folder} is a bundle, with no {CONFIG}. Name the checkpoint that it was exported from.")
    raise TreespecError(explain_missing_config(folder))


def read_architecture(folder: Path, context: int | None = None, vocab: int | None = None) -> Architecture:
    """Read the architecture of a target or draft model, and refuse whatever treespec does not implement.

    For a LongRoPE model, `context` chooses between the short and the long rotary factors. `vocab` replaces the
    config's vocab_size, for an adapter that has resized the vocabulary.
    """
    config = read_config(folder)
    refuse_drafter(config, str(folder))
    quantization = read_quantization(folder)  # so that an unknown format is refused before its weights are downloaded
    for name, (model_type, text_architecture) in MULTIMODAL.items():
        if config.get("architectures") == [name] or config.get("model_type") == model_type:
            text = {"model_type": FAMILIES[text_architecture].model_type, **config.section("text_config")}
            if config.flag("tie_word_embeddings"):  # the head lies outside the text model
                text["tie_word_embeddings"] = True
            config = config.with_values({**config.values, **text, "architectures": [text_architecture]})
    if vocab:
        config = config.with_values({**config.values, "vocab_size": vocab})
    family = find_family(config)
    if quantization and quantization.layout == "mxfp4" and not family.interleaves_experts:
        config.with_values({"quant_method": "mxfp4"}).refuse("quant_method", "It is read for gpt-oss alone.")
    return parse_architecture(config, family, context)


def refuse_drafter(config: Config, name: str) -> None:
    """Raise if what was named as a model is a drafter that cannot run alone."""
    if drafter_kind(config):
        raise TreespecError(
            f"{name} is a drafter that reads another model's hidden states, so it runs only if it is exported with "
            "that model. Name that model's checkpoint, and not a bundle, as MODEL, and this one with --drafter."
        )


def parse_architecture(config: Config, family: Family, context: int | None = None) -> Architecture:
    """Interpret a config as that of a model of the given family."""
    rope_parameters = config.get("rope_parameters", family.defaults.get("rope_parameters"))  # also in place of a null
    config = config.with_values({**family.defaults, **config.values, "rope_parameters": rope_parameters})
    activation_key, *activations = _ACTIVATIONS[family.activation]
    limited = {key: values for key, values in _SUPPORTED_VALUES.items() if key not in family.supported_keys}
    if unsupported := config.find_unsupported({**limited, **family.supported_values, activation_key: activations}):
        config.refuse(unsupported, "Use a model without it.")

    dims = _read_dims(config, family)
    experts, routing = read_experts(config, family, dims.layers)
    biased_by_flag = [name for key, names in family.bias_flags.items() if config.flag(key) for name in names]
    has_rope = _read_rope_layers(config, family, dims.layers)
    sliding_layers = _read_sliding_layers(config, family, has_rope)
    linear, linear_layers = read_linear_layers(config, family, dims.layers)
    layer_configs = read_layer_configs(config, family, dims, sliding_layers)

    def read_rope_of(layer: int) -> Rope:
        head_dim = layer_configs[layer].head_dim if layer_configs else dims.head_dim
        is_local = family.rope_by_layer_type and layer in sliding_layers
        return read_rope(config, family, head_dim, context, "sliding_attention" if is_local else "full_attention")

    def read_optional(key: str) -> float:
        return config.positive(key) if key in family.supported_keys and config.get(key) is not None else 0.0

    ropes = list(map(read_rope_of, range(dims.layers)))
    scale = (read_optional("query_pre_attn_scalar") or dims.head_dim) ** -0.5
    architecture = Architecture(
        family=family,
        shape=replace(dims, experts=experts, linear=linear),
        max_context=max(rope.max_positions for rope in ropes),
        norm_epsilon=config.positive("rms_norm_eps", 1e-6),
        ropes=tuple(each if used else NO_ROPE for each, used in zip(ropes, has_rope, strict=True)),
        biased=frozenset([*family.always_biased, *biased_by_flag]),
        tied=config.flag("tie_word_embeddings"),
        window=config.count("sliding_window") if sliding_layers else None,
        sliding_layers=sliding_layers,
        attention_scale=scale if family.scales_scores else 1.0,
        attention_softcap=read_optional("attn_logit_softcapping"),
        logit_softcap=read_optional("final_logit_softcapping"),
        bidirectional_layers=frozenset(range(dims.layers) if family.diffusion else ()),
        linear_layers=linear_layers,
        routing=routing,
        declares_mtp=bool(config.get("mtp_num_hidden_layers")),
        mtp_refusal=_explain_unsupported_mtp(config),
    )
    return architecture.with_layer_configs(layer_configs) if layer_configs else architecture


def _explain_unsupported_mtp(config: Config) -> str | None:
    key = config.find_unsupported(_SUPPORTED_MTP_VALUES)
    return key and config.describe_unsupported(key)


def find_family(config: Config) -> Family:
    """Return the family that model_type names, as transformers does, unless `architectures` is unsupported."""
    named, default = config.get("architectures"), None
    if named:
        first = named[0] if isinstance(named, list) else None
        default = next((family.model_type for name, family in FAMILIES.items() if _is_class_of(first, name)), None)
        if default is None:
            config.refuse("architectures", f"The architectures are {', '.join([*FAMILIES, *MULTIMODAL])}.")
    for family in FAMILIES.values():
        # LLaDA2's trainer adds the suffix.
        if config.get("model_type", default) in (family.model_type, f"{family.model_type}_veomni"):
            return family
    config.refuse("model_type", f"It can be {', '.join(family.model_type for family in FAMILIES.values())}.")


def _is_class_of(name: object, architecture: str) -> bool:
    """Tell whether a class is the architecture, its subclass from FSDP, or its model without the output head."""
    stem = architecture.removesuffix("ForCausalLM")
    spellings = (architecture, f"FSDP{architecture}", f"{stem}Model", f"{stem}TextModel")
    return isinstance(name, str) and name.lower() in map(str.lower, spellings)  # early Llamas have LLaMAForCausalLM


def _read_dims(config: Config, family: Family) -> ModelDims:
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads, head_dim = read_heads(config, heads, hidden // heads)
    dims = ModelDims(
        layers=config.count("num_hidden_layers"),
        hidden=hidden,
        intermediate=config.count(SHARED_WIDTH if family.router == "softmax_with_shared" else "intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocab=config.count("vocab_size"),
        per_layer_width=read_per_layer_width(config, family, config.count("vocab_size")),
    )
    if dims.layers > 1000:
        config.reject("num_hidden_layers", "at most 1000")
    return dims


def _read_rope_layers(config: Config, family: Family, layers: int) -> list[bool]:
    """Return, for each layer, whether it applies rotary embeddings."""
    if "no_rope_layers" not in family.supported_keys:
        return [True] * layers
    interval = config.count("no_rope_layer_interval")
    flags = config.get("no_rope_layers", [(layer + 1) % interval != 0 for layer in range(layers)])
    if not isinstance(flags, list) or len(flags) < layers or any(flag not in (0, 1) for flag in flags):
        config.reject("no_rope_layers", f"a list of {layers} zeros and ones")
    return [bool(flag) for flag in flags[:layers]]  # despite the key's name, 1 means that the layer has RoPE


def _read_sliding_layers(config: Config, family: Family, has_rope: list[bool]) -> frozenset[int]:
    """Return the layers whose attention has a sliding window."""
    rule = family.sliding_window_rule
    layer_types, layers = config.get("layer_types"), range(len(has_rope))
    allowed = ["full_attention"] if rule == "never" else ["full_attention", "sliding_attention"]
    allowed += ["linear_attention"] * family.linear_attention
    if layer_types is not None:
        if not isinstance(layer_types, list) or len(layer_types) != len(layers):
            config.reject("layer_types", f"a list of {len(layers)} names")
        if unknown := [kind for kind in layer_types if kind not in allowed]:
            config.with_values({"layer_types": unknown[0]}).refuse("layer_types", "Use a model without it.")
    needs_flag = rule in ("all_if_enabled", "after_max_window_layers", "layers_without_rope")
    is_off = needs_flag and not config.flag("use_sliding_window")
    if rule == "never" or is_off or (config.get("sliding_window") is None and rule != "by_pattern"):
        return frozenset()
    if family.ends_with_full_attention:
        layers = layers[:-1]
    if layer_types is not None:
        return frozenset(layer for layer in layers if layer_types[layer] == "sliding_attention")
    if rule == "by_pattern":
        return frozenset(layer for layer in layers if (layer + 1) % config.count("sliding_window_pattern"))
    if rule == "layers_without_rope":
        return frozenset(layer for layer in layers if not has_rope[layer])
    return frozenset(layers[config.count("max_window_layers", minimum=0) if rule == "after_max_window_layers" else 0 :])
