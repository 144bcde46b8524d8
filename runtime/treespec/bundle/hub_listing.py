"""The record that treespec keeps beside each snapshot that it downloads into the Hugging Face cache.

Each tag of a GGUF file has a record of its own, in a folder named after it, which earlier releases do not read.
"""

import json
import re
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from urllib.parse import quote, unquote

from treespec.errors import TreespecError
from treespec.utils.files import write_atomically
from treespec.utils.records import FileFormat, read_versioned

FOLDER = ".treespec"  # in the repository's folder

_FORMAT = FileFormat("treespec-hub-listing", 1, "a listing of a commit")
# The files that an export reads, for a listing that does not say which were fetched.
_USUAL_FILE = re.compile(
    r"(adapter_|generation_|tokenizer_)?config\.json|(tokenizer|special_tokens_map)\.json|chat_template\.(jinja|json)"
    r"|additional_chat_templates/tool_use\.jinja|(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
)


@dataclass(frozen=True)
class Listing:
    """A commit's files, and which of them treespec fetched."""

    files: list[str]
    revisions: list[str]  # the branches and tags under which the commit was downloaded
    # Without those that another program had put there already. None in the listings of earlier releases.
    fetched: list[str] | None = None
    etags: list[str] = field(default_factory=list)  # of fetched weights. A partial download is named after its ETag

    @classmethod
    def read(cls, snapshot: Path, tag: str | None = None) -> "Listing | None":
        """Read a snapshot's listing. Return None if it is missing or damaged."""
        with suppress(TreespecError):
            return read_versioned(cls, listing_path(snapshot, tag), _FORMAT)
        return None

    @classmethod
    def read_all(cls, snapshot: Path) -> "dict[str | None, Listing]":
        """Read a snapshot's listings, by tag."""
        tags = (unquote(path.name[1:]) for path in listing_path(snapshot).parent.glob("+*"))
        return {tag: listing for tag in (None, *tags) if (listing := cls.read(snapshot, tag))}

    def save(self, snapshot: Path, tag: str | None = None) -> None:
        """Write the listing, unless the cache is read-only."""
        with suppress(TreespecError):
            write_atomically(listing_path(snapshot, tag), json.dumps(_FORMAT.header | asdict(self)))

    def own_files(self, snapshot: Path) -> dict[str, Path]:
        """Return the snapshot's files that count as treespec's download, by name. None lies outside the snapshot."""
        present = present_files(snapshot)
        own = filter(_USUAL_FILE.fullmatch, present) if self.fetched is None else self.fetched
        return {name: present[name] for name in own if name in present}


def present_files(snapshot: Path) -> dict[str, Path]:
    """Return all files of a snapshot, by name."""
    return {path.relative_to(snapshot).as_posix(): path for path in snapshot.rglob("*") if not path.is_dir()}


def listing_path(snapshot: Path, tag: str | None = None) -> Path:
    folder = snapshot.parent.with_name(FOLDER)
    return (folder / f"+{quote(tag, safe='')}" if tag else folder) / f"{snapshot.name}.json"
