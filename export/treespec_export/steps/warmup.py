"""Deriving the warm table: the model answers built-in prompts, and the drafter follows its answers to calibrate."""

import logging
import math
from contextlib import closing, suppress
from importlib.resources import files

import numpy as np
from tokenizers import Tokenizer

from treespec.backends.cpu.backend import CpuBackend
from treespec.backends.logits import HostLogits
from treespec.bundle.manifest import Bundle, Manifest
from treespec.core.options import Options
from treespec.drafters.base import Limits
from treespec.drafters.ngram import features
from treespec.drafters.ngram.auto import AutoDrafter
from treespec.drafters.ngram.calibration import Calibration
from treespec.drafters.ngram.contexts import extended
from treespec.drafters.ngram.recycled import RecycledRows, rows_of
from treespec.drafters.ngram.warm_table import WarmTable
from treespec.errors import TreespecError
from treespec.text.prompts import PromptEncoder
from treespec.utils.cpu_info import default_threads
from treespec.utils.progress import Progress
from treespec_export.steps.batch_generate import Answer, write_answers

_BATCH = 16
_ANSWER_TOKENS = 96
_LONGEST_PROMPT = 256
_WEIGHTS_TIMES_PROMPTS = 240e9  # bounds the default effort for a large model
EARLIER = "{earlier}"  # in a prompt, stands for an earlier answer, so that some answers have a text to draw on

logger = logging.getLogger("treespec.export")


def derive_warm_table(bundle: Bundle, tokenizer: Tokenizer, count: int | None, progress: Progress) -> WarmTable:
    """`count` prompts are answered, or by default as many as suit the model's size."""
    prompts = built_in_prompts()[: _default_count(bundle.manifest) if count is None else count]
    answers = answer_prompts(bundle, tokenizer, prompts, "Warming the drafter", progress)
    if prompts and not answers:
        logger.warning("The model's template or context admits none of the built-in prompts, so drafting starts cold.")
    rows = RecycledRows(features.WARM_ROWS, memory=math.inf, capacity=math.inf)
    calibration = Calibration(features.initial_weights(), [1.0] * features.COUNT)
    for answer in answers:
        # Its own rows join the table afterwards, so the calibration learns what the table is worth on new text.
        _follow(answer, AutoDrafter(rows, calibration))
        _harvest(answer, rows)
    return WarmTable.of(rows, calibration)


def built_in_prompts() -> list[str]:
    return files("treespec_export.steps").joinpath("warmup_prompts.txt").read_text("utf-8").splitlines()


def _default_count(manifest: Manifest) -> int:
    weights = sum(math.prod(tensor.shape) for tensor in manifest.tensors.values())
    return min(max(int(_WEIGHTS_TIMES_PROMPTS / weights), _BATCH), manifest.text.token_count // 32)


def with_earlier(prompt: str, answer: str) -> str:
    return prompt.replace(EARLIER, f"\n\n{answer}\n\n").strip()


def answer_prompts(
    bundle: Bundle, tokenizer: Tokenizer, prompts: list[str], stage: str, progress: Progress, temperature: float = 0
) -> list[Answer]:
    manifest, answers = bundle.manifest, list[Answer]()
    if not prompts:
        return answers
    answer_tokens = min(_ANSWER_TOKENS, manifest.max_context // 2)
    longest_prompt = min(_LONGEST_PROMPT, manifest.max_context - answer_tokens)
    encoder = PromptEncoder(tokenizer, manifest.text, longest_prompt)
    options = Options(raw=manifest.text.chat_template is None, think=False)
    with closing(CpuBackend(bundle, _BATCH * (longest_prompt + answer_tokens), default_threads())) as backend:
        for start in range(0, len(prompts), _BATCH):
            progress(stage, start, len(prompts))
            earlier = [tokenizer.decode(answer.tokens) for answer in answers[-_BATCH:]]
            batch = []
            for index, prompt in enumerate(prompts[start : start + _BATCH]):
                if earlier or EARLIER not in prompt:
                    text = with_earlier(prompt, earlier[index % len(earlier)] if earlier else "")
                    with suppress(TreespecError):  # too long for this model, or beyond its tokenizer
                        batch.append(encoder.encode(text, options))
            if batch:
                answers += write_answers(backend, batch, answer_tokens, manifest.text.end_ids, temperature)
    progress(stage, len(prompts), len(prompts))
    return answers


def _follow(answer: Answer, drafter: AutoDrafter) -> None:
    """Replay plain decoding of the answer."""

    def scores(start: int, stop: int) -> HostLogits:
        span = slice(start - answer.logits_start, stop - answer.logits_start)
        return HostLogits(np.array(answer.ids[span]), np.array(answer.logits[span]), np.empty(0), 1)

    drafter.begin(answer.prompt, answer.logits_start)
    drafter.observe_prompt(answer.logits_start, scores(answer.logits_start, len(answer.prompt)))
    drafter.extend(answer.tokens[:1])
    for position, token in enumerate(answer.tokens[1:], len(answer.prompt)):
        drafter.observe(drafter.propose(Limits(nodes=0, depth=0)), scores(position, position + 1), [0], [token])
        drafter.extend([token])


def _harvest(answer: Answer, table: RecycledRows) -> None:
    rows = rows_of(np.array(answer.ids), np.array(answer.logits))
    context = 0
    for position, token in enumerate(answer.prompt + answer.tokens[:-1]):
        context = extended(context, token)
        if position >= len(answer.prompt) - 1:
            table.add(context, rows[position - answer.logits_start])
