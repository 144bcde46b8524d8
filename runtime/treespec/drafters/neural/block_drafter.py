"""Block drafters (DFlash, DFlash 2, Domino, DSpark), which predict a whole block of tokens in one forward pass."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from treespec.backends.base import BlockDraftingBackend, BlockLogits
from treespec.backends.cache_pool import CachePool
from treespec.backends.correction_head import CorrectionHead, marginal_children
from treespec.backends.kv_cache import KVCache
from treespec.bundle.manifest import Bundle
from treespec.core.beam_search import BeamSearchConfig, BeamSearchResult, beam_search
from treespec.drafters.base import DraftPrompt


class BlockDraftModel:
    """The block drafter that was exported with a model. It runs on that model's backend."""

    pools: Sequence[CachePool[KVCache]] = ()

    def __init__(self, backend: BlockDraftingBackend, bundle: Bundle, threads: int = 1) -> None:
        assert bundle.manifest.block_drafter
        self._backend, self._bundle, self._threads = backend, bundle, threads
        self.depth = bundle.manifest.block_drafter.depth
        self.is_conditional = bundle.manifest.block_drafter.correction != "none"
        self._candidates = bundle.manifest.block_drafter.candidates

    @cached_property
    def _correction_head(self) -> CorrectionHead:
        return CorrectionHead(self._bundle, self._threads)

    def new_drafter(self, target_cache: KVCache, prompt: DraftPrompt | None = None) -> "_BlockDrafter":
        return _BlockDrafter(self, target_cache)

    def predict(self, root: int, search: BeamSearchConfig, cache: KVCache) -> list[BeamSearchResult]:
        """Predict the block after `root`, as `NeuralDrafter.predict` describes."""
        logits = self._backend.draft(root, search, cache)
        if not np.isfinite(logits.logsumexps).all():
            return []
        marginals = self._marginals(logits)
        if not search.beams:
            return [marginals]
        if logits.beams:
            return [logits.beams, marginals]
        if self.is_conditional:
            return [beam_search(root, search, self._correction_head.expansion(logits, search.exact)), marginals]
        return [beam_search(root, search, lambda depth, _, tokens: marginal_children(logits, depth, len(tokens)))]

    def _marginals(self, logits: BlockLogits) -> BeamSearchResult:
        """Return each depth's distribution before any correction. A drafter's `candidates` share all of it."""
        ids, values, logsumexps = logits.ids, logits.values, logits.logsumexps
        if count := self._candidates:
            ids, values = ids[:, :count], values[:, :count]
            logsumexps = np.logaddexp.reduce(values, axis=1)
        return BeamSearchResult(ids[:, None], (values - logsumexps[:, None])[:, None])


class _BlockDrafter:
    """It has nothing to prefill, since the target's forward passes write its keys and values too."""

    passes = 1

    def __init__(self, model: BlockDraftModel, cache: KVCache) -> None:
        self._model, self._cache = model, cache
        self.depth, self.is_conditional = model.depth, model.is_conditional

    def begin(self, prompt: Sequence[int]) -> None:
        pass

    def prefill(self, text: Sequence[int], length: int) -> None:
        pass

    def catch_up(self, text: Sequence[int]) -> None:
        pass

    def predict(self, text: Sequence[int], search: BeamSearchConfig) -> list[BeamSearchResult]:
        return self._model.predict(text[-1], search, self._cache)

    def close(self) -> None:
        pass
