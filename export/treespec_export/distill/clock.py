"""A job's time and its interruption, which all its processes must see alike."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from accelerate import Accelerator

from treespec_export.distill.workspace import Record


class Clock:
    def __init__(self, accelerator: Accelerator, record: Record, started: float) -> None:
        """`started` is when this run began. The record has the seconds of earlier ones."""
        self._accelerator, self._record, self._origin = accelerator, record, started - record.seconds
        self.is_interrupted = False

    def elapsed(self) -> float:
        """By this process's own reckoning."""
        return time.monotonic() - self._origin

    def agree(self, anchors: int = 0) -> bool:
        """Bring the record to one time and one count in all processes. Return whether they go on."""
        own = torch.tensor([[self.elapsed(), self.is_interrupted, anchors]], device=self._accelerator.device)
        clocks, interruptions, counts = self._accelerator.gather(own).T.tolist()
        self._record.seconds = max(clocks)
        self._record.trained_tokens += int(sum(counts))
        return not any(interruptions)

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        def note(*arguments: object) -> None:
            self.is_interrupted = True
            if self._accelerator.num_processes == 1:  # a second Ctrl-C does not wait. A launcher sends one of its own
                signal.signal(signal.SIGINT, before[signal.SIGINT])

        before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
