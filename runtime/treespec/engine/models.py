"""Opening the bundles of a model and of a drafter that the user named, each with its context."""

from contextlib import suppress
from dataclasses import replace

from treespec.bundle.catalogue import find_only_pair, is_draft_model
from treespec.bundle.compatibility import require_same_kind
from treespec.bundle.export_commands import advise_new_export
from treespec.bundle.listed_names import find_orphaned_pair
from treespec.bundle.manifest import MTP_DRAFTER, Bundle
from treespec.bundle.places import Name, is_bundle, locate
from treespec.bundle.resolve import describe_checkpoint, is_cached, open_bundle
from treespec.bundle.schema import DRAFTER
from treespec.core.option_specs import check_number
from treespec.core.options import choose_context
from treespec.engine.skip_reasons import BundleWithCapacity
from treespec.errors import TreespecError
from treespec.utils.progress import Progress

Models = list[BundleWithCapacity]  # the target model, and then any draft model


def check_context(context: int | None) -> None:
    """Refuse a context that no model could have, before an export that may take minutes."""
    if context is not None:
        check_number("context", context, int, 2)


def open_models(
    model: Name, context: int | None, progress: Progress, for_gpu: bool, drafter: Name | None = None
) -> Models:
    """Open the model's bundle, and that of any draft model. Checkpoints are exported first.

    Without `drafter`, a bundle brings the draft model that it was exported with.
    """
    check_context(context)
    if drafter == MTP_DRAFTER:
        return _open_for_mtp(model, context, progress, for_gpu)
    model, drafter = (pair, None) if (pair := find_orphaned_pair(model, drafter)) else (model, drafter)
    separate = drafter if drafter is not None and _has_own_bundle(model, drafter) else None
    bundle = open_bundle(model, progress, for_gpu, None if separate else drafter)
    manifest = bundle.manifest
    context = choose_context(context, manifest.default_context, manifest.max_context)
    if for_gpu:
        advise_new_export(bundle, model, drafter)
    if separate:
        return add_draft_model((bundle, context), separate, progress, for_gpu)
    if manifest.draft_model is not None:
        return _pair((bundle, context), bundle.open_draft_model())
    return [(bundle, context)]


def open_alone(
    model: Name, context: int | None, progress: Progress, for_gpu: bool, avoids_pair: bool = False
) -> Models:
    """Open a model that will run without a drafter, or with its own MTP head.

    If it is cached only with a drafter, that bundle saves an export. With `avoids_pair`, it is the last resort.
    """
    if (paired := find_only_pair(model)) and avoids_pair:
        with suppress(TreespecError):
            return open_models(model, context, progress, for_gpu)[:1]
    return open_models(model, context, progress, for_gpu, paired)[:1]


def add_draft_model(target: BundleWithCapacity, drafter: Name, progress: Progress, for_gpu: bool) -> Models:
    """Open a draft model that has a bundle of its own, which any number of models may share."""
    draft_bundle = open_bundle(drafter, progress, for_gpu)
    require_same_kind(target[0].manifest, draft_bundle.manifest)
    if for_gpu:
        advise_new_export(draft_bundle, drafter, None)
    return _pair(target, draft_bundle)


def without_block_drafter(bundle: Bundle) -> Bundle:
    """Describe a bundle as if it had no block drafter. Its graphs still have one, so no backend can start this."""
    if bundle.manifest.block_drafter is None:
        return bundle
    tensors = {name: tensor for name, tensor in bundle.manifest.tensors.items() if not name.startswith(DRAFTER)}
    return replace(bundle, manifest=replace(bundle.manifest, block_drafter=None, tensors=tensors))


def _open_for_mtp(model: Name, context: int | None, progress: Progress, for_gpu: bool) -> Models:
    """Open a model that must have an MTP head. A checkpoint without one is refused before its export."""
    # The cached bundle of a pair leaves the head out, and so does not say whether the checkpoint has one.
    planned = None if is_bundle(model) else describe_checkpoint(model, progress)
    if planned is None or planned.mtp or planned.paired_drafter:
        models = open_models(model, context, progress, for_gpu)[:1]
        if models[0][0].manifest.has_own_mtp:
            return models
    raise TreespecError(
        f"{model} has no MTP head. Only checkpoints with mtp.* tensors have one, and a bundle with a drafter that "
        "was trained for the model leaves it out. Use --drafter auto."
    )


def _pair(target: BundleWithCapacity, draft_bundle: Bundle) -> Models:
    return [target, (draft_bundle, min(target[1], draft_bundle.manifest.max_context))]


def _has_own_bundle(model: Name, drafter: Name) -> bool:
    """Tell whether the drafter has a bundle of its own. One that may need the model is exported with it."""
    return is_bundle(model) or is_bundle(drafter) or (is_draft_model(locate(drafter)) and not is_cached(model, drafter))
