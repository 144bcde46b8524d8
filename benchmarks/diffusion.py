"""What a diffusion model's cache saves, and what a model with LLaDA2-mini's shapes costs."""

import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import click
from large_export import measure_export
from random_checkpoints import LLADA2_MINI, write_llada2

import treespec
from treespec.backends.base import Batch
from treespec.backends.cpu.backend import CpuBackend
from treespec.bundle.manifest import Bundle
from treespec.cli.terminal import progress_bars, run_program, write
from treespec.decoding.diffusion.spans import Edges, SpanCache
from treespec.diagnostics.bench import read_prompts, take_turns
from treespec.utils.cpu_info import default_threads


@contextmanager
def without_cache() -> Iterator[None]:
    """Make every forward pass compute the whole text again, as the authors' sampler does."""
    keep_matching = SpanCache.keep_matching

    def drop_all(cache: SpanCache, tokens: Sequence[int], edges: Edges) -> int:
        keep_matching(cache, [], [0])
        return edges[-1]  # as if all were cached, so that no prefill comes before the pass

    with mock.patch.object(SpanCache, "keep_matching", drop_all):
        yield


def compare_caching(model: treespec.Model, prompts: Path, **options: Any) -> None:
    def answer(uses_cache: bool, prompt: str) -> treespec.Reply:
        model.reset()
        with nullcontext() if uses_cache else without_cache():
            return model.generate(prompt, **options)

    contenders = {"cached": partial(answer, True), "uncached": partial(answer, False)}
    model.generate("abc", max_tokens=1, block_length=1)
    cached, uncached = take_turns(contenders, read_prompts(prompts), progress_bars()).values()
    same = sum(one.token_ids == other.token_ids for one, other in zip(cached, uncached, strict=True))
    fast, slow = (sum(reply.prefill_s + reply.decode_s for reply in replies) for replies in (cached, uncached))
    write(f"The same ids for {same} of {len(cached)} prompts, and {slow / fast:.2f} times as fast with the cache\n")


@click.group()
def main() -> None:
    pass


@main.command()
@click.argument("model")
@click.option("--prompts", type=click.Path(path_type=Path), required=True)
@click.option("--block-length", default=32)
@click.option("--max-tokens", default=128)
def cache(model: str, prompts: Path, **options: int) -> None:
    with treespec.load(model, progress=progress_bars()) as loaded:
        compare_caching(loaded, prompts, **options)


@main.command()
@click.argument("work", type=click.Path(path_type=Path))
def mini(work: Path) -> None:
    """Export and time four layers with random weights. WORK needs room for 9 GB."""
    if not (work / "target" / "tokenizer.json").exists():
        write_llada2(work / "target", LLADA2_MINI | {"num_hidden_layers": 4})
    measure_export(work, "--backend", "cpu")
    with closing(CpuBackend(Bundle.open(work / "bundle"), 1024, default_threads())) as backend:
        kv_cache, times = backend.new_cache(), {size: list[float]() for size in (1, 32, 512)}
        kv_cache.fill(256)
        for size in [*times] * 7:
            kv_cache.truncate(256)
            started = time.perf_counter()
            backend.forward(Batch.causal(range(0, 97 * size, 97), 256), kv_cache)
            times[size].append(1000 * (time.perf_counter() - started))
        write("".join(f"{statistics.median(each):.0f} ms for {size} tokens\n" for size, each in times.items()))


if __name__ == "__main__":
    run_program(main)
