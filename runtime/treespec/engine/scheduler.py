"""The scheduler: it owns a model, and its thread serves one queue of commands from all clients.

Requests run first come, first served, and one keeps the model until it ends. But a request that is read on demand
computes only when its reader asks. If that reader stays away, or reads another stream instead, the next request runs.
The first is then paused and keeps its KV cache, so that it can go on without another prefill.
"""

import atexit
import sys
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue

from treespec.core.outputs import Event
from treespec.decoding.base import ForwardPass, Step
from treespec.engine.request import Request
from treespec.errors import TreespecError
from treespec.utils.progress import Progress

# How long others wait for a stream's reader to ask for the next event. Switching requests is not free: a GPU must swap
# KV caches, and every started request holds one.
PATIENCE_S = 0.5
MAX_STARTED = 4  # the most requests that hold a KV cache. One more preempts the one that ran longest ago
_EXIT_PAUSE_S = 1.0

Observer = Callable[[Step, float], None]  # called with each step and its seconds


class ModelClosedError(TreespecError):
    def __init__(self, message: str = "This model is closed. Load it again.") -> None:
        super().__init__(message)


@dataclass(eq=False)
class Job:
    """A request in the scheduler, with the callbacks of the client that waits for it."""

    request: Request
    deliver: Callable[[Event | BaseException], None]  # it must neither block nor raise. An exception ends the job
    progress: Progress  # for the latency profile, which the first request on a new device has to measure
    observer: Observer | None = None
    on_demand: bool = False  # whether it runs only until its next event, and then waits to be submitted again
    is_cancelled: bool = False
    # Held during each forward pass for this job. Whoever holds it after a cancellation has the request to itself.
    running: threading.Lock = field(default_factory=threading.Lock)
    # The rest belongs to the scheduler.
    reader: Hashable | None = None  # the thread or task that is waiting for it, or last was
    is_wanted: bool = False  # whether its client is waiting for an event
    has_ended: bool = False
    step_s: float = 0.0  # spent on the present step so far


class _CancelledError(Exception):
    """Stops a measurement that a cancelled job began."""


def _report_progress(job: Job, stage: str, done: int, total: int) -> None:
    if job.is_cancelled:
        raise _CancelledError
    job.progress(stage, done, total)


