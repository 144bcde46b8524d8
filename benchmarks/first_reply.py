"""Times a model's first reply, its export included, against a bare conversion. The checkpoint must be downloaded."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

from treespec.cli.terminal import run_program, write
from treespec.errors import TreespecError


@click.command()
@click.argument("model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
@click.option("--prompt", default="Why is the sky blue?")
@click.option("--max-tokens", default=16, help="The reply is timed to its end.")
@click.option("--repeats", default=3)
def measure(model: str, prompt: str, max_tokens: int, repeats: int) -> None:
    contenders = {
        "bare conversion": ["treespec_export", model, "-o", "bundle", "--backend", "cpu", "--warm-prompts", "0"],
        "first reply": ["treespec", "run", model, prompt, "--max-tokens", str(max_tokens)],
    }
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(repeats):
        for name in sorted(contenders, reverse=turn % 2 == 1):
            times[name].append(time_from_nothing(contenders[name]))
    bare, first = medians = [statistics.median(each) for each in times.values()]
    for (name, seconds), median in zip(times.items(), medians, strict=True):
        write(f"{name:<16}{median:6.1f} s  ({', '.join(f'{each:.1f}' for each in seconds)})\n")
    write(f"The first reply takes {first / bare:.2f} times a bare conversion.\n")


def offline_in(home: Path) -> dict[str, str]:
    """Return the environment for a run with this cache and no network."""
    return os.environ | {"TREESPEC_HOME": str(home), "HF_HUB_OFFLINE": "1"}


def time_from_nothing(arguments: list[str]) -> float:
    """Return the seconds that a module takes with an empty cache and no network."""
    with tempfile.TemporaryDirectory() as home:
        arguments = [f"{home}/{each}" if each == "bundle" else each for each in arguments]
        variables = offline_in(Path(home))
        started = time.perf_counter()
        result = subprocess.run(
            [sys.executable, "-m", *arguments], env=variables, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        if result.returncode:
            raise TreespecError(result.stderr.strip())
        return time.perf_counter() - started


if __name__ == "__main__":
    run_program(measure)
