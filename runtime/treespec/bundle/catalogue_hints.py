"""Guessing, without the exporter, whether the catalogue has a paired drafter for a checkpoint.

Such a drafter is exported with its model, so it must be chosen first. Only the exporter can tell which model a
quantized checkpoint is a copy of, but asking it would delay the first token of every other model by a second.
"""

import re
from pathlib import Path

from treespec.bundle.catalogue import find_drafters, models_with_paired_drafters
from treespec.bundle.catalogue_names import library_id, simplify
from treespec.bundle.checkpoint_files import CONFIG
from treespec.bundle.hub_cache import cached_snapshot
from treespec.bundle.hub_names import HubModel
from treespec.bundle.hub_snapshots import cached_gguf, has_weights
from treespec.bundle.ollama_store import OllamaModel
from treespec.bundle.places import Name, locate
from treespec.bundle.resolve import is_cached
from treespec.utils.files import read_start

_HEADER_BYTES = 1 << 24  # more than the largest vocabularies take
_NAME_KEY = re.compile(rb"general\.(?:name|base_model|source).{,200}", re.DOTALL)  # with its value
_FRONT_MATTER_BYTES = 1 << 13


def may_have_paired_drafter(model: Name) -> bool:
    """Tell whether a checkpoint has one under its own name, or is not exported and mentions a model that has one."""
    place = locate(model)
    if any(each.is_paired for each in find_drafters(place)):
        return True
    if is_cached(model):
        return False
    if isinstance(place, HubModel):
        if (place.tag or "gguf" in place.repository.lower()) and not has_weights(place):
            return True  # beside the download, a second is nothing
        text = str(place) + _read_names(cached_gguf(place) or cached_snapshot(place))
    elif isinstance(place, OllamaModel):
        text = f"{place}{library_id(place)}{_read_names(place.path)}"
    else:
        text = place.resolve().name + place.name + _read_names(place)
    simple = simplify(text)
    return any(simplify(name.rpartition("/")[2]) in simple for name in models_with_paired_drafters())


def _read_names(path: Path) -> str:
    """Return the text around the names in a GGUF file, or in a quantized checkpoint's config and card."""
    if not path.is_dir():
        text = b"".join(_NAME_KEY.findall(read_start(path, _HEADER_BYTES)))
    elif b"quant" in (text := read_start(path / CONFIG, _HEADER_BYTES)) or any(path.glob("*quant*.json")):
        text += read_start(path / "README.md", _FRONT_MATTER_BYTES)
    else:
        return ""
    return text.decode("latin-1")
