"""Writing the Lark grammar of a tool call in a model's own syntax."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from treespec.errors import InvalidRequestError
from treespec.sampling.gemma_grammar import GemmaGrammar
from treespec.sampling.json_schema import check_schema_limits, enforceable_schema, json_rule
from treespec.text import harmony
from treespec.text.call_parser import Tool
from treespec.text.call_syntax import CALL_ID, CALL_TAGS, NAME, CallSyntax
from treespec.text.tags import CHANNEL_TAGS, GEMMA_QUOTE, HARMONY_THINKING
from treespec.text.xml_arguments import (
    Schema,
    alternatives,
    follow_references,
    is_plain_text,
    listed_values,
    type_names,
)

_PIECES = re.compile(f"({'|'.join(map(re.escape, (*CALL_TAGS, *CHANNEL_TAGS[HARMONY_THINKING], CALL_ID)))})")
_ANY_TEXT = "/(?s:.*)/"
_VALUE_END = json.dumps("\n</parameter>\n")
_NO_CLOSING_TAG = r"~/(?s:.*)<\/parameter>(?s:.*)/"
# XML has no object to put these on, since each argument stands alone.
_WHOLE_OBJECT_KEYWORDS = {"$ref", "allOf", "anyOf", "oneOf", "not", "if", "enum", "const", "patternProperties"}
_WHOLE_OBJECT_KEYWORDS |= {"minProperties", "maxProperties", "dependentRequired", "dependentSchemas", "propertyNames"}
_MAX_COPIED_CHARACTERS = 2 << 20
_MAX_TEXT_LENGTH = 1 << 20  # an argument's `maxLength` is lowered to this


class CallGrammar:
    """Collects the rules for one request's tools. `unenforced` lists the schemas' keywords that had to be ignored."""

    def __init__(self, syntax: CallSyntax, tag_ids: Mapping[str, int], strict: bool | None) -> None:
        """`strict` is for the tools that do not set their own."""
        self.rules: dict[str, str] = {}
        self.unenforced: set[str] = set()
        self._syntax, self._tag_ids, self._strict = syntax, tag_ids, strict
        self._copied_characters = 0

    def one_call(self, tools: Sequence[Tool]) -> str:
        """Return the rule of a reply that is one call, with arguments that fit the tool's schema."""
        self._add_calls(tools, enforces_all=True)
        syntax = self._syntax
        return f"{self.literal(syntax.opener + syntax.before)} call {self.literal(syntax.after)}"

    def any_reply(self, tools: Sequence[Tool], other_special_ids: Sequence[int]) -> str:
        """Return the rule of a reply that is free text, but in which a call of a strict tool must fit its schema."""
        self._add_calls(tools, enforces_all=False)
        syntax = self._syntax
        more = "" if syntax.separator is None else f"({self.literal(syntax.separator)} call)*"
        if not syntax.opener:
            start = _regex_escape(syntax.head.partition(NAME)[0])
            self.rules["TEXT"] = f"{_ANY_TEXT} & ~/{start}(?s:.*)/"
            return f"call {more} | TEXT {self._after_special(other_special_ids, _ANY_TEXT)}"
        block = f"{self.literal(syntax.before)} call {more} {self.literal(syntax.after)}"
        if syntax.opener in self._tag_ids:
            self.rules["text"] = f"{_ANY_TEXT} {self._after_special(other_special_ids, _ANY_TEXT)}"
            return f"text ({self.literal(syntax.opener)} {block} text)*"
        self.rules["opener[lazy]"] = f"{_ANY_TEXT} {json.dumps(syntax.opener)}"
        special = f"| {_ANY_TEXT} {_token_set(other_special_ids)}" if other_special_ids else ""
        return f"(opener {block} {special})* {_ANY_TEXT}"

    def any_messages(self, tools: Sequence[Tool], is_answering: bool) -> str:
        """Return the same as `any_reply` for harmony. `is_answering` says that the reply begins within a message."""
        self._add_calls(tools, enforces_all=False)
        headers = " | ".join(self.literal(harmony.CHANNEL + name + harmony.MESSAGE) for name in harmony.CHANNELS)
        self.rules["messages"] = f"call | ({headers}) body"
        self.rules["body"] = f"{_ANY_TEXT} ({self.literal(harmony.NEXT_MESSAGE)} messages)?"
        return "body" if is_answering else "messages"

    def _after_special(self, special_ids: Sequence[int], text: str) -> str:
        """Return the rule for further text with special tokens in it, which no regex matches."""
        return f"({_token_set(special_ids)} {text})*" if special_ids else ""

    def _add_calls(self, tools: Sequence[Tool], enforces_all: bool) -> None:
        schemas = [
            arguments_schema(tool) if enforces_all or tool.get("strict") is True else {"type": "object"}
            for tool in tools
        ]
        check_schema_limits(schemas)
        write_arguments = {"json": self._json, "xml": self._xml, "gemma": self._gemma}[self._syntax.arguments]
        heads = (self._syntax.head, *self._syntax.other_heads)
        for index, (tool, schema) in enumerate(zip(tools, schemas, strict=True)):
            strict = self._strict
            if tool.get("strict") is True:  # where the call is optional, what pydantic and zod write gets a warning
                strict = True if enforces_all else strict or None
            try:
                arguments = write_arguments(schema, strict)
            except InvalidRequestError as error:
                raise InvalidRequestError(f"In the tool {tool['name']}: {error}") from None
            head = " | ".join(self.literal(each.replace(NAME, tool["name"])) for each in heads)
            self.rules[f"call{index}"] = f"({head}) {arguments} {self.literal(self._syntax.tail)}"
        self.rules["call"] = " | ".join(f"call{index}" for index in range(len(tools)))

    def _json(self, schema: Schema, strict: bool | None) -> str:
        enforced, unenforced = enforceable_schema(schema, strict)
        self.unenforced.update(unenforced)
        return json_rule(enforced)

    def _gemma(self, parameters: Schema, strict: bool | None) -> str:
        if GEMMA_QUOTE not in self._tag_ids:  # the lexer could not find the end of a string
            return self._json(parameters, strict)
        root, unenforced = enforceable_schema(parameters, strict)
        self.unenforced.update(unenforced)
        quote = self._tag_ids[GEMMA_QUOTE]
        return GemmaGrammar(root, self.rules, quote, lambda part: json_rule(self._as_document(part, root))).write()

    def _xml(self, parameters: Schema, strict: bool | None) -> str:
        """Return the rule of the `<parameter=...>` elements, in the schema's order."""
        self.unenforced.update(enforceable_schema(parameters, strict)[1])  # this refuses what cannot be enforced
        root = follow_references(parameters, parameters)
        if (ignored := root.keys() & _WHOLE_OBJECT_KEYWORDS) and strict is not False:
            raise InvalidRequestError(
                f"This model writes its arguments one by one, so {min(ignored)} cannot be enforced on all of them "
                "together. Move it into a property."
            )
        self.unenforced |= ignored
        others, required = root.get("additionalProperties", True), root.get("required") or []
        listed = dict(root.get("properties") or {})
        listed |= {key: others for key in required if key not in listed}
        if not listed and others is not False:
            value = self._xml_value(others, parameters, strict)
            return f'("<parameter=" /[^<>\\s]+/ ">\\n" {value})*'
        if unfit := [key for key in listed if not key or key != key.lstrip() or ">" in key or "\n" in key]:
            raise InvalidRequestError(f"This model cannot write an argument named {unfit[0]!r:.60}. Rename it.")
        return " ".join(
            f"({json.dumps(f'<parameter={key}>{chr(10)}')} {self._xml_value(schema, parameters, strict)})"
            + "?" * (key not in required)
            for key, schema in listed.items()
            if schema is not False
        )

    def _xml_value(self, schema: object, parameters: Schema, strict: bool | None) -> str:
        """Return the rule of one argument's value and closing tag."""
        schema = schema if isinstance(schema, Mapping) else {}
        options = alternatives(schema, parameters)
        if not schema or is_plain_text(options):
            texts = " | ".join(filter(None, map(_text_pattern, options if schema else [{"type": "string"}])))
            # One terminal with the closing tag, since llguidance's lexer never gives back what it has read.
            self.rules[name := f"VALUE{len(self.rules)}"] = f"(({texts}) & {_NO_CLOSING_TAG}) {_VALUE_END}"
            return name
        if schema.get("type") == "boolean" and schema.keys() <= {"type", "title", "description", "default"}:
            return f'("true" | "false" | "True" | "False") {_VALUE_END}'  # Qwen3.5's template teaches Python's spelling
        return f"{self._json(self._as_document(schema, parameters), strict)} {_VALUE_END}"

    def _as_document(self, schema: Schema, parameters: Schema) -> Schema:
        """Return a part of a tool's schema as a schema of its own, with the targets of its references."""
        if '"$ref"' in json.dumps(schema):
            schema = {**_move_references(schema), "$defs": {"tool": _move_references(parameters)}}
            self._copied_characters += len(json.dumps(schema))
            if self._copied_characters > _MAX_COPIED_CHARACTERS:
                raise InvalidRequestError("Too many arguments have a $ref into a large schema. Simplify the tools.")
        return schema

    def literal(self, text: str) -> str:
        """Write text in Lark. A tag that is a token is matched by its id."""
        pieces, plain = [], ""
        for piece in _PIECES.split(text):
            if piece == CALL_ID or piece in self._tag_ids:
                pieces += [json.dumps(plain)] * bool(plain)
                pieces.append("/[A-Za-z0-9]{9}/" if piece == CALL_ID else f"<[{self._tag_ids[piece]}]>")
                plain = ""
            else:
                plain += piece
        return " ".join(pieces + [json.dumps(plain)] * bool(plain))


