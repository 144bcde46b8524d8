"""What `treespec profile` measures: one backend, or under `auto` each GPU backend that can run the model."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from treespec.backends.nvidia.startup.support import GpuSupport
from treespec.bundle.resolve import Name
from treespec.engine.backend_selection import Plan, Selection, gpu_setup
from treespec.engine.loader import choose_threads, open_models
from treespec.engine.skip_reasons import Sized, SkipReason, describe_skipped
from treespec.errors import TreespecError
from treespec.profiling.measure import measure_on_request
from treespec.profiling.profile import Profile
from treespec.utils.progress import Progress

logger = logging.getLogger(__name__)


def measure_backends(
    model: Name,
    backend: str,
    context: int | None,
    threads: int | None,
    progress: Progress,
    drafter: Name | None,
    quick: bool,
) -> Iterator[Profile]:
    """Yield at least one profile. If no GPU backend works, it is that of whatever `auto` steps down to."""
    threads = choose_threads(threads)
    selection = Selection(backend)
    models, survey = open_models(model, context, progress, selection.wants_gpu, drafter), selection.survey
    if backend == "auto" and len(survey.usable) > 1:
        plan, failures = Plan.of(survey, survey.usable, models, retry=True), dict[str, SkipReason]()
        for name in plan.candidates:
            try:
                yield _measure_on_gpu(name, models, survey, quick, progress)
            except TreespecError as error:
                failures[name] = SkipReason.from_error(error)
        if len(failures) < len(plan.candidates):
            for line in describe_skipped({name: each for name, each in plan.obstacles.items() if each} | failures):
                logger.warning("%s", line)
            return
    backends, setup = selection.start(models, threads, progress)
    with ExitStack() as started:
        for each in backends:
            started.callback(each.close)
        profile = measure_on_request(backends[0], setup, models[0][0].manifest.source, quick, progress)
    yield profile


def _measure_on_gpu(
    backend: str, models: Sequence[Sized], survey: GpuSupport, quick: bool, progress: Progress
) -> Profile:
    from treespec.backends.nvidia.startup.check import checked_target  # a run on the CPU starts sooner without these
    from treespec.profiling.timing import time_target

    assert survey.card
    bundle, capacity = models[0]
    target = checked_target(backend, bundle, capacity, survey.card, progress)
    return time_target(target, gpu_setup(backend, bundle.manifest, capacity, survey.card), quick, progress)
