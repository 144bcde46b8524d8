"""Reading the configs, tokenizers and tensors' headers of the checkpoints to export."""

import logging
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from treespec.bundle.compatibility import require_same_kind, require_same_tokens
from treespec.bundle.places import locate
from treespec.bundle.schema import DRAFTER, EXPORTER_REVISION, Manifest, Precision
from treespec.core.options import choose_context
from treespec.errors import TreespecError
from treespec.utils.progress import Progress
from treespec_export.checkpoint.config import Config, drafter_kind
from treespec_export.checkpoint.lora_config import MERGE_IN_PEFT
from treespec_export.checkpoint.reader import Checkpoint
from treespec_export.checkpoint.tokenizer import (
    read_diffusion,
)
from treespec_export.models.architecture import Architecture
from treespec_export.models.assistant_config import AssistantLayout, read_assistant_layout
from treespec_export.models.block_config import BlockLayout, fit_to_target, read_block_layout, require_fit
from treespec_export.models.eagle3_config import Eagle3Layout, read_eagle3_layout
from treespec_export.steps.locating import Located, locate_model
from treespec_export.steps.model_files import ModelFiles
from treespec_export.weights.assistant import plan_assistant
from treespec_export.weights.block_drafters import make_kv_views, plan_drafter
from treespec_export.weights.eagle3 import plan_eagle3
from treespec_export.weights.encodings import precision_of
from treespec_export.weights.layout import lay_out
from treespec_export.weights.mapping import plan_tensors
from treespec_export.weights.mtp_head import describe_mtp_head, is_readable, plan_mtp_head
from treespec_export.weights.planned import PlannedTensor

DEFAULT_CONTEXT = 8192

logger = logging.getLogger("treespec.export")


@dataclass(frozen=True)
class ExportSource:
    """All that goes into one bundle."""

    checkpoint: Checkpoint
    plan: list[PlannedTensor]
    tokenizer: Tokenizer
    manifest: Manifest  # its tensors are where the plan's will be written. Its files are those that are written so far
    draft_model: "ExportSource | None" = None

    @property
    def weights_size(self) -> int:
        """The size in bytes that the weights file will have."""
        return max(end for stored in self.manifest.tensors.values() for _, end in stored.extents)

    @property
    def is_import(self) -> bool:
        """Whether the model is a GGUF file or is quantized, and so was prepared for another program to run."""
        return self.manifest.quantization is not None or self.checkpoint.folder.is_file()

    def with_plan(self, plan: list[PlannedTensor], **changes: Any) -> "ExportSource":
        """Return the source with this plan laid out in its weights file, and these other `changes` to its manifest."""
        manifest, tensors = replace(self.manifest, **changes), lay_out(plan, self.manifest.requested_precision)
        if drafter := manifest.parts.get(DRAFTER):
            tensors |= make_kv_views(drafter, tensors)
        return replace(self, plan=plan, manifest=replace(manifest, tensors=tensors))

    def without_damaged_mtp_head(self) -> "ExportSource":
        """Read the weights of the model's own MTP head, and drop it if that fails. It must not stop its model."""
        head = self.manifest.mtp
        if not head or head.source or is_readable([each for each in self.plan if each.name.startswith(DRAFTER)]):
            return self
        return self.with_plan([tensor for tensor in self.plan if not tensor.name.startswith(DRAFTER)], mtp=None)


def read_source(
    model: str | Path,
    drafter: str | Path | None,
    precision: Precision | None,
    context: int | None,
    progress: Progress,
    updates: bool = True,
    with_mtp: bool = True,
) -> ExportSource:
    """Read a model and any drafter, downloading them if need be. Raise if they cannot be exported.

    Without `updates`, adding a drafter does not fetch a newer commit of the model, which could change its text.
    `with_mtp` keeps any MTP head of the model, unless a drafter that reads its hidden states takes its place.
    """
    locate_target = partial(locate_model, model, progress, bundle_size=partial(_estimate_size, precision))
    if drafter is None:
        return read_model(locate_target(check_model), precision, context, with_mtp)
    locate(model)  # so that a misspelt path is reported before any download
    located = locate_model(drafter, progress, _check_drafter)
    files, name, drafter_commits = located.files, located.name, located.hub_commits
    if not drafter_kind(files.config()):
        target = read_model(locate_target(check_model), precision, context, with_mtp)
        own_context = min(target.manifest.default_context, files.architecture().max_context)
        draft_model = read_model(located, precision, own_context)
        require_same_kind(target.manifest, draft_model.manifest)
        if target.manifest.diffusion:
            require_same_tokens(target.tokenizer, draft_model.tokenizer, name)
        manifest = replace(target.manifest, draft_model=name, hub_commits=target.manifest.hub_commits | drafter_commits)
        return replace(target, manifest=manifest, draft_model=draft_model)

    if files.adapter:
        raise TreespecError(f"{name} is a LoRA of a drafter, which treespec does not merge. {MERGE_IN_PEFT}")
    layout, checkpoint = _read_layout(config := files.config(), name), files.checkpoint()

    def check_fit(target_files: ModelFiles) -> None:
        if (architecture := check_model(target_files)).family.diffusion:
            raise TreespecError(f"{name} drafts trees, which a diffusion model has none of. Use a smaller LLaDA2.")
        if isinstance(layout, BlockLayout):
            require_fit(config, layout.drafter, architecture.shape)
        elif isinstance(layout, Eagle3Layout):
            layout.require_fit(architecture.shape)
        else:
            layout.connect(architecture.shape, architecture.layer_specs())

    target = read_model(locate_target(check_fit, updates), precision, context)
    # All of Gemma 4 has one vocabulary, so an assistant's large tokenizer need not be read.
    if not isinstance(layout, AssistantLayout) and (tokenizer := files.drafter_tokenizer()):
        require_same_tokens(target.tokenizer, tokenizer, name)
    add = partial(target.with_plan, hub_commits=target.manifest.hub_commits | drafter_commits)
    if isinstance(layout, BlockLayout):
        block_drafter, plan = plan_drafter(fit_to_target(config, layout, target.manifest), checkpoint, target.plan)
        return add(target.plan + plan, block_drafter=block_drafter)
    if isinstance(layout, Eagle3Layout):
        head, plan = plan_eagle3(layout, checkpoint, target.manifest, target.plan)
    else:
        head, plan = plan_assistant(layout, checkpoint, target.manifest)
    return add(target.plan + plan, mtp=head)


