"""A bundle on one GPU backend, with its engines in place: what is checked, and then run."""

from dataclasses import dataclass
from pathlib import Path

from treespec.backends.cuda import CudaExecutor
from treespec.backends.gpu import Executor, GpuBackend
from treespec.backends.tensorrt import EngineExecutor
from treespec.bundle import Bundle, Manifest, graph_file, sampled_hash
from treespec.gpu.card import Card
from treespec.gpu.engines import EngineKey, provide_engine
from treespec.gpu.memory import video_memory, video_shortage
from treespec.gpu.survey import refusal
from treespec.home import explaining_files, home
from treespec.progress import Progress
from treespec_trt.driver import Device


@dataclass(frozen=True)
class Target:
    backend: str
    bundle: Bundle
    capacity: int
    programs: dict[str, Path]  # for each part, the engine, or for ONNX Runtime the graph

    @classmethod
    def prepare(cls, backend: str, bundle: Bundle, capacity: int, card: Card, progress: Progress) -> "Target":
        """For a bundle that `obstacle_to` lets pass."""

        def program(part: str) -> Path:
            if backend == "cuda":
                return bundle.folder / graph_file(backend, part)
            return provide_engine(EngineKey.of(backend, bundle, capacity, card, part), bundle, progress)

        with explaining_files(bundle.folder):
            return cls(backend, bundle, capacity, {part: program(part) for part in bundle.manifest.parts})

    def open(self) -> GpuBackend:
        return GpuBackend(self.backend, self.bundle, self.capacity, self._open_executor)

    def _open_executor(self, part: str, device: Device) -> Executor:
        program = self.programs[part]
        if self.backend == "cuda":
            return CudaExecutor(program, device)
        return EngineExecutor(self.backend, program, home() / "kernels" / f"{sampled_hash(program)[:24]}.rtx", device)


def memory_of(backend: str, manifest: Manifest, capacity: int) -> float:
    assert manifest.gpu
    cache_type = manifest.gpu.caches[backend]
    return video_memory(backend, manifest.shape, manifest.precision, cache_type, capacity, manifest.block_drafter)


def obstacle_to(backend: str, bundle: Bundle, capacity: int, card: Card) -> str | None:
    """What can be known to be in the way without building or running anything."""
    manifest = bundle.manifest
    if refused := refusal(backend, manifest, card.capability):
        return refused
    assert manifest.gpu
    cache_type = manifest.gpu.caches[backend]
    return video_shortage(
        backend, manifest.shape, manifest.precision, cache_type, capacity, card, manifest.block_drafter
    )
