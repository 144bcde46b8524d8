"""Latency profiles: what a forward pass costs on one device, by batch size and context length.

docs/reference/profiles.md gives the format. The dataclasses' fields are its JSON keys, so none may be renamed.
"""

import json
import logging
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Literal

import numpy as np

from treespec.bundle.schema import ModelDims
from treespec.core.options import MAX_BUDGET
from treespec.errors import NewerFormatError, TreespecError
from treespec.utils.arrays import Floats, Ints
from treespec.utils.files import write_atomically
from treespec.utils.paths import digest
from treespec.utils.records import FileFormat, read_versioned

FORMAT = FileFormat("treespec-profile", 1, "a treespec profile")

MIN_PROFILE_CONTEXT = 1024  # a table that goes up to this context length may be extrapolated to any other

# Far beyond any device, and near enough to 1 that ratios and products of times stay finite.
_MIN_MILLISECONDS, _MAX_MILLISECONDS = 1e-6, 1e9
_MAX_TOKENS = 2**31 - 1
_MAX_AXIS = 256  # entries in `rows` or `contexts`. Loading a profile takes time quadratic in the latter
_UNCHECKED_METHOD = "quick"  # of the first release's quick profiles, which may have been measured under load

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ProfileKey:
    """All that a profile depends on. Models with the same dims and encodings share a profile."""

    device: str
    threads: int  # 0 on a GPU
    backend: str
    operators: str  # the kernels or the library version that was timed
    precision: str  # as `describe_encodings` gives it
    shape: ModelDims

    def file_name(self) -> str:
        device, precision = _slug(self.device.partition(" (cpu")[0]), _slug(self.precision)
        runner, size = f"{self.threads}t" if self.threads else self.backend, f"{self.shape.layers}x{self.shape.hidden}"
        given = asdict(self, dict_factory=lambda fields: {name: value for name, value in fields if value is not None})
        return f"{device}-{runner}-{precision}-{size}-{digest(given)[:8]}.json"


def _slug(text: str) -> str:
    return re.sub("[^a-z0-9]+", "-", text.lower()).strip("-")[:40]


@dataclass(frozen=True)
class Profile:
    """A table of the times of forward passes."""

    setup: ProfileKey
    origin: Literal["measured", "estimated"]
    method: str
    model: str
    rows: list[int]  # the batch sizes, in tokens
    contexts: list[int]  # the numbers of cached tokens
    milliseconds: list[list[float]]  # [contexts][rows]
    padded: bool = False  # whether a batch is padded to the next size in `rows`, and costs as much
    requested: bool = False  # measured by `treespec profile`, as opposed to automatically by a first run
    under_load: int = 0  # how many quick measurements in a row, up to this one, found the machine busy
    expires: int | None = None  # the Unix time from which a run measures again

    def __post_init__(self) -> None:
        if len(self.rows) < 2 or self.rows[0] != 1 or not self.contexts:
            raise ValueError("the table needs a context, and two batch sizes of which the first is 1")
        if max(len(self.rows), len(self.contexts)) > _MAX_AXIS:
            raise ValueError(f"rows and contexts may each have up to {_MAX_AXIS} entries")
        if not all(0 <= tokens <= _MAX_TOKENS for tokens in (*self.rows, *self.contexts)):
            raise ValueError(f"rows and contexts must be from 0 to {_MAX_TOKENS:,}")
        if any(before >= after for axis in (self.rows, self.contexts) for before, after in pairwise(axis)):
            raise ValueError("rows and contexts must rise")
        if [len(line) for line in self.milliseconds] != [len(self.rows)] * len(self.contexts):
            raise ValueError("milliseconds must hold a list for each context, with a time for each batch size")
        if not all(_MIN_MILLISECONDS <= each <= _MAX_MILLISECONDS for line in self.milliseconds for each in line):
            raise ValueError(f"times must be from {_MIN_MILLISECONDS:g} to {_MAX_MILLISECONDS:g} milliseconds")
        if self.under_load < 0:
            raise ValueError("under_load must not be negative")

    def has_expired(self) -> bool:
        """Tell whether this is a first run's measurement that is due to be replaced."""
        if self.requested:
            return False
        return self.method == _UNCHECKED_METHOD or (self.expires is not None and self.expires <= time.time())

    def seconds(self, context: int) -> Floats:
        """Return [MAX_BUDGET + 1] times, for batches of 1, 2, ... tokens after `context` cached tokens."""
        lines = _interpolate(np.array([context]), self.contexts, np.array(self.milliseconds))
        return _interpolate(self.padded_batch_sizes(), self.rows, lines[0, :, None])[:, 0] / 1000

    def extended(self, contexts: Iterable[int], attended: Callable[[int], int]) -> "Profile":
        """Add lines for those `contexts` that lie beyond the table, with times that are linear in `attended`."""
        further = sorted(context for context in set(contexts) if context > self.contexts[-1])
        if not further:
            return self
        known, wanted = ([attended(context) for context in each] for each in (self.contexts, further))
        lines = _interpolate(np.array(wanted), known, np.array(self.milliseconds)).tolist()
        try:
            return replace(self, contexts=self.contexts + further, milliseconds=self.milliseconds + lines)
        except ValueError:  # the table was at the format's limits already
            return self

    def padded_batch_sizes(self) -> Ints:
        """Return [MAX_BUDGET + 1] sizes: those to which the device pads batches of 1, 2, ... tokens."""
        rows: Ints = np.arange(1, MAX_BUDGET + 2)
        if self.padded:
            rows = np.maximum(rows, np.take(self.rows, np.searchsorted(self.rows, rows), mode="clip"))
        return rows

    def to_json(self) -> str:
        text = json.dumps(FORMAT.header | asdict(self), indent=2)
        return re.sub(r"\[\n[\d\s.,]+\]", lambda numbers: json.dumps(json.loads(numbers[0])), text) + "\n"

    @classmethod
    def read(cls, path: Path) -> "Profile":
        return read_versioned(cls, path, FORMAT, "Delete it, or measure again with `treespec profile`.")

    def save(self, folder: Path) -> Path:
        """Write the profile into `folder` under its key's name, and return the path."""
        path = folder / self.setup.file_name()
        with suppress(TreespecError):  # a damaged file may be replaced, but not a later release's
            try:
                if os.path.isfile(path):  # noqa: PTH113 (the method may raise)
                    Profile.read(path)
            except NewerFormatError:
                path = path.with_suffix(f".v{FORMAT.version}.json")
        write_atomically(path, self.to_json())
        return path


