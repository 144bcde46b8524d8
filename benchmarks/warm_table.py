"""Measures what a warm table adds to a model's speed, with a neural drafter and without one."""

import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import click

import treespec
from treespec.bundle.resolve import open_bundle
from treespec.cli.bench import time_reply
from treespec.cli.terminal import progress_bars, run_program, write
from treespec.diagnostics.bench import ALL, BUILT_IN_PROMPTS, read_prompts, summarise, take_turns


@click.command()
@click.argument("model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
@click.option("--drafter", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--prompts", type=click.Path(path_type=Path), default=BUILT_IN_PROMPTS)
@click.option("--max-tokens", default=128)
def compare(model: str, drafter: str, prompts: Path, max_tokens: int) -> None:
    """MODEL's bundle must have no warm table. A copy of it gets one."""
    entries, bars = read_prompts(prompts), progress_bars()
    options = {"temperature": 0, "think": False, "max_tokens": max_tokens}
    with ExitStack() as stack:
        cold = open_bundle(model, bars).folder
        warm = shutil.copytree(cold, Path(stack.enter_context(tempfile.TemporaryDirectory()), "warm"))
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "treespec_export", warm, "--warm-only"], check=True, stdout=sys.stderr)
        write(f"Deriving the table took {time.perf_counter() - started:.0f} s.\n")
        contenders = {}
        for label, choice in (("no drafter", "none"), ("drafter", drafter)):
            for table, bundle in (("no table", cold), ("table", warm)):
                loaded = stack.enter_context(treespec.load(bundle, drafter=choice, backend="cpu", progress=bars))
                time_reply(loaded, options, "Say hello.")
                contenders[f"{label}, {table}"] = partial(time_reply, loaded, options)
        figures = summarise(entries, take_turns(contenders, entries, bars))[ALL]
    for name, each in figures.items():
        write(f"{name:<22}{each.tokens_per_second:8.1f} tokens/s, {each.tokens_per_round:.2f} a round, ")
        write(f"same text for {each.same_text} of {each.prompts}\n")


if __name__ == "__main__":
    run_program(compare)
