"""Timing single forward passes, for both the quick and the full measurement."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from treespec.backends.base import Backend, Batch
from treespec.profiling.profile import ProfileKey

STAGE = "Measuring latency"  # the name under which progress is reported
BATCH_SIZES = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)  # those of a table without buckets

_TOKEN_STRIDE = 97


class Sample(NamedTuple):
    seconds: float
    cpu_seconds: float  # of all the process's threads together


class PassTimer:
    """Runs passes in a KV cache of its own, so that cached prompts stay as they are."""

    def __init__(self, backend: Backend, key: ProfileKey) -> None:
        self._backend, self._cache, self._vocab = backend, backend.new_cache(), key.shape.vocab

    def time(self, context: int, size: int) -> Sample:
        """Time a forward pass of `size` tokens after `context` cached ones."""
        if self._cache.state_bytes and self._cache.pending_tokens and len(self._cache.tokens) == context:
            # A round's pass first replays the tokens that the round before accepted. Which they were does not matter.
            self._cache.commit([0])
            del self._cache.tokens[context:]
        if self._cache.truncate(context) != context:
            self._cache.fill(context)
        # Equal tokens would all choose the same experts, which would make the pass too quick.
        batch = Batch.causal([_TOKEN_STRIDE * index % self._vocab for index in range(size)], context)
        cpu_started, started = time.process_time(), time.perf_counter()
        self._backend.forward(batch, self._cache)
        return Sample(max(time.perf_counter() - started, 1e-9), time.process_time() - cpu_started)


def sizes_up_to(limit: float, counts: Sequence[int]) -> list[int]:
    """Return the batch sizes up to `limit`, or else 1 and 2: a table needs two sizes, and these always fit."""
    sizes = [count for count in counts if count <= limit]
    return sizes if len(sizes) > 1 else [1, 2]


def to_milliseconds(seconds: float) -> float:
    return max(round(1000 * seconds, 3), 0.001)
