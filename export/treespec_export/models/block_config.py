"""Reading a block drafter's config: its layout, and whether it fits its target."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from treespec.bundle.schema import DRAFTER, MAX_BLOCK_ROWS, BlockDrafter, Manifest, ModelDims, Precision
from treespec.core.beam_search import CANDIDATES
from treespec.core.layers import BlockConvSpec, LayerSpec
from treespec_export.checkpoint.config import Config
from treespec_export.models.architecture import Architecture, parse_architecture
from treespec_export.models.drafter_fit import refuse_misfit, require_same_sizes
from treespec_export.models.families import FAMILIES
from treespec_export.models.speculators_config import ALGORITHM, flatten_speculator, is_speculator, read_taps

BlockFamily = Literal["dflash", "dflash2", "domino", "dspark"]

_CLASSES: dict[str, BlockFamily] = {
    "DFlashDraftModel": "dflash",
    "DFlash2DraftModel": "dflash2",
    "DominoDraftModel": "dflash",  # it is `projector_type` that makes a Domino
    "Qwen3DSparkModel": "dspark",
}
_CORRECTIONS: dict[str, Literal["gru", "markov", "selector"]] = {
    "domino": "gru",
    "dspark": "markov",
    "dflash2": "selector",
}
_REMEDY = "Use a DFlash, Domino or DSpark drafter without it."
# Keys that would change the arithmetic, with the values that are implemented.
_SUPPORTED_VALUES: dict[str, tuple[object, ...]] = {
    "transformer_layer_config": (),
    "rope_is_neox_style": (True,),
    "projector_type": ("domino", "causal_v5", "dspark"),
    **dict.fromkeys(("causal", "causal_head", "use_swa", "dspark_bonus_anchor"), (False,)),
}
# Keys that only DFlash and DFlash 2 define, with the values that change nothing.
_DFLASH_KEYS: dict[str, tuple[object, ...]] = {
    "is_causal": (False,),
    "input_embedding_scale": (1,),
    "output_multiplier": (1,),
    "final_logit_softcapping": (0,),
}
_DFLASH2_KEYS = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
_BLOCK_KEYS = (
    "block_size",
    "mask_token_id",
    "target_layer_ids",
    "num_target_layers",
    "shift_label",
    "sample_from_anchor",
)
_SPECULATOR_TAPS = "aux_hidden_state_layer_ids"
# What speculators assumes for a key that its config leaves out.
_SPECULATOR_DEFAULTS: dict[str, dict[str, object]] = {
    "dflash": {},
    "dflash2": {
        "sliding_window_non_causal": True,
        "conv_kernel_size": 2,
        "conv_group_size": 16,
        "selector_rank": 256,
        "selector_top_k": 16,
    },
    "dspark": {"markov_rank": 256},
}


@dataclass(frozen=True)
class BlockLayout:
    """What a block drafter's config says of it."""

    architecture: Architecture
    drafter: BlockDrafter  # its `embedding` and `head` are empty until `plan_drafter` chooses them
    correction_tensors: dict[str, tuple[str, list[int], Precision]]  # name -> source, shape and lowest precision
    output_multiplier: float  # multiplies the logits, before any soft cap
    draft_vocab: int  # the rows of its output head
    follows_target_scale: bool  # its config leaves the scale of its embeddings to the target model


