"""Reading a block drafter's checkpoint: its layout, whether it fits its target, and which tensors it adds."""

from dataclasses import dataclass, replace
from typing import Any, Literal, NoReturn

from treespec.bundle.schema import DRAFTER, MAX_BLOCK_ROWS, BlockDrafter, ModelDims, Precision, StoredTensor
from treespec.core.beam_search import CANDIDATES
from treespec.errors import TreespecError
from treespec_export.checkpoint.config import Config
from treespec_export.checkpoint.reader import Checkpoint
from treespec_export.models.architecture import Architecture, parse_architecture
from treespec_export.models.families import FAMILIES
from treespec_export.weights.mapping import PlannedTensor, check_plan, plan_layers
from treespec_export.weights.writer import view_last_rows

_CLASSES = ("DFlashDraftModel", "DominoDraftModel", "Qwen3DSparkModel")
_REMEDY = "Use a DFlash, Domino or DSpark drafter without it."
# Keys that would change the arithmetic, with the values that are implemented. The first three mark other layouts.
_SUPPORTED_VALUES: dict[str, tuple[object, ...]] = {
    "transformer_layer_config": (),
    "conv_kernel_size": (),
    "selector_rank": (),
    "projector_type": ("domino", "causal_v5", "dspark"),
    "input_embedding_scale": (1,),
    "output_multiplier": (1,),
    **dict.fromkeys(("is_causal", "causal", "causal_head", "use_swa", "dspark_bonus_anchor"), (False,)),
}
_OWN_TABLES = {"embedding": "embed_tokens.weight", "head": "lm_head.weight"}


@dataclass(frozen=True)
class BlockLayout:
    """What a block drafter's config says of it."""

    architecture: Architecture
    drafter: BlockDrafter  # its `embedding` and `head` are empty until `plan_drafter` chooses them
    correction_tensors: dict[str, tuple[str, list[int], Precision]]  # name -> source, shape and lowest precision


def read_block_layout(file: Config, source: str) -> BlockLayout:
    """Read a DFlash, Domino or DSpark config, and refuse whatever treespec does not implement."""
    config = Config({**file.values, **file.section("dflash_config")}, file.origin)
    named = config.get("architectures")
    if named not in ([name] for name in _CLASSES):
        config.refuse("architectures", f"The block drafters are {', '.join(_CLASSES)}.")
    for key, values in _SUPPORTED_VALUES.items():
        if config.get(key) not in (None, *values):
            config.refuse(key, _REMEDY)
    if config.get("use_sliding_window") and config.get("sliding_window") and not config.get("layer_types"):
        config.refuse("use_sliding_window", _REMEDY)
    if config.get("draft_vocab_size") not in (None, config.get("vocab_size")):
        config.refuse("draft_vocab_size", _REMEDY)
    # A block drafter has Qwen3's layers whatever its target model is, and sliding windows are not implemented for it.
    backbone = Config({**config.values, "is_causal": None}, config.origin)
    architecture = parse_architecture(backbone, replace(FAMILIES["Qwen3ForCausalLM"], sliding_window_rule="never"))
    architecture, dims = replace(architecture, part=DRAFTER, causal=False), architecture.shape

    family: Literal["dflash", "domino", "dspark"] = "domino" if config.get("projector_type") else "dflash"
    family = "dspark" if named == ["Qwen3DSparkModel"] else family
    shifted = family == "dspark" or (family == "domino" and config.flag("shift_label"))
    if config.get("projector_type") and (config.get("projector_type") == "dspark") != (family == "dspark"):
        config.refuse("projector_type", f"It does not go with {named[0]}.")
    # These keys say which token of the block predicts which position. A mismatch would silently give poor drafts.
    for key in ("shift_label", "sample_from_anchor"):
        if config.flag(key, shifted) != shifted:
            config.refuse(key, f"It does not go with a {family} drafter.")
    if (block_size := config.count("block_size", 16, minimum=2)) > MAX_BLOCK_ROWS:
        config.reject("block_size", f"at most {MAX_BLOCK_ROWS}")
    if (mask_token := config.count("mask_token_id", minimum=0)) >= dims.vocab:
        config.reject("mask_token_id", f"below vocab_size ({dims.vocab})")
    if dims.vocab < CANDIDATES:
        config.reject("vocab_size", f"at least {CANDIDATES}")
    correction_tensors = _list_correction_tensors(config, family, dims)
    drafter = BlockDrafter(
        source=source,
        family=family,
        shape=dims,
        taps=_read_target_layers(config, family, dims.layers),
        rows=block_size,
        first_row=0 if shifted else 1,
        mask_token=mask_token,
        correction="none" if not correction_tensors else "gru" if family == "domino" else "markov",
        plain_depths=config.count("pure_draft_prefix_len", 0, minimum=0) if family == "domino" else 0,
        embedding="",
        head="",
        layers=architecture.layer_specs(),
    )
    return BlockLayout(architecture, drafter, correction_tensors)


