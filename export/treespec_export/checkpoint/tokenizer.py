"""What a checkpoint says about text: its tokenizer, chat template, end tokens and sampling defaults."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, pre_tokenizers

from treespec.bundle.checkpoint_files import TOOL_USE_TEMPLATE
from treespec.bundle.manifest import TOKENIZER
from treespec.bundle.schema import Diffusion, TextSettings
from treespec.core.options import SAMPLING_OPTIONS, Options
from treespec.errors import TreespecError
from treespec.text.chat_template import ChatTemplate
from treespec.text.prompts import load_tokenizer
from treespec.utils.files import read_text
from treespec_export.checkpoint.config import Config
from treespec_export.checkpoint.vocabulary import (
    MERGES,
    SENTENCEPIECE,
    VOCABULARY,
    add_start_and_end,
    build_byte_level_tokenizer,
)

TEXT_FILES = (
    TOKENIZER,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    TOOL_USE_TEMPLATE,
    "generation_config.json",
)
SLOW_TOKENIZER_FILES = (VOCABULARY, MERGES, SENTENCEPIECE, "added_tokens.json")  # read only without tokenizer.json

# In the order in which transformers gives ids to those that the vocabulary lacks.
_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
# The temperature is read apart from these, since it depends on do_sample. A checkpoint has no say in the seed.
_SAMPLING_KEYS = [name for name in SAMPLING_OPTIONS if name not in ("temperature", "seed")]
# Defaults for generation that treespec has no option for, with the value that turns each off.
_NOT_APPLIED = {
    "bad_words_ids": [],
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "stop_strings": [],
    "typical_p": 1,
}

# The text and the id of these tokens in the released LLaDA2 models, for checkpoints whose files do not name them.
_DIFFUSION_TOKENS = {"mask_token": ("<|mask|>", 156_895), "eos_token": ("<|endoftext|>", 156_892)}
_END_OF_TURN = "<|role_end|>"

logger = logging.getLogger("treespec.export")


def has_vocabulary(folder: Path) -> bool:
    """Tell whether a folder has a tokenizer of its own, in any format."""
    return any((folder / name).is_file() for name in (TOKENIZER, VOCABULARY, SENTENCEPIECE))


def read_tokenizer(folder: Path, adapter: Path | None = None) -> Tokenizer:
    """Load the tokenizer, and apply the changes that transformers makes from tokenizer_config.json.

    An adapter's tokenizer wins over that of its base, in `folder`. So does its tokenizer_config.json alone.
    """
    folder = adapter if adapter and has_vocabulary(adapter) else folder
    settings = adapter if adapter and (adapter / "tokenizer_config.json").is_file() else folder
    config, is_slow = Config.read(settings / "tokenizer_config.json"), not (folder / TOKENIZER).is_file()
    tokenizer = build_byte_level_tokenizer(folder, config) if is_slow else load_tokenizer(folder / TOKENIZER)
    named = _read_named_tokens(settings, config)
    if is_slow and "added_tokens_decoder" not in config.values:
        _add_legacy_tokens(tokenizer, Config.read(settings / "added_tokens.json"), named)
    _add_listed_tokens(tokenizer, config)
    added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_special_tokens([token for token in named if token not in added])
    if is_slow:
        _add_start_and_end_tokens(tokenizer, config)
    if config.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast"):
        _mark_spaces_as_transformers_does(tokenizer, config)
    # Gemma 4 repeats itself without its start token, which only the tokenizers of Google's base models add.
    if added >= {"<bos>", "<turn|>"} and not tokenizer.encode("").ids:
        add_start_and_end(tokenizer, ["<bos>"], [])
    return tokenizer


def _read_named_tokens(folder: Path, config: Config) -> list[str]:
    """Return the tokens that the configs call special. transformers adds any that the tokenizer lacks."""
    values = dict(config.values)
    if "added_tokens_decoder" not in values:  # the older layout
        values |= Config.read(folder / "special_tokens_map.json").values
    extra = values.get("extra_special_tokens") or values.get("additional_special_tokens")
    extra = list(extra.values()) if isinstance(extra, dict) else extra if isinstance(extra, list) else []
    tokens = (
        each.get("content") if isinstance(each, dict) else each for each in (*map(values.get, _NAMED_TOKENS), *extra)
    )
    return [token for token in tokens if isinstance(token, str) and token]


def _add_legacy_tokens(tokenizer: Tokenizer, listed: Config, special: list[str]) -> None:
    """Add the tokens of added_tokens.json, which maps each to its id."""
    for token_id, token in sorted((listed.count(token, minimum=0), token) for token in listed.values):
        tokenizer.add_tokens([AddedToken(token, special=token in special, normalized=token not in special)])
        if tokenizer.token_to_id(token) != token_id:
            listed.reject(token, f"{tokenizer.token_to_id(token)}, to agree with {VOCABULARY}")


def _add_start_and_end_tokens(tokenizer: Tokenizer, config: Config) -> None:
    """Make the tokenizer follow add_bos_token and add_eos_token, which a tokenizer.json would have built in."""
    tokens = _read_special_tokens(config)
    start, end = (
        [tokens[name]] if config.flag(f"add_{name}") and tokens.get(name) else [] for name in _NAMED_TOKENS[:2]
    )
    add_start_and_end(tokenizer, start, end)


def _add_listed_tokens(tokenizer: Tokenizer, config: Config) -> None:
    """Add the tokens that only tokenizer_config.json lists, which is where some fine-tunes put their new ones."""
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
    """Make a SentencePiece tokenizer add a leading space where transformers' LlamaTokenizer does.

    Older files add one after every special token, which transformers does only if `legacy` is set.
    """
    if tokenizer.token_to_id("\u2581") is None or not getattr(tokenizer.model, "byte_fallback", False):
        return
    scheme = "never" if not config.flag("add_prefix_space", True) else "always" if config.flag("legacy") else "first"
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)


def read_text_settings(folder: Path, tokenizer: Tokenizer, embedding_rows: int) -> TextSettings:
    """Read the chat template, the special tokens and the end tokens, and check that the tokenizer fits the model."""
    vocabulary = tokenizer.get_vocab()
    if not 0 < tokenizer.get_vocab_size(with_added_tokens=False) <= embedding_rows:
        raise TreespecError(
            f"{folder / TOKENIZER} has {len(vocabulary)} tokens, but the model has {embedding_rows}. "
            "Use the tokenizer that belongs to this model."
        )
    tokenizer_config = Config.read(folder / "tokenizer_config.json")
    special_tokens = _read_special_tokens(Config.read(folder / "special_tokens_map.json")) | _read_special_tokens(
        tokenizer_config
    )
    templates = _read_chat_templates(folder, tokenizer_config)
    for template in templates.values():
        ChatTemplate(template, special_tokens)  # raises now if the template does not compile

    # Any of the three files may name an end token that the others omit, so all of them count.
    config = Config.read(folder / "config.json")
    generation = Config.read(folder / "generation_config.json")
    configs = generation, config, Config(config.section("text_config"), config.origin)
    end_ids = {token for each in configs for token in _read_token_ids(each, "eos_token_id")}
    if (end_token := special_tokens.get("eos_token")) in vocabulary:
        end_ids.add(vocabulary[end_token])
    token_count = min(max([*vocabulary.values(), *end_ids]) + 1, embedding_rows)
    return TextSettings(
        chat_template=templates.get("default"),
        special_tokens=special_tokens,
        end_ids=sorted(end_ids),
        token_count=token_count,
        longest_token=max(1, *map(len, vocabulary)),
        tool_use_template=templates.get("tool_use"),
        suppressed_ids=read_suppressed_ids(generation, "suppress_tokens", token_count),
    )


def read_suppressed_ids(config: Config, key: str, token_count: int) -> list[int] | None:
    """Return the tokens that a reply must never have, if there are any. Ids that no token has are ignored."""
    return sorted(token for token in _read_token_ids(config, key) if 0 <= token < token_count) or None


def override_text_settings(base: TextSettings, adapter: TextSettings) -> TextSettings:
    """Combine the settings of an adapter's folder with its base's. The adapter's templates and special tokens win."""
    return replace(
        adapter if adapter.chat_template else base,
        special_tokens=base.special_tokens | adapter.special_tokens,
        end_ids=sorted({*base.end_ids, *adapter.end_ids}),
        token_count=max(base.token_count, adapter.token_count),
        suppressed_ids=adapter.suppressed_ids or base.suppressed_ids,
    )


