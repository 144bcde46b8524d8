"""The syntaxes in which models write tool calls, as data.

A model's own syntax is used to write its earlier calls into a prompt, and to enforce a call. call_parser.py reads them
all, along with the looser forms that models fall into.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from treespec.text.gemma_arguments import write_gemma_value
from treespec.text.tags import GEMMA_QUOTE

NAME = "{NAME}"  # in a syntax's `head`, the place of the function's name
CALL_ID = "{ID}"  # and that of a call's id, which is nine letters and digits

# The tags that are single tokens in some vocabularies.
CALL_TAGS = (
    *("<tool_call>", "</tool_call>"),
    *("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    "<|python_tag|>",
    *("<|tool_call|>", "<|/tool_call|>"),
    *("<|tool_call>", "<tool_call|>", GEMMA_QUOTE),
)


@dataclass(frozen=True)
class CallSyntax:
    """A block of calls is `opener`, `before`, the calls, and `after`. A call is `head`, its arguments, and `tail`."""

    signs: tuple[str, ...]  # a chat template that has all of these teaches this syntax
    opener: str  # the tag that tells a call from an answer. Without one, the call is the whole reply
    before: str = ""
    head: str = f'{{"name": "{NAME}", "arguments": '
    arguments: Literal["json", "xml", "gemma"] = "json"
    tail: str = "}"
    after: str = ""
    separator: str | None = None  # between the calls of a block. Without one, each call has a block of its own
    other_heads: tuple[str, ...] = ()  # that the model writes too, and that an enforced call may therefore have
    end_tags: tuple[str, ...] = ()  # the tokens that end a reply, which not every checkpoint lists

    def is_taught_by(self, template: str) -> bool:
        return all(sign in template for sign in self.signs)

    def write(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """Write the `tool_calls` of a message."""
        texts = [self._write_call(call["function"], str(call.get("id", ""))) for call in calls]
        blocks = texts if self.separator is None else [self.separator.join(texts)]
        return "\n".join(f"{self.opener}{self.before}{block}{self.after}" for block in blocks)

    def _write_call(self, function: Mapping[str, Any], call_id: str) -> str:
        arguments = function["arguments"]
        if self.arguments == "xml" and isinstance(arguments, Mapping):
            arguments = "".join(
                f"<parameter={key}>\n{_as_text(each)}\n</parameter>\n" for key, each in arguments.items()
            )
        elif self.arguments == "gemma" and isinstance(arguments, Mapping):
            arguments = write_gemma_value(arguments)
        return self.head.replace(CALL_ID, call_id).replace(NAME, function["name"]) + _as_text(arguments) + self.tail


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


HERMES = CallSyntax(("<tool_call>",), "<tool_call>", "\n", after="\n</tool_call>")
BARE_JSON = CallSyntax((), "", separator="; ")
QWEN_XML = CallSyntax(
    ("<function=", "<parameter="), "<tool_call>", "\n", f"<function={NAME}>\n", "xml", "</function>", "\n</tool_call>"
)
MISTRAL = CallSyntax(("[TOOL_CALLS]", "[ARGS]"), "[TOOL_CALLS]", head=f"{NAME}[ARGS]", tail="")
MISTRAL_WITH_IDS = CallSyntax(
    ("[TOOL_CALLS]", "[CALL_ID]"), "[TOOL_CALLS]", head=f"{NAME}[CALL_ID]{CALL_ID}[ARGS]", tail=""
)
MISTRAL_LIST = CallSyntax(("[TOOL_CALLS]",), "[TOOL_CALLS]", "[", after="]", separator=", ")
LLAMA_FUNCTION = CallSyntax(("<function=",), "<function=", head=f"{NAME}>", tail="</function>")
LLAMA_JSON = CallSyntax(('"parameters": ',), "", head=f'{{"name": "{NAME}", "parameters": ', separator="; ")
PHI = CallSyntax(("<|tool|>",), "<|tool_call|>", "[", after="]<|/tool_call|>", separator=", ")
PHI_FUNCTOOLS = CallSyntax(("functools[",), "functools[", after="]", separator=", ")
GEMMA = CallSyntax(
    ("<|tool_call>",),
    "<|tool_call>",
    head=f"call:{NAME}",
    arguments="gemma",
    tail="",
    after="<tool_call|>",
    end_tags=("<|tool_response>", "<eos>"),  # after its calls, the model opens the first result
)
# A call is a message of its own, which harmony.py reads. The recipient comes after the channel or before it.
HARMONY = CallSyntax(
    ("<|start|>", "<|channel|>", "<|message|>"),
    "",
    head=f"<|channel|>commentary to=functions.{NAME} <|constrain|>json<|message|>",
    tail="",
    other_heads=(
        f"<|channel|>commentary to=functions.{NAME} json<|message|>",
        f"<|channel|>commentary to=functions.{NAME}<|message|>",
        f" to=functions.{NAME}<|channel|>commentary <|constrain|>json<|message|>",
        f" to=functions.{NAME}<|channel|>commentary json<|message|>",
    ),
    end_tags=("<|return|>", "<|call|>"),
)

# The syntaxes of calls within an answer. The first that fits a template is its model's.
SYNTAXES = (
    *(GEMMA, QWEN_XML, HERMES, MISTRAL_WITH_IDS, MISTRAL, MISTRAL_LIST),
    *(PHI_FUNCTOOLS, PHI, LLAMA_FUNCTION, LLAMA_JSON),
)


def syntax_of(template: str, shows_tools: bool) -> CallSyntax:
    """Return the syntax that a chat template teaches. One that knows nothing of tools gets Hermes'."""
    taught = next((each for each in SYNTAXES if each.is_taught_by(template)), BARE_JSON)
    return taught if taught.opener or shows_tools else HERMES
