"""Telling which model a quantized checkpoint or a GGUF file is a copy of, so that the catalogue finds its drafters.

A `base_model` alone does not tell. A copy's card names the original there, but a fine-tune's names its parent, and
llama.cpp's converter writes either into the file. So it counts only if the checkpoint also has that model's name.
The result is a Hugging Face id, or a name without an owner.
"""

import re
from pathlib import Path

from treespec.bundle.catalogue_names import library_id, simplify, without_format
from treespec.bundle.checkpoint_files import CONFIG
from treespec.bundle.gguf_files import gguf_name
from treespec.bundle.hub_cache import split_cached_path
from treespec.bundle.ollama_store import OLLAMA, OllamaModel
from treespec_export.checkpoint.config import Config
from treespec_export.checkpoint.gguf.identity import Identity
from treespec_export.checkpoint.model_card import ModelCard

_SIZE = re.compile(r"(?<![a-z0-9])\d+(\.\d+)?[bm](?![a-z0-9])", re.IGNORECASE)  # as in Qwen3-4B


def original_of_folder(folder: Path) -> str:
    """Return the original of a quantized checkpoint, by its card, its config and its own name."""
    loaded_from = str(Config.read(folder / CONFIG).get("_name_or_path", ""))  # by the tool that quantized it
    stated = _repository_at(Path(loaded_from)) or Path(loaded_from).name
    return _choose(_repository_at(folder.resolve()) or folder.resolve().name, stated, [], ModelCard.read(folder))


def original_of_file(identity: Identity, path: Path) -> str:
    """Return the original of a GGUF file. One in the Hugging Face cache also goes by its repository's name and card."""
    if not (cached := split_cached_path(path)):
        return original_of_named(identity, gguf_name(path), ModelCard())
    (repository, snapshot), name = cached, gguf_name(path)
    is_collection = _SIZE.search(name) and not _SIZE.search(repository)
    return original_of_named(identity, name if is_collection else repository, ModelCard.read(snapshot))


def original_of_ollama(identity: Identity, model: OllamaModel) -> str:
    """Return the original of a model of Ollama's. The file's own name comes first, as the library moves its tags."""
    if hub_id := library_id(model):
        return original_of_named(identity, "", ModelCard()) if _SIZE.search(identity.name or "") else hub_id
    name, _, tag = model.name.removeprefix(OLLAMA).rpartition(":")
    return original_of_named(identity, name if tag == "latest" else f"{name}-{tag}", ModelCard())


def original_of_named(identity: Identity, name: str, card: ModelCard) -> str:
    """Return the original of GGUF whose file or repository has this name."""
    return identity.source or _choose(name, identity.original or identity.name or "", identity.base_models, card)


def _choose(name: str, stated: str, base_models: list[str], card: ModelCard) -> str:
    """Choose between the `name` that a checkpoint goes by and the one `stated` inside it."""
    if card.relation == "quantized" and len(card.base_models) == 1:
        return card.base_models[0]
    own, inner = (without_format(each.rpartition("/")[2]) for each in (name, stated))
    if card.relation is not None:  # it is a fine-tune or a merge, whatever it is called inside
        return own
    # Some makers put the original's owner in front, as in Qwen_Qwen3-4B.
    spellings = {simplify(own), simplify(own.partition("_")[2])} - {""}
    if named := [each for each in (*card.base_models, *base_models) if simplify(each.partition("/")[2]) in spellings]:
        return named[0]
    # A fine-tune often keeps its parent's name inside. Its own then has other words.
    is_other = simplify(inner) not in spellings and simplify(own) not in simplify(inner)
    is_chosen = "/" in name or _SIZE.search(own) or simplify(inner) in simplify(own)  # unlike model.gguf or out/
    if not inner or (is_other and is_chosen):
        return own
    return stated if stated in base_models else inner


def _repository_at(path: Path) -> str | None:
    return cached[0] if (cached := split_cached_path(path)) else None
