"""Preparing a request: all that is worked out from a prompt and its options before the model runs."""

from dataclasses import dataclass

from treespec.core.options import Options
from treespec.decoding.base import DecodingSequence, SequenceSpec
from treespec.engine.loader import LoadedModel
from treespec.engine.output_processor import OutputProcessor
from treespec.sampling.logprobs import Logprobs
from treespec.sampling.sampler import Sampler
from treespec.text.detokenizer import Detokenizer
from treespec.text.output_parser import THINKING_TAGS, ReasoningAndToolParser
from treespec.text.prompts import Prompt
from treespec.text.stop_checker import StopChecker
from treespec.text.tool_calls import CallFormat, callable_tools

_THINKING_TAG_TOKENS = 12  # enough of a prompt's last tokens to hold a thinking tag and the white space after it


@dataclass(frozen=True)
class Request:
    """A request that has passed every check. It can be run once."""

    prompt_ids: list[int]
    sequence: DecodingSequence
    output: OutputProcessor


def prepare_request(loaded: LoadedModel, prompt: Prompt, options: Options) -> Request:
    """Tokenize the prompt, compile any grammar, and set up sampling and output. Bad input is refused here."""
    encoder, grammars = loaded.encoder, loaded.grammars
    ids, is_raw = encoder.encode(prompt, options), encoder.is_raw(prompt, options)
    ending = "" if is_raw else loaded.tokenizer.decode(ids[-_THINKING_TAG_TOKENS:])
    is_thinking = ending.rstrip().endswith(THINKING_TAGS[0])  # some templates open the thinking block themselves

    constraint = None
    if options.is_constrained:
        call_format = encoder.require_template().call_format if options.tools else CallFormat()
        constraint = grammars.new_constraint(options, call_format, is_thinking)
    logprobs = None if options.logprobs is None else Logprobs(options.logprobs, grammars.bytes_of)
    sampler = Sampler(options, ids, constraint, logprobs)

    # A special token never becomes text, so a stop string that spells one must be matched by its id.
    end_ids = {*loaded.bundle.manifest.text.end_ids, *encoder.special_ids(options.stop)}
    detokenizer = Detokenizer(loaded.tokenizer, ids if is_raw else ())
    max_tokens = options.max_tokens or loaded.decoder.default_max_tokens
    checker = StopChecker(detokenizer, end_ids, options.stop, max_tokens, loaded.backend.capacity - len(ids))
    may_think = constraint.is_free if constraint else not is_raw
    tool_names = [tool["name"] for tool in callable_tools(options)]
    parser = ReasoningAndToolParser(may_think, may_think and is_thinking, tool_names)

    sequence = loaded.decoder.new_sequence(SequenceSpec(ids, checker.limit, end_ids, options, sampler))
    entries = logprobs.entries if logprobs else []
    output = OutputProcessor(checker, parser, sequence.status, entries, len(ids), loaded.backend.name)
    return Request(ids, sequence, output)
