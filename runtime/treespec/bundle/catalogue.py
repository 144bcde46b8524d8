"""The catalogue: from a model's name to its drafters, in order of preference. The data is in catalogue.toml."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

from treespec.bundle.bundle_cache import find_cached
from treespec.bundle.catalogue_file import PATH, read_catalogue
from treespec.bundle.catalogue_names import without_format
from treespec.bundle.checkpoint_files import ADAPTER_CONFIG, BASE_KEY, find_local_base
from treespec.bundle.hub_cache import cached_snapshot, split_cached_path
from treespec.bundle.hub_names import HubModel
from treespec.bundle.manifest import read_manifest
from treespec.bundle.ollama_store import OllamaModel
from treespec.bundle.places import Name, Place, is_bundle, is_downloaded, locate
from treespec.bundle.resolve import is_cached
from treespec.bundle.schema import Manifest, ModelDims
from treespec.errors import TreespecError
from treespec.utils.files import read_json_object


@dataclass(frozen=True)
class Entry:
    """A drafter in the catalogue."""

    kind: Literal["block", "eagle3", "assistant", "model"]  # a block drafter, an autoregressive head, or a draft model
    thinking: Literal["on", "off", "both"]  # the mode of the replies that it predicts well
    download_mb: int
    shape: ModelDims  # unless it is a draft model, the vocabulary is its target's
    draft_vocab: int | None = None  # the rows of its own output head, if that scores only some tokens
    target_hidden: int | None = None  # the width of its target, if that is not its own
    name: str = ""  # its Hugging Face id
    has_run: bool = False  # whether it has been run with the model that it was looked up for

    @property
    def is_block(self) -> bool:
        return self.kind == "block"

    @property
    def is_head(self) -> bool:
        """Whether it runs as a manifest's `mtp`."""
        return self.kind in ("eagle3", "assistant")

    @property
    def is_paired(self) -> bool:
        """Whether it reads its model's hidden states, and so is exported with it."""
        return self.kind != "model"

    @property
    def dims(self) -> ModelDims:
        """Its shape, with the rows of its output head for a vocabulary."""
        return replace(self.shape, vocab=self.draft_vocab or self.shape.vocab)

    @property
    def download(self) -> str:
        """The size of its download, for a message."""
        return f"about {self.download_mb} MB" if self.download_mb < 1000 else f"about {self.download_mb / 1000:.1f} GB"

    def fits(self, target: ModelDims) -> bool:
        """Tell whether it could draft for a model of this shape. A draft model can for any."""
        expected = self.target_hidden or self.shape.hidden, self.shape.vocab
        return not self.is_paired or expected == (target.hidden, target.vocab)


@dataclass(frozen=True)
class _Models:
    names: list[str]  # Hugging Face ids, in which * stands for any text
    drafters: list[str]
    thinks: bool = False  # by default
    run_with: list[str] = field(default_factory=list)  # the drafters that have been run with these models

    def matches(self, name: str) -> bool:
        """Tell whether this is for `name`. A folder's name has no owner, and so matches that of any owner."""
        patterns = self.names if "/" in name else [pattern.rpartition("/")[2] for pattern in self.names]
        return any(fnmatchcase(name.lower(), pattern.lower()) for pattern in patterns)


@dataclass(frozen=True)
class _Catalogue:
    models: list[_Models]
    drafters: dict[str, Entry]


def find_drafters(model: Place, manifest: Manifest | None = None) -> list[Entry]:
    """Return a checkpoint's drafters, with those first whose thinking mode is the model's default.

    An adapter gets the draft models of its base. Other drafters have learned the hidden states of the base alone.
    A quantized copy gets the drafters of the original that its `manifest` names, as far as they fit its shape.
    """
    catalogue, base = _read_catalogue(), _base_name(model)
    original = manifest.base_model if manifest else None
    found = [each for each in catalogue.models if each.matches(base or original or _name_of(model))]
    have_run = set() if base else {name for each in found for name in each.run_with}
    names = dict.fromkeys(name for each in found for name in each.drafters)
    entries = [replace(catalogue.drafters[name], name=name, has_run=name in have_run) for name in names]
    other_mode = "off" if found and found[0].thinks else "on"
    usable = [each for each in entries if not (base and each.is_paired)]
    if manifest and original:
        usable = [each for each in usable if each.fits(manifest.shape)]
    return sorted(usable, key=lambda each: each.thinking == other_mode)


def drafters_for_bundle(manifest: Manifest) -> list[Entry]:
    """Return the drafters of the model that a bundle was exported from."""
    model = HubModel.of(manifest.source)
    return find_drafters(model if "/" in model.repository else Path(model.repository), manifest)


def models_with_paired_drafters() -> list[str]:
    catalogue = _read_catalogue()
    found = (each for each in catalogue.models if any(catalogue.drafters[name].is_paired for name in each.drafters))
    return [name for each in found for name in each.names]


def is_draft_model(model: Place) -> bool:
    """Tell whether the catalogue knows this model on the hub as a draft model."""
    names = (name.lower() for name, entry in _read_catalogue().drafters.items() if not entry.is_paired)
    return isinstance(model, HubModel) and model.repository.lower() in names


def default_thinking(block_drafter: str) -> bool | None:
    """Return whether a model thinks by default with a block drafter that the user named. None leaves it to the model.

    `block_drafter` is a manifest's `source`. It goes by its name without the owner, since drafters get mirrored.
    """
    modes = {_bare_name(name): entry.thinking for name, entry in _read_catalogue().drafters.items()}
    # Most block drafters, and all that treespec distils, are trained on replies without thinking.
    return {"on": True, "off": False, "both": None}[modes.get(_bare_name(block_drafter), "off")]


def _bare_name(source: str) -> str:
    return without_format(HubModel.of(source).repository.rpartition("/")[2]).lower()


def _read_catalogue() -> _Catalogue:
    return read_catalogue(_Catalogue, PATH)


def _name_of(model: Place) -> str:
    """Return a model's id, without a revision. A folder outside Hugging Face's cache has only its own name."""
    if isinstance(model, HubModel):
        return model.repository
    if isinstance(model, OllamaModel):
        return model.name
    path = model.resolve()
    return cached[0] if (cached := split_cached_path(path)) and cached[1] == path else path.name


def _base_name(model: Place) -> str | None:
    """Return the name of an adapter's base, or None for a whole model and for one that is not downloaded yet."""
    if isinstance(model, OllamaModel) or (isinstance(model, HubModel) and model.tag):
        return None
    folder = model if isinstance(model, Path) else cached_snapshot(model)
    if local := find_local_base(folder):
        return _name_of(local)
    with suppress(TreespecError):
        if isinstance(name := read_json_object(folder / ADAPTER_CONFIG, "").get(BASE_KEY), str):
            return name
    return None


def find_only_pair(model: Name) -> str | None:
    """Return the drafter whose bundle should serve for a checkpoint that is not cached alone.

    That is one of the catalogue's paired drafters. Once the download is gone, it is any drafter of a cached pair.
    """
    if is_bundle(model) or is_cached(model):
        return None
    place, manifest = locate(model), None
    pairs = [each for each in find_cached(str(place), None) if each.drafter]
    with suppress(TreespecError):
        manifest = read_manifest(pairs[0].folder) if pairs else None
    listed = (each.name for each in find_drafters(place, manifest) if each.is_paired)
    others = () if is_downloaded(model) else (each.drafter for each in pairs)
    return next((name for name in listed if is_cached(model, name)), None) or next(iter(others), None)
