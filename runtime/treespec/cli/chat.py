"""`treespec chat`."""

import sys
from contextlib import closing
from typing import Any

import click

from treespec.cli.help import GenerationCommand
from treespec.cli.multiline import join_fenced_lines
from treespec.cli.options import decoding_options, load_engine, loading_options
from treespec.cli.terminal import say
from treespec.errors import TreespecError
from treespec.utils.files import read_lines


@click.command(cls=GenerationCommand)
@loading_options
@decoding_options
@click.option("--history/--no-history", default=True, help="Keep typed lines for the arrow keys of later chats.")
def chat(history: bool, **options: Any) -> int:
    """Hold a conversation. /help lists its commands. From a pipe, each line is one turn."""
    from treespec.cli.conversation import COMMANDS, Conversation

    interactive, failed = sys.stdin.isatty(), False
    with closing(load_engine(options)) as engine:
        conversation = Conversation(engine, options, interactive)
        if interactive:
            from treespec.cli.editor import typed_lines

            say(f"Chatting with {engine.name} on {engine.device}. /help lists the commands, and Ctrl-D leaves.")
            lines = typed_lines(COMMANDS, history)
        else:
            lines = join_fenced_lines(read_lines(sys.stdin.buffer, "Standard input"))
        for line in lines:
            try:
                conversation.take(line)
            except TreespecError as error:
                say(f"Error: {error}")
                failed = True
            except KeyboardInterrupt:
                if not interactive:
                    raise
                say("")
            if conversation.has_ended:
                break
    return int(failed and not interactive)