def read_block_layout(file: Config, source: str) -> BlockLayout:
    """Read a DFlash, DFlash 2, Domino or DSpark config, and refuse whatever treespec does not implement."""
    config = _flatten(file)
    family = _read_family(config)
    architecture = _read_backbone(config, family)
    if family == "dflash2" or architecture.sliding_layers:
        # New variants of these two add their settings here, and ignoring one would silently give poor drafts.
        for key in file.section("dflash_config"):
            if key not in (*_SUPPORTED_VALUES, *_DFLASH_KEYS, *_DFLASH2_KEYS, *_BLOCK_KEYS) and config.get(key):
                config.refuse(key, _REMEDY)
    dims, first_row = architecture.shape, _read_first_row(config, family)
    if (block_size := config.count("block_size", 16, minimum=2)) > MAX_BLOCK_ROWS:
        config.reject("block_size", f"at most {MAX_BLOCK_ROWS}")
    if architecture.window and architecture.window < block_size:
        config.refuse("sliding_window", f"Use a drafter whose window holds its block of {block_size} tokens.")
    if (mask_token := config.count("mask_token_id", minimum=0)) >= dims.vocab:
        config.reject("mask_token_id", f"below vocab_size ({dims.vocab})")
    if dims.vocab < CANDIDATES:
        config.reject("vocab_size", f"at least {CANDIDATES}")
    candidates = config.count("selector_top_k") if family == "dflash2" else None
    if candidates and candidates > CANDIDATES:
        config.refuse("selector_top_k", f"Use a drafter in which it is at most {CANDIDATES}.")
    draft_vocab = _read_draft_vocab(config, family, dims.vocab)
    correction_tensors = _list_correction_tensors(config, family, dims, draft_vocab)
    drafter = BlockDrafter(
        source=source,
        family=family,
        shape=dims,
        taps=_read_target_layers(config, family, dims.layers),
        rows=block_size,
        first_row=first_row,
        mask_token=mask_token,
        correction=_CORRECTIONS[family] if correction_tensors else "none",
        plain_depths=config.count("pure_draft_prefix_len", 0, minimum=0) if family == "domino" else 0,
        embedding="",
        head="",
        layers=[_count_from_root(spec) if is_speculator(config) else spec for spec in architecture.layer_specs()],
        candidates=candidates,
        embedding_scale=config.positive("input_embedding_scale", 1),
        logit_softcap=config.positive("final_logit_softcapping") if config.get("final_logit_softcapping") else 0.0,
    )
    is_z_lab = family.startswith("dflash") and not is_speculator(config)
    return BlockLayout(
        architecture=architecture,
        drafter=drafter,
        correction_tensors=correction_tensors,
        output_multiplier=config.positive("output_multiplier", 1),
        draft_vocab=draft_vocab,
        follows_target_scale=is_z_lab and config.get("input_embedding_scale") is None,
    )


def _flatten(file: Config) -> Config:
    """Return the config with its nested keys, and any defaults of speculators, at the top level."""
    if not is_speculator(file):
        return file.with_values({**file.values, **file.section("dflash_config")})
    config = flatten_speculator(file)
    # Its trainer rotates whole heads, whatever share the config has copied from the target model.
    rope = {key: value for key, value in config.section("rope_parameters").items() if key != "partial_rotary_factor"}
    given = {key: value for key, value in config.values.items() if value is not None and key != "partial_rotary_factor"}
    defaults = {"block_size": 8, "draft_vocab_size": 32_000, **_SPECULATOR_DEFAULTS[config.get(ALGORITHM)]}
    config = config.with_values({"sliding_window": None, **defaults, **given, "rope_parameters": rope})
    if config.count("target_hidden_size", hidden := config.count("hidden_size")) != hidden:
        config.refuse("target_hidden_size", "Use a block drafter that is as wide as its target model.")
    return config


def _read_family(config: Config) -> BlockFamily:
    """Return the drafter's family, after refusing the keys that it does not implement."""
    if key := config.find_unsupported(_SUPPORTED_VALUES):
        config.refuse(key, _REMEDY)
    family: BlockFamily
    if is_speculator(config):
        family = name = config.get(ALGORITHM)
    elif (named := config.get("architectures")) in ([name] for name in _CLASSES):
        family = _CLASSES[name := named[0]]
    else:
        config.refuse("architectures", f"The block drafters are {', '.join(_CLASSES)}, all with Qwen3's layers.")
    if projector := config.get("projector_type"):
        if family == "dflash2" or (projector == "dspark") != (family == "dspark"):
            config.refuse("projector_type", f"It does not go with {name}.")
        family = "domino" if family == "dflash" else family
    foreign: dict[str, tuple[object, ...]] = {} if family == "dflash2" else dict.fromkeys(_DFLASH2_KEYS, ())
    if not family.startswith("dflash"):
        foreign |= _DFLASH_KEYS
    if key := config.find_unsupported(foreign):
        config.refuse(key, f"It does not go with a {family} drafter.")
    return family


