"""What a checkpoint says about text: its tokenizer, chat template, end tokens and sampling defaults."""

import logging
from dataclasses import replace
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, pre_tokenizers

from treespec.bundle.manifest import TOKENIZER, Diffusion, TextSettings
from treespec.core.options import Options
from treespec.errors import TreespecError
from treespec.text.chat_template import ChatTemplate
from treespec.text.prompts import load_tokenizer
from treespec.utils.files import read_text
from treespec_export.checkpoint.config import Config

TEXT_FILES = (
    TOKENIZER,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
)

_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
_SAMPLING = ("top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
# Defaults for generation that treespec has no option for, with the value that turns each off.
_NOT_APPLIED = {
    "bad_words_ids": [],
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "stop_strings": [],
    "suppress_tokens": [],
    "typical_p": 1,
}

# What LLaDA2's files may leave unsaid: each token's text, and its id in the released models.
_DIFFUSION_TOKENS = {"mask_token": ("<|mask|>", 156_895), "eos_token": ("<|endoftext|>", 156_892)}
_END_OF_TURN = "<|role_end|>"

logger = logging.getLogger("treespec.export")


def read_tokenizer(folder: Path) -> Tokenizer:
    if not (folder / TOKENIZER).is_file():
        raise TreespecError(
            f"{folder} has no {TOKENIZER}. Copy it from the base model, or write it with "
            "AutoTokenizer.from_pretrained(folder).save_pretrained(folder) in transformers."
        )
    tokenizer = load_tokenizer(folder / TOKENIZER)
    config = Config.read(folder / "tokenizer_config.json")
    _add_listed_tokens(tokenizer, config)
    if config.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast"):
        _mark_spaces_as_transformers_does(tokenizer, config)
    return tokenizer


def _add_listed_tokens(tokenizer: Tokenizer, config: Config) -> None:
    """Fine-tunes may name their new tokens in the tokenizer's config alone."""
    try:
        listed = {int(key): dict(entry) for key, entry in config.section("added_tokens_decoder").items()}
        known = tokenizer.get_added_tokens_decoder()
        for token_id, entry in sorted(listed.items()):
            if token_id not in known:
                tokenizer.add_tokens([AddedToken(**{key: entry[key] for key in _TOKEN_FIELDS if key in entry})])
                if tokenizer.token_to_id(entry["content"]) != token_id:
                    raise ValueError
    except (KeyError, TypeError, ValueError):
        config.reject("added_tokens_decoder", f"a map from ids to tokens that agrees with {TOKENIZER}")


def _mark_spaces_as_transformers_does(tokenizer: Tokenizer, config: Config) -> None:
    """Older SentencePiece files put a space after every special token, which transformers does only for `legacy`."""
    if tokenizer.token_to_id("\u2581") is None or not getattr(tokenizer.model, "byte_fallback", False):
        return
    scheme = "never" if not config.flag("add_prefix_space", True) else "always" if config.flag("legacy") else "first"
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)


def read_text_settings(folder: Path, tokenizer: Tokenizer, embedding_rows: int) -> TextSettings:
    vocabulary = tokenizer.get_vocab()
    if not 0 < tokenizer.get_vocab_size(with_added_tokens=False) <= embedding_rows:
        raise TreespecError(
            f"{folder / TOKENIZER} has {len(vocabulary)} tokens, but the model has {embedding_rows}. "
            "Use the tokenizer that belongs to this model."
        )
    tokenizer_config = Config.read(folder / "tokenizer_config.json")
    special_tokens = _special_tokens(Config.read(folder / "special_tokens_map.json")) | _special_tokens(
        tokenizer_config
    )
    template = _chat_template(folder, tokenizer_config)
    if template is not None:
        ChatTemplate(template, special_tokens)  # a template that does not compile is refused now

    # Each file may know an end token that the others do not.
    end_ids = _end_ids(Config.read(folder / "generation_config.json")) | _end_ids(Config.read(folder / "config.json"))
    if (end_token := special_tokens.get("eos_token")) in vocabulary:
        end_ids.add(vocabulary[end_token])
    return TextSettings(
        chat_template=template,
        special_tokens=special_tokens,
        end_ids=sorted(end_ids),
        token_count=min(max([*vocabulary.values(), *end_ids]) + 1, embedding_rows),
        longest_token=max(1, *map(len, vocabulary)),
    )


def read_diffusion(folder: Path, tokenizer: Tokenizer, text: TextSettings, rows: int) -> tuple[Diffusion, TextSettings]:
    """The tokenizer's word on the mask and the end comes before the config's. The settings gain the end tokens."""
    config, ids = Config.read(folder / "config.json"), []
    for name, (usual_text, usual_id) in _DIFFUSION_TOKENS.items():
        listed = config.get(f"{name}_id")
        found = (
            tokenizer.token_to_id(text.special_tokens[name]) if name in text.special_tokens else None,
            listed[0] if isinstance(listed, list) and listed else listed,
            tokenizer.token_to_id(usual_text),
        )
        ids.append(token := next((each for each in found if each is not None), usual_id))
        if type(token) is not int or not 0 <= token < rows:
            config.reject(f"{name}_id", f"an id below {rows}, unless tokenizer_config.json names a {name}")
    end_ids = sorted(each for each in {*text.end_ids, ids[1], tokenizer.token_to_id(_END_OF_TURN)} if each is not None)
    return Diffusion(*ids), replace(text, end_ids=end_ids, token_count=max(text.token_count, max(ids) + 1))


def read_sampling_defaults(folder: Path) -> dict[str, float]:
    config = Config.read(folder / "generation_config.json")
    defaults = {name: config.get(name) for name in _SAMPLING}
    if ignored := [key for key, off in _NOT_APPLIED.items() if config.get(key, off) != off]:
        logger.warning("%s sets %s, which treespec does not apply.", config.origin, ", ".join(ignored))
    defaults["temperature"] = config.get("temperature", 1.0) if config.flag("do_sample") else 0.0
    if defaults["top_k"] == -1:  # another spelling of "off"
        defaults["top_k"] = 0
    try:
        Options.of(defaults)
    except TreespecError as error:
        raise TreespecError(f"In {config.origin}, {error} Correct the file.") from None
    return {name: value for name, value in defaults.items() if value is not None}


def _special_tokens(config: Config) -> dict[str, str]:
    tokens = {key: value.get("content") if isinstance(value, dict) else value for key, value in config.values.items()}
    return {key: token for key, token in tokens.items() if key.endswith("_token") and isinstance(token, str)}


def _chat_template(folder: Path, tokenizer_config: Config) -> str | None:
    if (folder / "chat_template.jinja").is_file():
        return read_text(folder / "chat_template.jinja")
    config = tokenizer_config if tokenizer_config.get("chat_template") else Config.read(folder / "chat_template.json")
    template = config.get("chat_template")
    if isinstance(template, list):  # several, by name
        named = (entry for entry in template if isinstance(entry, dict) and entry.get("name") == "default")
        template = next(named, {}).get("template", template)
    if not isinstance(template, str | None):
        config.reject("chat_template", "a string, or a list with a template named default")
    return template


def _end_ids(config: Config) -> set[int]:
    value = config.get("eos_token_id", [])
    ids = value if isinstance(value, list) else [value]
    if not all(type(token) is int for token in ids):
        config.reject("eos_token_id", "a token id or a list of them")
    return set(ids)
