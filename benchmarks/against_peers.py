"""Compares treespec with llama.cpp and onnxruntime-genai, the peers, on Linux.

All engines get the same checkpoint and the same prompt ids, and take turns. The peers are installed in an environment
of their own in the work folder, and convert the model there with their own tools. With --gguf, treespec too runs the
file that llama.cpp has converted.
"""

import json
import math
import os
import statistics
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import cast

import click
import numpy as np
from chart import bar_chart
from gguf_reference import dequantized_logits
from peers import FOLDER, Answer, Engine, Settings, genai, llama, worker

from treespec.backends.cpu.native import kernels_for
from treespec.bundle.manifest import TOKENIZER, WEIGHTS
from treespec.bundle.places import local_folder
from treespec.bundle.resolve import open_bundle
from treespec.cli.bench import format_table
from treespec.cli.terminal import progress_bars, run_program, say, write
from treespec.core.options import Options
from treespec.diagnostics.bench import ALL, BUILT_IN_PROMPTS, BenchPrompt, read_prompts, summarise, take_turns
from treespec.errors import TreespecError
from treespec.text.prompts import PromptEncoder, load_tokenizer
from treespec.utils.arrays import Floats
from treespec.utils.cpu_info import default_threads
from treespec.utils.paths import digest
from treespec.utils.progress import Progress
from treespec_export.checkpoint.hub import download_checkpoint
from treespec_export.steps.verify import (
    bundle_logits,
    measure_agreement,
    reference_logits,
    require_reference,
    verified_ids,
)

PEERS = {"llama": llama, "genai": genai}
SCREENED_PROMPTS = 8  # how many of the built-in prompts are used to find each peer's fastest setting


def find_checkpoint(model: str, progress: Progress) -> tuple[Path, str]:
    """Return the checkpoint's folder, and a unique name for the files that the peers convert it to."""
    folder = (local_folder(model) or download_checkpoint(model, progress)).resolve()
    return folder, f"{Path(model).name}-{digest(str(folder))}"


def _measure_bandwidth(memory: Floats) -> float:
    """Return the bytes a second that all threads read together. NumPy reads fastest in a dot product of two arrays."""

    def rate(halves: Floats) -> float:
        barrier.wait()
        started = time.perf_counter()
        np.dot(*halves)
        return halves.nbytes / (time.perf_counter() - started)

    barrier = threading.Barrier(len(memory))
    with ThreadPoolExecutor(len(memory)) as pool:
        return sum(pool.map(rate, memory))


