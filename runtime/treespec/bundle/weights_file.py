"""Reading a bundle's weights while the model is in use, and noticing if the file is changed meanwhile.

The file is read and never mapped. Touching a mapping of a file that has been truncated, as `cp` does to its
destination, ends the process with SIGBUS, and a mapping shows new bytes without a sign.
"""

import os
import threading
import weakref
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from treespec.bundle.manifest import WEIGHTS, Bundle
from treespec.bundle.verification import FileStamp, verify_weights
from treespec.errors import TreespecError
from treespec.utils.paths import wrap_os_errors
from treespec.utils.progress import no_progress


class WeightsFile:
    """An open weights file. It stays readable if the bundle is moved, removed, or replaced by a new export."""

    def __init__(self, bundle: Bundle) -> None:
        self._path, self._expected = bundle.folder / WEIGHTS, bundle.manifest.files.get(WEIGHTS)
        with wrap_os_errors(self._path):
            self._file = self._path.open("rb", buffering=0)
            weakref.finalize(self, self._file.close)
            self._accepted = bundle.stamps.get(WEIGHTS) or FileStamp.of(self._file)
        self._rejected: FileStamp | None = None  # so that wrong contents are not hashed again for every request
        self._position_lock = threading.Lock()

    def require_unchanged(self) -> None:
        """Raise unless the file holds the weights that were loaded.

        If its stamp has changed, it is hashed. So the model works again once the same bytes are back.
        """
        try:
            if (stamp := FileStamp.of(self._file)) == self._accepted:
                return
            if stamp == self._rejected or not self._has_same_contents(stamp):
                self._rejected = stamp
                raise self._changed()
        except OSError as error:
            raise self._unreadable(error) from None
        self._accepted = stamp

    def read(self, pieces: Iterable[tuple[int, NDArray[Any]]]) -> None:
        """Fill each contiguous array with the bytes at its offset, or raise if the file has changed."""
        self.require_unchanged()
        stamp = self._accepted
        try:
            is_complete = all(self._fill(array.data.cast("B"), offset) for offset, array in pieces)
            # A write changes the file's times before its bytes, so this notices any that the reads have seen.
            if not is_complete or FileStamp.of(self._file) != stamp:
                raise self._changed()
        except OSError as error:
            raise self._unreadable(error) from None

    def _has_same_contents(self, stamp: FileStamp) -> bool:
        is_unlinked = os.fstat(self._file.fileno()).st_nlink == 0
        if is_unlinked and replace(stamp, changed_ns=self._accepted.changed_ns) == self._accepted:
            return True  # a new export has taken its place, which is no reason to pause for a hash
        with self._position_lock:
            return self._expected is not None and verify_weights(self._file, self._expected, no_progress)

    def _fill(self, buffer: memoryview, offset: int) -> bool:
        """Read until the buffer is full, and return False if the file ends first."""
        while buffer:
            if hasattr(os, "preadv"):  # it needs no file position, which a forked process would share
                count = os.preadv(self._file.fileno(), [buffer], offset)
            else:
                with self._position_lock:
                    self._file.seek(offset)
                    count = self._file.readinto(buffer)
            if not count:
                return False
            buffer, offset = buffer[count:], offset + count
        return True

    def _changed(self) -> TreespecError:
        return TreespecError(
            f"{self._path} was overwritten while the model was in use. Once it is whole, load the model again."
        )

    def _unreadable(self, error: OSError) -> TreespecError:
        return TreespecError(f"Cannot read {self._path}: {error.strerror}. Check its disk, and load the model again.")
