"""What a round costs on the host, which on a GPU decides the speed. docs/performance.md has the figures.

A real model answers once on the CPU while its passes are recorded. The same requests then run against a backend that
hands the recording back at no cost, as a GPU's would: top logits, and on request a full row of 152,000. With
--domino the model has a drafter with random weights and the published block, whose lattices are handed back too.
"""

import json
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.resources import files
from pathlib import Path
from typing import Any
from unittest import mock

import click
import numpy as np
from random_checkpoints import write_domino

from treespec import Model
from treespec.arrays import Floats, Ints
from treespec.backends import Backend, BlockScores, Rows, Scores
from treespec.backends.buffers import TREE_BUCKETS
from treespec.bench import BUILT_IN_PROMPTS, read_prompts
from treespec.budget import CalibratedBudget
from treespec.cli.terminal import progress_bars, run_program, write
from treespec.correction import Correction
from treespec.drafters import Limits
from treespec.drafters.networks import BlockNetwork
from treespec.drafters.pace import Pace
from treespec.latency import Profile
from treespec.lattice import LANES, Search, grow
from treespec.loading import Loaded
from treespec.store import local_folder
from treespec.tree import Tree
from treespec_export.hub import download_checkpoint
from treespec_export.pipeline import export

VOCABULARY = 152_000
SETTINGS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "top-k 20, top-p 0.9": {"temperature": 0.7, "top_k": 20, "top_p": 0.9},
    "temperature 0.7": {"temperature": 0.7},
}
REQUESTS = (
    "Now write a short story about a lighthouse keeper.",
    "Now explain how vaccines work.",
    "Now write a Python function that merges two sorted lists.",
    "Now summarise what the requests above are about.",
)


@dataclass
class RecordedScores:
    tokens: list[int]
    ids: Ints
    logits: Floats
    log_totals: dict[int, float]
    full_rows: dict[int, Floats]
    source: Scores | None  # while it is being recorded

    def log_total(self, row: int) -> float:
        if self.source:
            self.log_totals[row] = self.source.log_total(row)
        return self.log_totals[row]

    def full(self, row: int) -> Floats:
        if self.source:  # the added tokens are too unlikely ever to be drawn, but cost as much to consider
            logits = self.source.full(row)
            self.full_rows[row] = np.pad(logits, (0, VOCABULARY - len(logits)), constant_values=logits.max() - 40)
        return self.full_rows[row]


class ReplayingBackend:
    """Records the passes of `real` until `replay` is called."""

    name, prefill_chunk, reach = "replay", 256, 256
    buckets: Sequence[int] = ()
    max_tree_depth: int | None = None

    def __init__(self, loaded: Loaded) -> None:
        real, self._bundle = loaded.backend, loaded.bundle
        self._real: Backend | None = real
        self._blocks: list[BlockScores] = []
        self.capacity = real.capacity
        self.committed: list[int] = []
        self._passes: list[RecordedScores] = []
        real.rewind(0)

    @cached_property
    def _correction(self) -> Correction:
        return Correction(self._bundle)

    def replay(self) -> None:
        self._real, self.committed, self._passes[-1].source = None, [], None
        self._upcoming: Iterator[RecordedScores] = iter(self._passes)
        self._upcoming_blocks = iter(self._blocks)

    def draft(self, root: int, search: Search) -> BlockScores:
        if self._real is None:
            return next(self._upcoming_blocks)
        assert self._bundle.manifest.block_drafter
        search = Search(LANES, self._bundle.manifest.block_drafter.depth)
        scores = self._real.draft(root, search)
        lattice = grow(root, search, self._correction.expansion(scores, exact=False))
        arrays = scores.ids.copy(), scores.logits.copy(), scores.log_totals.copy()
        self._blocks.append(BlockScores(*arrays, mock.NonCallableMock(), mock.NonCallableMock(), lattice))
        return self._blocks[-1]

    def run(self, rows: Rows) -> RecordedScores:
        self._pending = rows.tokens.tolist()
        if self._real is None:
            recorded = next(self._upcoming)
            assert recorded.tokens == self._pending
            return recorded
        if self._passes:
            self._passes[-1].source = None
        scores = self._real.run(rows)
        self._passes.append(RecordedScores(self._pending, scores.ids.copy(), scores.logits.copy(), {}, {}, scores))
        return self._passes[-1]

    def keep(self, path: Sequence[int]) -> None:
        self.committed += [self._pending[row] for row in path]
        if self._real:
            self._real.keep(path)

    def rewind(self, length: int) -> None:
        del self.committed[length:]
        if self._real:
            self._real.rewind(length)

    def fill(self, length: int) -> None:
        raise AssertionError("the profile is given")

    def close(self) -> None:
        """The real backend is not its own."""


