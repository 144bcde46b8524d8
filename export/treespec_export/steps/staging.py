"""Putting a bundle in place atomically.

Each export works in a hidden folder of its own beside the destination, and renames the finished bundle into place. It
holds a lock in that folder for as long as it runs, so a later export can recognise and remove the folder of one that
was killed.
"""

import errno
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path

from filelock import FileLock

from treespec.backends.nvidia.registry import SPECS
from treespec.backends.nvidia.spec import TURING
from treespec.backends.nvidia.startup.engines import bundled_engine, record_path
from treespec.bundle.hashing import StoredFile
from treespec.bundle.manifest import DRAFT_MODEL, MANIFEST, WEIGHTS, read_raw_manifest
from treespec.bundle.schema import DRAFTER, TARGET
from treespec.bundle.verification import FileStamp, record_verdict
from treespec.errors import NewerFormatError, TreespecError
from treespec.utils.files import copy_permissions, retry_rename, wrap_write_errors
from treespec.utils.records import parse_record


def check_destination(destination: Path) -> None:
    """Raise unless the destination is a new name, an empty folder or a bundle."""
    with wrap_write_errors(destination):
        _files_to_carry_over(destination.resolve())


@contextmanager
def staged(destination: Path, size: int) -> Iterator[Path]:
    """Yield an empty folder with room for `size` bytes. It becomes `destination` if the block raises nothing."""
    with wrap_write_errors(destination):
        destination = destination.resolve()
        destination.parent.mkdir(parents=True, exist_ok=True)
        prefix = f".{destination.name}.partial-"
        _clear_up_after_others(prefix, destination)
        if size > (free := shutil.disk_usage(destination.parent).free):
            raise OSError(errno.ENOSPC, _describe_shortage(size, free))
        workspace = destination.with_name(prefix + uuid.uuid4().hex[:8])
        try:
            with FileLock(workspace / "lock"):
                (workspace / "new").mkdir(parents=True)
                yield workspace / "new"
                _swap(workspace, destination)
        finally:
            _clear_up(workspace, destination)


def _describe_shortage(size: int, free: int) -> str:
    """Say how much space is needed and how much is free, in the largest unit that tells the two apart."""
    units = (("MB", 10**6), ("KB", 10**3), ("bytes", 1))
    unit, scale = next(
        (unit, scale) for unit, scale in units if size - free >= scale and (size >= 10 * scale or scale == 1)
    )
    return f"it needs {-(-size // scale):,} {unit}, and the disk has {free // scale:,} {unit} free"


def _files_to_carry_over(destination: Path) -> list[Path]:
    """List the user's own files in the bundle that is about to be replaced. Raise if the folder is not a bundle."""
    if not destination.exists():
        return []
    if Path.cwd().is_relative_to(destination) or os.path.ismount(destination):
        raise TreespecError(f"{destination} holds the working directory or is a drive. Export into a folder inside it.")
    if destination.is_dir() and not any(destination.iterdir()):
        return []
    try:
        manifest = read_raw_manifest(destination)
        own_files = {MANIFEST, *manifest.get("files", ()), *([DRAFT_MODEL] if manifest.get("draft_model") else [])}
    except NewerFormatError:
        raise
    except (TreespecError, TypeError):
        if not destination.exists():  # another export is swapping it just now
            return []
        raise TreespecError(
            f"{destination} exists and is not a treespec bundle, so it was left as it is. Choose another folder."
        ) from None
    backends = [backend for backend, spec in SPECS.items() if spec.builds_engine]
    engines = [bundled_engine(destination, *each) for each in product(backends, ([], [TURING]), (TARGET, DRAFTER))]
    own_files |= {path.name for path in (*engines, *map(record_path, engines))}
    return [path for path in destination.iterdir() if path.name not in own_files]


def _clear_up_after_others(prefix: str, destination: Path) -> None:
    """Remove the hidden folders of exports to this destination that were killed."""
    for workspace in destination.parent.iterdir():
        if workspace.name.startswith(prefix) and any((workspace / name).exists() for name in ("new", "old")):
            with suppress(OSError):  # this includes the lock's Timeout, if that export is still running
                with FileLock(workspace / "lock", blocking=False):
                    pass
                _clear_up(workspace, destination)


def _swap(workspace: Path, destination: Path) -> None:
    """Move any old bundle into the workspace, and the new bundle into its place."""
    new = workspace / "new"
    for path in filter(Path.is_file, new.rglob("*")):
        _sync(path)
    written = list(new.rglob("*"))

    def rename_both() -> None:
        for kept in _files_to_carry_over(destination):
            _carry_over(kept, new / kept.name)
        if destination.exists():
            _keep_permissions(destination, new, written)
            shutil.rmtree(workspace / "old", ignore_errors=True)
            destination.rename(workspace / "old")
        _record_weights(written)
        new.rename(destination)

    retry_rename(rename_both)  # another export may put its bundle in place between the two renames
    if sys.platform != "win32":
        with suppress(OSError):  # not every file system syncs folders
            _sync(destination.parent)


def _record_weights(written: list[Path]) -> None:
    """Record that the new weights match their hashes, which the export has just computed, so that no load repeats that.

    It follows any change of their permissions, which would change their stamps. Renaming their folder does not.
    """
    for path in written:
        if path.name == WEIGHTS:
            expected = parse_record(StoredFile, read_raw_manifest(path.parent)["files"][WEIGHTS])
            record_verdict(FileStamp.at(path), expected, matches=True)


def _keep_permissions(old: Path, new: Path, written: list[Path]) -> None:
    """Give the new bundle the permissions of the old one. A file that the old one lacks gets its manifest's."""
    for path in written:
        counterpart = old / path.relative_to(new)
        if counterpart.exists() and counterpart.is_dir() == path.is_dir():
            copy_permissions(counterpart, path)
        elif path.is_file():
            copy_permissions(old / MANIFEST, path)
    copy_permissions(old, new)


def _carry_over(source: Path, copy: Path) -> None:
    if os.path.lexists(copy):
        return
    if source.is_dir() and not source.is_symlink():
        shutil.copytree(source, copy, symlinks=True)
    else:
        shutil.copy2(source, copy, follow_symlinks=False)


def _clear_up(workspace: Path, destination: Path) -> None:
    """Remove a workspace, after putting the old bundle back if the swap was left half done."""
    if (workspace / "old").exists() and not destination.exists():  # the export stopped between the two renames
        (workspace / "old").rename(destination)
    shutil.rmtree(workspace, ignore_errors=True)


def _sync(path: Path) -> None:
    """Flush a file or a folder to the disk."""
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
