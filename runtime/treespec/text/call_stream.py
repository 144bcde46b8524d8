"""Reporting tool calls while they are written: first the name, then the arguments as pieces of JSON.

call_parser.py decides what the calls are, once the reply has ended. This module runs ahead of it through the usual
syntaxes, and stops at anything else. The calls that it has not reached are then reported whole at the end.

What has been reported cannot be taken back, so a call's closing brace waits until the call has passed every check. The
arguments of one that is cut off or proves invalid therefore never become valid JSON.
"""

import json
import re
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from treespec.core.outputs import CallDelta, ToolCall
from treespec.text.call_parser import (
    GEMMA_NAME,
    LENIENT_JSON,
    LONGEST_ATOM,
    MALFORMED,
    TOOL_NAME,
    XML_KEY,
    XML_VALUE_END,
    CallParser,
    new_call_id,
)
from treespec.text.call_syntax import GEMMA
from treespec.text.gemma_arguments import BARE_KEY
from treespec.text.tags import GEMMA_QUOTE
from treespec.text.xml_arguments import Schema, is_plain_text, read_value, schemas_of
from treespec.utils.json_limits import MAX_DEPTH

T = TypeVar("T")
_Reading = Generator[None, None, T]  # it yields whenever it needs more text

_SPACE = re.compile(r"\s*")
_JSON_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([\w.-]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)
_BARE_KEY = re.compile(rf"({BARE_KEY.pattern})\s*(?=:)")
_ATOM = re.compile(r"[\w.+-]+")
# The whole characters of a JSON string. An escaped surrogate counts only together with its partner.
_CHARACTERS = re.compile(
    r'(?:[^"\\]|\\["\\/bfnrt]|\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})|\\u(?i:(?!d[89a-f])[0-9a-f]{4}))*+'
)
# An end of the text that `XML_VALUE_END` may yet match.
_XML_VALUE_MAY_END = re.compile(r"\n?(?:</parameter>\s*)?(?:<[/a-z]{0,10})?\Z")


@dataclass
class _Begun:
    """A call whose name has been reported."""

    id: str
    name: str
    pieces: list[str] = field(default_factory=list)  # of its arguments, as far as they have been reported
    is_read: bool = False  # whether its arguments lack only the closing brace
    call: ToolCall | None = None  # once it is complete


