"""Which of a checkpoint's tensors make each of the bundle's. Every tensor on either side is accounted for."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from treespec.bundle.manifest import Precision
from treespec.errors import TreespecError
from treespec.utils.arrays import Floats
from treespec_export.checkpoint.reader import Checkpoint
from treespec_export.models.architecture import Architecture
from treespec_export.quantization.rtn import block_for
from treespec_export.weights.expert_tensors import ExpertMatrices

# What the names of the text model's tensors begin with, and the name of its head. A multimodal model has two layouts.
_LAYOUTS = {
    "model.": "lm_head.weight",
    "language_model.model.": "language_model.lm_head.weight",
    "model.language_model.": "lm_head.weight",
}
_FOR_IMAGES = ("vision_tower.", "multi_modal_projector.")
_DERIVED = "rotary_emb.inv_freq"  # older checkpoints store it, but it follows from the config


@dataclass(frozen=True)
class PlannedTensor:
    """Its sources, stacked row after row. A model with tied weights has a `head` but no `embedding`."""

    name: str
    checkpoint: Checkpoint
    sources: dict[str, list[int]]  # name in the checkpoint -> shape
    narrowest: Precision = "int4"
    rows: range | None = None  # of its one source, if it is a part of that
    offset: float = 0.0  # added to each number
    experts: ExpertMatrices | None = None  # which arranges the sources in its own way

    @property
    def shape(self) -> list[int]:
        if self.experts:
            return self.experts.shape
        shapes = list(self.sources.values())
        return [len(self.rows) if self.rows else sum(shape[0] for shape in shapes), *shapes[0][1:]]

    def slices(self) -> Iterator[Floats]:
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
    shape = architecture.shape
    prefix = next((each for each in _LAYOUTS if f"{each}norm.weight" in checkpoint.tensors), "model.")
    embedding, head = architecture.family.own_name(f"{prefix}embed_tokens.weight"), _LAYOUTS[prefix]
    ignored = _FOR_IMAGES * (prefix != "model.")

    def table(name: str, source: str) -> PlannedTensor:
        # An error in these reaches the logits undamped.
        return PlannedTensor(name, checkpoint, {source: [shape.vocab, shape.hidden]}, "int8")

    plan = plan_layers(architecture, checkpoint, prefix) + list(_plan_experts(architecture, checkpoint, prefix))
    if precision == "int4":
        plan = [part for tensor in plan for part in _with_values_apart(tensor, shape.kv_heads * shape.head_dim)]
    untied = [table("embedding", embedding), table("head", head)]
    present = [name for name in (embedding, head) if name in checkpoint.tensors]
    if architecture.tied and len(present) < 2:
        return checked([*plan, table("head", (present or [embedding])[0])], checkpoint, *ignored)
    if present == [embedding]:
        raise TreespecError(
            f"{checkpoint.folder} has no {head}, and its config.json does not set tie_word_embeddings. "
            "Set it to true if the model shares its embedding with its head."
        )
    checked(plan + untied, checkpoint, *ignored)
    # Like transformers, believe a stored head that differs over a config that ties it.
    return plan + (untied[1:] if architecture.tied and checkpoint.are_equal(embedding, checkpoint, head) else untied)


def _with_values_apart(tensor: PlannedTensor, width: int) -> list[PlannedTensor]:
    """The value matrices are a few percent of the weights, and would make a quarter or more of int4's error."""
    if ".qkv" not in tensor.name:
        return [tensor]
    first = replace(tensor, name=tensor.name.replace(".qkv", ".qk"))
    last = replace(tensor, name=tensor.name.replace(".qkv", ".v"), narrowest="int8")
    *others, values = tensor.sources.items()
    if others:
        return [replace(first, sources=dict(others)), replace(last, sources=dict([values]))]
    rows = range(tensor.shape[0])
    return [replace(first, rows=rows[:-width]), replace(last, rows=rows[-width:])]


