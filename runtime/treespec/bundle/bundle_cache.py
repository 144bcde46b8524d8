"""Listing and removing cached bundles. It imports no NumPy, since shell completion waits for it."""

import glob
import os
import shutil
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treespec.errors import TreespecError
from treespec.utils.files import read_json_object, retry_rename
from treespec.utils.paths import digest, file_lock, home, wrap_os_errors

WITH = "--with--"  # joins a model's label to its drafter's

_REMOVING = ".removing-"


@dataclass(frozen=True)
class Cached:
    folder: Path
    model: str  # its id, or its checkpoint folder's name
    drafter: str | None
    precision: str | None  # none if the manifest cannot be read

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.folder.rglob("*") if path.is_file())


def label_of(model: str | os.PathLike[str]) -> str:
    """What the name of a checkpoint's cached bundle begins with."""
    if os.path.isdir(path := os.path.expanduser(model)):  # noqa: PTH111, PTH112 (the methods may raise)
        return f"local-{digest(str(Path(path).resolve()))}"
    return str(model).replace("/", "--")


def cached_bundles() -> list[Cached]:
    with wrap_os_errors(home()):
        folders = sorted(path for path in (home() / "bundles").glob("[!.]*") if path.is_dir())
    return sorted(map(_describe, folders), key=lambda each: (each.model.casefold(), each.drafter or ""))


def find_cached(model: str, drafter: str | None) -> list[Cached]:
    """Without a `drafter`, all the model's bundles. Either may be named as it was exported or as it is listed."""

    def is_named(name: str, label: str, listed: str | None) -> bool:
        own = label_of(name)
        is_folder = own != name.replace("/", "--")
        return label == own or label.startswith(f"{own}-") if is_folder else name == listed or label == own

    def matches(each: Cached) -> bool:
        label, _, drafter_label = each.folder.name.partition(WITH)
        return is_named(model, label, each.model) and (not drafter or is_named(drafter, drafter_label, each.drafter))

    return [each for each in cached_bundles() if matches(each) or each.folder.name == model]


def remove_cached(bundle: Cached) -> int:
    """Also the engines that no other cached bundle needs. Return the bytes freed."""
    bundles, weights = bundle.folder.parent, _weights_in(bundle.folder)
    with wrap_os_errors(bundle.folder), file_lock(bundle.folder.name, f"exporting {bundle.model}"):
        freed = bundle.size
        # Out of sight first, so that nothing loads half of it. Windows refuses this while the model is in use.
        retry_rename(lambda: bundle.folder.rename(bundles / f"{_REMOVING}{uuid.uuid4().hex[:8]}"))
        for leftover in (
            *bundles.glob(f"{_REMOVING}*"),
            *bundles.glob(f".{glob.escape(bundle.folder.name)}.partial-*"),
        ):
            shutil.rmtree(leftover, ignore_errors=True)
        weights -= {each for other in cached_bundles() for each in _weights_in(other.folder)}
        for record in (home() / "engines").glob("*.engine.json"):
            if _field(_read(record), "key", "weights") in weights:
                for path in record.parent.glob(f"{record.name.partition('.')[0]}.*"):
                    freed += path.stat().st_size
                    path.unlink()
    return freed


def _describe(folder: Path) -> Cached:
    manifest = _read(folder / "manifest.json")
    drafter = _field(manifest, "block_drafter", "source") or _field(manifest, "draft_model")
    return Cached(folder, _field(manifest, "source") or folder.name, drafter, _field(manifest, "precision"))


def _weights_in(folder: Path) -> set[str]:
    """The hashes by which engines know a bundle and the draft model in it."""
    hashes = (_field(_read(path), "files", "weights.bin", "sha256") for path in folder.rglob("manifest.json"))
    return set(filter(None, hashes))


def _read(path: Path) -> object:
    with suppress(TreespecError):
        return read_json_object(path, "")
    return None


def _field(data: Any, *keys: str) -> str | None:
    for key in keys:
        data = data.get(key) if isinstance(data, dict) else None
    return data if isinstance(data, str) else None
