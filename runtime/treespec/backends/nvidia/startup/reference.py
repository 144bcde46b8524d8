"""The reference logits, which an export records and a GPU backend must reproduce before it serves."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import cycle, islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treespec.backends.base import Backend, Batch, BlockDraftingBackend, Logits
from treespec.backends.correction_head import CorrectionHead
from treespec.backends.kv_cache import KVCache
from treespec.backends.nvidia.buffers import BUCKETS
from treespec.bundle.manifest import REFERENCE, Bundle
from treespec.bundle.schema import Manifest
from treespec.core.beam_search import BEAMS, CHILDREN, BeamSearchConfig
from treespec.core.tree import Tree
from treespec.utils.arrays import Bools, Floats, Ints
from treespec_trt.layout import MAX_BATCH_TOKENS

# The smallest KV cache that a check needs. A probe's later passes run only if the cache has room for them.
CAPACITY = MAX_BATCH_TOKENS
TEMPERATURE = 0.7  # at which the target's log-sum-exps are computed

# In a mixture of experts, rounding may tip a near-tie between two experts. That moves the token's logits ten times as
# far as any other's, and which tokens it hits is chance. So the tokens with the largest errors are ignored: a few when
# the export measures the effect of rounding, and more in the check, which must not refuse a healthy GPU.
MEASURED_OUTLIERS, CHECKED_OUTLIERS = 2, 8

_LONGEST_PATH = 6
# Prefill chunks that take the context past 1,100 tokens, which is beyond the sliding windows of Gemma 3.
_LONG_CHUNKS = (MAX_BATCH_TOKENS, MAX_BATCH_TOKENS, MAX_BATCH_TOKENS, 190)
_LOGITS_IN_LONG_CHUNK = 2
_LONG_TREE = 18
_LONG = "long_"  # the prefix of the stored arrays for the passes that do not fit CAPACITY


@dataclass(frozen=True)
class Probe:
    """A fixed series of forward passes. Each batch is a tree, of which one path is then committed."""

    sizes: Ints  # [passes]
    tokens: Ints  # [tokens of all passes]
    parents: Ints  # [tokens of all passes]: an index within the same pass, or -1 for its root
    kept: Bools  # [tokens of all passes]: whether the token is committed
    drafts: Ints  # [passes]: the depths that a block drafter is then asked for, after the pass's last token
    logits_start: Ints  # [passes]: the tokens before this index skip the output head

    @classmethod
    def over(cls, text: Sequence[int], manifest: Manifest) -> "Probe":
        """Make a probe whose committed tokens follow `text`.

        It begins with a prefill, a tree for each of the other buckets, and a single token. As far as the model's
        context allows, it goes on with long prefill chunks, another tree and another single token.
        """
        generator, upcoming = np.random.default_rng(0), cycle(text)
        depth = manifest.block_drafter.depth if manifest.block_drafter else 0
        passes: list[tuple[int, int, int]] = []  # the size, the draft's depth and logits_start
        tokens: list[int] = []
        parents: list[int] = []
        kept: list[bool] = []

        def add_chunk(size: int, logits_start: int) -> None:
            passes.append((size, 0, logits_start))
            tokens.extend(islice(upcoming, size))
            parents.extend(range(-1, size - 1))
            kept.extend([True] * size)

        def add_tree(size: int, draft: int) -> None:
            passes.append((size, draft, 0))
            # The path skips tokens, so that committing it has to move slots of the KV cache.
            path = np.linspace(0, size - 1, min(_LONGEST_PATH, (size + 1) // 2)).astype(int).tolist()
            steps = {child: parent for parent, child in pairwise([-1, *path])}
            for node in range(size):
                kept.append(node in steps)
                parents.append(steps[node] if kept[-1] else int(generator.integers(node)))
                tokens.append(next(upcoming) if kept[-1] else int(generator.choice(text)))

        prefill, *trees = (smaller + 2 for smaller in reversed(BUCKETS[:-1]))
        add_chunk(prefill, logits_start=0)
        for size in (*trees, 1):
            add_tree(size, draft=depth if size in (trees[0], 1) else 0)
        for size in _LONG_CHUNKS:
            add_chunk(size, logits_start=size - _LOGITS_IN_LONG_CHUNK)
        add_tree(_LONG_TREE, draft=depth)
        add_tree(1, draft=0)
        sizes, drafts, logits_start = np.array(passes).T
        whole = cls(sizes, np.array(tokens), np.array(parents), np.array(kept), drafts, logits_start)
        return whole.within(manifest.max_context)

    def within(self, capacity: int) -> "Probe":
        """Return a probe of the first passes: as many as fit a KV cache of `capacity`, or of CAPACITY if larger."""
        committed = np.cumsum([0, *(self.kept[rows].sum() for rows in self.passes())])[:-1]
        count = int(np.logical_and.accumulate(committed + self.sizes <= max(capacity, CAPACITY)).sum())
        passes, rows = slice(count), slice(self.sizes[:count].sum())
        by_token = self.tokens[rows], self.parents[rows], self.kept[rows]
        return Probe(self.sizes[passes], *by_token, self.drafts[passes], self.logits_start[passes])

    def passes(self) -> list[slice]:
        """Return each pass's slice of `tokens`, `parents` and `kept`."""
        return [slice(*ends) for ends in pairwise([0, *self.sizes.cumsum().tolist()])]

    def tree(self, rows: slice) -> Tree:
        """Build the tree of one of `passes`."""
        tree = Tree.root(int(self.tokens[rows.start]))
        for row in range(rows.start + 1, rows.stop):
            tree.add(int(self.parents[row]), int(self.tokens[row]), 1)
        return tree

    def run(self, backend: Backend, cache: KVCache) -> Iterator[Logits]:
        """Run the passes from an empty cache, and yield the logits of each pass and of each draft."""
        cache.truncate(0)
        for rows, depth, logits_start in zip(self.passes(), self.drafts, self.logits_start.tolist(), strict=True):
            tree = self.tree(rows)
            positions = len(cache.tokens) + np.array(tree.depths)
            yield backend.forward(
                Batch(self.tokens[rows], positions, tree.attention_mask(), logits_start, TEMPERATURE), cache
            )
            cache.commit(np.flatnonzero(self.kept[rows]).tolist())
            if depth:
                assert isinstance(backend, BlockDraftingBackend)
                yield backend.draft(tree.tokens[-1], BeamSearchConfig(0, int(depth)), cache)


