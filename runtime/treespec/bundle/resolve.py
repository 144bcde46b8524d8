"""Finding the bundle for a model's name. A checkpoint is exported on first use, by a child process, and cached."""

import glob
import logging
import shutil
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from treespec.bundle.bundle_cache import WITH, cache_label, find_cached
from treespec.bundle.checkpoint_files import (
    FolderState,
    absolute_path,
    checkpoint_state,
    find_local_base,
)
from treespec.bundle.hub_cache import cached_snapshot
from treespec.bundle.hub_names import HubModel
from treespec.bundle.local_sources import LocalSources, hash_bases
from treespec.bundle.manifest import MANIFEST, Bundle, read_raw_manifest
from treespec.bundle.ollama_store import OllamaModel
from treespec.bundle.places import Name, Place, is_bundle, local_folder, locate
from treespec.bundle.schema import Manifest
from treespec.bundle.updates import find_update
from treespec.errors import NewerFormatError, TreespecError
from treespec.utils.paths import digest, file_lock, home, wrap_os_errors
from treespec.utils.progress import Progress
from treespec.utils.records import parse_record
from treespec.utils.subprocesses import run_child

_LONGEST_NAME = 210  # of a cached folder; the exporter's temporary names add to it, up to the limit of 255

logger = logging.getLogger(__name__)


def open_bundle(model: Name, progress: Progress, for_gpu: bool = False, drafter: Name | None = None) -> Bundle:
    """Open a bundle, or a checkpoint's cached bundle, which is exported first if need be.

    If `model` and `drafter` are both checkpoints, they are exported into one bundle. With `for_gpu`, a cached bundle
    that has no GPU graphs is exported again. A bundle that the user names is never changed.
    """
    with wrap_os_errors(model):
        if is_bundle(model):
            return Bundle.open(local_folder(model) or Path(model), progress)
        sources = _sources_of(model, drafter)
        name = _cached_names(sources)[1]
        is_new = not (home() / "bundles" / name).exists()
        bundle = _open_cached(sources, name, progress, for_gpu)
        _remove_outdated(sources)
        if is_new and sources[0].state:
            _remove_outdated_pairs(sources[0])
        return bundle


def is_cached(model: Name, drafter: Name | None = None) -> bool:
    """Tell whether a checkpoint has a cached bundle, alone or with `drafter`. The bundle's files are not checked."""
    with wrap_os_errors(model):
        return (_cached_folder(model, drafter) / MANIFEST).is_file()


def describe_checkpoint(model: Name, progress: Progress) -> Manifest:
    """Return the manifest of a cached bundle of a checkpoint, or else the one that an export would begin with.

    For the second, the checkpoint is downloaded and its headers are checked, but nothing is converted.
    """
    with wrap_os_errors(model):
        pairs = (home() / "bundles").glob(f"{glob.escape(_Source.of(model).label)}{WITH}*")
        for folder in (_cached_folder(model), *sorted(pairs)):
            with suppress(TreespecError, ValueError):
                return parse_record(Manifest, read_raw_manifest(folder))
        return parse_record(Manifest, describe_in_child(model, progress))


def describe_in_child(model: Name, progress: Progress, *flags: str) -> object:
    """Return what the exporter's `describe` module reports on a checkpoint."""
    return _run_child("treespec_export.describe", _Source.of(model).name, list(flags), progress)


@dataclass(frozen=True)
class _Source:
    """A checkpoint that a cached bundle is exported from."""

    name: str  # as the exporter is given it
    label: str  # in the name of the cached folder
    state: FolderState  # empty for a model on the hub
    place: Place

    @classmethod
    def of(cls, model: Name) -> "_Source":
        if isinstance(place := locate(model), HubModel):
            return cls(str(place), place.label, [], place)
        if isinstance(place, OllamaModel):  # a blob is named after its content
            state = [(place.path.name, 0, 0), (digest([place.params, place.system]), 0, 0)]
            return cls(place.name, cache_label(place.name), state, place)
        return cls(str(absolute_path(place)), cache_label(place), checkpoint_state(place), place)


def _sources_of(model: Name, drafter: Name | None) -> list[_Source]:
    return [_Source.of(name) for name in ([model] if drafter is None or is_bundle(drafter) else [model, drafter])]


def _cached_names(sources: list[_Source]) -> tuple[str, str]:
    """Return the stem of the cached folder's name, and the whole name.

    The name includes a hash of any local files' state, so a changed checkpoint is exported again.
    """
    stem, states = WITH.join(source.label for source in sources), [source.state for source in sources]
    if len(stem) > _LONGEST_NAME:
        stem = digest(stem)
    return stem, f"{stem}-{digest(states if len(states) > 1 else states[0])}" if any(states) else stem


def _cached_folder(model: Name, drafter: Name | None = None) -> Path:
    return home() / "bundles" / _cached_names(_sources_of(model, drafter))[1]


def _remove_outdated(sources: list[_Source]) -> None:
    """Remove the bundles of earlier states of these sources."""
    stem, name = _cached_names(sources)
    for outdated in (home() / "bundles").glob(f"{stem}-{'[0-9a-f]' * 12}") if name != stem else ():
        if outdated.name != name:
            shutil.rmtree(outdated, ignore_errors=True)


