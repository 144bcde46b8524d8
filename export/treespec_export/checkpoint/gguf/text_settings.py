"""The text settings of a GGUF file: its special tokens, its end tokens, and which templates it gets."""

import logging
from collections.abc import Mapping
from typing import Any

from tokenizers import Tokenizer

from treespec.bundle.schema import TextSettings
from treespec_export.checkpoint.config import Config
from treespec_export.checkpoint.gguf.chat_templates import (
    DEFAULT_KEY,
    TOOL_USE_KEY,
    begin_with_bos,
    infer_template,
    read_template,
)
from treespec_export.checkpoint.gguf.tokens import damaged, is_gemma4, read_array, read_token_id
from treespec_export.checkpoint.tokenizer import read_suppressed_ids

# A template's variables, by GGUF's names for them, spelling included.
_VARIABLES = {"bos": "bos", "eos": "eos", "unknown": "unk", "seperator": "sep", "padding": "pad", "mask": "mask"}

# A file often has only one of the end tokens that generation_config.json lists. A model whose turns close with one of
# these keys also ends on its values. That a token exists says nothing: SmolLM3 has Llama 3's, and does not end on them.
_ENDS_BY_CLOSER = {
    "<|eot_id|>": ("<|eom_id|>", "<|end_of_text|>"),
    "<|end|>": ("<|endoftext|>",),
    "<end_of_turn>": ("<eos>",),
    "<turn|>": ("<eos>", "<|tool_response>"),
    "<|return|>": ("<|call|>", "<|endoftext|>"),
    "<|im_end|>": (),
}
_ALWAYS_CLOSE = ("<turn|>", "<|return|>")  # only Gemma 4 and gpt-oss have these, and Ollama's may lack a template
_END_ON_ENDOFTEXT = ("qwen", "phi3")  # the beginnings of architectures' names
_GEMMA4_SUPPRESSED = ("<image|>", "<audio|>")  # 12B writes them unasked, and not every converter records that

logger = logging.getLogger("treespec.export")


def read_text_settings(
    metadata: Config,
    tokenizer: Tokenizer,
    embedding_rows: int,
    ollama_params: Mapping[str, Any] | None = None,
    system: str | None = None,
) -> TextSettings:
    """Read the settings. `ollama_params` and `system` are the layers that Ollama keeps beside the file."""
    spellings = read_array(metadata, "tokens", str)
    count = min(tokenizer.get_vocab_size(with_added_tokens=False), embedding_rows)
    added = {each.content: token for token, each in tokenizer.get_added_tokens_decoder().items() if token < count}
    named = {variable: read_token_id(metadata, name, count) for name, variable in _VARIABLES.items()}
    special_tokens = {f"{name}_token": spellings[each] for name, each in named.items() if each is not None}
    stops = _read_ollama_stops(metadata, ollama_params or {}, added, count)
    stop_tokens = [spellings[token] for token in stops]
    template = read_template(metadata, DEFAULT_KEY) or infer_template(metadata, stop_tokens, added)
    bos = special_tokens.get("bos_token") if tokenizer.encode("").ids[:1] == [named["bos"]] else None
    return TextSettings(
        chat_template=begin_with_bos(template, bos),
        special_tokens=special_tokens,
        end_ids=sorted(_add_usual_ends(metadata, stops | _read_end_ids(metadata, count), template or "", added)),
        token_count=count,
        longest_token=max(1, max(map(len, spellings))),
        tool_use_template=begin_with_bos(read_template(metadata, TOOL_USE_KEY), bos),
        default_system=system or None,
        suppressed_ids=_read_suppressed(metadata, added, count),
    )


def _read_suppressed(metadata: Config, added: Mapping[str, int], count: int) -> list[int] | None:
    usual = sorted(added[each] for each in _GEMMA4_SUPPRESSED if each in added and is_gemma4(metadata))
    return read_suppressed_ids(metadata, "tokenizer.ggml.suppress_tokens", count) or usual or None


def _read_end_ids(metadata: Config, count: int) -> set[int]:
    eos, eot, eom = (read_token_id(metadata, name, count) for name in ("eos", "eot", "eom"))
    if eos is None and "tokenizer.ggml.eos_token_id" in metadata.values:
        raise damaged(metadata, "eos_token_id")
    return {token for token in (eos, eot, eom) if token is not None}


def _read_ollama_stops(metadata: Config, params: Mapping[str, Any], added: Mapping[str, int], count: int) -> set[int]:
    """Return the end tokens that only Ollama writes: a list in the file, and the stop strings that are one token."""
    listed = read_array(metadata, "eos_token_ids", int) if "tokenizer.ggml.eos_token_ids" in metadata.values else []
    stops = params.get("stop") or []
    if not (isinstance(stops, list) and all(isinstance(each, str) for each in stops)):
        Config(params, "the model's parameters in Ollama").reject("stop", "a list of strings")
    if texts := [repr(each) for each in stops if each not in added]:
        logger.warning("Ollama stops this model at %s. To do the same, use --stop.", ", ".join(texts))
    return {token for token in listed if 0 <= token < count} | {added[each] for each in stops if each in added}


def _add_usual_ends(metadata: Config, ends: set[int], template: str, added: Mapping[str, int]) -> set[int]:
    """Add the end tokens that the model's original checkpoint has, judged by the token that closes its turns."""
    usual = ["<|endoftext|>"] if str(metadata.get("general.architecture")).startswith(_END_ON_ENDOFTEXT) else []
    is_harmony = {"<|return|>", "<|call|>", "<|end|>"} <= added.keys()
    for closer, others in _ENDS_BY_CLOSER.items():
        if closer in added and (closer in template or added[closer] in ends or closer in _ALWAYS_CLOSE):
            usual += [closer, *others]
    ends = ends | {added[each] for each in usual if each in added}
    return ends - {added["<|end|>"]} if is_harmony else ends  # there it closes one of a reply's several messages
