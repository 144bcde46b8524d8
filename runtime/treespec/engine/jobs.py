"""The scheduler's jobs, and its policy: which job runs next, and which hold KV caches.

Jobs run first come, first served, and one keeps the model until it ends. But a job that is read on demand computes only
when its reader asks. If that reader stays away, or reads another stream instead, the next job runs. The first is then
paused and keeps its KV cache, so that it can go on without another prefill.
"""

import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial

from treespec.core.outputs import Event
from treespec.decoding.base import ForwardPass, Step
from treespec.engine.request import Request
from treespec.errors import ModelClosedError
from treespec.utils.progress import Progress

# How long others wait for a stream's reader to ask for the next event. Switching jobs is not free: a GPU must swap
# KV caches, and every started job holds one.
PATIENCE_S = 0.5
MAX_STARTED = 4  # the most jobs that hold a KV cache. One more preempts the one that ran longest ago

Observer = Callable[[Step, float], None]  # called with each step and its seconds


@dataclass(eq=False)
class Job:
    """A request in the scheduler, with the callbacks of the client that waits for it."""

    request: Request
    deliver: Callable[[Event | BaseException], None]  # gets the events, or a final error. It must not block or raise
    progress: Progress  # for the latency profile, which the first request on a new device has to measure
    observer: Observer | None = None
    on_demand: bool = False  # whether it runs only until its next event, and then waits to be submitted again
    streams: bool = True  # False delivers only the last event, so that the client is not woken for each round
    is_cancelled: bool = False
    # Held during each forward pass for this job. Whoever holds it after a cancellation has the request to itself.
    running: threading.Lock = field(default_factory=threading.Lock)
    # Only the scheduler changes the rest.
    reader: Hashable | None = None  # the thread or task that is waiting for it, or last was
    is_wanted: bool = False  # whether its client is waiting for an event
    has_ended: bool = False
    step_s: float = 0.0  # spent on the present step so far


class _CancelledError(Exception):
    """Stops a measurement that a cancelled job began."""


class JobQueue:
    """All unfinished jobs. It is not thread-safe, so the scheduler lets only one thread use it at a time."""

    def __init__(self) -> None:
        self.unfinished: list[Job] = []  # in the order of their arrival
        self.started: list[Job] = []  # those that hold KV caches, with the one that ran last at the end
        self._delivered_at = 0.0  # when the last event was delivered

    def add(self, job: Job, reader: Hashable | None) -> None:
        """Note that `reader` is waiting for a job's next event. A job that is already here keeps its place."""
        job.reader, job.is_wanted = reader, True
        if job not in self.unfinished:
            self.unfinished.append(job)

    def choose(self) -> tuple[Job | None, float | None]:
        """Return the job to advance. If there is none, return how long to wait before choosing again."""
        last = self.started[-1] if self.started else None
        if last and last.is_wanted:
            return last, None
        if not (waiting := [job for job in self.unfinished if job.is_wanted]):
            return None, None
        # A reader that is waiting for another job cannot ask for the last one's next event, so nobody waits for it.
        if last and all(job.reader != last.reader for job in waiting):
            patience_s = self._delivered_at + PATIENCE_S - time.monotonic()
            if patience_s > 0:
                return None, patience_s
        return waiting[0], None

    def advance(self, job: Job) -> bool:
        """Run one forward pass for a job. Return whether that made an event or failed."""
        with job.running:
            try:
                outcome: Event | BaseException | None = None if job.is_cancelled else self._run_pass(job)
            except _CancelledError:
                outcome = None
            except BaseException as error:
                outcome = error
            if outcome is not None:
                job.is_wanted, self._delivered_at = not job.on_demand, time.monotonic()
            is_last = isinstance(outcome, BaseException) or (outcome is not None and outcome.reply is not None)
            if job.is_cancelled or is_last:
                self.end(job)
            if outcome is not None and (job.streams or is_last):
                job.deliver(outcome)
            return outcome is not None

    def _run_pass(self, job: Job) -> Event | None:
        sequence, output = job.request.sequence, job.request.output
        if not self.started or self.started[-1] is not job:
            self._switch_to(job)
        started_at = time.perf_counter()
        work = sequence.propose()
        step = sequence.accept(work.backend.forward(work.batch, work.cache)) if isinstance(work, ForwardPass) else work
        output.add_time(seconds := time.perf_counter() - started_at)
        job.step_s += seconds
        if step is None:
            return None
        if job.observer:
            job.observer(step, job.step_s)
        job.step_s = 0.0
        return output.process(step)

    def _switch_to(self, job: Job) -> None:
        if job in self.started:
            self.started.remove(job)
        else:
            if len(self.started) == MAX_STARTED:
                self.started.pop(0).request.sequence.release()
            job.request.sequence.start(partial(_report_progress, job))
        self.started.append(job)

    def end(self, job: Job) -> None:
        """Remove a job, and give its KV caches back."""
        job.has_ended = True
        if job in self.started:
            if job is self.started[-1]:
                self._delivered_at = 0.0  # any job that is left was paused already, so nobody need wait for its reader
            self.started.remove(job)
            job.request.sequence.release()
        if job in self.unfinished:
            self.unfinished.remove(job)

    def preempt_all(self) -> None:
        """Take all KV caches back. Each unfinished job is prefilled again when it next runs."""
        while self.started:
            self.started.pop(0).request.sequence.release()

    def close(self) -> None:
        """Finish the job that is running to its end, if there is one, and fail all the others."""
        for job in [job for job in self.started if not job.on_demand]:
            while not job.has_ended:
                self.advance(job)
        for job in self.unfinished:
            if job.is_wanted:
                job.deliver(ModelClosedError())
        self.unfinished.clear()
        self.preempt_all()


def _report_progress(job: Job, stage: str, done: int, total: int) -> None:
    if job.is_cancelled:
        raise _CancelledError
    job.progress(stage, done, total)
