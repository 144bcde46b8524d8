"""Mapping a checkpoint's tensors to the bundle's. Every tensor on either side is accounted for."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from treespec.bundle.schema import Precision
from treespec.errors import TreespecError
from treespec.utils.arrays import Floats
from treespec_export.checkpoint.reader import FLOAT_TYPES, VISION_PREFIXES, Checkpoint
from treespec_export.models.architecture import Architecture
from treespec_export.quantization.rtn import block_for
from treespec_export.weights.expert_tensors import ExpertMatrices

# Each prefix that the text model's tensors may have, and the output head's name with it.
_LAYOUTS = {
    "model.": "lm_head.weight",
    "": "lm_head.weight",  # a model that was saved without its head, as AutoModel loads it
    "language_model.model.": "language_model.lm_head.weight",  # this and the next are multimodal
    "model.language_model.": "lm_head.weight",
}
# Parts of the names of tensors that do not affect the logits: buffers that follow from the config, TransformerEngine's
# bookkeeping, and the value head of TRL's PPO.
_UNUSED = ("rotary_emb.", "position_ids", "._extra_state", "v_head.")
_QUANTIZED_SUFFIXES = (".qweight", ".weight_packed", ".weight_scale", ".weight_scale_inv", ".scales", ".absmax", ".SCB")


@dataclass(frozen=True)
class PlannedTensor:
    """A tensor of the bundle, and the checkpoint's tensors whose rows are stacked to make it."""

    name: str
    checkpoint: Checkpoint
    sources: dict[str, list[int]]  # name in the checkpoint -> shape
    min_precision: Precision = "int4"  # used instead of the export's precision if that is lower
    rows: range | None = None  # set if the tensor is only these rows of a single source
    offset: float = 0.0  # added to every element
    experts: ExpertMatrices | None = None  # if set, it arranges the sources, instead of plain stacking

    @property
    def shape(self) -> list[int]:
        if self.experts:
            return self.experts.shape
        shapes = list(self.sources.values())
        return [len(self.rows) if self.rows else sum(shape[0] for shape in shapes), *shapes[0][1:]]

    def slices(self) -> Iterator[Floats]:
        """Yield the tensor in float32, a few whole rows at a time."""
        if self.experts:
            yield from self.experts.slices()
            return
        for source in self.sources:
            for values in self.checkpoint.slices(source, self.rows):
                yield values + self.offset if self.offset else values

    def split_into_sources(self, values: Floats) -> dict[str, Floats]:
        """Undo `slices`: return each source's part of the whole tensor, or just the part in `rows` if that is set."""
        if self.experts:
            return self.experts.split_into_sources(values)
        starts = np.cumsum([shape[0] for shape in self.sources.values()])[:-1]
        return dict(zip(self.sources, np.split(values - self.offset if self.offset else values, starts), strict=True))


def plan_tensors(architecture: Architecture, checkpoint: Checkpoint, precision: Precision) -> list[PlannedTensor]:
    """List the bundle's tensors for a model, checked against the checkpoint.

    A model with tied weights gets a `head` but no `embedding`.
    """
    dims = architecture.shape
    prefix = next((each for each in _LAYOUTS if f"{each}norm.weight" in checkpoint.tensors), "model.")
    embedding, head = architecture.family.checkpoint_name(f"{prefix}embed_tokens.weight"), _LAYOUTS[prefix]
    ignored = VISION_PREFIXES * ("language_model" in prefix)

    def plan_table(name: str, source: str) -> PlannedTensor:
        # The embedding and the output head get at least int8, because their errors reach the logits directly.
        return PlannedTensor(name, checkpoint, {source: [dims.vocab, dims.hidden]}, "int8")

    plan = plan_layers(architecture, checkpoint, prefix) + list(_plan_experts(architecture, checkpoint, prefix))
    if precision == "int4":
        plan = [part for tensor in plan for part in _split_off_values(tensor, dims.kv_heads * dims.head_dim)]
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


def _split_off_values(tensor: PlannedTensor, width: int) -> list[PlannedTensor]:
    """Split a `qkv` tensor into `qk` and `v`, so that `v` can be int8. Return any other tensor as it is.

    The value matrices are a few percent of the weights, and would cause a quarter or more of int4's error.
    """
    if ".qkv" not in tensor.name:
        return [tensor]
    first = replace(tensor, name=tensor.name.replace(".qkv", ".qk"))
    last = replace(tensor, name=tensor.name.replace(".qkv", ".v"), min_precision="int8")
    *others, values = tensor.sources.items()
    if others:
        return [replace(first, sources=dict(others)), replace(last, sources=dict([values]))]
    rows = range(tensor.shape[0])
    return [replace(first, rows=rows[:-width]), replace(last, rows=rows[-width:])]


def plan_layers(architecture: Architecture, checkpoint: Checkpoint, prefix: str) -> list[PlannedTensor]:
    """List the layers' tensors, without experts, and the final norm. `prefix` starts their checkpoint names."""
    plan = {
        f"layers.{layer}.{name}": sources
        for layer in range(architecture.shape.layers)
        for name, sources in _layer_sources(architecture, layer, f"{prefix}layers.{layer}").items()
    }
    plan["final_norm"] = {f"{prefix}norm.weight": [architecture.shape.hidden]}
    family, width = architecture.family, architecture.shape.intermediate
    halves = {"gate": range(width), "up": range(width, 2 * width)} if "gate_up" in family.fused else {}
    return [
        PlannedTensor(
            architecture.part + name,
            checkpoint,
            {family.checkpoint_name(source): shape for source, shape in sources.items()},
            rows=halves.get(name.rpartition(".")[2]),
            offset=family.norm_offset if name.endswith("_norm") else 0.0,
        )
        for name, sources in plan.items()
    ]


