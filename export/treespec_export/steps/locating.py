"""Finding the folders of a model that the user named, and of an adapter's base. They are downloaded if need be."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from treespec.bundle.checkpoint_files import ADAPTER_CONFIG, BASE_KEY, find_local_base
from treespec.bundle.hub_names import HubModel, parse_hub_name
from treespec.bundle.resolve import locate
from treespec.errors import TreespecError
from treespec.utils.progress import Progress
from treespec_export.checkpoint.config import is_block_drafter
from treespec_export.checkpoint.lora_config import MERGE_IN_PEFT, LoraConfig, has_model, is_adapter
from treespec_export.checkpoint.tokenizer import has_vocabulary, read_tokenizer
from treespec_export.checkpoint.weights_files import list_files, require_adapter_weights
from treespec_export.models.architecture import read_config

logger = logging.getLogger("treespec.export")


@dataclass(frozen=True)
class Located:
    """A model on this machine."""

    folder: Path  # has the config and the weights; for an adapter, those of its base
    name: str  # its Hugging Face id, or the name of its folder
    hub_commits: dict[str, str]  # the commit of the model and of any base, by name, unless they are the user's folders
    adapter: Path | None = None


def locate_model(
    model: str | Path, progress: Progress, check: Callable[[Path], object], updates: bool = True
) -> Located:
    """Find or download a model. `check` gets its folder, or its base's, as soon as the config is there.

    Without `updates`, a downloaded copy is used even if the hub has a newer commit.
    """
    place = locate(model)

    def is_adapter_here(folder: Path) -> bool:
        if isinstance(place, Path):
            return is_adapter(folder)
        return is_adapter(folder) and not has_model(folder)  # on the hub, a whole model is the adapter's merge

    def check_config(folder: Path) -> object:
        return LoraConfig(folder).base_name() if is_adapter_here(folder) else check(folder)

    def check_text(folder: Path) -> None:
        if has_vocabulary(folder) if is_adapter_here(folder) else not is_block_drafter(read_config(folder)):
            read_tokenizer(folder)

    found = _fetch(place, progress, check_config, check_text, updates)
    if not is_adapter_here(found.folder):
        check(found.folder)
        return found
    config = LoraConfig(found.folder)
    require_adapter_weights(list_files(found.folder), found.folder)
    if has_model(found.folder):
        logger.warning(
            "%s has both a whole model and an adapter, so the adapter is applied to that model, as in transformers. "
            "If it has been merged already, move %s away.",
            found.folder,
            ADAPTER_CONFIG,
        )
        check(found.folder)
        return replace(found, adapter=found.folder)
    base = _locate_base(found, config.base_name(), progress, check)
    return Located(base.folder, found.name, found.hub_commits | base.hub_commits, found.folder)


def _locate_base(adapter: Located, name: str, progress: Progress, check: Callable[[Path], object]) -> Located:
    def check_config(folder: Path) -> None:
        if is_adapter(folder) and not has_model(folder):
            raise TreespecError(f"It is an adapter too. {MERGE_IN_PEFT}")
        check(folder)

    try:
        place = find_local_base(adapter.folder) or parse_hub_name(name)
        if place is None or (isinstance(place, HubModel) and "/" not in place.repository):
            raise TreespecError("There is no such checkpoint on this machine.")
        base = _fetch(place, progress, check_config, None if has_vocabulary(adapter.folder) else read_tokenizer)
        check_config(base.folder)
    except TreespecError as error:
        copy = "a copy of the adapter's" if adapter.hub_commits else "the adapter's"
        raise type(error)(
            f"{adapter.name} is a LoRA adapter, and its base, {name}, cannot be used. {error} "
            f"To use another copy of the base, set {BASE_KEY} in {copy} {ADAPTER_CONFIG}."
        ) from None
    return base


def _fetch(
    place: Path | HubModel,
    progress: Progress,
    check: Callable[[Path], object],
    check_text: Callable[[Path], object] | None,
    updates: bool = True,
) -> Located:
    if isinstance(place, Path):
        return Located(place, place.resolve().name, {})
    from treespec_export.checkpoint.hub import download_checkpoint  # imported late, since it is slow to import

    snapshot = download_checkpoint(str(place), progress, check, check_text, updates)
    return Located(snapshot, str(place), {str(place): snapshot.name})  # a snapshot is named after its commit
