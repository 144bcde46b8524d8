"""Deciding when a cached bundle is out of date, from files on this machine alone."""

import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from treespec.bundle.checkpoint_files import checkpoint_files
from treespec.bundle.hub_cache import cached_snapshot
from treespec.bundle.hub_names import HubModel
from treespec.bundle.hub_snapshots import is_whole, parts_in_snapshot
from treespec.bundle.manifest import MANIFEST, Bundle
from treespec.bundle.schema import EXPORTER_REVISION
from treespec.utils.paths import digest, home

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
    commits = {model: _newer_commit(model, commit, bundle) for model, commit in manifest.hub_commits.items()}
    if manifest.exporter_revision < EXPORTER_REVISION:
        reason = "was written by an older treespec"
    elif changed := [model for model, commit in commits.items() if commit]:
        reason = f"is older than the files of {changed[0]} in the Hugging Face cache"
    else:
        return None
    return Update(reason, home() / "updates" / digest([bundle.folder.name, EXPORTER_REVISION, commits]))


def _newer_commit(name: str, exported: str, bundle: Bundle) -> str | None:
    """Return the commit that the Hugging Face cache now has for the model, if exporting it would change the bundle."""
    latest = cached_snapshot(model := HubModel.of(name))
    try:
        if (parts := parts_in_snapshot(model, latest)) or model.tag:
            before = parts_in_snapshot(model, latest.with_name(exported))
            has_changed = [path.resolve() for path in parts] != [path.resolve() for path in before]
            return latest.name if is_whole(parts) and has_changed else None
        new = checkpoint_files(latest)
        if latest.name == exported:
            # An offline export may have lacked a template, which has been downloaded since.
            exported_at = (bundle.folder / MANIFEST).stat().st_mtime
            templates = (path for path in new.values() if path.suffix == ".jinja")
            return exported if any(path.lstat().st_mtime > exported_at for path in templates) else None
        old = checkpoint_files(latest.with_name(exported)) if latest.with_name(exported).is_dir() else {}
    except (OSError, ValueError):
        return None
    # Another program may have downloaded only a part of the commit. The exporter makes the full check.
    needed = {name for name in old if not name.endswith(".safetensors")}
    has_all = needed <= new.keys() and any(name.endswith(".safetensors") for name in new)
    return latest.name if has_all and _blobs(new) != _blobs(old) else None


def _blobs(files: dict[str, Path]) -> dict[str, Path]:
    """Map each file of a snapshot to its blob. A file that a commit left unchanged has the same blob as before."""
    return {name: path.resolve() for name, path in files.items()}
