"""What a model's name stands for: a bundle, or a checkpoint on disk, in Ollama's store or on the hub."""

import os
from pathlib import Path

from treespec.bundle.checkpoint_files import (
    absolute_path,
    checkpoint_name,
    explain_missing_config,
    has_config,
)
from treespec.bundle.hub_names import HubModel, parse_hub_name
from treespec.bundle.hub_snapshots import has_weights
from treespec.bundle.local_names import locate_local
from treespec.bundle.manifest import MANIFEST, WEIGHTS
from treespec.bundle.ollama_store import OllamaModel
from treespec.bundle.short_names import hub_id_of
from treespec.errors import TreespecError
from treespec.utils.paths import wrap_os_errors

Name = str | os.PathLike[str]
Place = Path | HubModel | OllamaModel  # a path is that of a folder, or of a GGUF file


def locate(model: Name) -> Place:
    """Return what `model` names: a path, a model of Ollama's, one that `treespec list` shows, a short name or an id.

    For GGUF, that is the absolute path of the model's first part, whichever part, link or folder was named.
    """
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise TreespecError(f"A model is named by a path or a Hugging Face id, not by {model!r}.")
    if local := locate_local(model):
        return local
    if isinstance(model, str) and (on_hub := parse_hub_name(hub_id_of(model) or model)):
        return on_hub
    raise TreespecError(
        f"There is no folder {model}. Pass a bundle, a checkpoint folder, a GGUF file or an id like owner/name."
    )


def local_folder(model: Name) -> Path | None:
    """Return the folder that `model` names, or None if it is a GGUF file or is on the Hugging Face hub."""
    return found if isinstance(found := locate(model), Path) and found.is_dir() else None


def listed_name(model: Name) -> str:
    """Return the name under which `treespec list` shows a checkpoint."""
    return checkpoint_name(place) if isinstance(place := locate(model), Path) else str(place)


def full_name(model: Name) -> str:
    """Return a name that means the same model from any working directory."""
    return str(absolute_path(place) if isinstance(place := locate(model), Path) else place)


def is_bundle(model: Name) -> bool:
    """Tell whether `model` names a bundle, as opposed to a checkpoint."""
    folder = local_folder(model)
    with wrap_os_errors(model):
        if folder is None or (has_config(folder) and not (folder / WEIGHTS).exists()):
            return False
        if (folder / MANIFEST).exists():
            return True
        if (folder / WEIGHTS).exists():
            raise TreespecError(
                f"The bundle {folder} has lost its {MANIFEST}. Copy it again, or export the model again."
            )
        raise TreespecError(explain_missing_config(folder))


def is_downloaded(model: Name) -> bool:
    """Tell whether weights of a checkpoint are on this machine."""
    place = locate(model)
    return not isinstance(place, HubModel) or has_weights(place)
