"""Compares the default threads with each fixed number of them, beside processes that keep cores busy."""

import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import click

import treespec
from treespec.cli.bench import time_reply
from treespec.cli.terminal import progress_bars, run_program, write
from treespec.diagnostics.bench import ALL, BUILT_IN_PROMPTS, read_prompts, summarise, take_turns
from treespec.utils.cpu_info import default_threads


@click.command()
@click.argument("model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
@click.option("--prompts", type=click.Path(path_type=Path), default=BUILT_IN_PROMPTS)
@click.option("--tree", default="auto")
@click.option("--busy", default=1, help="How many busy processes to start.")
@click.option("--max-tokens", default=128)
def compare(model: str, prompts: Path, tree: str, busy: int, max_tokens: int) -> None:
    entries, bars = read_prompts(prompts), progress_bars()
    options = {"tree": tree, "temperature": 0, "think": False, "max_tokens": max_tokens}
    with ExitStack() as stack:
        for _ in range(busy):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(process.kill)
        contenders = {}
        for threads in (None, *range(1, default_threads() + 1)):
            loaded = stack.enter_context(treespec.load(model, backend="cpu", threads=threads, progress=bars))
            time_reply(loaded, options, "Say hello.")
            contenders[f"--threads {threads}" if threads else "default"] = partial(time_reply, loaded, options)
        figures = summarise(entries, take_turns(contenders, entries, bars))[ALL]
    for name, each in figures.items():
        write(f"{name:<14}{each.tokens_per_second:8.1f} tokens/s, same text for {each.same_text} of {each.prompts}\n")
    default, *fixed = (each.tokens_per_second for each in figures.values())
    write(f"The default is {default / max(fixed):.2f} times as fast as the best fixed number.\n")


if __name__ == "__main__":
    run_program(compare)
