"""Reading text and JSON as people save them, and writing files atomically."""

import errno
import glob
import io
import json
import os
import re
import shutil
import stat
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, cast

from treespec.errors import ResourceError, TreespecError

MAX_TEXT_BYTES = 64 << 20

_RESOURCE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENOMEM)
_RACE_ERRNOS = (errno.ENOENT, errno.EEXIST, errno.ENOTEMPTY, errno.EBUSY)
_PAUSES_S = (0.02, 0.04, 0.06, 0.08, 0.1, 0.15, 0.2, 0.35)
_NAME_IN_PARTIAL = 55  # characters of a name that its temporary file repeats, so that this one fits in 255 bytes too
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")  # as the surrogateescape handler leaves it


def read_stream(stream: BinaryIO, name: str) -> str:
    """Read a whole stream as text with LF line ends. `name` begins any error's message.

    The standard library recognises UTF-8, UTF-16 and UTF-32 by the first four bytes. Without a byte-order mark, it
    recognises the last two only if the text begins with a character of Latin-1.
    """
    data = _read_bytes(stream, name)
    with _wrap_decoding_errors(name):
        text = data.decode(json.detect_encoding(data))
    return _require_text(text, name).replace("\r\n", "\n").replace("\r", "\n")


def read_lines(stream: BinaryIO, name: str) -> Iterator[str]:
    """Yield each line as soon as it arrives, so that another program can hold a conversation through a pipe.

    The encodings are those of `read_stream`. The size limit applies to each line, and not to the stream.
    """
    buffered = stream if isinstance(stream, io.BufferedReader) else io.BufferedReader(cast(io.RawIOBase, stream))
    # With surrogateescape, the lines before an invalid byte are still yielded, and the error can name its line.
    text = io.TextIOWrapper(buffered, json.detect_encoding(buffered.peek(4)), "surrogateescape")
    try:
        with _wrap_decoding_errors(name):
            for number, line in enumerate(iter(lambda: text.readline(MAX_TEXT_BYTES + 1), ""), 1):
                _require_size(len(line), where := f"Line {number} of {name}")
                if _UNDECODED_BYTE.search(line):
                    raise _not_text(where)
                yield _require_text(line, where).removesuffix("\n")
    finally:
        text.detach()  # or the wrapper would close the caller's stream


def _read_bytes(stream: BinaryIO, name: str) -> bytes:
    data = stream.read(MAX_TEXT_BYTES + 1)
    _require_size(len(data), name)
    return data


def _require_size(size: int, name: str) -> None:
    if size > MAX_TEXT_BYTES:
        raise TreespecError(f"{name} is larger than the limit of {MAX_TEXT_BYTES >> 20} MB. Pass a smaller part.")


def _require_text(text: str, name: str) -> str:
    """Return the text without leading byte-order marks, or raise if it is binary data."""
    if "\0" in text:
        raise _not_text(name)
    return text.lstrip("\ufeff")


