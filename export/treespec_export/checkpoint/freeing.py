"""The child process that deletes treespec's download of a model, and leaves other programs' files as they are.

In the Hugging Face cache, a repository's `snapshots/COMMIT/NAME` is a link to one of its `blobs`, which several commits
may share. A blob may in turn be a link into a store that all repositories share. Without links, as on most Windows
machines, the snapshot holds the file itself.
"""

import os
import shutil
import sys
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from huggingface_hub import DeleteCacheStrategy

from treespec.bundle.downloads import Download, downloads, stored_sizes
from treespec.bundle.hub_listing import listing_path
from treespec.errors import TreespecError
from treespec.utils.subprocesses import report, reporting


def delete_download(download: Download) -> int:
    """Delete the download's files, and the blobs that nothing else links to. Return the bytes freed."""
    repository, own, sizes = download.folder, set(download.files), stored_sizes(download.files)
    blobs = _blobs_of(own, repository) - _blobs_of(set(repository.glob("snapshots/**/*")) - own, repository)
    for folder in {path.parent for path in own | blobs}:
        if folder.is_dir() and not os.access(folder, os.W_OK):
            raise TreespecError(f"Cannot free {download.name}: {folder} is read-only. Make it writable.")
    for path in own:  # before the blobs, so that no link is ever broken
        path.unlink(missing_ok=True)
    _delete_blobs(blobs, repository.parent)
    for snapshot in download.snapshots:
        _remove_records(snapshot, download.model.tag)
    if not any(repository.glob("snapshots/*")) and not any(repository.glob("blobs/*")):
        shutil.rmtree(repository)  # only the library's notes are left
    return sum(size for path, size in sizes.items() if not path.exists())


def _blobs_of(paths: set[Path], repository: Path) -> set[Path]:
    """Return the repository's blobs that these paths link to. A link to any other place is not followed."""
    targets = (path.parent / path.readlink() for path in paths if path.is_symlink())
    blobs = repository / "blobs"
    return {blobs / target.name for target in targets if target.parent.resolve() == blobs.resolve()}


def _delete_blobs(blobs: set[Path], cache: Path) -> None:
    """Delete blobs through the library, which then frees what no repository needs in the shared store."""
    has_store = any(each.name == "cache_dir" for each in fields(DeleteCacheStrategy))  # early releases have none
    store: dict[str, Any] = {"cache_dir": cache} if has_store else {}
    none = frozenset[Path]()
    DeleteCacheStrategy(0, blobs=frozenset(blobs), refs=none, repos=none, snapshots=none, **store).execute()
    for left in filter(Path.exists, blobs):  # the library only logs a failure
        raise TreespecError(f"Cannot delete {left}. Close any program that uses it, and run `hf cache rm`.")


def _remove_records(snapshot: Path, tag: str | None) -> None:
    """Remove a snapshot's listing. If the snapshot is empty, remove it too, with the branches that point at it."""
    listing_path(snapshot, tag).unlink(missing_ok=True)
    for folder in (*sorted(filter(Path.is_dir, snapshot.rglob("*")), reverse=True), snapshot):
        with suppress(OSError):  # it has another program's files
            folder.rmdir()
    if not snapshot.exists():
        for ref in filter(Path.is_file, list(snapshot.parents[1].glob("refs/**/*"))):
            if ref.read_bytes().strip() == snapshot.name.encode():
                ref.unlink()


if __name__ == "__main__":
    with reporting():
        report(result=sum(delete_download(each) for each in downloads() if each.name == sys.argv[1]))
