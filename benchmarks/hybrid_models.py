"""Measures recurrent layers on the CPU, with random weights in the shapes of Qwen3.5's models."""

import ctypes
import statistics
import tempfile
import time
from pathlib import Path

import click
import numpy as np
import psutil
from random_bundles import write_random_cpu_bundle
from random_checkpoints import QWEN3_5_SHAPES, QWEN3_5_TOKENS, cut, write_qwen3

from treespec.backends.base import TreeBatch
from treespec.backends.cpu.backend import CpuBackend
from treespec.backends.cpu.threads import CpuThreads
from treespec.backends.kv_cache import KVCache
from treespec.cli.terminal import progress_bars, run_program, write
from treespec.core.tree import Tree
from treespec_cpu.program import Failure, GatedDeltaNet, Head, Pass, Program
from treespec_export.checkpoint.hub import download_checkpoint

shape_option = click.option("--shape", type=click.Choice(list(QWEN3_5_SHAPES)), required=True)
layers_option = click.option("--layers", type=click.IntRange(4), help="Cut the model to this many.")


class SplitThreads(CpuThreads):
    """Threads that can leave out all of a pass but its linear attention, whose inputs are then an earlier pass's."""

    is_recurrent_only = False

    def run(self, variant: int, program: Program, batch: Pass, head: Head) -> Failure | None:
        if self.is_recurrent_only:
            ctypes.memset(head.values, 0, 4 * head.rows * head.top)  # the backend refuses logits that are not finite
            program, head = Program([each for each in program.arguments if isinstance(each, GatedDeltaNet)]), Head()
        started = time.perf_counter()
        failure = super().run(variant, program, batch, head)
        self.seconds = time.perf_counter() - started
        return failure


def random_tree(size: int, generator: np.random.Generator) -> Tree:
    """Return a tree in which each node's parent is one of the four nodes before it, so that it is deep and branches."""
    tree = Tree.root(0)
    for node in range(1, size):
        tree.add(int(generator.integers(max(node - 4, 0), node)), int(generator.integers(QWEN3_5_TOKENS)), 1)
    return tree


def run_round(backend: CpuBackend, cache: KVCache, tree: Tree) -> None:
    """Verify a tree and accept the path to its last node, which the next pass replays."""
    backend.forward(TreeBatch(tree, len(cache.tokens), 1.0), cache)
    cache.commit(np.flatnonzero(tree.attention_mask()[-1]).tolist())


@click.group()
def main() -> None:
    pass


@main.command()
@click.argument("folder", type=click.Path(path_type=Path))
@shape_option
@layers_option
def checkpoint(folder: Path, shape: str, layers: int | None) -> None:
    """Write a checkpoint for against_peers.py. It has an MTP head, and a tokenizer that llama.cpp's converter knows."""
    tokenizer = download_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct", progress_bars())
    write_qwen3(folder, cut(QWEN3_5_SHAPES[shape], layers), QWEN3_5_TOKENS, tokenizer)


@main.command()
@shape_option
@layers_option
@click.option("--rows", "row_counts", multiple=True, default=[1, 16, 64])
@click.option("--threads", default=2)
@click.option("--repeats", default=5)
def passes(shape: str, layers: int | None, row_counts: list[int], threads: int, repeats: int) -> None:
    """Give linear attention's share of a pass, with its replay, and the memory that a tree takes."""
    generator, split, resident = np.random.default_rng(0), SplitThreads(threads), psutil.Process().memory_info
    with tempfile.TemporaryDirectory() as folder:
        bundle = write_random_cpu_bundle(Path(folder), cut(QWEN3_5_SHAPES[shape], layers), QWEN3_5_TOKENS)
        backend = CpuBackend(bundle, 2048, split)
        cache = backend.new_cache()
        cache.fill(256)
        for _ in range(2):
            run_round(backend, cache, Tree.root(0))
        before = resident().rss
        write("| Tokens | Pass, ms | Linear attention, ms | Share | Log, MB | Process grew by, MB |\n")
        for rows in sorted(row_counts):
            times: dict[bool, list[float]] = {False: [], True: []}
            for repeat in range(2 * repeats):  # a whole pass before each other one empties the CPU's caches
                split.is_recurrent_only = bool(repeat % 2)
                run_round(backend, cache, random_tree(rows, generator))
                times[split.is_recurrent_only].append(1000 * split.seconds)
                if not repeat:
                    grown = resident().rss - before
            whole, recurrent = map(statistics.median, times.values())
            assert cache.state
            write(f"| {rows} | {whole:,.0f} | {recurrent:,.1f} | {recurrent / whole:.1%} ")
            write(f"| {(cache.state.nbytes - cache.state_bytes) / 1e6:.0f} | {grown / 1e6:.0f} |\n")


if __name__ == "__main__":
    run_program(main)
