"""Verifying a weights file against its full hash, and remembering the result so that later starts need not.

The cache keeps a record for each hash, with the stamps of the copies that matched it. A copy is hashed again once its
stamp has changed. A record that is missing, damaged or cannot be written costs only that time.
"""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import BinaryIO

from treespec.bundle.hashing import StoredFile, full_hash
from treespec.errors import TreespecError
from treespec.utils.files import write_atomically
from treespec.utils.paths import digest, home
from treespec.utils.progress import Progress, no_progress
from treespec.utils.records import FileFormat, read_versioned

_FORMAT = FileFormat("treespec-verified", 1, "a record of verified weights")
_MOST_COPIES = 16
_SMALLEST_RECORDED = 16 << 20  # bytes. Hashing a smaller file takes hundredths of a second, so it gets no record
_SMALLEST_REPORTED = 256 << 20  # bytes. Hashing a smaller file is over before anyone has read a progress bar


@dataclass(frozen=True)
class FileStamp:
    """A file's identity, size and times. Writing to the file or replacing it changes them.

    The device's number is left out, since it may differ after a reboot, or between containers that share a volume.
    """

    inode: int
    size: int
    modified_ns: int
    changed_ns: int  # `cp -p` can set the other time, but not this one. On Windows it may be the time of creation

    @classmethod
    def of(cls, file: BinaryIO) -> "FileStamp":
        status = os.fstat(file.fileno())
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    @classmethod
    def at(cls, path: Path) -> "FileStamp":
        with path.open("rb") as file:  # on Windows, `stat` and `fstat` need not give the same times
            return cls.of(file)


@dataclass(frozen=True)
class _Record:
    copies: list[FileStamp]  # the most recently verified last


def verify_weights(file: BinaryIO, expected: StoredFile, progress: Progress, trust_record: bool = True) -> bool:
    """Tell whether an open file has the expected hash. With `trust_record`, a copy that matched before is not read."""
    stamp = FileStamp.of(file)  # taken first, so that a write during the hashing makes the record stale
    if stamp.size != expected.size:
        return False
    if trust_record and stamp in _read_copies(expected):
        return True
    matches = full_hash(file, progress if stamp.size >= _SMALLEST_REPORTED else no_progress) == expected.sha256
    record_verdict(stamp, expected, matches)
    return matches


def record_verdict(stamp: FileStamp, expected: StoredFile, matches: bool) -> None:
    """Remember that a copy has the expected hash, or forget that it had."""
    recorded = _read_copies(expected)
    if stamp.size < _SMALLEST_RECORDED or (stamp in recorded) == matches:
        return
    copies = [each for each in recorded if each != stamp] + [stamp] * matches
    with suppress(TreespecError):
        write_atomically(_record_path(expected), json.dumps(_FORMAT.header | asdict(_Record(copies[-_MOST_COPIES:]))))


def _read_copies(expected: StoredFile) -> list[FileStamp]:
    with suppress(TreespecError):
        return read_versioned(_Record, _record_path(expected), _FORMAT).copies
    return []


def _record_path(expected: StoredFile) -> Path:
    """Return the record's path. It depends on the format's version, so a later release's record is left alone."""
    return home() / "verified" / f"{digest([_FORMAT.header, expected.sha256])}.json"
