"""Reading the config of Gemma 4's assistant, and connecting its layers to the KV caches of its target."""

from dataclasses import dataclass, replace
from functools import partial

from treespec.bundle.schema import DRAFTER, ModelDims
from treespec.core.layers import LayerSpec
from treespec_export.checkpoint.config import Config
from treespec_export.models.architecture import Architecture, parse_architecture
from treespec_export.models.drafter_fit import refuse_misfit, require_same_sizes
from treespec_export.models.families import FAMILIES

# For each model_type: its class, and the architecture whose layers it has.
_TYPES = {
    "gemma4_assistant": ("Gemma4AssistantForCausalLM", "Gemma4ForCausalLM"),
    "gemma4_unified_assistant": ("Gemma4UnifiedAssistantForCausalLM", "Gemma4UnifiedForCausalLM"),
}
_SUPPORTED_VALUES: dict[str, tuple[object, ...]] = {
    "hidden_size_per_layer_input": (0,),
    "enable_moe_block": (False,),
    "use_double_wide_mlp": (False,),
}


@dataclass(frozen=True)
class AssistantLayout:
    """What an assistant's config says of it."""

    source: str
    architecture: Architecture  # as if its layers had keys and values of their own
    target_hidden: int
    clusters: int  # of the rows of its output head; 0 if it scores them all
    top_clusters: int

    def connect(self, target: ModelDims, layers: list[LayerSpec]) -> Architecture:
        """Have each layer read the target's last KV cache of its type. Raise if the two models do not fit."""
        own, refuse = self.architecture, partial(refuse_misfit, self.source)
        if not layers[0].has_scalar:
            refuse("type", "an assistant for Gemma 4", "the model is of another family")
        require_same_sizes(self.source, "backbone_hidden_size", self.target_hidden, own.shape.vocab, target)
        caches = {
            bool(spec.window): (index, spec)
            for index, spec in enumerate(layer.attention for layer in layers)
            if spec and spec.kv_source is None
        }
        configs = []
        for layer, config in enumerate(own.layer_configs):
            is_sliding = layer in own.sliding_layers
            kind = "sliding_attention" if is_sliding else "full_attention"
            if is_sliding not in caches:
                refuse(f"layer {layer}", kind, "the model has no such layer")
            source, spec = caches[is_sliding]
            if is_sliding and own.window != spec.window:
                refuse("sliding_window", own.window, f"the model's is {spec.window}")
            if config.head_dim != spec.head_dim:
                refuse(f"size of a head in {kind}", config.head_dim, f"the model's is {spec.head_dim}")
            if own.shape.heads % spec.kv_heads:
                refuse("num_attention_heads", own.shape.heads, f"the model has {spec.kv_heads} key heads in {kind}")
            configs.append(replace(config, kv_heads=spec.kv_heads, kv_source=source))
        return own.with_layer_configs(tuple(configs))


def read_assistant_layout(file: Config, source: str) -> AssistantLayout:
    """Read an assistant's config, and refuse whatever treespec does not implement."""
    remedy = f"The assistants are {' and '.join(name for name, _ in _TYPES.values())}."
    if not isinstance(model_type := file.get("model_type"), str) or model_type not in _TYPES:
        file.refuse("model_type", remedy)
    name, text_architecture = _TYPES[model_type]
    if file.get("architectures", [name]) != [name]:
        file.refuse("architectures", remedy)
    if not file.section("text_config"):
        file.reject("text_config", "the config of the assistant's layers")
    text = file.with_values(file.section("text_config"))
    if key := text.find_unsupported(_SUPPORTED_VALUES):
        text.refuse(key, "Use an assistant without it.")
    if text.count("num_kv_shared_layers", 0, minimum=0) not in (0, text.count("num_hidden_layers")):
        text.refuse("num_kv_shared_layers", "Use an assistant whose layers all read the model's keys and values.")
    alone = {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
    alone["tie_word_embeddings"] = file.flag("tie_word_embeddings", True)
    architecture = parse_architecture(text.with_values({**text.values, **alone}), FAMILIES[text_architecture])
    clusters = top_clusters = 0
    if file.flag("use_ordered_embeddings"):
        clusters, top_clusters = file.count("num_centroids", 2048), file.count("centroid_intermediate_top_k", 32)
        if architecture.shape.vocab % clusters:
            file.reject("num_centroids", f"a divisor of vocab_size ({architecture.shape.vocab})")
        if top_clusters > clusters:
            file.reject("centroid_intermediate_top_k", f"at most num_centroids ({clusters})")
    target_hidden = file.count("backbone_hidden_size", 1536)
    return AssistantLayout(source, replace(architecture, part=DRAFTER), target_hidden, clusters, top_clusters)
