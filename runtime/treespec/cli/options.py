"""Options that several commands share. Their names are those of the Python API, which checks their ranges."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

import treespec
from treespec.cli.terminal import printable, progress_bars
from treespec.core.options import BACKENDS, CHOICES, MAX_BUDGET, NEURAL_RULES, TREE_RULES, Options, require_drafter_for
from treespec.utils.files import read_json_object

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

    from treespec import Model

Command = TypeVar("Command", bound=Callable[..., Any])


def complete_model(context: click.Context, parameter: click.Parameter, typed: str) -> "list[CompletionItem]":
    """The cached ids, or else folders."""
    from click.shell_completion import CompletionItem

    from treespec.bundle.bundle_cache import cached_bundles

    bundles = [each for each in cached_bundles() if context.command.name == "rm" or "/" in each.model]
    names = dict.fromkeys(printable(each.model) for each in bundles if each.model.startswith(typed))
    return [CompletionItem(name) for name in names] or [CompletionItem(typed, type="dir")]


def _read_schema(context: click.Context, parameter: click.Parameter, path: Path | None) -> object:
    return None if path is None or context.resilient_parsing else read_json_object(path, "Pass a JSON schema.")


_LOADING = [
    click.argument("model", shell_complete=complete_model),
    click.option(
        "--drafter",
        metavar="MODEL",
        shell_complete=complete_model,
        help="A block drafter trained for MODEL, or a small model with its tokenizer.  [default: the bundle's]",
    ),
    click.option("--backend", type=click.Choice(BACKENDS), default="auto", help="Where the model runs."),
    click.option(
        "--context", type=int, help="Tokens of prompt and reply together.  [default: 8192, or the model's limit]"
    ),
    click.option("--threads", type=int, help="CPU threads.  [default: one for each core]"),
]

_DECODING = [
    click.option(
        "--tree",
        metavar=f"[{'|'.join(TREE_RULES)}]",
        shell_complete=lambda context, parameter, typed: [rule for rule in TREE_RULES if rule.startswith(typed)],
        help="How tokens are guessed ahead. It changes the speed, and the text only at near-ties.  [default: auto]",
    ),
    click.option(
        "--budget",
        type=int,
        help=f"Guessed tokens a round, 0 to {MAX_BUDGET}: the tree's size, or for chain, bastion and goose a cap.  "
        "[default: the rule's own, or from the latency profile]",
    ),
    click.option(
        "--max-tokens",
        type=int,
        help="The longest reply, which is a diffusion model's canvas.  "
        "[default: until the context is full, or 512 for those]",
    ),
    click.option("--stop", multiple=True, help="End the reply before this text. May be repeated."),
    click.option("--system", help="System text for the chat template."),
    click.option(
        "--think/--no-think",
        default=None,
        help="Passed to the chat template.  [default: the template's, and off with a block drafter]",
    ),
    click.option("--temperature", type=float, help="0 is greedy. The sampling defaults are the checkpoint's."),
    click.option("--top-k", type=int, help="Sample among this many tokens. 0 is off."),
    click.option("--top-p", type=float, help="Sample among the tokens that make up this probability. 1 is off."),
    click.option("--min-p", type=float, help="Drop tokens under this share of the likeliest. 0 is off."),
    click.option("--repetition-penalty", type=float, help="Above 1, discourages tokens of the prompt and the reply."),
    click.option("--presence-penalty", type=float, help="-2 to 2, for each token already in the reply."),
    click.option("--frequency-penalty", type=float, help="-2 to 2, for each time that a token is in the reply."),
    click.option("--seed", type=int, help="Makes sampling repeatable, whatever the tree."),
    click.option(
        "--schema",
        metavar="FILE.json",
        type=click.Path(path_type=Path),
        callback=_read_schema,
        help="Reply in JSON that fits this schema.",
    ),
    click.option("--regex", help="Reply with text that matches this, from start to end."),
]

_DIFFUSION = [
    click.option(
        "--preset",
        type=click.Choice(CHOICES["preset"]),
        help="For a diffusion model: how readily it fills and edits.  [default: quality, and speed for a draft]",
    ),
    click.option("--block-length", type=int, help="Tokens that a diffusion model writes together.  [default: 32]"),
    click.option("--threshold", type=float, help="The probability that fills a mask.  [default: the preset's]"),
    click.option(
        "--editing-threshold",
        type=float,
        help="The probability that replaces a token. 0 is always, and 1 never.  [default: the preset's]",
    ),
    click.option("--editing-passes", type=int, help="The most for a block with no masks left.  [default: 16]"),
    click.option("--refine-threshold", type=float, help="The editing threshold of refinement.  [default: 0.5]"),
    click.option("--refine-passes", type=int, help="The most for the draft, or for each window.  [default: 4]"),
]

_REFINING = [
    click.option(
        "--refine",
        type=click.Choice(CHOICES["refine"]),
        help="A diffusion model corrects a draft, all at once or in windows of 64 tokens. Unlike a tree, "
        "this changes the text.  [default: off]",
    ),
    click.option(
        "--refine-from",
        type=click.Choice(CHOICES["refine_from"]),
        help="Who writes the draft.  [default: the drafter if there is one, and else self]",
    ),
]


def loading_options(command: Command) -> Command:
    return _decorated(command, _LOADING)


def decoding_options(command: Command) -> Command:
    return _decorated(command, [*_DECODING, *_REFINING, *_DIFFUSION])


def diffusion_options(command: Command) -> Command:
    return _decorated(command, _DIFFUSION)


def _decorated(command: Command, decorators: list[Any]) -> Command:
    for decorator in reversed(decorators):
        command = decorator(command)
    return command


def load_model(arguments: dict[str, Any], rules: Sequence[str] = ()) -> "Model":
    """Take the loading options out of `arguments`. The rest are checked first, since an export takes minutes."""
    loading = {name: arguments.pop(name) for name in ("model", "drafter", "backend", "context", "threads")}
    rules = [Options.of(arguments).tree, *rules]
    if set(rules) & set(NEURAL_RULES) and loading["drafter"] is None:
        from treespec.bundle.resolve import is_bundle

        for rule in rules:
            require_drafter_for(rule, is_bundle(loading["model"]))  # which may have one
    return treespec.load(**loading, progress=progress_bars())
