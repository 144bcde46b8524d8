"""What a round costs on the host, which on a GPU decides the speed. docs/performance.md has the figures.

A real model answers once on the CPU while its passes are recorded. The same requests then run through `GpuBackend`,
over a device that only hands the recording back: top logits, and on request a full row of 152,000. So staging the
inputs and taking the results are timed, and the driver's calls are not. With --domino the model has a drafter with
random weights and the published block, whose beam search results are handed back too.

Each checkout records and replays in a process of its own, with its own copy of replay/, and they take turns. The
comparison is refused unless they accept the same tokens in a round. Times are the CPU time of the whole process, which
other programs disturb less than the wall clock.
"""

import hashlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import click

from treespec import TreespecError
from treespec.cli.terminal import run_program, write

HERE = Path(__file__).resolve().parent
SAMPLINGS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "top-k 20, top-p 0.9": {"temperature": 0.7, "top_k": 20, "top_p": 0.9},
    "temperature 0.7": {"temperature": 0.7},
}

Worker = Callable[[dict[str, Any]], dict[str, float]]


@contextmanager
def worker_for(checkout: Path, folder: Path, model: str, domino: bool) -> Iterator[Worker]:
    """Start replay/worker.py with that checkout's packages. Yield a function that asks it for one timed replay."""
    if not (checkout / "runtime" / "treespec").is_dir():
        raise TreespecError(f"{checkout} is not a checkout of treespec.")
    paths = [checkout.resolve() / name for name in ("benchmarks", "runtime", "export", "plugins_trt", "plugins_cpu")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    command = [sys.executable, "-m", "replay.worker", json.dumps([str(folder), model, domino])]
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:

        def ask(request: dict[str, Any]) -> dict[str, float]:
            assert child.stdin and child.stdout
            recording = folder / f"{name_for(checkout.resolve(), request['context'], request['options'])}.pickle"
            print(json.dumps(request | {"file": str(recording)}), file=child.stdin, flush=True)
            if not (answer := child.stdout.readline()):
                raise TreespecError(f"The worker for {checkout} failed.")
            return dict(json.loads(answer))

        yield ask


def name_for(*settings: object) -> str:
    return hashlib.sha256(repr(settings).encode()).hexdigest()[:12]


@click.command()
@click.argument("model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--nodes", default=32)
@click.option("--context", default=4000, help="Tokens before each request.")
@click.option("--max-tokens", default=128)
@click.option("--repeats", default=9, type=click.IntRange(1))
@click.option("--domino", is_flag=True)
@click.option("--baseline", type=Path, help="Another checkout to compare with, with its libraries compiled.")
@click.option("--keep", type=Path, help="A folder that keeps the bundle and the recordings for the next run.")
def measure(
    model: str,
    nodes: int,
    context: int,
    max_tokens: int,
    repeats: int,
    domino: bool,
    baseline: Path | None,
    keep: Path | None,
) -> None:
    with ExitStack() as stack:
        folder = Path(keep or stack.enter_context(tempfile.TemporaryDirectory()), name_for(model, domino))
        folder.mkdir(parents=True, exist_ok=True)
        requests = {}
        for name, sampling in SAMPLINGS.items():
            options = {"budget": nodes, "max_tokens": max_tokens, "seed": 0, **sampling}
            requests[name] = {"context": context, "options": options}
        # The baseline goes first, so it exports the bundle: this checkout can read an older one's bundle.
        contenders: dict[str, tuple[Worker, bool]] = {}
        checkouts = ({"baseline": baseline} if baseline else {}) | {"this checkout": HERE.parent}
        for name, checkout in checkouts.items():
            worker = stack.enter_context(worker_for(checkout, folder, model, domino))
            for request in requests.values():  # which also warms it up
                worker(request | {"staging": False})
            contenders |= {f"{name}, without staging": (worker, False), f"{name}, with staging": (worker, True)}
        for name, request in requests.items():
            compare(name, request, contenders, repeats)


def compare(title: str, request: dict[str, Any], contenders: dict[str, tuple[Worker, bool]], repeats: int) -> None:
    """Print each contender's time, and the last one's as a multiple of it: the median of the turns' ratios."""
    turns = [[ask(request | {"staging": staging}) for ask, staging in contenders.values()] for _ in range(repeats)]
    if len({each["tokens"] for each in turns[0]}) > 1:
        raise TreespecError("The checkouts draft different trees, so their times cannot be compared.")
    write(f"{title}: {turns[0][0]['tokens']:.2f} tokens a round\n")
    for index, name in enumerate(contenders):
        times = [turn[index]["milliseconds"] for turn in turns]
        ratio = statistics.median(turn[-1]["milliseconds"] / turn[index]["milliseconds"] for turn in turns)
        line = f"  {name:<32}{statistics.median(times):.3f} ms a round ({min(times):.3f} to {max(times):.3f})"
        write(line + (f"; this checkout with staging takes {ratio:.2f}x\n" if name.startswith("baseline") else "\n"))


if __name__ == "__main__":
    run_program(measure)
