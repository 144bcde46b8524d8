"""Reading the multi-token prediction head that a checkpoint holds beside its model."""

import logging
from dataclasses import replace

from treespec.bundle.schema import DRAFTER, MtpHead
from treespec.errors import TreespecError
from treespec_export.checkpoint.reader import Checkpoint
from treespec_export.checkpoint.tensor_names import MTP_PREFIX, is_mtp
from treespec_export.models.architecture import Architecture
from treespec_export.weights.layer_tensors import plan_layers
from treespec_export.weights.mapping import check_plan
from treespec_export.weights.planned import PlannedTensor, require_readable

_LEFT_OUT = "The model's MTP head is left out, which only costs speed. %s"

logger = logging.getLogger("treespec.export")


def describe_mtp_head(model: Architecture) -> MtpHead:
    """Return the manifest's record of the model's head."""
    head = _head_architecture(model)
    (layer,) = head.layer_specs()
    assert layer.attention
    return MtpHead(head.shape, [replace(layer, attention=replace(layer.attention, skips_first=True))])


def plan_mtp_head(model: Architecture, checkpoint: Checkpoint) -> list[PlannedTensor]:
    """List the head's tensors, or none if there is no usable head. A faulty head costs only a notice."""
    names = set(filter(is_mtp, checkpoint.tensors))
    if not names:
        return []
    prefix, hidden = min(names).partition(MTP_PREFIX)[0] + MTP_PREFIX, model.shape.hidden
    head = _head_architecture(model)
    plan = [PlannedTensor(f"{DRAFTER}fuse", checkpoint, {f"{prefix}fc.weight": [hidden, 2 * hidden]}, "int8")]
    for kind in ("embedding", "hidden"):
        source = {f"{prefix}pre_fc_norm_{kind}.weight": [hidden]}
        plan.append(PlannedTensor(f"{DRAFTER}{kind}_norm", checkpoint, source, offset=model.family.norm_offset))
    plan += plan_layers(head, checkpoint, prefix)
    try:
        if model.mtp_refusal:
            raise TreespecError(model.mtp_refusal)
        return check_plan(plan, checkpoint, among=names)
    except TreespecError as error:
        logger.warning(_LEFT_OUT, error)
        return []


def is_readable(head: list[PlannedTensor]) -> bool:
    """Tell whether all of a head's values can be read and are finite. If not, say that the head is left out."""
    try:
        require_readable(head)
    except TreespecError as error:
        logger.warning(_LEFT_OUT, error)
        return False
    return True


def _head_architecture(model: Architecture) -> Architecture:
    """Return a decoder of one layer, with the model's full attention and its kind of MLP."""
    experts = model.shape.experts and replace(model.shape.experts, layers=1)
    return replace(
        model,
        part=DRAFTER,
        shape=replace(model.shape, layers=1, experts=experts, linear=None),
        linear_layers=frozenset(),
        routing=model.routing and replace(model.routing, layers=frozenset([0])),
    )