class CallStream:
    """Follows the calls of one reply. Each piece of text is read on from where the last one ended."""

    def __init__(self, parser: CallParser) -> None:
        self._parser, self._tags = parser, parser.tags
        self._text, self._at, self._opener = "", 0, ""
        self._reading: _Reading[None] | None = None
        self._begun: list[_Begun] = []
        self._reported: dict[int, int] = {}  # for each call that has news, how many of its pieces are old

    def follow(self, text: str, is_untagged: bool) -> None:
        """Read on. `text` runs from where the first call may begin, and extends the text that was given before."""
        self._read_on(text, self._calls(is_untagged))

    def follow_arguments(self, name: str, text: str) -> None:
        """Read on in the JSON arguments of the reply's first call, whose name is known already."""
        self._read_on(text, self._named_call(name))

    def _read_on(self, text: str, first_reading: _Reading[None]) -> None:
        self._text, self._reading = text, self._reading or first_reading
        try:
            next(self._reading, None)
        except MALFORMED:
            self._reading.close()

    def finish(self, calls: Sequence[ToolCall]) -> list[ToolCall]:
        """Report what is still missing of the reply's calls. Return them with the ids that they were reported under."""
        if self._reading:
            self._reading.close()
        settled = []
        complete = [begun.call for begun in self._begun if begun.call]
        for call in calls:
            same = next((each for each in complete if replace(call, id=each.id) == each), None)
            if same:
                complete.remove(same)
            settled.append(same or self._report_rest(call))
        return settled

    def take_deltas(self) -> list[CallDelta]:
        """Return the news since this was last called, in one delta for each call."""
        news, self._reported = [(at, self._begun[at], old) for at, old in self._reported.items()], {}
        return [CallDelta(at, each.id, each.name, "".join(each.pieces[old:]), each.call) for at, each, old in news]

    def _report_rest(self, call: ToolCall) -> ToolCall:
        text = _as_json(call.arguments)
        if self._begun and not (last := self._begun[-1]).call and last.name == call.name:
            sent = "".join(last.pieces)
            if last.is_read and json.loads(sent + "}") == call.arguments:  # the texts differ if a key is repeated
                return self._complete(call, "}")
            if text.startswith(sent):
                return self._complete(call, text[len(sent) :])
        self._begin(call.name)
        return self._complete(call, text[1:])

    def _begin(self, name: str) -> None:
        self._begun.append(_Begun(new_call_id(), self._parser.tools[name]["name"]))
        self._report("{")  # at once, since some clients take empty arguments for an empty object

    def _report(self, piece: str) -> None:
        pieces = self._begun[-1].pieces
        self._reported.setdefault(len(self._begun) - 1, len(pieces))
        pieces.append(piece)

    def _complete(self, call: ToolCall, rest: str) -> ToolCall:
        self._report(rest)
        self._begun[-1].call = call = replace(call, id=self._begun[-1].id)
        return call

    def _check_and_complete(self) -> None:
        last = self._begun[-1]
        self._complete(self._parser.check_call(last.name, "".join(last.pieces) + "}", self._opener), "}")

    # The rest reads the text. Each method raises one of `MALFORMED`, or waits for ever, at what it cannot read.

    def _calls(self, is_untagged: bool) -> _Reading[None]:
        if is_untagged:
            if not self._parser.syntax.opener:  # from other models, such text is more likely to be an answer
                yield from self._json_calls()
            return
        while opener := (yield from self._take(*self._parser.opening_tags)):
            self._opener = opener
            if opener == "<function=" or (opener == "<tool_call>" and (yield from self._take("<function="))):
                yield from self._function()
            elif opener == "[TOOL_CALLS]" and (yield from self._peek()) not in "[{":
                yield from self._mistral()
            elif opener == GEMMA.opener:
                yield from self._expect("call:")
                yield from self._named_call((yield from self._match(GEMMA_NAME))[1])
                self._check_and_complete()
            else:
                self._at -= opener == "functools["  # the tag ends with the list's bracket
                yield from self._json_calls()
            yield from self._take("</tool_call>", "<|/tool_call|>", GEMMA.after)

    def _json_calls(self) -> _Reading[None]:
        is_list = yield from self._take("[")
        while (yield from self._peek()) == "{":
            name = (yield from self._match(_JSON_HEAD))[1]
            if self._begun and not self._begun[-1].call:
                self._check_and_complete()
            self._begin(name)
            yield from self._json_arguments()
            yield from self._expect("}")
            if self._opener:  # without a tag it is a call only if no other text follows, so it waits
                self._check_and_complete()
            yield from self._take(",", ";")
        if is_list:
            yield from self._expect("]")

    def _mistral(self) -> _Reading[None]:
        name = (yield from self._match(TOOL_NAME))[0]
        if (yield from self._take("[CALL_ID]")):
            yield from self._match(TOOL_NAME)
        yield from self._take("[ARGS]")
        yield from self._named_call(name)
        self._check_and_complete()

    def _named_call(self, name: str) -> _Reading[None]:
        self._begin(name)
        yield from self._json_arguments()

    def _function(self) -> _Reading[None]:
        name = (yield from self._match(TOOL_NAME))[0]
        yield from self._expect(">")
        self._begin(name)
        if (yield from self._peek()) == "{":
            yield from self._json_arguments()
        else:
            yield from self._xml_arguments(self._parser.tools[name].get("parameters") or {})
        yield from self._expect("</function>")
        self._check_and_complete()

    def _xml_arguments(self, parameters: Schema) -> _Reading[None]:
        separator = ""
        while (yield from self._take("<parameter=")):
            key = self._tags.spell((yield from self._match(XML_KEY))[1])
            self._report(f"{separator}{_as_json(key)}: ")
            yield from self._xml_value(schemas_of(key, parameters))
            separator = ", "
        self._begun[-1].is_read = True

    def _xml_value(self, schemas: list[Schema]) -> _Reading[None]:
        """Report plain text as it comes. Any other value has its type only once it is whole."""
        start = sent = certain = self._at  # the value has been reported up to `sent`, and goes on to `certain` at least
        is_text = is_plain_text(schemas)
        while not (end := XML_VALUE_END.search(self._text, certain)):
            may_end = _XML_VALUE_MAY_END.search(self._text, certain)
            assert may_end
            certain = may_end.start()
            if is_text and certain > max(sent, start + len("null")):
                self._report('"' * (sent == start) + _as_json(self._tags.spell(self._text[sent:certain]))[1:-1])
                sent = certain
            yield
        rest, self._at = self._tags.spell(self._text[sent : end.start()]), end.end()
        if not is_text and rest.startswith(("[", "{", '"')):
            LENIENT_JSON.decode(rest)  # this raises if the closing tags were only spelled in one of its strings
        self._report(_as_json(read_value(rest, schemas)) if sent == start else _as_json(rest)[1:])

    def _json_arguments(self) -> _Reading[None]:
        yield from self._expect("{")
        yield from self._json_members("}", 1)
        self._begun[-1].is_read = True

    def _json_members(self, closing: str, depth: int) -> _Reading[None]:
        """Report what is between the brackets of an object or a list, as `json.dumps` would write it."""
        if depth > MAX_DEPTH:
            raise ValueError
        if (yield from self._take(closing)):
            return
        while True:
            if closing == "}":
                yield from self._key()
                yield from self._expect(":")
                self._report(": ")
            yield from self._json_value(depth)
            if (yield from self._expect(",", closing)) == closing:
                return
            self._report(", ")

    def _key(self) -> _Reading[None]:
        if (yield from self._take('"')):
            yield from self._json_string()
        elif self._opener != GEMMA.opener:
            raise ValueError
        elif not (yield from self._gemma_string()):
            self._report(_as_json(self._tags.spell((yield from self._match(_BARE_KEY))[1])))

    def _gemma_string(self) -> _Reading[bool]:
        """Report a string between Gemma's quotes, and tell whether one came next."""
        if self._opener != GEMMA.opener or not (yield from self._take(GEMMA_QUOTE)):
            return False
        self._report('"')
        quote = self._tags.mark(GEMMA_QUOTE)
        while True:
            end = self._text.find(quote, self._at)
            certain = max(len(self._text) - len(quote) + 1, self._at) if end < 0 else end
            if certain > self._at:
                self._report(_as_json(self._tags.spell(self._text[self._at : certain]))[1:-1])
            self._at = certain if end < 0 else end + len(quote)
            if end >= 0:
                self._report('"')
                return True
            yield

    def _json_value(self, depth: int) -> _Reading[None]:
        if (yield from self._gemma_string()):
            return
        match (yield from self._take('"', "{", "[")):
            case None:
                self._report(_as_json(json.loads((yield from self._match(_ATOM))[0])))
            case '"':
                yield from self._json_string()
            case opening:
                closing = "}" if opening == "{" else "]"
                self._report(opening)
                yield from self._json_members(closing, depth + 1)
                self._report(closing)

    def _json_string(self) -> _Reading[None]:
        self._report('"')
        while True:
            if text := self._skip(_CHARACTERS):
                self._report(_as_json(LENIENT_JSON.decode(f'"{self._tags.spell(text)}"'))[1:-1])
            if self._text.startswith('"', self._at):
                self._at += 1
                return self._report('"')
            if len(self._text) - self._at > LONGEST_ATOM:
                raise ValueError
            yield

    def _match(self, pattern: re.Pattern[str]) -> _Reading[re.Match[str]]:
        """Move past a match, once a further character shows that it is whole."""
        yield from self._peek()
        while not (found := pattern.match(self._text, self._at)) or found.end() == len(self._text):
            yield
        self._at = found.end()
        return found

    def _expect(self, *tags: str) -> _Reading[str]:
        if not (tag := (yield from self._take(*tags))):
            raise ValueError
        return tag

    def _take(self, *tags: str) -> _Reading[str | None]:
        """Move past whichever of the tags comes next, if any, and return it."""
        yield from self._peek()
        for tag in tags:
            mark = self._tags.mark(tag)
            while (seen := self._text[self._at : self._at + len(mark)]) != mark and mark.startswith(seen):
                yield
            if seen == mark:
                self._at += len(mark)
                return tag
        return None

    def _peek(self) -> _Reading[str]:
        """Move past white space, and return the character after it."""
        self._skip(_SPACE)
        while self._at == len(self._text):
            yield
            self._skip(_SPACE)
        return self._text[self._at]

    def _skip(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self._text, self._at)
        assert found  # the pattern matches the empty text too
        self._at = found.end()
        return found[0]


def _as_json(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    text.encode()  # this raises for a lone surrogate, which no client could be sent
    return text
