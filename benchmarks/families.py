"""Measures Gemma 4 and gpt-oss on the CPU, with random weights in their real shapes. It needs Linux."""

import json
import mmap
import resource
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import click
import numpy as np
import psutil
from against_peers import compare
from peers import llama
from random_bundles import write_empty_checkpoint, write_random_cpu_bundle
from random_checkpoints import (
    GEMMA4_26B_A4B,
    GEMMA4_31B,
    GEMMA4_E2B,
    GPT_OSS_20B,
    GPT_OSS_TOKENS,
    cut,
    write_tokenizer,
)

from treespec.backends.base import Batch
from treespec.backends.cpu.backend import CpuBackend
from treespec.backends.cpu.native import NativeOperators
from treespec.bundle.manifest import TOKENIZER, Bundle
from treespec.cli.terminal import progress_bars, run_program, write
from treespec.diagnostics.bench import BUILT_IN_PROMPTS, read_prompts
from treespec.errors import TreespecError
from treespec.utils.progress import no_progress
from treespec_export.checkpoint.gguf.model import GgufModel
from treespec_export.checkpoint.gguf.tokenizer import build_tokenizer
from treespec_export.checkpoint.hub import download_checkpoint
from treespec_export.pipeline import export
from treespec_export.steps.sources import read_source

# Each shape, and the layers that it is cut to.
SHAPES = {"E2B": (GEMMA4_E2B, 20), "26B-A4B": (GEMMA4_26B_A4B, 6), "31B": (GEMMA4_31B, 6), "gpt-oss": (GPT_OSS_20B, 4)}
_PLAIN_TEMPLATE = "{{ bos_token }}{% for message in messages %}{{ message.content }}{% endfor %}"

shape_option = click.option("--shape", type=click.Choice(list(SHAPES)), required=True)
layers_option = click.option(
    "--layers", type=click.IntRange(2), help="Whole periods of the pattern.  [default: 4 to 20]"
)
work_option = click.option("--work", type=click.Path(path_type=Path), required=True, help="As for against_peers.py.")


def prepare(shape: str, layers: int | None, work: Path) -> Path:
    """Return a folder in `work` with model.gguf and its bundle, which are made if they are missing.

    Both engines get the same bits: Q4_0 in Gemma's layers, MXFP4 in gpt-oss's experts, and 8 bits for all else.
    """
    config, work = cut(SHAPES[shape][0], layers or SHAPES[shape][1]), work.absolute()
    folder, is_gemma = work / f"{shape}-{config['num_hidden_layers']}", shape != "gpt-oss"
    if not (folder / "model.gguf").exists():
        work.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=work) as scratch:
            checkpoint = write_empty_checkpoint(Path(scratch), config, 256)
            if is_gemma:
                _write_gemmas_tokenizer(checkpoint, work)
            else:
                original = download_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct", progress_bars())
                write_tokenizer(checkpoint, GPT_OSS_TOKENS, original)
            llama.write_random(checkpoint, checkpoint / "model.gguf", work, "Q4_0" if is_gemma else "Q8_0")
            folder.mkdir(exist_ok=True)
            (checkpoint / "model.gguf").replace(folder / "model.gguf")
    if not (folder / "bundle").exists():
        export(folder / "model.gguf", folder / "bundle", backends=["cpu"], warm_prompts=0, progress=progress_bars())
    return folder


def _write_gemmas_tokenizer(folder: Path, work: Path) -> None:
    vocabulary = GgufModel(llama.source_folder(work) / "models" / "ggml-vocab-gemma-4.gguf")
    build_tokenizer(vocabulary.metadata, 1 << 18).save(str(folder / TOKENIZER))
    settings = {"tokenizer_class": "GemmaTokenizer", "bos_token": "<bos>", "eos_token": "<eos>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": _PLAIN_TEMPLATE}))


