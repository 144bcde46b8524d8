"""Building a model's tokenizer from the metadata of its GGUF file."""

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from treespec.errors import TreespecError
from treespec_export.checkpoint.config import Config
from treespec_export.checkpoint.gguf.metadata import USE_ANOTHER_FILE
from treespec_export.checkpoint.gguf.pre_tokenizers import find_pre_tokenizer
from treespec_export.checkpoint.gguf.tokens import (
    SPACE,
    Tokens,
    TokenType,
    damaged,
    is_gemma4,
    is_sentencepiece,
    read_array,
    read_token_id,
    read_tokens,
)
from treespec_export.checkpoint.vocabulary import add_start_and_end, build_bpe, split_into_bytes

_ADDED = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
_PHI3_KEEPS_SPACE_AFTER = ("<unk>", "<s>", "<|endoftext|>")


def check_tokenizer(metadata: Config) -> None:
    """Raise unless the file has a tokenizer of a supported kind. It builds nothing."""
    kind = str(metadata.get("tokenizer.ggml.model", "none"))
    if kind not in ("gpt2", "llama", "gemma4"):
        found = "no tokenizer" if kind in ("none", "no_vocab") else f"a tokenizer of the kind {kind!r:.80}"
        raise TreespecError(
            f"{metadata.origin} has {found}, and treespec reads only gpt2 (byte-level BPE), llama (SentencePiece) "
            "and gemma4. Use the model's safetensors checkpoint."
        )
    read_array(metadata, "tokens", str)
    if not (is_sentencepiece(metadata) or is_gemma4(metadata)):
        find_pre_tokenizer(metadata)


def build_tokenizer(metadata: Config, embedding_rows: int) -> Tokenizer:
    """Build the tokenizer. Only added tokens may lie past the embedding's rows, as Gemma 3's image token does."""
    check_tokenizer(metadata)
    tokens = read_tokens(metadata)
    if not tokens.spellings or TokenType.NORMAL in tokens.types[embedding_rows:]:
        raise TreespecError(
            f"{metadata.origin} has {len(tokens.spellings)} tokens, but its embedding has {embedding_rows}. "
            f"{USE_ANOTHER_FILE}"
        )
    if is_sentencepiece(metadata) or is_gemma4(metadata):
        tokenizer, add_bos = _build_sentencepiece(metadata, tokens), True
    else:
        tokenizer, add_bos = _build_byte_level(metadata, tokens), find_pre_tokenizer(metadata).add_bos
    tokenizer.add_tokens(_list_added_tokens(metadata, tokens))

    def added_around(name: str, default: bool) -> list[str]:
        token = read_token_id(metadata, name, len(tokens.spellings))
        is_added = metadata.flag(f"tokenizer.ggml.add_{name}_token", default)
        is_added |= name == "bos" and is_gemma4(metadata)  # as llama.cpp does, since many files wrongly deny it
        return [tokens.spellings[token]] if is_added and token is not None else []

    add_start_and_end(tokenizer, added_around("bos", add_bos), added_around("eos", False))
    return tokenizer


def _build_from_merges(metadata: Config, tokens: Tokens, ignore_merges: bool = False) -> Tokenizer:
    tokenizer = build_bpe(tokens.ids, read_array(metadata, "merges", str), ignore_merges)
    if tokenizer is None:
        raise damaged(metadata, "merges")
    return tokenizer


def _build_byte_level(metadata: Config, tokens: Tokens) -> Tokenizer:
    rule = find_pre_tokenizer(metadata)
    tokenizer = _build_from_merges(metadata, tokens, rule.ignore_merges)
    split_into_bytes(tokenizer, rule.patterns, rule.gpt2_words)
    if metadata.flag("tokenizer.ggml.normalizer.nfc", rule.nfc):
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _build_sentencepiece(metadata: Config, tokens: Tokens) -> Tokenizer:
    if is_gemma4(metadata):
        tokenizer = _build_from_merges(metadata, tokens)
    else:
        tokenizer = Tokenizer(models.BPE(tokens.ids, _derive_merges(tokens)))
    model, unknown = tokenizer.model, read_token_id(metadata, "unknown", len(tokens.spellings))
    model.unk_token = None if unknown is None else tokens.spellings[unknown]
    model.fuse_unk = model.byte_fallback = True
    # Older files omit the scheme. Mistral's templates write their own space after [INST], if that is a token.
    scheme = str(metadata.get("tokenizer.ggml.metaspace.prepend_scheme", "first" if "[INST]" in tokens.ids else None))
    is_gemma = str(metadata.get("general.architecture")).startswith("gemma")  # Ollama's files lack the flag
    has_prefix = metadata.flag("tokenizer.ggml.add_space_prefix", not is_gemma) and scheme != "never"
    if has_prefix and scheme in ("first", "always"):
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    else:
        prefix = [normalizers.Prepend(SPACE)] if has_prefix else []
        tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)] if has_prefix else steps)
    return tokenizer


def _derive_merges(tokens: Tokens) -> list[tuple[str, str]]:
    """List every way to cut a normal token into two others, in the order in which SentencePiece would join them.

    Of equal scores it joins the leftmost pair, so a run of spaces grows from the left. Ranking longer tokens and then
    longer left halves first does the same.
    """
    rows = zip(tokens.spellings, tokens.types, tokens.scores, strict=True)
    scores = {spelling: score for spelling, kind, score in rows if kind == TokenType.NORMAL}
    if len(set(scores.values())) == 1:
        # The converter had only tokenizer.json, and so no scores. Ids are in their order, but for runs of spaces.
        scores = {each: -tokens.ids[each] if each.strip(SPACE) else -len(tokens.ids) for each in scores}
    ranked = sorted(sorted(scores, key=len, reverse=True), key=scores.__getitem__, reverse=True)
    return [
        (left, right)
        for spelling in ranked
        for cut in range(len(spelling) - 1, 0, -1)
        if (left := spelling[:cut]) in scores and (right := spelling[cut:]) in scores
    ]


def _list_added_tokens(metadata: Config, tokens: Tokens) -> list[AddedToken]:
    """List the tokens that are found in a text before it is split. The file omits that Phi-3's swallow white space."""
    is_phi3 = is_sentencepiece(metadata) and {"<|assistant|>", "<|end|>"} <= tokens.ids.keys()
    return [
        AddedToken(
            spelling,
            special=kind != TokenType.USER_DEFINED,
            normalized=False,
            rstrip=is_phi3 and spelling not in _PHI3_KEEPS_SPACE_AFTER,
        )
        for spelling, kind in zip(tokens.spellings, tokens.types, strict=True)
        if kind in _ADDED
    ]
