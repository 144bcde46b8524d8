"""Finding the checkpoints to export, and reading their configs, tokenizers and tensors' headers."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer

from treespec.bundle.compatibility import require_same_kind, require_same_tokens
from treespec.bundle.manifest import TOKENIZER
from treespec.bundle.resolve import local_folder
from treespec.bundle.schema import EXPORTER_REVISION, Manifest, Precision
from treespec.core.options import choose_context
from treespec.errors import TreespecError
from treespec.utils.progress import Progress
from treespec_export.checkpoint.reader import Checkpoint
from treespec_export.checkpoint.tokenizer import (
    read_diffusion,
    read_sampling_defaults,
    read_text_settings,
    read_tokenizer,
)
from treespec_export.models.architecture import is_block_drafter, read_architecture, read_config
from treespec_export.weights.block_drafters import plan_drafter, read_block_layout, require_fit
from treespec_export.weights.mapping import PlannedTensor, plan_tensors

DEFAULT_CONTEXT = 8192

logger = logging.getLogger("treespec.export")


@dataclass(frozen=True)
class ExportSource:
    """All that goes into one bundle."""

    folder: Path
    plan: list[PlannedTensor]
    tokenizer: Tokenizer
    manifest: Manifest  # without tensors and files
    draft_model: "ExportSource | None" = None


class _Located(NamedTuple):
    """A checkpoint on this machine."""

    folder: Path
    name: str  # its Hugging Face id, or the name of its folder
    hub_commits: dict[str, str]  # its id and commit, or nothing for a user's folder


def read_source(
    model: str | Path, drafter: str | Path | None, precision: Precision, context: int | None, progress: Progress
) -> ExportSource:
    """Read a model and any drafter, downloading them if need be. Raise if they cannot be exported."""
    if drafter is None:
        return _read_model(_locate(model, progress, read_architecture), precision, context)
    local_folder(model)  # so that a misspelt path is reported before any download
    folder, name, drafter_commits = located = _locate(drafter, progress, _check_drafter)
    if not is_block_drafter(config := read_config(folder)):
        target = _read_model(_locate(model, progress, read_architecture), precision, context)
        own_context = min(target.manifest.default_context, read_architecture(folder).max_context)
        draft_model = _read_model(located, precision, own_context)
        require_same_kind(target.manifest, draft_model.manifest)
        require_same_tokens(target.tokenizer, draft_model.tokenizer, name)
        manifest = replace(target.manifest, draft_model=name, hub_commits=target.manifest.hub_commits | drafter_commits)
        return replace(target, manifest=manifest, draft_model=draft_model)

    layout = read_block_layout(config, name)

    def check_fit(target_folder: Path) -> None:
        if (architecture := read_architecture(target_folder)).family.diffusion:
            raise TreespecError(f"{name} drafts trees, which a diffusion model has none of. Use a smaller LLaDA2.")
        require_fit(config, layout.drafter, architecture.shape)

    target = _read_model(_locate(model, progress, check_fit), precision, context)
    if (folder / TOKENIZER).is_file():
        require_same_tokens(target.tokenizer, read_tokenizer(folder), name)
    block_drafter, plan = plan_drafter(layout, Checkpoint(folder), target.plan)
    hub_commits = target.manifest.hub_commits | drafter_commits
    manifest = replace(target.manifest, block_drafter=block_drafter, hub_commits=hub_commits)
    return replace(target, plan=target.plan + plan, manifest=manifest)


def _locate(model: str | Path, progress: Progress, check: Callable[[Path], object]) -> _Located:
    """Find or download a checkpoint. `check` gets its folder as soon as the config is there, before any weights."""
    if folder := local_folder(model):
        located = _Located(folder, folder.resolve().name, {})
    else:
        from treespec_export.checkpoint.hub import download_checkpoint  # imported late, since it is slow to import

        folder = download_checkpoint(str(model), progress, check)  # a snapshot, which is named after its commit
        located = _Located(folder, str(model), {str(model): folder.name})
    check(folder)
    return located


def _check_drafter(folder: Path) -> object:
    """Raise unless the config is that of a supported block drafter or draft model."""
    config = read_config(folder)
    return read_block_layout(config, folder.name) if is_block_drafter(config) else read_architecture(folder)


def _read_model(checkpoint: _Located, precision: Precision, context: int | None) -> ExportSource:
    folder = checkpoint.folder
    architecture = read_architecture(folder, context)
    if architecture.max_context < (longest := read_config(folder).count("max_position_embeddings", 2)):
        logger.warning(
            "This bundle holds up to %d tokens. For up to %d, with the model's rope for long texts, "
            "run treespec-export with a larger --context.",
            architecture.max_context,
            longest,
        )
    plan, tokenizer = plan_tensors(architecture, Checkpoint(folder), precision), read_tokenizer(folder)
    diffusion, text = None, read_text_settings(folder, tokenizer, architecture.shape.vocab)
    if architecture.family.diffusion:
        diffusion, text = read_diffusion(folder, tokenizer, text, architecture.shape.vocab)
    manifest = Manifest(
        source=checkpoint.name,
        precision=precision,
        shape=architecture.shape,
        max_context=architecture.max_context,
        default_context=choose_context(context, DEFAULT_CONTEXT, architecture.max_context),
        window=architecture.window,
        text=text,
        sampling=read_sampling_defaults(folder),
        embedding="embedding" if any(tensor.name == "embedding" for tensor in plan) else "head",
        tensors={},
        files={},
        diffusion=diffusion,
        layers=architecture.layer_specs(),
        embedding_scale=architecture.shape.hidden**0.5 if architecture.family.scales_embeddings else 1.0,
        logit_softcap=architecture.logit_softcap,
        exporter_revision=EXPORTER_REVISION,
        hub_commits=checkpoint.hub_commits,
    )
    return ExportSource(folder, plan, tokenizer, manifest)
