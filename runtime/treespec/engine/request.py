"""Preparing a request: all that is worked out from a prompt and its options before the model runs."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from treespec.backends.ring import find_ring
from treespec.core.boundaries import NO_BOUNDARIES
from treespec.core.options import Options
from treespec.decoding.base import DecodingSequence, SequenceSpec
from treespec.engine.loader import LoadedModel
from treespec.engine.output_processor import OutputProcessor
from treespec.sampling.constraint import Constraint
from treespec.sampling.logit_bias import LogitBias
from treespec.sampling.logprobs import Logprobs
from treespec.sampling.sampler import Sampler
from treespec.text.call_parser import CallParser
from treespec.text.call_syntax import CALL_TAGS, HARMONY
from treespec.text.detokenizer import Detokenizer
from treespec.text.harmony import HarmonyParser
from treespec.text.output_parser import ReasoningAndToolParser, State
from treespec.text.prompts import EncodedPrompt, Prompt
from treespec.text.reply_reader import ReplyReader
from treespec.text.stop_checker import StopChecker
from treespec.text.tags import CHANNEL_TAGS, HARMONY_THINKING, Tags, tags_in


@dataclass(frozen=True)
class Request:
    """A request that has passed every check. It can be run once."""

    prompt_ids: list[int]
    end_ids: Collection[int]
    sequence: DecodingSequence
    output: OutputProcessor
    warnings: list[str]  # each names something that was asked for and will not be done


def prepare_request(loaded: LoadedModel, prompt: Prompt, options: Options) -> Request:
    """Tokenize the prompt, compile any grammar, and set up sampling and output. Bad input is refused here."""
    encoder, tokenizer, text = loaded.encoder, loaded.tokenizer, loaded.bundle.manifest.text
    encoded = encoder.prepare(prompt, options)
    constraint, warnings = None, []
    if options.is_constrained or (_has_strict_tools(options) and not loaded.bundle.manifest.diffusion):
        constraint, unenforced = loaded.grammars.compile(options, encoded)
        if unenforced:
            warnings.append(f"The schema's {', '.join(unenforced)} cannot be enforced, so the reply may not obey it.")
    if options.thinking_budget and encoder.can_think and tokenizer.token_to_id(encoder.thinking_tags[1]) is None:
        warnings.append("The thinking budget is ignored, since no single token ends this model's thinking.")
    if options.reasoning_effort not in (None, "none") and not encoder.reads("reasoning_effort"):
        warnings.append("reasoning_effort only switches thinking on or off, since this model has no levels.")
    if encoded.syntax is HARMONY and encoded.has_thought:  # thinking is off, so the model may not begin anew
        options = replace(options, thinking_budget=0)

    tags = _tags_of(loaded, options, encoded)
    # A special token never becomes text, and a tag is no part of the answer. So as a stop string, each goes by its id.
    end_ids = {*encoder.special_ids(options.stop), *(tags.ids[stop] for stop in options.stop if stop in tags.ids)}
    end_ids |= {*options.stop_token_ids, *(text.end_ids if encoded.is_raw and not constraint else encoder.chat_end_ids)}

    logprobs = None if options.logprobs is None else Logprobs(options.logprobs, loaded.grammars.bytes_of)
    bias = None
    if LogitBias.is_needed(options):
        bias = LogitBias(options, tokenizer, text.token_count, end_ids, encoder.thinking_tags, encoded.is_thinking)
    sampler = Sampler(options, encoded.ids, constraint, logprobs, bias, text.suppressed_ids)

    reader = ReplyReader(
        Detokenizer(tokenizer, encoded.ids if encoded.continues_text else ()),
        tags,
        _new_parser(loaded, options, encoded, tags, constraint),
        StopChecker(options.stop, options.include_stop_str_in_output) if options.stop else None,
        end_ids,
        loaded.decoder.default_max_tokens if options.max_tokens is None else options.max_tokens,
        loaded.backend.capacity - len(encoded.ids),
    )
    manifest = loaded.bundle.manifest
    uses_checkpoints = manifest.shape.linear or find_ring(manifest, loaded.backend.capacity)
    boundaries = encoder.find_boundaries(prompt, encoded, options) if uses_checkpoints else NO_BOUNDARIES
    spec = SequenceSpec(encoded.ids, reader.limit, end_ids, options, sampler, (prompt, encoded), boundaries)
    sequence = loaded.decoder.new_sequence(spec)
    entries = logprobs.entries if logprobs else []
    output = OutputProcessor(reader, sequence.status, entries, len(encoded.ids), loaded.backend.name)
    return Request(encoded.ids, end_ids, sequence, output, warnings)


def _has_strict_tools(options: Options) -> bool:
    return any(tool.get("strict") is True for tool in options.callable_tools)


def _tags_of(loaded: LoadedModel, options: Options, prompt: EncodedPrompt) -> Tags:
    """Return the tags that mean something in this reply. Any other is text, or is dropped if it is a special token."""
    names = tags_in(*loaded.encoder.thinking_tags) * (not prompt.is_raw or options.is_constrained)
    names += CHANNEL_TAGS[HARMONY_THINKING] if prompt.syntax is HARMONY else CALL_TAGS * bool(options.callable_tools)
    return Tags({name: token for name in names if (token := loaded.tokenizer.token_to_id(name)) is not None})


def _new_parser(
    loaded: LoadedModel, options: Options, prompt: EncodedPrompt, tags: Tags, constraint: Constraint | None
) -> ReasoningAndToolParser | HarmonyParser:
    calls = None
    if tools := options.callable_tools:
        is_compiled = constraint is not None and options.may_call
        needs_check = _has_strict_tools(options) and not options.must_call
        is_valid = loaded.grammars.call_checker(tools, is_compiled) if needs_check else None
        # Without an opening tag, an answer that fits the schema could pass for a call.
        is_enforced = is_compiled and (options.schema is None or bool(prompt.syntax.opener))
        calls = CallParser(tools, tags, prompt.syntax, is_valid, is_enforced)
    if prompt.syntax is HARMONY:
        return HarmonyParser(tags, not prompt.before_answer, calls)
    state: State = "start of answer"
    if constraint and options.is_constrained:
        may_think = constraint.is_free
    else:
        may_think = prompt.is_thinking or not prompt.continues_text
    if may_think:
        state = "thinking" if prompt.is_thinking else "opening"
    may_omit_opening = state == "opening" and loaded.encoder.can_think and not prompt.has_thought
    return ReasoningAndToolParser(tags, loaded.encoder.thinking_tags, state, calls, may_omit_opening, options.stop)
