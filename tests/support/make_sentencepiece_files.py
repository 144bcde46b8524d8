"""Writes tests/data/sentencepiece. Run it with the Python of the benchmarks' peers, and give it llama.cpp's folder.

It trains two small tokenizers with the settings of Llama 2 and of Gemma, and has llama.cpp convert them. The expected
ids are those of SentencePiece itself.
"""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import sentencepiece

DATA = Path(__file__).parents[1] / "data"
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "max_position_embeddings": 64}
SIZES |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64, "rms_norm_eps": 1e-6, "sliding_window": 8}
TRAINING = {"model_type": "bpe", "vocab_size": 500, "byte_fallback": True, "split_digits": True, "minloglevel": 2}
TRAINING |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
TURNS = ["<start_of_turn>", "<end_of_turn>"]
GEMMA_SYMBOLS = [*TURNS, "<table>", *("\n" * count for count in (1, 2, 3)), *("▁" * count for count in range(2, 7))]
GEMMA = {"add_dummy_prefix": False, "user_defined_symbols": GEMMA_SYMBOLS, "bos_piece": "<bos>", "eos_piece": "<eos>"}
GEMMA_TEMPLATE = "{{ bos_token }}{% for m in messages %}<start_of_turn>{{ m.content }}<end_of_turn>{% endfor %}"
PIECES = [" ", " ", "  ", "     ", " " * 13, "\n", "\n\n\n\n", "\t", "<table>", "1987", "é", "灯台", "🦙", "e\u0301"]


def convert(llama_cpp, name, architecture, lines, training, template=None):
    """Write one file, and return the tokenizer."""
    with tempfile.TemporaryDirectory() as work:
        prefix = f"{work}/tokenizer"
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(lines), model_prefix=prefix, **training)
        model = sentencepiece.SentencePieceProcessor(f"{prefix}.model")
        config = SIZES | {"architectures": [architecture], "vocab_size": 512, "bos_token_id": 1, "eos_token_id": 2}
        symbols = training.get("user_defined_symbols", [])
        added = {model.piece_to_id(each): {"content": each, "special": each in TURNS} for each in symbols}
        settings = {"added_tokens_decoder": added, "chat_template": template}
        Path(work, "config.json").write_text(json.dumps(config))
        Path(work, "tokenizer_config.json").write_text(json.dumps(settings))
        output = ["--vocab-only", "--model-name", name, "--outfile", DATA / "sentencepiece" / f"{name}.gguf"]
        subprocess.run([sys.executable, Path(llama_cpp, "convert_hf_to_gguf.py"), work, *output], check=True)
    return model


def main(llama_cpp):
    (DATA / "sentencepiece").mkdir(exist_ok=True)
    lines = [json.loads(line)["prompt"] for line in (DATA / "story-prompts.jsonl").read_text().splitlines()]
    models = {
        "llama": convert(llama_cpp, "llama", "LlamaForCausalLM", lines, TRAINING),
        "gemma": convert(llama_cpp, "gemma", "Gemma3ForCausalLM", lines, TRAINING | GEMMA, GEMMA_TEMPLATE),
    }
    rng, words = random.Random(0), " ".join(lines).split()
    texts = ["".join(rng.choice(rng.choice([words, PIECES])) for _ in range(8)) for _ in range(60)]
    rows = [{"text": text} | {name: model.encode(text) for name, model in models.items()} for text in texts]
    (DATA / "sentencepiece" / "expected.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main(sys.argv[1])
