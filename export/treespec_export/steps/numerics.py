"""A bundle's reference logits, where its activations overflow fp16, and how far a GPU's rounding moves the logits."""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treespec.backends.base import TOP_LOGITS, Batch
from treespec.backends.cpu.backend import CacheOverflowError, CpuBackend
from treespec.backends.nvidia.startup.reference import MEASURED_OUTLIERS, TEMPERATURE, Probe, Reference, largest_error
from treespec.bundle.manifest import TARGET, WEIGHTS, Bundle
from treespec.errors import TreespecError
from treespec.utils.arrays import Floats, Ints
from treespec.utils.cpu_info import default_threads
from treespec.utils.progress import Progress
from treespec_export.graph.logit_summary import LogitSummary
from treespec_export.graph.lowering.eager import EagerLowering
from treespec_export.graph.model_graphs import build_part
from treespec_export.graph.rounding import ATTENTION, Fp16Rounding, Int8Rounding, OverflowWatch, Rounding
from treespec_export.graph.weight_reader import WeightReader
from treespec_export.steps.probe_batches import flatten_probe
from treespec_export.steps.verify import sample_ids

_SHORT_TEXT = 32
_STAGE = "Recording reference logits"


@dataclass(frozen=True)
class Numerics:
    reference: Reference  # from the dequantised weights, with fp32 activations
    overflowing: frozenset[str]  # matrices, and perhaps ATTENTION
    rounding: float  # the error, as the check measures it, of rounding to fp16 everywhere else
    int8_rounding: float | None  # the same for the arithmetic of our own GPU kernels; None unless int4 or int8


class ProbeLogits(NamedTuple):
    """The scored rows of a whole probe, in the order of a `Reference`."""

    ids: Ints
    logits: Floats
    logsumexps: Floats
    wanted_logits: Floats


def overflows_native_cache(bundle: Bundle) -> bool:
    """On a short text. The largest keys and values are mostly those of a text's first tokens."""
    ids = sample_ids(bundle)[: min(_SHORT_TEXT, bundle.manifest.max_context)]
    with closing(CpuBackend(bundle, len(ids), default_threads())) as backend:
        try:
            backend.forward(Batch.causal(ids, 0, logits_start=len(ids) - 1), backend.new_cache())
        except CacheOverflowError:
            return True
    return False


def measure_numerics(bundle: Bundle, progress: Progress) -> Numerics:
    """Run the probe exactly, and then with each kind of rounding. The model is never in memory as a whole."""
    precision, probe = bundle.manifest.precision, Probe.over(sample_ids(bundle), bundle.manifest)
    is_quantised, done = precision in ("int4", "int8"), count()
    total = (3 if is_quantised else 2) * sum(shape.layers for shape in bundle.manifest.parts.values())

    def report() -> None:
        progress(_STAGE, next(done), total)

    report()
    exact = run_probe(bundle, probe, watch := OverflowWatch(), on_layer=report)
    reference = Reference(probe, exact.ids, exact.logits, exact.logsumexps)

    def error_with(rounding: Rounding) -> float:
        found = run_probe(bundle, probe, rounding, reference.ids, report)
        errors = reference.errors_of_rows(0, found.wanted_logits, found.logits, found.logsumexps)
        return largest_error(errors, MEASURED_OUTLIERS if bundle.manifest.shape.experts else 0)

    # An fp32 bundle is narrowed only by the plugin's attention.
    narrowed = ({ATTENTION} if precision == "fp32" else watch.places) - watch.overflowing
    fp16_error = error_with(Fp16Rounding(narrowed))
    int8_error = error_with(Int8Rounding(ATTENTION in watch.overflowing)) if is_quantised else None
    return Numerics(reference, frozenset(watch.overflowing), fp16_error, int8_error)


def run_probe(
    bundle: Bundle,
    probe: Probe,
    rounding: Rounding,
    wanted: Ints | None = None,
    on_layer: Callable[[], None] = lambda: None,
) -> ProbeLogits:
    """Compute all the passes. `wanted` has ids for each scored row, whose logits are returned besides the best."""
    manifest = bundle.manifest
    batches, places = flatten_probe(probe, manifest.block_drafter)
    top = min(TOP_LOGITS, manifest.text.token_count)
    summaries = {
        part: LogitSummary(len(at), top, TEMPERATURE if part == TARGET else 1, None if wanted is None else wanted[at])
        for part, at in places.items()
    }
    # Values that are not finite reach the logits, and are reported there.
    with (bundle.folder / WEIGHTS).open("rb") as file, np.errstate(all="ignore"):
        weights = WeightReader(file, manifest.tensors)
        lowerings = {
            part: EagerLowering(manifest, part, weights, rounding, batch, summaries[part], on_layer)
            for part, batch in batches.items()
        }
        for part in manifest.parts:  # the target first, whose pass stores the drafter's context
            build_part(manifest, part, lowerings.__getitem__)
    scores = ProbeLogits(*(_interleave(summaries, places, name) for name in ProbeLogits._fields))
    if not np.isfinite(scores.logsumexps).all():
        raise TreespecError("The model produced logits that are not finite. Check the checkpoint and export it again.")
    return scores


def _interleave(summaries: Mapping[str, LogitSummary], places: Mapping[str, Ints], name: str) -> NDArray[Any]:
    """Join one array of every part's summary, with each row at its place."""
    rows: NDArray[Any] = np.concatenate([getattr(summaries[part], name) for part in places])
    return rows[np.argsort(np.concatenate(list(places.values())))]
