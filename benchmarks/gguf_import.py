"""Measures the import of a GGUF file: its time, memory, size, token ids, and KL divergence beside llama.cpp's.

The file is the one that against_peers.py makes for --gguf, which measures the speed of decoding.
"""

import hashlib
import os
import random
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import click
import numpy as np
from against_peers import find_checkpoint
from first_reply import offline_in, time_from_nothing
from gguf_reference import dequantized_logits
from large_export import peak_resident
from peers import llama

from treespec.bundle.manifest import TOKENIZER, Bundle
from treespec.cli.terminal import progress_bars, run_program, write
from treespec.diagnostics.bench import BUILT_IN_PROMPTS, BenchPrompt, read_prompts, take_turns
from treespec.text.prompts import load_tokenizer
from treespec.utils.progress import Progress, no_progress
from treespec_export.steps.verify import bundle_logits, measure_agreement, require_reference, verified_ids

_HASHING = "Reading and hashing"
_CONTENDERS: dict[str, list[str] | None] = {_HASHING: None, "First token with the defaults": []}
_CONTENDERS["First token with --drafter none"] = ["--drafter", "none"]
# The first code points of runs of 96: Latin, combining marks, nine other scripts, symbols and emoji.
_SCRIPTS = [0, 0x20, 0xA0, 0x300, 0x390, 0x410, 0x5D0, 0x620, 0x900, 0xE00, 0x2000, 0x3040, 0x4E00, 0xAC00, 0x1F600]
_PIECES = [" ", "  ", "\n", "\r\n", "\t", "\n\n    ", "'s", "'LL", "1234567", "3.14", "x->y[0] != 'z';", "\u200d"]


def time_first_token(file: Path, is_cached: bool, repeats: int, progress: Progress) -> None:
    """Time a reply of one token with no bundle and no profile, in turns with hashing the file.

    Before each turn, the file is read into the page cache if `is_cached`, and otherwise dropped from it.
    """

    def hash_file() -> float:
        started = time.perf_counter()
        with file.open("rb") as stream:
            hashlib.file_digest(stream, "sha256")
        return time.perf_counter() - started

    def take_turn(options: list[str] | None, prompt: str) -> float:
        if is_cached:
            hash_file()
        else:
            with file.open("rb") as stream:
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        if options is None:
            return hash_file()
        return time_from_nothing(["treespec", "run", str(file), prompt, "--max-tokens", "1", *options])

    contenders = {name: partial(take_turn, options) for name, options in _CONTENDERS.items()}
    times = take_turns(contenders, [BenchPrompt("", "Why is the sky blue?", 1)] * repeats, progress)
    write(f"With the file {'in the page cache' if is_cached else 'on disk'}:\n")
    for name, seconds in times.items():
        median, listed = statistics.median(seconds), ", ".join(f"{each:.2f}" for each in seconds)
        write(f"{name}: {median:.2f} s ({listed}), {median / statistics.median(times[_HASHING]):.1f}x\n")


def import_file(file: Path, home: Path) -> Bundle:
    """Import the file as a first run does, without a warm table, and print the peak memory and the bundle's size."""
    command = [sys.executable, "-m", "treespec_export", str(file), "-o", str(home / "bundle"), "--warm-prompts", "0"]
    write(f"Peak memory of the import: {peak_resident(command, env=offline_in(home)) / 1e9:.2f} GB\n")
    size = sum(each.stat().st_size for each in (home / "bundle").iterdir())
    write(f"Bundle: {size / 1e6:,.1f} MB, {size / file.stat().st_size:.3f}x the file\n")
    return Bundle.open(home / "bundle", no_progress)


def compare_token_ids(bundle: Bundle, checkpoint: Path) -> None:
    """Tokenize the built-in prompts, and seeded mixtures of their words with many scripts and all added tokens."""
    own, original = (load_tokenizer(folder / TOKENIZER) for folder in (bundle.folder, checkpoint))
    texts, rng = [prompt.text for prompt in read_prompts(BUILT_IN_PROMPTS)], random.Random(0)
    added = [token.content for token in original.get_added_tokens_decoder().values()]
    scripts = ["".join(chr(start + rng.randrange(96)) for _ in range(4)) for start in _SCRIPTS * 100]
    kinds = [" ".join(texts).split(), added or _PIECES, scripts, _PIECES]
    texts += ["".join(rng.choice(rng.choice(kinds)) for _ in range(20)) for _ in range(5000)]
    same = sum(own.encode(text).ids == original.encode(text).ids for text in texts)
    write(f"Token ids: as tokenizer.json's for {same:,} of {len(texts):,} texts\n")


def compare_logits(bundle: Bundle, file: Path, checkpoint: Path, work: Path, progress: Progress) -> None:
    ids, output = verified_ids(bundle), work / "logits.npy"
    reference = dequantized_logits(file, checkpoint, ids)
    llama.write_logits(file, work, ids, output)
    for name, logits in {"treespec": bundle_logits(bundle, ids, progress), llama.NAME: np.load(output)}.items():
        found = measure_agreement(reference, logits)
        write(f"KL of {name} from the file's weights in fp32, over {len(ids)} tokens: {found.divergence:.5f}, ")
        write(f"with the same top token for {found.same_top_token:.1%}\n")


@click.command()
@click.argument("model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
@click.option("--work", type=click.Path(path_type=Path), required=True, help="As for against_peers.py.")
@click.option("--gguf", "kind", default="Q4_K_M", show_default=True, help="The type, as llama-quantize names it.")
@click.option("--repeats", default=3, help="Of the timings. 0 skips them.")
@click.option("--quality/--no-quality", default=True, help="Compare the logits with transformers', in fp32.")
def measure(model: str, work: Path, kind: str, repeats: int, quality: bool) -> None:
    """Convert MODEL with llama.cpp, and import the file. A drafter is used only if it is downloaded already."""
    if quality:
        require_reference()
    bars, work = progress_bars(), work.absolute()
    checkpoint, name = find_checkpoint(model, bars)
    file = llama.convert(checkpoint, name, work, kind)
    write(f"{file.name}: {file.stat().st_size / 1e6:,.1f} MB\n")
    for is_cached in (False, True) if repeats else ():
        time_first_token(file, is_cached, repeats, bars)
    with tempfile.TemporaryDirectory() as home:
        bundle = import_file(file, Path(home))
        compare_token_ids(bundle, checkpoint)
        if quality:
            compare_logits(bundle, file, checkpoint, work, bars)


if __name__ == "__main__":
    run_program(measure)
