"""The decode loop: draft, cut, verify, walk, commit. Every way of decoding goes through it."""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from treespec.backends.base import Backend, Batch, Logits, TreeBatch
from treespec.backends.kv_cache import KVCache
from treespec.core.tree import Tree, shared_length
from treespec.decoding.speculative.budget import Budget, Outcome
from treespec.drafters.base import Drafter, Limits
from treespec.sampling.sampler import Sampler


@dataclass(frozen=True)
class Strategy:
    drafter: Drafter
    budget: Budget
    nodes: int  # the most that a tree may hold besides its root
    branches: bool = True


class Round(NamedTuple):
    """One pass: a chunk of the prompt, which gives a token only if it is the last, or a tree."""

    tokens: list[int]
    rows: int
    tree: Tree | None = None
    path: Sequence[int] = ()  # the nodes that chose the tokens


def decode(
    backend: Backend,
    cache: KVCache,
    prompt: Sequence[int],
    max_tokens: int,
    sampler: Sampler,
    strategy: Strategy,
    clock: Callable[[], float] = time.perf_counter,
) -> Generator[Round, None, None]:
    """Yield each pass, until they have given at least `max_tokens`.

    At each yield the cache holds committed tokens only, so the caller may leave at any time.
    """
    drafter, budget = strategy.drafter, strategy.budget
    for scores, rows in prefill(backend, cache, prompt, drafter, sampler.temperature):
        tokens = [sampler.choose(scores, len(scores.ids) - 1)] if len(cache.tokens) == len(prompt) else []
        yield Round(tokens, rows)
    drafter.extend(tokens)

    end = len(prompt) + max_tokens
    while (left := end - (context := len(cache.tokens)) - 1) > 0:
        started = clock()
        nodes = min(strategy.nodes, backend.capacity - context - 1)
        depth = min(left - 1, backend.max_tree_depth or left)
        limits = budget.limits(context, Limits(nodes, depth, branches=strategy.branches, noise=sampler.noise()))
        draft = drafter.propose(limits) if limits else Tree.root(tokens[-1])
        tree = draft.prefix(budget.size(draft))
        drafted = clock()
        scores = backend.forward(TreeBatch(tree, context, sampler.temperature), cache)
        verified = clock()
        path, tokens = walk(tree, scores, sampler)
        drafter.observe(tree, scores, path, tokens)
        drafter.extend(tokens)
        cache.commit(path)
        budget.record(
            Outcome(draft, len(tree), path, tokens, drafted - started, verified - drafted, clock() - verified)
        )
        yield Round(tokens, len(tree), tree, path)


def walk(tree: Tree, scores: Logits, sampler: Sampler) -> tuple[list[int], list[int]]:
    """Sample at the root, and go on for as long as the tree holds the token. Return the nodes and their tokens."""
    path, tokens = [], []
    node: int | None = 0
    while node is not None:
        path.append(node)
        tokens.append(sampler.choose(scores, node))
        node = tree.child(node, tokens[-1])
    return path, tokens


def prefill(
    backend: Backend, cache: KVCache, prompt: Sequence[int], drafter: Drafter, temperature: float
) -> Iterator[tuple[Logits, int]]:
    """Commit the prompt, keeping the prefix that the cache holds. Yield each chunk's scores and length."""
    # The last token is always computed, since its logits are needed.
    first = drafter.begin(prompt, shared_length(cache.tokens, prompt[:-1]))
    cache.truncate(first)
    for start in range(first, len(prompt), backend.prefill_chunk):
        chunk = prompt[start : start + backend.prefill_chunk]
        logits_start = 0 if drafter.reads_prompt else len(chunk) - 1
        scores = backend.forward(Batch.causal(chunk, start, logits_start, temperature), cache)
        drafter.observe_prompt(start + logits_start, scores)
        cache.commit(range(len(chunk)))
        yield scores, len(chunk)
