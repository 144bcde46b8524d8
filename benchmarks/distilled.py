"""Measures what a distilled drafter gains over no neural drafter, and plots how its acceptance grew in training."""

import json
from functools import partial
from pathlib import Path

import click
from chart import line_chart

import treespec
from treespec.cli.bench import time_reply
from treespec.cli.terminal import format_columns, progress_bars, run_program, write
from treespec.diagnostics.bench import ALL, BUILT_IN_PROMPTS, read_prompts, summarise, take_turns
from treespec_export.distill.workspace import RECORD

WITHOUT: list[dict[str, object]] = [{"tree": "off"}, {"tree": "auto", "budget": 15}, {"tree": "auto"}]
WITH: list[dict[str, object]] = [{"tree": rule} for rule in ("chain", "ddtree", "dominotree", "dartree")]
WITH += WITHOUT[1:]


@click.command(help=__doc__)
@click.argument("model")
@click.argument("drafter", type=click.Path(path_type=Path))
@click.option("--prompts", type=click.Path(path_type=Path), default=BUILT_IN_PROMPTS)
@click.option("--max-tokens", default=128)
@click.option("--plot", type=click.Path(path_type=Path), help="An SVG file to write.")
def compare(model: str, drafter: Path, prompts: Path, max_tokens: int, plot: Path | None) -> None:
    entries, bars, contenders = read_prompts(prompts), progress_bars(), {}
    if plot:
        history = json.loads((drafter / RECORD).read_text())["history"]
        points = [(each["trained_tokens"] / 1000, each["tokens_per_round"]) for each in history]
        title = f"{Path(model).name}: held-out tokens a round, with a chain"
        plot.write_text(line_chart(title, points, "Thousands of tokens trained on"))
    with (
        treespec.load(model, drafter="none", progress=bars) as alone,
        treespec.load(model, drafter=drafter, progress=bars) as paired,
    ):
        for loaded, label, choices in [(alone, "without", WITHOUT), (paired, "with", WITH)]:
            for choice in choices:
                answer = partial(time_reply, loaded, choice | {"max_tokens": max_tokens, "temperature": 0})
                answer("Say hello.")
                contenders[f"{':'.join(map(str, choice.values()))} {label}"] = answer
        figures = summarise(entries, take_turns(contenders, entries, bars))[ALL]
    lines = [["rule and drafter", "tokens a round", "tokens/s", "speed", "same text"]]
    for name, own in figures.items():
        cells = [own.tokens_per_round, own.tokens_per_second, own.speedup]
        lines.append([name, *(f"{cell:.2f}" for cell in cells), f"{own.same_text}/{own.prompts}"])
    write(format_columns(lines) + "\n")


if __name__ == "__main__":
    run_program(compare)