def read_diffusion(
    folder: Path, tokenizer: Tokenizer, text: TextSettings, vocab: int
) -> tuple[Diffusion, TextSettings]:
    """Return a diffusion model's mask and end tokens, and `text` with the end tokens added.

    Each id is taken from the first place that has it: the tokenizer's special tokens, config.json, the token's usual
    text in the vocabulary, and its usual id.
    """
    config, ids = Config.read(folder / "config.json"), []
    for name, (usual_text, usual_id) in _DIFFUSION_TOKENS.items():
        listed = config.get(f"{name}_id")
        found = (
            tokenizer.token_to_id(text.special_tokens[name]) if name in text.special_tokens else None,
            listed[0] if isinstance(listed, list) and listed else listed,
            tokenizer.token_to_id(usual_text),
        )
        ids.append(token := next((each for each in found if each is not None), usual_id))
        if type(token) is not int or not 0 <= token < vocab:
            config.reject(f"{name}_id", f"an id below {vocab}, unless tokenizer_config.json names a {name}")
    end_ids = sorted(each for each in {*text.end_ids, ids[1], tokenizer.token_to_id(_END_OF_TURN)} if each is not None)
    return Diffusion(*ids), replace(text, end_ids=end_ids, token_count=max(text.token_count, max(ids) + 1))


