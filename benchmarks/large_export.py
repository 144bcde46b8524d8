"""Measures the time, memory and size of an int4 export in a real model's shape."""

import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
import psutil
from random_checkpoints import QWEN3_4B, QWEN3_5_SHAPES, QWEN3_5_TOKENS, QWEN3_TOKENS, cut, write_domino, write_qwen3

from treespec.cli.terminal import run_program, write


@click.command()
@click.argument("work", type=click.Path(path_type=Path))
@click.option("--backend", default="cuda-native", show_default=True, help="The backend to export for.")
@click.option("--warm-prompts", type=int, help="As for treespec-export, and with the same default.")
@click.option(
    "--qwen3.5", "size", type=click.Choice(list(QWEN3_5_SHAPES)), help="This model instead, with its MTP head."
)
@click.option("--layers", type=click.IntRange(4), help="Cut Qwen3.5 to this many layers.")
def measure(work: Path, backend: str, warm_prompts: int | None, size: str | None, layers: int | None) -> None:
    """Export a random model in WORK, which is kept there for further runs.

    By default it is Qwen3-4B with a Domino drafter, which needs room for 13 GB, or for 17 GB with engines.
    """
    config, tokens = (cut(QWEN3_5_SHAPES[size], layers), QWEN3_5_TOKENS) if size else (QWEN3_4B, QWEN3_TOKENS)
    if not (path := work / "target" / "config.json").exists() or json.loads(path.read_text()) != config:
        write_qwen3(work / "target", config, tokens)
    if not size and not (work / "domino" / "config.json").exists():
        write_domino(work / "domino", QWEN3_4B)
    warming = [] if warm_prompts is None else ["--warm-prompts", str(warm_prompts)]
    measure_export(work, "--backend", backend, *warming, *([] if size else ["--drafter", "domino"]))


def measure_export(work: Path, *options: str) -> None:
    """Export `work`/target to `work`/bundle, and print the time, the peak memory and the files' sizes."""
    command = [sys.executable, "-m", "treespec_export", "target", "-o", "bundle", *options]
    started = time.perf_counter()
    peak = peak_resident(command, cwd=work)
    write(f"{time.perf_counter() - started:.0f} s, and at most {peak / 1e9:.2f} GB resident in all its processes\n")
    for path in sorted((work / "bundle").iterdir()):
        write(f"{path.stat().st_size / 1e6:>10,.1f} MB  {path.name}\n")


def peak_resident(command: list[str], **settings: Any) -> int:
    """Run an export, and return the most bytes that its processes were seen to hold together."""
    peak = 0
    with subprocess.Popen(command, **settings) as export:
        while export.poll() is None:
            with suppress(psutil.Error):
                process = psutil.Process(export.pid)
                peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children(recursive=True))))
            time.sleep(0.05)
    if export.returncode:
        raise click.ClickException("The export failed.")
    return peak


if __name__ == "__main__":
    run_program(measure)
