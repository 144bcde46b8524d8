"""A program on a real pseudo-terminal, and an emulator that shows what a person would see."""

import fcntl
import os
import re
import select
import struct
import subprocess
import sys
import termios
import time
from contextlib import suppress

import pyte

ROWS, COLUMNS = 24, 100


class Terminal:
    def __init__(self, *arguments, env=()):
        self._controller, device = os.openpty()
        fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("4H", ROWS, COLUMNS, 0, 0))
        self.screen, self.received = pyte.HistoryScreen(COLUMNS, ROWS, history=10_000), b""
        self.screen.write_process_input = self.type  # it reports the cursor's place, as terminals do
        self._stream = pyte.ByteStream(self.screen)
        inherited = {name: value for name, value in os.environ.items() if name not in ("NO_COLOR", "COLUMNS", "LINES")}
        self.process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env=inherited | {"TERM": "xterm-256color", **dict(env)},
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),  # so that Ctrl-C is a signal
            **dict.fromkeys(["stdin", "stdout", "stderr"], device),
        )
        os.close(device)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.wait()
        os.close(self._controller)

    @property
    def rows(self):
        """Cells, with those that have scrolled away."""
        rows = [*self.screen.history.top, *(self.screen.buffer[row] for row in range(ROWS))]
        return [[row[column] for column in range(COLUMNS)] for row in rows]

    @property
    def text(self):
        return "\n".join("".join(cell.data for cell in row).rstrip() for row in self.rows).rstrip()

    def type(self, keys):
        os.write(self._controller, keys.encode())

    def wait_for(self, pattern, since=0):
        deadline = time.monotonic() + 90
        while not re.search(pattern, self.text[since:], re.DOTALL):
            assert time.monotonic() < deadline and self.process.poll() is None, self.text
            self._read()
        return self.text[since:]

    def enter(self, keys):
        """What appears from this prompt up to the next."""
        since = len(self.wait_for(r">>>\Z"))
        self.type(keys + "\r")
        return self.wait_for(r"\n>>>\Z", since).removesuffix(">>>").strip()

    def leave(self):
        self.wait_for(r">>>\Z")
        self.type("\x04")
        deadline = time.monotonic() + 60
        while self.process.poll() is None and time.monotonic() < deadline:
            self._read()
        return self.process.returncode

    def _read(self):
        if select.select([self._controller], [], [], 0.05)[0]:
            with suppress(OSError):  # the program has ended
                self.received += (data := os.read(self._controller, 65536))
                self._stream.feed(data)