def _interpolate(wanted: Ints, known: list[int], values: Floats) -> Floats:
    """Interpolate `values`, [known, columns], linearly. Past the end, continue with the slope of the upper half."""
    middle = (len(known) - 1) // 2
    slopes = np.maximum(values[-1] - values[middle], 0) / max(known[-1] - known[middle], 1)
    inside = np.stack([np.interp(wanted, known, column) for column in values.T], axis=1)
    extended: Floats = inside + np.maximum(wanted - known[-1], 0)[:, None] * slopes
    return extended


def find_profile(key: ProfileKey, capacity: int, user_folder: Path, requested_only: bool = False) -> Profile | None:
    """Return the user's measurement for this key, or else a shipped one, or else an estimate that the user wrote.

    A table that was measured with a KV cache too small to say anything about `capacity` does not count. With
    `requested_only`, only what the user has measured with `treespec profile` counts.
    """
    matches = []
    for path, profile in profiles_for(key.device, user_folder):
        if requested_only and not (profile.requested and path.parent == user_folder):
            continue
        if profile.setup == key and profile.contexts[-1] + profile.rows[-1] >= min(capacity, MIN_PROFILE_CONTEXT):
            matches.append(profile)
    return min(matches, key=lambda profile: (profile.origin != "measured", profile.has_expired()), default=None)


def needs_measuring(profile: Profile | None, capacity: int) -> bool:
    """Tell whether to measure a profile. An estimate serves only if the KV cache is too small to time every size."""
    if profile is None or profile.has_expired():
        return True
    return profile.origin == "estimated" and capacity >= 2 * (MAX_BUDGET + 1)


def profiles_for(device: str, user_folder: Path) -> Iterator[tuple[Path, Profile]]:
    """Yield the profiles of a device, the user's before the shipped ones. A damaged file is skipped with a notice."""
    for folder in (user_folder, *_shipped_folders()):
        for path in _newest_first(folder):
            try:
                profile = Profile.read(path)
            except TreespecError as error:
                logger.warning("Skipping a profile. %s", error)
                continue
            if profile.setup.device == device:
                yield path, profile


def _newest_first(folder: Path) -> list[Path]:
    """List the folder's JSON files. A broken link or a pipe among them is left out."""
    times = {}
    with suppress(OSError):
        for path in folder.glob("*.json"):
            with suppress(OSError):
                if path.is_file():
                    times[path] = path.stat().st_mtime
    return sorted(times, key=lambda path: -times[path])


def _shipped_folders() -> list[Path]:
    package = find_spec("treespec_profiles")
    return [Path(folder) for folder in package.submodule_search_locations or ()] if package else []
