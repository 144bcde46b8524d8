"""Neural networks that guess ahead, and the block drafter as one."""

from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

import numpy as np

from treespec.backends.base import Backend, BlockDraftingBackend
from treespec.backends.correction_head import CorrectionHead, marginal_children
from treespec.backends.kv_cache import KVCache
from treespec.bundle.manifest import Bundle
from treespec.core.beam_search import BeamSearchConfig, BeamSearchResult, grow


class NeuralDrafter(Protocol):
    depth: int  # the most tokens that it guesses in a row
    is_conditional: bool  # whether its guesses depend on the path to them
    is_sequential: bool  # whether each depth takes a pass
    passes: int  # that the last guess took

    def begin(self, prompt: Sequence[int]) -> None: ...

    def read(self, text: Sequence[int], length: int) -> None:
        """Take in the first `length` tokens ahead of a guess."""

    def skip(self, text: Sequence[int]) -> None:
        """After a rest, get near the end of the text at a bounded cost."""

    def guess(self, text: Sequence[int], search: BeamSearchConfig) -> list[BeamSearchResult]:
        """What follows `text`: the searched lattice, then any of marginals. None of them if the network failed."""


class BlockDraftModel:
    """It has nothing to read, since the target's passes fill its cache."""

    is_sequential, passes = False, 1

    def __init__(self, backend: Backend, cache: KVCache, bundle: Bundle, threads: int = 1) -> None:
        assert isinstance(backend, BlockDraftingBackend)
        self._cache = cache
        assert bundle.manifest.block_drafter
        self._backend, self._bundle, self._threads = backend, bundle, threads
        self.depth = bundle.manifest.block_drafter.depth
        self.is_conditional = bundle.manifest.block_drafter.correction != "none"

    @cached_property
    def _correction(self) -> CorrectionHead:
        return CorrectionHead(self._bundle, self._threads)

    def begin(self, prompt: Sequence[int]) -> None:
        pass

    def read(self, text: Sequence[int], length: int) -> None:
        pass

    def skip(self, text: Sequence[int]) -> None:
        pass

    def guess(self, text: Sequence[int], search: BeamSearchConfig) -> list[BeamSearchResult]:
        scores = self._backend.draft(text[-1], search, self._cache)
        if not np.isfinite(scores.logsumexps).all():
            return []
        marginals = BeamSearchResult(scores.ids[:, None], (scores.values - scores.logsumexps[:, None])[:, None])
        if not search.beams:
            return [marginals]
        if scores.beams:
            return [scores.beams, marginals]
        if self.is_conditional:
            return [grow(text[-1], search, self._correction.expansion(scores, search.exact)), marginals]
        return [grow(text[-1], search, lambda depth, _, tokens: marginal_children(scores, depth, len(tokens)))]
