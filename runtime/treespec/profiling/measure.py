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

_BATCH_SIZES = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
_CONTEXTS = (0, 256, 512, 1024, 2048, 4096, 8192)
_SWEEPS = 3
_SMALL_BATCH = 8
_TOKEN_STRIDE = 97

_QUICK_BATCH_SIZES = (1, 2, 4, 8, 16, 32)
_QUICK_SECONDS = 2.0


def measure_profile(backend: Backend, key: ProfileKey, model: str, progress: Progress) -> Profile:
    """Time every batch size at every context length that fits the backend."""
    sizes = _sizes_up_to(backend.capacity // 2, backend.buckets or _BATCH_SIZES)
    contexts = sorted({min(context, backend.capacity - sizes[-1]) for context in _CONTEXTS})
    cache = backend.new_cache()
    _time_pass(backend, cache, key, sizes[-1], 0)  # the first pass allocates
    table = _sweep(backend, cache, key, sizes, contexts, math.inf, progress)
    method = f"median of {_SWEEPS} passes, or of {4 * _SWEEPS} up to {_SMALL_BATCH} tokens"
    return Profile(key, "measured", method, model, sizes, contexts, table, padded=bool(backend.buckets))


def measure_quick_profile(backend: Backend, key: ProfileKey, model: str, progress: Progress) -> Profile:
    """Time a few batch sizes at two context lengths, in a few seconds even for a large model."""
    deadline = time.perf_counter() + _QUICK_SECONDS
    cache = backend.new_cache()
    _time_pass(backend, cache, key, 2, 0)
    # A sweep up to a batch size of n costs about as much as n + 8 passes of one token.
    affordable = min(_QUICK_SECONDS / _time_pass(backend, cache, key, 1, 0) - 8, backend.capacity // 2)
    sizes = _sizes_up_to(max(affordable, min(4, backend.capacity)), backend.buckets or _QUICK_BATCH_SIZES)
    contexts = sorted({0, min(MIN_PROFILE_CONTEXT, backend.capacity - sizes[-1])})
    table = _sweep(backend, cache, key, sizes, contexts, deadline, progress)
    return Profile(key, "measured", "quick", model, sizes, contexts, table, padded=bool(backend.buckets))


def measure_on_request(backend: Backend, key: ProfileKey, model: str, quick: bool, progress: Progress) -> Profile:
    """Measure a profile for `treespec profile`, and mark it as one by which `auto` may rank backends."""
    measure = measure_quick_profile if quick else measure_profile
    return replace(measure(backend, key, model, progress), requested=True)


def _sizes_up_to(limit: float, counts: Sequence[int]) -> list[int]:
    """Return the batch sizes up to `limit`, or else 1 and 2: a table needs two sizes, and these always fit."""
    sizes = [count for count in counts if count <= limit]
    return sizes if len(sizes) > 1 else [1, 2]


def _sweep(
    backend: Backend,
    cache: KVCache,
    key: ProfileKey,
    sizes: Sequence[int],
    contexts: Sequence[int],
    deadline: float,
    progress: Progress,
) -> list[list[float]]:
    """Return the median milliseconds, by context and batch size.

    Each sweep visits every cell, so that a short spell of load on the machine does not distort one part of the table.
    """
    samples: dict[tuple[int, int], list[float]] = {(context, count): [] for context in contexts for count in sizes}
    visits = list(samples)
    if deadline == math.inf:  # small trees are cheap to time, and their costs matter most to the budget
        visits += [(context, count) for context, count in samples if count <= _SMALL_BATCH] * 3
    total = _SWEEPS * sum(count + _SMALL_BATCH for _, count in visits)
    done = 0
    for _ in range(_SWEEPS):
        for context, count in visits:
            progress("Measuring latency", done, total)
            samples[context, count].append(_time_pass(backend, cache, key, count, context))
            done += count + _SMALL_BATCH
        if time.perf_counter() > deadline:
            break
    progress("Measuring latency", total, total)
    return [[_median_milliseconds(samples[context, count]) for count in sizes] for context in contexts]


def _median_milliseconds(seconds: list[float]) -> float:
    return max(round(1000 * statistics.median(seconds), 3), 0.001)


def _time_pass(backend: Backend, cache: KVCache, key: ProfileKey, count: int, context: int) -> float:
    """Return the seconds that a forward pass of `count` tokens takes after `context` cached ones."""
    if cache.truncate(context) != context:
        cache.fill(context)
    # Equal tokens would all choose the same experts, which would make the pass too quick.
    batch = Batch.causal([_TOKEN_STRIDE * index % key.shape.vocab for index in range(count)], context)
    started = time.perf_counter()
    backend.forward(batch, cache)
    return time.perf_counter() - started