@contextmanager
def _wrap_decoding_errors(name: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise _not_text(name) from None


def _not_text(name: str) -> TreespecError:
    return TreespecError(f"{name} holds binary data, or text in an encoding that is not recognised. Save it as UTF-8.")


def read_text(path: Path) -> str:
    """Read a file as `read_stream` reads a stream."""
    with _open_for_reading(path) as stream:
        return read_stream(stream, str(path))


def read_file_lines(path: Path) -> Iterator[str]:
    """Read a file as `read_lines` reads a stream."""
    with _open_for_reading(path) as stream:
        yield from read_lines(stream, str(path))


@contextmanager
def _open_for_reading(path: Path) -> Iterator[BinaryIO]:
    _refuse_null_character(path)
    try:
        with path.open("rb") as stream:
            yield stream
    except OSError as error:
        raise TreespecError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from None


def _refuse_null_character(path: Path) -> None:
    if "\0" in str(path):
        raise TreespecError(f"No file can be called {str(path)!r}. Take out the null character.")


def list_folder(folder: Path) -> list[Path]:
    """Return a folder's entries in order. Anything that is no folder, or cannot be read, has none."""
    with suppress(OSError):
        return sorted(folder.iterdir())
    return []


def strip_blank_lines(text: str) -> str:
    """Remove the blank lines that editors leave around a text. The first line keeps its indentation."""
    text = text.rstrip()
    return text[text.rfind("\n", 0, len(text) - len(text.lstrip())) + 1 :]


def read_json_object(path: Path, remedy: str) -> dict[str, Any]:
    """Read a JSON object in any Unicode encoding. `remedy` ends the message if the file holds none."""
    with _open_for_reading(path) as stream:
        return parse_json_object(_read_bytes(stream, str(path)), path, remedy)


def parse_json_object(content: str | bytes, path: Path, remedy: str) -> dict[str, Any]:
    """Parse a JSON object that came from `path`."""
    try:
        with _wrap_decoding_errors(str(path)):
            value = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise TreespecError(f"{path} is not valid JSON ({error}). {remedy}") from None
    if not isinstance(value, dict):
        raise TreespecError(f"{path} does not hold a JSON object. {remedy}")
    return value


def error_class_for(error: OSError) -> type[TreespecError]:
    """Return ResourceError if disk space or memory ran out, and TreespecError for any other failure."""
    return ResourceError if error.errno in _RESOURCE_ERRNOS else TreespecError


@contextmanager
def wrap_write_errors(destination: Path) -> Iterator[None]:
    """Turn an OSError into a TreespecError that names a folder which the user chose."""
    try:
        yield
    except OSError as error:
        kind = error_class_for(error)
        remedy = "Free some space or choose" if kind is ResourceError else "Choose"
        raise kind(f"Cannot write {destination}: {error.strerror or error}. {remedy} another folder.") from None


def retry_rename(rename: Callable[[], object]) -> None:
    """Call `rename`, and for about a second call it again if something else is briefly in its way.

    Windows refuses a rename while any program has the file open, as a virus scanner does just after a write. And on any
    system, another process may be renaming the same folder.
    """
    for pause in _PAUSES_S:
        try:
            rename()
            return
        except OSError as error:
            is_locked = sys.platform == "win32" and isinstance(error, PermissionError)
            if not is_locked and error.errno not in _RACE_ERRNOS:
                raise
        time.sleep(pause)
    rename()


def write_atomically(path: Path, content: str | memoryview, mode: int = 0o666) -> None:
    """Write a file under a temporary name and then rename it, so that no reader ever sees a part of it.

    A symbolic link is followed. An existing file keeps its permissions, and `mode` applies only to a new one. A
    read-only file is refused, as is a folder, a pipe or a device. Temporary files that a killed process left are
    removed.
    """
    _refuse_null_character(path)
    try:
        exists = _check_replaceable(path)
        target = Path(os.path.realpath(path))
        target.parent.mkdir(parents=True, exist_ok=True)
        prefix = f".{target.name[:_NAME_IN_PARTIAL]}."
        # One of these may belong to a write that is still going on. That write then starts again, and since it does not
        # clear up a second time, two writers cannot hold each other up for ever.
        for leftover in target.parent.glob(f"{glob.escape(prefix)}{'[0-9a-f]' * 8}.partial"):
            with suppress(OSError):
                leftover.unlink()
        is_written = False
        while not is_written:
            partial = target.with_name(f"{prefix}{uuid.uuid4().hex[:8]}.partial")
            is_written = _write_and_rename(partial, target, content, None if exists else mode)
    except OSError as error:
        kind = error_class_for(error)
        remedy = "Free some space" if kind is ResourceError else "Check the path and its permissions,"
        raise kind(f"Cannot write {path}: {error.strerror}. {remedy} or choose another place.") from None


def _check_replaceable(path: Path) -> bool:
    """Tell whether there is a file at `path`. Raise if something is there that a rename must not replace."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return False
    if not stat.S_ISREG(status.st_mode):
        kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe, a socket or a device"
        raise TreespecError(f"Cannot write {path}: it is {kind}. Name a regular file.")
    if not os.access(path, os.W_OK):  # a rename would need only the folder's permission
        raise TreespecError(f"Cannot write {path}: it is read-only. Make it writable, or choose another name.")
    return True


def _write_and_rename(partial: Path, target: Path, content: str | memoryview, mode: int | None) -> bool:
    """Write `partial` with `mode`, or else with the target's permissions, and rename it to `target`.

    Return False if another writer removed it first.
    """
    is_renamed = False

    def rename() -> None:
        nonlocal is_renamed
        with suppress(FileNotFoundError):
            partial.replace(target)
            is_renamed = True

    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode or 0o600)) as stream:
            if mode is None:
                copy_permissions(target, partial)
            stream.write(content.encode() if isinstance(content, str) else content)
            stream.flush()
            os.fsync(stream.fileno())
        retry_rename(rename)
    finally:
        partial.unlink(missing_ok=True)
    return is_renamed


def copy_permissions(old: Path, new: Path) -> None:
    """Give a file or folder the owner, group, mode and access control list of the one that it is about to replace.

    What this user may not set, or the file system does not store, is left out.
    """
    with suppress(OSError):
        wanted, own = old.stat(), new.stat()
        if sys.platform != "win32":
            for owner, group in ((-1, wanted.st_gid), (wanted.st_uid, -1)):  # only root may do the second
                with suppress(OSError):
                    os.chown(new, owner, group)
        shutil.copystat(old, new)
        os.utime(new, ns=(own.st_atime_ns, own.st_mtime_ns))  # `copystat` copied the times too
        if new.stat().st_gid != wanted.st_gid:  # the old group's rights must not go to another group
            new.chmod(stat.S_IMODE(wanted.st_mode) & ~stat.S_IRWXG)


def read_start(path: Path, size: int) -> bytes:
    """Return up to the first `size` bytes of a file, or none if it cannot be read."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(size)
    return b""
