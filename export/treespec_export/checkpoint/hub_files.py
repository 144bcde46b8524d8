"""Listing a repository on the Hugging Face hub, and fetching its files into the hub's cache."""

import io
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, HfFileMetadata, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status  # type: ignore[attr-defined]
from tqdm import tqdm

from treespec.bundle.checkpoint_files import ADAPTER_CONFIG, CONFIG
from treespec.bundle.gguf_files import has_gguf_suffix
from treespec.bundle.hub_cache import repository_folder
from treespec.bundle.hub_names import HubModel
from treespec.bundle.hub_tags import DEFAULT_TAGS, has_safetensors, part_names
from treespec.errors import TreespecError
from treespec.utils.progress import Progress
from treespec_export.checkpoint import snapshots
from treespec_export.checkpoint.config import QUANTIZATION_CONFIGS
from treespec_export.checkpoint.hub_errors import NO_GGUF_ON_MIRROR, status_of, with_retries
from treespec_export.checkpoint.model_card import MODEL_CARD
from treespec_export.checkpoint.tokenizer import SLOW_TOKENIZER_FILES, TEXT_FILES
from treespec_export.checkpoint.weights_files import ADAPTER_WEIGHTS, INDEX, PICKLED_ADAPTER, SINGLE_FILE

_TIMEOUT_S = 15
# What is asked for by name if there is no listing. The pickles are never downloaded, but they explain a refusal.
_USUAL_FILES = (*QUANTIZATION_CONFIGS, SINGLE_FILE, INDEX, ADAPTER_WEIGHTS, *TEXT_FILES)
_RARER_FILES = (*SLOW_TOKENIZER_FILES, PICKLED_ADAPTER, "pytorch_model.bin", "pytorch_model.bin.index.json")


@dataclass(frozen=True)
class Commit:
    """The commit that a model's revision stands for.

    Every file is fetched at this commit. Asked for a branch, the library would answer a failure with an older file.
    """

    model: HubModel
    sha: str
    files: set[str]

    @classmethod
    def find(cls, model: HubModel) -> "Commit":
        """Ask the hub for the commit and its files."""
        try:
            # This request fails at once without a network, whereas a download would retry for half a minute.
            ask = partial(HfApi().model_info, model.repository, revision=model.revision, timeout=_TIMEOUT_S)
            info = with_retries(ask)
            if not (info.sha and info.sha.isalnum() and info.siblings):
                raise ValueError("its listing has no commit or no files")
            return cls(model, info.sha, {file.rfilename for file in info.siblings})
        except (errors.HfHubHTTPError, ValueError, TypeError, KeyError) as error:
            if isinstance(error, errors.HfHubHTTPError) and "X-Error-Code" in error.response.headers:
                raise
            if found := _ListingByName(model).make():
                return found
            if (model.tag or "gguf" in model.repository.lower()) and status_of(error) in (None, 404, 405, 501):
                raise TreespecError(
                    f"The hub or its mirror does not list the files of {model.repository}, and has none under the "
                    f"usual names for {model.tag or ' or '.join(DEFAULT_TAGS)}. Check the spelling, or give a file's "
                    f"exact name, as in {model.repository}:NAME.gguf. {NO_GGUF_ON_MIRROR}"
                ) from None
            raise

    @property
    def snapshot(self) -> Path:
        return repository_folder(self.model) / "snapshots" / self.sha

    def ask_about(self, name: str) -> HfFileMetadata:
        """Return a file's size and ETag."""
        return _ask_about(self.model, self.sha, name)

    def read_range(self, name: str, start: int, end: int) -> bytes:
        """Return some bytes of a file, and store nothing. A server without ranges is cut off at `end`."""
        url = hf_hub_url(self.model.repository, name, revision=self.sha)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}

        def request() -> bytes:
            with get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_S) as reply:
                hf_raise_for_status(reply)
                data, first = bytearray(), start if reply.status_code == 206 else 0
                for chunk in reply.iter_bytes():
                    data += chunk
                    if first + len(data) >= end:
                        break
                return bytes(data[start - first : end - first])

        return with_retries(request)

    def download(self, names: Iterable[str], progress: Progress, records_first: bool = True) -> None:
        """Fetch files into the snapshot, and record which were new. With `records_first`, so are unfinished ones."""
        for name in names:
            new = [] if (self.snapshot / name).exists() else [name]
            if records_first:
                snapshots.record_listing(self.model, self.snapshot, self.files, new, self._etags_of_weights(new))
            self.download_into(self.snapshot.parents[2], name, progress)
            snapshots.record_listing(self.model, self.snapshot, self.files, new)

    def download_into(self, cache: Path, name: str, progress: Progress) -> None:
        """Fetch a file into any cache, and record nothing."""
        settings = {"revision": self.sha, "cache_dir": cache, "tqdm_class": _make_bar_class(name, progress)}
        with_retries(partial(hf_hub_download, self.model.repository, name, **settings))

    def _etags_of_weights(self, names: list[str]) -> list[str]:
        """Return the ETags of those files that hold weights, or none if the hub fails. The download then says why."""
        with suppress(Exception):
            return list(filter(None, (self.ask_about(name).etag for name in names if _holds_weights(name))))
        return []