class Scheduler:
    """Any thread may call its public methods, which put commands into the queue."""

    def __init__(self) -> None:
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._sending = threading.RLock()  # guards the next two
        self._is_closed = False
        self._thread = threading.Thread()  # `_send` starts the real one
        self._is_idle = False  # whether that thread is waiting for a command
        # The model and all the attributes below belong to the thread that holds this lock, which is `_owner`.
        self._model_lock = threading.RLock()
        self._owner: int | None = None
        self._jobs: list[Job] = []  # all that have not ended, in the order of their arrival
        self._started: list[Job] = []  # those that hold KV caches, the one that ran last at the end
        self._delivered_at = 0.0  # when the last event was delivered
        self._is_serving, self._pause_s = True, 0.0

    def submit(self, job: Job, reader: Hashable | None = None) -> None:
        """Ask for a job's events, or for its next one if it runs on demand. `reader` identifies who waits for it."""
        if not (job.on_demand and self._advance_on_this_thread(job, reader)):
            self._send(partial(self._want, job, reader))

    def cancel(self, job: Job) -> None:
        """End a job after its present forward pass. It takes no lock, so signal handlers and finalizers may call it."""
        if not (job.is_cancelled or job.has_ended):
            job.is_cancelled = True
            self._commands.put(partial(self._end, job))

    def preempt_all(self, then: Callable[[], None]) -> None:
        """Between two forward passes, take all KV caches back and call `then`. Wait until that is done."""
        self._call(partial(self._preempt_all, then))

    def close(self, then: Callable[[], None]) -> None:
        """Fail all jobs, call `then` and stop the thread. A job that is running to its end may finish first."""
        with suppress(ModelClosedError):
            self._call(partial(self._shut_down, then), closes=True)

    def abandon(self) -> None:
        """Let the thread end, once no client is left. Like `cancel`, a finalizer may call it."""
        self._commands.put(partial(self._shut_down, lambda: None))

    def _call(self, function: Callable[[], None], closes: bool = False) -> None:
        """Have the scheduler's thread call a function, and wait for it."""
        done: Future[None] = Future()

        def run() -> None:
            try:
                function()
                done.set_result(None)
            except BaseException as error:
                done.set_exception(error)

        self._send(run, closes)
        if self._owner != threading.get_ident():  # a signal handler or a callback cannot wait for its own thread
            done.result()

    def _send(self, command: Callable[[], None], closes: bool = False) -> None:
        with self._sending:
            if self._is_closed:
                raise ModelClosedError
            self._is_closed = closes
            if not (is_running := self._thread.is_alive()):
                # This is the first command, or the first in the child of a fork. There the parent's queue and lock
                # may have been copied while its thread was using them.
                self._commands, self._model_lock, self._is_idle = SimpleQueue(), threading.RLock(), False
            if sys.is_finalizing() or (closes and not is_running):
                self._pause_s = 0.0
                self._carry_out(command)  # no thread can run any more, or none is worth starting
                return
            if not is_running:
                self._thread = threading.Thread(target=self._serve, name="treespec-scheduler", daemon=True)
                self._thread.start()
            self._commands.put(command)

    def _advance_on_this_thread(self, job: Job, reader: Hashable | None) -> bool:
        """Run the next pass of the job that ran last, if the scheduler is idle. Return whether it gave an event.

        This is only a shortcut for a stream's reader. Waking the scheduler's thread and being woken by it would add
        two thread switches to every round, which a GPU would spend idle.
        """
        if not (self._is_idle and self._owner is None and self._commands.empty()):
            return False
        thread, lock = threading.get_ident(), self._model_lock
        try:  # the lock is acquired in here, so that a Ctrl-C just after that cannot leave it held
            if not lock.acquire(blocking=False):
                return False
            self._owner, job.reader = thread, reader
            has_delivered = bool(self._started) and self._started[-1] is job and self._advance(job)
            if job.has_ended and self._jobs:
                self._commands.put(lambda: None)  # this wakes the scheduler's thread for the next job
            return has_delivered
        finally:
            if self._owner == thread:
                self._owner = None
            try:  # noqa: SIM105 (a Ctrl-C could strike within `suppress`)
                lock.release()
            except RuntimeError:  # it was not acquired
                pass

    def _serve(self) -> None:
        """Carry out commands and advance jobs until the model is closed. This is the body of the scheduler's thread."""
        atexit.register(self._pause_for_exit)
        timeout = None
        while self._is_serving:
            timeout = self._carry_out(self._wait_for_command(timeout))
            if self._pause_s:
                time.sleep(self._pause_s)
                timeout = self._pause_s = 0.0
        with self._sending:
            self._is_closed = True
        while not self._commands.empty():  # so that nobody is left waiting for an answer
            self._commands.get()()
        atexit.unregister(self._pause_for_exit)

    def _carry_out(self, command: Callable[[], None]) -> float | None:
        """Run a command, and then advance jobs until another arrives. Return how long to wait for the next one."""
        with self._model_lock:
            self._owner = threading.get_ident()
            command()
            job, timeout = self._choose_job()
            while job and self._commands.empty() and not self._pause_s:
                self._advance(job)
                job, timeout = self._choose_job()
            self._owner = None
            return timeout

    def _pause_for_exit(self) -> None:
        """Finish the present forward pass, and start no other for a moment, so that Python can exit in between.

        Exiting during a pass aborts the process. It is only a pause, since a later exit handler may need the model.
        """

        def pause() -> None:
            self._pause_s = _EXIT_PAUSE_S

        with suppress(ModelClosedError):
            self._call(pause)

    def _wait_for_command(self, timeout: float | None) -> Callable[[], None]:
        self._is_idle = True
        try:
            return self._commands.get(timeout=timeout)
        except Empty:
            return lambda: None
        finally:
            self._is_idle = False

    # All that follows runs with `_model_lock` held.

    def _choose_job(self) -> tuple[Job | None, float | None]:
        """Return the job to advance. If there is none, return how long to wait for a command before choosing again."""
        last = self._started[-1] if self._started else None
        if last and last.is_wanted:
            return last, None
        if not (waiting := [job for job in self._jobs if job.is_wanted]):
            return None, None
        # A reader that is waiting for another job cannot ask for the last one's next event, so nobody waits for it.
        if last and all(job.reader != last.reader for job in waiting):
            patience_s = self._delivered_at + PATIENCE_S - time.monotonic()
            if patience_s > 0:
                return None, patience_s
        return waiting[0], None

    def _advance(self, job: Job) -> bool:
        """Run one forward pass for a job. Return whether that gave its client an event or an error."""
        with job.running:
            try:
                outcome: Event | BaseException | None = None if job.is_cancelled else self._run_pass(job)
            except _CancelledError:
                outcome = None
            except BaseException as error:
                outcome = error
            if outcome is not None:
                job.is_wanted, self._delivered_at = not job.on_demand, time.monotonic()
            if job.is_cancelled or isinstance(outcome, BaseException) or (outcome and outcome.reply):
                self._end(job)
            if outcome is not None:
                job.deliver(outcome)
            return outcome is not None

    def _run_pass(self, job: Job) -> Event | None:
        sequence, output = job.request.sequence, job.request.output
        if not self._started or self._started[-1] is not job:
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
        if job in self._started:
            self._started.remove(job)
        else:
            if len(self._started) == MAX_STARTED:
                self._started.pop(0).request.sequence.release()
            job.request.sequence.start(partial(_report_progress, job))
        self._started.append(job)

    def _want(self, job: Job, reader: Hashable | None) -> None:
        job.reader, job.is_wanted = reader, True
        if job not in self._jobs:
            self._jobs.append(job)

    def _end(self, job: Job) -> None:
        job.has_ended = True
        if job in self._started:
            if job is self._started[-1]:
                self._delivered_at = 0.0  # any job that is left was paused already, so nobody need wait for its reader
            self._started.remove(job)
            job.request.sequence.release()
        if job in self._jobs:
            self._jobs.remove(job)

    def _preempt_all(self, then: Callable[[], None]) -> None:
        while self._started:
            self._started.pop(0).request.sequence.release()
        then()

    def _shut_down(self, then: Callable[[], None]) -> None:
        for job in [job for job in self._started if not job.on_demand]:
            while job in self._jobs:
                self._advance(job)
        for job in self._jobs:
            if job.is_wanted:
                job.deliver(ModelClosedError())
        self._jobs, self._is_serving = [], False
        self._preempt_all(then)
