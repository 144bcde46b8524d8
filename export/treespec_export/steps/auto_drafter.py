"""Choosing a drafter from the catalogue for an export, or naming the one that would help."""

import logging
from dataclasses import replace
from pathlib import Path

from treespec.bundle.catalogue import Entry, find_drafters
from treespec.bundle.drafter_costs import Target
from treespec.bundle.places import is_downloaded, locate
from treespec.bundle.schema import DRAFTER, Manifest, Precision
from treespec.errors import HubUnreachableError, ResourceError, TreespecError
from treespec.utils.progress import Progress
from treespec_export.steps.gpu import GpuExport
from treespec_export.steps.sources import ExportSource, read_source
from treespec_export.weights.planned import PlannedTensor, require_readable

logger = logging.getLogger("treespec.export")


def read_with_auto_drafter(
    model: str | Path,
    precision: Precision | None,
    context: int | None,
    gpu: GpuExport,
    progress: Progress,
) -> ExportSource:
    """Read a model with the first of the catalogue's drafters that works, or else alone."""
    alone = read_source(model, None, precision, context, progress)
    for drafter in _find_candidates(model, alone.manifest, gpu.free_video_memory):
        download = "" if is_downloaded(drafter.name) else f" Downloading {drafter.download} for it."
        logger.warning("The catalogue's drafter is %s.%s", drafter.name, download)
        try:
            source = read_source(model, drafter.name, precision, context, progress)
            gpu.require_same_backends(alone.manifest, (source.draft_model or source).manifest)
            require_readable(_tensors_of_drafter(source))
        except TreespecError as error:
            logger.warning("The drafter %s is not used, which only costs speed. %s", drafter.name, error)
            if isinstance(error, HubUnreachableError | ResourceError):  # no other could be downloaded either
                break
            continue
        block_drafter = source.manifest.block_drafter and replace(source.manifest.block_drafter, is_automatic=True)
        return replace(source, manifest=replace(source.manifest, block_drafter=block_drafter))
    instead = " The model's own MTP head will draft." if alone.manifest.mtp else ""
    logger.warning("The catalogue has no usable drafter that promises a gain for this model on this device.%s", instead)
    return alone


def suggest_drafter(model: str | Path, manifest: Manifest, free_video_memory: int | None) -> None:
    """Name the drafter that `--drafter auto` would add, if there is one."""
    for drafter in _find_candidates(model, manifest, free_video_memory)[:1]:
        logger.warning(
            "The drafter %s (%s) would make this model faster. To add it, export with --drafter auto.",
            drafter.name,
            drafter.download,
        )


def _tensors_of_drafter(source: ExportSource) -> list[PlannedTensor]:
    if source.draft_model:
        return source.draft_model.plan
    return [tensor for tensor in source.plan if tensor.name.startswith(DRAFTER)]


def _find_candidates(model: str | Path, manifest: Manifest, free_video_memory: int | None) -> list[Entry]:
    target = Target.of(manifest, None, free_video_memory)
    precision = manifest.requested_precision or "int4"  # that of a drafter inside the bundle
    promising = (each for each in find_drafters(locate(model), manifest) if target.promises_gain(each, precision))
    return [each for each in promising if not (target.is_on_gpu and target.describe_shortage(each))]
