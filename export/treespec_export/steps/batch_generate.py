"""Generating answers to many prompts at once.

A forward pass over sixteen tokens costs a fraction of sixteen passes over one. The answers share one KV cache as
pending tokens, and the attention mask keeps them apart. But a recurrent state logs megabytes for each pending token,
and a ring has room for few. With either, each answer has a cache of its own, and commits as it goes.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import numpy as np

from treespec.backends.base import Batch
from treespec.backends.cpu.backend import CpuBackend
from treespec.backends.kv_cache import KVCache
from treespec.core.tree import shared_length
from treespec.errors import TreespecError
from treespec.utils.arrays import Floats, Ints

Entry = tuple[int, int, int]  # the index of an answer, a position and a token
TopLogits = tuple[Ints, Floats]


@dataclass
class GeneratedAnswer:
    """A prompt, the tokens that the model generated for it, and the top logits along the way."""

    prompt: list[int]
    tokens: list[int] = field(default_factory=list)
    logits_start: int = 0  # `ids` and `logits` hold the top logits of each position from this one on
    ids: list[Ints] = field(default_factory=list)
    logits: list[Floats] = field(default_factory=list)


def generate_answers(
    backend: CpuBackend,
    prompts: list[list[int]],
    max_tokens: int,
    end_ids: Collection[int],
    temperature: float = 0,
) -> list[GeneratedAnswer]:
    """Generate an answer to each prompt. The backend's KV cache must hold all the prompts and answers together.

    With a temperature, tokens are sampled from the top logits alone, and the first prompt seeds the noise.
    """
    random = np.random.default_rng(prompts[0])
    # The prompts' common prefix, which is mostly the chat template's, is computed once.
    prefix, cache = min(shared_length(prompts[0], prompt[:-1]) for prompt in prompts), backend.new_cache()
    for start in range(0, prefix, backend.prefill_chunk):
        chunk = prompts[0][start : min(start + backend.prefill_chunk, prefix)]
        backend.forward(Batch.causal(chunk, start, logits_start=len(chunk) - 1), cache)
        cache.commit(range(len(chunk)))
    caches = (
        _OwnCaches(backend, cache, len(prompts)) if cache.state_bytes or cache.ring else _SharedCache(backend, cache)
    )
    answers = [GeneratedAnswer(prompt, logits_start=prefix) for prompt in prompts]
    entries = [(index, *entry) for index, prompt in enumerate(prompts) for entry in list(enumerate(prompt))[prefix:]]
    while entries:
        for (index, position, _), (ids, logits) in zip(entries, caches.forward(entries), strict=True):
            answer = answers[index]
            answer.ids.append(ids)
            answer.logits.append(logits)
            if position >= len(answer.prompt) - 1:
                answer.tokens.append(int(ids[np.argmax(logits + temperature * random.gumbel(size=len(ids)))]))
        entries = [
            (index, len(answer.prompt) + len(answer.tokens) - 1, answer.tokens[-1])
            for index, answer in enumerate(answers)
            if len(answer.tokens) < max_tokens and answer.tokens[-1] not in end_ids
        ]
    return answers


class _SharedCache:
    def __init__(self, backend: CpuBackend, cache: KVCache) -> None:
        self._backend, self._cache = backend, cache
        self._owners: list[int] = []  # the answer that each pending token belongs to

    def forward(self, entries: list[Entry]) -> Iterator[TopLogits]:
        for start in range(0, len(entries), size := self._backend.prefill_chunk):
            indices, positions, tokens = np.array(entries[start : start + size]).T
            earlier = len(self._owners)
            self._owners.extend(indices)
            mask = np.equal.outer(indices, self._owners) & np.tri(len(tokens), len(self._owners), earlier, np.bool_)
            output = self._backend.forward(Batch(tokens, positions, mask), self._cache)
            yield from zip(output.ids.copy(), output.values.copy(), strict=True)


class _OwnCaches:
    def __init__(self, backend: CpuBackend, first: KVCache, count: int) -> None:
        self._backend, self._caches = backend, [first, *(backend.new_cache() for _ in range(count - 1))]
        first.free_log()
        for cache in self._caches[1:]:
            cache.copy_prefix(first, len(first.tokens))

    def forward(self, entries: list[Entry]) -> Iterator[TopLogits]:
        if len(entries) == len({index for index, _, _ in entries}) <= self._backend.max_sequences > 1:
            yield from self._forward_together(entries)
            return
        for index, cache in enumerate(self._caches):
            tokens = [token for owner, _, token in entries if owner == index]
            for start in range(0, len(tokens), size := self._backend.prefill_chunk):
                chunk = tokens[start : start + size]
                output = self._backend.forward(Batch.causal(chunk, len(cache.tokens)), cache)
                yield from zip(output.ids.copy(), output.values.copy(), strict=True)
                cache.commit(range(len(chunk)))
            if len(tokens) > 1:
                cache.free_log()

    def _forward_together(self, entries: list[Entry]) -> Iterator[TopLogits]:
        batches = [(Batch.causal([token], position), self._caches[index]) for index, position, token in entries]
        for (_, cache), output in zip(batches, self._backend.forward_many(batches), strict=True):
            if isinstance(output, TreespecError):
                raise output
            cache.commit([0])
            yield output.ids[0].copy(), output.values[0].copy()