def _read_first_row(config: Config, family: BlockFamily) -> int:
    """Return the row of the block that predicts the next token. A wrong one would silently give poor drafts."""
    if family == "dspark" or is_speculator(config):
        shifted = config.flag("sample_from_anchor", family == "dspark" and not _predates_anchor_sampling(config))
    else:
        shifted = family == "domino" and config.flag("shift_label")
    for key in ("shift_label", "sample_from_anchor"):
        if config.flag(key, shifted) != shifted:
            config.refuse(key, f"It does not go with this {family} drafter.")
    return 0 if shifted else 1


def _predates_anchor_sampling(config: Config) -> bool:
    """Tell whether speculators recorded one draft token less than the block holds, as it did for its first DSparks."""
    match config.section("speculators_config").get("proposal_methods"):
        case [{"speculative_tokens": int(tokens)}, *_]:
            return bool(tokens + 1 == config.get("block_size"))
    return False


def _read_draft_vocab(config: Config, family: BlockFamily, vocab: int) -> int:
    """Return the number of rows of the drafter's output head."""
    if (rows := config.count("draft_vocab_size", vocab, minimum=CANDIDATES)) > vocab:
        config.reject("draft_vocab_size", f"at most vocab_size ({vocab})")
    if rows < vocab and family in ("dflash2", "domino"):  # nobody defines their correction heads for fewer tokens
        config.refuse("draft_vocab_size", f"Use a {family} drafter with the whole vocabulary of {vocab} tokens.")
    return rows


def _count_from_root(spec: LayerSpec) -> LayerSpec:
    """Give a layer the window of speculators: every row sees the whole number of tokens before the block."""
    if not (attention := spec.attention) or not attention.window:
        return spec
    return replace(spec, attention=replace(attention, window=attention.window + 1, window_from_root=True))


def _read_backbone(config: Config, family: BlockFamily) -> Architecture:
    """Read the drafter's layers, which are Qwen3's whatever its target model is."""
    qwen3, kinds = FAMILIES["Qwen3ForCausalLM"], config.get("layer_types")
    if is_speculator(config):
        # Its Llama layers, too, have norms on their queries and keys. Only their config's defaults are Llama's.
        defaults = FAMILIES["LlamaForCausalLM"].defaults if config.get("model_type") == "llama" else qwen3.defaults
        is_gelu = config.get("hidden_act") == "gelu_pytorch_tanh"
        qwen3 = replace(qwen3, defaults=defaults, activation="gelu" if is_gelu else "silu")
    elif not family.startswith("dflash"):
        if config.get("use_sliding_window") and config.get("sliding_window") and not kinds:
            config.refuse("use_sliding_window", _REMEDY)
        qwen3 = replace(qwen3, sliding_window_rule="never")
    backbone = config.with_values({**config.values, "is_causal": None, "final_logit_softcapping": None})
    architecture = parse_architecture(backbone, qwen3)
    bidirectional = frozenset(range(architecture.shape.layers)) - _read_causal_layers(config, architecture)
    if config.get("causal") is False and len(bidirectional) < architecture.shape.layers:
        config.refuse("causal", "It contradicts layer_types and is_causal, which make some layers causal.")
    conv = None
    if family == "dflash2":
        conv = BlockConvSpec(config.count("conv_kernel_size"), config.count("conv_group_size"))
        if conv.kernel > MAX_BLOCK_ROWS:
            config.reject("conv_kernel_size", f"at most {MAX_BLOCK_ROWS}")
        if architecture.shape.hidden % conv.group_size:
            config.reject("conv_group_size", f"a divisor of hidden_size ({architecture.shape.hidden})")
    return replace(architecture, part=DRAFTER, bidirectional_layers=bidirectional, block_conv=conv)


def _read_causal_layers(config: Config, architecture: Architecture) -> frozenset[int]:
    """Return the layers in which a token of the block does not attend to later ones."""
    sliding, layers = architecture.sliding_layers, range(architecture.shape.layers)
    if is_speculator(config):
        sliding = frozenset() if config.flag("sliding_window_non_causal") else sliding
    elif kinds := config.get("layer_types"):  # those listed as sliding are causal even if their window is switched off
        sliding = frozenset(layer for layer in layers if kinds[layer] == "sliding_attention")
    return frozenset(layer for layer in layers if config.flag("is_causal", layer in sliding))


