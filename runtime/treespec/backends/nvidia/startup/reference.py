"""The reference logits, which an export records and a GPU backend must reproduce before it serves."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treespec.backends.base import Backend, BlockDraftingBackend
from treespec.backends.correction_head import CorrectionHead
from treespec.backends.forward_pass import UNSCORED
from treespec.backends.kv_cache import KVCache
from treespec.backends.nvidia.startup.probe import CAPACITY, TEMPERATURE, Probe
from treespec.bundle.manifest import REFERENCE, Bundle
from treespec.core.beam_search import BEAMS, CHILDREN, DEAD, BeamSearchConfig
from treespec.utils.arrays import Bools, Floats, Ints

# In a mixture of experts, rounding may tip a near-tie between two experts. That moves the token's logits ten times as
# far as any other's, and which tokens it hits is chance. So the tokens with the largest errors are ignored: a few when
# the export measures the effect of rounding, and more in the check, which must not refuse a healthy GPU.
MEASURED_OUTLIERS, CHECKED_OUTLIERS = 2, 8

_LONG = "long_"  # the prefix of the stored arrays for the passes that do not fit CAPACITY


@dataclass(frozen=True)
class Reference:
    """A probe, and the top logits that it produced. The arrays have a row for each token with logits."""

    probe: Probe
    ids: Ints  # [rows, top]
    logits: Floats  # [rows, top]
    logsumexps: Floats  # [rows]

    def error_of(self, backend: Backend, cache: KVCache, outliers: int = 0, has_clusters: bool = False) -> float:
        """Run the passes that fit the backend, and return the largest error of a token, ignoring `outliers` tokens."""
        errors, first, top = [], 0, self.ids.shape[1]
        for result in self.probe.within(backend.capacity).run(backend, cache):
            ids, logits = result.ids[:, :top], result.values[:, :top]
            at_reference_ids, at_own_ids = np.empty_like(logits), np.empty_like(logits)
            for row in range(len(ids)):
                full = result.full(row)
                at_reference_ids[row], at_own_ids[row] = full[self.ids[first + row]], full.take(ids[row], mode="clip")
            logsumexps = np.array([result.logsumexp(row) for row in range(len(ids))])
            from_reference = self.errors_of_rows(first, at_reference_ids, logits, logsumexps, has_clusters)
            errors.append(np.maximum(from_reference, _rms(at_own_ids - logits)))
            first += len(ids)
        return largest_error(np.concatenate(errors), outliers)

    def errors_of_rows(
        self, first: int, at_reference_ids: Floats, best_logits: Floats, logsumexps: Floats, has_clusters: bool = False
    ) -> Floats:
        """Compare consecutive rows with the reference's from `first` on.

        A row's error is in logits: the root-mean-square difference among its likeliest tokens, or the difference in
        its log-sum-exp if that is larger.

        If the drafter's head `has_clusters`, rounding may change which of them it scores. Then its rows are compared
        only at the tokens that both sides have scored, of which there must be some.
        """
        rows = slice(first, first + len(logsumexps))
        differences = (
            at_reference_ids - self.logits[rows],
            best_logits - self.logits[rows],  # compared by rank, since near-ties may swap
            (logsumexps - self.logsumexps[rows])[:, None] * TEMPERATURE,
        )
        errors: Floats = np.max([_rms(each) for each in differences], axis=0)
        if has_clusters:
            scored = ~(np.minimum(at_reference_ids, self.logits[rows]) < UNSCORED / 2)  # a NaN must count
            shares = scored.mean(axis=1)
            common = _rms(np.where(scored, differences[0], 0))
            common = np.divide(common, np.sqrt(shares), out=np.full_like(common, np.inf), where=shares > 0)
            errors = np.where(self._is_draft[rows], common, errors)
        return errors

    @property
    def _is_draft(self) -> Bools:
        """Whether each row is the drafter's."""
        counts = np.stack([self.probe.sizes - self.probe.logits_start, self.probe.drafts], axis=1).ravel()
        return np.repeat(np.arange(len(counts)) % 2 == 1, counts)

    def without_drafts(self) -> "Reference":
        """Return the reference for the target's passes alone."""
        probe, rows = self.probe, ~self._is_draft
        undrafted = replace(probe, drafts=np.zeros_like(probe.drafts))
        return Reference(undrafted, self.ids[rows], self.logits[rows], self.logsumexps[rows])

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

            def read(name: str, default: Ints | None = None) -> NDArray[Any]:
                if name not in stored and default is not None:  # as in older files
                    return default
                return np.concatenate([stored[name], stored.get(_LONG + name, stored[name][:0])])

            sizes, *by_token = map(read, ("sizes", "tokens", "parents", "kept"))
            by_pass = (read(name, np.zeros_like(sizes)) for name in ("drafts", "first_scored", "splits"))
            probe = Probe(
                sizes, *by_token, *by_pass, *(read(name, sizes[:0]) for name in ("mtp_tokens", "mtp_parents"))
            )
            return cls(probe, *map(read, ("ids", "logits", "log_totals")))


def _rms(differences: Floats) -> Floats:
    """Take the root mean square of each row."""
    roots: Floats = np.sqrt(np.mean(np.square(differences, dtype=np.float64), axis=1))
    return roots


def largest_error(errors: Floats, outliers: int) -> float:
    """Return the largest error after dropping the `outliers` largest, or infinity if any is not finite."""
    return float(np.sort(errors)[-1 - outliers]) if np.isfinite(errors).all() else np.inf


def backend_error(backend: Backend, bundle: Bundle, with_mtp: bool = True) -> float:
    """Return the error that the check compares with the tolerance: of the logits, or of a drafter's beam search."""
    outliers = CHECKED_OUTLIERS if bundle.manifest.shape.experts else 0
    reference, cache = Reference.load(bundle.folder / REFERENCE), backend.new_cache()
    if bundle.manifest.mtp and not with_mtp:
        reference = reference.without_drafts()
    has_clusters = bool(bundle.manifest.mtp and bundle.manifest.mtp.top_clusters)
    return max(reference.error_of(backend, cache, outliers, has_clusters), beam_search_error(backend, cache, bundle))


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
            best = -np.sort(-extended[extended > DEAD / 2])[:BEAMS]  # the beams after these are empty, and arbitrary
            if not best.size:
                return np.inf
            chosen, paths = search.chosen[depth, : len(best)], search.scores[depth, : len(best)]
            # Compared by rank, since near-ties may swap.
            differences = (
                search.log_probs[depth, : len(log_probs)] - log_probs,
                extended[chosen] - paths,
                best - paths,
            )
            errors += [np.sqrt(np.mean(np.square(each))) for each in differences]
            parents, tokens = chosen // CHILDREN, search.ids[depth].ravel()[chosen]
    except IndexError:  # a beam or a token that does not exist
        return np.inf
    return float(np.nan_to_num(np.max(errors), nan=np.inf))
