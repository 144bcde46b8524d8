"""Measures the time, memory and size of an int4 export at Qwen3-4B's shape, with a Domino drafter, for one backend."""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import click
import psutil
from random_checkpoints import QWEN3_4B, QWEN3_TOKENS, write_domino, write_qwen3

from treespec.cli.terminal import run_program, write


@click.command()
@click.argument("work", type=click.Path(path_type=Path))
@click.option("--backend", default="cuda-native", show_default=True, help="The backend to export for.")
@click.option("--warm-prompts", type=int, help="As for treespec-export, and with the same default.")
def measure(work: Path, backend: str, warm_prompts: int | None) -> None:
    """Export a random model in WORK, which needs room for 13 GB, or for 17 GB with engines."""
    if not (work / "domino" / "config.json").exists():
        write_qwen3(work / "target", QWEN3_4B, QWEN3_TOKENS)
        write_domino(work / "domino", QWEN3_4B)
    warming = [] if warm_prompts is None else ["--warm-prompts", str(warm_prompts)]
    measure_export(work, "--drafter", "domino", "--backend", backend, *warming)


def measure_export(work: Path, *options: str) -> None:
    """Export `work`/target to `work`/bundle, and print the time, the peak memory and the files' sizes."""
    command = [sys.executable, "-m", "treespec_export", "target", "-o", "bundle", *options]
    started, peak = time.perf_counter(), 0
    with subprocess.Popen(command, cwd=work) as export:
        while export.poll() is None:
            with suppress(psutil.Error):
                process = psutil.Process(export.pid)
                peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children(recursive=True))))
            time.sleep(0.2)
    if export.returncode:
        raise click.ClickException("The export failed.")
    write(f"{time.perf_counter() - started:.0f} s, and at most {peak / 1e9:.2f} GB resident in all its processes\n")
    for path in sorted((work / "bundle").iterdir()):
        write(f"{path.stat().st_size / 1e6:>10,.1f} MB  {path.name}\n")


if __name__ == "__main__":
    run_program(measure)