def read_sampling_defaults(folder: Path, adapter: Path | None = None) -> dict[str, float]:
    """Return the sampling options that generation_config.json sets, and warn of those that treespec ignores.

    An adapter's file wins over its base's. Without either, config.json is read, where older checkpoints have them.
    """
    paths = (each / "generation_config.json" for each in (adapter, folder) if each)
    config = Config.read(next(filter(Path.is_file, paths), folder / "config.json"))
    defaults = {name: config.get(name) for name in _SAMPLING_KEYS}
    if ignored := [key for key, off in _NOT_APPLIED.items() if config.get(key, off) != off]:
        logger.warning("%s sets %s, which treespec does not apply.", config.origin, ", ".join(ignored))
    defaults["temperature"] = config.get("temperature", 1.0) if config.flag("do_sample") else 0.0
    return check_sampling_defaults(defaults, config.origin)


def check_sampling_defaults(defaults: dict[str, Any], origin: str) -> dict[str, float]:
    """Return the sampling options that are not None. Raise if one is out of range."""
    if type(defaults["top_k"]) is int and defaults["top_k"] == -1:  # another spelling of "off"
        defaults["top_k"] = 0
    try:
        Options.of(defaults)
    except TreespecError as error:
        raise TreespecError(f"In {origin}, {error} Correct the file.") from None
    return {name: value for name, value in defaults.items() if value is not None}


def _read_special_tokens(config: Config) -> dict[str, str]:
    tokens = {key: value.get("content") if isinstance(value, dict) else value for key, value in config.values.items()}
    return {key: token for key, token in tokens.items() if key.endswith("_token") and isinstance(token, str)}


def _read_chat_templates(folder: Path, tokenizer_config: Config) -> dict[str, str]:
    """Return the templates named `default` and `tool_use`. As in transformers, files win over the config."""
    files = {"default": folder / "chat_template.jinja", "tool_use": folder / TOOL_USE_TEMPLATE}
    if files["default"].is_file():
        return {name: read_text(path) for name, path in files.items() if path.is_file()}
    config = tokenizer_config if tokenizer_config.get("chat_template") else Config.read(folder / "chat_template.json")
    stored = config.get("chat_template")
    if stored is None:
        return {}
    if isinstance(stored, list):
        stored = {str(entry.get("name")): entry.get("template") for entry in stored if isinstance(entry, dict)}
    named = stored if isinstance(stored, dict) else {"default": stored}
    if files["tool_use"].is_file():
        named = named | {"tool_use": read_text(files["tool_use"])}
    templates = {name: named[name] for name in files if name in named}
    if "default" not in templates or not all(isinstance(each, str) for each in templates.values()):
        config.reject("chat_template", "a string, or a list with a template named default")
    return templates


def _read_token_ids(config: Config, key: str) -> set[int]:
    value = config.get(key, [])
    ids = value if isinstance(value, list) else [value]
    if not all(type(token) is int for token in ids):
        config.reject(key, "a token id or a list of them")
    return set(ids)
