"""Finding files in the Hugging Face cache without huggingface_hub, whose import would slow every start."""

import os
import re
from pathlib import Path

from treespec.bundle.hub_names import HubModel

_SNAPSHOT = re.compile(r"(?P<folder>.*/models--(?P<owner>[^/]+?)--(?P<name>[^/]+)/snapshots/[^/]+)(/.*)?")


def hub_cache() -> Path:
    """Return the cache's folder, which need not exist."""
    caches = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    default = f"{os.environ.get('HF_HOME', f'{caches}/huggingface')}/hub"
    folder = os.environ.get("HF_HUB_CACHE", os.environ.get("HUGGINGFACE_HUB_CACHE", default))
    return Path(os.path.expandvars(os.path.expanduser(folder)))  # noqa: PTH111 (the method raises for an unknown user)


def repository_folder(model: HubModel) -> Path:
    """Return the repository's folder in the cache, which need not exist."""
    return hub_cache() / f"models--{model.repository.replace('/', '--')}"


def cached_snapshot(model: HubModel) -> Path:
    """Return the folder of the commit that the cache has for the model's revision. It may be partial or missing."""
    repository = repository_folder(model)
    try:
        commit = (repository / "refs" / model.revision).read_text("ascii").strip()
    except (OSError, ValueError):  # a commit has no such file
        commit = model.revision
    return repository / "snapshots" / commit


def split_cached_path(path: Path) -> tuple[str, Path] | None:
    """Return the repository and the snapshot that a path lies in, or None if it is outside every such cache."""
    found = _SNAPSHOT.fullmatch(path.as_posix())
    return (f"{found['owner']}/{found['name']}", Path(found["folder"])) if found else None


def commit_of(model: HubModel, path: Path) -> str:
    """Return the commit of a snapshot in the cache, or of a file inside one."""
    return path.relative_to(repository_folder(model) / "snapshots").parts[0]
