"""A GGUF file on the Hugging Face hub: reading its header by range requests, and then downloading it."""

import io
import logging
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from huggingface_hub import HfFileMetadata, errors

from treespec.bundle.hub_cache import repository_folder
from treespec.bundle.hub_tags import choose_gguf
from treespec.cli.terminal import format_megabytes
from treespec.errors import TreespecError
from treespec.utils.progress import Progress
from treespec_export.checkpoint import snapshots
from treespec_export.checkpoint.gguf.header import Header, read_header
from treespec_export.checkpoint.gguf.metadata import DOWNLOAD_AGAIN
from treespec_export.checkpoint.gguf.model import GgufModel
from treespec_export.checkpoint.hub_errors import NO_GGUF_ON_MIRROR, status_of
from treespec_export.checkpoint.hub_files import Commit
from treespec_export.checkpoint.model_card import MODEL_CARD

GgufCheck = Callable[[GgufModel], int | None]  # raises to refuse a model, and may return the bytes of its bundle

logger = logging.getLogger("treespec.export")


class RemoteGguf:
    """The parts of the GGUF file that a model's tag chooses at a commit."""

    def __init__(self, commit: Commit) -> None:
        self._commit, self._names = commit, choose_gguf(commit.model, commit.files)

    @property
    def bytes_to_download(self) -> int:
        """The size of the parts that the cache lacks. It may hold one from another commit."""
        blobs = repository_folder(self._commit.model) / "blobs"
        return sum(each.size or 0 for each in self._missing.values() if not (blobs / str(each.etag)).is_file())

    def read_headers(self) -> GgufModel:
        return GgufModel.from_headers([self._read_header(name) for name in self._names])

    def download(self, progress: Progress, check: GgufCheck | None) -> Path:
        """Check the headers, say the sizes, fetch the parts that the cache lacks, and return the first."""
        commit = self._commit
        if size := self.bytes_to_download:
            headers = self.read_headers()
            bundle_size = check(headers) if check else None
            logger.warning(
                "Downloading %s%s from %s (%s).%s",
                self._names[0],
                " and its other parts" * (len(self._names) > 1),
                commit.model.repository,
                format_megabytes(size),
                f" Its bundle will take about {format_megabytes(bundle_size)} more." if bundle_size else "",
            )
        commit.download([*self._names, *(commit.files & {MODEL_CARD})], progress)
        snapshots.record_download(commit.model, commit.snapshot)
        return commit.snapshot / self._names[0]

    @cached_property
    def _missing(self) -> dict[str, HfFileMetadata]:
        return {name: self._ask_about(name) for name in self._names if not (self._commit.snapshot / name).is_file()}

    def _ask_about(self, name: str) -> HfFileMetadata:
        try:
            return self._commit.ask_about(name)
        except errors.HfHubHTTPError as error:
            if status_of(error) != 404:
                raise
            raise TreespecError(
                f"The hub or its mirror lists {name} in {self._commit.model.repository}, but does not serve it "
                f"(HTTP 404). {NO_GGUF_ON_MIRROR}"
            ) from None

    def _read_header(self, name: str) -> Header:
        origin = f"{name} in {self._commit.model.repository}"
        if name not in self._missing:
            with (path := self._commit.snapshot / name).open("rb") as file:
                return read_header(file, path.stat().st_size, str(path))
        if (size := self._missing[name].size) is None:
            raise TreespecError(f"The hub or its mirror does not give the size of {origin}. Check HF_ENDPOINT.")
        try:
            return read_header(_RangeReader(self._commit, name, size), size, origin)
        except TreespecError as error:  # the fault is in the upload, so no download would mend it
            raise TreespecError(str(error).replace(DOWNLOAD_AGAIN, "Choose another tag or repository.")) from None


class _RangeReader(io.BytesIO):
    """A file on the hub, read forwards. Each request doubles what has been fetched, so a header takes only a few."""

    def __init__(self, commit: Commit, name: str, size: int) -> None:
        super().__init__()
        self._commit, self._name, self._size, self._fetched = commit, name, size, 0

    def read(self, size: int | None = -1, /) -> bytes:
        position = self.tell()
        end = self._size if size is None or size < 0 else min(position + size, self._size)
        if end > self._fetched:
            data = self._commit.read_range(self._name, self._fetched, min(max(end, 2 * self._fetched), self._size))
            self.seek(self._fetched)
            self._fetched += self.write(data)
            self.seek(position)
        return super().read(size)