def _read_target_layers(config: Config, family: str, layers: int) -> list[int]:
    """Return the target model's layers whose hidden states the drafter reads. DFlash's default spreads them evenly."""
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
    config: Config, family: str, dims: ModelDims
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
    if family == "dflash" or not (rank := config.count("markov_rank", 0, minimum=0)):
        return {}
    if config.get("markov_head_type", "vanilla") != "vanilla":
        config.refuse("markov_head_type", "Use a DSpark drafter with the vanilla head.")
    return {
        "markov": ("markov_head.markov_w1.weight", [dims.vocab, rank], "int8"),
        "readout": ("markov_head.markov_w2.weight", [dims.vocab, rank], "int8"),
    }


def require_fit(config: Config, drafter: BlockDrafter, target: ModelDims) -> None:
    """Raise unless the drafter was made for a target model of these dimensions."""

    def refuse(key: str, found: object, problem: str) -> NoReturn:
        raise TreespecError(
            f"The drafter {drafter.source} does not fit the model: its {key} is {found}, and {problem}. "
            "Use a drafter that was trained for this model."
        )

    if drafter.shape.hidden != target.hidden:
        refuse("hidden_size", drafter.shape.hidden, f"the model's width is {target.hidden}")
    if drafter.shape.vocab != target.vocab:
        refuse("vocab_size", drafter.shape.vocab, f"the model's vocabulary has {target.vocab} tokens")
    if (layers := config.count("num_target_layers", target.layers)) != target.layers:
        refuse("num_target_layers", layers, f"the model has {target.layers} layers")
    # DeepSpec, DSpark's reference code, does not define reading the hidden states of the last layer.
    if max(drafter.taps) > (last := target.layers - 1 - (drafter.family == "dspark")):
        refuse("target_layer_ids", drafter.taps, f"the last of the model's layers that it can read is {last}")


def plan_drafter(
    layout: BlockLayout, checkpoint: Checkpoint, target_plan: list[PlannedTensor]
) -> tuple[BlockDrafter, list[PlannedTensor]]:
    """Return the drafter's record for the manifest, and the tensors that it adds to the bundle.

    The drafter shares the target model's embedding and output head, unless it has different ones of its own.
    """
    drafter, hidden = layout.drafter, layout.drafter.shape.hidden
    tensors: dict[str, tuple[str, list[int], Precision]] = {
        "fuse": ("fc.weight", [hidden, len(drafter.taps) * hidden], "int8"),  # its inputs have large outliers
        "context_norm": ("hidden_norm.weight", [hidden], "fp32"),
        **layout.correction_tensors,
    }
    for name, source in _OWN_TABLES.items():
        if source in checkpoint.tensors:
            tensors[name] = (source, [drafter.shape.vocab, hidden], "int8")
    plan = plan_layers(layout.architecture, checkpoint, "") + [
        PlannedTensor(DRAFTER + name, checkpoint, {source: shape}, min_precision)
        for name, (source, shape, min_precision) in tensors.items()
    ]
    # DSpark's confidence head is left out, because the runtime calibrates the draft's probabilities itself.
    check_plan(plan, checkpoint, "confidence_head.")

    targets, tables = {tensor.name: tensor for tensor in target_plan}, {}
    for name, source in _OWN_TABLES.items():
        shared = targets.get(name, targets["head"])
        is_own = name in tensors and not checkpoint.are_equal(source, shared.checkpoint, *shared.sources)
        tables[name] = DRAFTER + name if is_own else shared.name
    copies = {DRAFTER + name for name in _OWN_TABLES} - set(tables.values())
    drafter = replace(drafter, embedding=tables["embedding"], head=tables["head"])
    return drafter, [tensor for tensor in plan if tensor.name not in copies]


def make_kv_views(drafter: BlockDrafter, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Return each drafter layer's `kv` matrix, as a view of the key and value rows of its `qkv`.

    These rows project the target hidden states into the drafter's KV cache.
    """
    rows = 2 * drafter.shape.kv_heads * drafter.shape.head_dim
    stacked = (name for name in tensors if name.startswith(DRAFTER) and ".qkv" in name)
    return {name.replace(".qkv", ".kv"): view_last_rows(tensors[name], rows) for name in stacked}
