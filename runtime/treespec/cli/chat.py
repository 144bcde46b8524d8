"""`treespec chat`."""

import sys
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from treespec.cli.help import GenerationCommand
from treespec.cli.multiline import join_fenced_lines
from treespec.cli.options import cache_dir_option, decoding_options, load_engine, optional_loading_options
from treespec.cli.terminal import say
from treespec.errors import TreespecError
from treespec.utils.files import read_lines

if TYPE_CHECKING:
    from treespec.api.chat_file import SavedChat

_NONE_KEPT = "There is no conversation to go on with, since a chat is kept only after --keep, --continue or /keep."


@click.command(cls=GenerationCommand)
@optional_loading_options
@cache_dir_option
@decoding_options
@click.option("--history/--no-history", default=True, help="Keep typed lines for the arrow keys of later chats.")
@click.option(
    "-c", "--continue", "continues", is_flag=True, help="Go on with the last kept chat. MODEL may be left out."
)
@click.option(
    "--keep/--no-keep",
    default=None,
    envvar="TREESPEC_KEEP_CHAT",
    help="Keep this chat on disk for --continue, in place of the last one.  [default: only with --continue]",
)
def chat(history: bool, continues: bool, keep: bool | None, **options: Any) -> int:
    """Hold a conversation. /help lists its commands. From a pipe, each line is one turn."""
    if options["model"] is None and not continues:
        raise click.UsageError("Missing argument 'MODEL'.")
    from treespec.cli.conversation import COMMANDS, Conversation
    from treespec.cli.last_chat import ChatKeeper, read_last_chat

    last = read_last_chat() if continues else None
    if options["model"] is None:
        options["model"] = _model_of(last)
    keeper = ChatKeeper(options["model"], continues if keep is None else keep, continues=last is not None)
    interactive, failed = sys.stdin.isatty(), False
    with closing(load_engine(options)) as engine:
        conversation = Conversation(engine, options, interactive, keeper)
        if interactive:
            from treespec.cli.editor import typed_lines

            say(f"Chatting with {engine.name} on {engine.device}. /help lists the commands, and Ctrl-D leaves.")
            lines = typed_lines(COMMANDS, history)
        else:
            lines = join_fenced_lines(read_lines(sys.stdin.buffer, "Standard input"))
        if last:
            conversation.resume(last.messages)
        elif continues:
            say(f"{_NONE_KEPT} This is a new one{', and it is kept' * keeper.is_on}.")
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


def _model_of(last: "SavedChat | None") -> str:
    """Return the model of the last conversation, for a user who named none."""
    if last is None:
        raise TreespecError(f"{_NONE_KEPT} Start one with `treespec chat MODEL --keep`.")
    if not (isinstance(last.model, str) and last.model):
        raise TreespecError("The last conversation names no model. Run `treespec chat MODEL --continue`.")
    from treespec.bundle.bundle_cache import find_cached
    from treespec.bundle.listed_names import name_of_orphan

    path = Path(last.model)  # if it has moved, its bundle is still listed under its name
    if not path.is_absolute() or path.exists():
        return last.model
    return name_of_orphan(path) or (path.name if find_cached(path.name, None) else last.model)