def _remove_outdated_pairs(model: _Source) -> None:
    """Do the same for the model alone and with each of its drafters, so that no server goes on offering old weights."""
    for each in find_cached(model.name, None):
        drafter = LocalSources.read(each.folder).drafter or each.drafter
        with suppress(TreespecError):  # the drafter is gone
            _remove_outdated([model, _Source.of(drafter)] if drafter else [model])


def _describe_sources(sources: list[_Source]) -> LocalSources:
    """Return the local sources, and the present state of the local base of any adapter among them."""
    places = (each.place for each in sources if not isinstance(each.place, OllamaModel))
    folders = (place if isinstance(place, Path) else cached_snapshot(place) for place in places)
    model, drafter, *_ = (*(None if isinstance(each.place, HubModel) else each.name for each in sources), None)
    return LocalSources(model, drafter, hash_bases([base for base in map(find_local_base, folders) if base]))


def _open_cached(sources: list[_Source], name: str, progress: Progress, for_gpu: bool) -> Bundle:
    """Open the cached bundle of this name, after exporting it if it is missing, damaged or out of date."""
    folder, source, current = home() / "bundles" / name, sources[0].name, _describe_sources(sources)

    def has_changed_base() -> bool:
        return LocalSources.read(folder).has_changed_base(current.bases)

    def is_usable(bundle: Bundle | None) -> bool:
        return bundle is not None and (bundle.manifest.gpu is not None or not for_gpu) and not has_changed_base()

    cached = None
    with suppress(TreespecError):  # the usual case takes no lock, so a read-only cache works
        cached = Bundle.open(folder, progress)
    if cached and is_usable(cached):
        replace(current, bases=LocalSources.read(folder).bases).save(folder)  # the first release kept no record
        return _update(cached, sources, progress)
    if cached and has_changed_base():
        logger.warning("The base model of %s has changed, so it is exported again.", source)
        cached = None  # it is another model now, so it must not serve if the export fails
    elif cached:
        logger.warning("The cached bundle of %s has no GPU graphs, so it is exported again.", source)
    try:
        with file_lock(name, f"exporting {source}"):  # a process that had to wait finds the other one's bundle
            if not is_usable(_open_if_intact(source, folder)):
                _run_exporter(folder, progress, sources)
                # A base's state from before the export wins. That of an adapter on the hub may be known only now.
                replace(current, bases=_describe_sources(sources).bases | current.bases).save(folder)
            return Bundle.open(folder)
    except (TreespecError, OSError) as error:
        if cached is None:
            raise
        logger.warning("The cached bundle stays as it is. %s", error)
        return cached


def _update(cached: Bundle, sources: list[_Source], progress: Progress) -> Bundle:
    """Export a working bundle again if it is out of date, and return the new one. If that fails, return the old one."""
    update, source = find_update(cached), sources[0].name
    if update is None or not update.claim():
        return cached
    logger.warning("The cached bundle of %s %s, so it is exported again.", source, update.reason)
    try:
        with file_lock(cached.folder.name, f"exporting {source}"):
            if cached.manifest_is_unchanged():
                _run_exporter(cached.folder, progress, sources, replaces=cached.manifest)
            updated = Bundle.open(cached.folder)
    except (TreespecError, OSError) as error:
        logger.warning(
            "The old bundle stays in use, and the update is tried again in a week. To download and export the model "
            "anew, remove it with `treespec rm`. The update, which runs offline, failed with: %s",
            error,
        )
        return cached
    if find_update(updated) is None:  # if the newer commit was incomplete, the export took an older one
        with suppress(OSError):
            update.marker.unlink()
    return updated


def _open_if_intact(source: str, folder: Path) -> Bundle | None:
    """Open a cached bundle. If it is missing or damaged, clear the way for an export and return None."""
    if not folder.exists():
        return None
    try:
        return Bundle.open(folder)
    except NewerFormatError:
        raise
    except TreespecError:
        logger.warning("The cached bundle of %s is damaged, so it is exported again.", source)
    try:
        read_raw_manifest(folder)  # the exporter replaces a folder with a readable manifest, but refuses any other
    except TreespecError:
        shutil.rmtree(folder)
    return None


def _run_exporter(
    destination: Path, progress: Progress, sources: list[_Source], replaces: Manifest | None = None
) -> None:
    """Export in a child process, which keeps the exporter's libraries and memory out of this one.

    `replaces` is the manifest of a working bundle that is being updated. Its precision and context are kept, and
    nothing is downloaded, since a user who starts a cached model expects neither traffic nor a wait for gigabytes.
    """
    arguments, variables = ["-o", str(destination), "--report-json"], {}
    if len(sources) > 1:
        arguments += ["--drafter", sources[1].name]
    if replaces:
        arguments += [*replaces.precision_flags, "--context", str(replaces.default_context)]
        variables["HF_HUB_OFFLINE"] = "1"
    _run_child("treespec_export", sources[0].name, arguments, progress, variables)


def _run_child(
    module: str, source: str, arguments: list[str], progress: Progress, variables: dict[str, str] | None = None
) -> object:
    """Run a module of the exporter on the checkpoint `source`, and return its result."""
    if getattr(sys, "frozen", False) or find_spec("treespec_export") is None:
        raise TreespecError(f"{source} needs exporting, and this installation has no exporter. Pass a bundle.")
    remedy = "Run treespec-export on it to see more."
    return run_child(module, [source, *arguments], progress, f"The export of {source}", remedy, variables)
