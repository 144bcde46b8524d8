"""The keys and values of a GGUF file, as a `Config` whose errors suit a file that nobody edits by hand."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

from treespec.errors import TreespecError
from treespec_export.checkpoint.config import Config

DOWNLOAD_AGAIN = "Download or copy the file again."
CONVERT_AGAIN = "Download the file again, or use another GGUF file of this model."


class LazyValues(Mapping[str, Any]):
    """A mapping in which a value that is given as a function is computed when it is first used."""

    def __init__(self, values: dict[str, Any | Callable[[], Any]]) -> None:
        self._values = values

    def __getitem__(self, key: str) -> Any:
        if callable(value := self._values[key]):
            value = self._values[key] = value()
        return value

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


class Metadata(Config):
    """Values from a GGUF file. `names` gives the file's own key for each value that is held under another."""

    def __init__(self, values: Mapping[str, Any], origin: str, names: Mapping[str, str] | None = None) -> None:
        super().__init__(values, origin)
        self.names = names or {}

    def text(self, key: str) -> str | None:
        """Return a string that only describes the file, or None if it is empty, absent or something else."""
        value = self.get(key)
        return value if isinstance(value, str) and value else None

    def reject(self, key: str, wanted: str) -> NoReturn:
        found = f"is {self._format_value(key)}" if self.get(key) is not None else "is missing"
        for held, own in self.names.items():
            wanted = wanted.replace(held, own) if "_" in held else wanted
        name = self.names.get(key, key)
        raise TreespecError(f"In {self.origin}, {name} {found}, but it must be {wanted}. {CONVERT_AGAIN}")

    def describe_unsupported(self, key: str) -> str:
        name = self.names.get(key, key)
        return f"{self.origin} sets {name} to {self._format_value(key)}, which treespec does not implement."
