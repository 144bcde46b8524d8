"""Building a tokenizer from vocab.json and merges.txt, which is all that transformers' slow tokenizers saved."""

from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from treespec.bundle.checkpoint_files import CONFIG
from treespec.bundle.manifest import TOKENIZER
from treespec.errors import TreespecError
from treespec.utils.files import read_text
from treespec_export.checkpoint.config import DOWNLOAD_AGAIN, Config

VOCABULARY, MERGES, SENTENCEPIECE = "vocab.json", "merges.txt", "tokenizer.model"

# How Qwen's tokenizers split a text into words. The files do not say, so it is part of the tokenizer's class.
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[%s]+|\p{N}| ?[^\s%s\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN_LETTERS = {"Qwen2Tokenizer": r"\p{L}", "Qwen3_5Tokenizer": r"\p{L}\p{M}"}  # what takes the place of %s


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
    if kind not in (*_QWEN_LETTERS, "GPT2Tokenizer") or not {VOCABULARY, MERGES} <= set(present):
        raise TreespecError(
            f"{folder} has no {TOKENIZER}, and treespec cannot build one from {' and '.join(present)}. Write it with "
            "AutoTokenizer.from_pretrained(folder).save_pretrained(folder) in transformers."
        )
    vocabulary, lines = dict(Config.read(folder / VOCABULARY).values), read_text(folder / MERGES).split("\n")
    merges = [line.strip().partition(" ")[::2] for line in lines if line.strip() and not line.startswith("#version")]
    mismatch = TreespecError(f"{VOCABULARY} and {MERGES} in {folder} are damaged or do not match. {DOWNLOAD_AGAIN}")
    # The library takes an empty file for a vocabulary with no merges, and may panic over a merge that gives no token.
    if not any(lines) or not all(left + right in vocabulary for left, right in merges):
        raise mismatch
    try:
        tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    except Exception:  # the library raises plain exceptions
        raise mismatch from None
    is_qwen = kind in _QWEN_LETTERS
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=config.flag("add_prefix_space"), use_regex=not is_qwen)
    tokenizer.pre_tokenizer, tokenizer.decoder = to_bytes, decoders.ByteLevel()
    if is_qwen:
        tokenizer.normalizer = normalizers.NFC()
        words = pre_tokenizers.Split(Regex(_QWEN_WORDS.replace("%s", _QWEN_LETTERS[kind])), behavior="isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    return tokenizer
