"""The CPU backend's threads, and how many of them to use while other programs want the cores too.

A thread that loses its core in the middle of a task holds up all the others. So one thread fewer is faster than one
too many. The number of threads never changes a result.
"""

import time

from treespec.utils.cpu_info import default_threads
from treespec_cpu import load_library
from treespec_cpu.program import Failure, Head, Pass, Program
from treespec_cpu.thread_pool import ThreadPool

_WINDOW_S = 0.12  # of forward passes, between two decisions. It spans several of the system's time slices
# One of n threads is worth 1 / n of the speed, and all of them wait while it is off its core. So they are too many if
# the cores that they lose, times n, exceed about this.
_MAX_LOSS = 0.6
_MAX_STALLED = 0.05  # of each waiting thread's time
_FIRST_WAIT_S, _LONGEST_WAIT_S = 0.25, 4.0  # of forward passes, before more threads are tried


class ThreadCount:
    """Follows the number of cores that the threads really get, which is their CPU time over the time that passes.

    Threads spin while a pass runs, so they fall short if the system runs something else in their place. But they also
    seem to while they wake up, or if CPU time is counted in coarse ticks, as on Windows. So they must have stalled too.
    """

    def __init__(self, maximum: int) -> None:
        self.value = self._maximum = maximum
        self._wall_s = self._cpu_s = self._stalled_s = 0.0  # of the present window
        self._wait_s, self._waited_s = _FIRST_WAIT_S, 0.0
        self._is_trial = False  # whether the present window has more threads than the last

    def record(self, wall_s: float, cpu_s: float, stalled_s: float) -> None:
        """Take the times of one forward pass."""
        self._wall_s += wall_s
        self._cpu_s += cpu_s
        self._stalled_s += stalled_s
        # A trial that fails costs time, so it ends as soon as it has stalled for as long as a whole window may.
        is_failing = self._is_trial and self._stalled_s > _MAX_STALLED * _WINDOW_S * (self.value - 1)
        if self._wall_s < _WINDOW_S and not is_failing:
            return
        cores = self._cpu_s / self._wall_s
        has_stalled = self._stalled_s > _MAX_STALLED * self._wall_s * (self.value - 1)
        self._waited_s += self._wall_s
        self._wall_s = self._cpu_s = self._stalled_s = 0.0
        if self.value > 1 and has_stalled and (self.value - cores) * self.value > _MAX_LOSS:
            self._wait_s = min(4 * self._wait_s, _LONGEST_WAIT_S) if self._is_trial else _FIRST_WAIT_S
            self.value, self._waited_s, self._is_trial = max(int(cores), 1), 0.0, False
        else:
            self._is_trial = self.value < self._maximum and self._waited_s >= self._wait_s
            self.value += self._is_trial


class CpuThreads:
    """The threads that a model and its draft model share. They start with the first program that runs."""

    def __init__(self, threads: int | None) -> None:
        """Use exactly `threads`, or by default one for each core that is free."""
        self.maximum = threads or default_threads()
        self._count = ThreadCount(self.maximum) if threads is None else None
        self._pool: ThreadPool | None = None

    def run(self, variant: int, program: Program, batch: Pass, head: Head) -> Failure | None:
        if self._pool is None:
            library = load_library()
            assert library
            self._pool = ThreadPool(library, self.maximum)
        if self._count is None:
            return self._pool.run(self.maximum, variant, program, batch, head)
        wall_s, cpu_s, stalled_s = time.perf_counter(), time.process_time(), self._pool.stalled_s
        failure = self._pool.run(self._count.value, variant, program, batch, head)
        self._count.record(time.perf_counter() - wall_s, time.process_time() - cpu_s, self._pool.stalled_s - stalled_s)
        return failure

    def dismiss(self) -> None:
        """Leave the cores to other threads until the next pass."""
        if self._pool:
            self._pool.dismiss()

    def close(self) -> None:
        if self._pool:
            self._pool.close()
            self._pool = None
