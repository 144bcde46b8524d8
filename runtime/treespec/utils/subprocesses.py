"""Running work in a child process, because it takes much memory or may crash. The child reports in lines of JSON."""

import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import psutil

from treespec.errors import (
    BackendError,
    HubUnreachableError,
    InvalidRequestError,
    NewerFormatError,
    ResourceError,
    TreespecError,
)
from treespec.utils.files import error_class_for
from treespec.utils.progress import Progress

# The exit statuses of a process that was ended from outside: SIGKILL, as from Linux's out-of-memory killer; SIGTERM,
# as from earlyoom; and Windows' STATUS_NO_MEMORY.
_KILLED_STATUSES = (-9, -15, 0xC0000017)
# The classes of error that a child can report, by name. A subclass is reported as the first of these that it extends.
_ERROR_CLASSES = {
    kind.__name__: kind
    for kind in (ResourceError, BackendError, InvalidRequestError, NewerFormatError, HubUnreachableError, TreespecError)
}
_FREE_MEMORY = "Close other programs, add swap, or choose a smaller model."
_GPU_WORKER, _WORKER_FLAG = "treespec.engine.gpu_worker", "--treespec-worker"
# Holds the parent's process id. On Windows, getppid() would give that of a virtual environment's launcher.
_PARENT = "TREESPEC_PARENT"

_is_prepared = False
logger = logging.getLogger(__name__)


def run_child(
    module: str,
    arguments: Sequence[str],
    progress: Progress,
    subject: str,
    remedy: str,
    variables: Mapping[str, str] | None = None,
) -> Any:
    """Run `module` in a child process, and return the result that it reports.

    An error that the child reports is raised here with its class. Otherwise a child that was killed raises a
    ResourceError, and one that crashed a BackendError. `subject` begins both messages, and `remedy` ends a crash's.
    `variables` are added to the child's environment.
    """
    command, settings = _command(module, arguments, subject), dict[str, Any]()
    settings["creationflags"] = getattr(subprocess, "CREATE_NO_WINDOW", 0)
    settings["env"] = {**os.environ, **(variables or {}), _PARENT: str(os.getpid())}
    outcome: dict[str, Any] = {}
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors, **settings) as child,
    ):
        try:
            for line in child.stdout or ():
                outcome |= (message := json.loads(line) if line.startswith(b'{"') and line.endswith(b"\n") else {})
                if "notice" in message:
                    logger.warning("%s", message["notice"])
                if "stage" in message:
                    progress(message["stage"], message["done"], message["total"])
        except BaseException:
            child.terminate()
            child.wait()
            raise
        status = child.wait()
        if status in _KILLED_STATUSES:
            raise ResourceError(f"{subject} was killed, most likely because memory ran out. {_FREE_MEMORY}")
        if "error" in outcome:
            raise _ERROR_CLASSES.get(outcome["error_class"], TreespecError)(outcome["error"])
        if status:
            errors.seek(0)
            last_line = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise BackendError(f"{subject} ended with status {status} ({last_line or 'it crashed'}). {remedy}")
    return outcome.get("result")


def _command(module: str, arguments: Sequence[str], subject: str) -> list[str]:
    """Return the command that runs `module`. A frozen app can run only the GPU worker, through its own executable."""
    if not getattr(sys, "frozen", False):
        # -P keeps modules in the working directory, which may be a checkpoint's code, from being imported.
        return [sys.executable, "-P", "-m", module, *arguments]
    if module != _GPU_WORKER or not _is_prepared:  # the executable would start the app a second time
        raise TreespecError(f"{subject} needs a child process. Call treespec.freeze_support() as the app starts.")
    return [sys.executable, _WORKER_FLAG, *arguments]


def freeze_support() -> None:
    """Let a frozen app serve as treespec's child process. Call it first thing as the app starts.

    In a child process that treespec started, it does the child's work and never returns.
    """
    global _is_prepared
    _is_prepared = True
    if getattr(sys, "frozen", False) and sys.argv[1:2] == [_WORKER_FLAG]:
        try:
            import_module(_GPU_WORKER).main(*sys.argv[2:])
        except Exception as error:  # left to itself, a windowed app would show a dialog and wait
            os.write(2, f"\n{error!r}".encode(errors="replace"))
            sys.exit(1)
        sys.exit(0)


def report(**message: object) -> None:
    """Send a message from the child to its parent."""
    # A windowed app has no sys.stdout. The first newline ends any line that a library has left unfinished.
    with open(1, "wb", closefd=False) as pipe:
        pipe.write(f"\n{json.dumps(message)}\n".encode())


@contextmanager
def reporting() -> Iterator[Progress]:
    """In the child, pass log notices and any expected error on to the parent. Yield a `Progress` that reports too."""
    logging.getLogger("treespec").addHandler(_ReportedNotices())
    try:
        yield lambda stage, done, total: report(stage=stage, done=done, total=total)
    except TreespecError as error:
        name = next(name for name, kind in _ERROR_CLASSES.items() if isinstance(error, kind))
        report(error=str(error), error_class=name)
        raise
    except MemoryError:
        report(error=f"There is not enough memory. {_FREE_MEMORY}", error_class=ResourceError.__name__)
        raise
    except OSError as error:
        remedy = "Check the free memory, the free disk space and the permissions."
        report(error=f"{error}. {remedy}", error_class=error_class_for(error).__name__)
        raise


def end_with_parent() -> None:
    """Make this process exit soon after its parent does, since nobody else can use its work."""

    def watch(parent: psutil.Process) -> None:
        while parent.is_running():
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(
        target=watch, args=[psutil.Process(int(os.environ.get(_PARENT, os.getppid())))], daemon=True
    ).start()


def unwind_when_terminated() -> None:
    """Make SIGTERM raise KeyboardInterrupt, so that the process cleans up as it does after Ctrl-C."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)


class _ReportedNotices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        report(notice=record.getMessage())
