"""Reading the tool calls that a model writes.

Every syntax is read whatever the model, because fine-tunes do not keep to their templates. To add one, write a method
of `_Reader` and enter it in `_READERS` under the tag that opens it. Its calls are streamed once call_stream.py can
follow it too.
"""

import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from treespec.core.outputs import ToolCall
from treespec.text.call_syntax import CALL_TAGS, HERMES, NAME, CallSyntax
from treespec.text.gemma_arguments import read_gemma_value
from treespec.text.python_calls import python_calls_as_json
from treespec.text.tags import Tags
from treespec.text.xml_arguments import is_plain_text, read_value, schemas_of
from treespec.utils.json_limits import check_nesting

Tool = Mapping[str, Any]  # a function: its name, and perhaps its parameters
_Call = tuple[str, Any]  # a name and arguments, as they were written

MALFORMED = (AttributeError, KeyError, RecursionError, TypeError, ValueError)
_FENCES = ("```json", "```tool_code", "```tool_call", "```")
LONGEST_ATOM = 12  # an error this near the end of JSON may be only an unfinished literal or escape
_SPACE = re.compile(r"\s*")
TOOL_NAME = re.compile(r"[\w.-]+", re.ASCII)
# Gemma 4 may invent namespaces before a name, as in google:mcp:search.
GEMMA_NAME = re.compile(r"(?:[\w.-]++:)*+([\w.-]++)(?=\s*\{)", re.ASCII)
XML_KEY = re.compile(r"([^>\n]+)>\n?")
# A value may contain the closing tag, so that ends it only where the call goes on.
XML_VALUE_END = re.compile(r"\n?</parameter>(?=\s*(?:<parameter=|</function>))")
LENIENT_JSON = json.JSONDecoder(strict=False)  # models write real line breaks in strings


class Piece(NamedTuple):
    """A stretch of a reply: either some calls with their markup, or other text."""

    text: str
    calls: Sequence[ToolCall] = ()


def new_call_id() -> str:
    """Return an id of nine characters, as Mistral's templates want."""
    return secrets.token_hex(5)[:9]


