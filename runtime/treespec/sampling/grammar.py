"""Structured output: from a request's schema, regex, grammar or tools to its `Constraint`.

llguidance is imported on first use, so that replies without a format work where it is not installed.
"""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, cached_property
from typing import TYPE_CHECKING, NamedTuple

from tokenizers import Tokenizer

from treespec.core.options import Options
from treespec.core.outputs import ToolCall
from treespec.errors import InvalidRequestError
from treespec.sampling.call_grammar import CallGrammar, arguments_schema
from treespec.sampling.constraint import Constraint
from treespec.sampling.gbnf import gbnf_to_lark
from treespec.sampling.json_schema import check_schema_limits, enforceable_schema, json_rule
from treespec.sampling.matcher import Matcher, compile_matcher, regex_grammar
from treespec.text import harmony
from treespec.text.call_parser import Tool
from treespec.text.call_syntax import CALL_TAGS, HARMONY
from treespec.text.prompts import EncodedPrompt
from treespec.text.tags import CHANNEL_TAGS, markup_ids

if TYPE_CHECKING:
    from llguidance import LLTokenizer


class Format(NamedTuple):
    """What a request's format comes to."""

    constraint: Constraint
    unenforced: list[str]  # the keywords of its schemas that are ignored


class Grammars:
    """Makes the constraints of one model."""

    def __init__(
        self, tokenizer: Tokenizer, token_count: int, end_ids: Sequence[int], thinking_tags: tuple[str, str]
    ) -> None:
        self._tokenizer, self._token_count, self._end_ids = tokenizer, token_count, end_ids
        self._thinking_tags = thinking_tags
        ids = {tag: tokenizer.token_to_id(tag) for tag in (*CALL_TAGS, *CHANNEL_TAGS.get(thinking_tags, ()))}
        self._tag_ids: Mapping[str, int] = {tag: token for tag, token in ids.items() if token is not None}
        self._eos = [token for token in end_ids if token < token_count] or [0]

    def bytes_of(self, token: int) -> bytes:
        """Return a token's UTF-8 bytes, without the byte by which llguidance marks a special token."""
        return self._vocabulary.decode_bytes([token]).removeprefix(b"\xff" * self._vocabulary.is_special_token(token))

    def compile(self, options: Options, prompt: EncodedPrompt) -> Format:
        """Compile the grammar that the options ask for. If they only have strict tools, it holds just their calls."""
        if not self._end_ids:
            raise InvalidRequestError(
                "This model has no end token, so it cannot end a structured reply. Use another model."
            )
        unenforced: set[str] = set()
        if options.regex is not None:
            grammar, subject = regex_grammar(options.regex), "regex"
        elif options.grammar is not None:
            grammar, subject = gbnf_to_lark(options.grammar), "grammar"
        else:
            grammar, unenforced = self._write_lark(options, prompt)
            subject = "tool's schema" if options.schema is None else "schema"
        matcher = compile_matcher(self._literal_vocabulary, grammar, subject)
        return Format(self._constraint(matcher, options, prompt), sorted(unenforced))

    def _constraint(self, matcher: Matcher, options: Options, prompt: EncodedPrompt) -> Constraint:
        """Return the constraint that applies a grammar after any thinking."""
        start, end = map(self._ids_of, self._thinking_tags)
        thinks = options.is_constrained and start and end and (prompt.is_thinking or options.think)
        header = [] if options.may_call else self._ids_of(prompt.before_answer)  # else the grammar has the choice
        if not (thinks and (prompt.is_thinking or not prompt.continues_text or prompt.is_raw)):
            return Constraint(matcher, self._end_ids, self._token_count, header)
        opening, separator = [] if prompt.is_thinking else start, self._ids_of(prompt.after_thinking) + header
        barred = self._ids_of(harmony.START + harmony.CHANNEL) if prompt.syntax is HARMONY else []  # both end a message
        return Constraint(matcher, self._end_ids, self._token_count, opening, end[0], separator, barred)

    def _ids_of(self, markup: str) -> list[int]:
        return markup_ids(markup, self._tokenizer.token_to_id, lambda text: self._literal(text.encode()))

    def call_checker(self, tools: Sequence[Tool], is_compiled: bool) -> Callable[[ToolCall], bool]:
        """Return a test of whether a call fits its tool's schema, if that tool is strict.

        A schema that cannot be enforced is refused here, unless the request's grammar `is_compiled` with the tools.
        """
        written = {tool["name"]: arguments_schema(tool) for tool in tools if tool.get("strict") is True}

        @cache
        def compiled(name: str) -> tuple[Collection[str], Matcher]:
            schema, _ = enforceable_schema(written[name], None)
            matcher = compile_matcher(self._literal_vocabulary, f"start: {json_rule(schema)}", "tool's schema")
            return schema.get("properties", ()), matcher

        def is_valid(call: ToolCall) -> bool:
            if call.name not in written:
                return True
            order, matcher = compiled(call.name)  # the grammar takes properties in the schema's order
            arguments = {key: call.arguments[key] for key in order if key in call.arguments} | call.arguments
            tokens = [*self._literal_vocabulary.tokenize_str(json.dumps(arguments, ensure_ascii=False)), self._eos[0]]
            return matcher.validate_tokens(tokens) == len(tokens)

        if not is_compiled:
            check_schema_limits(list(written.values()))
            for schema in written.values():
                enforceable_schema(schema, None)
        return is_valid

    def _write_lark(self, options: Options, prompt: EncodedPrompt) -> tuple[str, set[str]]:
        """Write the grammar of a reply with calls or JSON, and return it with the keywords that it ignores."""
        calls, tools, choices = CallGrammar(prompt.syntax, self._tag_ids, options.strict), options.callable_tools, []
        if not options.is_constrained:
            excluded = {*self._eos, self._tag_ids.get(prompt.syntax.opener)}
            others = [each for each in self._literal.special_token_ids if each not in excluded]
            is_harmony = prompt.syntax is HARMONY
            choices.append(
                calls.any_messages(tools, not prompt.before_answer) if is_harmony else calls.any_reply(tools, others)
            )
        elif tools:
            choices.append(f"{calls.literal(prompt.before_call)} {calls.one_call(tools)}")
        if options.schema is not None and not options.must_call:
            check_schema_limits([options.schema])
            schema, unenforced = enforceable_schema(options.schema, options.strict)
            calls.unenforced.update(unenforced)
            choices.append(f"{calls.literal(prompt.before_answer * options.may_call)} {json_rule(schema)}")
        rules = {"start": " | ".join(choices), **calls.rules}
        return "\n".join(f"{name}: {rule}" for name, rule in rules.items()), calls.unenforced

    @cached_property
    def _vocabulary(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        size = max(max(self._tokenizer.get_vocab().values()) + 1, self._token_count)
        try:
            return LLTokenizer(self._tokenizer.to_str(), n_vocab=size, eos_token=self._eos)
        except ValueError as error:
            raise InvalidRequestError(
                f"llguidance cannot read this model's tokenizer ({error}). Do without formats and log-probabilities."
            ) from None

    @cached_property
    def _literal(self) -> "_LiteralTokenizer":
        return _LiteralTokenizer(self._vocabulary, self._tag_ids.values())

    @cached_property
    def _literal_vocabulary(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        return LLTokenizer(TokenizerWrapper(self._literal), eos_token=self._eos)


class _LiteralTokenizer:
    """The tokenizer that llguidance uses for forced text. It never turns a special token's spelling into that token."""

    bos_token_id = None

    def __init__(self, vocabulary: "LLTokenizer", tag_ids: Collection[int]) -> None:
        """The tags count as special, so that a grammar's free text can hold one only where it names it."""
        self._vocabulary, self.eos_token_id = vocabulary, vocabulary.eos_token
        self.tokens = [vocabulary.decode_bytes([token]) for token in range(vocabulary.vocab_size)]
        self._special = {*filter(vocabulary.is_special_token, range(vocabulary.vocab_size)), *tag_ids}
        self.special_token_ids = sorted(self._special)

    def __call__(self, text: bytes) -> list[int]:
        tokens = []
        for token in self._vocabulary.tokenize_bytes(text):
            spelling = self.tokens[token].removeprefix(b"\xff")
            is_special = token in self._special and len(spelling) > 1
            tokens += [*self(spelling[:1]), *self(spelling[1:])] if is_special else [token]
        return tokens
