"""The threads that run programs. source/thread_pool.h divides the work among them."""

import ctypes
import threading
import weakref
from contextlib import suppress
from queue import SimpleQueue

import numpy as np
from numpy.typing import NDArray

from treespec_cpu import Library
from treespec_cpu.program import Failure, Head, Pass, Program

MAX_THREADS = 256  # must match source/thread_pool.h
_ALIGNMENT = 128


class ThreadPool:
    """Runs programs on the caller's thread and on `size - 1` workers. Only one thread may call it at a time."""

    def __init__(self, library: Library, size: int) -> None:
        assert 1 <= size <= MAX_THREADS
        self._functions = library.functions
        memory = np.zeros(self._functions.thread_pool_size() + _ALIGNMENT, np.uint8)
        self._state = memory[-memory.ctypes.data % _ALIGNMENT :]
        self._address = ctypes.c_void_p(self._state.ctypes.data)
        self._calls: list[SimpleQueue[bool]] = []
        self._workers: list[threading.Thread] = []
        self._stop = weakref.finalize(self, _stop, self._calls)  # also for a pool that is dropped and never closed
        with suppress(RuntimeError):  # the system allows no more threads, so the others will steal those ones' tasks
            for number in range(1, size):
                self._calls.append(calls := SimpleQueue[bool]())
                worker = threading.Thread(
                    None, _work, "treespec-cpu", (library, self._state, number, calls), daemon=True
                )
                worker.start()
                self._workers.append(worker)

    def run(self, threads: int, variant: int, program: Program, batch: Pass, head: Head) -> Failure | None:
        """Run a program and its output head on this many of the threads, with the kernels of one ISA variant."""
        for calls in self._calls[: threads - 1]:
            if calls.empty():  # even a worker that is still spinning gets a call, since it may be about to stop
                calls.put(True)
        operations = program.operations
        failure = self._functions.run_program(
            self._address, threads, variant, operations, len(operations), ctypes.byref(batch), ctypes.byref(head)
        )
        return Failure(failure) if failure else None

    @property
    def stalled_s(self) -> float:
        """The time that threads have spent in waits so long that some thread had probably lost its core."""
        return float(self._functions.stalled_seconds(self._address))

    def dismiss(self) -> None:
        """Stop the workers' spinning at once, because other threads are about to need the cores."""
        self._functions.dismiss(self._address)

    def close(self) -> None:
        self._stop()
        self.dismiss()
        for worker in self._workers:
            worker.join()


def _work(library: Library, state: NDArray[np.uint8], number: int, calls: SimpleQueue[bool]) -> None:
    address = ctypes.c_void_p(state.ctypes.data)
    while calls.get():
        library.functions.serve(address, number)


def _stop(queues: list[SimpleQueue[bool]]) -> None:
    for calls in queues:
        calls.put(False)
