"""Measuring a full latency profile, for `treespec profile`."""

import statistics
from collections.abc import Sequence
from dataclasses import replace

from treespec.backends.base import Backend
from treespec.profiling.passes import BATCH_SIZES, STAGE, PassTimer, sizes_up_to, to_milliseconds
from treespec.profiling.profile import Profile, ProfileKey
from treespec.profiling.quick import measure_quick_profile
from treespec.utils.progress import Progress

_CONTEXTS = (0, 256, 512, 1024, 2048, 4096, 8192)
_SWEEPS = 3
_SMALL_BATCH = 8


def measure_profile(backend: Backend, key: ProfileKey, model: str, progress: Progress) -> Profile:
    """Time every batch size at every context length that fits the backend."""
    sizes = sizes_up_to(backend.capacity // 2, backend.buckets or BATCH_SIZES)
    contexts = sorted({min(context, backend.capacity - sizes[-1]) for context in _CONTEXTS})
    timer = PassTimer(backend, key)
    timer.time(0, sizes[-1])  # the first pass allocates
    table = _sweep(timer, sizes, contexts, progress)
    method = f"median of {_SWEEPS} passes, or of {4 * _SWEEPS} up to {_SMALL_BATCH} tokens"
    return Profile(key, "measured", method, model, sizes, contexts, table, padded=bool(backend.buckets))


def measure_on_request(backend: Backend, key: ProfileKey, model: str, quick: bool, progress: Progress) -> Profile:
    """Measure a profile for `treespec profile`, and mark it as one by which `auto` may rank backends."""
    measure = measure_quick_profile if quick else measure_profile
    return replace(measure(backend, key, model, progress), requested=True)


def _sweep(timer: PassTimer, sizes: Sequence[int], contexts: Sequence[int], progress: Progress) -> list[list[float]]:
    """Return the median milliseconds, by context and batch size.

    Each sweep visits every cell, so that a short spell of load on the machine does not distort one part of the table.
    """
    samples: dict[tuple[int, int], list[float]] = {(context, count): [] for context in contexts for count in sizes}
    # Small trees are cheap to time, and their costs matter most to the budget.
    visits = list(samples) + [(context, count) for context, count in samples if count <= _SMALL_BATCH] * 3
    total = _SWEEPS * sum(count + _SMALL_BATCH for _, count in visits)
    done = 0
    for context, count in visits * _SWEEPS:
        progress(STAGE, done, total)
        samples[context, count].append(timer.time(context, count).seconds)
        done += count + _SMALL_BATCH
    progress(STAGE, total, total)
    return [[to_milliseconds(statistics.median(samples[context, count])) for count in sizes] for context in contexts]
