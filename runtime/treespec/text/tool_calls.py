"""Tool calls: showing tools to a model whose template cannot, and reading the calls that a model writes."""

import json
import secrets
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from treespec.core.options import Options
from treespec.core.outputs import ToolCall
from treespec.errors import InvalidRequestError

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
    """How a model writes a call, which is always a JSON object with a name and arguments."""

    is_tagged: bool = True  # whether the object stands between CALL_TAGS
    arguments_key: str = "arguments"


def callable_tools(options: Options) -> list[Mapping[str, Any]]:
    """Return the functions among which the reply may choose."""
    functions = [tool["function"] for tool in options.tools]
    if options.tool_choice in ("auto", "required"):
        return functions
    return [each for each in functions if options.must_call and each["name"] == options.tool_choice]


def check_tool_calls(calls: Any, number: int) -> list[dict[str, Any]]:
    """Check the tool calls of message `number`. Return them with their arguments as dicts, as templates take them."""
    checked = []
    try:
        for call in calls:
            name, arguments = call["function"]["name"], call["function"].get("arguments") or {}
            arguments = json.loads(arguments) if isinstance(arguments, str) else json.loads(json.dumps(arguments))
            if not (isinstance(name, str) and isinstance(arguments, dict)):
                raise TypeError
            checked.append({**call, "type": "function", "function": {"name": name, "arguments": arguments}})
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        raise InvalidRequestError(
            f"The tool_calls of message {number} must be a list like "
            '[{"id": ..., "function": {"name": ..., "arguments": a JSON object}}].'
        ) from None
    return checked


def describe_tools(
    messages: list[dict[str, Any]], tools: Sequence[Mapping[str, Any]], role: str
) -> list[dict[str, Any]]:
    """Add a description of the tools to the first message, or as a new one if the first has another `role`."""
    text = _INSTRUCTIONS.format(tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools))
    if messages[0]["role"] != role:
        return [{"role": role, "content": text}, *messages]
    parts = [messages[0]["content"], text][:: 1 if role == "system" else -1]
    return [{**messages[0], "content": "\n\n".join(parts)}, *messages[1:]]


def write_calls_as_text(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Rewrite tool calls as an assistant's text, and their results as a user's, for a template that knows neither."""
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
    for split in (_split_bare, _split_tagged):
        with suppress(AttributeError, KeyError, RecursionError, TypeError, ValueError):
            rest, objects = split(text)
            calls = [_parse_call(each) for each in objects]
            if calls and all(call.name in names for call in calls):
                return rest, calls
    return text, []


def _split_bare(text: str) -> tuple[str, list[Any]]:
    return "", found if isinstance(found := json.loads(text), list) else [found]


def _split_tagged(text: str) -> tuple[str, list[Any]]:
    """Return the text outside the tags, and the objects within them.

    An object ends where its JSON does. Searching for the closing tag would not do, since a string may contain it.
    """
    rest, objects = "", []
    while CALL_TAGS[0] in text:
        before, _, text = text.partition(CALL_TAGS[0])
        found, end = json.JSONDecoder().raw_decode(text := text.lstrip())
        rest, text = rest + before, text[end:].lstrip().removeprefix(CALL_TAGS[1])
        objects.append(found if found.keys() != {"name"} else found | {"arguments": {}})
    return (rest + text).rstrip(), objects


def _parse_call(written: Any) -> ToolCall:
    # Python's parser accepts NaN and lone surrogates, which no client could be sent. This raises for them.
    json.dumps(written, allow_nan=False, ensure_ascii=False).encode()
    arguments = {**written.get("arguments", written.get("parameters"))}
    return ToolCall(secrets.token_hex(5)[:9], written["name"], arguments)  # Mistral's templates want 9 characters
