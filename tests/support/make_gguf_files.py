"""Writes tests/data/gguf with llama.cpp's converter and quantiser. tests/data/README.md says how to run it."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

from checkpoints import edit_tensors
from gguf_sources import DRAFTERS, MODELS, STORYTELLER, make_source

# The converter knows tokenizers by a hash, and wants SentencePiece for some families. Ours are split as Qwen2's.
_CONVERT = """
import json, sys
import convert_hf_to_gguf
from conversion import base, gemma, phi

base.TextModel.get_vocab_base_pre = lambda *_: "qwen2"
gemma.Gemma2Model.set_vocab = phi.Phi3MiniModel.set_vocab = base.TextModel.set_vocab
for arguments in json.load(sys.stdin):
    sys.argv[1:] = arguments
    convert_hf_to_gguf.main()
"""
_FLAGS = {"qwen2": ["--fuse-qkv"], "qwen35moe": ["--fuse-gate-up-exps"]}
_QUANTIZED = {
    "storyteller": ["Q4_0", "Q8_0"],
    "hybrid": ["Q4_0"],
    "experts": ["Q4_1", "MXFP4_MOE"],
    "dflash": ["Q4_0"],
    "dspark": ["Q8_0"],
    "wide": ["Q4_0", "Q4_1", "Q4_K_M"],
}
_ONLY_QUANTIZED = set(_QUANTIZED) - {"storyteller"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="llama.cpp's source")
    parser.add_argument("python", help="a Python that can run its converter")
    parser.add_argument("quantize", help="llama-quantize")
    arguments, data = parser.parse_args(), STORYTELLER.parent
    output = data / "gguf"
    output.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        sources = {name: make_source(Path(scratch, name), name) for name in (*MODELS, *DRAFTERS)}
        _make_multimodal(sources["mistral3"])
        sources |= {"storyteller": STORYTELLER, "hybrid": data / "hybrid"}
        sources |= {name: data / "drafters" / name for name in ("dflash", "dspark")}
        unquantized = {
            name: Path(scratch if name in _ONLY_QUANTIZED else output, f"{name}-BF16.gguf") for name in sources
        }
        targets = {name: sources[DRAFTERS.get(name) or "storyteller"] for name in sources}
        jobs = [
            [sources[name], "--outfile", path, "--target-model-dir", targets[name], *_FLAGS.get(name, [])]
            for name, path in unquantized.items()
        ]
        jobs += [
            [STORYTELLER, "--outfile", Path(scratch, "split.gguf"), "--split-max-tensors", 20],
            [STORYTELLER, "--outfile", output / "vocabulary.gguf", "--vocab-only"],
        ]
        jobs = [[*map(str, job), "--outtype", "bf16"] for job in jobs]
        command = [arguments.python, "-B", "-c", _CONVERT]
        subprocess.run(command, input=json.dumps(jobs), text=True, cwd=arguments.source, check=True)
        for name, kinds in _QUANTIZED.items():
            for kind in kinds:
                subprocess.run(
                    [arguments.quantize, unquantized[name], output / f"{name}-{kind}.gguf", kind], check=True
                )
        first = next(Path(scratch).glob("split-00001-*"))
        subprocess.run([arguments.quantize, "--keep-split", first, output / "split-Q4_0.gguf", "Q4_0"], check=True)


def _make_multimodal(folder):
    """Make a Mistral the text model of a Mistral 3, which has an architecture of its own in llama.cpp."""
    text = json.loads((folder / "config.json").read_text())
    del text["architectures"]
    outer = {"architectures": ["Mistral3ForConditionalGeneration"], "model_type": "mistral3", "text_config": text}
    (folder / "config.json").write_text(json.dumps(outer))
    edit_tensors(
        folder, lambda tensors: tensors.update({f"language_model.{name}": tensors.pop(name) for name in [*tensors]})
    )


if __name__ == "__main__":
    main()