class _ListingByName:
    """Lists a commit by asking for each file that it may have, as a mirror without the API needs."""

    def __init__(self, model: HubModel) -> None:
        self._model, self._files = model, set[str]()
        self._sha: str | None = None

    def make(self) -> Commit | None:
        """Return the commit, or None if it has neither a config nor a GGUF file under a usual name."""
        if not self._model.tag and self._find([CONFIG, ADAPTER_CONFIG]):
            self._find([*_USUAL_FILES, *_RARER_FILES])
        for name in self._usual_gguf_names() if self._model.tag or not has_safetensors(self._files) else ():
            if self._find([name]):
                self._find(part_names(name)[1:])
                break
        if self._sha is None:
            return None
        self._find([MODEL_CARD])
        return Commit(self._model, self._sha, self._files)

    def _usual_gguf_names(self) -> list[str]:
        if (tag := self._model.tag) and has_gguf_suffix(tag):
            return part_names(tag)[:1]
        name = self._model.repository.rpartition("/")[2]
        name = name[:-5] if name.upper().endswith("-GGUF") else name
        spellings = ([f"{name}{joint}{each}.gguf" for joint in "-."] for each in ([tag] if tag else DEFAULT_TAGS))
        return [file for files in spellings for file in (*files, files[0].lower())]

    def _find(self, names: list[str]) -> bool:
        """Add those of these files that exist, and tell whether any does."""
        for name in names:
            try:
                found = _ask_about(self._model, self._sha or self._model.revision, name)
            except errors.HfHubHTTPError as error:
                if status_of(error) != 404 or isinstance(error, errors.RevisionNotFoundError):
                    raise
                continue
            if found.commit_hash and found.commit_hash.isalnum():  # a proxy's own page has none
                self._sha = self._sha or found.commit_hash
                self._files.add(name)
        return not self._files.isdisjoint(names)


def _ask_about(model: HubModel, revision: str, name: str) -> HfFileMetadata:
    url = hf_hub_url(model.repository, name, revision=revision)
    return with_retries(partial(get_hf_file_metadata, url, timeout=_TIMEOUT_S))


def _holds_weights(name: str) -> bool:
    return name.endswith(".safetensors") or has_gguf_suffix(name)


def _make_bar_class(name: str, progress: Progress) -> Any:
    """Return a tqdm class that prints nothing, and reports the download of weights to `progress`."""

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, *arguments: Any, **settings: Any) -> None:
            super().__init__(*arguments, **{**settings, "file": io.StringIO(), "disable": False})

        def display(self, *arguments: Any, **settings: Any) -> None:
            if self.total and _holds_weights(name):
                progress(f"Downloading {name}", int(self.n), int(self.total))

    return Bar
