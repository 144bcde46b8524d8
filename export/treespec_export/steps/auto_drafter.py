"""Choosing a drafter from the catalogue for an export, or naming the one that would help."""

import logging
from dataclasses import replace
from pathlib import Path

from treespec.bundle.catalogue import Entry, find_drafters
from treespec.bundle.drafter_costs import Target
from treespec.bundle.places import is_downloaded, locate
from treespec.bundle.schema import Manifest, Precision
from treespec.errors import TreespecError
from treespec.utils.progress import Progress
from treespec_export.steps.sources import ExportSource, read_source

logger = logging.getLogger("treespec.export")


def read_with_auto_drafter(
    model: str | Path,
    precision: Precision | None,
    context: int | None,
    free_video_memory: int | None,
    progress: Progress,
) -> ExportSource:
    """Read a model with the first of the catalogue's drafters that works, or else alone."""
    alone = read_source(model, None, precision, context, progress)
    for drafter in _find_candidates(model, alone.manifest, free_video_memory):
        download = "" if is_downloaded(drafter.name) else f" Downloading {drafter.download} for it."
        logger.warning("The catalogue's drafter is %s.%s", drafter.name, download)
        try:
            source = read_source(model, drafter.name, precision, context, progress)
        except TreespecError as error:
            logger.warning("The drafter %s is not used, which only costs speed. %s", drafter.name, error)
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


def _find_candidates(model: str | Path, manifest: Manifest, free_video_memory: int | None) -> list[Entry]:
    target = Target.of(manifest, None, free_video_memory)
    precision = manifest.requested_precision or "int4"  # that of a drafter inside the bundle
    promising = (each for each in find_drafters(locate(model), manifest) if target.promises_gain(each, precision))
    return [each for each in promising if not (target.is_on_gpu and target.describe_shortage(each))]
