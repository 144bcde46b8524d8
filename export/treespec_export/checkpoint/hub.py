"""Downloading a checkpoint from the Hugging Face hub: configs, tokenizer and safetensors, never code or pickles."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download, model_info, try_to_load_from_cache
from tqdm import tqdm

from treespec.errors import TreespecError
from treespec.utils.files import error_class_for
from treespec.utils.progress import Progress
from treespec_export.checkpoint.reader import INDEX, SINGLE_FILE, read_index, shard_names
from treespec_export.checkpoint.tokenizer import TEXT_FILES

_TIMEOUT_S = 15


def download_checkpoint(model_id: str, progress: Progress, check: Callable[[Path], object] | None = None) -> Path:
    """Download a checkpoint, and return its folder in the hub's cache. Offline, a cached copy serves.

    `check` gets the folder as soon as it holds config.json, so that it can refuse the model before gigabytes arrive.
    """
    try:
        try:
            # This request fails at once without a network, whereas a download would retry for half a minute.
            files = {file.rfilename for file in model_info(model_id, timeout=_TIMEOUT_S).siblings or ()}
        except Exception:
            if folder := _find_cached_copy(model_id):
                return folder
            raise
        return _download(model_id, files, progress, check)
    except TreespecError:
        raise
    except Exception as error:  # the hub, its HTTP client and its transfer library each have their own errors
        kind = error_class_for(error) if isinstance(error, OSError) else TreespecError
        raise kind(_explain(model_id, error)) from None


def _download(model_id: str, files: set[str], progress: Progress, check: Callable[[Path], object] | None) -> Path:
    if "config.json" not in files or not files & {INDEX, SINGLE_FILE}:
        raise TreespecError(
            f"{model_id} lacks config.json or {SINGLE_FILE}, and treespec reads neither pickled nor GGUF weights. "
            "Choose the repository of the original model."
        )

    def download(name: str, revision: str) -> Path:
        return Path(hf_hub_download(model_id, name, revision=revision, tqdm_class=_make_bar_class(name, progress)))

    folder = download("config.json", "main").parent  # the folder is named after its commit
    if check:
        check(folder)
    for name in sorted(files & {*TEXT_FILES, INDEX}):
        download(name, folder.name)
    for name in sorted(files.intersection(shard_names(read_index(folder)))):
        download(name, folder.name)
    return folder


def _find_cached_copy(model_id: str) -> Path | None:
    """Return the model's folder in the hub's cache, if the config and all the weights are there."""
    config = try_to_load_from_cache(model_id, "config.json")
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    return folder if all((folder / name).is_file() for name in shard_names(read_index(folder))) else None


def _make_bar_class(name: str, progress: Progress) -> Any:
    """Return a tqdm class that prints nothing, and reports the download of weights to `progress`."""

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, *arguments: Any, **settings: Any) -> None:
            super().__init__(*arguments, **{**settings, "file": io.StringIO(), "disable": False})

        def display(self, *arguments: Any, **settings: Any) -> None:
            if self.total and name.endswith(".safetensors"):
                progress(f"Downloading {name}", int(self.n), int(self.total))

    return Bar


def _explain(model_id: str, error: Exception) -> str:
    """Return a message that gives the cause of a failed download and the remedy."""
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
    status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else None
    if isinstance(cause, errors.GatedRepoError):
        return (
            f"{model_id} is gated. Accept its terms at https://huggingface.co/{model_id}, "
            "then log in with `hf auth login` or set HF_TOKEN."
        )
    if isinstance(cause, errors.HFValidationError) or status in (401, 403, 404):
        return (
            f"{model_id} is neither a folder nor a model that the Hugging Face hub lets you see. "
            "Check the spelling. For a private model, log in with `hf auth login`."
        )
    if isinstance(cause, errors.OfflineModeIsEnabled):
        return f"{model_id} is not cached, and offline mode is on. Unset HF_HUB_OFFLINE, or pass a local folder."
    if isinstance(cause, OSError) and cause.errno and not isinstance(cause, ConnectionError | TimeoutError):
        return f"Cannot store {model_id}: {cause.strerror}. Free some space, or point HF_HOME at another folder."
    reason = f"HTTP {status}" if status else str(cause).partition("\n")[0] or type(cause).__name__
    return (
        f"{model_id} is not cached, and the Hugging Face hub cannot be reached ({reason}). "
        "Check the network connection and try again, or pass a local folder."
    )