class CallParser:
    """Reads the calls of one reply. It takes text in which tags are marked, as `Tags` describes."""

    def __init__(
        self,
        tools: Sequence[Tool],
        tags: Tags,
        syntax: CallSyntax = HERMES,
        is_valid: Callable[[ToolCall], bool] | None = None,
        is_enforced: bool = False,
    ) -> None:
        """`is_valid` checks each call, unless it is in the model's own `syntax` and that `is_enforced` by a grammar."""
        self.tools = {tool["name"]: tool for tool in tools}
        self.tags, self.syntax, self._is_valid, self._is_enforced = tags, syntax, is_valid, is_enforced
        self._tag_of = {tags.mark(tag): tag for tag in _READERS}
        self.opening_tags, self.openers = tuple(_READERS), tuple(self._tag_of)  # as spelled, and as marked
        self._opener = re.compile("|".join(map(re.escape, self.openers)))

    def may_be_untagged(self, answer: str) -> bool | None:
        """Tell whether an answer that begins like this may be a call without tags. None means that it is too short."""
        text, starts = "".join(answer[:400].split()), ["{", "[{", *(f"[{name}(" for name in self.tools)]
        starts += ["```{", "```[", *_FENCES[:-1]]
        if text.startswith(tuple(starts)):
            return True
        return None if any(start.startswith(text) for start in starts) else False

    def read_untagged(self, text: str, is_whole_reply: bool = False) -> list[ToolCall]:
        """Return the calls of an answer that consists of nothing else: JSON or Python, perhaps in a code fence."""
        body = text.strip()
        if fence := next((fence for fence in _FENCES if body.startswith(fence) and body.endswith("```")), None):
            body = body[len(fence) : -3]
        with suppress(*MALFORMED):
            reader = _Reader(body, 0, self.tags, self.tools)
            calls = reader.json_or_python()
            if not body[reader.at :].strip():
                is_own = not self.syntax.opener and text.startswith(self.syntax.head.partition(NAME)[0])
                return self._check(calls, self._is_enforced and is_own and is_whole_reply)
        return []

    def start_of_answer(self, text: str, is_untagged: bool) -> int | None:
        """Return from where on the text of an unfinished reply is certainly no call, or None if it is too early."""
        if not is_untagged:
            *before, last = self.read_tagged(text)
            rest = last.text.strip()
            may_go_on = any(self.tags.mark(tag).startswith(rest) for tag in (*CALL_TAGS, *_READERS))
            return None if not before or may_go_on or rest[0] in "{;," else len(text) - len(last.text)
        start = len(text) - len(text.lstrip())
        if text.startswith("```", start):
            if (end := text.find("\n```", start)) < 0:
                return None
            end += len("\n```")
        elif text[start + 1 :].lstrip()[:1].isalpha() and text[start] == "[":
            end = max((found.end() for found in re.finditer(r"\)\s*\]", text)), default=0)
            return end if self.read_untagged(text[:end]) else None
        else:
            try:
                end = LENIENT_JSON.raw_decode(text, start)[1]
            except (RecursionError, ValueError) as error:  # it is no JSON, unless the fault is that it is unfinished
                is_early = getattr(error, "pos", 0) < len(text.rstrip()) - LONGEST_ATOM
                return 0 if is_early and not str(error).startswith("Unterminated") else None
        return end if self.read_untagged(text[:end]) else 0

    def read_tagged(self, text: str) -> list[Piece]:
        """Split text into calls and the rest. If a call is malformed or unknown, all of it stays text."""
        pieces, start, at = [], 0, 0
        while found := self._opener.search(text, at):
            tag, at = self._tag_of[found[0]], found.end()
            reader = _Reader(text, at, self.tags, self.tools)
            try:
                calls = self._check(_READERS[tag](reader), is_enforced=self._is_enforced and tag == self.syntax.opener)
            except MALFORMED:
                if tag in (self.syntax.opener, "<tool_call>"):
                    return [Piece(text)]
                continue  # the tag of another model is more likely to be mere text
            pieces += [Piece(text[start : found.start()]), Piece(text[found.start() : reader.at], calls)]
            start = at = reader.at
        return [*pieces, Piece(text[start:])]

    def check_call(self, name: str, arguments: str, opener: str) -> ToolCall:
        """Return the call that was written after this tag, or raise one of `MALFORMED` if it is not valid."""
        return self._check([(name, arguments)], self._is_enforced and opener == self.syntax.opener != "")[0]

    def read_call(self, name: str, arguments: str) -> ToolCall:
        """Return the call that a message of its own makes, or raise one of `MALFORMED` if it is not valid."""
        return self._check([(name, arguments)], self._is_enforced)[0]

    def _check(self, written: list[_Call], is_enforced: bool) -> list[ToolCall]:
        calls = []
        for name, arguments in written:
            arguments = LENIENT_JSON.decode(arguments or "{}") if isinstance(arguments, str) else arguments
            check_nesting(arguments)
            # Python's parser accepts NaN and lone surrogates, which no client could be sent. This raises for them.
            json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()
            calls.append(ToolCall(new_call_id(), self.tools[name]["name"], {**arguments}))
        if not calls or not (is_enforced or self._is_valid is None or all(map(self._is_valid, calls))):
            raise ValueError
        return calls