def arguments_schema(tool: Tool) -> dict[str, Any]:
    """Return the schema of a call's arguments. It admits only the listed ones, unless the tool says otherwise."""
    parameters = tool.get("parameters") or {}
    is_closed = "properties" in parameters or not parameters
    return {"type": "object", **({"additionalProperties": False} if is_closed else {}), **parameters}


def _text_pattern(schema: Schema) -> str:
    """Return the terminal of a string without quotes, or of null."""
    names = type_names(schema)
    shortest, longest = int(schema.get("minLength", 0)), schema.get("maxLength")
    longest = None if longest is None else min(int(longest), _MAX_TEXT_LENGTH)
    if "const" in schema or "enum" in schema:
        lengths = range(shortest, (_MAX_TEXT_LENGTH if longest is None else longest) + 1)
        values = [value for value in listed_values(schema) if value is None or len(value) in lengths]
        return " | ".join(json.dumps("null" if value is None else value, ensure_ascii=False) for value in values)
    texts = [f"/(?s:.{{{shortest},{'' if longest is None else longest}}})/"] if "string" in names else []
    return " | ".join(texts + ['"null"'] * ("null" in names))


def _move_references(value: Any) -> Any:
    """Point a schema's local references into `#/$defs/tool`."""
    if isinstance(value, Mapping):
        return {
            key: f"#/$defs/tool{each[1:]}"
            if key == "$ref" and isinstance(each, str) and (each == "#" or each.startswith("#/"))
            else _move_references(each)
            for key, each in value.items()
        }
    return list(map(_move_references, value)) if isinstance(value, list) else value


def _token_set(ids: Sequence[int]) -> str:
    return f"<[{','.join(map(str, ids))}]>"


def _regex_escape(text: str) -> str:
    return "".join(f"\\x{ord(character):02x}" for character in text)
