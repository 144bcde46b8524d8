"""`treespec package`."""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import click

from treespec.cli.options import complete_model
from treespec.cli.serve import SERVER_MODULES
from treespec.cli.terminal import progress_bars, say, write
from treespec.errors import TreespecError
from treespec.utils.extras import install_advice
from treespec.utils.progress import Progress

if TYPE_CHECKING:
    from treespec.bundle.manifest import Bundle


@click.command()
@click.argument("model", required=False, shell_complete=complete_model)
@click.option("-o", "--output", metavar="DIR", type=click.Path(path_type=Path), required=True, help="A new folder.")
@click.option("--gpu", is_flag=True, help="Add the libraries for NVIDIA GPUs, from the gpu extra.")
def package(model: str | None, output: Path, gpu: bool) -> None:
    """Build a folder with a server that needs no Python, and with MODEL if one is named."""
    if missing := [name for name in ("PyInstaller", *SERVER_MODULES, *["tensorrt_rtx"] * gpu) if not find_spec(name)]:
        raise TreespecError(f"Packaging needs {missing[0]}. {install_advice('package', *['gpu'] * gpu)}")
    from treespec.server.standalone import build_standalone, check_destination
    from treespec.utils.subprocesses import unwind_when_terminated

    check_destination(output)  # before an export, which can take minutes
    unwind_when_terminated()
    progress = progress_bars()
    program = build_standalone(output, [] if model is None else _open_bundles(model, gpu, progress), gpu, progress)
    size = sum(path.lstat().st_size for path in output.rglob("*") if not path.is_dir())
    say(f"Wrote {output} ({size / 1e6:,.0f} MB). Its program takes the arguments of `treespec serve`.")
    write(f"{program}\n")


def _open_bundles(model: str, for_gpu: bool, progress: Progress) -> "list[Bundle]":
    """Return the bundles of the model and of any draft model. A checkpoint gets the drafter that `run` would use."""
    from treespec.bundle.places import is_bundle
    from treespec.engine.auto_drafter import DrafterChoice
    from treespec.engine.backend_selection import Selection
    from treespec.engine.models import open_models

    # The cache is filled for this machine's device, and so the user has to say which GPUs an app's bundle is for.
    needs_graphs = TreespecError(
        f"--gpu needs a bundle with GPU graphs, and {model} is not one. "
        "Make it with `treespec-export MODEL -o BUNDLE --backend cuda-native --drafter auto`."
    )
    if is_bundle(model):
        bundles = [bundle for bundle, _ in open_models(model, None, progress, for_gpu=False)]
        if for_gpu and bundles[0].manifest.gpu is None:
            raise needs_graphs
        return bundles
    if for_gpu:
        raise needs_graphs
    choice = DrafterChoice(model, None, Selection("cpu").support, "cpu", progress)
    target, *draft = (bundle for bundle, _ in choice.open())
    choice.finish()
    if block_drafter := target.manifest.block_drafter:  # unmarked, it would turn thinking off by default
        manifest = replace(target.manifest, block_drafter=replace(block_drafter, is_automatic=True))
        target = replace(target, manifest=manifest)
    return [target, *draft]
