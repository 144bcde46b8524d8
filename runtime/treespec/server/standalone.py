"""Building a folder with a server that needs no Python, and with a model beside it."""

import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from treespec.bundle.manifest import DRAFT_MODEL, MANIFEST, Bundle
from treespec.errors import TreespecError
from treespec.utils.files import retry_rename, wrap_write_errors
from treespec.utils.paths import digest, file_lock
from treespec.utils.progress import Progress
from treespec.utils.subprocesses import run_child

MODEL_FOLDER = "model"  # beside the program

_PROGRAM = "treespec-server"
_RECIPE = Path(__file__).parents[1] / "__pyinstaller" / "server.spec"


def check_destination(destination: Path) -> None:
    """Raise unless the destination is a new name or an empty folder."""
    with wrap_write_errors(destination):
        if os.path.lexists(destination) and (not destination.is_dir() or any(destination.iterdir())):
            raise TreespecError(f"{destination} is not an empty folder, so it was left as it is. Choose another.")
        if destination.resolve() == Path.cwd():
            raise TreespecError(f"{destination} is the working directory. Name a new folder inside it.")


def build_standalone(destination: Path, bundles: Sequence[Bundle], for_gpu: bool, progress: Progress) -> Path:
    """Write the folder, and return its program. `bundles` are the model's, if there is one, and any draft model's."""
    with wrap_write_errors(destination), _workspace_beside(target := destination.resolve()) as workspace:
        check_destination(destination)
        if bundles:  # first, since this is what may not fit on the disk
            progress("Copying the model", 0, 1)
            copy_model(bundles, workspace / MODEL_FOLDER)
            progress("Copying the model", 1, 1)
        built = _freeze(workspace, for_gpu, progress)
        if bundles:
            retry_rename(lambda: (workspace / MODEL_FOLDER).rename(built / MODEL_FOLDER))
        if target.exists():
            target.rmdir()  # Windows does not rename onto an empty folder
        retry_rename(lambda: built.rename(target))
    return destination / f"{_PROGRAM}{'.exe' * (sys.platform == 'win32')}"


def copy_model(bundles: Sequence[Bundle], folder: Path) -> None:
    """Copy a model's bundle, with any draft model's inside it, so that the copy needs nothing from the cache.

    The manifest that is written is that of the `Bundle`, and so the caller may amend it.
    """
    target, *draft = bundles
    manifest = replace(target.manifest, draft_model=draft[0].manifest.source if draft else None)
    folder.mkdir()
    # Other files stay behind, such as the record of the folders that a cached bundle came from.
    engines = (path.name for pattern in ("*.engine", "*.engine.json") for path in target.folder.glob(pattern))
    for name in (*manifest.files, *engines):
        shutil.copyfile(target.folder / name, folder / name)
    (folder / MANIFEST).write_text(manifest.to_json(), "utf-8")
    if draft:
        copy_model(draft, folder / DRAFT_MODEL)
    Bundle.open(folder)  # this checks the copy against the manifest's hashes


def _freeze(workspace: Path, for_gpu: bool, progress: Progress) -> Path:
    """Run PyInstaller, and return the folder that it made."""
    arguments = ["--distpath", str(workspace / "dist"), "--workpath", str(workspace / "build"), "--log-level", "WARN"]
    arguments += [str(_RECIPE), "--", _PROGRAM, *["--gpu"] * for_gpu]
    progress("Freezing the server", 0, 1)
    run_child("PyInstaller", arguments, progress, "PyInstaller", "Nothing was written. Fix that and try again.")
    progress("Freezing the server", 1, 1)
    return workspace / "dist" / _PROGRAM


@contextmanager
def _workspace_beside(destination: Path) -> Iterator[Path]:
    """Yield an empty hidden folder on the destination's disk, and remove it afterwards."""
    name = f"package-{digest(str(destination))}"
    workspace = destination.parent / f".{name}.partial"
    with file_lock(name, f"building {destination}"):
        shutil.rmtree(workspace, ignore_errors=True)  # a build that was killed leaves it behind
        workspace.mkdir(parents=True)
        try:
            yield workspace
        finally:
            shutil.rmtree(workspace, ignore_errors=True)
