"""The flags that several commands share, and loading a model from them."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

import treespec
from treespec.cli.terminal import printable, progress_bars
from treespec.core.options import (
    AUTO_DRAFTER,
    BACKENDS,
    DIFFUSION_OPTIONS,
    NEURAL_RULES,
    NO_DRAFTER,
    SPECS,
    Options,
    require_drafter_for,
)
from treespec.utils.files import read_json_object
from treespec.utils.progress import Progress

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

    from treespec import Model
    from treespec.engine.engine import LLMEngine

Command = TypeVar("Command", bound=Callable[..., Any])


def complete_model(context: click.Context, parameter: click.Parameter, typed: str) -> "list[CompletionItem]":
    """Complete MODEL in a shell: with cached models, short names and Ollama's models, or else with paths."""
    from click.shell_completion import CompletionItem

    from treespec.bundle.bundle_cache import cached_bundles
    from treespec.bundle.gguf_files import has_gguf_suffix
    from treespec.bundle.ollama_store import list_manifests
    from treespec.bundle.short_names import short_names

    cached = [each.model for each in cached_bundles()]
    is_for_any = bool(typed) and context.command.name != "rm"
    short = [name for name, hub_id in short_names().items() if is_for_any or (typed and hub_id in cached)]
    names = [name for name in (*cached, *short, *(list_manifests() if is_for_any else ())) if name.startswith(typed)]
    if names and typed:  # a shell offers no paths of its own beside these
        paths = sorted(path for path in Path().glob("*") if path.name.startswith(typed))
        names += [f"{path}{'/' * path.is_dir()}" for path in paths if path.is_dir() or has_gguf_suffix(path)]
    return [CompletionItem(printable(name)) for name in dict.fromkeys(names)] or [CompletionItem(typed, type="file")]


def _read_schema(context: click.Context, parameter: click.Parameter, path: Path | None) -> object:
    return None if path is None or context.resilient_parsing else read_json_object(path, "Pass a JSON schema.")


_LOADING = [
    click.argument("model", shell_complete=complete_model),
    click.option(
        "--drafter",
        metavar="MODEL",
        default=AUTO_DRAFTER,
        shell_complete=complete_model,
        help="A drafter trained for MODEL, a small model, mtp for MODEL's own MTP head, or none.  "
        "[default: auto, which is a bundle's own, or else the catalogue's choice]",
    ),
    click.option("--backend", type=click.Choice(BACKENDS), default="auto", help="Where the model runs."),
    click.option(
        "--context", type=int, help="Tokens of prompt and reply together.  [default: 8192, or the model's limit]"
    ),
    click.option("--threads", type=int, help="CPU threads.  [default: one for each free core]"),
]


cache_dir_option = click.option(
    "--cache-dir",
    metavar="DIR",
    help="Keep the KV caches of prompts and replies in this folder, so that later runs need not compute them.",
)


def _make_flag(name: str) -> Any:
    """Derive a flag from the option's spec. `Options.of` checks the range, so that the messages are the API's."""
    spec, flag = SPECS[name], f"--{name.replace('_', '-')}"
    if spec.type is bool:
        return click.option(f"{flag}/--no-{flag[2:]}", default=None, help=spec.help)
    if spec.type is tuple:
        return click.option(flag, multiple=True, help=spec.help)
    if spec.type is dict:
        path = click.Path(path_type=Path)
        return click.option(flag, metavar="FILE.json", type=path, callback=_read_schema, help=spec.help)
    if spec.choices:
        return click.option(
            flag,
            metavar=f"[{'|'.join(spec.choices)}]",
            shell_complete=lambda context, parameter, typed: [each for each in spec.choices if each.startswith(typed)],
            help=spec.help,
        )
    return click.option(flag, type=spec.type, help=spec.help)


def loading_options(command: Command) -> Command:
    """Add MODEL, and the flags that say how to load it."""
    return _decorate(command, _LOADING)


def optional_loading_options(command: Command) -> Command:
    """Add the same as `loading_options`, but let MODEL be left out."""
    return _decorate(command, [click.argument("model", required=False, shell_complete=complete_model), *_LOADING[1:]])


def decoding_options(command: Command) -> Command:
    """Add a flag for each option of a request."""
    return _decorate(command, [_make_flag(name) for name, spec in SPECS.items() if spec.help])


def diffusion_options(command: Command) -> Command:
    """Add the diffusion flags for `treespec bench`, which itself chooses whether and from what to refine."""
    return _decorate(command, [_make_flag(name) for name in DIFFUSION_OPTIONS if name not in ("refine", "refine_from")])


def _decorate(command: Command, decorators: list[Any]) -> Command:
    for decorator in reversed(decorators):
        command = decorator(command)
    return command


def load_engine(arguments: dict[str, Any], rules: Sequence[str] = ()) -> "LLMEngine":
    """Load the model that a command's arguments name, and remove the loading options from `arguments`.

    The other options, and any further tree `rules`, are checked first, since an export can take minutes.
    """
    loading = {name: arguments.pop(name) for name in ("model", "drafter", "backend", "context", "threads")}
    loading["cache_dir"] = arguments.pop("cache_dir", None)
    rules = [Options.of(arguments).tree, *rules]
    progress = progress_bars()
    check_drafter_for(rules, loading["model"], loading["drafter"], progress)
    from treespec.engine.engine import LLMEngine
    from treespec.engine.loader import LoadedModel

    return LLMEngine(LoadedModel.open(**loading, progress=progress))


def check_drafter_for(rules: Sequence[str], model: str, drafter: str, progress: Progress) -> None:
    """Refuse tree rules that need a neural drafter if the load cannot have one, before an export that takes minutes."""
    for rule in sorted(set(rules) & set(NEURAL_RULES))[:1]:
        require_drafter_for(rule, _may_have_drafter(model, drafter, progress))


def _may_have_drafter(model: str, drafter: str, progress: Progress) -> bool:
    """Tell whether a load could have a neural drafter, without exporting anything."""
    from treespec.bundle.catalogue import find_drafters
    from treespec.bundle.drafter_costs import Target
    from treespec.bundle.places import is_bundle, locate
    from treespec.bundle.resolve import describe_checkpoint

    if drafter != AUTO_DRAFTER or is_bundle(model):  # a bundle may have a drafter of its own
        return drafter != NO_DRAFTER
    on_cpu = Target.of(describe_checkpoint(model, progress), None, None)  # where the most drafters pay
    drafters = find_drafters(locate(model), on_cpu.manifest)
    return on_cpu.manifest.has_own_mtp or any(map(on_cpu.promises_gain, drafters))


def load_model(arguments: dict[str, Any], rules: Sequence[str] = ()) -> "Model":
    """Load like `load_engine`, for a command that needs only the public API."""
    engine = load_engine(arguments, rules)
    return treespec.Model(engine)
