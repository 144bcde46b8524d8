"""Opening a bundle: reading its manifest, and checking its files against it.

A bundle is the relocatable folder that an export writes and the runtime loads. docs/reference/bundle.md gives
its format.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from treespec.bundle import checksums
from treespec.bundle.hashing import StoredFile, describe_file, sampled_hash
from treespec.bundle.schema import (
    FEATURES,
    FORMAT,
    TARGET,
    Manifest,
)
from treespec.bundle.validation import validate_layout, validate_manifest
from treespec.bundle.verification import FileStamp, verify_weights
from treespec.errors import NewerFormatError, TreespecError
from treespec.utils.progress import Progress, no_progress
from treespec.utils.records import parse_record, read_versioned

MANIFEST = "manifest.json"
WEIGHTS = "weights.bin"
TOKENIZER = "tokenizer.json"
WARM_TABLE = "warm-table.npz"
REFERENCE = "reference.npz"
CORRECTION = "correction.onnx"
NATIVE = "native"  # in place of a backend's name, marks the CPU graphs that use treespec's own operators
DRAFT_MODEL = "draft-model.bundle"  # the folder of a draft model's bundle

MTP_DRAFTER = "mtp"  # what a model's own MTP head is called wherever a drafter is named

_EXPORT_AGAIN = "Copy the bundle again, or make a new one with treespec-export."

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Bundle:
    """A bundle's folder and its manifest."""

    folder: Path
    manifest: Manifest
    # `open` sets these two. The stamps are those that the files had when they were checked.
    stamps: Mapping[str, FileStamp] = field(default_factory=dict, compare=False)
    draft_model: "Bundle | None" = field(default=None, compare=False)

    @classmethod
    def open(cls, folder: Path, progress: Progress = no_progress) -> "Bundle":
        """Read the manifest and check the files against it. The weights are hashed in full once for each copy."""
        manifest, edited = _read_manifest(folder)
        gpu = manifest.gpu
        backends, for_gpu = (["cpu", *gpu.caches], [REFERENCE]) if gpu else (["cpu"], [])
        backends += [NATIVE] * (manifest.native_matrices is not None)
        graphs = [graph_file(backend, part) for backend in backends for part in manifest.parts]
        if (drafter := manifest.block_drafter) and drafter.correction != "none":
            graphs.append(CORRECTION)
        names = sorted({WEIGHTS, TOKENIZER, WARM_TABLE, *graphs, *for_gpu, *manifest.files})
        stamps = {name: _check_file(folder, name, manifest.files.get(name), progress) for name in names}
        draft_model = None if manifest.draft_model is None else cls(folder, manifest).open_draft_model(progress)
        if edited:
            logger.warning(
                "In %s, the value of %s is not the one that was exported. If that is intended, remove it from %r.",
                folder / MANIFEST,
                " and of ".join(map(repr, edited)),
                checksums.KEY,
            )
        return cls(folder, manifest, stamps, draft_model)

    def hash_weights(self, progress: Progress) -> None:
        """Check the weights' full hash even if they matched it before. A failing disk changes no file's times."""
        _check_file(self.folder, WEIGHTS, self.manifest.files[WEIGHTS], progress, trust_record=False)

    def is_unchanged(self) -> bool:
        """Tell whether no file has been written or replaced since `open` checked it."""
        try:
            has_same_stamps = all(FileStamp.at(self.folder / name) == stamp for name, stamp in self.stamps.items())
        except OSError:
            return False
        return has_same_stamps and self.manifest_is_unchanged()

    def manifest_is_unchanged(self) -> bool:
        """Tell whether the manifest on disk is still the one that was opened. No other file is read.

        The manifest has the hash of every file, so this tells whether another export has replaced the bundle.
        """
        try:
            return read_manifest(self.folder) == self.manifest
        except TreespecError:
            return False

    def open_draft_model(self, progress: Progress = no_progress) -> "Bundle":
        """Open the draft model's bundle, which lies inside this one."""
        if self.draft_model:
            return self.draft_model
        if not (self.folder / DRAFT_MODEL / MANIFEST).is_file():
            raise TreespecError(f"The bundle {self.folder} is damaged: {DRAFT_MODEL} is missing. {_EXPORT_AGAIN}")
        return Bundle.open(self.folder / DRAFT_MODEL, progress)


def _check_file(
    folder: Path, name: str, expected: StoredFile | None, progress: Progress, trust_record: bool = True
) -> FileStamp:
    """Raise unless a file is as the manifest describes it, and return the stamp that it had before it was read."""

    def damaged(problem: str) -> TreespecError:
        return TreespecError(f"The bundle {folder} is damaged: {name} {problem}. {_EXPORT_AGAIN}")

    path = folder / name
    try:
        if expected is None or Path(name).name != name or not path.is_file():
            raise damaged("is missing")
        with path.open("rb") as file:
            if (stamp := FileStamp.of(file)).size != expected.size:
                raise damaged(f"has {stamp.size:,} bytes instead of {expected.size:,}")
            if name == WEIGHTS:
                samples_match = sampled_hash(path) == expected.sampled_sha256
                matches = samples_match and verify_weights(file, expected, progress, trust_record)
            else:
                matches = describe_file(path) == expected
    except OSError as error:
        raise damaged(f"cannot be read ({error.strerror})") from None
    if not matches:
        raise damaged("is not the file that was exported")
    return stamp


def graph_file(backend: str, part: str = TARGET) -> str:
    """Return the file name of a part's ONNX graph, or for cuda-native of its list of kernel launches."""
    return f"{part}{backend}.{'json' if backend == 'cuda-native' else 'onnx'}"


def read_raw_manifest(folder: Path) -> dict[str, Any]:
    """Return the manifest's JSON, after checking only its format, its version and the features that it requires."""
    data = read_versioned(dict[str, Any], folder / MANIFEST, FORMAT, _EXPORT_AGAIN)
    required = data.get("requires")
    names = [name for name in required if isinstance(name, str)] if isinstance(required, list) else []
    if unknown := [name for name in names if name not in FEATURES]:
        raise NewerFormatError(
            f"The bundle {folder} requires {', '.join(map(repr, unknown))}, which this treespec does not have. "
            "Upgrade treespec, or export the model again into another folder."
        )
    return data


def read_manifest(folder: Path) -> Manifest:
    """Return a bundle's manifest, without checking the other files against it."""
    return _read_manifest(folder)[0]


def _read_manifest(folder: Path) -> tuple[Manifest, list[str]]:
    """Return the manifest, and those of its editable keys whose values do not match their checksums."""
    try:
        manifest = parse_record(Manifest, values := read_raw_manifest(folder))
        validate_manifest(manifest)
        changed = checksums.find_changed_keys(values)
        if damaged := [key for key in changed if key not in checksums.EDITABLE]:
            raise ValueError(f"the value of {damaged[0]!r:.40} does not match its checksum")
        if checksums.KEY not in values and WEIGHTS in manifest.files:
            validate_layout(manifest, manifest.files[WEIGHTS].size)
    except ValueError as error:
        raise TreespecError(f"{folder / MANIFEST} is damaged: {error}. {_EXPORT_AGAIN}") from None
    return manifest, changed
