"""Finding the bundle for a model's name. A checkpoint is exported on first use, by a child process, and cached."""

import logging
import os
import re
import shutil
import sys
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from treespec.bundle.bundle_cache import WITH, cache_label
from treespec.bundle.manifest import MANIFEST, WEIGHTS, Bundle, read_raw_manifest
from treespec.bundle.schema import Manifest
from treespec.bundle.updates import CHECKPOINT_SUFFIXES, find_update
from treespec.errors import NewerFormatError, TreespecError
from treespec.utils.paths import digest, file_lock, home, wrap_os_errors
from treespec.utils.progress import Progress
from treespec.utils.subprocesses import run_child

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_LONGEST_NAME = 210  # of a cached folder; the exporter's temporary names add to it, up to the limit of 255

Name = str | os.PathLike[str]

logger = logging.getLogger(__name__)


def local_folder(model: Name) -> Path | None:
    """Return the folder that `model` names, or None if it is a Hugging Face id."""
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise TreespecError(f"A model is named by a folder or a Hugging Face id, not by {model!r}.")
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (the method raises for an unknown user)
    if os.path.isdir(path):  # noqa: PTH112 (the method raises for a name that is too long)
        return path
    if os.path.exists(path):  # noqa: PTH110
        raise TreespecError(f"{path} is a file. Pass the folder of a bundle or of a safetensors checkpoint.")
    if isinstance(model, str) and _HUB_ID.fullmatch(model) and len(model) < 200:
        return None
    raise TreespecError(f"There is no folder {path}. Pass a bundle, a checkpoint folder or an id like owner/name.")


def open_bundle(model: Name, progress: Progress, for_gpu: bool = False, drafter: Name | None = None) -> Bundle:
    """Open a bundle, or a checkpoint's cached bundle, which is exported first if need be.

    If `model` and `drafter` are both checkpoints, they are exported into one bundle. With `for_gpu`, a cached bundle
    that has no GPU graphs is exported again. A bundle that the user names is never changed.
    """
    with wrap_os_errors(model):
        if is_bundle(model):
            return Bundle.open(Path(model).expanduser(), progress)
        sources = [
            _Source.of(name) for name in ([model] if drafter is None or is_bundle(drafter) else [model, drafter])
        ]
        # The folder's name includes a hash of the local files' state, so a changed checkpoint is exported again.
        stem, states = WITH.join(source.label for source in sources), [source.state for source in sources]
        if len(stem) > _LONGEST_NAME:
            stem = digest(stem)
        if not any(states):
            return _open_cached(sources, stem, progress, for_gpu)
        bundle = _open_cached(sources, f"{stem}-{digest(states if len(states) > 1 else states[0])}", progress, for_gpu)
        for outdated in bundle.folder.parent.glob(f"{stem}-{'[0-9a-f]' * 12}"):
            if outdated != bundle.folder:
                shutil.rmtree(outdated, ignore_errors=True)
        return bundle


def advise_new_export(bundle: Bundle, model: Name, drafter: Name | None) -> None:
    """Say what a quantized bundle of the first release would gain on a GPU, and give the command that replaces it.

    `model` and `drafter` are as for `open_bundle`.
    """
    manifest = bundle.manifest
    if manifest.layers is not None or manifest.precision not in ("int4", "int8"):
        return
    exported_with = manifest.block_drafter.source if manifest.block_drafter else manifest.draft_model
    if is_bundle(model):
        model, drafter = manifest.source, exported_with
    words: list[object] = ["treespec-export", model, "-o", bundle.folder, "--backend", "cuda-native"]
    words += ["--precision", manifest.precision, "--context", manifest.default_context]
    words += ["--drafter", drafter] if exported_with else []
    logger.warning(
        "The bundle of %s is from treespec's first release. A new export would also run on the cuda-native backend, "
        "which builds no engine. To replace it, run: %s",
        manifest.source,
        " ".join(word if re.fullmatch(r"[\w./:~-]+", word) else f'"{word}"' for word in map(str, words)),
    )


def is_bundle(model: Name) -> bool:
    """Tell whether `model` names a bundle, as opposed to a checkpoint's folder or a Hugging Face id."""
    folder = local_folder(model)
    with wrap_os_errors(model):
        if folder is None or ((folder / "config.json").exists() and not (folder / WEIGHTS).exists()):
            return False
        if (folder / MANIFEST).exists():
            return True
        if (folder / WEIGHTS).exists():
            raise TreespecError(
                f"The bundle {folder} has lost its {MANIFEST}. Copy it again, or export the model again."
            )
    raise TreespecError(f"{folder} has neither a bundle's {MANIFEST} nor a checkpoint's config.json. Check the path.")


@dataclass(frozen=True)
class _Source:
    """A checkpoint that a cached bundle is exported from."""

    name: str  # as the exporter is given it
    label: str  # in the name of the cached folder
    state: list[tuple[str, int, int]]  # the name, size and modification time of each file, if it is a local folder

    @classmethod
    def of(cls, model: Name) -> "_Source":
        if (folder := local_folder(model)) is None:
            return cls(str(model), cache_label(model), [])
        files = [path for path in sorted(folder.iterdir()) if path.suffix in CHECKPOINT_SUFFIXES]
        state = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files if path.is_file()]
        return cls(str(folder.resolve()), cache_label(folder), state)


def _open_cached(sources: list[_Source], name: str, progress: Progress, for_gpu: bool) -> Bundle:
    """Open the cached bundle of this name, after exporting it if it is missing, damaged or out of date."""
    folder, source = home() / "bundles" / name, sources[0].name

    def is_usable(bundle: Bundle | None) -> bool:
        return bundle is not None and (bundle.manifest.gpu is not None or not for_gpu)

    cached = None
    with suppress(TreespecError):  # the usual case takes no lock, so a read-only cache works
        cached = Bundle.open(folder, progress)
    if cached and is_usable(cached):
        return _update(cached, sources, progress)
    if cached:
        logger.warning("The cached bundle of %s has no GPU graphs, so it is exported again.", source)
    try:
        with file_lock(name, f"exporting {source}"):  # a process that had to wait finds the other one's bundle
            if not is_usable(_open_if_intact(source, folder)):
                _run_exporter(folder, progress, sources)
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
    source = sources[0].name
    if getattr(sys, "frozen", False) or find_spec("treespec_export") is None:
        raise TreespecError(f"{source} needs exporting, and this installation has no exporter. Pass a bundle.")
    arguments, variables = [source, "-o", str(destination), "--report-json"], {}
    if len(sources) > 1:
        arguments += ["--drafter", sources[1].name]
    if replaces:
        arguments += ["--precision", replaces.precision, "--context", str(replaces.default_context)]
        variables["HF_HUB_OFFLINE"] = "1"
    remedy = "Run treespec-export on it to see more."
    run_child("treespec_export", arguments, progress, f"The export of {source}", remedy, variables)
