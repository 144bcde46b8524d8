"""The tensors that Gemma 4's assistant adds to a bundle."""

from dataclasses import replace

from treespec.bundle.schema import DRAFTER, Manifest, MtpHead
from treespec.core.layers import LayerSpec
from treespec_export.checkpoint.reader import Checkpoint
from treespec_export.models.assistant_config import AssistantLayout
from treespec_export.weights.draft_vocabulary import ReorderedRows, plan_token_ids
from treespec_export.weights.layer_tensors import plan_layers
from treespec_export.weights.mapping import check_plan
from treespec_export.weights.planned import PlannedTensor

_TABLE, _HEAD = "model.embed_tokens.weight", "lm_head.weight"  # the table is only ever read as the tied head
_CLUSTERS = "masked_embedding."


def plan_assistant(
    layout: AssistantLayout, checkpoint: Checkpoint, target: Manifest
) -> tuple[MtpHead, list[PlannedTensor]]:
    """Return the assistant's record for the manifest, and the tensors that it adds to the bundle."""
    assert target.layers
    architecture = layout.connect(target.shape, target.layers)
    hidden, vocab, outer = architecture.shape.hidden, architecture.shape.vocab, layout.target_hidden
    source = _TABLE if architecture.tied and _HEAD not in checkpoint.tensors else _HEAD
    head = PlannedTensor(f"{DRAFTER}head", checkpoint, {source: [vocab, hidden]}, "int8")
    plan = [
        *plan_layers(architecture, checkpoint, "model."),
        PlannedTensor(f"{DRAFTER}fuse", checkpoint, {"pre_projection.weight": [hidden, 2 * outer]}, "int8"),
        PlannedTensor(f"{DRAFTER}post_projection", checkpoint, {"post_projection.weight": [outer, hidden]}, "int8"),
    ]
    if layout.clusters:
        centroids = {f"{_CLUSTERS}centroids.weight": [layout.clusters, hidden]}
        plan.append(PlannedTensor(f"{DRAFTER}centroids", checkpoint, centroids, "fp32"))
    check_plan([*plan, head], checkpoint, _TABLE, _CLUSTERS)
    if layout.clusters:  # a cluster's rows are stored together
        order = plan_token_ids(checkpoint, f"{_CLUSTERS}token_ordering", vocab, vocab)
        head = ReorderedRows(head.name, checkpoint, head.sources, head.min_precision, order=order.ids)
        plan.append(order)
    record = MtpHead(
        shape=architecture.shape,
        layers=list(map(_with_committed_keys, architecture.layer_specs())),
        family="assistant",
        source=layout.source,
        head=head.name,
        top_clusters=layout.top_clusters,
    )
    return record, [*plan, head]


def _with_committed_keys(layer: LayerSpec) -> LayerSpec:
    assert layer.attention
    return replace(layer, attention=replace(layer.attention, committed_only=True))
