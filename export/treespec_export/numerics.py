"""What fp16 does to a model, measured on the CPU: where it overflows, and how far its rounding moves the logits."""

from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, compress

import onnx_ir as ir

from treespec.backends import Rows
from treespec.backends.cpu import CacheOverflowError, CpuBackend
from treespec.bundle import Bundle, Manifest, graph_file
from treespec.device import default_threads
from treespec.gpu.reference import CAPACITY, Probe, Reference
from treespec.progress import Progress
from treespec_export.graph.builder import FLOAT, HALF, Graph
from treespec_export.lowering_cpu import CpuLowering
from treespec_export.parts import build_part
from treespec_export.verify import sample_ids

ATTENTION = "attention"  # named among the matrices, for all layers at once

_LARGEST_SAFE = 65504 / 2  # other text may go further than the probe's
_SHORT_TEXT = 32
_GRAPHS = "measuring"
_STAGE = "Recording reference logits"


@dataclass(frozen=True)
class Numerics:
    reference: Reference  # from the dequantised weights, with fp32 activations
    overflowing: frozenset[str]
    rounding: float  # the error, as the check measures it, of rounding to fp16 everywhere else


class _WatchedLowering(CpuLowering):
    """Notes the largest magnitude at each place where a GPU graph narrows, and rounds at those that are named."""

    accuracy_level = 1  # fp32 activations

    def __init__(
        self, graph: Graph, rounded: Collection[str], peaks: list[tuple[str, ir.Value]], manifest: Manifest, part: str
    ) -> None:
        super().__init__(graph, manifest, part)
        self._rounded = rounded
        self._peaks = peaks

    def _matmul(self, inputs: ir.Value, name: str) -> ir.Value:
        return self._watched(super()._matmul(self._watched(inputs, name), name), name)

    def _mixture(self, inputs: ir.Value, layer: int) -> ir.Value:
        name = self._spec.tensor(layer, "experts.down")
        return self._watched(super()._mixture(self._watched(inputs, name), layer), name)

    def _attention(self, layer: int, packed: ir.Value) -> ir.Value:
        return super()._attention(layer, self._watched(packed, ATTENTION))

    def _store(self, layer: int, packed: ir.Value) -> None:
        super()._store(layer, self._watched(packed, ATTENTION))

    def _watched(self, value: ir.Value, name: str) -> ir.Value:
        graph = self._graph
        self._peaks.append((name, graph.op("ReduceMax", graph.op("Abs", value))))
        return graph.op("Cast", graph.op("Cast", value, to=HALF), to=FLOAT) if name in self._rounded else value


def overflows_native_cache(bundle: Bundle) -> bool:
    """On a short text. The largest keys and values are mostly those of a text's first tokens."""
    ids = sample_ids(bundle)[: min(_SHORT_TEXT, bundle.manifest.max_context)]
    with closing(CpuBackend(bundle, len(ids), default_threads())) as backend:
        try:
            backend.run(Rows.run_of(ids, 0, first_scored=len(ids) - 1))
        except CacheOverflowError:
            return True
    return False


def measure_numerics(bundle: Bundle, progress: Progress) -> Numerics:
    probe, overflowing = Probe.over(sample_ids(bundle), bundle.manifest), set[str]()
    progress(_STAGE, 0, 2)
    with _watching(bundle, rounded=()) as (backend, places):

        def note_overflows() -> None:
            for output in places.keys() & backend.outputs.keys():
                overflowing.update(compress(places[output], backend.outputs[output].ravel() > _LARGEST_SAFE))

        reference = Reference.record(probe, backend, note_overflows)
    progress(_STAGE, 1, 2)
    # An fp32 bundle is narrowed only by the plugin's attention.
    rounded = ({ATTENTION} if bundle.manifest.precision == "fp32" else set(chain(*places.values()))) - overflowing
    with _watching(bundle, rounded) as (backend, _):
        rounding = reference.error_of(backend)
    progress(_STAGE, 2, 2)
    return Numerics(reference, frozenset(overflowing), rounding)


@contextmanager
def _watching(bundle: Bundle, rounded: Collection[str]) -> Iterator[tuple[CpuBackend, dict[str, list[str]]]]:
    """Each graph gains an output of peaks. Yield a backend for them, and the places of each output's numbers."""
    places = {}
    try:
        for part in bundle.manifest.parts:
            graph, peaks = Graph(bundle.manifest.tensors), list[tuple[str, ir.Value]]()
            build_part(bundle.manifest, part, partial(_WatchedLowering, graph, rounded, peaks, bundle.manifest))
            places[f"{part}peaks"] = [place for place, _ in peaks]
            joined = graph.op("Concat", *(peak for _, peak in peaks), axis=2)
            graph.output(joined, f"{part}peaks", FLOAT, [1, 1, len(peaks)])
            (bundle.folder / graph_file(_GRAPHS, part)).write_bytes(graph.serialize())
        with closing(CpuBackend(bundle, CAPACITY, default_threads(), _GRAPHS)) as backend:
            yield backend, places
    finally:
        for part in bundle.manifest.parts:
            (bundle.folder / graph_file(_GRAPHS, part)).unlink(missing_ok=True)
