"""`treespec bench`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from treespec.cli.bench_diffusion import compare_methods
from treespec.cli.options import diffusion_options, load_model, loading_options
from treespec.cli.plot import plot
from treespec.cli.terminal import format_columns, printable, progress_bars, write
from treespec.core.option_specs import check_number
from treespec.core.options import Options
from treespec.diagnostics.bench import (
    ALL,
    BUILT_IN_PROMPTS,
    Figures,
    Timing,
    accuracy,
    read_prompts,
    summarise,
    take_turns,
)
from treespec.errors import TreespecError

if TYPE_CHECKING:
    from treespec import Model

_CHAINS = ("chain", "chain:2", "chain:6")
_MOST_BUDGETS = 32


@click.command()
@loading_options
@click.option(
    "--prompts",
    type=click.Path(path_type=Path),
    default=BUILT_IN_PROMPTS,
    help='JSON Lines with "prompt" and optionally "group" and "answer".  [default: 24 built-in prompts]',
)
@click.option(
    "--tree",
    "rules",
    multiple=True,
    metavar="RULE[:BUDGET]",
    help="A contender beside plain decoding. May be repeated.  [default: every rule that the model has]",
)
@click.option("--budget", type=int, help="For each rule that names no budget.  [default: from the latency profile]")
@click.option("--budgets", metavar="N,N,...", help="Run each rule at each of these, and draw speed against budget.")
@click.option("--max-tokens", type=int, default=128, show_default=True, help="The longest reply.")
@click.option("--temperature", type=float, default=0.0, show_default=True, help="0 is greedy.")
@click.option("--seed", type=int, default=0, show_default=True, help="The seed for sampling.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
@diffusion_options
def bench(prompts: Path, rules: tuple[str, ...], budgets: str | None, as_json: bool, **options: Any) -> None:
    """Compare plain decoding with the tree rules, for each group of prompts, or a diffusion model's methods."""
    check_number("max_tokens", options["max_tokens"], int, 2)
    entries = read_prompts(prompts)
    sweep = [] if budgets is None else _parse_budgets(budgets, rules)
    with load_model(options, [_parse_rule(rule)["tree"] for rule in rules]) as model:
        if model.is_diffusion and (rules or sweep):
            raise TreespecError("A diffusion model has no trees to compare. Drop --tree and --budgets.")
        for entry in entries:
            try:
                model.tokenize(entry.text)
            except TreespecError as error:
                raise TreespecError(f"Line {entry.line} of {prompts}: {error}") from None
        if model.is_diffusion:
            write(compare_methods(model, entries, options, as_json))
            return
        names = [rule for rule in dict.fromkeys(rules or _all_rules(model, bool(sweep))) if rule != "off"]
        swept = [f"{rule}:{budget}" for rule in names for budget in sweep]
        choices = {rule: _parse_rule(rule) for rule in ("off", *(swept or names))}
        for choice in choices.values():  # the first passes are slow, and may have a profile to measure
            model.generate(min((entry.text for entry in entries), key=len), **choice, max_tokens=2)
        contenders = {rule: partial(time_reply, model, options | choice) for rule, choice in choices.items()}
        groups = summarise(entries, timings := take_turns(contenders, entries, progress_bars()))

    accuracies = {rule: accuracy(entries, [run.answer for run in runs]) for rule, runs in timings.items()}
    chains = [rule for rule, choice in choices.items() if choice["tree"] == "chain"]
    best_chain = max(chains, key=lambda rule: groups[ALL][rule].speedup, default=None)
    if as_json:
        figures = {group: {rule: asdict(cell) for rule, cell in line.items()} for group, line in groups.items()}
        scored = {} if accuracies["off"] is None else {"accuracy": accuracies}
        write(json.dumps({"best_chain": best_chain, "groups": figures, **scored}, indent=1) + "\n")
        return
    if swept:
        write(_format_sweep(groups[ALL], names, sweep))
    else:
        write(format_table(groups, [rule for rule in choices if rules or rule == best_chain or rule not in chains]))
    if accuracies["off"] is not None:
        write(f"Accuracy: {', '.join(f'{rule} {score:.2f}' for rule, score in accuracies.items())}\n")


def _all_rules(model: "Model", sweeping: bool) -> list[str]:
    """Return the tree rules to compare if the user names none."""
    if model.drafter:
        return ["chain", "ddtree", "bastion", "dominotree", "dartree", "goose", "auto"]
    return [*_CHAINS[: 1 if sweeping else None], "goose", "auto"]  # without a neural drafter, bastion equals auto


def _parse_budgets(text: str, rules: Sequence[str]) -> list[int]:
    budgets = sorted({_parse_rule(f"auto:{budget.strip()}")["budget"] for budget in text.split(",")})
    if len(budgets) > _MOST_BUDGETS or any(":" in rule for rule in rules):
        raise TreespecError(f"--budgets takes up to {_MOST_BUDGETS} budgets, for rules that name none of their own.")
    return budgets


def _format_sweep(figures: Mapping[str, Figures], rules: list[str], budgets: list[int]) -> str:
    """Format a table and a plot of each rule's speed by budget."""
    lines = {
        str(budget): {"off": figures["off"]} | {rule: figures[f"{rule}:{budget}"] for rule in rules}
        for budget in budgets
    }
    speeds = {rule: [line[rule].speedup for line in lines.values()] for rule in reversed(rules)}
    return f"{_format_cells('budget', lines, ['off', *rules])}\n{plot(speeds, budgets, 'speed', 'budget', 'Rules')}\n"


def time_reply(model: "Model", options: dict[str, Any], prompt: str) -> Timing:
    """Generate one reply from an empty cache, and return its timing."""
    model.reset()  # so that no reply profits from an earlier one
    reply = model.generate(prompt, **options)
    return Timing(reply.token_ids, len(reply.accepted), reply.decode_s, answer=reply.answer)


def _parse_rule(text: str) -> dict[str, Any]:
    """Turn RULE or RULE:BUDGET into checked options for `generate`."""
    rule, colon, budget = text.partition(":")
    choice = {
        "tree": rule,
        **({"budget": int(budget) if budget.isdecimal() and len(budget) < 9 else budget} if colon else {}),
    }
    Options.of(choice)
    return choice


def format_table(groups: Mapping[str, Mapping[str, Figures]], contenders: list[str]) -> str:
    """Format the figures by group, and how many of each contender's replies equal the first contender's."""
    same = ["same text", *(f"{groups[ALL][name].same_text}/{groups[ALL][name].prompts}" for name in contenders)]
    return _format_cells("group", groups, contenders, same)


def _format_cells(
    heading: str, groups: Mapping[str, Mapping[str, Figures]], contenders: list[str], *more: list[str]
) -> str:
    def cell(figures: Figures) -> str:
        return f"{figures.tokens_per_second:.1f} {figures.speedup:.2f}x {figures.tokens_per_round:.2f}"

    lines = [
        [heading, *contenders],
        *([printable(group), *(cell(line[name]) for name in contenders)] for group, line in groups.items()),
        *more,
    ]
    legend = f"Each cell: tokens/s without prefill, speed against {contenders[0]}, tokens per round."
    return f"{format_columns(lines)}\n\n{legend}\n"
