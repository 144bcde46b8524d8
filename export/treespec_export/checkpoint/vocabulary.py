"""Building a byte-level tokenizer from tokens and merges, which is all that slow tokenizers and GGUF files hold."""

from collections.abc import Sequence
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from treespec.bundle.checkpoint_files import CONFIG
from treespec.bundle.manifest import TOKENIZER
from treespec.errors import TreespecError
from treespec.utils.files import read_text
from treespec_export.checkpoint.config import DOWNLOAD_AGAIN, Config

VOCABULARY, MERGES, SENTENCEPIECE = "vocab.json", "merges.txt", "tokenizer.model"

CONTRACTIONS, WHITE_SPACE = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"\s*[\r\n]+|\s+(?!\S)|\s+"


def word_pattern(letters: str, number: str) -> str:
    """Return GPT-4's rule for splitting a text into words, which other models use with other letters and numbers."""
    word, symbols = rf"[^\r\n\p{{L}}\p{{N}}]?[{letters}]+", rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return "|".join((CONTRACTIONS, word, number, symbols, WHITE_SPACE))


QWEN2_WORDS, QWEN3_5_WORDS = word_pattern(r"\p{L}", r"\p{N}"), word_pattern(r"\p{L}\p{M}", r"\p{N}")
# The files do not say how a text is split, so it is part of the tokenizer's class.
_QWEN_WORDS = {"Qwen2Tokenizer": QWEN2_WORDS, "Qwen3_5Tokenizer": QWEN3_5_WORDS}


def build_byte_level_tokenizer(folder: Path, config: Config) -> Tokenizer:
    """Build what transformers' tokenizers for Qwen and GPT-2 do. Raise if the folder has any other tokenizer."""
    model_type = str(Config.read(folder / CONFIG).get("model_type"))
    kind = str(config.get("tokenizer_class", "Qwen2Tokenizer" * model_type.startswith("qwen"))).removesuffix("Fast")
    if model_type.startswith("qwen3_5"):  # transformers too overrides the class that these checkpoints name
        kind = "Qwen3_5Tokenizer"
    present = [name for name in (VOCABULARY, MERGES, SENTENCEPIECE, "tekken.json") if (folder / name).is_file()]
    if not present:
        raise TreespecError(
            f"{folder} has no {TOKENIZER}. Copy the tokenizer's files from the model it was tuned from."
        )
    if kind not in (*_QWEN_WORDS, "GPT2Tokenizer") or not {VOCABULARY, MERGES} <= set(present):
        raise TreespecError(
            f"{folder} has no {TOKENIZER}, and treespec cannot build one from {' and '.join(present)}. Write it with "
            "AutoTokenizer.from_pretrained(folder).save_pretrained(folder) in transformers."
        )
    vocabulary, lines = dict(Config.read(folder / VOCABULARY).values), read_text(folder / MERGES).split("\n")
    merges = [line.strip() for line in lines if line.strip() and not line.startswith("#version")]
    # The library takes an empty file for a vocabulary with no merges.
    if not any(lines) or (tokenizer := build_bpe(vocabulary, merges)) is None:
        raise TreespecError(f"{VOCABULARY} and {MERGES} in {folder} are damaged or do not match. {DOWNLOAD_AGAIN}")
    is_qwen = kind in _QWEN_WORDS
    split_into_bytes(tokenizer, [_QWEN_WORDS[kind]] if is_qwen else [], not is_qwen, config.flag("add_prefix_space"))
    if is_qwen:
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def build_bpe(vocabulary: dict[str, int], merges: Sequence[str], ignore_merges: bool = False) -> Tokenizer | None:
    """Build a bare tokenizer from merges that are two tokens and a space. Return None if they do not fit the tokens."""
    # The library may panic over a merge that gives no token.
    if not all(merge.replace(" ", "", 1) in vocabulary for merge in merges):
        return None
    pairs = [merge.partition(" ")[::2] for merge in merges]
    try:
        return Tokenizer(models.BPE(vocabulary, pairs, ignore_merges=ignore_merges))
    except Exception:  # the library raises plain exceptions
        return None


def split_into_bytes(tokenizer: Tokenizer, patterns: Sequence[str], gpt2_words: bool, add_space: bool = False) -> None:
    """Make a tokenizer byte-level. It splits a text by each pattern in turn, and then by GPT-2's rule if asked."""
    splits = [pre_tokenizers.Split(Regex(pattern), behavior="isolated") for pattern in patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=add_space, use_regex=gpt2_words)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes]) if splits else to_bytes
    tokenizer.decoder = decoders.ByteLevel()


def add_start_and_end(tokenizer: Tokenizer, start: Sequence[str], end: Sequence[str]) -> None:
    """Make a tokenizer put these tokens around a raw prompt."""
    if start or end:
        # A token goes by a name here, since the library would read a space or a colon in its spelling as syntax.
        tokens = [
            {"id": name, "ids": list(map(tokenizer.token_to_id, spellings)), "tokens": list(spellings)}
            for name, spellings in (("start", start), ("end", end))
        ]
        tokenizer.post_processor = processors.TemplateProcessing(single="start $A end", special_tokens=tokens)
