"""The `treespec-distill` command."""

import os
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from treespec._version import __version__
from treespec.bundle.schema import MAX_BLOCK_ROWS
from treespec.cli.terminal import HELP, INTERRUPTED, progress_bars, run_program, say, write
from treespec.core.option_specs import check_number
from treespec.errors import TreespecError
from treespec.utils.extras import install_advice
from treespec.utils.progress import no_progress


@click.command(context_settings=HELP)
@click.argument("model")
@click.option("-o", "--output", required=True, type=click.Path(path_type=Path), help="The drafter's folder.")
@click.option(
    "--prompts", type=click.Path(path_type=Path), help='JSON Lines, each with a "prompt".  [default: built-in ones]'
)
@click.option("--minutes", type=float, help="For the whole job, earlier runs included.  [default: as before, or 60]")
@click.option("--head/--no-head", default=True, help="Domino's correction head, or plain DFlash.  [default: head]")
@click.option("--layers", type=click.IntRange(1, 32), help="[default: 2 to 5, by the model's size]")
@click.option("--block-size", type=click.IntRange(2, MAX_BLOCK_ROWS), help="[default: 8 or 16, by the model's size]")
@click.option("--max-tokens", type=click.IntRange(4), default=256, show_default=True, help="The longest answer.")
@click.option(
    "--batch-size",
    type=click.IntRange(1, 256),
    default=4,
    show_default=True,
    help="Answers in each training step of a process. It generates 16 times as many at once.",
)
@click.version_option(__version__, prog_name="treespec-distill")
def treespec_distill(model: str, output: Path, prompts: Path | None, minutes: float | None, **choices: Any) -> int:
    """Train a block drafter for MODEL, a checkpoint, a GGUF file or a Hugging Face id. Run it again to resume.

    For several GPUs: accelerate launch -m treespec_export.distill MODEL -o DIR
    """
    started, is_first = time.monotonic(), os.environ.get("RANK", "0") == "0"
    if minutes is not None:
        check_number("minutes", minutes, float, 0.01, 1e6)
    if not all(map(find_spec, ("torch", "transformers", "accelerate"))):
        raise TreespecError(f"Distilling needs torch, transformers and accelerate. {install_advice('train')}")
    from treespec_export.distill.comparison import compare_with_catalogue
    from treespec_export.distill.plan import make_plan
    from treespec_export.distill.prompts import PromptPool

    progress = progress_bars() if is_first else no_progress
    with PromptPool(prompts) as pool:
        plan = make_plan(model, output, pool, progress, **choices)  # before the slow import of torch
        from treespec_export.distill.job import run_job

        record = plan.workspace.record
        record.budget = record.budget if minutes is None else 60 * minutes
        is_done = run_job(plan, pool, started, progress, say if is_first else lambda line: None)
    if is_first and is_done:
        tokens_per_round = record.history[-1].tokens_per_round
        write(f"Held-out tokens a round, with a chain: {tokens_per_round:.2f}\n")
        say(f"Wrote {output}. Name it with --drafter.")
        say(compare_with_catalogue(model, plan.target.manifest, plan.config, tokens_per_round))
    elif is_first:
        is_saved = plan.workspace.checkpoint.exists()
        say(f"Stopped. The same command goes on from {output}." if is_saved else "Stopped, with nothing yet to save.")
    return 0 if is_done else INTERRUPTED


def main() -> None:
    run_program(treespec_distill)