class ExpertPages:
    """Counts the pages of the packed experts that a pass reads, by dropping them first, so that each read is a fault.

    The experts are then zeros, which changes what later layers choose, but not how a choice is read.
    """

    def __init__(self, backend: CpuBackend) -> None:
        if not isinstance(operators := backend._operators, NativeOperators):
            raise TreespecError("Only treespec's own CPU kernels have packed experts. Unset TREESPEC_CPU_KERNELS.")
        self.matrices = [matrix for name, matrix in operators.matrices.items() if ".experts." in name]
        if not self.matrices:
            raise TreespecError("This shape has no experts. Choose 26B-A4B or gpt-oss.")
        whole = self.matrices[0].base
        assert isinstance(whole, np.ndarray) and isinstance(whole.base, memoryview)
        assert isinstance(whole.base.obj, mmap.mmap)
        self._memory: mmap.mmap = whole.base.obj
        page = mmap.PAGESIZE
        self._memory.madvise(mmap.MADV_NOHUGEPAGE)
        starts = [matrix.ctypes.data - whole.ctypes.data for matrix in self.matrices]
        spans = zip(starts, self.matrices, strict=True)
        self._pages: list[range] = [range(-(-start // page), (start + each.nbytes) // page) for start, each in spans]
        self._first_page: int = whole.ctypes.data // page

    def drop(self) -> None:
        for pages in self._pages:
            self._memory.madvise(mmap.MADV_DONTNEED, pages.start * mmap.PAGESIZE, len(pages) * mmap.PAGESIZE)

    def touched(self, run: Callable[[], object]) -> list[np.ndarray]:
        """Return for each matrix a flag for each page: whether `run` has read it."""
        self.drop()
        run()
        flags = []
        with Path("/proc/self/pagemap").open("rb", buffering=0) as pagemap:
            for pages in self._pages:
                pagemap.seek(8 * (self._first_page + pages.start))
                flags.append(np.frombuffer(pagemap.read(8 * len(pages)), np.int64) < 0)  # the top bit: it is present
        return flags

    def count_reads(self, run: Callable[[], object]) -> int:
        """Count the pages that `run` reads while a thread keeps dropping them, so that a later read counts again."""

        def keep_dropping() -> None:
            while not done.wait(0.001):
                self.drop()

        def count_faults() -> int:
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            run()
            return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

        run()
        elsewhere, done = count_faults(), threading.Event()
        self.drop()
        (dropper := threading.Thread(target=keep_dropping)).start()
        faults = count_faults()
        done.set()
        dropper.join()
        return faults - elsewhere


@click.group()
def main() -> None:
    pass


@main.command()
@shape_option
@layers_option
@work_option
@click.option("--prompts", "count", default=6, help="How many replies each engine writes.")
@click.option("--max-tokens", default=64)
@click.option("--threads", default=2)
def speed(shape: str, layers: int | None, work: Path, count: int, max_tokens: int, threads: int) -> None:
    """Compare plain decoding with llama.cpp's."""
    folder = prepare(shape, layers, work)
    shortest = sorted((prompt.text for prompt in read_prompts(BUILT_IN_PROMPTS)), key=len)[:count]
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in shortest))
    options = [f"--gguf={folder}/model.gguf", f"--bundle={folder}/bundle", f"--prompts={folder}/prompts.jsonl"]
    options += [f"--work={work}", f"--max-tokens={max_tokens}", f"--threads={threads}"]
    options += ["--tree=off", "--peer=llama:plain", "--no-quality", "--no-memory"]
    compare.main([f"{folder}/bundle", *options], standalone_mode=False)


@main.command()
@shape_option
@layers_option
@work_option
@click.option("--rows", "row_counts", multiple=True, default=[1, 4, 16, 64])
@click.option("--threads", default=2)
def experts(shape: str, layers: int | None, work: Path, row_counts: list[int], threads: int) -> None:
    """Give the bytes of experts that a pass reads, beside those of the experts that its tokens choose."""
    bundle = Bundle.open(prepare(shape, layers, work) / "bundle", no_progress)
    with closing(CpuBackend(bundle, 2048, threads)) as backend:
        pages, cache, dims = ExpertPages(backend), backend.new_cache(), bundle.manifest.shape.experts
        assert dims
        tokens = np.random.default_rng(0).integers(1000, 40_000, max(row_counts)).tolist()

        def run(batches: Sequence[list[int]]) -> None:
            cache.truncate(0)
            for batch in batches:
                backend.forward(Batch.causal(batch, len(cache.tokens)), cache)
                cache.commit(range(len(batch)))

        total, page = sum(matrix.nbytes for matrix in pages.matrices), mmap.PAGESIZE
        write(
            f"All experts take {total / 1e6:,.1f} MB, and a token's {total * dims.chosen / dims.count / 1e6:,.1f} MB.\n"
        )
        write("| Tokens | Chosen, MB | Touched, MB | Read, MB | Read with a pass for each token, MB |\n")
        for rows in row_counts:
            together, apart = partial(run, [tokens[:rows]]), partial(run, [[token] for token in tokens[:rows]])
            # A token's choice shows when it runs alone: the experts whose middle it reads.
            middles = (np.arange(dims.count) + 0.5) / dims.count
            shares = [flags[(middles * len(flags)).astype(int)].mean() for flags in pages.touched(apart)]
            chosen = sum(share * matrix.nbytes for share, matrix in zip(shares, pages.matrices, strict=True))
            touched = page * sum(flags.sum() for flags in pages.touched(together))
            sizes = (chosen, touched, page * pages.count_reads(together), page * pages.count_reads(apart))
            write(f"| {rows} | " + " | ".join(f"{size / 1e6:,.1f}" for size in sizes) + " |\n")


@main.command()
@click.option("--context", default=8192)
def sizes(context: int) -> None:
    """Give the memory of Gemma 4 31B's full KV cache, and the size of gpt-oss-20b's weights in a bundle."""
    with tempfile.TemporaryDirectory() as folder:
        narrow = GEMMA4_31B | {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 512}  # with the same cache
        bundle, memory = write_random_cpu_bundle(Path(folder), narrow, 512), psutil.Process().memory_info
        with closing(CpuBackend(bundle, context, 2)) as backend:
            before, cache = memory(), backend.new_cache()
            cache.fill(context - 1)
            backend.forward(Batch.causal([0], context - 1), cache)
            resident, mapped = memory().rss - before.rss, memory().vms - before.vms
            write(f"Gemma 4 31B's cache at {context:,} tokens: {resident / 1e9:.3f} GB resident, ")
            write(f"{mapped / 1e9:.3f} GB mapped, and {cache.nbytes / 1e9:.3f} GB by its own count\n")
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = write_empty_checkpoint(Path(folder), GPT_OSS_20B, GPT_OSS_TOKENS)
        size = read_source(checkpoint, None, None, None, no_progress).weights_size
        write(f"gpt-oss-20b's weights, as the exporter lays them out by default: {size / 1e9:.3f} GB\n")


if __name__ == "__main__":
    run_program(main)
