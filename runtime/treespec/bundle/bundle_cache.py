"""Listing and removing cached bundles. It imports no NumPy, since shell completion waits for it."""

import glob
import os
import shutil
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treespec.bundle.checkpoint_files import find_gguf
from treespec.bundle.drafter_record import DrafterRecord, remove_record
from treespec.bundle.gguf_files import first_part, is_gguf, is_gguf_path
from treespec.bundle.hub_names import parse_hub_name
from treespec.bundle.manifest import MTP_DRAFTER
from treespec.bundle.ollama_store import is_ollama_name, normalize_name
from treespec.bundle.short_names import hub_id_of
from treespec.core.options import NO_DRAFTER
from treespec.errors import TreespecError
from treespec.utils.files import read_json_object, retry_rename
from treespec.utils.paths import digest, file_lock, home, wrap_os_errors

WITH = "--with--"  # joins a model's label to its drafter's

_REMOVING = ".removing-"


@dataclass(frozen=True)
class CachedBundle:
    """A bundle in treespec's cache, as `treespec list` shows it."""

    folder: Path
    model: str  # its Hugging Face id, its name in Ollama, or the name of its checkpoint's folder or file
    drafter: str | None
    precision: str | None  # None if the manifest cannot be read
    has_mtp: bool = False  # the model's own head

    @property
    def size(self) -> int:
        return folder_size(self.folder)

    @property
    def hub_models(self) -> set[str]:
        """The models on the hub that it was exported from: itself, any drafter, and an adapter's base."""
        manifest = _read(self.folder / "manifest.json")
        commits = manifest.get("hub_commits") if isinstance(manifest, dict) else None
        names = commits if isinstance(commits, dict) else (self.model, self.drafter)  # the first release has no commits
        return {name for name in names if name and "/" in name}

    @property
    def auto_drafter(self) -> str | None:
        """The draft model that `--drafter auto` last chose for it, while that has a cached bundle of its own."""
        chosen = None if self.drafter else DrafterRecord.read(self.model).chosen
        return chosen if chosen and self.folder.with_name(cache_label(chosen)).is_dir() else None


def folder_size(folder: Path) -> int:
    """Return the bytes of all the files in a folder and below it."""
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def cache_label(model: str | os.PathLike[str]) -> str:
    """Return the start of the folder name of a checkpoint's cached bundle."""
    if local := _identify_local(model):
        return f"local-{digest(local)}"
    with suppress(TreespecError):
        if hub_model := parse_hub_name(str(model)):
            return hub_model.label
    return str(model).replace("/", "--")


def _identify_local(model: str | os.PathLike[str]) -> str | None:
    """Return the one spelling of a checkpoint on this machine. A GGUF file or a model of Ollama's may be gone."""
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (the method may raise)
    with suppress(TreespecError, OSError, ValueError):
        if file := find_gguf(path):
            return str(file)
    if os.path.isdir(path):  # noqa: PTH112 (the method may raise)
        return str(path.resolve())
    if is_ollama_name(model):
        return (normalize_name(str(model)) or str(model)).lower()
    return str(first_part(path)) if is_gguf_path(model) else None


def cached_bundles() -> list[CachedBundle]:
    """List the cached bundles, sorted by model and drafter."""
    with wrap_os_errors(home()):
        folders = sorted(path for path in (home() / "bundles").glob("[!.]*") if path.is_dir())
    return sorted(map(_describe, folders), key=lambda each: (each.model.casefold(), each.drafter or ""))


def find_cached(model: str, drafter: str | None) -> list[CachedBundle]:
    """Return the cached bundles of `model`: all of them, or only the one with `drafter`, which may be "none" or "mtp".

    Each of the two may be named as it was for the export, as `treespec list` shows it, or by a short name.
    """
    bundles = cached_bundles()
    model, drafter = expand_short_name(model, bundles), drafter and expand_short_name(drafter, bundles)
    labels = {name: cache_label(name) for name in (model, drafter or model)}

    def is_named(name: str, label: str, listed: str | None) -> bool:
        own = labels[name]
        if own.startswith("local-") and (label == own or label.startswith(f"{own}-")):
            return True
        return not _is_on_disk(name) and (name == listed or label == own)

    def matches(each: CachedBundle) -> bool:
        label, _, drafter_label = each.folder.name.partition(WITH)
        if drafter == NO_DRAFTER or (drafter == MTP_DRAFTER and each.has_mtp):
            return is_named(model, label, each.model) and each.drafter is None
        return is_named(model, label, each.model) and (not drafter or is_named(drafter, drafter_label, each.drafter))

    return [each for each in bundles if matches(each) or each.folder.name == model]


def expand_short_name(name: str, bundles: list[CachedBundle]) -> str:
    """Return a short name's id. Any other name stays, and so does that of a path or of one of these bundles."""
    is_taken = _is_on_disk(name) or any(name in (each.model, each.drafter) for each in bundles)
    return name if is_taken else hub_id_of(name) or name


def _is_on_disk(name: str) -> bool:
    """Tell whether a name is the path of a folder or of a GGUF file."""
    return os.path.isdir(path := os.path.expanduser(name)) or is_gguf(Path(path))  # noqa: PTH111, PTH112 (they may raise)


def remove_cached(bundle: CachedBundle) -> int:
    """Remove a bundle, and those of its engines that no other cached bundle needs. Return the bytes freed."""
    bundles, weights = bundle.folder.parent, _weight_hashes(bundle.folder)
    with wrap_os_errors(bundle.folder), file_lock(bundle.folder.name, f"exporting {bundle.model}"):
        freed = bundle.size
        # Rename it first, so that nothing loads a half-deleted bundle. Windows refuses while the model is in use.
        retry_rename(lambda: bundle.folder.rename(bundles / f"{_REMOVING}{uuid.uuid4().hex[:8]}"))
        for leftover in (
            *bundles.glob(f"{_REMOVING}*"),
            *bundles.glob(f".{glob.escape(bundle.folder.name)}.partial-*"),
        ):
            shutil.rmtree(leftover, ignore_errors=True)
        if all(other.model != bundle.model for other in cached_bundles()):
            remove_record(bundle.model)
        weights -= {each for other in cached_bundles() for each in _weight_hashes(other.folder)}
        for record in (home() / "engines").glob("*.engine.json"):
            if _field(_read(record), "key", "weights") in weights:
                for path in record.parent.glob(f"{record.name.partition('.')[0]}.*"):
                    freed += path.stat().st_size
                    path.unlink()
    return freed


def _describe(folder: Path) -> CachedBundle:
    manifest = _read(folder / "manifest.json")
    paired = _field(manifest, "block_drafter", "source") or _field(manifest, "mtp", "source")
    drafter = paired or _field(manifest, "draft_model")
    has_mtp = isinstance(manifest, dict) and bool(manifest.get("mtp")) and not paired
    model, precision = _field(manifest, "source") or folder.name, _field(manifest, "precision")
    return CachedBundle(folder, model, drafter, precision, has_mtp)


def _weight_hashes(folder: Path) -> set[str]:
    """Return the hashes of the weights of a bundle and its draft model, by which engines' records refer to them."""
    hashes = (_field(_read(path), "files", "weights.bin", "sha256") for path in folder.rglob("manifest.json"))
    return set(filter(None, hashes))


def _read(path: Path) -> object:
    with suppress(TreespecError):
        return read_json_object(path, "")
    return None


def _field(data: Any, *keys: str) -> str | None:
    """Return the string at this path of keys in JSON data that may be damaged, or None."""
    for key in keys:
        data = data.get(key) if isinstance(data, dict) else None
    return data if isinstance(data, str) else None
