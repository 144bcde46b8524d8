"""What a diffusion model's cache saves, and what a model with LLaDA2-mini's shapes costs."""

import statistics
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click
from large_export import measure_export
from random_checkpoints import LLADA2_MINI, write_llada2

import treespec
from treespec.backends.base import Batch
from treespec.cli.terminal import progress_bars, run_program, write
from treespec.decoding.diffusion.spans import Edges, SpanCache
from treespec.diagnostics.bench import read_prompts, take_turns


class NoCache(SpanCache):
    """Every pass computes the whole text again, as the authors' sampler does."""

    def prefill(self, tokens: Sequence[int], edges: Edges) -> Iterator[int]:
        self._edges = [0]
        self.backend.rewind(0)
        return iter(())


def compare_caching(model: treespec.Model, prompts: Path, **options: Any) -> None:
    def answer(kind: type[SpanCache], prompt: str) -> treespec.Reply:
        model.reset()
        model._session.loaded.span_caches[0] = kind(model._session.loaded.backend)
        return model.generate(prompt, **options)

    contenders = {kind.__name__: partial(answer, kind) for kind in (SpanCache, NoCache)}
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
    """Four layers with random weights. WORK needs room for 9 GB."""
    if not (work / "target" / "tokenizer.json").exists():
        write_llada2(work / "target", LLADA2_MINI | {"num_hidden_layers": 4})
    measure_export(work, "--backend", "cpu")
    with treespec.load(work / "bundle", backend="cpu") as model:
        backend, times = model._session.loaded.backend, {rows: list[float]() for rows in (1, 32, 512)}
        backend.fill(256)
        for rows in [*times] * 7:
            backend.rewind(256)
            started = time.perf_counter()
            backend.run(Batch.causal(range(0, 97 * rows, 97), 256))
            times[rows].append(1000 * (time.perf_counter() - started))
        write("".join(f"{statistics.median(each):.0f} ms for {rows} rows\n" for rows, each in times.items()))


if __name__ == "__main__":
    run_program(main)
