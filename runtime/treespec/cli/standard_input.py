"""Finding out what is on standard input, without reading it or waiting for it."""

import os
import stat
import sys
from pathlib import Path


def is_standard_input(path: Path) -> bool:
    """Tell whether a path, such as /dev/stdin, names the file that standard input comes from."""
    try:
        return os.path.samestat(path.stat(), os.fstat(sys.stdin.fileno()))
    except (OSError, ValueError):
        return False


def may_have_input() -> bool:
    """Tell whether standard input is a file or a pipe that has not reached its end.

    An empty pipe counts while it is open, because a slow writer cannot be told from one that will never write.
    """
    try:
        descriptor = sys.stdin.fileno()
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode):
            return os.lseek(descriptor, 0, os.SEEK_CUR) < status.st_size
        is_pipe = stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode)  # Node and ksh pipe through sockets
        return is_pipe and not _has_ended(descriptor)
    except (OSError, ValueError):  # it is closed, or is no real file
        return False


def _has_ended(pipe: int) -> bool:
    """Tell whether a pipe is empty and its writer has closed it."""
    if sys.platform == "win32":
        import _winapi
        import msvcrt

        try:
            _winapi.PeekNamedPipe(msvcrt.get_osfhandle(pipe))
        except BrokenPipeError:
            return True
        return False
    import fcntl
    import select
    import termios

    is_ready = bool(select.select([pipe], [], [], 0)[0])
    return is_ready and not any(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)))