def _plan_experts(architecture: Architecture, checkpoint: Checkpoint, prefix: str) -> Iterator[PlannedTensor]:
    experts, routing, hidden = architecture.shape.experts, architecture.routing, architecture.shape.hidden
    if not (experts and routing):
        return
    for layer in sorted(routing.layers):
        name, mlp = f"layers.{layer}", f"{prefix}layers.{layer}.mlp"
        yield PlannedTensor(f"{name}.router", checkpoint, {f"{mlp}.gate.weight": [experts.count, hidden]}, "fp32")
        if routing.sigmoid:
            yield PlannedTensor(f"{name}.expert_bias", checkpoint, {f"{mlp}.gate.expert_bias": [experts.count]})
        min_precision: Precision = "int4" if block_for(hidden) else "fp32"  # both matrices are quantized, or neither
        for kind in ("gate_up", "down"):
            stack = ExpertMatrices(
                checkpoint, f"{mlp}.experts", kind == "down", experts, hidden, routing.unpadded_width
            )
            yield PlannedTensor(f"{name}.experts.{kind}", checkpoint, stack.sources, min_precision, experts=stack)


def _layer_sources(architecture: Architecture, layer: int, prefix: str) -> dict[str, dict[str, list[int]]]:
    """Return, for each of a layer's tensors, the names and shapes of its sources in Llama's convention."""
    dims = architecture.shape
    queries, keys = dims.heads * dims.head_dim, dims.kv_heads * dims.head_dim
    norms = {
        "attention_norm": ("input_layernorm", dims.hidden),
        "mlp_norm": ("post_attention_layernorm", dims.hidden),
    }
    if architecture.family.post_norms:
        norms |= {
            "after_attention_norm": ("post_attention_layernorm", dims.hidden),
            "mlp_norm": ("pre_feedforward_layernorm", dims.hidden),
            "after_mlp_norm": ("post_feedforward_layernorm", dims.hidden),
        }
    if architecture.family.qk_norm:
        norms |= {"q_norm": ("self_attn.q_norm", dims.head_dim), "k_norm": ("self_attn.k_norm", dims.head_dim)}
    # For each matrix: its number of inputs, and the number of outputs of each checkpoint tensor that is stacked in it.
    matrices = {
        "qkv": (dims.hidden, {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}),
        "attention_out": (queries, {"self_attn.o_proj": dims.hidden}),
    }
    mlp, width = "mlp", dims.intermediate
    if dims.experts and architecture.has_experts(layer):
        mlp, width = "mlp.shared_experts", dims.experts.shared
    if width:
        matrices |= {name: (dims.hidden, {f"{mlp}.{name}_proj": width}) for name in ("gate", "up")}
        matrices["down"] = (width, {f"{mlp}.down_proj": dims.hidden})
    if "qkv" in architecture.family.fused:
        matrices["qkv"] = (dims.hidden, {"self_attn.qkv_proj": queries + 2 * keys})
    if "gate_up" in architecture.family.fused:
        matrices["gate"] = matrices["up"] = (dims.hidden, {"mlp.gate_up_proj": 2 * dims.intermediate})
    plan = {name: {f"{prefix}.{source}.weight": [size]} for name, (source, size) in norms.items()}
    for name, (inputs, parts) in matrices.items():
        plan[name] = {f"{prefix}.{part}.weight": [outputs, inputs] for part, outputs in parts.items()}
        if name in architecture.biased:
            plan[f"{name}.bias"] = {f"{prefix}.{part}.bias": [outputs] for part, outputs in parts.items()}
    return plan


def check_plan(plan: list[PlannedTensor], checkpoint: Checkpoint, *ignored: str) -> list[PlannedTensor]:
    """Return the plan, after checking that it uses exactly the checkpoint's tensors and expects their shapes.

    The checkpoint may have further tensors if their names contain one of the `ignored` strings.
    """
    expected = {name: shape for tensor in plan for name, shape in tensor.sources.items()}
    remedy = "Check that config.json and the weights belong to the same model."
    for name in checkpoint.tensors:
        if name.endswith(_QUANTIZED_SUFFIXES):
            raise TreespecError(
                f"{checkpoint.folder} holds {name}, so it is quantised. Export the original checkpoint."
            )
        if ".lora_A." in name:
            raise TreespecError(
                f"{checkpoint.folder} holds {name}, so it was saved with a LoRA that had not been merged. "
                "Save either the adapter alone, or the result of PEFT's merge_and_unload."
            )
    if missing := [name for name in expected if name not in checkpoint.tensors]:
        raise TreespecError(f"{checkpoint.folder} lacks {_format_names(missing)}. {remedy}")
    unused = (name for name in checkpoint.tensors if name not in expected)
    if extra := [name for name in unused if not any(part in name for part in (*_UNUSED, *ignored))]:
        raise TreespecError(
            f"{checkpoint.folder} holds {_format_names(extra)}, which its architecture does not use. {remedy}"
        )
    for name, shape in expected.items():
        found = checkpoint.tensors[name]
        if found.dtype not in FLOAT_TYPES:
            raise TreespecError(f"{name} is stored as {found.dtype}. Export a checkpoint in F32, F16 or BF16.")
        if found.shape != shape:
            raise TreespecError(f"{name} has the shape {found.shape}, where config.json implies {shape}. {remedy}")
    return plan


def _format_names(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
