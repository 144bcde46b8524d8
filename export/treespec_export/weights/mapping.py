"""Mapping a checkpoint's tensors to the bundle's. Every tensor on either side is accounted for."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from treespec.bundle.schema import PER_LAYER_EMBEDDING, Precision
from treespec.errors import TreespecError
from treespec_export.checkpoint.reader import FLOAT_TYPES, Checkpoint
from treespec_export.checkpoint.tensor_names import ENCODER_PREFIXES, MTP_PREFIX
from treespec_export.models.architecture import Architecture
from treespec_export.weights.encodings import rounding_for
from treespec_export.weights.layer_tensors import plan_layers
from treespec_export.weights.planned import PlannedTensor

# Each prefix that the text model's tensors may have, and the output head's name with it.
_LAYOUTS = {
    "model.": "lm_head.weight",
    "": "lm_head.weight",  # a model that was saved without its head, as AutoModel loads it
    "language_model.model.": "language_model.lm_head.weight",  # this and the rest are multimodal
    "language_model.": "lm_head.weight",
    "model.language_model.": "lm_head.weight",
}
# Parts of the names of tensors that do not affect the logits: buffers that follow from the config, TransformerEngine's
# bookkeeping, and the value head of TRL's PPO.
_UNUSED = ("rotary_emb.", "position_ids", "._extra_state", "v_head.")
_QUANTIZED_SUFFIXES = (
    ".qweight",
    ".weight_packed",
    ".weight_scale",
    ".weight_scale_inv",
    ".scales",
    ".absmax",
    ".SCB",
    "_proj_scales",
)


def plan_tensors(
    architecture: Architecture, checkpoint: Checkpoint, precision: Precision | None
) -> list[PlannedTensor]:
    """List the bundle's tensors for a model, checked against the checkpoint.

    A model with tied weights gets a `head` but no `embedding`.
    """
    dims = architecture.shape
    prefix = next((each for each in _LAYOUTS if f"{each}norm.weight" in checkpoint.tensors), "model.")
    embedding, head = architecture.family.checkpoint_name(f"{prefix}embed_tokens.weight"), _LAYOUTS[prefix]
    ignored = ENCODER_PREFIXES * ("language_model" in prefix) + (MTP_PREFIX,) * architecture.family.mtp
    ignored += tuple(_list_shared_kv_modules(architecture))

    def plan_table(name: str, source: str) -> PlannedTensor:
        # The embedding and the output head get at least int8, because their errors reach the logits directly.
        return PlannedTensor(name, checkpoint, {source: [dims.vocab, dims.hidden]}, "int8")

    plan = plan_layers(architecture, checkpoint, prefix)
    if precision in ("int4", None):
        is_rounded = rounding_for(checkpoint, precision) == "int4"
        plan = _store_values_apart(plan, architecture, checkpoint, is_rounded)
        if is_rounded:  # these small matrices bring each layer its embedding, and int8 adds 1% to the bytes of a pass
            plan = [replace(each, min_precision="int8") if ".per_layer_" in each.name else each for each in plan]
    plan += _plan_per_layer_inputs(architecture, checkpoint, prefix)
    untied = [plan_table("embedding", embedding), plan_table("head", head)]
    present = [name for name in (embedding, head) if name in checkpoint.tensors]
    if architecture.tied and len(present) < 2:
        return check_plan([*plan, plan_table("head", (present or [embedding])[0])], checkpoint, *ignored)
    if present == [embedding]:
        raise TreespecError(
            f"{checkpoint.folder} has no {head}, and its config.json does not set tie_word_embeddings. "
            "Set it to true if the model shares its embedding with its head."
        )
    check_plan(plan + untied, checkpoint, *ignored)
    # If the config ties the head but the stored head differs from the embedding, use the stored one, like transformers.
    return plan + (untied[1:] if architecture.tied and checkpoint.are_equal(embedding, checkpoint, head) else untied)


def _list_shared_kv_modules(architecture: Architecture) -> list[str]:
    """Return the modules that layers with only queries do not use. Checkpoints may still hold them."""
    shared = (index for index, layer in enumerate(architecture.layer_configs) if layer.kv_source is not None)
    return [
        f"layers.{index}.self_attn.{name}." for index in shared for name in ("k_proj", "v_proj", "k_norm", "v_norm")
    ]


def _plan_per_layer_inputs(architecture: Architecture, checkpoint: Checkpoint, prefix: str) -> list[PlannedTensor]:
    dims = architecture.shape
    if not (width := dims.per_layer_width):
        return []
    tensors = {
        PER_LAYER_EMBEDDING: ("embed_tokens_per_layer", [dims.vocab, dims.layers * width]),
        "per_layer_projection": ("per_layer_model_projection", [dims.layers * width, dims.hidden]),
        "per_layer_norm": ("per_layer_projection_norm", [width]),
    }
    return [
        PlannedTensor(name, checkpoint, {f"{prefix}{module}.weight": shape}, "int8")
        for name, (module, shape) in tensors.items()
    ]


def _store_values_apart(
    plan: list[PlannedTensor], architecture: Architecture, checkpoint: Checkpoint, is_rounded: bool
) -> list[PlannedTensor]:
    """Split each `qkv` whose value matrix needs an encoding of its own, and its bias, into `qk` and `v`.

    Rounded to int4, the value matrices would cause a quarter or more of the error, though they are a few percent of the
    weights. So they become int8. In a checkpoint that keeps its integers, they are apart only if their format differs.
    Where one matrix gives both the keys and the values, its two copies stay equal, so the parts are `q` and `kv`.
    """
    width = architecture.shape.kv_heads * architecture.shape.head_dim
    formats = {name: tensor.block_format for name, tensor in checkpoint.tensors.items()}
    apart = {
        tensor.name
        for tensor in plan
        if tensor.name.endswith(".qkv") and (is_rounded or len(set(map(formats.get, tensor.sources))) > 1)
    }
    k_eq_v = {f"layers.{index}.qkv" for index, layer in enumerate(architecture.layer_configs) if layer.k_eq_v}

    def split(tensor: PlannedTensor) -> list[PlannedTensor]:
        if (name := tensor.name.removesuffix(".bias")) not in apart:
            return [tensor]
        parts = (".q", ".kv") if name in k_eq_v else (".qk", ".v")
        first, last = (replace(tensor, name=tensor.name.replace(".qkv", part)) for part in parts)
        return _share_out_rows(first, replace(last, min_precision="int8" if is_rounded else "int4"), width)

    return [part for tensor in plan for part in split(tensor)]


def _share_out_rows(first: PlannedTensor, last: PlannedTensor, width: int) -> list[PlannedTensor]:
    """Of two copies of a tensor, leave `last` the last source, or the last `width` rows of the only one."""
    *others, values = first.sources.items()
    if others:
        return [replace(first, sources=dict(others)), replace(last, sources=dict([values]))]
    rows = range(first.shape[0])
    return [replace(first, rows={values[0]: [rows[:-width]]}), replace(last, rows={values[0]: [rows[-width:]]})]


def check_plan(
    plan: list[PlannedTensor], checkpoint: Checkpoint, *ignored: str, among: Collection[str] | None = None
) -> list[PlannedTensor]:
    """Return the plan, after checking that it uses exactly the checkpoint's tensors and expects their shapes.

    The checkpoint may have further tensors if their names contain one of the `ignored` strings, or are not `among`
    those to check.
    """
    expected = {name: shape for tensor in plan for name, shape in tensor.sources.items()}
    remedy = "Check that config.json and the weights belong to the same model."
    if Path(checkpoint.folder).is_file():
        remedy = "Use another GGUF file of this model."
    names = [
        name
        for name in checkpoint.tensors
        if (among is None or name in among) and not any(part in name for part in ignored)
    ]
    for name in names:
        if name.endswith(_QUANTIZED_SUFFIXES):
            raise TreespecError(
                f"{checkpoint.folder} holds {name}, so it is quantised, but its config.json does not say how. "
                "Restore the config's quantization_config, or export the original checkpoint."
            )
        if ".lora_A." in name:
            raise TreespecError(
                f"{checkpoint.folder} holds {name}, so it was saved with a LoRA that had not been merged. "
                "Save either the adapter alone, or the result of PEFT's merge_and_unload."
            )
    if missing := [name for name in expected if name not in checkpoint.tensors]:
        raise TreespecError(f"{checkpoint.folder} lacks {_format_names(missing)}. {remedy}")
    unused = (name for name in names if name not in expected and name not in checkpoint.optional)
    if extra := [name for name in unused if not any(part in name for part in _UNUSED)]:
        raise TreespecError(
            f"{checkpoint.folder} holds {_format_names(extra)}, which its architecture does not use. {remedy}"
        )
    for name, shape in expected.items():
        found = checkpoint.tensors[name]
        if found.dtype not in FLOAT_TYPES and found.bits is None:
            raise TreespecError(f"{name} is stored as {found.dtype}. Export a checkpoint in F32, F16 or BF16.")
        if found.shape != shape:
            raise TreespecError(f"{name} has the shape {found.shape}, where config.json implies {shape}. {remedy}")
    return plan


def _format_names(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
