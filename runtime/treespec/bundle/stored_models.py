"""The models in other programs' stores, and whether treespec has imported them."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from treespec.bundle import lm_studio
from treespec.bundle.bundle_cache import CachedBundle, cache_label, cached_bundles, find_cached
from treespec.bundle.checkpoint_files import checkpoint_state, is_checkpoint
from treespec.bundle.hub_names import HubModel
from treespec.bundle.local_sources import LocalSources
from treespec.bundle.ollama_store import OLLAMA, find_manifest, list_manifests, read_model
from treespec.bundle.places import Name, is_downloaded, locate
from treespec.bundle.resolve import is_cached
from treespec.bundle.short_names import hub_id_of
from treespec.errors import TreespecError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoredModel:
    """The fields of `treespec list --stores --json`, which docs/reference/cli.md describes."""

    model: str  # can be passed as MODEL
    store: str
    bytes: int = 0
    imported: bool = False
    problem: str | None = None  # why it cannot be imported, as far as that is known without reading its header


def stored_models() -> list[StoredModel]:
    """List Ollama's models and then LM Studio's. A damaged model gets a `problem`, and never hides the others."""
    bundles = cached_bundles()
    return [*_list_ollama(bundles), *_list_lm_studio(bundles)]


def suggest_stored_copy(model: Name) -> None:
    """Say so if a short name is about to be downloaded, and Ollama has a model of that name."""
    if not (isinstance(model, str) and hub_id_of(model)):
        return
    with suppress(TreespecError):
        stored = isinstance(locate(model), HubModel) and find_manifest(OLLAMA + model)
        if stored and not (is_downloaded(model) or find_cached(model, None)):
            logger.warning(
                "Ollama has a model of this name. To use it without a download, pass %s.", read_model(*stored)
            )


def _list_ollama(bundles: list[CachedBundle]) -> Iterator[StoredModel]:
    for name, manifest in sorted(list_manifests().items(), key=lambda each: each[0].lower()):
        try:
            yield StoredModel(
                name, "Ollama", read_model(name, manifest).path.stat().st_size, _is_imported(name, bundles)
            )
        except (TreespecError, OSError) as error:
            yield StoredModel(name, "Ollama", problem=str(error))


def _list_lm_studio(bundles: list[CachedBundle]) -> Iterator[StoredModel]:
    for path in lm_studio.list_models():
        with suppress(OSError):  # it was removed meanwhile
            problem = None if is_checkpoint(path) else "A part of this split model is missing. Finish its download."
            size = sum(size for _, size, _ in checkpoint_state(path))
            yield StoredModel(str(path), "LM Studio", size, _is_imported(path, bundles), problem)


def _is_imported(model: str | Path, bundles: list[CachedBundle]) -> bool:
    """Tell whether the model as it is now has a cached bundle, alone or with a drafter."""
    label = cache_label(model)
    for each in bundles:
        if each.folder.name.startswith(f"{label}-"):
            with suppress(TreespecError):
                if is_cached(model, LocalSources.read(each.folder).drafter or each.drafter):
                    return True
    return False