class _Reader:
    """Reads from the position `at`, and moves it on. Its methods raise one of `MALFORMED` at what they cannot read."""

    def __init__(self, text: str, at: int, tags: Tags, tools: Mapping[str, Tool]) -> None:
        self.text, self.at, self._tags, self._tools = text, at, tags, tools

    def hermes_or_qwen(self) -> list[_Call]:
        """Read what follows `<tool_call>`. The closing tag may be missing."""
        calls = []
        while self._take("<function="):
            calls += self.function()
        calls = calls or self.json_calls()
        self._take("</tool_call>")
        return calls

    def function(self) -> list[_Call]:
        """Read what follows `<function=`: Llama's JSON arguments, or Qwen's parameters."""
        name = self._match(TOOL_NAME)[0]
        self._expect(">")
        arguments = self._json() if self._sees("{") else {}
        while self._take("<parameter="):
            key, start = self._tags.spell(self._match(XML_KEY)[1]), self.at
            parameters, search_from = self._tools[name].get("parameters") or {}, start
            if not is_plain_text(schemas_of(key, parameters)):
                with suppress(ValueError):  # a string within JSON may spell the closing tags
                    search_from = LENIENT_JSON.raw_decode(self.text, start)[1]
            if not (end := XML_VALUE_END.search(self.text, search_from)):
                raise ValueError
            value, self.at = self._tags.spell(self.text[start : end.start()]), end.end()
            arguments[key] = read_value(value, schemas_of(key, parameters))
        self._expect("</function>")
        self._take("</tool_call>")  # Qwen3-Coder sometimes omits the opening tag alone
        return [(name, arguments)]

    def mistral(self) -> list[_Call]:
        """Read what follows `[TOOL_CALLS]`: a list of calls, or in newer models one name and its arguments."""
        if self._sees("[", "{"):
            return self.json_calls()
        name = self._match(TOOL_NAME)[0]
        if self._take("[CALL_ID]"):
            self._match(TOOL_NAME)
        self._take("[ARGS]")
        return [(name, self._json())]

    def gemma(self) -> list[_Call]:
        """Read what follows `<|tool_call>`. The closing tag may be missing."""
        self._expect("call:")
        name = self._match(GEMMA_NAME)[1]
        arguments, self.at = read_gemma_value(self.text, self.at, self._tags)
        self._take("<tool_call|>")
        return [(name, arguments)]

    def phi(self) -> list[_Call]:
        calls = self.json_calls()
        self._take("<|/tool_call|>")
        return calls

    def functools(self) -> list[_Call]:
        self.at -= 1  # the tag ends with the list's bracket
        return self.json_calls()

    def json_or_python(self) -> list[_Call]:
        """Read JSON calls, or else Python's, which run to the end of the text."""
        start = self.at
        with suppress(ValueError):
            return self.json_calls()
        self.at = len(self.text)
        return list(map(_unpack, LENIENT_JSON.decode(python_calls_as_json(self._tags.spell(self.text[start:])))))

    def json_calls(self) -> list[_Call]:
        """Read JSON objects or lists of them, with semicolons, commas or only white space between."""
        objects = []
        while True:
            objects += found if isinstance(found := self._json(), list) else [found]
            end = self.at
            if not self._take(";"):
                self._take(",")
            if not self._sees("{"):
                if self._after_space() < len(self.text):  # the punctuation belongs to the text that follows
                    self.at = end
                return list(map(_unpack, objects))

    def _json(self) -> Any:
        """Read one value. It ends where its JSON does: searching for a tag would not do, as a string may hold one."""
        start = self._after_space()
        _, self.at = LENIENT_JSON.raw_decode(self.text, start)
        return LENIENT_JSON.decode(self._tags.spell(self.text[start : self.at]))

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str]:
        if not (found := pattern.match(self.text, self._after_space())):
            raise ValueError
        self.at = found.end()
        return found

    def _expect(self, tag: str) -> None:
        if not self._take(tag):
            raise ValueError

    def _take(self, tag: str) -> bool:
        """Move past a tag and the white space before it, if it comes next."""
        if is_next := self._sees(tag):
            self.at = self._after_space() + len(self._tags.mark(tag))
        return is_next

    def _sees(self, *tags: str) -> bool:
        return self.text.startswith(tuple(map(self._tags.mark, tags)), self._after_space())

    def _after_space(self) -> int:
        space = _SPACE.match(self.text, self.at)
        assert space
        return space.end()


def _unpack(written: Any) -> _Call:
    """Return the name and the arguments of a call that is a JSON object."""
    if isinstance(written.get("function"), dict):  # as in OpenAI's API
        written = written["function"]
    if written.keys() == {"name"}:
        return written["name"], {}
    return written["name"], written.get("arguments", written.get("parameters"))


_READERS: dict[str, Callable[[_Reader], list[_Call]]] = {
    "<tool_call>": _Reader.hermes_or_qwen,
    "<function=": _Reader.function,
    "[TOOL_CALLS]": _Reader.mistral,
    "<|python_tag|>": _Reader.json_or_python,
    "<|tool_call|>": _Reader.phi,
    "functools[": _Reader.functools,
    "<|tool_call>": _Reader.gemma,
}
