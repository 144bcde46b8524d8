"""The `treespec-export` command."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from treespec._version import __version__
from treespec.cli.terminal import HELP, progress_bars, run_program, say, write
from treespec.core.options import BACKENDS
from treespec.utils.progress import Progress
from treespec.utils.subprocesses import reporting, unwind_when_terminated


@click.command(context_settings=HELP)
@click.argument("model")
@click.option("-o", "--output", type=click.Path(path_type=Path), help="The bundle's folder.  [required]")
@click.option(
    "--drafter",
    metavar="MODEL",
    help="A drafter that was trained for the model (DFlash, DFlash 2, Domino, DSpark, EAGLE-3 or Gemma 4's "
    "assistant), a small model, "
    "auto for the catalogue's choice, mtp for the model's own head, or none.  [default: mtp if it has one, else none]",
)
@click.option(
    "--precision",
    type=click.Choice(["int4", "int8", "fp16", "fp32"]),
    help="[default: int4. A quantized checkpoint keeps its 4-bit integers, and its other matrices become int8]",
)
@click.option(
    "--backend",
    "backends",
    type=click.Choice(BACKENDS),
    multiple=True,
    default=["auto"],
    help="What to build for, besides the CPU. May be repeated.  [default: auto, all that this machine can use]",
)
@click.option("--context", type=int, help="The bundle's default context.  [default: 8192, or the model's limit]")
@click.option(
    "--warm-prompts",
    type=click.IntRange(0, 128),
    help="How many built-in prompts the model answers to fill the n-gram drafter's warm table. "
    "With fewer, the export is faster and decoding is slower.  "
    "[default: 128, fewer above two billion weights, and 0 with a drafter or for a large model]",
)
@click.option("--warm-only", is_flag=True, help="Add a warm table to MODEL's cached bundle, or to the bundle MODEL.")
@click.option("--calibrate", is_flag=True, help="Quantize to int4 by GPTQ on the model's own text: slower, but closer.")
@click.option("--verify", is_flag=True, help="Compare with transformers, and report KL and top-token agreement.")
@click.option("--report-json", is_flag=True, hidden=True, help="Report to the runtime that started this export.")
@click.version_option(__version__, prog_name="treespec-export")
def treespec_export(report_json: bool, warm_only: bool, **arguments: Any) -> None:
    """Turn MODEL into a bundle that treespec runs.

    MODEL is a checkpoint or a LoRA in a folder or on Hugging Face, a GGUF file, owner/name:Q4_K_M or ollama:NAME:TAG.
    """
    unwind_when_terminated()
    if warm_only:
        _warm(**arguments)
        return
    if arguments["output"] is None:
        raise click.UsageError("Missing option '-o' / '--output'.")
    with reporting() if report_json else nullcontext(progress_bars()) as progress:
        # The runtime builds just the engine that it needs, for the context that it was asked for.
        _export(progress=progress, engines=not report_json, on_first_use=report_json, **arguments)


def _warm(model: str, warm_prompts: int | None, **others: Any) -> None:
    if any(click.get_current_context().get_parameter_source(name) is ParameterSource.COMMANDLINE for name in others):
        raise click.UsageError("--warm-only converts nothing, and takes no option but --warm-prompts.")
    from treespec.bundle.catalogue import find_only_pair
    from treespec.bundle.resolve import open_bundle
    from treespec_export.steps.warming import add_warm_table

    progress = progress_bars()
    add_warm_table(bundle := open_bundle(model, progress, drafter=find_only_pair(model)), warm_prompts, progress)
    say(f"Wrote the warm table of {bundle.folder}.")


def _export(model: str, output: Path, progress: Progress, **settings: Any) -> None:
    from treespec.bundle.bundle_cache import folder_size
    from treespec_export.pipeline import export

    bundle, agreement = export(model, output, progress=progress, **settings)
    size = folder_size(bundle.folder)
    say(f"Wrote {output} ({bundle.manifest.precision}, {size / 1e6:,.1f} MB).")
    if agreement:
        write(f"{agreement}\n")


def main() -> None:
    run_program(treespec_export)
