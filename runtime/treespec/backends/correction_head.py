"""A block drafter's correction head on the host: the children of each lane, given the path to it.

The products are a graph's. NumPy's would start threads of their own, which go on spinning during the model's pass.
"""

import numpy as np

from treespec.backends.base import BlockLogits
from treespec.backends.embedding import Embedding
from treespec.backends.ort import open_cpu_session
from treespec.bundle.manifest import CORRECTION, DRAFTER, Bundle
from treespec.core.beam_search import CANDIDATES, CHILDREN, Expansion
from treespec.utils.arrays import Floats, Ints


class CorrectionHead:
    def __init__(self, bundle: Bundle, threads: int = 1) -> None:
        assert bundle.manifest.block_drafter
        self._drafter = drafter = bundle.manifest.block_drafter
        self._embed, self._readout = Embedding(bundle, drafter.correction_table), Embedding(bundle, f"{DRAFTER}readout")
        self._session = open_cpu_session(bundle.folder / CORRECTION, threads)
        self._state_size: int = self._session.get_outputs()[0].shape[1]

    def expansion(self, scores: BlockLogits, exact: bool) -> Expansion:
        """Unless `exact`, a corrected depth considers its CANDIDATES alone, and they share all the probability."""
        hidden, states = scores.hidden(), np.zeros((1, self._state_size), np.float32)

        def expand(depth: int, parents: Ints, tokens: Ints) -> tuple[Ints, Floats]:
            nonlocal states
            ids, lanes, is_plain = scores.ids[depth, :CANDIDATES], len(tokens), depth < self._drafter.plain_depths
            inputs = {
                "tokens": self._embed(tokens),
                "states": states[parents],
                "hidden": hidden[depth : depth + 1].repeat(lanes, axis=0),
                "candidates": self._readout(ids),
                "first_exact": np.array([0 if exact and not is_plain else lanes], np.int64),
            }
            states, corrections, exact_corrections = self._session.run(None, inputs)
            if is_plain:
                return marginal_children(scores, depth, lanes)
            logits = (
                exact_corrections + scores.full(depth) if exact else corrections + scores.values[depth, :CANDIDATES]
            )
            logits -= logits.max(axis=1, keepdims=True)
            best = logits.argmax(axis=1)[:, None] if exact else np.argsort(-logits, kind="stable")[:, :CHILDREN]
            log_probs = logits[np.arange(lanes)[:, None], best] - np.log(np.exp(logits).sum(axis=1, keepdims=True))
            return best if exact else ids[best], log_probs

        return expand


def marginal_children(scores: BlockLogits, depth: int, lanes: int) -> tuple[Ints, Floats]:
    log_probs = scores.values[depth, :CHILDREN] - scores.logsumexps[depth]
    return np.tile(scores.ids[depth, :CHILDREN], (lanes, 1)), np.tile(log_probs, (lanes, 1))
