"""The folder in which bundles, engines, kernels and profiles are cached."""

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
    if chosen := os.environ.get("TREESPEC_HOME"):
        return Path(chosen).expanduser().absolute()
    from platformdirs import user_cache_path  # only here, so that a clone runs without it where the folder is chosen

    return user_cache_path("treespec", appauthor=False)


def digest(value: object) -> str:
    """A short name for JSON data."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]


@contextmanager
def wrap_os_errors(subject: object) -> Iterator[None]:
    """For work on a model's files and on the cache."""
    try:
        yield
    except OSError as error:
        raise error_class_for(error)(
            f"Cannot use {error.filename or subject}: {error.strerror}. "
            "Check its permissions and free space. TREESPEC_HOME moves treespec's cache."
        ) from None


@contextmanager
def file_lock(name: str, activity: str) -> Iterator[None]:
    """Keep other processes from making the same thing at the same time."""
    (home() / "locks").mkdir(parents=True, exist_ok=True)
    lock = FileLock(home() / "locks" / name)
    try:
        held = lock.acquire(timeout=1)
    except Timeout:
        logger.warning("Waiting for another process that is %s.", activity)
        held = lock.acquire()
    with held:
        yield
