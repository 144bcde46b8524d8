"""Passes and their logits, recorded at export, that a GPU must reproduce before it serves."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import count, cycle, pairwise
from pathlib import Path

import numpy as np

from treespec.arrays import Bools, Floats, Ints
from treespec.backends import TOP_LOGITS, Backend, Rows, Scores
from treespec.backends.buffers import BUCKETS
from treespec.bundle import Bundle, Manifest
from treespec.correction import Correction
from treespec.lattice import CHILDREN, LANES, Search
from treespec.tree import Tree
from treespec_trt.layout import REACH

CAPACITY = REACH  # that the passes need

_TEMPERATURE = 0.7
_LONGEST_PATH = 6


@dataclass(frozen=True)
class Probe:
    """Passes, one after another. Each is a tree, of which one path is then committed."""

    sizes: Ints  # [passes]
    tokens: Ints  # [rows of all passes]
    parents: Ints  # within the pass
    kept: Bools
    drafts: Ints  # [passes]: the depths that a block drafter is then asked for, after the pass's last token

    @classmethod
    def over(cls, text: Sequence[int], manifest: Manifest) -> "Probe":
        """A prefill, a tree for every other bucket, and a last plain step. The committed tokens follow `text`."""
        generator, upcoming = np.random.default_rng(0), cycle(text)
        prefill, *trees = (smaller + 2 for smaller in reversed(BUCKETS[:-1]))
        tokens, parents = [next(upcoming) for _ in range(prefill)], list(range(-1, prefill - 1))
        kept = [True] * prefill
        for size in (*trees, 1):
            # The path skips rows, so that committing it has to move them.
            path = np.linspace(0, size - 1, min(_LONGEST_PATH, (size + 1) // 2)).astype(int).tolist()
            steps = {child: parent for parent, child in pairwise([-1, *path])}
            for node in range(size):
                kept.append(node in steps)
                parents.append(steps[node] if kept[-1] else int(generator.integers(node)))
                tokens.append(next(upcoming) if kept[-1] else int(generator.choice(text)))
        sizes = np.array([prefill, *trees, 1])
        drafts = np.zeros_like(sizes)
        drafts[[1, -1]] = manifest.block_drafter.depth if manifest.block_drafter else 0
        return cls(sizes, np.array(tokens), np.array(parents), np.array(kept), drafts)

    def run(self, backend: Backend) -> Iterator[Scores]:
        backend.rewind(0)
        for (start, stop), depth in zip(pairwise([0, *self.sizes.cumsum().tolist()]), self.drafts, strict=True):
            tree = Tree.root(int(self.tokens[start]))
            for row in range(start + 1, stop):
                tree.add(int(self.parents[row]), int(self.tokens[row]), 1)
            positions = len(backend.committed) + np.array(tree.depths)
            yield backend.run(Rows(self.tokens[start:stop], positions, tree.visibility(), 0, _TEMPERATURE))
            backend.keep(np.flatnonzero(self.kept[start:stop]).tolist())
            if depth:
                yield backend.draft(tree.tokens[-1], Search(0, int(depth)))


@dataclass(frozen=True)
class Reference:
    probe: Probe
    ids: Ints  # [rows, top]
    logits: Floats  # [rows, top]
    log_totals: Floats  # [rows]

    @classmethod
    def record(cls, probe: Probe, backend: Backend, after_pass: Callable[[], object]) -> "Reference":
        passes = []
        for scores in probe.run(backend):
            log_totals = [scores.log_total(row) for row in range(len(scores.ids))]
            passes.append((scores.ids[:, :TOP_LOGITS].copy(), scores.logits[:, :TOP_LOGITS].copy(), log_totals))
            after_pass()
        return cls(probe, *(np.concatenate(arrays) for arrays in zip(*passes, strict=True)))

    def error_of(self, backend: Backend) -> float:
        """In logits: the largest, over all rows, of the root-mean-square difference among a row's likeliest tokens."""
        errors, places = [], count()
        for scores in self.probe.run(backend):
            for row, at in zip(range(len(scores.ids)), places, strict=False):
                full, ids, logits = scores.full(row), scores.ids[row, :TOP_LOGITS], scores.logits[row, :TOP_LOGITS]
                differences = (
                    full[self.ids[at]] - self.logits[at],
                    logits - self.logits[at],  # by rank, since near-ties may swap
                    full.take(ids, mode="clip") - logits,
                    (scores.log_total(row) - self.log_totals[at]) * _TEMPERATURE,
                )
                errors += [np.sqrt(np.mean(np.square(difference, dtype=np.float64))) for difference in differences]
        return float(np.nan_to_num(np.max(errors), nan=np.inf))

    def save(self, path: Path) -> None:
        arrays = asdict(self)
        np.savez(path, allow_pickle=False, **arrays.pop("probe"), **arrays)

    @classmethod
    def load(cls, path: Path) -> "Reference":
        with np.load(path, allow_pickle=False) as arrays:
            drafts = arrays.get("drafts", np.zeros_like(arrays["sizes"]))
            probe = Probe(arrays["sizes"], arrays["tokens"], arrays["parents"], arrays["kept"], drafts)
            return cls(probe, *(arrays[name] for name in ("ids", "logits", "log_totals")))


def lattice_error(backend: Backend, bundle: Bundle) -> float:
    """In log-probabilities: how far a lattice that the device builds is from the host's along the same lanes."""
    drafter = bundle.manifest.block_drafter
    if drafter is None or drafter.correction == "none":
        return 0.0
    root = backend.committed[-1]
    scores = backend.draft(root, Search(LANES, drafter.depth))
    lattice = scores.lattice
    assert lattice and lattice.chosen is not None and lattice.scores is not None
    expand = Correction(bundle).expansion(scores, exact=False)
    parents: Ints = np.zeros(1, np.int32)
    paths: Floats = np.zeros(1)
    tokens, errors = np.array([root]), []
    try:
        for depth in range(drafter.depth):
            _, log_probs = expand(depth, parents, tokens)
            extended = (paths[:, None] + lattice.log_probs[depth, : len(paths)]).ravel()
            chosen = lattice.chosen[depth, : len(extended)]
            paths = lattice.scores[depth, : len(chosen)]
            # By rank, since near-ties may swap.
            differences = (lattice.log_probs[depth, : len(log_probs)] - log_probs, extended[chosen] - paths)
            errors += [
                np.sqrt(np.mean(np.square(each))) for each in (*differences, -np.sort(-extended)[:LANES] - paths)
            ]
            parents, tokens = chosen // CHILDREN, lattice.ids[depth].ravel()[chosen]
    except IndexError:  # a lane or a token that does not exist
        return np.inf
    return float(np.nan_to_num(np.max(errors), nan=np.inf))
