"""Finding the files of a model that the user named, and of an adapter's base. They are downloaded if need be."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from treespec.bundle.checkpoint_files import ADAPTER_CONFIG, BASE_KEY, checkpoint_name, find_local_base
from treespec.bundle.hub_cache import commit_of
from treespec.bundle.hub_names import HubModel, parse_hub_name
from treespec.bundle.ollama_store import OllamaModel
from treespec.bundle.places import Place, locate
from treespec.errors import TreespecError
from treespec.utils.progress import Progress
from treespec_export.checkpoint.config import drafter_kind
from treespec_export.checkpoint.lora_config import MERGE_IN_PEFT, LoraConfig, has_model, is_adapter
from treespec_export.checkpoint.tokenizer import has_vocabulary, read_tokenizer
from treespec_export.checkpoint.weights_files import list_files, require_adapter_weights
from treespec_export.models.architecture import read_config
from treespec_export.steps.model_files import CheckpointFolder, ModelFiles

if TYPE_CHECKING:
    from treespec_export.checkpoint.gguf.model import GgufModel

logger = logging.getLogger("treespec.export")


Check = Callable[[ModelFiles], object]


@dataclass(frozen=True)
class Located:
    """A model on this machine."""

    files: ModelFiles  # for an adapter, those of its base with the adapter
    name: str  # as `treespec list` shows it
    hub_commits: dict[str, str]  # the commit of the model and of any base, by name, unless they are the user's files


def open_files(place: Path | OllamaModel) -> ModelFiles:
    """Open a checkpoint's folder, or a GGUF model. Of the latter, only the headers are read."""
    path, ollama = (place, None) if isinstance(place, Path) else (place.path, place)
    if path.is_dir():
        return CheckpointFolder(path)
    from treespec_export.steps.gguf_files import GgufFiles  # imported late, since few exports need it

    return GgufFiles.open(path, ollama)


def locate_model(
    model: str | Path,
    progress: Progress,
    check: Check,
    updates: bool = True,
    bundle_size: Callable[[ModelFiles], int] | None = None,
) -> Located:
    """Find or download a model. `check` gets its files, or its base's, as soon as the config or the header is there.

    Without `updates`, a downloaded copy is used even if the hub has a newer commit. Before a GGUF file is downloaded,
    `bundle_size` gets its headers, and the result is announced.
    """
    place = locate(model)

    def is_adapter_here(folder: Path) -> bool:
        if isinstance(place, Path):
            return is_adapter(folder)
        return is_adapter(folder) and not has_model(folder)  # on the hub, a whole model is the adapter's merge

    def check_config(folder: Path) -> object:
        return LoraConfig(folder).base_name() if is_adapter_here(folder) else check(CheckpointFolder(folder))

    def check_text(folder: Path) -> None:
        if has_vocabulary(folder) if is_adapter_here(folder) else not drafter_kind(read_config(folder)):
            read_tokenizer(folder)

    def check_headers(headers: "GgufModel") -> int | None:
        from treespec_export.steps.gguf_files import GgufFiles  # imported late, since few exports need it

        check(files := GgufFiles(headers))
        return bundle_size(files) if bundle_size else None

    found = _fetch(place, progress, check_config, check_text, check_headers, updates)
    folder = found.files.path
    if not (isinstance(found.files, CheckpointFolder) and is_adapter_here(folder)):
        check(found.files)
        return found
    config = LoraConfig(folder)
    require_adapter_weights(list_files(folder), folder)
    if has_model(folder):
        logger.warning(
            "%s has both a whole model and an adapter, so the adapter is applied to that model, as in transformers. "
            "If it has been merged already, move %s away.",
            folder,
            ADAPTER_CONFIG,
        )
        check(found.files)
        return replace(found, files=CheckpointFolder(folder, adapter=folder))
    base = _locate_base(found, config.base_name(), progress, check)
    return Located(CheckpointFolder(base.files.path, folder), found.name, found.hub_commits | base.hub_commits)


def _locate_base(adapter: Located, name: str, progress: Progress, check: Check) -> Located:
    def check_config(folder: Path) -> None:
        if is_adapter(folder) and not has_model(folder):
            raise TreespecError(f"It is an adapter too. {MERGE_IN_PEFT}")
        check(CheckpointFolder(folder))

    try:
        place = find_local_base(adapter.files.path) or parse_hub_name(name)
        if place is None or (isinstance(place, HubModel) and "/" not in place.repository):
            raise TreespecError("There is no such checkpoint on this machine.")
        check_text = None if has_vocabulary(adapter.files.path) else read_tokenizer
        base = _fetch(place, progress, check_config, check_text, _refuse_as_base)
        if not isinstance(base.files, CheckpointFolder):
            _refuse_as_base(base.files)
        check_config(base.files.path)
    except TreespecError as error:
        copy = "a copy of the adapter's" if adapter.hub_commits else "the adapter's"
        raise type(error)(
            f"{adapter.name} is a LoRA adapter, and its base, {name}, cannot be used. {error} "
            f"To use another copy of the base, set {BASE_KEY} in {copy} {ADAPTER_CONFIG}."
        ) from None
    return base


def _refuse_as_base(gguf: object) -> NoReturn:
    raise TreespecError("It is a GGUF model, and treespec merges a LoRA only into safetensors.")


def _fetch(
    place: Place,
    progress: Progress,
    check: Callable[[Path], object],
    check_text: Callable[[Path], object] | None,
    check_headers: Callable[["GgufModel"], int | None],
    updates: bool = True,
) -> Located:
    if not isinstance(place, HubModel):
        return Located(open_files(place), checkpoint_name(place) if isinstance(place, Path) else str(place), {})
    from treespec_export.checkpoint.hub import download_checkpoint  # imported late, since it is slow to import

    path = download_checkpoint(str(place), progress, check, check_text, updates, check_headers)
    return Located(open_files(path), str(place), {str(place): commit_of(place, path)})
