"""Benchmarking ways of decoding, called contenders, on the same prompts."""

import json
import math
import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar

from treespec.errors import TreespecError
from treespec.utils.files import read_text
from treespec.utils.progress import Progress

BUILT_IN_PROMPTS = Path(__file__).with_name("bench_prompts.jsonl")
ALL = "all"

_LINE_REMEDY = 'Write each prompt on one line, like {"prompt": "Why is the sky blue?"}'
_NUMBER = re.compile(r"(?:(?<!\w)-)?[$€£]?(?:\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|(?<![\w.])\.\d+)(?:/\d+)?", re.ASCII)


@dataclass(frozen=True)
class BenchPrompt:
    group: str
    text: str
    line: int
    answer: str | None = None


@dataclass(frozen=True)
class Timing:
    """One reply and its decoding time. The first token comes from the prefill, which is not timed."""

    token_ids: list[int]
    rounds: int
    decode_s: float
    answer: str = field(default="", kw_only=True)


@dataclass(frozen=True)
class Figures:
    """The results of one contender on one group of prompts."""

    prompts: int
    tokens_per_second: float  # geometric mean
    speedup: float  # over the first contender
    tokens_per_round: float
    same_text: int  # replies whose ids equal the first contender's


Result = TypeVar("Result")


def read_prompts(path: Path) -> list[BenchPrompt]:
    """Read a JSON Lines file of objects, each with a "prompt" and optionally a "group" and an "answer"."""
    prompts = []
    for number, entry in parse_prompt_lines(read_text(path).split("\n"), path):
        group, answer = entry.get("group"), entry.get("answer")
        if not isinstance(group, str | None):
            raise TreespecError(f"Line {number} of {path} has a group that is not a string. Put it in quotes.")
        is_number = type(answer) is int or (type(answer) is float and math.isfinite(answer))
        if answer is not None and not is_number and not (isinstance(answer, str) and _normalize(answer)):
            raise TreespecError(f"Line {number} of {path} has an answer that is neither text nor a number. Correct it.")
        prompts.append(BenchPrompt(group or ALL, entry["prompt"], number, None if answer is None else str(answer)))
    return prompts


def parse_prompt_lines(lines: Iterable[str], path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the number and the JSON object of each line that is not blank. Each must have a "prompt"."""
    is_empty = True
    for number, line in enumerate(lines, 1):
        if not (line := line.lstrip("\ufeff").strip()):  # files that were concatenated may have a byte-order mark each
            continue
        try:
            entry = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg}, at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise TreespecError(f"Line {number} of {path} is not valid JSON ({cause}). {_LINE_REMEDY}") from None
        if not (isinstance(entry, dict) and isinstance(entry.get("prompt"), str) and entry["prompt"].strip()):
            raise TreespecError(f"Line {number} of {path} is not a prompt. {_LINE_REMEDY}")
        is_empty = False
        yield number, entry
    if is_empty:
        raise TreespecError(f"{path} holds no prompts. Give one JSON object on each line.")


def take_turns(
    contenders: Mapping[str, Callable[[str], Result]], prompts: Sequence[BenchPrompt], progress: Progress
) -> dict[str, list[Result]]:
    """Run every contender on every prompt, and return the results by contender.

    All contenders answer one prompt before any starts the next, because a machine's speed drifts.
    """
    names = list(contenders)
    timings: dict[str, list[Result]] = {name: [] for name in names}
    for index, prompt in enumerate(prompts):
        progress("Benchmarking", index, len(prompts))
        first = index % len(names)
        for name in names[first:] + names[:first]:
            timings[name].append(contenders[name](prompt.text))
    progress("Benchmarking", len(prompts), len(prompts))
    return timings


def accuracy(prompts: Sequence[BenchPrompt], replies: Sequence[str]) -> float | None:
    """Return the share of right replies among the prompts that have an answer, or None if none has."""
    verdicts = [is_right(reply, each.answer) for each, reply in zip(prompts, replies, strict=True) if each.answer]
    return statistics.fmean(verdicts) if verdicts else None


def is_right(reply: str, answer: str) -> bool:
    """Tell whether the reply gives the answer: a number as its last number, or other text as its last words."""
    reply, answer = (text.replace("\N{MINUS SIGN}", "-") for text in (reply, answer.strip()))
    if _NUMBER.fullmatch(answer):
        return [_parse_number(number) for number in _NUMBER.findall(reply)[-1:]] == [_parse_number(answer)]
    return re.search(rf"(?<![a-z0-9]){re.escape(_normalize(answer))}\Z", _normalize(reply)) is not None


def _parse_number(number: str) -> Decimal:
    above, _, below = re.sub("[,$€£]", "", number).partition("/")
    return Decimal(above) / Decimal(below) if below and Decimal(below) else Decimal(above)


def _normalize(text: str) -> str:
    return " ".join(text.casefold().split()).strip(" .!*`\"'()[]{}\N{IDEOGRAPHIC FULL STOP}")


def summarise(prompts: Sequence[BenchPrompt], timings: Mapping[str, Sequence[Timing]]) -> dict[str, dict[str, Figures]]:
    """Return the figures by group and contender, with the group "all" last.

    A prompt that any contender answered in one token has no decoding speed, and is left out.
    """
    timed = [index for index in range(len(prompts)) if all(runs[index].rounds for runs in timings.values())]
    if not timed:
        raise TreespecError("Every reply ended with its first token, so there is nothing to time. Use other prompts.")
    groups: dict[str, list[int]] = {}
    for index in timed:
        if prompts[index].group != ALL:
            groups.setdefault(prompts[index].group, []).append(index)
    baseline = next(iter(timings.values()))
    return {
        group: {
            name: _compute_figures([(runs[index], baseline[index]) for index in indices])
            for name, runs in timings.items()
        }
        for group, indices in {**groups, ALL: timed}.items()
    }


def _compute_figures(pairs: list[tuple[Timing, Timing]]) -> Figures:
    own, baseline = zip(*pairs, strict=True)
    return Figures(
        prompts=len(pairs),
        tokens_per_second=_speed(own),
        speedup=_speed(own) / _speed(baseline),
        tokens_per_round=sum(len(run.token_ids) - 1 for run in own) / sum(run.rounds for run in own),
        same_text=sum(run.token_ids == other.token_ids for run, other in pairs),
    )


def _speed(runs: Sequence[Timing]) -> float:
    return statistics.geometric_mean((len(run.token_ids) - 1) / run.decode_s for run in runs)
