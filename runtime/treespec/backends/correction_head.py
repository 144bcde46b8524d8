"""A block drafter's correction head on the CPU. It adjusts each depth's logits for the draft tokens before it.

Its matrix products run in ONNX Runtime. NumPy would start threads of its own, which go on spinning during the target
model's forward pass.
"""

import numpy as np

from treespec.backends.base import BlockLogits
from treespec.backends.embedding import Embedding
from treespec.backends.ort import open_cpu_session
from treespec.bundle.manifest import CORRECTION, Bundle
from treespec.bundle.schema import DRAFTER
from treespec.core.beam_search import CANDIDATES, CHILDREN, DEAD, Expansion
from treespec.utils.arrays import Floats, Ints


class CorrectionHead:
    def __init__(self, bundle: Bundle, threads: int = 1) -> None:
        assert bundle.manifest.block_drafter
        self._drafter = drafter = bundle.manifest.block_drafter
        self._embed, self._readout = Embedding(bundle, drafter.correction_table), Embedding(bundle, f"{DRAFTER}readout")
        self._session = open_cpu_session(bundle.folder / CORRECTION, threads)
        self._state_size: int = self._session.get_outputs()[0].shape[1]

    def expansion(self, block: BlockLogits, exact: bool) -> Expansion:
        """Return the function that gives a beam search each beam's children.

        With `exact`, the head corrects the whole vocabulary, and gives only the best child. Without, it corrects only
        the depth's top CANDIDATES, and they share all the probability. A drafter that has a number of `candidates`
        of its own always chooses among that many.
        """
        count, exact = self._drafter.candidates or CANDIDATES, exact and not self._drafter.candidates
        hidden, states = block.hidden(), np.zeros((1, self._state_size), np.float32)

        def expand(depth: int, parents: Ints, tokens: Ints) -> tuple[Ints, Floats]:
            nonlocal states
            ids, beams, is_plain = block.ids[depth, :count], len(tokens), depth < self._drafter.plain_depths
            inputs = {
                "tokens": self._embed(tokens),
                "states": states[parents],
                "hidden": hidden[depth : depth + 1].repeat(beams, axis=0),
                "candidates": self._readout(ids),
                "first_exact": np.array([0 if exact and not is_plain else beams], np.int64),
            }
            states, corrections, exact_corrections = self._session.run(None, inputs)
            if is_plain:
                return marginal_children(block, depth, beams)
            logits = exact_corrections + block.full(depth) if exact else corrections + block.values[depth, :count]
            logits -= logits.max(axis=1, keepdims=True)
            best = logits.argmax(axis=1)[:, None] if exact else np.argsort(-logits, kind="stable")[:, :CHILDREN]
            log_probs = logits[np.arange(beams)[:, None], best] - np.log(np.exp(logits).sum(axis=1, keepdims=True))
            return (best, log_probs) if exact else _pad_children(ids[best], log_probs)

        return expand


def _pad_children(ids: Ints, log_probs: Floats) -> tuple[Ints, Floats]:
    """Add empty children where there are too few candidates, as the search on a GPU does."""
    if missing := CHILDREN - ids.shape[1]:
        widths = (0, 0), (0, missing)
        return np.pad(ids, widths), np.pad(log_probs, widths, constant_values=DEAD)
    return ids, log_probs


def marginal_children(block: BlockLogits, depth: int, beams: int) -> tuple[Ints, Floats]:
    """Return a depth's likeliest tokens and their log-probabilities, the same for every beam."""
    log_probs = block.values[depth, :CHILDREN] - block.logsumexps[depth]
    return np.tile(block.ids[depth, :CHILDREN], (beams, 1)), np.tile(log_probs, (beams, 1))
