"""Finding a model's weights among the snapshots that the Hugging Face cache has of its repository.

The cache records one commit for each branch. The files of other tags may still lie in the snapshots of earlier ones.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from treespec.bundle.hub_cache import cached_snapshot, repository_folder
from treespec.bundle.hub_listing import Listing, present_files
from treespec.bundle.hub_names import MAIN, HubModel
from treespec.bundle.hub_tags import choose_gguf, wants_gguf
from treespec.errors import TreespecError


def revision_snapshots(model: HubModel) -> Iterator[Path]:
    """Yield the revision's snapshot, which may be missing, and then its earlier ones, the newest first."""
    yield (current := cached_snapshot(model))
    repository, named = repository_folder(model), set()
    for ref in repository.glob("refs/**/*"):
        with suppress(OSError, ValueError):
            named.add(ref.read_text("ascii").strip())
    for snapshot in sorted(repository.glob("snapshots/*"), key=lambda path: -path.stat().st_mtime):
        revisions = {name for listing in Listing.read_all(snapshot).values() for name in listing.revisions}
        if not revisions and current.name in named and snapshot.name not in named:  # another program downloaded it
            revisions = {MAIN}
        if snapshot != current and model.revision in revisions:
            yield snapshot


def parts_in_snapshot(model: HubModel, snapshot: Path) -> list[Path]:
    """Return the parts of the GGUF file that the model stands for at a commit, if any. They may be missing."""
    files = {*present_files(snapshot), *(name for each in Listing.read_all(snapshot).values() for name in each.files)}
    with suppress(TreespecError):
        return [snapshot / name for name in choose_gguf(model, files)] if wants_gguf(model, files) else []
    return []


def is_whole(parts: list[Path]) -> bool:
    return bool(parts) and all(path.is_file() for path in parts)


def cached_gguf(model: HubModel) -> Path | None:
    """Return the first part of the newest whole copy of the model's GGUF file."""
    copies = (parts_in_snapshot(model, snapshot) for snapshot in revision_snapshots(model))
    return next((parts[0] for parts in copies if is_whole(parts)), None)


def has_weights(model: HubModel) -> bool:
    """Tell whether weights of the model are in the cache."""
    has_safetensors = not model.tag and any(any(each.glob("*.safetensors")) for each in revision_snapshots(model))
    return has_safetensors or cached_gguf(model) is not None
