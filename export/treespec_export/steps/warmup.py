"""Deriving the warm table: the model answers built-in prompts, and the n-gram drafter learns from the answers."""

import logging
import math
from contextlib import closing, suppress
from dataclasses import replace
from importlib.resources import files

import numpy as np
from tokenizers import Tokenizer

from treespec.backends.cpu.backend import CpuBackend
from treespec.backends.logits import HostLogits
from treespec.bundle.manifest import Bundle
from treespec.bundle.schema import Manifest
from treespec.core.options import Options
from treespec.drafters.base import Limits, Verification
from treespec.drafters.ngram.auto import AutoDrafter, NgramTables
from treespec.drafters.ngram.native import load_library
from treespec.drafters.ngram.warm_table import WarmTable
from treespec.errors import InvalidRequestError
from treespec.text.prompts import PromptEncoder
from treespec.utils.cpu_info import default_threads
from treespec.utils.progress import Progress
from treespec_export.steps.batch_generate import GeneratedAnswer, generate_answers
from treespec_export.steps.ngram_averages import NgramAverages

WARMING_BATCH = 16
WARMING_TOKENS = 176  # more than a batch's mean prompt and answer, since few prompts hold an earlier answer
_ANSWER_TOKENS = 96
_LONGEST_PROMPT = 256
# A larger model answers fewer prompts by default, so that the work, its weights times the prompts, stays near this.
_WEIGHTS_TIMES_PROMPTS = 240e9
EARLIER = "{earlier}"  # a placeholder for an earlier answer, so that some prompts hold a text to draw on

logger = logging.getLogger("treespec.export")


def derive_warm_table(bundle: Bundle, tokenizer: Tokenizer, count: int | None, progress: Progress) -> WarmTable:
    """Derive the table from the answers to `count` prompts, or by default to as many as suit the model's size."""
    if (library := load_library()) is None:
        logger.warning(
            "treespec's C++ is not compiled, so this bundle gets an empty warm table, and its replies will begin more "
            "slowly. Install treespec again, and then run treespec-export with --warm-only."
        )
        return WarmTable.empty()
    prompts = built_in_prompts()[: _default_count(bundle.manifest) if count is None else count]
    answers = answer_prompts(bundle, tokenizer, prompts, "Warming the drafter", progress)
    if prompts and not answers:
        logger.warning("The model's template or context admits none of the built-in prompts, so drafting starts cold.")
    averages = NgramAverages()
    calibration = NgramTables(library, WarmTable.empty()).calibration()
    for answer in answers:
        # An answer joins the table only after it is replayed, so the weights learn what the table is worth on new text.
        tables = NgramTables(library, averages.to_table(*calibration))
        _replay(answer, AutoDrafter(tables))
        calibration = tables.calibration()
        first = len(answer.prompt) - 1 - answer.logits_start
        averages.add_text(answer.prompt, answer.tokens, np.array(answer.ids[first:]), np.array(answer.logits[first:]))
    table = averages.to_table(*(each.astype(np.float32) for each in calibration))
    return replace(table, shares=table.shares.astype(np.float16))


def built_in_prompts() -> list[str]:
    return files("treespec_export.steps").joinpath("warmup_prompts.txt").read_text("utf-8").splitlines()


def _default_count(manifest: Manifest) -> int:
    weights = sum(math.prod(tensor.shape) for tensor in manifest.tensors.values())
    return min(max(int(_WEIGHTS_TIMES_PROMPTS / weights), WARMING_BATCH), manifest.text.token_count // 32)


def with_earlier(prompt: str, answer: str) -> str:
    """Fill a prompt's placeholder, if it has one, with this answer."""
    return prompt.replace(EARLIER, f"\n\n{answer}\n\n").strip()


def answer_prompts(
    bundle: Bundle, tokenizer: Tokenizer, prompts: list[str], stage: str, progress: Progress, temperature: float = 0
) -> list[GeneratedAnswer]:
    """Have the model answer the prompts on the CPU, in batches. Prompts that it cannot take are left out."""
    manifest, answers = bundle.manifest, list[GeneratedAnswer]()
    if not prompts:
        return answers
    answer_tokens = min(_ANSWER_TOKENS, manifest.max_context // 2)
    longest_prompt = min(_LONGEST_PROMPT, manifest.max_context - answer_tokens)
    encoder = PromptEncoder(tokenizer, manifest.text, longest_prompt)
    options = Options(raw=manifest.text.chat_template is None, think=False)
    with closing(CpuBackend(bundle, WARMING_BATCH * (longest_prompt + answer_tokens), default_threads())) as backend:
        for start in range(0, len(prompts), WARMING_BATCH):
            progress(stage, start, len(prompts))
            earlier = [tokenizer.decode(answer.tokens) for answer in answers[-WARMING_BATCH:]]
            batch = []
            for index, prompt in enumerate(prompts[start : start + WARMING_BATCH]):
                if earlier or EARLIER not in prompt:
                    text = with_earlier(prompt, earlier[index % len(earlier)] if earlier else "")
                    with suppress(InvalidRequestError):  # too long for this model, or beyond its tokenizer
                        batch.append(encoder.encode(text, options))
            if batch:
                answers += generate_answers(backend, batch, answer_tokens, encoder.chat_end_ids, temperature)
    progress(stage, len(prompts), len(prompts))
    return answers


def _replay(answer: GeneratedAnswer, drafter: AutoDrafter) -> None:
    """Take the drafter through the answer as if it were being decoded, one token in each round."""

    def logits_at(start: int, stop: int) -> HostLogits:
        span = slice(start - answer.logits_start, stop - answer.logits_start)
        return HostLogits(np.array(answer.ids[span]), np.array(answer.logits[span]), np.empty(0), 1)

    drafter.begin(answer.prompt, answer.logits_start)
    drafter.observe_prompt(answer.logits_start, logits_at(answer.logits_start, len(answer.prompt)))
    drafter.extend(answer.tokens[:1])
    for position, token in enumerate(answer.tokens[1:], len(answer.prompt)):
        draft = drafter.propose(Limits(nodes=0, depth=0))
        drafter.observe(draft, Verification(draft.tree, logits_at(position, position + 1), [0], [token]))
        drafter.extend([token])
