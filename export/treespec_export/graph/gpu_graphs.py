"""The graph that each GPU backend gets, and why a model can have none for some."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from functools import partial

from treespec.backends.nvidia.buffers import slots_for
from treespec.backends.nvidia.registry import SPECS, CudaNativeSpec, CudaSpec, TensorRtRtxSpec, TensorRtSpec
from treespec.backends.nvidia.spec import BackendSpec
from treespec.backends.nvidia.startup.support import model_refusal
from treespec.bundle.manifest import DRAFTER, FloatType, Manifest
from treespec_export.graph.builder import Graph
from treespec_export.graph.lowering.gpu import CudaLowering, PluginLowering, StandardLowering, attention_settings
from treespec_export.graph.lowering.kernels import build_program
from treespec_export.graph.model_graphs import build_part
from treespec_export.graph.plugin_graph import add_program
from treespec_export.graph.rounding import ATTENTION


class GraphWriter(ABC):
    """Makes the file that one backend runs, or builds its engine from."""

    def __init__(self, spec: BackendSpec, manifest: Manifest) -> None:
        self._spec, self._manifest = spec, manifest

    def refusal(self, overflowing: Collection[str]) -> str | None:
        """Say in a sentence why there can be no graph, for a cause that the backend's spec cannot see.

        `overflowing` names the places where the model overflows fp16.
        """
        return None

    @abstractmethod
    def serialize(self, part: str, cache_type: FloatType, fp32_matrices: Collection[str]) -> bytes:
        """Return the contents of that part's file."""

    def _empty_graph(self, part: str) -> Graph:
        manifest, drafter = self._manifest, self._manifest.block_drafter
        slots = slots_for(manifest.default_context) if self._spec.builds_engine else None
        return Graph(manifest.tensors, slots, drafter.rows if drafter and part == DRAFTER else None)


class _ProgramWriter(GraphWriter):
    """A program of treespec's own kernels, as JSON."""

    def refusal(self, overflowing: Collection[str]) -> str | None:
        if ATTENTION in overflowing:
            return "This model's attention overflows fp16, the type of treespec's kernels, and needs fp32."
        return None

    def serialize(self, part: str, cache_type: FloatType, fp32_matrices: Collection[str]) -> bytes:
        return build_program(self._manifest, part).to_json().encode()


class _PluginProgramWriter(_ProgramWriter):
    """The same program, as a graph of TensorRT plugins."""

    def serialize(self, part: str, cache_type: FloatType, fp32_matrices: Collection[str]) -> bytes:
        add_program(graph := self._empty_graph(part), build_program(self._manifest, part))
        return graph.serialize()


class _StandardWriter(GraphWriter):
    """ONNX's standard operators."""

    lowering = StandardLowering

    def serialize(self, part: str, cache_type: FloatType, fp32_matrices: Collection[str]) -> bytes:
        graph = self._empty_graph(part)
        lower = partial(self.lowering, graph, self._manifest, cache_type=cache_type, fp32_matrices=fp32_matrices)
        build_part(self._manifest, part, lower)
        return graph.serialize()


class _TreeAttentionWriter(_StandardWriter):
    """Standard operators around the TreeAttention plugin."""

    lowering = PluginLowering

    def refusal(self, overflowing: Collection[str]) -> str | None:
        for part in self._manifest.parts:
            try:
                for layer in self._manifest.decoder(part).layers:
                    attention_settings(layer.attention)
            except ValueError as error:
                return (
                    f"The TreeAttention plugin cannot serve this {'drafter' if part == DRAFTER else 'model'}: {error}."
                )
        if ATTENTION in overflowing:
            return "This model's attention overflows fp16, the plugin's type, and needs fp32."
        return None


class _CudaWriter(_StandardWriter):
    """Standard operators, and ONNX Runtime's own for quantised products and experts."""

    lowering = CudaLowering

    def refusal(self, overflowing: Collection[str]) -> str | None:
        if any(".experts." in name and self._manifest.tensors[name].block for name in overflowing):
            return "This model's experts overflow fp16, in which ONNX Runtime runs quantised ones."
        return None


# By a backend's spec, and whether the model runs in treespec's own kernels there.
_WRITERS: dict[tuple[type[BackendSpec], bool], type[GraphWriter]] = {
    (CudaNativeSpec, True): _ProgramWriter,
    (TensorRtSpec, True): _PluginProgramWriter,
    (TensorRtSpec, False): _TreeAttentionWriter,
    (TensorRtRtxSpec, False): _StandardWriter,
    (CudaSpec, False): _CudaWriter,
}


def writer_for(backend: str, manifest: Manifest) -> GraphWriter:
    spec = SPECS[backend]
    return _WRITERS[type(spec), spec.uses_own_kernels(manifest)](spec, manifest)


def graph_refusals(manifest: Manifest, overflowing: Collection[str]) -> dict[str, str]:
    """Return the cause and the remedy for each backend that can have no graph of this model."""
    of_model = {backend: model_refusal(backend, manifest) for backend in SPECS}
    causes = {backend: writer_for(backend, manifest).refusal(overflowing) for backend in SPECS if not of_model[backend]}
    served = [backend for backend, cause in causes.items() if not cause]
    # Only quantised experts keep a model from the cuda backend, so in fp16 it always has that one.
    remedy = f"Use the {' or '.join(served)} backend." if served else "Export it in fp16."
    return {backend: of_model[backend] or f"{causes[backend]} {remedy}" for backend in SPECS if backend not in served}
