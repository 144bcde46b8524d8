"""From a name that `treespec list` shows to the checkpoint that it stands for, or to its bundle if that is gone."""

from pathlib import Path

from treespec.bundle.bundle_cache import WITH, cache_label, cached_bundles, find_cached
from treespec.bundle.checkpoint_files import checkpoint_state, is_checkpoint
from treespec.bundle.local_sources import LocalSources
from treespec.bundle.manifest import MANIFEST
from treespec.bundle.ollama_store import find_manifest, is_ollama_name
from treespec.errors import TreespecError


def find_listed(name: str) -> Path | None:
    """Return the folder or file that `treespec list` shows under this name, or its bundle if it is gone."""
    if "/" in name:
        return None
    checkpoints: set[Path] = set()
    bundles: dict[str, Path] = {}  # one for each checkpoint, without a drafter if there is a choice
    for each in cached_bundles():
        if name in (each.model, each.drafter):
            sources, label = LocalSources.read(each.folder), each.folder.name.partition(WITH)[0]
            path = sources.model if name == each.model else sources.drafter
            if path and is_checkpoint(Path(path)):
                checkpoints.add(Path(path))
            elif name == each.model and label.startswith("local-"):
                bundles.setdefault(label.split("-")[1], each.folder)
    if len(found := checkpoints or set(bundles.values())) > 1:
        raise TreespecError(f"Several models are listed as {name}. Pass one of {', '.join(sorted(map(str, found)))}.")
    return next(iter(found), None)


def find_orphan(model: str) -> Path | None:
    """Return a bundle of a GGUF file or of a model of Ollama's that is gone, without a drafter if there is a choice."""
    label = cache_label(model)
    return next((each.folder for each in cached_bundles() if each.folder.name.startswith(f"{label}-")), None)


def name_of_orphan(file: Path) -> str | None:
    """Return what to pass for the bundle of a GGUF file that is gone: its listed name, unless that means another."""
    if not (own := find_cached(str(file), None)):
        return None
    name = own[0].model
    is_shared = any(each not in own and name in (each.model, each.drafter) for each in cached_bundles())
    return str(own[0].folder) if is_shared or Path(name).exists() else name


def find_orphaned_pair(model: object, drafter: object) -> Path | None:
    """Return the bundle that `treespec list` shows under these two names, if a checkpoint that it came from is gone."""
    pairs = [] if drafter is None else find_cached(str(model), str(drafter))
    if len(pairs) != 1 or pairs[0].drafter is None:
        return None
    sources = LocalSources.read(pairs[0].folder)
    exported_at = (pairs[0].folder / MANIFEST).stat().st_mtime_ns
    if sources.model and (_changed_at(sources.model) or 0) > exported_at:
        return None  # it is another model now
    is_orphaned = any(each and _changed_at(each) is None for each in (sources.model, sources.drafter))
    return pairs[0].folder if is_orphaned else None


def _changed_at(source: str) -> int | None:
    """Return when a checkpoint on this machine was last changed, in nanoseconds, or None if it is gone."""
    if is_ollama_name(source):
        return found[1].stat().st_mtime_ns if (found := find_manifest(source)) else None
    return max(each for _, _, each in checkpoint_state(Path(source))) if is_checkpoint(Path(source)) else None