def check_model(files: ModelFiles) -> Architecture:
    """Return the architecture of a model, after raising for any fault that shows without its weights."""
    files.check()
    return files.architecture()


def _estimate_size(precision: Precision | None, files: ModelFiles) -> int:
    """Return the bytes that a model's weights will take in its bundle, without any drafter's."""
    plan = plan_tensors(files.architecture(), files.checkpoint(), precision)
    return sum(stored.nbytes for stored in lay_out(plan, precision).values())


def _check_drafter(files: ModelFiles) -> object:
    """Raise unless the config is that of a supported drafter or draft model."""
    files.check(as_drafter=True)
    config = files.config()
    return _read_layout(config, files.path.name) if drafter_kind(config) else files.architecture()


def _read_layout(config: Config, name: str) -> BlockLayout | Eagle3Layout | AssistantLayout:
    if (kind := drafter_kind(config)) == "block":
        return read_block_layout(config, name)
    return read_eagle3_layout(config, name) if kind == "eagle3" else read_assistant_layout(config, name)


def read_model(
    located: Located, precision: Precision | None, context: int | None, with_mtp: bool = False
) -> ExportSource:
    """Plan the bundle of one model alone. `with_mtp` keeps any MTP head."""
    files = located.files
    checkpoint = files.checkpoint()
    architecture = files.architecture(context, checkpoint.vocab)
    if architecture.max_context < (longest := files.config().count("max_position_embeddings", 2)):
        logger.warning(
            "This bundle holds up to %d tokens. For up to %d, with the model's rope for long texts, "
            "run treespec-export with a larger --context.",
            architecture.max_context,
            longest,
        )
    plan, tokenizer = plan_tensors(architecture, checkpoint, precision), files.tokenizer()
    is_tied = all(tensor.name != "embedding" for tensor in plan)
    manifest = begin_manifest(located, architecture, tokenizer, precision_of(plan, precision), context, is_tied)
    manifest = replace(manifest, requested_precision=precision, quantization=checkpoint.quantization)
    head = plan_mtp_head(architecture, checkpoint) if with_mtp and architecture.family.mtp else []
    source = ExportSource(checkpoint, plan, tokenizer, manifest)
    return source.with_plan(plan + head, mtp=describe_mtp_head(architecture) if head else None)


def begin_manifest(
    located: Located,
    architecture: Architecture,
    tokenizer: Tokenizer,
    precision: Precision,
    context: int | None,
    is_tied: bool,
) -> Manifest:
    """Return a manifest without tensors and files. It reads no weights. `is_tied` makes the head the embedding too."""
    files = located.files
    diffusion, text = None, files.text_settings(tokenizer, architecture.shape.vocab)
    if architecture.family.diffusion:
        diffusion, text = read_diffusion(files.path, tokenizer, text, architecture.shape.vocab)
    return Manifest(
        source=located.name,
        precision=precision,
        shape=architecture.shape,
        max_context=architecture.max_context,
        default_context=choose_context(context, DEFAULT_CONTEXT, architecture.max_context),
        window=architecture.window,
        text=text,
        sampling=files.sampling_defaults(),
        embedding="head" if is_tied else "embedding",
        tensors={},
        files={},
        diffusion=diffusion,
        layers=architecture.layer_specs(),
        embedding_scale=architecture.shape.hidden**0.5 if architecture.family.scales_embeddings else 1.0,
        logit_softcap=architecture.logit_softcap,
        exporter_revision=EXPORTER_REVISION,
        hub_commits=located.hub_commits,
        family=architecture.family.model_type,
        base_model=files.original(),
    )
