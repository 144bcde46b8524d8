"""Tokens a round of `auto` and of the papers' rules, and `auto`'s speed under made-up costs.

Neither depends on this machine: the first counts rounds, and the second runs on a clock that only the costs move.
"""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import click
import numpy as np

from treespec.backends.base import Backend, Batch, Logits
from treespec.cli.terminal import run_program, write
from treespec.core.beam_search import BeamSearchConfig, BeamSearchResult
from treespec.core.options import MAX_BUDGET, Options
from treespec.decoding.speculative.sequence import decode
from treespec.decoding.speculative.strategies import Strategies
from treespec.diagnostics.bench import read_prompts
from treespec.drafters.neural.block_draft_model import NeuralDrafter
from treespec.drafters.neural.rules import RULES
from treespec.engine.loader import LoadedModel
from treespec.profiling.profile import Profile
from treespec.sampling.sampler import Sampler
from treespec.utils.progress import no_progress

# Milliseconds for a pass of that many rows.
COSTS: dict[str, Callable[[int], float]] = {
    "flat": lambda rows: 10 + 0.02 * rows,
    "steep": lambda rows: 6 + 4 * rows,
    "stepped": lambda rows: 10 * -(-rows // 8),
}
FIXED_BUDGETS = (1, 2, 3, 5, 7, 11, 15, 23, 31, 63, 127)


class Simulation:
    """Real passes, charged by a table."""

    def __init__(self, loaded: LoadedModel, costs: Callable[[int], float], network_ms: float, flaw: str | None) -> None:
        assert loaded.network
        self.now = 0.0
        self._loaded, self._costs, self._network_ms, self._flaw = loaded, costs, network_ms, flaw
        self._backend: Backend = _with_method(loaded.backend, run=self._run)
        self._network: NeuralDrafter = _with_method(loaded.network, guess=self._guess)
        rows = list(range(1, MAX_BUDGET + 2))
        self._profile = Profile(loaded.setup, "estimated", "made up", "any", rows, [0], [list(map(costs, rows))])

    def _run(self, rows: Batch) -> Logits:
        self.now += self._costs(len(rows.tokens)) / 1000
        return self._loaded.backend.run(rows)

    def _guess(self, text: Sequence[int], search: BeamSearchConfig) -> list[BeamSearchResult]:
        assert self._loaded.network
        self.now += self._network_ms / 1000
        lattices = self._loaded.network.guess(text, search)
        if self._flaw:  # nearly all the probability goes to each best token
            lattices = [replace(each, log_probs=_sharpened(each.log_probs)) for each in lattices]
        if self._flaw == "wrong":
            lattices = [replace(each, ids=(each.ids + 1) % self._loaded.setup.shape.vocab) for each in lattices]
        return lattices

    def answer(self, prompts: list[list[int]], rule: str, budget: int | None, **sampling: Any) -> tuple[float, float]:
        """Tokens a round, and speed against plain decoding. Each prompt starts from the bundle's own state."""
        tokens, rounds, seconds, end_ids = 0, 0, 0.0, self._loaded.bundle.manifest.text.end_ids
        for seed, prompt in enumerate(prompts):
            strategies = Strategies(self._loaded.warm_table, lambda: self._profile, self._network, lambda: self.now)
            sampler, started = Sampler(Options(seed=seed, **sampling), prompt), None
            self._loaded.forget()
            for step in decode(self._backend, prompt, 160, sampler, strategies.choose(rule, budget), lambda: self.now):
                ends = [index + 1 for index, token in enumerate(step.tokens) if token in end_ids]
                if started is not None:
                    tokens, rounds = tokens + min(ends, default=len(step.tokens)), rounds + 1
                elif step.tokens:
                    started = self.now
                if ends:
                    break
            seconds += self.now - (started or 0)
        return tokens / rounds, tokens * self._costs(1) / 1000 / seconds


def _with_method(original: Any, **methods: Any) -> Any:
    return type("Changed", (), {"__getattr__": lambda _, name: methods.get(name) or getattr(original, name)})()


def _sharpened(log_probs: Any) -> Any:
    scaled = 4 * (log_probs - log_probs[..., :1])
    return scaled - np.log(np.exp(scaled).sum(axis=-1, keepdims=True))


def compare_rules(loaded: LoadedModel, prompts: list[list[int]]) -> None:
    simulation = Simulation(loaded, COSTS["flat"], 0, None)
    for budget in (16, 64):
        rules = [rule for rule in ("goose", *RULES, "auto") if rule != "bastion"]  # it is ddtree with another size
        figures = (f"{rule} {simulation.answer(prompts, rule, budget)[0]:.2f}" for rule in rules)
        write(f"Budget {budget}: {', '.join(figures)}\n")


def compare_noise(loaded: LoadedModel, prompts: list[list[int]]) -> None:
    simulation = Simulation(loaded, COSTS["flat"], 0, None)
    for temperature in (0.7, 1.0):
        reading = simulation.answer(prompts, "auto", 16, temperature=temperature)[0]
        with mock.patch.object(Sampler, "noise", return_value=None):
            blind = simulation.answer(prompts, "auto", 16, temperature=temperature)[0]
        write(f"Temperature {temperature}, budget 16: {reading:.2f} reading the noise, {blind:.2f} without\n")


def compare_sizes(loaded: LoadedModel, prompts: list[list[int]]) -> None:
    for flaw in ("overconfident", "wrong"):
        for name, costs in COSTS.items():
            simulation = Simulation(loaded, costs, 0.25 * costs(1), flaw)
            fixed = {budget: simulation.answer(prompts, "auto", budget)[1] for budget in FIXED_BUDGETS} | {0: 1.0}
            best, sized = max(fixed, key=fixed.__getitem__), simulation.answer(prompts, "auto", None)[1]
            write(f"{flaw}, {name}: auto {sized:.3f}x, and the best fixed budget, {best}, {fixed[best]:.3f}x\n")


COMPARISONS = {"rules": compare_rules, "noise": compare_noise, "sizes": compare_sizes}


@click.command()
@click.argument("comparison", type=click.Choice(list(COMPARISONS)))
@click.argument("model")
@click.option("--drafter")
@click.option("--prompts", "path", type=click.Path(path_type=Path), required=True, help="As for treespec bench.")
@click.option("--count", default=50, help="Of the file's first prompts.")
def measure(comparison: str, model: str, drafter: str | None, path: Path, count: int) -> None:
    with closing(LoadedModel.open(model, "cpu", None, None, no_progress, drafter)) as loaded:
        prompts = [loaded.encoder.encode(prompt.text, Options()) for prompt in read_prompts(path)[:count]]
        COMPARISONS[comparison](loaded, prompts)


if __name__ == "__main__":
    run_program(measure)
