"""Measuring a latency profile."""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace

from treespec.backends.base import Backend, Batch
from treespec.backends.kv_cache import KVCache
from treespec.profiling.profile import MIN_PROFILE_CONTEXT, Profile, ProfileKey
from treespec.utils.progress import Progress

_ROWS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
_CONTEXTS = (0, 256, 512, 1024, 2048, 4096, 8192)
_SWEEPS = 3
_FEW_ROWS = 8
_TOKEN_STRIDE = 97

_QUICK_ROWS = (1, 2, 4, 8, 16, 32)
_QUICK_SECONDS = 2.0


def measure_profile(backend: Backend, setup: ProfileKey, model: str, progress: Progress) -> Profile:
    """The whole table."""
    rows = _rows_up_to(backend.capacity // 2, backend.buckets or _ROWS)
    contexts = sorted({min(context, backend.capacity - rows[-1]) for context in _CONTEXTS})
    cache = backend.new_cache()
    _time_pass(backend, cache, setup, rows[-1], 0)  # the first pass allocates
    table = _sweep(backend, cache, setup, rows, contexts, math.inf, progress)
    method = f"median of {_SWEEPS} passes, or of {4 * _SWEEPS} up to {_FEW_ROWS} rows"
    return Profile(setup, "measured", method, model, rows, contexts, table, padded=bool(backend.buckets))


def measure_quick_profile(backend: Backend, setup: ProfileKey, model: str, progress: Progress) -> Profile:
    """A few cells, in a few seconds even for a large model."""
    deadline = time.perf_counter() + _QUICK_SECONDS
    cache = backend.new_cache()
    _time_pass(backend, cache, setup, 2, 0)
    # A sweep up to n rows costs about as much as n + 8 passes of one row.
    affordable = min(_QUICK_SECONDS / _time_pass(backend, cache, setup, 1, 0) - 8, backend.capacity // 2)
    rows = _rows_up_to(max(affordable, min(4, backend.capacity)), backend.buckets or _QUICK_ROWS)
    contexts = sorted({0, min(MIN_PROFILE_CONTEXT, backend.capacity - rows[-1])})
    table = _sweep(backend, cache, setup, rows, contexts, deadline, progress)
    return Profile(setup, "measured", "quick", model, rows, contexts, table, padded=bool(backend.buckets))


def measure_on_request(backend: Backend, setup: ProfileKey, model: str, quick: bool, progress: Progress) -> Profile:
    """A profile for `treespec profile`, marked as one by which `auto` may compare backends."""
    measure = measure_quick_profile if quick else measure_profile
    return replace(measure(backend, setup, model, progress), requested=True)


def _rows_up_to(limit: float, counts: Sequence[int]) -> list[int]:
    """A table needs two, and every cache holds two rows."""
    rows = [count for count in counts if count <= limit]
    return rows if len(rows) > 1 else [1, 2]


def _sweep(
    backend: Backend,
    cache: KVCache,
    setup: ProfileKey,
    rows: Sequence[int],
    contexts: Sequence[int],
    deadline: float,
    progress: Progress,
) -> list[list[float]]:
    """Each sweep visits every cell, so that a spell of load on the machine does not bend the table."""
    samples: dict[tuple[int, int], list[float]] = {(context, count): [] for context in contexts for count in rows}
    visits = list(samples)
    if deadline == math.inf:  # small trees are cheap to time, and their differences decide the most
        visits += [(context, count) for context, count in samples if count <= _FEW_ROWS] * 3
    total = _SWEEPS * sum(count + _FEW_ROWS for _, count in visits)
    done = 0
    for _ in range(_SWEEPS):
        for context, count in visits:
            progress("Measuring latency", done, total)
            samples[context, count].append(_time_pass(backend, cache, setup, count, context))
            done += count + _FEW_ROWS
        if time.perf_counter() > deadline:
            break
    progress("Measuring latency", total, total)
    return [[_milliseconds(samples[context, count]) for count in rows] for context in contexts]


def _milliseconds(seconds: list[float]) -> float:
    return max(round(1000 * statistics.median(seconds), 3), 0.001)


def _time_pass(backend: Backend, cache: KVCache, setup: ProfileKey, count: int, context: int) -> float:
    if cache.truncate(context) != context:
        cache.fill(context)
    # Equal tokens would all choose the same experts, and be too quick.
    rows = Batch.causal([_TOKEN_STRIDE * row % setup.shape.vocab for row in range(count)], context)
    started = time.perf_counter()
    backend.forward(rows, cache)
    return time.perf_counter() - started
