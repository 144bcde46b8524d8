"""`treespec doctor`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import click

from treespec.cli.options import complete_model
from treespec.cli.terminal import progress_bars, write
from treespec.errors import TreespecError

if TYPE_CHECKING:
    from treespec.diagnostics.doctor import Finding

_TEST_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@click.command()
@click.argument("model", required=False, shell_complete=complete_model)
@click.option("--context", type=int, help="The context to plan MODEL for, as in `treespec run`.")
@click.option("--threads", type=int, help="The CPU threads to plan MODEL for, as in `treespec run`.")
@click.option(
    "--self-test", is_flag=True, help=f"Check the kernels and each backend on the GPU, with MODEL or {_TEST_MODEL}."
)
def doctor(model: str | None, context: int | None, threads: int | None, self_test: bool) -> int:
    """Report the GPU, driver, libraries, usable backends and profiles.

    With MODEL, check it, and say how it runs and what would make it faster.
    """
    from treespec.backends.nvidia.startup.support import survey_machine
    from treespec.bundle.places import is_bundle
    from treespec.bundle.resolve import is_cached
    from treespec.diagnostics import advice
    from treespec.diagnostics import doctor as checks
    from treespec.engine.auto_drafter import DrafterChoice
    from treespec.engine.loader import choose_threads
    from treespec.engine.models import open_models

    threads = choose_threads(threads)
    support, progress = survey_machine(), progress_bars()
    _show(checks.describe_machine(support))
    if model is None:
        _show(checks.describe_profiles(support))
    if self_test and support.gpu is None:
        raise TreespecError(f"The self-test needs a GPU. {support.machine_problem}")
    failed = self_test and _show(checks.check_kernels(progress))
    if model is not None or (self_test and support.usable):
        name = _TEST_MODEL if model is None else model
        auto = None if is_bundle(name) else DrafterChoice(name, context, support, "auto", progress)
        models = auto.preview() if auto else None
        if auto and auto.chosen and auto.chosen.is_paired and not (models or is_cached(name) or self_test):
            # The first run exports the model with that drafter, so a bundle without one would go unused.
            _show(advice.describe_drafters(name, auto))
            return 0
        models = models or open_models(name, context, progress, for_gpu=bool(support.usable))
        _show(checks.describe_model(support, models, threads))
        _show(advice.suggest_speedups(name, models, auto, support))
        _show(checks.check_weights(models, progress))
        bundle, capacity = models[0]
        if self_test and (gpu := support.gpu):
            failed |= _show(checks.check_backend(each, bundle, capacity, gpu, progress) for each in support.usable)
    return int(failed)


def _show(findings: Iterable["Finding"]) -> bool:
    """Print each finding as it arrives, and return whether any failed."""
    failed = False
    for finding in findings:
        write(f"{finding.subject + ':':<28} {finding.text}\n")
        failed |= finding.failed
    return failed
