"""Opening a bundle: reading its manifest, and checking its files against it.

A bundle is the relocatable folder that an export writes and the runtime loads. docs/reference/bundle.md gives
its format.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treespec.bundle.hashing import describe_file, sampled_hash
from treespec.bundle.schema import (
    FEATURES,
    FORMAT,
    TARGET,
    Manifest,
)
from treespec.bundle.validation import validate_manifest
from treespec.errors import NewerFormatError, TreespecError
from treespec.utils.records import parse_record, read_versioned

MANIFEST = "manifest.json"
WEIGHTS = "weights.bin"
TOKENIZER = "tokenizer.json"
WARM_TABLE = "warm-table.npz"
REFERENCE = "reference.npz"
CORRECTION = "correction.onnx"
NATIVE = "native"  # in place of a backend's name, marks the CPU graphs that use treespec's own operators
DRAFT_MODEL = "draft-model.bundle"  # the folder of a draft model's bundle

_EXPORT_AGAIN = "Copy the bundle again, or make a new one with treespec-export."


@dataclass(frozen=True)
class Bundle:
    """A bundle's folder and its manifest."""

    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, folder: Path) -> "Bundle":
        """Read the manifest and check the files against it."""
        bundle = cls(folder, _read_manifest(folder))
        gpu = bundle.manifest.gpu
        backends, for_gpu = (["cpu", *gpu.caches], [REFERENCE]) if gpu else (["cpu"], [])
        backends += [NATIVE] * (bundle.manifest.native_matrices is not None)
        graphs = [graph_file(backend, part) for backend in backends for part in bundle.manifest.parts]
        if (drafter := bundle.manifest.block_drafter) and drafter.correction != "none":
            graphs.append(CORRECTION)
        for name in sorted({WEIGHTS, TOKENIZER, WARM_TABLE, *graphs, *for_gpu, *bundle.manifest.files}):
            if problem := bundle._find_problem(name):
                raise TreespecError(f"The bundle {folder} is damaged: {name} {problem}. {_EXPORT_AGAIN}")
        if bundle.manifest.draft_model is not None:
            bundle.open_draft_model()
        return bundle

    def manifest_is_unchanged(self) -> bool:
        """Tell whether the manifest on disk is still the one that was opened. No other file is read.

        An export replaces a bundle's folder in one rename, and the manifest has the hash of every file. So if this
        holds after a load, everything that the load read came from one export.
        """
        try:
            return _read_manifest(self.folder) == self.manifest
        except TreespecError:
            return False

    def open_draft_model(self) -> "Bundle":
        """Open the draft model's bundle, which lies inside this one."""
        if not (self.folder / DRAFT_MODEL / MANIFEST).is_file():
            raise TreespecError(f"The bundle {self.folder} is damaged: {DRAFT_MODEL} is missing. {_EXPORT_AGAIN}")
        return Bundle.open(self.folder / DRAFT_MODEL)

    def _find_problem(self, name: str) -> str | None:
        """Return what is wrong with a file, as words that follow its name, or None."""
        path, expected = self.folder / name, self.manifest.files.get(name)
        if expected is None or Path(name).name != name or not path.is_file():
            return "is missing"
        if (size := path.stat().st_size) != expected.size:
            return f"has {size:,} bytes instead of {expected.size:,}"
        try:
            changed = (
                sampled_hash(path) != expected.sampled_sha256 if name == WEIGHTS else describe_file(path) != expected
            )
        except OSError as error:
            return f"cannot be read ({error.strerror})"
        return "is not the file that was exported" if changed else None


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


def _read_manifest(folder: Path) -> Manifest:
    try:
        manifest = parse_record(Manifest, read_raw_manifest(folder))
        validate_manifest(manifest)
    except ValueError as error:
        raise TreespecError(f"{folder / MANIFEST} is damaged: {error}. {_EXPORT_AGAIN}") from None
    return manifest