def _read_target_layers(config: Config, family: str, layers: int) -> list[int]:
    """Return the target model's layers whose hidden states the drafter reads. DFlash's default spreads them evenly."""
    if is_speculator(config):
        return read_taps(config, _SPECULATOR_TAPS) or config.reject(_SPECULATOR_TAPS, "a list of the target's layers")
    layer_ids: Any = config.get("target_layer_ids")
    if layer_ids is None and family != "dspark":
        if (depth := config.count("num_target_layers")) > 1000:
            config.reject("num_target_layers", "at most 1000")
        layer_ids = (
            [round(1 + index * (depth - 4) / (layers - 1)) for index in range(layers)] if layers > 1 else [depth // 2]
        )
    if not isinstance(layer_ids, list) or not layer_ids or not all(type(at) is int and at >= -1 for at in layer_ids):
        config.reject("target_layer_ids", "a list of the target's layers")
    return layer_ids


def _list_correction_tensors(
    config: Config, family: str, dims: ModelDims, draft_vocab: int
) -> dict[str, tuple[str, list[int], Precision]]:
    """Return the source, shape and lowest precision of each tensor of the correction head, if there is one."""
    if family == "domino":
        state, rank = config.count("gru_hidden_dim"), config.count("emb_dim")
        return {
            "gru_input": ("prefix_gru.weight_ih_l0", [3 * state, dims.hidden], "fp16"),
            "gru_state": ("prefix_gru.weight_hh_l0", [3 * state, state], "fp16"),
            "mix": ("embed_proj.0.weight", [rank, dims.hidden + state], "fp16"),
            "readout": ("embed_proj.2.weight", [dims.vocab, rank], "int8"),
        }
    if family == "dflash2":
        rank = config.count("selector_rank")
        return {
            "markov": ("candidate_selector.predecessor_codebook", [dims.vocab, rank], "int8"),
            "markov_gate": ("candidate_selector.hidden_projection.weight", [rank, dims.hidden], "fp16"),
            "readout": ("candidate_selector.successor_codebook", [dims.vocab, rank], "int8"),
        }
    if family == "dflash" or not (rank := config.count("markov_rank", 0, minimum=0)):
        return {}
    if config.get("markov_head_type", "vanilla") != "vanilla":
        config.refuse("markov_head_type", "Use a DSpark drafter with the vanilla head.")
    return {
        "markov": ("markov_head.markov_w1.weight", [dims.vocab, rank], "int8"),
        "readout": ("markov_head.markov_w2.weight", [draft_vocab, rank], "int8"),
    }


def fit_to_target(config: Config, layout: BlockLayout, target: Manifest) -> BlockLayout:
    """Complete a layout with what depends on the target model."""
    drafter = layout.drafter
    # z-lab's drafters for Gemma 4 get its scaled embeddings in their author's vLLM and MLX code, and in llama.cpp.
    if layout.follows_target_scale and any(layer.has_scalar for layer in target.layers or ()):
        drafter = replace(drafter, embedding_scale=target.embedding_scale)
    taps_before_norm = is_speculator(config) and drafter.taps[-1] == target.shape.layers - 1
    return replace(layout, drafter=replace(drafter, taps_before_norm=taps_before_norm))


def require_fit(config: Config, drafter: BlockDrafter, target: ModelDims) -> None:
    """Raise unless the drafter was made for a target model of these dimensions."""
    refuse = partial(refuse_misfit, drafter.source)
    require_same_sizes(drafter.source, "hidden_size", drafter.shape.hidden, drafter.shape.vocab, target)
    if (layers := config.count("num_target_layers", target.layers)) != target.layers:
        refuse("num_target_layers", layers, f"the model has {target.layers} layers")
    if is_speculator(config):
        if drafter.taps[-1] >= target.layers:
            refuse(_SPECULATOR_TAPS, config.get(_SPECULATOR_TAPS), f"the model has {target.layers} layers")
    # DeepSpec, DSpark's reference code, does not define reading the hidden states of the last layer.
    elif max(drafter.taps) > (last := target.layers - 1 - (drafter.family == "dspark")):
        refuse("target_layer_ids", drafter.taps, f"the last of the model's layers that it can read is {last}")
