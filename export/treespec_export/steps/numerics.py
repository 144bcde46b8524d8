"""Measuring a bundle's reference logits, where it overflows fp16, and how far a GPU's rounding moves its logits."""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treespec.backends.base import TOP_LOGITS, Batch
from treespec.backends.cpu.backend import CacheOverflowError, CpuBackend
from treespec.backends.forward_pass import build_part
from treespec.backends.nvidia.startup.probe import TEMPERATURE, Probe
from treespec.backends.nvidia.startup.reference import MEASURED_OUTLIERS, Reference, largest_error
from treespec.bundle.manifest import WEIGHTS, Bundle
from treespec.bundle.schema import TARGET
from treespec.errors import TreespecError
from treespec.utils.arrays import Floats, Ints
from treespec.utils.cpu_info import default_threads
from treespec.utils.progress import Progress
from treespec_export.graph.logit_summary import LogitSummary
from treespec_export.graph.lowering.eager import EagerLowering
from treespec_export.graph.rounding import ATTENTION, Fp16Rounding, Int8Rounding, OverflowDetector, Rounding
from treespec_export.graph.weight_reader import WeightReader
from treespec_export.steps.probe_batches import flatten_probe
from treespec_export.steps.verify import sample_ids

_SHORT_TEXT = 32
_STAGE = "Recording reference logits"


@dataclass(frozen=True)
class Numerics:
    """What the GPU backends need to know of a model's numerical behaviour."""

    reference: Reference  # from the dequantized weights, with fp32 activations
    overflowing: frozenset[str]  # the names of the matrices that overflow fp16, and ATTENTION if attention does
    rounding: float  # the error of rounding everything else to fp16, as the GPU start-up check measures errors
    int8_rounding: float | None  # the error of the arithmetic of treespec's GPU kernels; None unless int4 or int8


class ProbeLogits(NamedTuple):
    """The top logits of each token of a probe that gets logits, in the order that a `Reference` has them."""

    ids: Ints
    logits: Floats
    logsumexps: Floats
    wanted_logits: Floats


def overflows_native_cache(bundle: Bundle) -> bool:
    """Tell whether the model's keys or values overflow the fp16 KV cache of treespec's CPU operators.

    A short text is enough, because the largest keys and values are mostly those of a text's first tokens.
    """
    ids = sample_ids(bundle)[: min(_SHORT_TEXT, bundle.manifest.max_context)]
    with closing(CpuBackend(bundle, len(ids), default_threads())) as backend:
        try:
            backend.forward(Batch.causal(ids, 0, logits_start=len(ids) - 1), backend.new_cache())
        except CacheOverflowError:
            return True
    return False


def measure_numerics(bundle: Bundle, progress: Progress) -> Numerics:
    """Run the probe in float32, and then with each kind of rounding. The model is never in memory as a whole."""
    precision, probe = bundle.manifest.precision, Probe.over(sample_ids(bundle), bundle.manifest)
    is_quantized, done = precision in ("int4", "int8"), count()
    layers = sum(dims.layers for dims in bundle.manifest.parts.values())
    if bundle.manifest.mtp:  # its layers run once for each depth
        layers += bundle.manifest.mtp.shape.layers * max(probe.mtp_tree(0).depths)
    total = (3 if is_quantized else 2) * layers

    def report() -> None:
        progress(_STAGE, next(done), total)

    report()
    exact = run_probe(bundle, probe, detector := OverflowDetector(), on_layer=report)
    reference = Reference(probe, exact.ids, exact.logits, exact.logsumexps)

    def measure_error(rounding: Rounding) -> float:
        found = run_probe(bundle, probe, rounding, reference.ids, report)
        has_clusters = bool(bundle.manifest.mtp and bundle.manifest.mtp.top_clusters)
        errors = reference.errors_of_rows(0, found.wanted_logits, found.logits, found.logsumexps, has_clusters)
        return largest_error(errors, MEASURED_OUTLIERS if bundle.manifest.shape.experts else 0)

    # In an fp32 bundle, only the TreeAttention plugin rounds to fp16.
    narrowed = ({ATTENTION} if precision == "fp32" else detector.sites) - detector.overflowing
    fp16_error = measure_error(Fp16Rounding(narrowed))
    int8_error = measure_error(Int8Rounding(ATTENTION in detector.overflowing)) if is_quantized else None
    return Numerics(reference, frozenset(detector.overflowing), fp16_error, int8_error)


def run_probe(
    bundle: Bundle,
    probe: Probe,
    rounding: Rounding,
    wanted: Ints | None = None,
    on_layer: Callable[[], None] = lambda: None,
) -> ProbeLogits:
    """Compute all the probe's forward passes in NumPy.

    `wanted` has a row of token ids for each row of logits. Their logits are returned along with the top ones.
    """
    manifest = bundle.manifest
    batches, indices = flatten_probe(probe, manifest)
    head_rows = (manifest.tensors[manifest.decoder(part).head].shape[0] for part in manifest.parts)
    top = min(TOP_LOGITS, manifest.text.token_count, *head_rows)
    summaries = {
        part: LogitSummary(len(at), top, TEMPERATURE if part == TARGET else 1, None if wanted is None else wanted[at])
        for part, at in indices.items()
    }
    # Values that are not finite reach the logits, and are reported there.
    with (bundle.folder / WEIGHTS).open("rb") as file, np.errstate(all="ignore"):
        weights = WeightReader(file, manifest.tensors)
        lowerings: dict[str, EagerLowering] = {}
        for part, batch in batches.items():
            target = lowerings.get(TARGET)
            lowerings[part] = EagerLowering(manifest, part, weights, rounding, batch, summaries[part], on_layer, target)
        for part in manifest.parts:  # the target model comes first, because its pass stores the drafter's keys
            while lowerings[part].runs_left:
                build_part(manifest, part, lowerings.__getitem__)
    result = ProbeLogits(*(_interleave(summaries, indices, name) for name in ProbeLogits._fields))
    if not np.isfinite(result.logsumexps).all():
        raise TreespecError("The model produced logits that are not finite. Check the checkpoint and export it again.")
    return result


def _interleave(summaries: Mapping[str, LogitSummary], indices: Mapping[str, Ints], name: str) -> NDArray[Any]:
    """Join the array `name` of every part's summary, putting each row at its index in the whole probe."""
    rows: NDArray[Any] = np.concatenate([getattr(summaries[part], name) for part in indices])
    return rows[np.argsort(np.concatenate(list(indices.values())))]
