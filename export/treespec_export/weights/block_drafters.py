"""Reading a block drafter's checkpoint: its layout, whether it fits its target, and which tensors it adds."""

from dataclasses import dataclass, replace
from typing import Any, Literal, NoReturn

from treespec.bundle.manifest import DRAFTER, MAX_BLOCK_ROWS, BlockDrafter, ModelDims, Precision, StoredTensor
from treespec.core.beam_search import CANDIDATES
from treespec.errors import TreespecError
from treespec_export.checkpoint.config import Config
from treespec_export.checkpoint.reader import Checkpoint
from treespec_export.models.architecture import Architecture, architecture_of
from treespec_export.models.families import FAMILIES
from treespec_export.weights.mapping import PlannedTensor, checked, plan_layers
from treespec_export.weights.writer import last_rows

_CLASSES = ("DFlashDraftModel", "DominoDraftModel", "Qwen3DSparkModel")
_REMEDY = "Use a DFlash, Domino or DSpark drafter without it."
# Keys that would change the arithmetic, with the values that are implemented. The first three mark other layouts.
_IMPLEMENTED: dict[str, tuple[object, ...]] = {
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
    architecture: Architecture
    drafter: BlockDrafter  # `plan_drafter` settles whose embedding and head it uses
    head_tensors: dict[str, tuple[str, list[int], Precision]]  # name -> its source, shape and narrowest encoding


def read_block_layout(file: Config, source: str) -> BlockLayout:
    config = Config({**file.values, **file.section("dflash_config")}, file.origin)
    named = config.get("architectures")
    if named not in ([name] for name in _CLASSES):
        config.refuse("architectures", f"The block drafters are {', '.join(_CLASSES)}.")
    for key, values in _IMPLEMENTED.items():
        if config.get(key) not in (None, *values):
            config.refuse(key, _REMEDY)
    if config.get("use_sliding_window") and config.get("sliding_window") and not config.get("layer_types"):
        config.refuse("use_sliding_window", _REMEDY)
    if config.get("draft_vocab_size") not in (None, config.get("vocab_size")):
        config.refuse("draft_vocab_size", _REMEDY)
    # Its layers are Qwen3's whatever the target, and none may slide.
    backbone = Config({**config.values, "is_causal": None}, config.origin)
    architecture = architecture_of(backbone, replace(FAMILIES["Qwen3ForCausalLM"], slides="never"))
    architecture, shape = replace(architecture, part=DRAFTER, causal=False), architecture.shape

    family: Literal["dflash", "domino", "dspark"] = "domino" if config.get("projector_type") else "dflash"
    family = "dspark" if named == ["Qwen3DSparkModel"] else family
    shifted = family == "dspark" or (family == "domino" and config.flag("shift_label"))
    if config.get("projector_type") and (config.get("projector_type") == "dspark") != (family == "dspark"):
        config.refuse("projector_type", f"It does not go with {named[0]}.")
    for key in ("shift_label", "sample_from_anchor"):  # a wrong alignment would raise no error, and only guess badly
        if config.flag(key, shifted) != shifted:
            config.refuse(key, f"It does not go with a {family} drafter.")
    if (rows := config.count("block_size", 16, least=2)) > MAX_BLOCK_ROWS:
        config.reject("block_size", f"at most {MAX_BLOCK_ROWS}")
    if (mask_token := config.count("mask_token_id", least=0)) >= shape.vocab:
        config.reject("mask_token_id", f"below vocab_size ({shape.vocab})")
    if shape.vocab < CANDIDATES:
        config.reject("vocab_size", f"at least {CANDIDATES}")
    head_tensors = _head_tensors(config, family, shape)
    drafter = BlockDrafter(
        source=source,
        family=family,
        shape=shape,
        taps=_read_taps(config, family, shape.layers),
        rows=rows,
        first_row=0 if shifted else 1,
        mask_token=mask_token,
        correction="none" if not head_tensors else "gru" if family == "domino" else "markov",
        plain_depths=config.count("pure_draft_prefix_len", 0, least=0) if family == "domino" else 0,
        embedding="",
        head="",
        layers=architecture.layer_specs(),
    )
    return BlockLayout(architecture, drafter, head_tensors)


def _read_taps(config: Config, family: str, layers: int) -> list[int]:
    taps: Any = config.get("target_layer_ids")
    if taps is None and family != "dspark":
        if (depth := config.count("num_target_layers")) > 1000:
            config.reject("num_target_layers", "at most 1000")
        taps = (
            [round(1 + index * (depth - 4) / (layers - 1)) for index in range(layers)] if layers > 1 else [depth // 2]
        )
    if not isinstance(taps, list) or not taps or not all(type(tap) is int and tap >= -1 for tap in taps):
        config.reject("target_layer_ids", "a list of the target's layers")
    return taps


def _head_tensors(config: Config, family: str, shape: ModelDims) -> dict[str, tuple[str, list[int], Precision]]:
    if family == "domino":
        state, rank = config.count("gru_hidden_dim"), config.count("emb_dim")
        return {
            "gru_input": ("prefix_gru.weight_ih_l0", [3 * state, shape.hidden], "fp16"),
            "gru_state": ("prefix_gru.weight_hh_l0", [3 * state, state], "fp16"),
            "mix": ("embed_proj.0.weight", [rank, shape.hidden + state], "fp16"),
            "readout": ("embed_proj.2.weight", [shape.vocab, rank], "int8"),
        }
    if family == "dflash" or not (rank := config.count("markov_rank", 0, least=0)):
        return {}
    if config.get("markov_head_type", "vanilla") != "vanilla":
        config.refuse("markov_head_type", "Use a DSpark drafter with the vanilla head.")
    return {
        "markov": ("markov_head.markov_w1.weight", [shape.vocab, rank], "int8"),
        "readout": ("markov_head.markov_w2.weight", [shape.vocab, rank], "int8"),
    }


def require_fit(config: Config, drafter: BlockDrafter, target: ModelDims) -> None:
    def misfit(key: str, found: object, problem: str) -> NoReturn:
        raise TreespecError(
            f"The drafter {drafter.source} does not fit the model: its {key} is {found}, and {problem}. "
            "Use a drafter that was trained for this model."
        )

    if drafter.shape.hidden != target.hidden:
        misfit("hidden_size", drafter.shape.hidden, f"the model's width is {target.hidden}")
    if drafter.shape.vocab != target.vocab:
        misfit("vocab_size", drafter.shape.vocab, f"the model's vocabulary has {target.vocab} rows")
    if (layers := config.count("num_target_layers", target.layers)) != target.layers:
        misfit("num_target_layers", layers, f"the model has {target.layers} layers")
    # DeepSpec defines no tap after the last layer.
    if max(drafter.taps) > (last := target.layers - 1 - (drafter.family == "dspark")):
        misfit("target_layer_ids", drafter.taps, f"the last of the model's layers that it can tap is {last}")


def plan_drafter(
    layout: BlockLayout, checkpoint: Checkpoint, target_plan: list[PlannedTensor]
) -> tuple[BlockDrafter, list[PlannedTensor]]:
    drafter, hidden = layout.drafter, layout.drafter.shape.hidden
    tensors: dict[str, tuple[str, list[int], Precision]] = {
        "fuse": ("fc.weight", [hidden, len(drafter.taps) * hidden], "int8"),  # its inputs have large outliers
        "context_norm": ("hidden_norm.weight", [hidden], "fp32"),
        **layout.head_tensors,
    }
    for name, source in _OWN_TABLES.items():
        if source in checkpoint.tensors:
            tensors[name] = (source, [drafter.shape.vocab, hidden], "int8")
    plan = plan_layers(layout.architecture, checkpoint, "") + [
        PlannedTensor(DRAFTER + name, checkpoint, {source: shape}, narrowest)
        for name, (source, shape, narrowest) in tensors.items()
    ]
    # Calibration does the work of DSpark's confidence head.
    checked(plan, checkpoint, "confidence_head.")

    targets, tables = {tensor.name: tensor for tensor in target_plan}, {}
    for name, source in _OWN_TABLES.items():
        shared = targets.get(name, targets["head"])
        is_own = name in tensors and not checkpoint.are_equal(source, shared.checkpoint, *shared.sources)
        tables[name] = DRAFTER + name if is_own else shared.name
    copies = {DRAFTER + name for name in _OWN_TABLES} - set(tables.values())
    drafter = replace(drafter, embedding=tables["embedding"], head=tables["head"])
    return drafter, [tensor for tensor in plan if tensor.name not in copies]


def context_views(drafter: BlockDrafter, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Each layer's `kv`: the part of its `qkv` that the taps go through."""
    rows = 2 * drafter.shape.kv_heads * drafter.shape.head_dim
    stacked = (name for name in tensors if name.startswith(DRAFTER) and ".qkv" in name)
    return {name.replace(".qkv", ".kv"): last_rows(tensors[name], rows) for name in stacked}