class Contest:
    """Runs the contenders on one model. A contender is `PEER:SETTING`, or treespec's `RULE[+DRAFTER][@TEMPERATURE]`."""

    def __init__(
        self, model: str, own_model: str, settings: Settings, progress: Progress, gguf: Path | None = None
    ) -> None:
        """`own_model` is what treespec loads: the model's name too, or a bundle of it.

        `gguf` is a file for llama.cpp, whose weights then take the place of the checkpoint's as the reference.
        """
        self._gguf = gguf
        self.bundle = bundle = open_bundle(own_model, progress)
        self.settings, self.progress, self._own_model = settings, progress, own_model
        self.checkpoint, self._name = find_checkpoint(model, progress)
        self._tokenizer = load_tokenizer(bundle.folder / TOKENIZER)
        self._encoder = PromptEncoder(self._tokenizer, bundle.manifest.text, settings.context)
        self.bandwidths: list[float] = []

    def encode(self, prompt: str) -> list[int]:
        return self._encoder.encode(prompt, Options(think=False))

    def long_prompt(self, prompts: Sequence[BenchPrompt], tokens: int) -> BenchPrompt:
        """Join the prompts into one text, and ask about as much of it as makes a prompt of about `tokens` tokens."""
        request = "\n\nDescribe in detail what the texts above are about."
        ids = self._tokenizer.encode("\n\n".join(each.text for each in prompts)).ids
        if len(ids) < tokens:
            raise TreespecError(f"The prompts have only {len(ids)} tokens in all. Give more, or ask for fewer.")
        return BenchPrompt(ALL, self._tokenizer.decode(ids[: tokens - len(self.encode(request))]) + request, 1)

    def peer_model(self, contender: str) -> Path:
        peer, _, setting = contender.partition(":")
        return self._gguf or cast(Path, PEERS[peer].model_for(setting, self.checkpoint, self._name, self.settings.work))

    def start(self, contender: str, stack: ExitStack) -> Engine:
        """Start a contender's process, which `stack` will end."""
        peer, _, setting = contender.partition(":")
        if peer in PEERS:
            end_ids = self.bundle.manifest.text.end_ids
            started = PEERS[peer].start(setting, self.peer_model(contender), self.settings, end_ids)
            return cast(Engine, stack.enter_context(started))
        rule, drafter, temperature = _parse(contender)
        threads = None if self.settings.threads == default_threads() else self.settings.threads
        loading = {"model": self._own_model, "drafter": drafter, "context": self.settings.context, "threads": threads}
        request = [loading, {"tree": rule, "temperature": temperature, "max_tokens": self.settings.max_tokens}]
        command = [sys.executable, FOLDER / "treespec_worker.py", json.dumps(request)]
        return stack.enter_context(worker(command, self.bundle.folder / WEIGHTS))

    def run(self, engines: Mapping[str, Engine], prompts: Sequence[BenchPrompt]) -> dict[str, list[Answer]]:
        memory = np.ones((self.settings.threads, 2, 1 << 26), np.float32)

        def answer(engine: Engine, prompt: str) -> Answer:
            time.sleep(0.1)  # the previous engine's threads spin for a while
            self.bandwidths.append(_measure_bandwidth(memory))
            return engine.answer(prompt, self.encode(prompt))

        for engine in engines.values():  # warm up, to keep loading out of the timings
            answer(engine, "Say hello.")
        contenders = {name: partial(answer, engine) for name, engine in engines.items()}
        return take_turns(contenders, prompts, self.progress)

    def peak_bytes(self, engine: Engine) -> int:
        """Return the peak memory with the context almost full, since some engines allocate the KV cache lazily."""
        room = self.settings.context - self.settings.max_tokens - len(self.encode("Go on.")) - 8
        prompt = self._tokenizer.decode(list(islice(cycle(verified_ids(self.bundle)), room)))
        engine.answer(prompt, self.encode(prompt))
        return engine.peak_bytes()

    def screen(self, peer: str) -> list[str]:
        """Time all of a peer's settings. Return its default, which is the first, and the fastest."""
        names = [f"{peer}:{setting}" for setting in PEERS[peer].SETTINGS]
        prompts = (prompts := read_prompts(BUILT_IN_PROMPTS))[:: len(prompts) // SCREENED_PROMPTS]
        with ExitStack() as stack:
            figures = summarise(prompts, self.run({name: self.start(name, stack) for name in names}, prompts))[ALL]
        say(", ".join(f"{name} {figures[name].tokens_per_second:.1f}" for name in names))
        return list(dict.fromkeys([names[0], max(names, key=lambda name: figures[name].speedup)]))

    def divergences(self, contenders: Sequence[str]) -> dict[str, float]:
        """Return each contender's KL divergence from transformers, on the text of `treespec-export --verify`."""
        ids, output = verified_ids(self.bundle), self.settings.work / "logits.npy"
        logits_of = partial(dequantized_logits, self._gguf) if self._gguf else reference_logits
        reference = logits_of(self.checkpoint, ids)
        by_model = {self.bundle.folder: measure_agreement(reference, bundle_logits(self.bundle, ids, self.progress))}
        models = {
            name: self.peer_model(name) if name.partition(":")[0] in PEERS else self.bundle.folder
            for name in contenders
        }
        for name, model in models.items():
            if model not in by_model:
                PEERS[name.partition(":")[0]].write_logits(model, self.settings.work, ids, output)
                by_model[model] = measure_agreement(reference, np.load(output))
        return {name: by_model[model].divergence for name, model in models.items()}


def _parse(contender: str) -> tuple[str, str, float]:
    """Return the rule, the drafter and the temperature of one of treespec's contenders."""
    rest, _, temperature = contender.partition("@")
    rule, _, drafter = rest.partition("+")
    return rule, drafter or ("none" if rule == "off" else "auto"), float(temperature or 0)


def _label(contender: str, rules: Sequence[str]) -> str:
    if contender in rules:
        rule, _, temperature = contender.partition("@")
        name = "treespec" if rule == "auto" else f"treespec {rule}"
        return f"{name}, temperature {temperature}" if temperature else name
    peer, _, setting = contender.partition(":")
    return f"{PEERS[peer].NAME} {setting.replace(':', ' ')}"


@click.command()
@click.argument("model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
@click.option("--work", type=click.Path(path_type=Path), required=True, help="For the peers' environment and models.")
@click.option("--bundle", type=click.Path(path_type=Path), help="For treespec.  [default: the model's cached one]")
@click.option("--gguf", metavar="FILE|TYPE", help="One file for treespec and llama.cpp, or its type, such as Q4_K_M.")
@click.option("--prompts", type=click.Path(path_type=Path), default=BUILT_IN_PROMPTS)
@click.option(
    "--peer",
    "peers",
    multiple=True,
    type=click.Choice([*PEERS, *(f"{peer}:{each}" for peer, module in PEERS.items() for each in module.SETTINGS)]),
    help="One setting, or a peer's name for its default and the fastest of its settings. May be repeated.  "
    "[default: all that can run the model]",
)
@click.option(
    "--tree", "rules", multiple=True, default=["off", "auto"], help="RULE[+DRAFTER][@TEMPERATURE]. May be repeated."
)
@click.option("--peer-drafter", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="For llama.cpp's `model` settings.")
@click.option("--long-prompt", type=int, help="Join the prompts into two of this many tokens, forwards and backwards.")
@click.option("--quality/--no-quality", default=True, help="Compare the logits with transformers', in fp32.")
@click.option("--memory/--no-memory", default=True, help="Fill the context, to find each contender's peak memory.")
@click.option("--max-tokens", default=128)
@click.option("--threads", default=2)
@click.option("--context", default=2048)
def compare(
    model: str,
    work: Path,
    bundle: Path | None,
    gguf: str | None,
    prompts: Path,
    peers: list[str],
    rules: list[str],
    peer_drafter: str,
    long_prompt: int | None,
    quality: bool,
    memory: bool,
    **sizes: int,
) -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    peers = peers or (["llama"] if gguf else list(PEERS))
    if gguf and not all(peer.startswith("llama") for peer in peers):
        raise TreespecError("Of the peers, only llama.cpp runs a GGUF file. Drop the others, or --gguf.")
    if quality:
        require_reference()
    for rule in rules:
        Options.of({"tree": _parse(rule)[0]})
    entries, bars, work = read_prompts(prompts), progress_bars(), work.absolute()
    draft_checkpoint, draft_name = find_checkpoint(peer_drafter, bars)
    settings = Settings(work, draft_checkpoint, draft_name, **sizes)
    file = Path(gguf) if gguf else None
    if gguf and not gguf.endswith(".gguf"):
        file = llama.convert(*find_checkpoint(model, bars), work, gguf)
    contest = Contest(model, str(bundle or file or model), settings, bars, file)
    if long_prompt:
        entries = [contest.long_prompt(each, long_prompt) for each in (entries, entries[::-1])]
    names = [*rules, *(name for peer in peers for name in (contest.screen(peer) if peer in PEERS else [peer]))]
    with ExitStack() as stack:
        engines = {name: contest.start(name, stack) for name in names}
        contest.bandwidths.clear()
        answers = contest.run(engines, entries)
        timings = {name: list(map(asdict, runs)) for name, runs in answers.items()}
        (work / "answers.json").write_text(json.dumps({"answers": timings, "bandwidths": contest.bandwidths}))
        groups = summarise(entries, answers)
        write(f"treespec's kernels: {kernels_for(contest.bundle.manifest)}\n{format_table(groups, names)}\n")
        peak_bytes = Engine.peak_bytes if long_prompt else contest.peak_bytes
        peaks = {name: peak_bytes(engine) if memory else math.nan for name, engine in engines.items()}
    speeds = {name: groups[ALL][name].tokens_per_second for name in names}
    labels = {_label(name, rules): speed for name, speed in speeds.items()}
    title = f"{Path(model).name} {Path(gguf or '').stem}".strip()
    (work / "chart.svg").write_text(bar_chart(f"{title}: tokens a second", labels, "treespec"))

    divergences = contest.divergences(names) if quality else dict.fromkeys(names, math.nan)
    prompt_tokens = sum(len(contest.encode(entry.text)) for entry in entries)
    write("| | Decode, tokens/s | Prefill, tokens/s | First token, median s | Peak memory, MB | Weights, MB | KL |\n")
    for name, runs in answers.items():
        prefills, size = [run.prefill_s for run in runs], engines[name].weights.stat().st_size
        write(
            f"| {name} | {speeds[name]:.2f} | {prompt_tokens / sum(prefills):.1f} | {statistics.median(prefills):.2f} "
        )
        write(f"| {peaks[name] / 1e6:,.0f} | {size / 1e6:,.0f} | {divergences[name]:.3f} |\n")
    bandwidth, read = statistics.median(contest.bandwidths), contest.bundle.manifest.matrices_size(batch_size=1)
    write(
        f"\nMemory gave {bandwidth / 1e9:.1f} GB/s, which limits plain decoding to {bandwidth / read:.1f} tokens/s.\n"
    )


if __name__ == "__main__":
    run_program(compare)
