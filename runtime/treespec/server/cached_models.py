"""The cached bundles as models that a request can name.

A name is only ever compared with those in the cache, and a model is opened by its bundle's path. So nothing that a
client sends can lead to a download, an export, or a file of its choosing.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treespec.bundle.bundle_cache import WITH, CachedBundle, cache_label, cached_bundles
from treespec.bundle.drafter_record import DrafterRecord
from treespec.bundle.manifest import MANIFEST, TOKENIZER, read_raw_manifest
from treespec.bundle.ollama_store import OLLAMA, is_ollama_name, normalize_name
from treespec.bundle.places import Name
from treespec.bundle.schema import Manifest
from treespec.bundle.short_names import hub_id_of
from treespec.core.options import AUTO_DRAFTER, NO_DRAFTER
from treespec.engine.loader import LoadedModel
from treespec.errors import TreespecError
from treespec.server.errors import ApiError
from treespec.server.models import ModelCard
from treespec.text.prompts import PromptEncoder, load_tokenizer
from treespec.utils.cpu_info import return_freed_memory
from treespec.utils.paths import wrap_os_errors
from treespec.utils.records import parse_record

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CachedModel:
    """A model in the cache, and the bundles that serve it."""

    name: str  # unique: the listed name, or its folder's if several checkpoints are listed under that one
    listed_name: str  # as `treespec list` shows it
    folder: Path
    has_own_drafter: bool
    draft_folder: Path | None  # of the draft model that `--drafter auto` last chose for it
    exported_at: float  # in seconds since 1970

    def describe(self, context: int | None) -> ModelCard:
        """Read the model's card from its manifest and its tokenizer. `context` is the one that a load would ask for."""
        manifest = self._read_manifest()
        context = _fit_context(context, manifest)
        can_think = PromptEncoder(load_tokenizer(self.folder / TOKENIZER), manifest.text, context).can_think
        return_freed_memory()  # a large vocabulary's tokenizer takes over 100 MB
        return ModelCard.of(self.name, manifest, context, int(self.exported_at), can_think)

    def open(self, loading: Mapping[str, Any]) -> LoadedModel:
        """Load the model with its cached drafter. `loading` has the other arguments of `LoadedModel.open`."""
        context = _fit_context(loading["context"], self._read_manifest())

        def open_with(drafter: Name) -> LoadedModel:
            arguments: dict[str, Any] = {**loading, "model": self.folder, "context": context, "drafter": drafter}
            return LoadedModel.open(**arguments)

        if loading["drafter"] == NO_DRAFTER or not (self.has_own_drafter or self.draft_folder):
            return open_with(NO_DRAFTER)
        try:
            loaded = open_with(self.draft_folder or AUTO_DRAFTER)
        except (TreespecError, MemoryError) as error:
            reason = str(error) or "There is not enough memory."
        else:
            if loaded.bundle.manifest.block_drafter:  # nobody named it, so it must not change the default of thinking
                loaded.encoder = PromptEncoder(loaded.tokenizer, loaded.bundle.manifest.text, context)
            return loaded
        loaded = open_with(NO_DRAFTER)
        logger.warning("The drafter of %s is not used, which only costs speed. %s", self.name, reason)
        return loaded

    def _read_manifest(self) -> Manifest:
        try:
            return parse_record(Manifest, read_raw_manifest(self.folder))
        except ValueError as error:
            remedy = "Remove it with `treespec rm`, and get it again with `treespec pull`."
            raise TreespecError(f"{self.folder / MANIFEST} is damaged: {error}. {remedy}") from None


def list_cached_models() -> list[CachedModel]:
    """List the models that `treespec list` shows. One that has several bundles is there once."""
    checkpoints: dict[str, dict[str, list[CachedBundle]]] = defaultdict(lambda: defaultdict(list))
    for bundle in cached_bundles():
        checkpoints[bundle.model][_identify_checkpoint(bundle)].append(bundle)
    models = []
    for name, namesakes in checkpoints.items():
        for bundles in namesakes.values():
            bundle = _choose_bundle(bundles)
            with wrap_os_errors(folder := bundle.folder):
                exported_at = folder.stat().st_mtime
            draft_folder = folder.with_name(cache_label(drafter)) if (drafter := bundle.auto_drafter) else None
            unique_name = name if len(namesakes) == 1 else folder.name
            models.append(
                CachedModel(
                    unique_name, name, folder, bundle.drafter is not None or bundle.has_mtp, draft_folder, exported_at
                )
            )
    return models


def match_models(name: str, models: Sequence[CachedModel]) -> list[CachedModel]:
    """Return the models that a name may mean.

    An exact match comes first, then one that differs only in case or by Ollama's `:latest`, and then a short name's.
    Last come the names that other servers' clients know: Ollama's own, an id after `hf.co/`, and a GGUF file's.
    """
    spellings: list[Callable[[str], str]] = [str, lambda text: text.casefold().removesuffix(":latest")]
    for spell in spellings:
        if found := [each for each in models if spell(name) in (spell(each.name), spell(each.listed_name))]:
            return found
    if (hub_id := hub_id_of(name)) and (found := match_models(hub_id, models)):
        return found
    in_ollama = normalize_name(name if is_ollama_name(name) else OLLAMA + name) or ""
    for other in (in_ollama.lower(), name.lower().removeprefix("hf.co/").removesuffix(":latest").removesuffix(".gguf")):
        if found := [each for each in models if each.listed_name.lower().removesuffix(".gguf") == other]:
            return found
    return []


def find_model(name: str, models: Sequence[CachedModel]) -> CachedModel:
    """Return the one model that a request's name means, or raise an `ApiError`."""
    if not (found := match_models(name, models)):
        remedy = (
            f"Get it with `treespec pull MODEL`, with {OLLAMA} before the name of a model that Ollama has stored, "
            "or name one that GET /v1/models lists."
        )
        raise ApiError(404, f"The model {name!r:.200} is not cached. {remedy}", "model_not_found", "model")
    if len(found) > 1:
        names = ", ".join(each.name for each in found)
        raise ApiError(400, f"Several cached models are called {name!r}. Name one of {names}.", param="model")
    return found[0]


def _identify_checkpoint(bundle: CachedBundle) -> str:
    """Return what tells two checkpoints with the same listed name apart: the hash of a local path."""
    label = bundle.folder.name.partition(WITH)[0]
    return label.split("-")[1] if label.startswith("local-") else ""


def _choose_bundle(bundles: list[CachedBundle]) -> CachedBundle:
    """Prefer the bundle with the drafter that `--drafter auto` last chose, and then the one without a drafter."""
    chosen = DrafterRecord.read(bundles[0].model).chosen
    return max(bundles, key=lambda each: (each.drafter == chosen, each.drafter is None))


def _fit_context(asked: int | None, manifest: Manifest) -> int:
    """Return a model's context. One `--context` is for all models, so it is cut to each one's limit."""
    return min(asked or manifest.default_context, manifest.max_context)
