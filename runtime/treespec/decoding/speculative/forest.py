"""Filling one forward pass from several sequences: a forest of their trees, and chunks of their prompts.

Bastion's rule applies to the pass as a whole. The draft nodes of all trees are ranked together, and the pass takes as
many as give the most expected tokens per second. A prompt's token counts as a node that is certain, so drafts give way
to a prefill wherever tokens are not free.
"""

import heapq
import time
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice
from typing import NamedTuple

import numpy as np

from treespec.core.options import MAX_BUDGET
from treespec.core.tree import Source
from treespec.decoding.base import Proposal
from treespec.decoding.speculative.budget import RoundPlan, least_probability
from treespec.decoding.speculative.sequence import SpeculativeSequence
from treespec.drafters.base import Draft
from treespec.profiling.cost_model import LatencyEstimator
from treespec.profiling.source import GetProfile
from treespec.utils.arrays import Floats

# A prefill may make a shared pass take this long, or this many times as long as it would without it.
_MAX_STALL_S, _MAX_STALL = 0.15, 3
_MIN_CHUNK, _UNPROFILED_CHUNK = 4, 32
_OLDEST_SHARE = 1 / 4  # of the chunk, for the prompt that came first. Short prompts go first, but cannot starve it
_SMOOTHING = 0.1


class _Offer(NamedTuple):
    """A sequence's draft, of which `min_size` nodes must be verified. The others compete, unless its size is fixed."""

    plan: RoundPlan
    draft: Draft
    min_size: int

    def ranked_nodes(self, index: int) -> Iterator[tuple[float, int]]:
        """Yield the negated chance of each further node, with `index`. They come in order, as prefixes are trees."""
        if costs := self.plan.costs:
            yield from ((-chance, index) for chance in islice(costs.chances(self.draft.tree), self.min_size, None))


