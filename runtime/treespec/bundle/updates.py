"""Deciding when a cached bundle is out of date, from files on this machine alone."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from treespec.bundle.manifest import Bundle
from treespec.bundle.schema import EXPORTER_REVISION
from treespec.utils.paths import digest, home

CHECKPOINT_SUFFIXES = (".json", ".jinja", ".safetensors")  # of the files that an export reads

_RETRY_AFTER_S = 7 * 24 * 3600


@dataclass(frozen=True)
class Update:
    """A reason to export a cached bundle again."""

    reason: str  # completes "The cached bundle of MODEL ..."
    marker: Path  # an empty file, whose modification time is that of the last attempt

    def claim(self) -> bool:
        """Record an attempt and return True, unless one was made in the last week or none can be recorded.

        The record comes before the work. So an export that fails or is interrupted does not delay the next start, and
        another process that starts meanwhile uses the old bundle.
        """
        with suppress(OSError):
            if time.time() - self.marker.stat().st_mtime < _RETRY_AFTER_S:
                return False
        try:
            self.marker.parent.mkdir(parents=True, exist_ok=True)
            self.marker.touch()
        except OSError:  # an export could not write to this cache either
            return False
        return True


def find_update(bundle: Bundle) -> Update | None:
    """Return why a cached bundle should be exported again, or None if it is up to date."""
    manifest = bundle.manifest
    commits = {model: _newer_commit(model, commit) for model, commit in manifest.hub_commits.items()}
    if manifest.exporter_revision < EXPORTER_REVISION:
        reason = "was written by an older treespec"
    elif changed := [model for model, commit in commits.items() if commit]:
        reason = f"is older than the files of {changed[0]} in the Hugging Face cache"
    else:
        return None
    return Update(reason, home() / "updates" / digest([bundle.folder.name, EXPORTER_REVISION, commits]))


def _newer_commit(model_id: str, exported: str) -> str | None:
    """Return the commit that the Hugging Face cache now has for the model, if exporting it would change the bundle."""
    repository = _hub_cache() / f"models--{model_id.replace('/', '--')}"
    try:
        latest = (repository / "refs" / "main").read_text("ascii").strip()
        if latest == exported:
            return None
        old, new = (_snapshot_files(repository / "snapshots" / commit) for commit in (exported, latest))
    except (OSError, ValueError):
        return None
    # Another program may have downloaded only a part of the commit. The exporter checks that all shards are there.
    needed = {"config.json", *(name for name in old if not name.endswith(".safetensors"))}
    is_whole = needed <= new.keys() and any(name.endswith(".safetensors") for name in new)
    return latest if is_whole and new != old else None


def _snapshot_files(snapshot: Path) -> dict[str, Path]:
    """Map each file of a checkpoint to its blob. A file that a commit left unchanged has the same blob as before."""
    return {path.name: path.resolve() for path in snapshot.glob("*") if path.suffix in CHECKPOINT_SUFFIXES}


def _hub_cache() -> Path:
    """Find the cache as huggingface_hub does. Importing that library would slow every start."""
    caches = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    default = f"{os.environ.get('HF_HOME', f'{caches}/huggingface')}/hub"
    folder = os.environ.get("HF_HUB_CACHE", os.environ.get("HUGGINGFACE_HUB_CACHE", default))
    return Path(os.path.expandvars(os.path.expanduser(folder)))  # noqa: PTH111 (the method raises for an unknown user)
