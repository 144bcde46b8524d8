"""A job's elapsed time and whether it was interrupted, on which all its processes must agree."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from accelerate import Accelerator

from treespec_export.distill.workspace import Record


class Clock:
    """Measures a job's time across all its runs, and notices interruptions."""

    def __init__(self, accelerator: Accelerator, record: Record, started: float) -> None:
        """Continue from the record's seconds. `started` is the `time.monotonic()` at which this run began."""
        self._accelerator, self._record, self._origin = accelerator, record, started - record.seconds
        self.is_interrupted = False

    def elapsed(self) -> float:
        """Return the job's elapsed seconds by this process's own clock."""
        return time.monotonic() - self._origin

    def synchronize(self, anchors: int = 0) -> bool:
        """Update the record's time and token count alike in all processes. Return False if any was interrupted.

        `anchors` is the number of anchors that this process has trained on since the last call.
        """
        own = torch.tensor([[self.elapsed(), self.is_interrupted, anchors]], device=self._accelerator.device)
        clocks, interruptions, counts = self._accelerator.gather(own).T.tolist()
        self._record.seconds = max(clocks)
        self._record.trained_tokens += int(sum(counts))
        return not any(interruptions)

    @contextmanager
    def catch_signals(self) -> Iterator[None]:
        """Within the block, make SIGINT and SIGTERM set `is_interrupted` instead of ending the process."""

        def on_signal(*arguments: object) -> None:
            self.is_interrupted = True
            # Let a second Ctrl-C stop the job at once, except under a launcher, which sends a second one itself.
            if self._accelerator.num_processes == 1:
                signal.signal(signal.SIGINT, previous[signal.SIGINT])

        previous = {number: signal.signal(number, on_signal) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
