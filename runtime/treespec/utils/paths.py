"""treespec's cache folder, which holds bundles, engines, kernels and profiles, and the locks on its contents."""

import hashlib
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from treespec.utils.files import error_class_for

logger = logging.getLogger(__name__)


def home() -> Path:
    """Return the cache folder: TREESPEC_HOME if it is set, and else the platform's usual place."""
    if chosen := os.environ.get("TREESPEC_HOME"):
        return Path(chosen).expanduser().absolute()
    from platformdirs import user_cache_path  # imported late, so that it is optional if TREESPEC_HOME is set

    return user_cache_path("treespec", appauthor=False)


def digest(value: object) -> str:
    """Return a short hash of JSON data, for use in a file's name."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]


@contextmanager
def wrap_os_errors(subject: object) -> Iterator[None]:
    """Turn an OSError into a TreespecError. The message names `subject` if the error names no file."""
    try:
        yield
    except OSError as error:
        raise error_class_for(error)(
            f"Cannot use {error.filename or subject}: {error.strerror}. "
            "Check its permissions and free space. TREESPEC_HOME moves treespec's cache."
        ) from None


@contextmanager
def file_lock(name: str, activity: str) -> Iterator[None]:
    """Hold a lock across processes. If another holds it, say that it is doing `activity`, and wait."""
    (home() / "locks").mkdir(parents=True, exist_ok=True)
    lock = FileLock(home() / "locks" / name)
    try:
        held = lock.acquire(timeout=1)
    except Timeout:
        logger.warning("Waiting for another process that is %s.", activity)
        held = lock.acquire()
    with held:
        yield
