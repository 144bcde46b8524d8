"""What the runtime knows of a checkpoint's files without the exporter: which files count, and an adapter's base."""

import os
import re
from contextlib import suppress
from pathlib import Path

from treespec.bundle.gguf_files import (
    first_part,
    gguf_files,
    gguf_models,
    gguf_name,
    gguf_parts,
    has_all_parts,
    is_gguf,
)
from treespec.bundle.manifest import MANIFEST, WEIGHTS
from treespec.errors import TreespecError
from treespec.utils.files import list_folder, read_json_object

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
BASE_KEY = "base_model_name_or_path"
TOOL_USE_TEMPLATE = "additional_chat_templates/tool_use.jinja"

_SUFFIXES = (".json", ".jinja", ".safetensors")

FolderState = list[tuple[str, int, int]]


def checkpoint_files(folder: Path) -> dict[str, Path]:
    """Return the files that an export may read, by their names inside the folder."""
    names = [path.name for path in sorted(folder.iterdir()) if path.suffix in _SUFFIXES]
    names += [TOOL_USE_TEMPLATE] if "tokenizer.json" in names else [TOOL_USE_TEMPLATE, "merges.txt"]
    return {name: folder / name for name in names if (folder / name).is_file()}


def folder_state(folder: Path) -> FolderState:
    """Return the name, size and modification time of each file that an export may read."""
    return [(name, path.stat().st_size, path.stat().st_mtime_ns) for name, path in checkpoint_files(folder).items()]


def checkpoint_state(path: Path) -> FolderState:
    """Return the same for a checkpoint's folder, or for the parts of a GGUF file."""
    if path.is_dir():
        return folder_state(path)
    return [(part.name, part.stat().st_size, part.stat().st_mtime_ns) for part in gguf_parts(path) if part.is_file()]


def is_checkpoint(path: Path) -> bool:
    """Tell whether `path` is a folder with a config, or a GGUF file with all its parts."""
    return has_config(path) or (is_gguf(path) and has_all_parts(path))


def checkpoint_name(path: Path) -> str:
    """Return the name that a bundle records for a checkpoint's folder or a GGUF file."""
    name = gguf_name(first_part(path)) if is_gguf(path) else path.resolve().name
    return name.encode(errors="replace").decode()  # a path need not be valid Unicode, but a server's JSON must


def absolute_path(path: Path) -> Path:
    """Return the one path that stands for a folder or a GGUF file, from any working directory."""
    return first_part(path) if is_gguf(path) else path.resolve()


def find_gguf(path: Path) -> Path | None:
    """Return the first part of the model in a GGUF file, or in a folder whose only weights are one such model."""
    if is_gguf(path):
        return first_part(path)
    if not (files := gguf_files(path)) or _has_other_model(path):
        return None
    if len(models := gguf_models(path) or files) > 1:
        names = ", ".join(each.name for each in models)
        raise TreespecError(f"{path} holds several GGUF files: {names}. Pass one of them, such as {models[0]}.")
    return first_part(models[0])


def _has_other_model(folder: Path) -> bool:
    """Tell whether a folder is a bundle, an adapter or a safetensors checkpoint. GGUF may come with a config too."""
    if (folder / ADAPTER_CONFIG).exists() or ((folder / MANIFEST).exists() and (folder / WEIGHTS).exists()):
        return True
    return has_safetensors_model(folder)


def has_safetensors_model(folder: Path) -> bool:
    return has_config(folder) and any(path.suffix == ".safetensors" for path in list_folder(folder))


def has_config(folder: Path) -> bool:
    """Tell whether the folder has the config of a model or of an adapter."""
    return any(os.path.isfile(folder / name) for name in (CONFIG, ADAPTER_CONFIG))  # noqa: PTH113 (the method may raise)


def find_local_base(adapter: Path) -> Path | None:
    """Return the folder on this machine that an adapter names as its base, if there is one.

    A relative path is tried from the working directory, as PEFT does. It was relative to where the trainer ran, so it
    is then tried from the adapter's folder and from each folder above that.
    """
    with suppress(TreespecError):  # the exporter says what is wrong with the file
        if isinstance(name := read_json_object(adapter / ADAPTER_CONFIG, "").get(BASE_KEY), str) and name:
            for start in (Path(), adapter.resolve(), *adapter.resolve().parents):
                if has_config(base := start / os.path.expanduser(name)):  # noqa: PTH111 (the method may raise)
                    return base.resolve()
    return None


def explain_missing_config(folder: Path) -> str:
    """Return the message for a folder that has no config, which says what it holds instead."""
    paths = sorted(folder.glob("*"))
    if models := [path for path in paths if has_config(path)]:
        last = max(models, key=lambda path: [int(number) for number in re.findall(r"[0-9]+", path.name)])
        return f"{folder} has no {CONFIG} of its own, but a folder inside it has a model. Pass one, such as {last}."
    if files := [file for path in paths for file in gguf_models(path)]:
        return (
            f"{folder} has no model of its own, but a folder inside it has a GGUF file. Pass one, such as {files[0]}."
        )
    if (folder / "params.json").is_file():
        return (
            f"{folder} is in Meta's or Mistral's own format, with no {CONFIG}. Get the model in transformers' format."
        )
    if any(path.name.startswith("adapter_model.") for path in paths):
        return f"{folder} has an adapter's weights, but no {ADAPTER_CONFIG}. Copy it from the trainer's output."
    return (
        f"{folder} has neither a checkpoint's {CONFIG}, nor an adapter's {ADAPTER_CONFIG}, nor a bundle's "
        "manifest.json, nor a GGUF file. Check the path."
    )
