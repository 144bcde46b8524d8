"""What would make a model faster, as lines of `treespec doctor`'s report. Nothing here downloads a drafter."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile

from treespec.backends.nvidia.startup.support import GpuSupport
from treespec.bundle.catalogue import Entry, drafters_for_bundle, find_drafters
from treespec.bundle.drafter_costs import MAX_PASS_SHARE, Target
from treespec.bundle.export_commands import export_command, join_command
from treespec.bundle.manifest import WARM_TABLE, Bundle
from treespec.bundle.places import is_downloaded, locate
from treespec.diagnostics.doctor import Finding
from treespec.drafters.ngram.warm_table import WarmTable
from treespec.engine.auto_drafter import DrafterChoice
from treespec.engine.models import Models
from treespec.errors import TreespecError

_WITH_DRAFTER = "Faster with a drafter"


def suggest_speedups(model: str, models: Models, auto: DrafterChoice | None, support: GpuSupport) -> Iterator[Finding]:
    """Report the neural drafter in use, and all that would help. `auto` is None for a bundle that the user named."""
    (bundle, context), manifest = models[0], models[0][0].manifest
    in_use = models[1][0].manifest.source if len(models) > 1 else manifest.paired_drafter
    if not manifest.diffusion:
        yield Finding("Neural drafter", in_use or ("the model's own MTP head" if manifest.mtp else "none"))
        if auto:
            yield from describe_drafters(model, auto, manifest.has_own_mtp)
        elif not in_use:
            free_video_memory = support.gpu.free_memory if support.gpu and support.usable else None
            yield from _suggest_for_bundle(Target.of(manifest, context, free_video_memory))
        if not (in_use or manifest.mtp or (auto and auto.chosen) or _has_warm_table(bundle)):
            command = join_command("treespec-export", model, "--warm-only")
            yield Finding("Faster with a warm table", f"the n-gram drafter starts cold. Run: {command}")
    if manifest.layers is None and manifest.precision in ("int4", "int8"):
        command = export_command(bundle, model, in_use, "--precision", manifest.precision)
        yield Finding("Faster if exported again", f"the first release's graphs are slower on the CPU. Run: {command}")
    if manifest.precision == "int8" and manifest.quantization:
        remedy = f"Use a 4-bit copy of the model, such as Q4_K_M, in place of {manifest.quantization}."
        yield Finding("Faster in int4", f"a pass reads fewer bytes, at some cost in accuracy. {remedy}")
    elif manifest.precision != "int4":
        command = export_command(bundle, model, in_use, "--precision", "int4")
        yield Finding("Faster in int4", f"a pass reads fewer bytes, at some cost in accuracy. Run: {command}")


def describe_drafters(model: str, auto: DrafterChoice, has_mtp: bool = False) -> Iterator[Finding]:
    """Report why each of the catalogue's drafters that precede the chosen one is not in use, after `auto.preview`."""
    for drafter in takewhile(lambda each: each != auto.chosen, find_drafters(locate(model), auto.target.manifest)):
        if has_mtp and not drafter.is_block:
            continue
        if failure := auto.failures.get(drafter.name):
            retry = "" if failure.stage == "memory" else f" --drafter {drafter.name} tries it again."
            yield Finding(_WITH_DRAFTER, f"{_label(drafter)} is not in use. {failure.reason}{retry}")
        elif not auto.target.promises_gain(drafter):
            yield _explain_cost(drafter, auto.target)
        elif drafter not in auto.candidates:
            yield Finding(_WITH_DRAFTER, f"{_label(drafter)} needs another export. Pass --drafter {drafter.name}")
    if (chosen := auto.chosen) and not auto.is_ready(chosen):
        fetch = "exports it" if is_downloaded(chosen.name) else f"downloads it ({chosen.download})"
        yield Finding(_WITH_DRAFTER, f"{_label(chosen)}. The next run {fetch}.")


def _suggest_for_bundle(target: Target) -> Iterator[Finding]:
    """Name the catalogue's drafter for a bundle, which gets none by itself."""
    for drafter in drafters_for_bundle(target.manifest):
        if target.promises_gain(drafter):
            remedy = "Export the model with" if drafter.is_paired else "Pass"
            text = f"{_label(drafter)}, {drafter.download}. A bundle downloads nothing by itself."
            yield Finding(_WITH_DRAFTER, f"{text} {remedy} --drafter {drafter.name}")
            return
        if not target.manifest.has_own_mtp:
            yield _explain_cost(drafter, target)


def _explain_cost(drafter: Entry, target: Target) -> Finding:
    share = target.pass_share(drafter.dims, "int4", drafter.is_paired)
    return Finding(
        "Not faster with a drafter",
        f"{drafter.name}. On the {'GPU' if target.is_on_gpu else 'CPU'}, its pass costs an estimated "
        f"{share:.2f} of the model's, and the limit is {MAX_PASS_SHARE:.2f}.",
    )


def _label(drafter: Entry) -> str:
    return drafter.name if drafter.has_run else f"{drafter.name} (untested with this model)"


def _has_warm_table(bundle: Bundle) -> bool:
    with suppress(TreespecError):
        return WarmTable.load(bundle.folder / WARM_TABLE, bundle.manifest.shape.vocab).keys.size > 0
    return False
