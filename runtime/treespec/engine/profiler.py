"""What `treespec profile` measures: one backend, or under `auto` each GPU backend that can run the model."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from treespec.backends.nvidia.startup.support import GpuSupport
from treespec.bundle.places import Name, is_bundle
from treespec.core.options import AUTO_DRAFTER, NO_DRAFTER
from treespec.engine.auto_drafter import DrafterChoice
from treespec.engine.backend_selection import Plan, Selection, gpu_profile_key
from treespec.engine.loader import choose_threads
from treespec.engine.models import Models, open_models
from treespec.engine.skip_reasons import BundleWithCapacity, SkipReason, describe_skipped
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
    """Yield a profile for each backend that is measured.

    If no GPU backend works, the only profile is that of the backend to which `auto` falls back.
    """
    threads = choose_threads(threads)
    selection = Selection(backend)
    models, support = _open_as_a_load_would(model, backend, context, progress, drafter, selection), selection.support
    if backend == "auto" and len(support.usable) > 1:
        plan, failures = Plan.of(support, support.usable, models, retry=True), dict[str, SkipReason]()
        for name in plan.candidates:
            try:
                yield _measure_on_gpu(name, models, support, quick, progress)
            except TreespecError as error:
                failures[name] = SkipReason.from_error(error)
        if len(failures) < len(plan.candidates):
            for line in describe_skipped({name: each for name, each in plan.skip_reasons.items() if each} | failures):
                logger.warning("%s", line)
            return
    backends, key = selection.start(models, threads, progress)
    with ExitStack() as started:
        for each in backends:
            started.callback(each.close)
        profile = measure_on_request(backends[0], key, models[0][0].manifest.source, quick, progress)
    yield profile


def _open_as_a_load_would(
    model: Name, backend: str, context: int | None, progress: Progress, drafter: Name | None, selection: Selection
) -> Models:
    if drafter == AUTO_DRAFTER and not is_bundle(model):
        auto = DrafterChoice(model, context, selection.support, backend, progress)
        models = auto.open()
        auto.finish()
        return models
    named = None if drafter in (AUTO_DRAFTER, NO_DRAFTER) else drafter
    models = open_models(model, context, progress, selection.wants_gpu, named)
    return models[:1] if drafter == NO_DRAFTER else models


def _measure_on_gpu(
    backend: str, models: Sequence[BundleWithCapacity], support: GpuSupport, quick: bool, progress: Progress
) -> Profile:
    # This is imported late, so that a run on the CPU starts sooner.
    from treespec.backends.nvidia.startup.check import prepare_checked_backend
    from treespec.profiling.timing import measure_in_child

    assert support.gpu
    bundle, capacity = models[0]
    prepared = prepare_checked_backend(backend, bundle, capacity, support.gpu, progress)
    return measure_in_child(prepared, gpu_profile_key(backend, bundle.manifest, capacity, support.gpu), quick, progress)
