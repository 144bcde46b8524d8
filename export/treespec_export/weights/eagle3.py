"""The tensors that an EAGLE-3 drafter's checkpoint adds to a bundle."""

from dataclasses import replace

from treespec.bundle.schema import DRAFTER, Manifest, MtpHead, Precision
from treespec_export.checkpoint.reader import Checkpoint
from treespec_export.models.eagle3_config import Eagle3Layout
from treespec_export.weights.draft_vocabulary import VOCABULARY_MAPS, plan_reduced_vocabulary
from treespec_export.weights.layer_tensors import plan_layers
from treespec_export.weights.mapping import check_plan
from treespec_export.weights.planned import PlannedTensor

_OLD_TAP_NORMS = ("aux_norm_low", "aux_norm_mid", "aux_norm_high")


def plan_eagle3(
    layout: Eagle3Layout, checkpoint: Checkpoint, target: Manifest, target_plan: list[PlannedTensor]
) -> tuple[MtpHead, list[PlannedTensor]]:
    """Return the drafter's record for the manifest, and the tensors that it adds to the bundle.

    The drafter shares the target model's embedding and output head, unless it has different ones of its own. Gemma's
    embeddings are then scaled, though the drafter has learned the plain rows, but its first step is to normalize them.
    """
    dims, taps = layout.architecture.shape, layout.taps(target.shape)
    prefix = "model." if "model.fc.weight" in checkpoint.tensors else ""
    layer = prefix + ("midlayer." if f"{prefix}midlayer.hidden_norm.weight" in checkpoint.tensors else "layers.0.")
    # In the authors' layout, only the tensors show whether the queries and keys have norms.
    qk_norm = layout.architecture.family.qk_norm or f"{layer}self_attn.q_norm.weight" in checkpoint.tensors
    family = replace(layout.architecture.family, qk_norm=qk_norm, tensor_renames={f"{prefix}layers.0.": layer})
    architecture = replace(layout.architecture, family=family)

    def tensor(name: str, module: str, shape: list[int], min_precision: Precision = "int8") -> PlannedTensor:
        return PlannedTensor(DRAFTER + name, checkpoint, {f"{module}.weight": shape}, min_precision)

    def is_needed(own: PlannedTensor, shared: str, is_shareable: bool) -> bool:
        (source,), other = own.sources, next(each for each in target_plan if each.name == shared)
        if not is_shareable or source not in checkpoint.tensors:
            return not is_shareable
        return not checkpoint.are_equal(source, other.checkpoint, *other.sources)

    plan = [_widen(each) for each in plan_layers(architecture, checkpoint, prefix)]
    plan.append(tensor("fuse", f"{prefix}fc", [dims.hidden, len(taps) * layout.target_hidden]))
    plan.append(tensor("hidden_norm", f"{layer}hidden_norm", [dims.hidden]))
    if layout.norms_all_taps:
        plan.append(tensor("taps_norm", f"{prefix}input_norm", [len(taps) * layout.target_hidden]))
    if layout.norms_each_tap:
        is_old = len(taps) == 3 and f"{prefix}{_OLD_TAP_NORMS[0]}.weight" in checkpoint.tensors
        modules = _OLD_TAP_NORMS if is_old else [f"fc_norm.{index}" for index in range(len(taps))]
        plan += [tensor(f"tap_norm.{at}", prefix + each, [layout.target_hidden]) for at, each in enumerate(modules)]

    embedding = tensor("embedding", f"{prefix}embed_tokens", [dims.vocab, dims.hidden])
    head = tensor("head", "lm_head", [layout.draft_vocab, dims.hidden])
    is_as_wide, is_whole = dims.hidden == layout.target_hidden, layout.draft_vocab == dims.vocab
    present = [table for table in (embedding, head) if table.sources.keys() <= checkpoint.tensors.keys()]
    owns_embedding = is_needed(embedding, target.embedding, is_as_wide)
    owns_head = is_needed(head, "head", is_as_wide and is_whole and not architecture.tied)
    plan += [embedding] * owns_embedding + [head] * owns_head
    check_plan(plan + present, checkpoint, *VOCABULARY_MAPS, "verifier_")

    (spec,) = architecture.layer_specs()
    assert spec.attention
    attention = replace(spec.attention, skips_first=True, window_from_root=bool(spec.attention.window))
    record = MtpHead(
        shape=replace(dims, vocab=layout.draft_vocab),
        layers=[replace(spec, attention=attention)],
        family="eagle3",
        source=layout.source,
        embedding=embedding.name if owns_embedding else None,
        head=head.name if owns_head else "head",
        taps=taps,
        norms_residual=layout.norms_residual,
        norms_output=layout.norms_output,
    )
    return record, [*plan, *plan_reduced_vocabulary(checkpoint, layout.draft_vocab, dims.vocab)]


def _widen(tensor: PlannedTensor) -> PlannedTensor:
    """Give `qkv` twice the inputs: a token's embedding, and then its parent's hidden state."""
    if not tensor.name.endswith(".qkv"):
        return tensor
    return replace(tensor, sources={name: [rows, 2 * inputs] for name, (rows, inputs) in tensor.sources.items()})
