"""Recording a model's passes on the CPU, and handing them back without any staging."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NoReturn

import numpy as np

from treespec.backends.base import Batch, BlockLogits, Logits
from treespec.backends.correction_head import CorrectionHead
from treespec.core.beam_search import BEAMS, BeamSearchConfig, grow
from treespec.engine.loader import LoadedModel
from treespec.utils.arrays import Floats, Ints

if TYPE_CHECKING:  # an older checkout lacks it
    from treespec.backends.base import TreeBatch

VOCABULARY = 152_000  # to which full rows are widened


@dataclass
class RecordedLogits:
    """One pass. Of its totals and full rows, it holds those that the sampler asked for."""

    tokens: list[int]
    logits_start: int
    ids: Ints
    values: Floats
    logsumexps: Floats
    source: Logits | None  # while it is being recorded
    full_rows: dict[int, Floats] = field(default_factory=dict)

    def logsumexp(self, row: int) -> float:
        if self.source:
            self.logsumexps[row] = self.source.logsumexp(row)
        return float(self.logsumexps[row])

    def full(self, row: int) -> Floats:
        if self.source:  # the added tokens are too unlikely ever to be drawn, but cost as much to consider
            logits = self.source.full(row)
            self.full_rows[row] = np.pad(logits, (0, VOCABULARY - len(logits)), constant_values=logits.max() - 40)
        return self.full_rows[row]


@dataclass
class Recording:
    passes: list[RecordedLogits] = field(default_factory=list)
    blocks: list[BlockLogits] = field(default_factory=list)  # of a drafter


class ReplayingBackend:
    """Hands a recording back, pass by pass."""

    name, prefill_chunk, max_batch_tokens = "replay", 256, 256
    buckets: Sequence[int] = ()
    max_tree_depth: int | None = None

    def __init__(self, recording: Recording, capacity: int) -> None:
        self.capacity, self.committed = capacity, list[int]()
        self._passes, self._blocks = iter(recording.passes), iter(recording.blocks)

    def draft(self, root: int, search: BeamSearchConfig) -> BlockLogits:
        return next(self._blocks)

    def run(self, rows: "Batch | TreeBatch") -> RecordedLogits:
        self._pending, recorded = rows.tokens.tolist(), next(self._passes)
        assert recorded.tokens == self._pending, "this checkout drafts other trees than the one that recorded"
        return recorded

    def keep(self, path: Sequence[int]) -> None:
        self.committed += [self._pending[row] for row in path]

    def rewind(self, length: int) -> None:
        del self.committed[length:]

    def fill(self, length: int) -> None:
        raise AssertionError("the profile is given")

    def close(self) -> None:
        """It owns nothing."""


class RecordingBackend(ReplayingBackend):
    """Runs the loaded model's own backend, and adds what it returns to `recording`."""

    def __init__(self, recording: Recording, loaded: LoadedModel) -> None:
        super().__init__(recording, loaded.backend.capacity)
        self._recording, self._real, self._bundle = recording, loaded.backend, loaded.bundle
        self._real.rewind(0)

    @cached_property
    def _correction(self) -> CorrectionHead:
        return CorrectionHead(self._bundle)

    def draft(self, root: int, search: BeamSearchConfig) -> BlockLogits:
        """With the lattice of a GPU's search, which follows every lane to the block's end."""
        assert self._bundle.manifest.block_drafter
        search = BeamSearchConfig(BEAMS, self._bundle.manifest.block_drafter.depth)
        scores = self._real.draft(root, search)
        lattice = grow(root, search, self._correction.expansion(scores, exact=False))
        arrays = scores.ids.copy(), scores.values.copy(), scores.logsumexps.copy()
        self._recording.blocks.append(BlockLogits(*arrays, _not_recorded, _not_recorded, lattice))
        return self._recording.blocks[-1]

    def run(self, rows: "Batch | TreeBatch") -> RecordedLogits:
        self._pending, scores = rows.tokens.tolist(), self._real.run(rows)
        arrays = scores.ids.astype(np.int32), scores.values.copy(), np.zeros(len(scores.ids), np.float32)
        self._recording.passes.append(RecordedLogits(self._pending, rows.logits_start, *arrays, scores))
        return self._recording.passes[-1]

    def keep(self, path: Sequence[int]) -> None:
        super().keep(path)
        self._real.keep(path)
        self._recording.passes[-1].source = None

    def rewind(self, length: int) -> None:
        super().rewind(length)
        self._real.rewind(length)


def _not_recorded(*_: object) -> NoReturn:
    raise AssertionError("a drafter's full rows and hidden states are not recorded")