@dataclass(frozen=True)
class Reference:
    """A probe, and the top logits that it produced. The arrays have a row for each token with logits."""

    probe: Probe
    ids: Ints  # [rows, top]
    logits: Floats  # [rows, top]
    logsumexps: Floats  # [rows]

    def error_of(self, backend: Backend, cache: KVCache, outliers: int = 0) -> float:
        """Run the passes that fit the backend, and return the largest error of a token, ignoring `outliers` tokens."""
        errors, first, top = [], 0, self.ids.shape[1]
        for result in self.probe.within(backend.capacity).run(backend, cache):
            ids, logits = result.ids[:, :top], result.values[:, :top]
            at_reference_ids, at_own_ids = np.empty_like(logits), np.empty_like(logits)
            for row in range(len(ids)):
                full = result.full(row)
                at_reference_ids[row], at_own_ids[row] = full[self.ids[first + row]], full.take(ids[row], mode="clip")
            logsumexps = np.array([result.logsumexp(row) for row in range(len(ids))])
            from_reference = self.errors_of_rows(first, at_reference_ids, logits, logsumexps)
            errors.append(np.maximum(from_reference, _rms(at_own_ids - logits)))
            first += len(ids)
        return largest_error(np.concatenate(errors), outliers)

    def errors_of_rows(self, first: int, at_reference_ids: Floats, best_logits: Floats, logsumexps: Floats) -> Floats:
        """Compare consecutive rows with the reference's from `first` on.

        A row's error is in logits: the root-mean-square difference among its likeliest tokens, or the difference in
        its log-sum-exp if that is larger.
        """
        rows = slice(first, first + len(logsumexps))
        differences = (
            at_reference_ids - self.logits[rows],
            best_logits - self.logits[rows],  # compared by rank, since near-ties may swap
            (logsumexps - self.logsumexps[rows])[:, None] * TEMPERATURE,
        )
        errors: Floats = np.max([_rms(each) for each in differences], axis=0)
        return errors

    def save(self, path: Path) -> None:
        """Write the arrays. The first release runs every pass that it finds, so the long passes get other names."""
        short = self.probe.within(CAPACITY)
        rows = (short.sizes - short.logits_start + short.drafts).sum()
        arrays = Reference(short, self.ids[:rows], self.logits[:rows], self.logsumexps[:rows])._arrays()
        arrays |= {_LONG + name: whole[len(arrays[name]) :] for name, whole in self._arrays().items()}
        np.savez(path, allow_pickle=False, **arrays)

    def _arrays(self) -> dict[str, NDArray[Any]]:
        probe = asdict(self.probe)
        probe["first_scored"] = probe.pop("logits_start")  # the name that the file has for it
        return probe | {"ids": self.ids, "logits": self.logits, "log_totals": self.logsumexps}

    @classmethod
    def load(cls, path: Path) -> "Reference":
        with np.load(path, allow_pickle=False) as stored:

            def read(name: str) -> NDArray[Any]:
                is_absent = name in ("drafts", "first_scored") and name not in stored  # as in older files
                short: NDArray[Any] = np.zeros_like(stored["sizes"]) if is_absent else stored[name]
                return np.concatenate([short, stored.get(_LONG + name, short[:0])])

            probe = Probe(*map(read, ("sizes", "tokens", "parents", "kept", "drafts", "first_scored")))
            return cls(probe, *map(read, ("ids", "logits", "log_totals")))


