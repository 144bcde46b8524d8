"""One checkout's side of host_time.py. It answers each line of JSON on stdin with one on stdout."""

import json
import pickle
import sys
import time
from contextlib import closing
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any
from unittest import mock

from random_checkpoints import write_domino

from replay.device import ReplayingDevice, staging_backend
from replay.recording import Recording, RecordingBackend, ReplayingBackend
from treespec import Model
from treespec.backends.base import BlockDraftingBackend
from treespec.backends.nvidia.buffers import TREE_BUCKETS
from treespec.bundle.places import is_bundle, local_folder
from treespec.decoding.speculative.budget import AdaptiveBudget, RoundPlan
from treespec.decoding.speculative.decoder import SpeculativeDecoder
from treespec.diagnostics.bench import BUILT_IN_PROMPTS, read_prompts
from treespec.drafters.base import Draft, Limits
from treespec.drafters.neural.block_drafter import BlockDraftModel
from treespec.drafters.neural.throttle import DrafterThrottle, DraftTiming
from treespec.drafters.ngram.native import load_library
from treespec.engine.engine import LLMEngine
from treespec.engine.loader import LoadedModel
from treespec.profiling.profile import Profile
from treespec.utils.progress import no_progress
from treespec_export.checkpoint.hub import download_checkpoint
from treespec_export.pipeline import export

REQUESTS = (
    "Now write a short story about a lighthouse keeper.",
    "Now explain how vaccines work.",
    "Now write a Python function that merges two sorted lists.",
    "Now summarise what the requests above are about.",
)


class CostedBudget(AdaptiveBudget):
    """Does all the work of sizing a tree, and then takes the whole draft, so that every run has the same trees."""

    def plan(self, context: int, limits: Limits) -> RoundPlan:
        self._paused_rounds = 0
        plan = super().plan(context, limits)
        return RoundPlan(Limits(limits.nodes, limits.depth, 0.0, limits.branches, limits.noise, plan.costs), *plan[1:])

    def size(self, plan: RoundPlan, draft: Draft) -> int:
        super().size(plan, draft)
        return len(draft.tree)


class PayingThrottle(DrafterThrottle):
    """The throttle of a neural drafter that always saves more time than it takes."""

    def record(self, timing: DraftTiming) -> None:
        super().record(timing if timing.saved_s is None else DraftTiming(1e6, *timing[1:]))


def answer_all(
    loaded: LoadedModel,
    backend: BlockDraftingBackend,
    device: ReplayingDevice,
    prompts: list[str],
    options: dict[str, Any],
) -> tuple[float, list[list[int]]]:
    """Stream each reply through the whole API. Return the CPU time after the first tokens, and each round's ids."""
    assert isinstance(loaded.decoder, SpeculativeDecoder)
    neural = BlockDraftModel(backend, loaded.bundle) if loaded.decoder.neural else None
    sizes = list(TREE_BUCKETS)
    flat = Profile(loaded.profile_key, "estimated", "flat", "any", sizes, [0], [[4.0] * len(sizes)], padded=True)
    with mock.patch("treespec.drafters.neural.merged.DrafterThrottle", PayingThrottle):
        decoder = SpeculativeDecoder(backend, loaded.decoder.warm_table, lambda _: flat, neural)
    choose, budget = decoder.strategies.choose, CostedBudget(flat)
    model, seconds, rounds = Model(LLMEngine(replace(loaded, backend=backend, decoder=decoder))), 0.0, []
    with mock.patch.object(decoder.strategies, "choose", lambda *given: replace(choose(*given), budget=budget)):
        for prompt in prompts:
            stream = model.stream(prompt, **options)
            next(stream)
            started = time.process_time() - device.seconds
            events = list(stream)
            seconds += time.process_time() - device.seconds - started
            rounds += [event.token_ids for event in events]
    return seconds, rounds


def long_prompts(loaded: LoadedModel, context: int) -> list[str]:
    texts = [prompt.text for prompt in read_prompts(BUILT_IN_PROMPTS)]
    texts += files("treespec_export.steps").joinpath("warmup_prompts.txt").read_text("utf-8").splitlines()
    ids = loaded.tokenizer.encode("\n\n".join(texts * 2)).ids[:context]
    return [f"{loaded.tokenizer.decode(ids)}\n\n{request}" for request in REQUESTS]


def bundle_in(folder: Path, model: str, domino: bool) -> Path:
    """Export the model into the folder, unless it is a bundle or has been exported there."""
    if is_bundle(model):
        return Path(model)
    if not (bundle := folder / "bundle").exists():
        checkpoint, settings = local_folder(model) or download_checkpoint(model, no_progress), dict[str, Any]()
        if domino:
            config = json.loads((checkpoint / "config.json").read_text())
            settings = {"drafter": write_domino(folder / "domino", config, 1, 64, 64), "warm_prompts": 16}
        export(checkpoint, bundle, backends=["cpu"], **settings)
    return bundle


def replay(loaded: LoadedModel, file: str, context: int, options: dict[str, Any], staging: bool) -> dict[str, float]:
    """Time one replay of the recording in `file`, which is made first if there is none."""
    if not (path := Path(file)).exists():
        prompts, recording = long_prompts(loaded, context), Recording()
        recorder = RecordingBackend(recording, loaded)
        _, rounds = answer_all(loaded, recorder, ReplayingDevice(recording), prompts, options)
        recorder.finish_pass()
        path.write_bytes(pickle.dumps((prompts, recording, rounds)))
    prompts, recording, expected = pickle.loads(path.read_bytes())
    capacity, device = loaded.backend.capacity, ReplayingDevice(recording)
    backend = staging_backend(loaded.bundle, capacity, device) if staging else ReplayingBackend(recording, capacity)
    with closing(backend):
        seconds, rounds = answer_all(loaded, backend, device, prompts, options)
    assert rounds == expected, "this checkout writes other tokens than the one that recorded"
    return {"milliseconds": 1000 * seconds / len(rounds), "tokens": sum(map(len, rounds)) / len(rounds)}


def serve(folder: str, model: str, domino: bool) -> None:
    if not load_library():
        sys.exit("The drafter of this checkout is not compiled, so its stand-in would be timed.")
    bundle = bundle_in(Path(folder), model, domino)
    with closing(LoadedModel.open(bundle, "cpu", None, 1, no_progress)) as loaded:
        for line in sys.stdin:
            print(json.dumps(replay(loaded, **json.loads(line))), flush=True)


if __name__ == "__main__":
    serve(*json.loads(sys.argv[1]))
