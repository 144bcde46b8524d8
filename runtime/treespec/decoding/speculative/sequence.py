"""One reply under speculative decoding: a prefill, and then rounds of draft, cut, verify, accept and commit.

Plain decoding is the same round with a tree that is its root alone.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

from treespec.backends.base import Backend, Batch, Logits, TreeBatch
from treespec.backends.cache_pool import CachePool
from treespec.backends.checkpoint_plan import CheckpointPlan
from treespec.backends.kv_cache import KVCache
from treespec.core.tree import Tree, shared_length
from treespec.decoding.base import ForwardPass, SequenceSpec, SequenceStatus, Step
from treespec.decoding.speculative.baseline import PlainBaseline
from treespec.decoding.speculative.budget import RoundPlan, Timings
from treespec.decoding.speculative.strategies import Strategy
from treespec.drafters.base import Draft, Limits, Verification
from treespec.sampling.sampler import Sampler
from treespec.utils.progress import Progress


class _Round(NamedTuple):
    """What `propose` leaves for `accept`."""

    plan: RoundPlan
    draft: Draft
    tree: Tree  # the prefix of the draft that is verified
    times: tuple[float, float] | None  # when drafting began and ended. None if other sequences share the pass


class SpeculativeSequence:
    def __init__(
        self,
        spec: SequenceSpec,
        backend: Backend,
        caches: CachePool[KVCache],
        new_strategy: Callable[[KVCache, Progress], Strategy],
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.status = SequenceStatus()
        self._backend, self._caches, self._new_strategy, self._clock = backend, caches, new_strategy, clock
        self._sampler, self._end_ids, self._boundaries = spec.sampler, spec.end_ids, spec.boundaries
        self._baseline: PlainBaseline | None = PlainBaseline()  # None once a pass has been shared
        self._text = list(spec.prompt)  # and the reply so far. After the prefill, the cache lacks only its last token
        self._max_length, self._has_started = len(spec.prompt) + spec.max_tokens, False

    def start(self, progress: Progress) -> None:
        text, branch = self._text, self._caches.find_branch(self._text)
        # The last token is always computed, since its logits are needed.
        self._cache = cache = self._caches.acquire(text, recomputed=1)
        try:
            self._strategy = self._new_strategy(cache, progress)
            num_cached = cache.truncate(shared_length(cache.tokens, text[:-1]))
            skippable = self._strategy.drafter.begin(text, num_cached)
            # A checkpoint may lie much further back than the drafter asks.
            if not cache.is_recurrent and cache.restorable(skippable) == skippable:
                num_cached = cache.truncate(skippable)
            self._checkpoints = CheckpointPlan(cache, len(text), self._boundaries, branch, self._backend.prefill_chunk)
        except BaseException:
            self._caches.release(cache)
            raise
        if not self._has_started:
            self.status.cached_tokens, self._has_started = num_cached, True
        self.status.prefilled = num_cached

    @property
    def context(self) -> int:
        return len(self._cache.tokens)

    @property
    def tokens_to_prefill(self) -> int:
        return 0 if self.status.prefilled is None else len(self._text) - self.status.prefilled

    def limit_chunk(self, size: int) -> int:
        """Return how many tokens of the prefill the next pass can take, if it has room for `size`."""
        return self._checkpoints.limit_chunk(min(size, self.tokens_to_prefill))

    def share_prefix(self, length: int) -> int:
        return self._checkpoints.share(length)

    def propose(self) -> ForwardPass:
        if self.status.prefilled is not None:
            return self.propose_chunk(self._backend.prefill_chunk)
        started_at = self._clock()
        draft = self.draft(plan := self.plan())
        tree = draft.tree.prefix(self._strategy.budget.size(plan, draft))
        self._round = _Round(plan, draft, tree, (started_at, self._clock()))
        return ForwardPass(self._backend, TreeBatch(tree, self.context, self._sampler.temperature), self._cache)

    def plan(self) -> RoundPlan:
        context = len(self._cache.tokens)
        return self._strategy.budget.plan(context, self._limits(context))

    def draft(self, plan: RoundPlan) -> Draft:
        return self._strategy.drafter.propose(plan.limits) if plan.limits else Draft(Tree.root(self._text[-1]))

    def propose_shared_tree(self, plan: RoundPlan, draft: Draft, size: int) -> ForwardPass:
        """Propose as many of a draft's nodes as the `Forest` has granted."""
        tree = draft.tree.prefix(size)
        self._round, self._baseline, self.status.plain_token_s = _Round(plan, draft, tree, None), None, None
        return ForwardPass(self._backend, TreeBatch(tree, self.context, self._sampler.temperature), self._cache)

    def propose_chunk(self, size: int) -> ForwardPass:
        """Propose the next tokens of the prefill, at most `size`."""
        start = len(self._cache.tokens)
        chunk = self._text[start : start + self.limit_chunk(size)]
        logits_start = 0 if self._strategy.drafter.needs_prompt_logits else len(chunk) - 1
        batch = Batch.causal(chunk, start, logits_start, self._sampler.temperature)
        return ForwardPass(self._backend, batch, self._cache)

    def accept(self, logits: Logits) -> Step | None:
        if self.status.prefilled is not None:
            return self._accept_chunk(logits)
        verified_at, strategy = self._clock(), self._strategy
        plan, draft, tree, times = self._round
        del self._round
        path, tokens = accept_tokens(tree, logits, self._sampler)
        sampled_at = self._clock()
        verification = Verification(tree, logits, path, tokens)
        strategy.drafter.observe(draft, verification)
        strategy.drafter.extend(tokens)
        self._checkpoints.save_if_thinking_ends(tokens)
        self._cache.commit(path[: self._count_in_reply(tokens)])
        self._text += tokens
        timings = times and Timings(times[1] - times[0], verified_at - times[1], self._clock() - verified_at)
        strategy.budget.record(plan, draft, verification, timings)
        if timings and self._baseline and (latency := strategy.budget.latency):
            estimates_s = latency.seconds(plan.context, explores=False)
            self._baseline.record(estimates_s, len(tree), len(tokens), timings.forward_s, sampled_at - verified_at)
            self.status.plain_token_s = self._baseline.token_s
        return Step(tokens, len(tree), tree, path)

    def release(self) -> None:
        self._caches.release(self._cache)
        self._strategy.drafter.close()
        # A stream that its reader keeps must not keep the cache and the drafter's tables in memory.
        del self._cache, self._strategy, self._checkpoints

    def _limits(self, context: int) -> Limits:
        """Return the limits that the cache's room, the reply's length and the backend set on a tree."""
        nodes = min(self._strategy.nodes, self._cache.capacity - context - 1)
        tokens_left = self._max_length - len(self._text)
        depth = min(tokens_left - 1, self._backend.max_tree_depth or tokens_left)
        return Limits(nodes, depth, 0.0, self._strategy.branches, self._sampler.noise())

    def _count_in_reply(self, tokens: list[int]) -> int:
        """Count a round's tokens up to the reply's end. A recurrent state that went further would serve no prompt."""
        count = next((count for count, token in enumerate(tokens, 1) if token in self._end_ids), len(tokens))
        return min(count, self._max_length - len(self._text))

    def _accept_chunk(self, logits: Logits) -> Step | None:
        """Commit a chunk of the prefill. The last chunk's logits give the next token."""
        cache, drafter, rows = self._cache, self._strategy.drafter, len(logits.ids)
        cache.commit(range(len(cache.pending_tokens)))
        drafter.observe_prompt(len(cache.tokens) - rows, logits)
        if len(cache.tokens) < len(self._text):
            self._checkpoints.save_if_due()
            self.status.prefilled = len(cache.tokens)
            return None
        self.status.prefilled = None
        cache.free_log()  # which has grown to a chunk's size
        if len(self._text) == self._max_length:  # no token was asked for
            return Step([])
        tokens = [self._sampler.choose(logits, rows - 1)]
        drafter.extend(tokens)
        self._text += tokens
        return Step(tokens, tree_size=1)


def accept_tokens(tree: Tree, logits: Logits, sampler: Sampler) -> tuple[list[int], list[int]]:
    """Sample at the root, and go down the tree for as long as it holds the sampled token.

    Return the nodes that were visited, and the token that was sampled at each. Every token comes from the target
    model's own logits, which is why a draft cannot change the text.
    """
    path, tokens = [], []
    node: int | None = 0
    while node is not None:
        path.append(node)
        tokens.append(sampler.choose(logits, node))
        node = tree.child(node, tokens[-1])
    return path, tokens
