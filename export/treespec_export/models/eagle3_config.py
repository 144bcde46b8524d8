"""Reading an EAGLE-3 drafter's config, in its authors' layout, which SpecForge shares, or in that of speculators."""

import re
from dataclasses import dataclass, replace

from treespec.bundle.schema import DRAFTER, ModelDims
from treespec.core.beam_search import CANDIDATES
from treespec_export.checkpoint.config import Config
from treespec_export.models.architecture import Architecture, parse_architecture
from treespec_export.models.drafter_fit import refuse_misfit, require_same_sizes
from treespec_export.models.families import FAMILIES
from treespec_export.models.speculators_config import default_taps, flatten_speculator, is_speculator, read_taps

_TAPS = "eagle_aux_hidden_state_layer_ids"
# Each trainer has its own spelling, such as LlamaForCausalLMEagle3 or Eagle3LlamaForCausalLM.
_CLASS = re.compile(r"(Eagle3|Llama|Qwen[23]|ForCausalLM|DraftModel|Speculator)+")
_REMEDY = "Use an EAGLE-3 drafter without it."
# Keys that would change the arithmetic, with the values that are implemented.
_SUPPORTED_VALUES: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("use_aux_hidden_state", "use_input_layernorm_in_first_layer", "use_last_layernorm"), (True,)),
    **dict.fromkeys(("bias", "use_mtp_layernorm", "parallel_drafting"), (False,)),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "kv_lora_rank"), (0,)),
    **dict.fromkeys(("ptd_token_id", "pard_token"), ()),  # the mask token of a drafter of several tokens in one pass
    "parallel_draft_step": (1,),
}


@dataclass(frozen=True)
class Eagle3Layout:
    """What an EAGLE-3 drafter's config says of it."""

    source: str
    architecture: Architecture  # of its one layer. The vocabulary is the target's
    draft_vocab: int  # the rows of its output head
    target_hidden: int
    listed_taps: list[int] | None
    may_count_inputs: bool  # the config does not show from which end of a layer `listed_taps` are counted
    norms_all_taps: bool
    norms_each_tap: bool
    norms_residual: bool
    norms_output: bool

    def taps(self, target: ModelDims) -> list[int]:
        """Return the target's layers whose outputs the drafter reads."""
        if self.listed_taps is None:
            return default_taps(target.layers)
        # A list that reaches past the last layer can only count inputs, as that of NVIDIA's drafter for gpt-oss does.
        counts_inputs = self.may_count_inputs and self.listed_taps[-1] == target.layers
        return [tap - counts_inputs for tap in self.listed_taps]

    def require_fit(self, target: ModelDims) -> None:
        """Raise unless the drafter was made for a target model of these dimensions."""
        dims, taps = self.architecture.shape, self.taps(target)
        key = "hidden_size" if self.target_hidden == dims.hidden else "target_hidden_size"
        require_same_sizes(self.source, key, self.target_hidden, dims.vocab, target)
        if self.listed_taps is None and (len(set(taps)) < len(taps) or target.layers < 7):
            refuse_misfit(self.source, _TAPS, "missing", f"the default needs more than {target.layers} layers")
        if taps[-1] >= target.layers:
            last = f"{taps[-1] + 1}, counted from 1"
            refuse_misfit(self.source, f"last layer in {_TAPS}", last, f"the model has {target.layers} layers")


def read_eagle3_layout(file: Config, source: str) -> Eagle3Layout:
    """Read an EAGLE-3 config, and refuse whatever treespec does not implement."""
    nested = file.section("eagle_config")
    config = flatten_speculator(file) if is_speculator(file) else _flatten_authors(file)
    if key := config.find_unsupported(_SUPPORTED_VALUES):
        config.refuse(key, _REMEDY)
    if config.count("num_hidden_layers") != 1:
        config.refuse("num_hidden_layers", "Use an EAGLE-3 drafter of one layer.")
    architecture = _read_layer(config, has_qk_norm=is_speculator(file) and config.get("model_type") == "qwen3")
    vocab = architecture.shape.vocab
    draft_vocab = config.count("draft_vocab_size", 32_000 if is_speculator(file) else vocab, minimum=CANDIDATES)
    if draft_vocab > vocab:
        config.reject("draft_vocab_size", f"at most vocab_size ({vocab})")
    # SGLang reads the list under eagle_config as layers' outputs, and vLLM that at the top level as their inputs.
    counts_outputs = not is_speculator(file) and nested.get(_TAPS) is not None
    taps = read_taps(config if counts_outputs else file, _TAPS, counts_inputs=not counts_outputs)
    if config.count("num_aux_hidden_states", count := len(taps) if taps else 3) != count:
        config.refuse("num_aux_hidden_states", f"Add {_TAPS}, with the layers that the drafter was trained on.")
    norms_all, norms_each = config.flag("norm_before_fc"), config.flag("fc_norm") or config.flag("use_aux_norm")
    if norms_all and norms_each:
        config.refuse("norm_before_fc", "It does not go with fc_norm.")
    return Eagle3Layout(
        source=source,
        architecture=architecture,
        draft_vocab=draft_vocab,
        target_hidden=config.count("target_hidden_size", architecture.shape.hidden),
        listed_taps=taps,
        may_count_inputs=counts_outputs,
        norms_all_taps=norms_all,
        norms_each_tap=norms_each,
        norms_residual=config.flag("norm_before_residual"),
        norms_output=config.flag("norm_output"),
    )


def _flatten_authors(file: Config) -> Config:
    """Return the config with the keys of any eagle_config at its top level."""
    classes = file.get("architectures", [])
    if not isinstance(classes, list) or not all(isinstance(name, str) and _CLASS.fullmatch(name) for name in classes):
        file.refuse(
            "architectures", "Use an EAGLE-3 drafter with a layer like Llama's, such as LlamaForCausalLMEagle3."
        )
    nested = {key: value for key, value in file.section("eagle_config").items() if value is not None}
    return file.with_values({**file.values, **nested})


def _read_layer(config: Config, has_qk_norm: bool) -> Architecture:
    """Read the drafter's layer, which is Llama's or Qwen3's whatever its target model is."""
    if isinstance(kinds := config.get("layer_types"), list) and len(kinds) > 1:  # copied from the target, and unused
        config = config.with_values({**config.values, "layer_types": kinds[:1] if is_speculator(config) else None})
    is_gelu = config.get("hidden_act") == "gelu_pytorch_tanh"
    family = replace(
        FAMILIES["Qwen3ForCausalLM" if has_qk_norm else "LlamaForCausalLM"],
        activation="gelu" if is_gelu else "silu",
        sliding_window_rule="always" if config.get("layer_types") else "never",
        supported_keys=("partial_rotary_factor",),
    )
    architecture = parse_architecture(config, family)
    if (architecture.window or 0) >= 2**31:
        config.reject("sliding_window", "below 2^31")
    return replace(architecture, part=DRAFTER)
