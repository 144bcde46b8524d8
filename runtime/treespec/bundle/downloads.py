"""The checkpoints that treespec has downloaded. They lie in the Hugging Face cache, among other programs' files."""

import sys
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from treespec.bundle.bundle_cache import CachedBundle, cache_label, cached_bundles, expand_short_name
from treespec.bundle.hub_cache import hub_cache, repository_folder
from treespec.bundle.hub_listing import FOLDER, Listing
from treespec.bundle.hub_names import HubModel
from treespec.errors import TreespecError
from treespec.utils.paths import file_lock, wrap_os_errors
from treespec.utils.progress import no_progress
from treespec.utils.subprocesses import run_child


@dataclass
class Download:
    """All that treespec fetched for one revision and tag of a model, whether or not its export was finished."""

    model: HubModel
    snapshots: list[Path] = field(default_factory=list)  # one for each commit that the revision has stood for
    files: list[Path] = field(default_factory=list)  # entries of those snapshots, and partial downloads

    @property
    def name(self) -> str:
        return str(self.model)

    @property
    def folder(self) -> Path:
        return repository_folder(self.model)

    @property
    def size(self) -> int:
        return sum(stored_sizes(self.files).values())


def stored_sizes(files: list[Path]) -> dict[Path, int]:
    """Return the size of each file that these paths lead to. A snapshot's entries are links, which may share one."""
    sizes = {}
    for path in files:
        with suppress(OSError, RuntimeError):  # the link is broken, or is a loop
            sizes[path.resolve()] = path.stat().st_size
    return sizes


def downloads() -> list[Download]:
    """List the downloads that still have files, sorted by name."""
    found: dict[HubModel, Download] = {}
    with wrap_os_errors(hub_cache()):
        for records in hub_cache().glob(f"models--*/{FOLDER}"):
            folder = records.parent
            repository = folder.name.removeprefix("models--").replace("--", "/")
            for snapshot in sorted({folder / "snapshots" / path.stem for path in records.rglob("*.json")}):
                for tag, listing in Listing.read_all(snapshot).items():
                    partial = [path for path in folder.glob("blobs/*.incomplete") if _etag(path) in listing.etags]
                    for model in (HubModel(repository, revision, tag) for revision in listing.revisions):
                        download = found.setdefault(model, Download(model))
                        download.snapshots.append(snapshot)
                        download.files += [*listing.own_files(snapshot).values(), *partial]
    return sorted((each for each in found.values() if each.files), key=lambda each: each.name.casefold())


def _etag(partial: Path) -> str:
    return partial.name.split(".")[0]


def find_download(model: str) -> Download | None:
    """Return the download of a model that is named by an id, an address or a short name."""
    label = cache_label(expand_short_name(model, cached_bundles()))
    return next((each for each in downloads() if each.model.label == label), None)


def downloads_only_for(bundles: list[CachedBundle]) -> list[Download]:
    """Return the downloads that these bundles were exported from, and no other cached bundle."""
    names = {name for each in bundles for name in each.hub_models}
    names -= {name for each in cached_bundles() if each not in bundles for name in each.hub_models}
    return [each for each in downloads() if each.name in names]


def unrecorded_copies(bundles: list[CachedBundle]) -> list[str]:
    """Return the bundles' repositories that are in the Hugging Face cache without a download of treespec's.

    Another program fetched those, or the first release, which kept no record.
    """
    recorded = {each.model.repository for each in downloads()}
    models = (HubModel.of(name) for each in bundles for name in each.hub_models)
    return sorted({model.repository for model in models if repository_folder(model).is_dir()} - recorded)


def free_download(download: Download) -> int:
    """Delete a download's files, and return the bytes freed. A child process does it, since it needs the library."""
    if getattr(sys, "frozen", False) or find_spec("treespec_export") is None:
        command = f"hf cache rm model/{download.model.repository}"
        raise TreespecError(f"This installation cannot free downloads. Run `{command}`.")
    subject, remedy = f"Freeing the download of {download.name}", "`hf cache rm` can delete it too."
    with wrap_os_errors(download.folder), file_lock(download.model.label, f"exporting {download.name}"):
        return int(run_child("treespec_export.checkpoint.freeing", [download.name], no_progress, subject, remedy))
