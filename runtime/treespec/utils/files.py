"""Reading text as people save it, and writing files whole or not at all."""

import codecs
import errno
import json
import os
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from treespec.errors import ResourceError, TreespecError

MAX_TEXT_BYTES = 64 << 20

_RESOURCE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENOMEM)
_PAUSES_S = (0.02, 0.1, 0.3, 0.6)

# UTF-32 comes first because its little-endian mark begins with UTF-16's.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_stream(stream: BinaryIO, name: str) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, into text with LF line ends."""
    return _decoded(stream.read(MAX_TEXT_BYTES + 1), name)


def read_lines(stream: BinaryIO, name: str) -> Iterator[str]:
    """Like `read_stream`, but UTF-8 comes a line at a time, so that another program can hold a conversation."""
    for number, line in enumerate(iter(lambda: stream.readline(MAX_TEXT_BYTES + 1), b""), 1):
        if is_wide := b"\0" in line or _encoding_of(line) != "utf-8":  # characters that a byte cannot split
            line += stream.read(MAX_TEXT_BYTES)
        yield from _decoded(line, name if is_wide else f"Line {number} of {name}").removesuffix("\n").split("\n")


def _decoded(data: bytes, name: str) -> str:
    if len(data) > MAX_TEXT_BYTES:
        raise TreespecError(f"{name} is larger than the limit of {MAX_TEXT_BYTES >> 20} MB. Pass a smaller part.")
    try:
        text = data.decode(_encoding_of(data))
    except UnicodeDecodeError as error:
        raise TreespecError(f"{name} is not UTF-8 or UTF-16 text (see byte {error.start}). Save it as UTF-8.") from None
    if "\0" in text:
        raise TreespecError(f"{name} holds binary data. Pass a text file.")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _encoding_of(data: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows as zero bytes that keep to one side of each pair.
    if b"\0" not in data:
        return "utf-8"
    even, odd = data[0::2].count(0), data[1::2].count(0)
    if len(data) % 2 == 0 and max(even, odd) > max(len(data) // 16, 4 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def read_text(path: Path) -> str:
    with _opened(path) as stream:
        return read_stream(stream, str(path))


def read_file_lines(path: Path) -> Iterator[str]:
    with _opened(path) as stream:
        yield from read_lines(stream, str(path))


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    _refuse_impossible(path)
    try:
        with path.open("rb") as stream:
            yield stream
    except OSError as error:
        raise TreespecError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from None


def _refuse_impossible(path: Path) -> None:
    if "\0" in str(path):
        raise TreespecError(f"No file can be called {str(path)!r}. Take out the null character.")


def trimmed(text: str) -> str:
    """Without the blank lines that editors leave around a text. The first line keeps its indentation."""
    text = text.rstrip()
    return text[text.rfind("\n", 0, len(text) - len(text.lstrip())) + 1 :]


def read_json_object(path: Path, remedy: str) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise TreespecError(f"{path} is not valid JSON ({error}). {remedy}") from None
    if not isinstance(value, dict):
        raise TreespecError(f"{path} does not hold a JSON object. {remedy}")
    return value


def error_class_for(error: OSError) -> type[TreespecError]:
    """Return ResourceError if disk space or memory ran out, and TreespecError for any other failure."""
    return ResourceError if error.errno in _RESOURCE_ERRNOS else TreespecError


def replace_patiently(source: Path, destination: Path) -> None:
    """Windows refuses while any program has either open, as a virus scanner does for a moment after a write."""
    for pause in _PAUSES_S if sys.platform == "win32" else ():
        with suppress(PermissionError):
            source.replace(destination)
            return
        time.sleep(pause)
    source.replace(destination)


def write_atomically(path: Path, content: str | memoryview, mode: int = 0o666) -> None:
    _refuse_impossible(path)
    partial = path.parent / f".{path.name}.{uuid.uuid4().hex[:8]}.partial"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as stream:
                stream.write(content.encode() if isinstance(content, str) else content)
                stream.flush()
                os.fsync(stream.fileno())
            replace_patiently(partial, path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise error_class_for(error)(
            f"Cannot write {path}: {error.strerror}. Free some space or choose another place."
        ) from None
