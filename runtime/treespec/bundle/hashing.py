"""Hashing the files of a bundle and its engines, to notice one that is damaged or replaced."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from treespec.utils.progress import Progress, no_progress

_PIECE_BYTES = 1 << 20


@dataclass(frozen=True)
class StoredFile:
    """A file's size and hashes, as a manifest or an engine's record stores them."""

    size: int
    sha256: str
    sampled_sha256: str  # from `sampled_hash`, for a file that is too large to hash at every load


def describe_file(path: Path) -> StoredFile:
    """Hash a whole file."""
    with path.open("rb") as stream:
        return StoredFile(path.stat().st_size, full_hash(stream, no_progress), sampled_hash(path))


def full_hash(file: BinaryIO, progress: Progress) -> str:
    """Hash an open file from its start."""
    digest, size, done = hashlib.sha256(), os.fstat(file.fileno()).st_size, 0
    file.seek(0)
    while piece := file.read(_PIECE_BYTES):
        digest.update(piece)
        progress("Checking the weights", done := done + len(piece), size)
    return digest.hexdigest()


def sampled_hash(path: Path) -> str:
    """Hash 4 KB from each of 256 evenly spaced places, which is quick even for a file of gigabytes."""
    digest, size = hashlib.sha256(), path.stat().st_size
    with path.open("rb") as stream:
        for place in range(256):
            stream.seek(max(size - 4096, 0) * place // 255)
            digest.update(stream.read(4096))
    return digest.hexdigest()
