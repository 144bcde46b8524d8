"""Writing a bundle's GPU graphs, reference logits and engines.

The graphs are small, so a bundle gets either all of them or none, and `--backend auto` can fall back from one to
another.
"""

import logging
from collections.abc import Collection
from dataclasses import replace
from itertools import product

from treespec.backends.nvidia.registry import SPECS
from treespec.backends.nvidia.spec import TURING, Engine
from treespec.backends.nvidia.startup.engines import EngineKey, build_engine, bundled_engine
from treespec.backends.nvidia.startup.gpu_info import GpuInfo
from treespec.backends.nvidia.startup.memory import describe_memory_shortage, require_memory_to_build
from treespec.backends.nvidia.startup.prepared import find_refusal_or_shortage
from treespec.backends.nvidia.startup.support import GpuSupport, missing_package, model_refusal, refusal, survey_machine
from treespec.bundle.manifest import REFERENCE, Bundle
from treespec.bundle.schema import GPU_RINGS, TARGET, GpuGraphs, Manifest
from treespec.core.options import GPU_BACKENDS
from treespec.errors import TreespecError
from treespec.utils.progress import Progress
from treespec_export.graph.gpu_graphs import graph_refusals, make_graph_writer
from treespec_export.graph.rounding import ATTENTION
from treespec_export.steps.numerics import measure_numerics

_PORTABLE_CAPABILITIES = (86, 89, 120)  # the RTX 30, 40 and 50 series

logger = logging.getLogger("treespec.export")


class GpuExport:
    """The GPU steps of one export. A backend that the user named must succeed; one that `auto` added may fail."""

    def __init__(self, backends: Collection[str], engines: bool) -> None:
        self._named = [backend for backend in GPU_BACKENDS if backend in backends]
        self._support = GpuSupport(None, {}, False) if set(backends) == {"cpu"} else survey_machine()
        implied = self._support.usable if "auto" in backends else []
        self._wanted = [backend for backend in GPU_BACKENDS if backend in (*self._named, *implied)]
        self._engines = engines
        for backend in self._named:
            if SPECS[backend].engine is Engine.PORTABLE and (missing := missing_package(backend)):
                raise TreespecError(f"--backend {backend} builds an engine, and {missing}")

    @property
    def free_video_memory(self) -> int | None:
        """The free memory of this machine's GPU, or None unless the export is for a backend that works on it."""
        gpu = self._support.gpu
        return gpu.free_memory if gpu and set(self._wanted) & set(self._support.usable) else None

    def check_beforehand(self, manifest: Manifest) -> None:
        """Before anything is written, raise if a named backend cannot work, and warn if the model will not fit."""
        self._require_named(refusals := graph_refusals(manifest, overflowing=()))
        for named in self._named:
            if SPECS[named].engine is Engine.PORTABLE or named in self._support.usable:
                require_memory_to_build(named, manifest, TARGET)
        backend = next((each for each in self._wanted if each not in refusals), None)
        if backend and self._engines and (gpu := self._support.gpu):
            cache_type = SPECS[backend].cache_type(manifest, attention_overflows=False)
            if shortage := describe_memory_shortage(backend, manifest, cache_type, manifest.default_context, gpu):
                logger.warning("%s", shortage)

    def require_same_backends(self, alone: Manifest, drafted: Manifest) -> None:
        """Raise if a drafter would cost the model the graphs of a named backend, or of the first that it can use."""
        own, refusals = (graph_refusals(manifest, overflowing=()) for manifest in (alone, drafted))
        served = [backend for backend in self._wanted if backend not in own]
        for backend in served:
            if backend in refusals and backend in (served[0], *self._named):
                raise TreespecError(f"With it, there can be no graph for the {backend} backend. {refusals[backend]}")

    def write_graphs(self, bundle: Bundle, progress: Progress) -> GpuGraphs | None:
        """Write the reference logits and each backend's graphs, and return the manifest's record of them."""
        if not self._wanted:
            return None
        manifest, numerics = bundle.manifest, measure_numerics(bundle, progress)
        numerics.reference.save(bundle.folder / REFERENCE)
        self._require_named(refusals := graph_refusals(manifest, numerics.overflowing))
        if numerics.overflowing and manifest.precision != "fp32":
            logger.warning(
                "On a GPU these run in fp32, as fp16 would overflow: %s.", ", ".join(sorted(numerics.overflowing))
            )
        fp32_matrices = [
            name
            for name, tensor in manifest.tensors.items()
            if len(tensor.shape) == 2 and (manifest.precision == "fp32" or name in numerics.overflowing)
        ]
        backends = [backend for backend in GPU_BACKENDS if backend not in refusals]
        caches = {
            backend: SPECS[backend].cache_type(manifest, ATTENTION in numerics.overflowing) for backend in backends
        }
        with_rings = replace(manifest, requires=[GPU_RINGS])  # only the programs for treespec's kernels have any
        for (backend, cache_type), part in product(caches.items(), manifest.parts):
            contents = make_graph_writer(backend, with_rings).serialize(part, cache_type, fp32_matrices)
            (bundle.folder / SPECS[backend].program_file(part)).write_bytes(contents)
        has_programs = any(SPECS[backend].uses_own_kernels(manifest) for backend in caches)
        return GpuGraphs(
            caches, refusals, fp32_matrices, numerics.rounding, numerics.int8_rounding if has_programs else None
        )

    def _require_named(self, refusals: dict[str, str]) -> None:
        for backend in self._named:
            if backend in refusals:
                raise TreespecError(f"There can be no graph for --backend {backend}. {refusals[backend]}")

    def build_engines(self, bundle: Bundle, progress: Progress) -> None:
        """Build the wanted backends' engines into the bundle."""
        for backend in self._wanted if self._engines else ():
            try:
                for gpu, part in product(self._gpus_to_build_for(backend, bundle), bundle.manifest.parts):
                    key = EngineKey.of(backend, bundle, bundle.manifest.default_context, gpu, part)
                    build_engine(key, bundle, bundled_engine(bundle.folder, backend, key.capabilities, part), progress)
            except TreespecError as error:
                if backend in self._named:
                    raise
                logger.warning("The bundle has no %s engine. %s", backend, error)

    def _gpus_to_build_for(self, backend: str, bundle: Bundle) -> list[GpuInfo | list[int]]:
        """List what to build an engine for: this machine's GPU, or groups of compute capabilities."""
        manifest, gpu, context = bundle.manifest, self._support.gpu, bundle.manifest.default_context
        if not SPECS[backend].builds_engine:
            return []
        if refused := model_refusal(backend, manifest):
            raise TreespecError(refused)
        if SPECS[backend].engine is Engine.PORTABLE and backend in self._named:
            own = {gpu.capability} if gpu and backend in self._support.usable else set()
            groups = [sorted({*_PORTABLE_CAPABILITIES, *own} - {TURING}), [TURING]]
            return [each for each in groups if not refusal(backend, manifest, each[0])]
        reason = self._support.skip_reasons.get(backend)
        if gpu is None or (reason := reason or find_refusal_or_shortage(backend, bundle, context, gpu)):
            logger.warning("The %s engine is left to be built where the bundle is first used. %s", backend, reason)
            return []
        return [gpu]