class CostedBudget(CalibratedBudget):
    """Does all the work of sizing a tree, and then takes the whole draft, so that every run has the same trees."""

    def limits(self, context: int, limits: Limits) -> Limits:
        self._rest = 0
        super().limits(context, limits)
        return replace(limits, prices=self)

    def size(self, draft: Tree) -> int:
        self._since_plain = 0
        super().size(draft)
        return len(draft)


class PayingPace(Pace):
    """That of a network which always earns its time."""

    def record(self, added_s: float | None, *costs: Any) -> None:
        super().record(None if added_s is None else 1e6, *costs)


def answer_all(loaded: Loaded, backend: Backend, prompts: list[str], options: dict[str, Any]) -> tuple[float, int, int]:
    """The seconds, rounds and tokens after each first token, through the whole API down to text."""
    network = BlockNetwork(backend, loaded.bundle) if loaded.network else None
    with mock.patch("treespec.drafters.merged.Pace", PayingPace):
        model, seconds, rounds, tokens = Model(replace(loaded, backend=backend, network=network)), 0.0, 0, 0
    rows = list(TREE_BUCKETS)
    flat = Profile(loaded.setup, "estimated", "flat", "any", rows, [0], [[4.0] * len(rows)], padded=True)
    strategies = model._session._strategies
    strategy = replace(strategies.choose("auto", options["budget"]), budget=CostedBudget(flat))
    mock.patch.object(strategies, "choose", lambda *_: strategy).start()
    for prompt in prompts:
        stream = model.stream(prompt, **options)
        next(stream)
        started = time.perf_counter()
        events = list(stream)
        seconds += time.perf_counter() - started
        rounds += len(events)
        tokens += sum(len(event.token_ids) for event in events)
    return seconds, rounds, tokens


def long_prompts(loaded: Loaded, context: int) -> list[str]:
    texts = [prompt.text for prompt in read_prompts(BUILT_IN_PROMPTS)]
    texts += files("treespec_export").joinpath("warmup_prompts.txt").read_text("utf-8").splitlines()
    ids = loaded.tokenizer.encode("\n\n".join(texts * 2)).ids[:context]
    return [f"{loaded.tokenizer.decode(ids)}\n\n{request}" for request in REQUESTS]


@click.command()
@click.argument("model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--nodes", default=32)
@click.option("--context", default=4000, help="Tokens before each request.")
@click.option("--max-tokens", default=128)
@click.option("--repeats", default=9)
@click.option("--domino", is_flag=True)
def measure(model: str, domino: bool, **settings: int) -> None:
    bars = progress_bars()
    with tempfile.TemporaryDirectory() as work:
        if domino:
            checkpoint = local_folder(model) or download_checkpoint(model, bars)
            drafter = write_domino(
                Path(work, "domino"), json.loads((checkpoint / "config.json").read_text()), 1, 64, 64
            )
            model = str(
                export(checkpoint, Path(work, "bundle"), drafter=drafter, warm_prompts=16, progress=bars)[0].folder
            )
        with closing(Loaded.open(model, "cpu", None, None, bars)) as loaded:
            compare(loaded, **settings)


def compare(loaded: Loaded, nodes: int, context: int, max_tokens: int, repeats: int) -> None:
    bars = loaded.progress
    prompts, contenders = long_prompts(loaded, context), {}
    for index, (name, sampling) in enumerate(SETTINGS.items()):
        bars("Recording", index, len(SETTINGS))
        backend = ReplayingBackend(loaded)
        options = {"budget": nodes, "max_tokens": max_tokens, "seed": 0, **sampling}
        answer_all(loaded, backend, prompts, options)
        contenders[name] = backend, options
    bars("Recording", len(SETTINGS), len(SETTINGS))

    runs: dict[str, list[tuple[float, int, int]]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, (backend, options) in contenders.items():
            backend.replay()
            runs[name].append(answer_all(loaded, backend, prompts, options))
    for name, results in runs.items():
        times, (_, rounds, tokens) = [1000 * seconds / rounds for seconds, rounds, _ in results], results[0]
        spread = f"{min(times):.2f} to {max(times):.2f}"
        write(f"{name:<22}{statistics.median(times):.2f} ms a round ({spread}), {tokens / rounds:.2f} tokens a round\n")


if __name__ == "__main__":
    run_program(measure)
