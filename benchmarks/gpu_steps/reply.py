"""Compares speculative replies with plain decoding on the GPU, using the tests' trained models.

The dense one has a Domino drafter, and the hybrid one its MTP head.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import treespec
from gpu_steps import IS_SIMULATED, ROOT, Result
from gpu_steps.models import BACKEND, export_tiny

_OPTIONS: list[dict[str, Any]] = [{}, {"temperature": 1.2, "seed": 1}]
_RULES = {"dense": ("dominotree", "auto", "chain", "dartree"), "hybrid": ("chain", "auto")}
_PROMPTS, _MAX_TOKENS = (1, 16) if IS_SIMULATED else (4, 128)


def run(work: Path, output: Path) -> Iterator[Result]:
    for name, rules in _RULES.items():
        for result in _compare_replies(export_tiny(name, work).folder, rules[:1] if IS_SIMULATED else rules):
            yield {"model": name, **result}


def _compare_replies(bundle: Path, rules: tuple[str, ...]) -> Iterator[Result]:
    stories = (ROOT / "tests/data/storyteller.jsonl").read_text("utf-8").splitlines()[:_PROMPTS]
    prompts = [json.loads(line)["prompt"] for line in stories]
    with treespec.load(bundle, backend=BACKEND, context=256) as model:
        for options in _OPTIONS:
            plain = [model.generate(prompt, tree="off", max_tokens=_MAX_TOKENS, **options) for prompt in prompts]
            yield {**options, "tree": "off", "text": plain[0].text, "tokens_per_s": _speed(plain)}
            for rule in rules:
                replies = [model.generate(prompt, tree=rule, max_tokens=_MAX_TOKENS, **options) for prompt in prompts]
                rounds = [count for reply in replies for count in reply.accepted]
                is_same = [reply.token_ids for reply in replies] == [reply.token_ids for reply in plain]
                figures = {"tokens_a_round": round(sum(rounds) / len(rounds), 2), "tokens_per_s": _speed(replies)}
                # `auto` may rightly find that so small a model is faster without draft tokens.
                speculated = rule == "auto" or sum(rounds) > 1.5 * len(rounds)
                yield {**options, "tree": rule, **figures, "same_ids": is_same, "passed": is_same and speculated}


def _speed(replies: list[treespec.Reply]) -> float:
    return round(sum(sum(reply.accepted) for reply in replies) / sum(reply.decode_s for reply in replies), 1)
