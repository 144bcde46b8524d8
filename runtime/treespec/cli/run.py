"""`treespec run`."""

import json
import os
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from treespec.cli.help import GenerationCommand
from treespec.cli.options import cache_dir_option, decoding_options, load_engine, loading_options
from treespec.cli.output import draw, follow, report_cut, statistics_line
from treespec.cli.standard_input import is_standard_input, may_have_input
from treespec.cli.terminal import INTERRUPTED, is_styled, say, write
from treespec.core.options import AUTO_DRAFTER, NO_DRAFTER
from treespec.errors import TreespecError
from treespec.utils.files import read_stream, read_text, strip_blank_lines, write_atomically

_JSON_FIELDS = ["text", "token_ids", "finish_reason", "prompt_tokens", "cached_tokens", "accepted", "tree_sizes"]
_JSON_FIELDS += ["prefill_s", "decode_s", "backend", "thinking", "answer"]
_OPTIONAL_JSON_FIELDS = ["draft", "estimated_speedup"]
_FOR_DIFFUSION = {"accepted": "passes", "tree_sizes": "draft_passes"}


@click.command(cls=GenerationCommand)
@loading_options
@cache_dir_option
@click.argument("prompt", required=False)
@click.option("--file", type=click.Path(path_type=Path), help="Read the prompt from a file. It follows PROMPT, if any.")
@click.option("--raw", is_flag=True, help="Continue the text itself, without the chat template.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object with the reply and its statistics.")
@click.option("--stats", is_flag=True, help="Print the speed on standard error, even if that is not a terminal.")
@click.option(
    "--trace",
    "page",
    metavar="FILE.html",
    type=click.Path(path_type=Path, dir_okay=False, writable=True),
    help="Write a page that shows each round's tree.",
)
@decoding_options
def run(prompt: str | None, file: Path | None, as_json: bool, stats: bool, page: Path | None, **options: Any) -> int:
    """Answer one prompt. Without PROMPT or --file, it is read from standard input."""
    text = _read_prompt(prompt, file, options["raw"])
    _report_unread_input(prompt, file)
    _skip_unused_drafter(options)
    with closing(load_engine(options)) as engine:
        from treespec.api.stream import Stream
        from treespec.diagnostics.trace import Trace

        trace = Trace(engine) if page else None
        request = engine.prepare(text, engine.resolve_options(options))
        stream = Stream(engine, request, observer=trace.record if trace else None)
        show = draw if engine.is_diffusion and is_styled() else follow
        reply = follow(stream, lambda event: None) if as_json else show(stream)
    if reply.finish_reason == "context" or sys.stderr.isatty():  # a script that sets a limit expects to reach it
        report_cut(reply, "--max-tokens")
    if as_json:
        names = [_FOR_DIFFUSION.get(name, name) for name in _JSON_FIELDS] if engine.is_diffusion else _JSON_FIELDS
        names = names + [name for name in _OPTIONAL_JSON_FIELDS if getattr(reply, name) is not None]
        write(json.dumps({name: getattr(reply, name) for name in names}) + "\n")
    if stats or (sys.stderr.isatty() and not as_json):
        say(statistics_line(reply, engine.context), dim=True)
    if page and trace:
        write_atomically(page, trace.page(reply, statistics_line(reply, engine.context)))
    return INTERRUPTED if reply.finish_reason == "cancelled" else 0


def _skip_unused_drafter(options: dict[str, Any]) -> None:
    """Keep plain decoding from waiting for the download of a drafter."""
    if options.get("tree") == "off" and options["drafter"] == AUTO_DRAFTER:
        from treespec.bundle.places import is_bundle  # imported late, so that --help is quick

        options["drafter"] = AUTO_DRAFTER if is_bundle(options["model"]) else NO_DRAFTER


def _read_prompt(prompt: str | None, file: Path | None, raw: bool) -> str:
    if file is None and prompt is not None:
        text, name, prompt = prompt, "The prompt", None
    else:
        name = "Standard input" if file is None or str(file) == "-" else str(file)
        text = read_text(file) if file and str(file) != "-" else _read_standard_input()
        if not raw:  # a raw prompt's last line end is part of what the model continues
            text = strip_blank_lines(text)
    if not text:
        raise TreespecError(f"{name} is empty. Give a prompt as an argument, with --file, or on standard input.")
    return f"{prompt}\n\n{text}" if prompt else text


def _report_unread_input(prompt: str | None, file: Path | None) -> None:
    """Say so if text is piped in beside the prompt. Reading it unasked would take the lines of a `while read` loop."""
    was_read = prompt is None if file is None else str(file) == "-" or is_standard_input(file)
    if not was_read and may_have_input():
        say(
            f"Standard input is not read beside {'--file PATH' if file else 'a prompt'}. To send it to the model, use "
            f"--file -. To hide this notice, redirect it from {os.devnull}."
        )


def _read_standard_input() -> str:
    if sys.stdin.isatty():
        say(f"Type the prompt, then press {'Ctrl-Z and Enter' if sys.platform == 'win32' else 'Ctrl-D'}.")
    return read_stream(sys.stdin.buffer, "Standard input")
