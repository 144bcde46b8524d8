"""The record, kept in a cached bundle, of the checkpoints on this machine that it was exported from."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from treespec.bundle.checkpoint_files import folder_state, has_config
from treespec.errors import TreespecError
from treespec.utils.files import write_atomically
from treespec.utils.paths import digest
from treespec.utils.records import FileFormat, read_versioned

_FILE = "local-sources.json"
_FORMAT = FileFormat("treespec-local-sources", 1, "a record of a bundle's sources")


@dataclass(frozen=True)
class LocalSources:
    """The paths, or names in Ollama, that a cached bundle came from. A manifest travels, so it has no paths."""

    model: str | None = None
    drafter: str | None = None
    bases: dict[str, str] = field(default_factory=dict)  # the folder of each adapter's base -> a hash of its state

    @classmethod
    def read(cls, bundle: Path) -> "LocalSources":
        """Read a bundle's record. One that is missing or damaged reads as empty."""
        with suppress(TreespecError):
            return read_versioned(cls, bundle / _FILE, _FORMAT)
        return cls()

    def save(self, bundle: Path) -> None:
        """Write the record if it has changed and the cache can be written to. A bundle works without it."""
        if self != LocalSources.read(bundle):
            with suppress(TreespecError):
                write_atomically(bundle / _FILE, json.dumps(_FORMAT.header | asdict(self)))

    def has_changed_base(self, current: dict[str, str]) -> bool:
        """Tell whether a recorded base has changed, or `current` has another. One that was deleted does not count."""
        return not (hash_bases([Path(base) for base in self.bases]) | current).items() <= self.bases.items()


def hash_bases(bases: list[Path]) -> dict[str, str]:
    """Return a hash of the state of each of these folders that still holds a checkpoint."""
    return {str(base): digest(folder_state(base)) for base in bases if has_config(base)}