def plan_layers(architecture: Architecture, checkpoint: Checkpoint, prefix: str) -> list[PlannedTensor]:
    """With the final norm. `prefix` begins their names in the checkpoint."""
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
            {family.own_name(source): shape for source, shape in sources.items()},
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
        narrowest: Precision = "int4" if block_for(hidden) else "fp32"  # both matrices are quantised, or neither
        for kind in ("gate_up", "down"):
            stack = ExpertMatrices(
                checkpoint, f"{mlp}.experts", kind == "down", experts, hidden, routing.unpadded_width
            )
            yield PlannedTensor(f"{name}.experts.{kind}", checkpoint, stack.sources, narrowest, experts=stack)


def _layer_sources(architecture: Architecture, layer: int, prefix: str) -> dict[str, dict[str, list[int]]]:
    shape = architecture.shape
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    norms = {
        "attention_norm": ("input_layernorm", shape.hidden),
        "mlp_norm": ("post_attention_layernorm", shape.hidden),
    }
    if architecture.family.post_norms:
        norms |= {
            "after_attention_norm": ("post_attention_layernorm", shape.hidden),
            "mlp_norm": ("pre_feedforward_layernorm", shape.hidden),
            "after_mlp_norm": ("post_feedforward_layernorm", shape.hidden),
        }
    if architecture.family.qk_norm:
        norms |= {"q_norm": ("self_attn.q_norm", shape.head_dim), "k_norm": ("self_attn.k_norm", shape.head_dim)}
    # Each matrix's inputs, and the outputs of its parts.
    matrices = {
        "qkv": (shape.hidden, {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}),
        "attention_out": (queries, {"self_attn.o_proj": shape.hidden}),
    }
    mlp, width = "mlp", shape.intermediate
    if shape.experts and architecture.has_experts(layer):
        mlp, width = "mlp.shared_experts", shape.experts.shared
    if width:
        matrices |= {name: (shape.hidden, {f"{mlp}.{name}_proj": width}) for name in ("gate", "up")}
        matrices["down"] = (width, {f"{mlp}.down_proj": shape.hidden})
    if "qkv" in architecture.family.fused:
        matrices["qkv"] = (shape.hidden, {"self_attn.qkv_proj": queries + 2 * keys})
    if "gate_up" in architecture.family.fused:
        matrices["gate"] = matrices["up"] = (shape.hidden, {"mlp.gate_up_proj": 2 * shape.intermediate})
    plan = {name: {f"{prefix}.{source}.weight": [size]} for name, (source, size) in norms.items()}
    for name, (inputs, parts) in matrices.items():
        plan[name] = {f"{prefix}.{part}.weight": [outputs, inputs] for part, outputs in parts.items()}
        if name in architecture.biased:
            plan[f"{name}.bias"] = {f"{prefix}.{part}.bias": [outputs] for part, outputs in parts.items()}
    return plan


def checked(plan: list[PlannedTensor], checkpoint: Checkpoint, *ignored: str) -> list[PlannedTensor]:
    expected = {name: shape for tensor in plan for name, shape in tensor.sources.items()}
    remedy = "Check that config.json and the weights belong to the same model."
    if missing := [name for name in expected if name not in checkpoint.tensors]:
        raise TreespecError(f"{checkpoint.folder} lacks {_listed(missing)}. {remedy}")
    unused = (name for name in checkpoint.tensors if name not in expected)
    if extra := [name for name in unused if not any(part in name for part in (_DERIVED, *ignored))]:
        raise TreespecError(
            f"{checkpoint.folder} holds {_listed(extra)}, which its architecture does not use. {remedy}"
        )
    for name, shape in expected.items():
        found = checkpoint.tensors[name]
        if found.dtype not in ("F32", "F16", "BF16"):
            raise TreespecError(f"{name} is stored as {found.dtype}. Export a checkpoint in F32, F16 or BF16.")
        if found.shape != shape:
            raise TreespecError(f"{name} has the shape {found.shape}, where config.json implies {shape}. {remedy}")
    return plan


def _listed(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
