"""How byte-level tokenizers split a text into words. A GGUF file only names the rule, in tokenizer.ggml.pre."""

from dataclasses import dataclass, replace

from treespec.errors import TreespecError
from treespec_export.checkpoint.config import Config
from treespec_export.checkpoint.gguf.tokens import read_array
from treespec_export.checkpoint.vocabulary import CONTRACTIONS, QWEN2_WORDS, QWEN3_5_WORDS, WHITE_SPACE, word_pattern


@dataclass(frozen=True)
class PreTokenizer:
    """What a name stands for in the original tokenizer.json."""

    patterns: tuple[str, ...] = ()  # each splits the pieces that the one before it left
    gpt2_words: bool = False  # whether GPT-2's rule comes after them
    nfc: bool = False
    ignore_merges: bool = False  # a word that is a token becomes that token, even if the merges do not lead to it
    add_bos: bool = False  # applies if the file does not say


def _cased_word_pattern(suffix: str, number: str) -> str:
    """Return a rule in which a capital after a small letter begins a new word."""
    before, upper, lower = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = f"{before}{upper}*{lower}+{suffix}|{before}{upper}+{lower}*{suffix}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{WHITE_SPACE}"


_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_CL100K = PreTokenizer((word_pattern(r"\p{L}", _THREE_DIGITS),))
_BY_NAMES = {
    ("llama-bpe", "llama3", "llama-v3"): replace(_CL100K, ignore_merges=True, add_bos=True),
    ("smaug-bpe",): replace(_CL100K, ignore_merges=True),  # SmolLM3
    ("dbrx",): _CL100K,  # Phi-4
    ("gpt-4o",): PreTokenizer((_cased_word_pattern(f"{CONTRACTIONS}?", _THREE_DIGITS),)),  # Phi-4-mini, gpt-oss
    ("tekken", "pixtral"): PreTokenizer((_cased_word_pattern("", _DIGIT),), ignore_merges=True, add_bos=True),
    ("qwen2", "deepseek-r1-qwen"): PreTokenizer((QWEN2_WORDS,), nfc=True),
    ("qwen35",): PreTokenizer((QWEN3_5_WORDS,), nfc=True),
    ("smollm", "starcoder", "refact"): PreTokenizer((_DIGIT,), gpt2_words=True),
    ("gpt-2",): PreTokenizer(gpt2_words=True),
}
PRE_TOKENIZERS = {name: rule for names, rule in _BY_NAMES.items() for name in names}

# For files that name no rule, as early ones and some of Ollama's do.
_BY_ARCHITECTURE = {"qwen2": "qwen2", "qwen3": "qwen2", "qwen3moe": "qwen2", "qwen35": "qwen35", "qwen35moe": "qwen35"}
_BY_ARCHITECTURE |= {"mistral3": "tekken", "gpt-oss": "gpt-4o", "gptoss": "gpt-4o"}
_LLAMA3_END_OF_TURN = 128_009


def find_pre_tokenizer(metadata: Config) -> PreTokenizer:
    """Return the rule of a byte-level tokenizer. An unknown one is refused, as a wrong one would go unnoticed."""
    name = str(metadata.get("tokenizer.ggml.pre", ""))
    if name in ("", "default"):
        name = _infer_name(metadata)
    if name not in PRE_TOKENIZERS:
        raise TreespecError(
            f"{metadata.origin} has the pre-tokenizer {name!r:.80}, which treespec does not implement. It has "
            f"{', '.join(sorted(PRE_TOKENIZERS))}. Use the model's safetensors checkpoint."
        )
    return PRE_TOKENIZERS[name]


def _infer_name(metadata: Config) -> str:
    if name := _BY_ARCHITECTURE.get(str(metadata.get("general.architecture"))):
        return name
    if read_array(metadata, "tokens", str)[_LLAMA3_END_OF_TURN : _LLAMA3_END_OF_TURN + 1] == ["<|eot_id|>"]:
        return "llama-bpe"
    raise TreespecError(
        f"{metadata.origin} does not name its pre-tokenizer, so treespec cannot tell how to split a text. "
        "Use a file from a newer converter, or the model's safetensors checkpoint."
    )
