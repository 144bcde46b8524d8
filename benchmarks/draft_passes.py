"""Times a draft model's forward passes as a share of its target's, on the CPU, in the order of a round."""

import statistics
import time

import click

from treespec.backends.base import Backend, TreeBatch
from treespec.backends.cpu.backend import CpuBackend
from treespec.backends.cpu.threads import CpuThreads
from treespec.backends.kv_cache import KVCache
from treespec.bundle.resolve import open_bundle
from treespec.cli.terminal import progress_bars, run_program, write
from treespec.core.tree import Tree

_DRAFT_PASSES = 3  # between two of the target's, which leave nothing of the draft model in the CPU's caches
_ROW_COUNTS = (1, 4, 8)


def _time_pass(backend: Backend, cache: KVCache, rows: int, context: int, reduced_head: bool) -> float:
    tree = Tree.root(0)
    for parent in range(rows - 1):
        tree.add(parent, parent + 1, 1)
    cache.truncate(context)
    started = time.perf_counter()
    backend.forward(TreeBatch(tree, context, 1.0, reduced_head=reduced_head), cache)
    return 1000 * (time.perf_counter() - started)


@click.command()
@click.argument("model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
@click.argument("drafter", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--context", default=256)
@click.option("--threads", default=2)
@click.option("--repeats", default=100)
def measure(model: str, drafter: str, context: int, threads: int, repeats: int) -> None:
    shared, bars = CpuThreads(threads), progress_bars()
    target, draft = (
        CpuBackend(open_bundle(name, bars), context + _ROW_COUNTS[-1], shared) for name in (model, drafter)
    )
    target_cache, draft_cache = target.new_cache(), draft.new_cache()
    target_cache.fill(context)
    draft_cache.fill(context)
    plain, drafts = [], {rows: list[float]() for rows in _ROW_COUNTS}
    for _ in range(repeats):
        for rows, times in drafts.items():
            plain.append(_time_pass(target, target_cache, 1, context, False))
            times += [_time_pass(draft, draft_cache, rows, context, True) for _ in range(_DRAFT_PASSES)]
    write(f"The model, 1 token: {(whole := statistics.median(plain)):.2f} ms\n")
    for rows, times in drafts.items():
        median = statistics.median(times)
        write(f"The drafter, {rows} tokens: {median:.2f} ms, a share of {median / whole:.3f}\n")


if __name__ == "__main__":
    run_program(measure)
