"""`treespec bench` for a diffusion model: each way of drafting and refining, with its accuracy, passes and time."""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING, Any

from treespec.cli.terminal import format_columns, progress_bars
from treespec.core.options import REFINING_OPTIONS
from treespec.diagnostics.bench import BenchPrompt, accuracy, take_turns

if TYPE_CHECKING:
    from treespec import Model, Reply

_METHODS: dict[str, dict[str, Any]] = {
    "model": {},
    "model, speed preset": {"preset": "speed"},
    "drafter": {"refine": "global", "refine_passes": 0},
    "model -> model": {"refine": "global", "refine_from": "self"},
    "drafter -> model": {"refine": "global"},
    "drafter -> model, local": {"refine": "local"},
    "model -> model, local": {"refine": "local", "refine_from": "self"},
    "masks -> model": {"refine": "global", "refine_from": "masks"},
}


def compare_methods(model: "Model", prompts: Sequence[BenchPrompt], options: Mapping[str, Any], as_json: bool) -> str:
    """Run every method on the prompts, and return the figures as a table or as JSON."""

    def answer(method: dict[str, Any], prompt: str) -> "Reply":
        model.reset()
        given = {name: value for name, value in options.items() if "refine" in method or name not in REFINING_OPTIONS}
        return model.generate(prompt, **given | method)

    methods = {name: method for name, method in _METHODS.items() if model.drafter or "drafter" not in name}
    if options["preset"]:  # the user's preset applies to every method
        del methods["model, speed preset"]
    if options["refine_passes"] == 0:
        del methods["masks -> model"]
    contenders = {name: partial(answer, method) for name, method in methods.items()}
    contenders["drafter -> model" if model.drafter else "model -> model"](prompts[0].text)  # first passes are slow
    figures = {
        name: {
            "accuracy": accuracy(prompts, [reply.answer for reply in replies]),
            "draft_passes": fmean(reply.draft_passes or 0 for reply in replies),
            "passes": fmean(reply.passes or 0 for reply in replies),
            "seconds": fmean(reply.prefill_s + reply.decode_s for reply in replies),
        }
        for name, replies in take_turns(contenders, prompts, progress_bars()).items()
    }
    if as_json:
        return json.dumps({"methods": figures}, indent=1) + "\n"
    lines = [["method", "accuracy", "draft passes", "passes", "seconds"]]
    for name, own in figures.items():
        cells = zip(own.values(), (".2f", ".2f", ".2f", ".4f"), strict=True)
        lines.append([name, *("-" if value is None else format(value, form) for value, form in cells)])
    return f"{format_columns(lines)}\n\nMeans for a prompt, with the prefill. `a -> b` is a's draft, refined by b.\n"
