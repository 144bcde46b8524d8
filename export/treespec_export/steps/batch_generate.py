"""Having the model answer many prompts at once.

The answers share one cache as pending rows, and the mask keeps each to itself. A pass of sixteen rows costs a
fraction of sixteen passes.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from treespec.backends.base import Backend, Batch
from treespec.core.tree import shared_length
from treespec.utils.arrays import Floats, Ints


@dataclass
class Answer:
    """A prompt and its continuation."""

    prompt: list[int]
    tokens: list[int] = field(default_factory=list)
    logits_start: int = 0  # `ids` and `logits` hold the top of each row from this position on
    ids: list[Ints] = field(default_factory=list)
    logits: list[Floats] = field(default_factory=list)


def write_answers(
    backend: Backend,
    prompts: list[list[int]],
    max_tokens: int,
    end_ids: Collection[int],
    temperature: float = 0,
) -> list[Answer]:
    """The backend needs room for all the prompts and answers together. A sample is seeded, and among the top logits."""
    random = np.random.default_rng(prompts[0])
    opening = prompts[0][: shared_length(*(prompt[:-1] for prompt in prompts))]  # the template's, computed once
    cache = backend.new_cache()
    if opening:
        backend.forward(Batch.causal(opening, 0, logits_start=len(opening) - 1), cache)
        cache.commit(range(len(opening)))
    answers = [Answer(prompt, logits_start=len(opening)) for prompt in prompts]
    owners: list[int] = []  # the answer that each pending row belongs to

    def run(rows: list[tuple[int, int, int]]) -> None:
        """Each row is an answer's index, a position and a token."""
        indices, positions, tokens = np.array(rows).T
        earlier = len(owners)
        owners.extend(indices)
        visible = np.equal.outer(indices, owners) & np.tri(len(rows), len(owners), earlier, np.bool_)
        scores = backend.forward(Batch(tokens, positions, visible), cache)
        for (index, position, _), ids, logits in zip(rows, scores.ids.copy(), scores.values.copy(), strict=True):
            answer = answers[index]
            answer.ids.append(ids)
            answer.logits.append(logits)
            if position >= len(answer.prompt) - 1:
                answer.tokens.append(int(ids[np.argmax(logits + temperature * random.gumbel(size=len(ids)))]))

    rows = [(index, *row) for index, prompt in enumerate(prompts) for row in list(enumerate(prompt))[len(opening) :]]
    for start in range(0, len(rows), backend.prefill_chunk):
        run(rows[start : start + backend.prefill_chunk])
    while rows := [
        (index, len(answer.prompt) + len(answer.tokens) - 1, answer.tokens[-1])
        for index, answer in enumerate(answers)
        if len(answer.tokens) < max_tokens and answer.tokens[-1] not in end_ids
    ]:
        run(rows)
    return answers
