"""Reading the name of a model on this machine: a path, `ollama:NAME:TAG`, or a name from `treespec list`."""

import os
from pathlib import Path

from treespec.bundle.checkpoint_files import find_gguf
from treespec.bundle.gguf_files import is_gguf_path
from treespec.bundle.listed_names import find_listed, find_orphan, name_of_orphan
from treespec.bundle.ollama_store import OllamaModel, explain_missing_model, find_manifest, is_ollama_name, read_model
from treespec.errors import TreespecError
from treespec.utils.paths import wrap_os_errors


def locate_local(model: str | os.PathLike[str]) -> Path | OllamaModel | None:
    """Return the model that a name stands for, or None if it may be on the hub. Raise if it can be neither."""
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (the method raises for an unknown user)
    if os.path.exists(path):  # noqa: PTH110 (the method raises for a name that is too long)
        with wrap_os_errors(path):
            return _locate_path(path)
    if is_ollama_name(model):
        return _locate_in_ollama(str(model))
    if isinstance(model, str) and (listed := find_listed(model)):
        return listed
    if is_gguf_path(model):
        raise TreespecError(_explain_missing_file(path))
    return None


def _locate_path(path: Path) -> Path:
    if (file := find_gguf(path)) and not file.is_file():
        raise TreespecError(f"{file}, the first part of a split model, is missing. Put all the parts in one folder.")
    if file or path.is_dir():
        return file or path
    if not path.is_file():
        raise TreespecError(f"{path} is not a regular file. Save the model to one, and pass that.")
    if not os.access(path, os.R_OK):
        raise TreespecError(f"Cannot read {path}. Check its permissions.")
    raise TreespecError(
        f"{path} is a file, but not in GGUF. Pass the folder of a bundle, a safetensors checkpoint or a LoRA."
    )


def _locate_in_ollama(name: str) -> OllamaModel | Path:
    """Return a stored model, or its bundle once Ollama has removed it."""
    if stored := find_manifest(name):
        return read_model(*stored)
    if bundle := find_orphan(name):
        return bundle
    raise TreespecError(explain_missing_model(name))


def _explain_missing_file(path: Path) -> str:
    problem = f"{path} is a link to a file that is missing." if os.path.lexists(path) else f"There is no file {path}."
    if name := name_of_orphan(path):
        return f"{problem} Its bundle is still cached. To run that, pass {name}."
    return f"{problem} Check the path."
