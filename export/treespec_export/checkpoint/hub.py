"""Downloading a checkpoint from the Hugging Face hub: configs, tokenizer and weights, never code or pickles."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import errors

from treespec.bundle.checkpoint_files import ADAPTER_CONFIG
from treespec.bundle.hub_cache import cached_snapshot, repository_folder
from treespec.bundle.hub_names import HubModel, parse_hub_name
from treespec.bundle.hub_snapshots import cached_gguf, parts_in_snapshot
from treespec.bundle.hub_tags import wants_gguf
from treespec.errors import TreespecError
from treespec.utils.progress import Progress, no_progress
from treespec_export.checkpoint import snapshots
from treespec_export.checkpoint.gguf.model import GgufModel
from treespec_export.checkpoint.hub_errors import explain, status_of
from treespec_export.checkpoint.hub_files import Commit
from treespec_export.checkpoint.hub_gguf import GgufCheck, RemoteGguf
from treespec_export.checkpoint.model_card import MODEL_CARD
from treespec_export.checkpoint.quantized.settings import read_quantization
from treespec_export.checkpoint.weights_files import shard_names

Check = Callable[[Path], object]

logger = logging.getLogger("treespec.export")


def download_checkpoint(
    name: str,
    progress: Progress,
    check: Check | None = None,
    check_text: Check | None = None,
    updates: bool = True,
    check_gguf: GgufCheck | None = None,
) -> Path:
    """Download a model or an adapter, and return its folder in the hub's cache, or the first part of its GGUF file.

    The checks can refuse it before gigabytes arrive. `check` gets the folder as soon as that holds the config,
    `check_text` as soon as it holds the tokenizer too, and `check_gguf` gets the headers of a GGUF file.
    Offline, a whole cached copy serves. Without `updates`, it serves online as well.
    """
    if (model := parse_hub_name(name)) is None:
        raise TreespecError(f"{name} is not the name of a model on the Hugging Face hub. Pass an id like owner/name.")
    if not updates and (cached := _find_cached_copy(model)):
        return cached
    with _explaining(model):
        try:
            commit = Commit.find(model)
        except Exception as error:
            return _use_cached_copy(model, error)
        if wants_gguf(model, commit.files):
            return RemoteGguf(commit).download(progress, check_gguf)
        return _download(commit, progress, check, check_text)


def download_without_weights(model: HubModel, scratch: Path) -> tuple[Path | GgufModel, int]:
    """Return a folder with a checkpoint's configs and tokenizer, and the bytes that an export would still download.

    That is a whole copy in the hub's cache if there is one. Otherwise the files go under `scratch`, and not into it.
    For GGUF, the file's headers take the folder's place.
    """
    if cached := _find_cached_copy(model):
        return cached if cached.is_dir() else GgufModel(cached), 0
    with _explaining(model):
        commit = Commit.find(model)
        if wants_gguf(model, files := commit.files):
            remote = RemoteGguf(commit)
            return remote.read_headers(), remote.bytes_to_download
        snapshot = scratch / repository_folder(model).name / "snapshots" / commit.sha
        small = snapshots.config_files(model, files) + snapshots.text_files(files)
        for name in small:
            commit.download_into(scratch, name, no_progress)
        for name in _card_of_copy(commit, snapshot):
            commit.download_into(scratch, name, no_progress)
        if (weights := snapshots.weights_file(model, files, snapshot)).endswith(".json"):  # it is an index
            commit.download_into(scratch, weights, no_progress)
        in_weights = sum(commit.ask_about(name).size or 0 for name in shard_names(snapshot, weights, files))
        return snapshot, in_weights + sum((snapshot / name).stat().st_size for name in small)


@contextmanager
def _explaining(model: HubModel) -> Iterator[None]:
    try:
        yield
    except TreespecError:
        raise
    except Exception as error:  # the hub, its HTTP client and its transfer library each have their own errors
        raise explain(model, error) from None


def _find_cached_copy(model: HubModel) -> Path | None:
    return (None if model.tag else snapshots.find_whole_snapshot(model)) or cached_gguf(model)


def _use_cached_copy(model: HubModel, error: Exception) -> Path:
    """Return a whole copy from the cache. Without one, raise an error for the failure of the listing."""
    is_offline = isinstance(error, errors.OfflineModeIsEnabled)
    if cached := _find_cached_copy(model):
        if not is_offline:
            problem = f"answered HTTP {status}" if (status := status_of(error)) else "cannot be reached"
            logger.warning("The Hugging Face hub %s, so the cached copy of %s is used.", problem, model)
        return cached
    if isinstance(error, TreespecError):
        raise error
    if status_of(error) is None and (partial_copy := cached_snapshot(model)).is_dir():
        remedy = "Unset HF_HUB_OFFLINE" if is_offline else "The hub cannot be reached. Check the network connection"
        parts = parts_in_snapshot(model, partial_copy)
        if missing := [path.name for path in parts if not path.is_file()]:
            raise TreespecError(f"The cache lacks {', '.join(missing)} of {model}. {remedy} and try again.") from None
        if not model.tag:
            missing = snapshots.missing_files(model, partial_copy)
            raise TreespecError(
                f"The cached copy of {model} is incomplete without {', '.join(missing)}. "
                f"{remedy} and try again. If the model needs no more, pass the folder {partial_copy}."
            ) from None
    raise explain(model, error) from None


def _download(commit: Commit, progress: Progress, check: Check | None, check_text: Check | None) -> Path:
    model, files, snapshot = commit.model, commit.files, commit.snapshot
    commit.download(snapshots.config_files(model, files), progress, records_first=False)  # a gated model leaves none
    weights = snapshots.weights_file(model, files, snapshot)
    if check:
        check(snapshot)
    commit.download(snapshots.text_files(files), progress)
    if check_text:
        check_text(snapshot)
    commit.download([*_card_of_copy(commit, snapshot), weights], progress)
    commit.download(shard_names(snapshot, weights, files), progress)
    snapshots.record_download(model, snapshot)
    if ADAPTER_CONFIG in files and not snapshots.is_adapter_only(files):
        logger.warning("%s has both a whole model and an adapter. The model is used, and not the adapter.", model)
    return snapshot


def _card_of_copy(commit: Commit, snapshot: Path) -> list[str]:
    """Return the model card if the checkpoint is quantized, since it may name the original."""
    return [MODEL_CARD] if MODEL_CARD in commit.files and read_quantization(snapshot) else []
