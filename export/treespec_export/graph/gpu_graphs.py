"""Choosing and writing each GPU backend's graph, or saying why a model cannot have one for that backend."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from functools import partial

from treespec.backends.forward_pass import build_part
from treespec.backends.nvidia.cache_layout import slots_for
from treespec.backends.nvidia.registry import SPECS, CudaNativeSpec, CudaSpec, TensorRtRtxSpec, TensorRtSpec
from treespec.backends.nvidia.spec import BackendSpec
from treespec.backends.nvidia.startup.support import model_refusal
from treespec.bundle.schema import DRAFTER, TARGET, FloatType, Manifest
from treespec_export.graph.builder import Graph
from treespec_export.graph.lowering.gpu import CudaLowering, PluginLowering, StandardLowering, attention_settings
from treespec_export.graph.lowering.kernels import build_program
from treespec_export.graph.moe import unfused_arithmetic, unfused_feature
from treespec_export.graph.plugin_graph import add_program
from treespec_export.graph.rounding import ATTENTION


class GraphWriter(ABC):
    """Makes the file that one backend runs or builds its engine from."""

    def __init__(self, spec: BackendSpec, manifest: Manifest) -> None:
        self._spec, self._manifest = spec, manifest

    def refusal(self, overflowing: Collection[str]) -> str | None:
        """Return a sentence that says why this model can have no graph, or None if it can have one.

        This covers only the causes that the backend's spec cannot know. `overflowing` names the matrices that overflow
        fp16, and has ATTENTION if attention does.
        """
        return None

    @abstractmethod
    def serialize(self, part: str, cache_type: FloatType, fp32_matrices: Collection[str]) -> bytes:
        """Return the contents of that part's file."""

    def _new_graph(self, part: str) -> Graph:
        manifest, drafter = self._manifest, self._manifest.block_drafter
        slots = slots_for(manifest.default_context) if self._spec.builds_engine else None
        return Graph(manifest.tensors, slots, drafter.rows if drafter and part == DRAFTER else None)


class _ProgramWriter(GraphWriter):
    """Writes a program of treespec's own kernels, as JSON."""

    def refusal(self, overflowing: Collection[str]) -> str | None:
        if ATTENTION in overflowing:
            return "This model's attention overflows fp16, the type of treespec's kernels, and needs fp32."
        return None

    def serialize(self, part: str, cache_type: FloatType, fp32_matrices: Collection[str]) -> bytes:
        return build_program(self._manifest, part).to_json().encode()


class _PluginProgramWriter(_ProgramWriter):
    """Writes a program of treespec's own kernels, as an ONNX graph of TensorRT plugins."""

    def serialize(self, part: str, cache_type: FloatType, fp32_matrices: Collection[str]) -> bytes:
        add_program(graph := self._new_graph(part), build_program(self._manifest, part))
        return graph.serialize()


class _StandardWriter(GraphWriter):
    """Writes a graph of standard ONNX operators."""

    lowering = StandardLowering

    def refusal(self, overflowing: Collection[str]) -> str | None:
        if any(tensor.block == 32 or tensor.minima_offset is not None for tensor in self._manifest.tensors.values()):
            return "This model has int4 with blocks of 32 or with minima, which TensorRT's own operators lack."
        return None

    def serialize(self, part: str, cache_type: FloatType, fp32_matrices: Collection[str]) -> bytes:
        graph = self._new_graph(part)
        lower = partial(self.lowering, graph, self._manifest, cache_type=cache_type, fp32_matrices=fp32_matrices)
        build_part(self._manifest, part, lower)
        return graph.serialize()


class _TreeAttentionWriter(_StandardWriter):
    """Writes a graph of standard ONNX operators, with the TreeAttention plugin for attention."""

    lowering = PluginLowering

    def refusal(self, overflowing: Collection[str]) -> str | None:
        for part in self._manifest.parts:
            try:
                for layer in self._manifest.decoder(part).layers:
                    if layer.attention:
                        attention_settings(layer.attention)
            except ValueError as error:
                return (
                    f"The TreeAttention plugin cannot serve this {'drafter' if part == DRAFTER else 'model'}: {error}."
                )
        if ATTENTION in overflowing:
            return "This model's attention overflows fp16, the plugin's type, and needs fp32."
        return super().refusal(overflowing)


class _CudaWriter(_StandardWriter):
    """Writes a graph of standard ONNX operators, with ONNX Runtime's own for quantized matrices and experts."""

    lowering = CudaLowering

    def refusal(self, overflowing: Collection[str]) -> str | None:
        tensors = self._manifest.tensors
        if any(".experts." in name and tensors[name].block for name in overflowing):
            return "This model's experts overflow fp16, in which ONNX Runtime runs quantised ones."
        for decoder in map(self._manifest.decoder, self._manifest.parts):
            for index, layer in enumerate(decoder.layers):
                stacks = (tensors[decoder.tensor(index, f"experts.{name}")] for name in ("gate_up", "down"))
                if layer.experts and (feature := unfused_feature(layer.experts, *stacks)):
                    return f"This model's experts {feature}, which ONNX Runtime cannot run on a GPU."
        return None


# The key is the class of a backend's spec, and whether that backend runs the model in treespec's own kernels.
_WRITERS: dict[tuple[type[BackendSpec], bool], type[GraphWriter]] = {
    (CudaNativeSpec, True): _ProgramWriter,
    (TensorRtSpec, True): _PluginProgramWriter,
    (TensorRtSpec, False): _TreeAttentionWriter,
    (TensorRtRtxSpec, False): _StandardWriter,
    (CudaSpec, False): _CudaWriter,
}


def make_graph_writer(backend: str, manifest: Manifest) -> GraphWriter:
    """Return the writer of this model's graph for the named backend."""
    spec = SPECS[backend]
    return _WRITERS[type(spec), spec.uses_own_kernels(manifest)](spec, manifest)


def graph_refusals(manifest: Manifest, overflowing: Collection[str]) -> dict[str, str]:
    """Return the cause and the remedy for each backend that can have no graph of this model."""
    spec_refusals = {backend: model_refusal(backend, manifest) for backend in SPECS}
    causes = {
        backend: make_graph_writer(backend, manifest).refusal(overflowing)
        for backend in SPECS
        if not spec_refusals[backend]
    }
    served = [backend for backend, cause in causes.items() if not cause]
    remedy = f"Use the {' or '.join(served)} backend." if served else _remedy_without_a_backend(manifest)
    return {
        backend: spec_refusals[backend] or f"{causes[backend]} {remedy}" for backend in SPECS if backend not in served
    }


def _remedy_without_a_backend(manifest: Manifest) -> str:
    """Say what to do if all backends refuse. cuda refuses only experts, and takes those of most models in fp16."""
    layers = manifest.decoder(TARGET).layers
    if not any(layer.experts and unfused_arithmetic(layer.experts) for layer in layers):
        return "Export it in fp16."
    return "Use --backend cpu." if manifest.precision in ("int4", "int8") else "Export it in int4 or int8."
