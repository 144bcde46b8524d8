"""Reading stored JSON back into dataclasses, with every field checked against its annotation."""

import math
import reprlib
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

from treespec.errors import NewerFormatError, TreespecError
from treespec.utils.files import parse_json_object, read_json_object
from treespec.utils.json_limits import check_nesting

Record = TypeVar("Record")

MAX_DEPTH = (
    200  # of a stored file's lists and objects. Code that walks deeper ones would reach Python's recursion limit
)


@dataclass(frozen=True)
class FileFormat:
    """One kind of JSON file that treespec writes."""

    name: str  # the value of the file's "format" key
    version: int  # the newest "format_version" that this release reads
    description: str  # what messages call such a file, as in "a saved chat"

    @property
    def header(self) -> dict[str, object]:
        """The keys with which such a file begins."""
        return {"format": self.name, "format_version": self.version}


def read_versioned(
    kind: type[Record], path: Path, file_format: FileFormat, remedy: str = "", content: str | None = None
) -> Record:
    """Check a file's format and version, and build `kind` from it.

    A file from a later release raises NewerFormatError. Any other fault raises a TreespecError that ends with `remedy`.
    Pass `content` if the JSON is only a part of the file, and has already been read.
    """
    data = read_json_object(path, remedy) if content is None else parse_json_object(content, path, remedy)
    version = data.get("format_version")
    if data.get("format") != file_format.name:
        raise TreespecError(f"{path} is not {file_format.description}. {remedy}")
    if type(version) is not int or version < 1:
        raise TreespecError(
            f"{path} is not {file_format.description}: its format_version is {reprlib.repr(version)}. {remedy}"
        )
    if version > file_format.version:
        raise NewerFormatError(
            f"{path} has format version {version}, and this treespec reads up to {file_format.version}. "
            "Upgrade treespec to use it."
        )
    try:
        check_nesting(data, max_depth=MAX_DEPTH, max_values=math.inf)
    except ValueError as error:
        raise TreespecError(f"{path} is damaged: it {error}. {remedy}") from None
    try:
        return parse_record(kind, data)
    except ValueError as error:
        raise TreespecError(f"{path} is damaged: {error}. {remedy}") from None


def parse_record(kind: type[Record], data: object) -> Record:
    """Build `kind` from JSON data, or raise a ValueError that names the field. Unknown keys are ignored.

    A field may be a tagged union, if its members are `msgspec.Struct`s with a tag each.
    """
    try:
        return msgspec.convert(data, kind)
    except msgspec.ValidationError as error:
        raise ValueError(error) from None