def _rms(differences: Floats) -> Floats:
    """Take the root mean square of each row."""
    roots: Floats = np.sqrt(np.mean(np.square(differences, dtype=np.float64), axis=1))
    return roots


def largest_error(errors: Floats, outliers: int) -> float:
    """Return the largest error after dropping the `outliers` largest, or infinity if any is not finite."""
    return float(np.sort(errors)[-1 - outliers]) if np.isfinite(errors).all() else np.inf


def backend_error(backend: Backend, bundle: Bundle) -> float:
    """Return the error that the check compares with the tolerance: of the logits, or of a drafter's beam search."""
    outliers = CHECKED_OUTLIERS if bundle.manifest.shape.experts else 0
    reference, cache = Reference.load(bundle.folder / REFERENCE), backend.new_cache()
    return max(reference.error_of(backend, cache, outliers), beam_search_error(backend, cache, bundle))


def beam_search_error(backend: Backend, cache: KVCache, bundle: Bundle) -> float:
    """Return how far the device's beam search is from the host's along the same beams, in log-probabilities."""
    drafter = bundle.manifest.block_drafter
    if drafter is None or drafter.correction == "none":
        return 0.0
    assert isinstance(backend, BlockDraftingBackend)
    root = cache.tokens[-1]
    result = backend.draft(root, BeamSearchConfig(BEAMS, drafter.depth), cache)
    search = result.beams
    assert search and search.chosen is not None and search.scores is not None
    expand = CorrectionHead(bundle).expansion(result, exact=False)
    parents: Ints = np.zeros(1, np.int32)
    paths: Floats = np.zeros(1)
    tokens, errors = np.array([root]), []
    try:
        for depth in range(drafter.depth):
            _, log_probs = expand(depth, parents, tokens)
            extended = (paths[:, None] + search.log_probs[depth, : len(paths)]).ravel()
            chosen = search.chosen[depth, : len(extended)]
            paths = search.scores[depth, : len(chosen)]
            # Compared by rank, since near-ties may swap.
            differences = (search.log_probs[depth, : len(log_probs)] - log_probs, extended[chosen] - paths)
            errors += [
                np.sqrt(np.mean(np.square(each))) for each in (*differences, -np.sort(-extended)[:BEAMS] - paths)
            ]
            parents, tokens = chosen // CHILDREN, search.ids[depth].ravel()[chosen]
    except IndexError:  # a beam or a token that does not exist
        return np.inf
    return float(np.nan_to_num(np.max(errors), nan=np.inf))
