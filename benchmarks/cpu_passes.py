"""Times a forward pass with each set of CPU operators, by the tokens in the batch and the tokens in the KV cache."""

import os
import statistics
import time
from itertools import product

import click

from treespec.backends.base import Batch
from treespec.backends.cpu.backend import CpuBackend
from treespec.backends.cpu.native import KERNELS_VARIABLE, STOCK, choose_kernels
from treespec.bundle.resolve import open_bundle
from treespec.cli.terminal import progress_bars, run_program, write


@click.command()
@click.argument("model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
@click.option("--kernels", multiple=True, default=[choose_kernels()[0], STOCK])
@click.option("--rows", "row_counts", multiple=True, default=[1, 2, 4, 8, 16])
@click.option("--context", "contexts", multiple=True, default=[256, 2000, 8000])
@click.option("--threads", default=2)
@click.option("--repeats", default=7)
def measure(
    model: str, kernels: list[str], row_counts: list[int], contexts: list[int], threads: int, repeats: int
) -> None:
    bundle, backends = open_bundle(model, progress_bars()), {}
    caches = {}
    for name in kernels:
        os.environ[KERNELS_VARIABLE] = name
        backends[name] = CpuBackend(bundle, max(contexts) + max(row_counts), threads)
        caches[name] = backends[name].new_cache()
        caches[name].fill(max(contexts))
    times: dict[tuple[str, int, int], list[float]] = {}
    for _, context, rows, name in product(range(repeats), contexts, row_counts, kernels):
        caches[name].truncate(0)
        caches[name].tokens += [0] * context  # the slots were filled above
        started = time.perf_counter()
        backends[name].forward(Batch.causal([0] * rows, context), caches[name])
        times.setdefault((name, context, rows), []).append(1000 * (time.perf_counter() - started))
    write(f"{'milliseconds, by tokens':<28}" + "".join(f"{rows:>8}" for rows in row_counts) + "\n")
    for context, name in product(contexts, kernels):
        medians = (statistics.median(times[name, context, rows]) for rows in row_counts)
        write(f"{f'{name}, {context} cached':<28}" + "".join(f"{median:>8.1f}" for median in medians) + "\n")
    if {1, 8, 16} <= set(row_counts):
        one, eight, sixteen = (statistics.median(times[kernels[0], contexts[0], rows]) for rows in (1, 8, 16))
        write(f"8 tokens take {eight / max(one, sixteen - eight):.2f} times the larger of their memory time, which is ")
        write("that of 1 token, and their arithmetic time, which is what 8 more tokens add.\n")


if __name__ == "__main__":
    run_program(measure)