class Forest:
    """Plans a model's shared passes. It corrects their cost apart from that of single trees, which differs a little."""

    def __init__(self, get_profile: GetProfile, max_tokens: int) -> None:
        """`max_tokens` is the most that a pass should take. Trees of fixed sizes may add up to more."""
        self._get_profile, self._max_tokens = get_profile, min(max_tokens, MAX_BUDGET + 1)
        self._latency: LatencyEstimator | None = None
        self._speedup = 1.0  # a moving average of what the drafts are expected to gain
        self._context = self._size = 0  # of the last pass, as `_estimate` sees it
        self._other_caches_s = 0.0

    def propose(self, sequences: Sequence[SpeculativeSequence]) -> list[Proposal]:
        """Return each sequence's part of the next pass. They must be in the order of their arrival."""
        if self._latency is None and (profile := self._get_profile(None)):
            self._latency = LatencyEstimator(profile)
        replying = [each for each in sequences if not each.tokens_to_prefill]
        chunks = self._size_chunks([each for each in sequences if each.tokens_to_prefill], len(replying))
        proposals: dict[SpeculativeSequence, Proposal] = {each: each.propose_chunk(n) for each, n in chunks.items()}
        min_tokens = chunks | dict.fromkeys(replying, 1)
        seconds, started_at, offers = self._estimate(min_tokens), time.perf_counter(), {}
        for sequence in replying:
            try:
                plan = self._adjust(sequence.plan(), seconds, sum(min_tokens.values()), len(replying))
                draft = sequence.draft(plan)
                min_size = 1 + draft.tree.sources.count(Source.GRAMMAR) if plan.costs else len(draft.tree)
                offers[sequence] = _Offer(plan, draft, min_size)
            except Exception as error:
                proposals[sequence] = error
        host_s = time.perf_counter() - started_at
        sizes = self._size_trees([*offers.values()], sum(chunks.values()), seconds, host_s)
        for (sequence, (plan, draft, _)), size in zip(offers.items(), sizes, strict=True):
            proposals[sequence] = sequence.propose_shared_tree(plan, draft, size)
        self._size = sum(chunks.values()) + sum(sizes)
        return [proposals.get(each) for each in sequences]

    def record(self, forward_s: float) -> None:
        """Learn from the time of the pass that was last proposed."""
        if self._latency and self._size <= self._max_tokens:
            self._latency.record(self._context, self._size, max(forward_s - self._other_caches_s, forward_s / 2))

    def _size_chunks(self, prefilling: list[SpeculativeSequence], roots: int) -> dict[SpeculativeSequence, int]:
        """Divide among the prompts as many tokens as the pass can take without holding the others up for long."""
        if not prefilling:
            return {}
        size = _UNPROFILED_CHUNK
        if self._latency:
            seconds = self._latency.seconds(max(each.context for each in prefilling), explores=False)
            longest_s = max(_MAX_STALL_S, _MAX_STALL * seconds.item(max(roots - 1, 0)))
            size = int(np.flatnonzero(seconds <= longest_s)[-1]) + 1
        room = max(min(max(size, roots + _MIN_CHUNK), self._max_tokens) - roots, 1)
        chunks = dict.fromkeys(prefilling, 0)
        chunks[prefilling[0]] = prefilling[0].limit_chunk(int(_OLDEST_SHARE * room))
        for each in sorted(prefilling, key=lambda each: each.tokens_to_prefill):
            chunks[each] = each.limit_chunk(chunks[each] + room - sum(chunks.values()))
        return {each: count for each, count in chunks.items() if count}

    def _estimate(self, tokens: dict[SpeculativeSequence, int]) -> Floats | None:
        """Estimate the seconds of a pass over 1, 2, ... tokens that come from these sequences, in about these shares.

        The profile is of one sequence. Each further one adds the time to read its cache.
        """
        if not (latency := self._latency):
            return None
        self._context = sum(each.context * count for each, count in tokens.items()) // sum(tokens.values())
        others = max(sum(each.context for each in tokens) - self._context, 0)
        empty_s, others_s = (latency.seconds(context, explores=False).item(0) for context in (0, others))
        self._other_caches_s = max(others_s - empty_s, 0.0)
        seconds: Floats = latency.seconds(self._context, explores=False)[: self._max_tokens] + self._other_caches_s
        return seconds

    def _adjust(self, plan: RoundPlan, seconds: Floats | None, min_tokens: int, trees: int) -> RoundPlan:
        """Tell a drafter what its nodes cost in this pass, if all trees grow alike, and what a token is worth here."""
        limits = plan.limits
        if seconds is None or limits is None or limits.costs is None or plan.costs is None:
            return plan
        totals_s = seconds[min(min_tokens, len(seconds)) - 1 :]
        base_s = totals_s.item(0)
        forward_s = base_s + (totals_s[::trees] - base_s) / trees
        costs = plan.costs._replace(forward_s=forward_s, token_s=base_s / min_tokens / self._speedup)
        least = max(limits.min_probability, least_probability(totals_s, base_s / min_tokens))
        nodes = min(limits.nodes, len(totals_s) - 1)
        return plan._replace(limits=limits._replace(nodes=nodes, min_probability=least, costs=costs))

    def _size_trees(self, offers: list[_Offer], prefilled: int, seconds: Floats | None, host_s: float) -> list[int]:
        """Return how many nodes of each draft to verify. Every total is tried, since a measured curve has steps."""
        sizes = [offer.min_size for offer in offers]
        if seconds is None or not offers or (total := prefilled + sum(sizes)) >= len(seconds):
            return sizes
        expected = prefilled + sum(sum(draft.tree.probabilities[:size]) for _, draft, size in offers)
        ranked = heapq.merge(*(offer.ranked_nodes(index) for index, offer in enumerate(offers)))
        nodes = list(islice(ranked, len(seconds) - total))
        tokens = accumulate((-negated for negated, _ in nodes), initial=expected)
        speeds = [count / (each + host_s) for count, each in zip(tokens, seconds[total - 1 :].data, strict=False)]
        for _, index in nodes[: speeds.index(best := max(speeds))]:
            sizes[index] += 1
        self._speedup += _SMOOTHING * (best / speeds[0] - self._speedup)
        return sizes
