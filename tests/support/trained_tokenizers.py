"""Small tokenizers of the three usual kinds, trained on one text, which they spell in different ways."""

import json
from functools import cache

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

TEXTS = {
    "prose": "The keeper lit the lamp, and the ships came home.\n\nNobody thanked the keeper (who did not mind).\n",
    "numbers": "In 1987 the tower held 204800 bricks, and by 2031 only 3.14159 percent had cracked: 6434 bricks.\n",
    "spaces": "def lamp(self):\n    if self.lit:\n        return 1\n\n    return  0\n\n\nprint(lamp(keeper))\n",
    "characters": "The café sign read 灯台の光 🦙, and naïve sailors said «привет» to the 灯台.\n",
    "special tokens": "<think>\nThe lamp is lit.\n</think>\nThe ships <|mark|> came home, and the keeper slept.\n",
}
KINDS = ["digits apart", "digits in threes", "sentencepiece"]
_THREES = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


@cache
def trained_tokenizer(kind):
    """The first two kinds are byte-level, as SmolLM2's and Llama 3's are. Only the second has the texts' tags."""
    tokenizer, alphabet = Tokenizer(models.BPE(byte_fallback=kind == "sentencepiece")), []
    if kind == "sentencepiece":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"▁?[a-zA-Z]+|▁+(?=▁)|."), "isolated")
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        tokenizer.decoder = decoders.Sequence(steps)
    else:
        is_apart = kind == "digits apart"
        first = (
            pre_tokenizers.Digits(individual_digits=True)
            if is_apart
            else pre_tokenizers.Split(Regex(_THREES), "isolated")
        )
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([first, pre_tokenizers.ByteLevel(False, use_regex=is_apart)])
        tokenizer.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    size = {"digits apart": 370, "digits in threes": 460, "sentencepiece": 130}[kind]
    texts = [text for text in TEXTS.values() if kind != "sentencepiece" or text.isascii()]
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    if kind == "sentencepiece":
        data = json.loads(tokenizer.to_str())
        tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), *data["model"]["vocab"]]
        data["model"]["vocab"] = {token: index for index, token in enumerate(tokens)}
        tokenizer = Tokenizer.from_str(json.dumps(data))
    if kind == "digits in threes":
        tokenizer.add_tokens(["<think>", "</think>"])
        tokenizer.add_special_tokens(["<|mark|>"])
    tokenizer.add_special_tokens(["<s>", "</s>"])
    return tokenizer
