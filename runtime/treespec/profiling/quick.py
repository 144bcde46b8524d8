"""Measuring a latency profile in about a second, on a machine that may be busy."""

import time
from collections.abc import Sequence

import numpy as np

from treespec.backends.base import Backend
from treespec.profiling.fitting import find_outliers, fit_table
from treespec.profiling.passes import BATCH_SIZES, STAGE, PassTimer, Sample, sizes_up_to, to_milliseconds
from treespec.profiling.profile import MIN_PROFILE_CONTEXT, Profile, ProfileKey
from treespec.utils.arrays import Floats
from treespec.utils.progress import Progress

_SECONDS = 1.0
_MAX_SWEEPS = 5
_CPU_BATCH_SIZES = (1, 2, 4, 8, 16, 32)
_SLOW_PASS_S = 0.012  # a slower model could not visit all those sizes three times
_SWEEPS_TO_TRUST = 3
_AGREEMENT = 1.1  # a timing is confirmed by another that is within this factor of it

# The machine is busy if the threads ran for less than this share of the time, or if a quarter of the passes took this
# many times as long as the fastest of their kind.
_LEAST_CPU_SHARE, _MAX_SPREAD = 0.75, 1.3

_Cell = tuple[int, int]  # a context and a batch size


def measure_quick_profile(backend: Backend, key: ProfileKey, model: str, progress: Progress) -> Profile:
    """Time a few batch sizes at two context lengths, and make a table from the fastest pass of each."""
    progress(STAGE, 0, 1)
    timer = PassTimer(backend, key)
    first_s = timer.time(0, 1).seconds  # it allocates and reads the weights from disk, which the prefill is then spared
    deadline = time.perf_counter() + _SECONDS
    cells = _choose_cells(backend, min(first_s, timer.time(0, 1).seconds))
    # A GPU's first pass of each size captures a CUDA graph, so it says nothing of the later ones.
    samples = _sweep(timer, cells, 2 if backend.buckets else 1, deadline, progress)
    fastest = {cell: min(sample.seconds for sample in samples[cell]) for cell in cells}
    sweeps, is_busy = len(samples[cells[0]]), _is_busy(list(samples.values()), key.threads)
    if sweeps == 1:  # then nothing else would undo a stall
        for cell in find_outliers(fastest):
            fastest[cell] = min(fastest[cell], timer.time(*cell).seconds)
    contexts, sizes = (sorted(set(axis)) for axis in zip(*cells, strict=True))
    method = f"fastest of {sweeps} at {len(cells)} sizes and contexts"
    if backend.buckets:
        rows, table = sizes, np.array([[fastest[context, size] for size in sizes] for context in contexts])
    else:
        rows, method = sizes_up_to(backend.capacity // 2, BATCH_SIZES), f"roofline fitted to the {method}"
        table = fit_table(fastest, contexts, rows)
        if (sweeps >= _SWEEPS_TO_TRUST or all(map(_is_confirmed, samples.values()))) and not is_busy:
            table = _through_timings(table, contexts, rows, fastest)
    milliseconds = [list(map(to_milliseconds, line)) for line in _never_falling(table).tolist()]
    padded = bool(backend.buckets)
    return Profile(key, "measured", method, model, rows, contexts, milliseconds, padded, under_load=int(is_busy))


def _choose_cells(backend: Backend, pass_s: float) -> list[_Cell]:
    """Choose what to time, given the seconds of a pass over one token."""
    largest = backend.capacity // 2
    if backend.buckets:  # a sweep up to a batch size of n costs less than n + 8 passes of one token
        affordable = max(2 * _SECONDS / pass_s - 8, 4)
        sizes = sizes_up_to(min(affordable, max(largest, min(4, backend.capacity))), backend.buckets)
    else:
        sizes = sizes_up_to(largest, _CPU_BATCH_SIZES)
    if not backend.buckets and pass_s > _SLOW_PASS_S and largest >= 16:
        # One pass for each parameter of the fit. A few rows cost as much as one, so only 16 show the arithmetic.
        far = min(MIN_PROFILE_CONTEXT, backend.capacity - 16)
        return [(0, 1), (0, 4), (0, 16), (far, 1), (far, 8)]
    contexts = sorted({0, min(MIN_PROFILE_CONTEXT, backend.capacity - sizes[-1])})
    return [(context, size) for context in contexts for size in sizes]


def _sweep(
    timer: PassTimer, cells: Sequence[_Cell], least_sweeps: int, deadline: float, progress: Progress
) -> dict[_Cell, list[Sample]]:
    """Visit the cells in turn, so that a spell of load spoils only one sample of each.

    It goes on until each cell's fastest time is confirmed, or the time is up.
    """
    samples: dict[_Cell, list[Sample]] = {cell: [] for cell in cells}
    total = _MAX_SWEEPS * len(cells)
    for sweep in range(_MAX_SWEEPS):
        started_at = time.perf_counter()
        for done, cell in enumerate(cells, sweep * len(cells)):
            progress(STAGE, done, total)
            samples[cell].append(timer.time(*cell))
        now = time.perf_counter()
        is_late = sweep + 1 >= least_sweeps and now + (now - started_at) / 2 > deadline  # this stops nearest to it
        if is_late or all(map(_is_confirmed, samples.values())):
            break
    progress(STAGE, total, total)
    return samples


def _is_confirmed(samples: Sequence[Sample]) -> bool:
    """Tell whether the two fastest timings of a cell agree."""
    fastest, *others = sorted(sample.seconds for sample in samples)
    return bool(others) and others[0] <= _AGREEMENT * fastest


def _is_busy(cells: Sequence[Sequence[Sample]], threads: int) -> bool:
    """Tell whether other work slowed the passes. `threads` is 0 on a GPU, where only their spread can show that."""
    seconds, cpu_seconds = np.moveaxis(np.array(cells), 2, 0)  # [cells, sweeps]
    if cpu_seconds.sum() < _LEAST_CPU_SHARE * threads * seconds.sum():
        return True
    spreads = seconds[:, 1:] / seconds.min(axis=1, keepdims=True)  # a cell's first pass may allocate
    return bool(spreads.size and np.quantile(spreads, 0.75) > _MAX_SPREAD)


def _through_timings(table: Floats, contexts: list[int], rows: list[int], timings: dict[_Cell, float]) -> Floats:
    """Bend a fitted table to pass through reliable timings, which may show steps that a roofline lacks."""
    lines = []
    for context, line in zip(contexts, table, strict=True):
        sizes = [size for cached, size in timings if cached == context]
        ratios = [timings[context, size] / line[rows.index(size)] for size in sizes]
        lines.append(line * np.interp(rows, sizes, ratios))
    return np.array(lines)


def _never_falling(table: Floats) -> Floats:
    """Lower each time to the least of those with as many rows and as much context, or more. Noise only adds time."""
    return np.minimum.accumulate(np.minimum.accumulate(table[::-1, ::-1], axis=0), axis=1)[::-1, ::-1]
