"""Which jobs hold KV caches.

Jobs start first come, first served, as far as their number and their caches' memory allow. One that loses its place is
preempted: its cache goes back to the pool, where it finds it again unless that has been evicted.
"""

import logging
import time
from collections.abc import Callable, Sequence

from treespec.backends.base import Backend
from treespec.core.tree import shared_length
from treespec.decoding.base import Decoder
from treespec.engine.job import Job

# A stream whose reader stays away is preempted for memory only after as long as its prefill took, within these bounds.
# Otherwise two streams that are read slowly would evict each other, and be prefilled again, every few rounds.
MIN_PATIENCE_S, MAX_PATIENCE_S = 0.5, 5.0
_MIN_AWAITED = 32  # a job waits for another to prefill their common prefix only if that saves this many tokens

logger = logging.getLogger(__name__)


class RunningJobs:
    def __init__(self, decoder: Decoder, backend: Backend, parallel: int) -> None:
        self.jobs: list[Job] = []  # in the order in which they started
        self._decoder, self._backend, self._parallel = decoder, backend, parallel

    def admit(self, waiting: Sequence[Job], start: Callable[[Job], bool]) -> float | None:
        """Start waiting jobs in their order. If one must wait for a paused job, return for how many seconds."""
        if not self.jobs:  # a Ctrl-C on a reader's thread may have kept a cache from being given back
            for pool in self._decoder.pools:
                pool.drop_lent()
        for job in waiting:
            if any(_will_share_prefix(other, job) for other in self.jobs):
                continue
            while not (self._has_memory_for(job) and len(self.jobs) < self._max_jobs):
                if not (paused := [other for other in self.jobs if not other.may_run]):
                    return None
                victim = min(paused, key=_patience_ends_at)
                if not self._has_memory_for(job) and (wait_s := _patience_ends_at(victim) - time.monotonic()) > 0:
                    return wait_s
                self.preempt(victim)
            if start(job):
                self.jobs.append(job)
        return None

    def preempt(self, job: Job) -> None:
        self.jobs.remove(job)
        try:
            job.request.sequence.release()
        except Exception:  # it must not stop the scheduler's thread
            logger.exception("A KV cache could not be given back.")

    def fit_memory(self) -> None:
        """Keep the caches within their limit. If those in use outgrow it, paused jobs give way, and then the latest."""
        pools = self._decoder.pools
        for pool in pools:
            pool.update()
        while len(self.jobs) > (1 if pools[0].is_overfull() else self._max_jobs):
            self.preempt(min(reversed(self.jobs), key=lambda job: job.may_run))

    @property
    def _max_jobs(self) -> int:
        """It may fall at any pass, if a GPU finds no memory for a further cache."""
        sharing = self._backend.max_sequences
        return min(self._parallel, sharing) if sharing > 1 else self._parallel

    def _has_memory_for(self, job: Job) -> bool:
        return all(pool.has_room_for(job.length) for pool in self._decoder.pools) or not self.jobs


def _patience_ends_at(paused: Job) -> float:
    return paused.active_at + min(max(paused.request.output.prefill_s, MIN_PATIENCE_S), MAX_PATIENCE_S)


def _will_share_prefix(running: Job, waiting: Job) -> bool:
    """Tell whether one job is busy prefilling tokens that the other needs. If so, see that they can be copied."""
    sequence = running.request.sequence
    status = sequence.status
    if status.prefilled is None or running.was_left_out:
        return False
    shared = shared_length(running.request.prompt_ids, waiting.request.prompt_ids[:-1])
    is_worthwhile = status.prefilled < shared and shared - status.cached_tokens >= _MIN_AWAITED
    return is_worthwhile and status.prefilled < sequence.share_prefix(shared)
