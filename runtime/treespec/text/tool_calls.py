"""Tool calls: showing tools to a model whose template cannot, and reading the calls that a model writes."""

import json
import secrets
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from treespec.core.options import Options
from treespec.core.outputs import ToolCall
from treespec.errors import TreespecError

CALL_TAGS = ("<tool_call>", "</tool_call>")

_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>

To call one, reply with:
<tool_call>
{{"name": "the function's name", "arguments": {{"an argument's name": "its value"}}}}
</tool_call>"""


@dataclass(frozen=True)
class CallFormat:
    """A call is a JSON object with a name and arguments."""

    is_tagged: bool = True  # between CALL_TAGS
    arguments_key: str = "arguments"


def callable_tools(options: Options) -> list[Mapping[str, Any]]:
    """The functions among which the reply may choose."""
    functions = [tool["function"] for tool in options.tools]
    if options.tool_choice in ("auto", "required"):
        return functions
    return [each for each in functions if options.must_call and each["name"] == options.tool_choice]


def checked_calls(calls: Any, number: int) -> list[dict[str, Any]]:
    """Those of a message, with their arguments as a dict, which is how templates take them."""
    checked = []
    try:
        for call in calls:
            name, arguments = call["function"]["name"], call["function"].get("arguments") or {}
            arguments = json.loads(arguments) if isinstance(arguments, str) else json.loads(json.dumps(arguments))
            if not (isinstance(name, str) and isinstance(arguments, dict)):
                raise TypeError
            checked.append({**call, "type": "function", "function": {"name": name, "arguments": arguments}})
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        raise TreespecError(
            f"The tool_calls of message {number} must be a list like "
            '[{"id": ..., "function": {"name": ..., "arguments": a JSON object}}].'
        ) from None
    return checked


def with_tools_described(
    messages: list[dict[str, Any]], tools: Sequence[Mapping[str, Any]], role: str
) -> list[dict[str, Any]]:
    """The description goes first, in a message of that role."""
    text = _INSTRUCTIONS.format(tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools))
    if messages[0]["role"] != role:
        return [{"role": role, "content": text}, *messages]
    parts = [messages[0]["content"], text][:: 1 if role == "system" else -1]
    return [{**messages[0], "content": "\n\n".join(parts)}, *messages[1:]]


def with_calls_as_text(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Results become the user's turn."""
    spelled: list[dict[str, Any]] = []
    for previous, message in zip([None, *messages], messages, strict=False):
        if message["role"] == "tool":
            earlier = spelled.pop()["content"] + "\n" if previous and previous["role"] == "tool" else ""
            message = {"role": "user", "content": f"{earlier}<tool_response>\n{message['content']}\n</tool_response>"}
        elif calls := message.get("tool_calls"):
            blocks = (
                f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False)}\n</tool_call>" for call in calls
            )
            message = {"role": message["role"], "content": "\n".join(filter(None, [message["content"], *blocks]))}
        spelled.append(message)
    return spelled


def read_calls(text: str, names: Collection[str]) -> tuple[str, list[ToolCall]]:
    """Split text into the calls and the rest. If any call is malformed or unknown, all of it stays text."""
    for split in (_bare_objects, _tagged_objects):
        with suppress(AttributeError, KeyError, RecursionError, TypeError, ValueError):
            rest, objects = split(text)
            calls = [_call_of(each) for each in objects]
            if calls and all(call.name in names for call in calls):
                return rest, calls
    return text, []


def _bare_objects(text: str) -> tuple[str, list[Any]]:
    return "", found if isinstance(found := json.loads(text), list) else [found]


def _tagged_objects(text: str) -> tuple[str, list[Any]]:
    """An object is read to its own end, since its strings may hold the tags."""
    rest, objects = "", []
    while CALL_TAGS[0] in text:
        before, _, text = text.partition(CALL_TAGS[0])
        found, end = json.JSONDecoder().raw_decode(text := text.lstrip())
        rest, text = rest + before, text[end:].lstrip().removeprefix(CALL_TAGS[1])
        objects.append(found if found.keys() != {"name"} else found | {"arguments": {}})
    return (rest + text).rstrip(), objects


def _call_of(written: Any) -> ToolCall:
    json.dumps(written, allow_nan=False, ensure_ascii=False).encode()  # Python reads more than JSON and UTF-8 can hold
    arguments = {**written.get("arguments", written.get("parameters"))}
    return ToolCall(secrets.token_hex(5)[:9], written["name"], arguments)  # Mistral's templates want 9 characters
