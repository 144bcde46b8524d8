"""Guessing, without the exporter, whether the catalogue has a block drafter for a checkpoint.

Such a drafter is exported with its model, so it must be chosen first. Only the exporter can tell which model a
quantized checkpoint is a copy of, but asking it would delay the first token of every other model by a second.
"""

from contextlib import suppress
from pathlib import Path

from treespec.bundle.catalogue import find_drafters, models_with_block_drafters
from treespec.bundle.catalogue_names import library_id, simplify
from treespec.bundle.checkpoint_files import CONFIG
from treespec.bundle.hub_cache import cached_snapshot
from treespec.bundle.hub_names import HubModel
from treespec.bundle.hub_snapshots import cached_gguf, has_weights
from treespec.bundle.ollama_store import OllamaModel
from treespec.bundle.resolve import Place

_FIRST_BYTES = 1 << 13  # a GGUF file has its general.* keys at the start, and a model card its base_model


def may_have_block_drafter(place: Place) -> bool:
    """Tell whether a checkpoint has one under its own name, or mentions a model that has one."""
    if any(each.is_block for each in find_drafters(place)):
        return True
    if isinstance(place, HubModel):
        if (place.tag or "gguf" in place.repository.lower()) and not has_weights(place):
            return True  # beside the download, a second is nothing
        text = str(place) + _read_starts(cached_gguf(place) or cached_snapshot(place))
    elif isinstance(place, OllamaModel):
        text = f"{place}{library_id(place)}{_read_starts(place.path)}"
    else:
        text = place.resolve().name + place.name + _read_starts(place)
    simple = simplify(text)
    return any(simplify(name.rpartition("/")[2]) in simple for name in models_with_block_drafters())


def _read_starts(path: Path) -> str:
    """Return the start of a GGUF file, or those of the config and the card in a quantized checkpoint's folder."""
    if not path.is_dir():
        return _read_start(path)
    config = _read_start(path / CONFIG)
    return config + _read_start(path / "README.md") if "quant" in config or any(path.glob("*quant*.json")) else ""


def _read_start(path: Path) -> str:
    with suppress(OSError), path.open("rb") as file:
        return file.read(_FIRST_BYTES).decode("latin-1")
    return ""
