"""A bundle on one GPU backend, with its engines in place: what is checked, and then run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treespec.backends.nvidia.backend import GpuBackend
from treespec.backends.nvidia.registry import SPECS
from treespec.backends.nvidia.startup.engines import EngineKey, provide_engine
from treespec.backends.nvidia.startup.gpu_info import GpuInfo
from treespec.backends.nvidia.startup.memory import video_shortage
from treespec.backends.nvidia.startup.support import refusal
from treespec.bundle.manifest import Bundle, Manifest
from treespec.utils.paths import wrap_os_errors
from treespec.utils.progress import Progress


@dataclass(frozen=True)
class PreparedBackend:
    backend: str
    bundle: Bundle
    capacity: int
    programs: dict[str, Path]  # for each part, the engine, or the bundle's file if the backend builds none

    @classmethod
    def prepare(
        cls, backend: str, bundle: Bundle, capacity: int, card: GpuInfo, progress: Progress, valid_length: bool = True
    ) -> "PreparedBackend":
        """For a bundle that `obstacle_to` lets pass."""

        def program(part: str) -> Path:
            if not SPECS[backend].builds_engine:
                return bundle.folder / SPECS[backend].program_file(part)
            return provide_engine(EngineKey.of(backend, bundle, capacity, card, part, valid_length), bundle, progress)

        with wrap_os_errors(bundle.folder):
            return cls(backend, bundle, capacity, {part: program(part) for part in bundle.manifest.parts})

    def to_request(self) -> dict[str, Any]:
        """As JSON data, for a child process."""
        programs = {part: str(program) for part, program in self.programs.items()}
        return {
            "backend": self.backend,
            "bundle": str(self.bundle.folder),
            "capacity": self.capacity,
            "programs": programs,
        }

    @classmethod
    def from_request(cls, request: dict[str, Any]) -> "PreparedBackend":
        programs = {part: Path(program) for part, program in request["programs"].items()}
        return cls(request["backend"], Bundle.open(Path(request["bundle"])), request["capacity"], programs)

    def open(self) -> GpuBackend:
        opener = SPECS[self.backend].opener(self.bundle, self.programs)
        return GpuBackend(self.backend, self.bundle, self.capacity, opener)


def memory_of(backend: str, manifest: Manifest, capacity: int) -> float:
    assert manifest.gpu
    return SPECS[backend].video_memory(manifest, manifest.gpu.caches[backend], capacity)


def obstacle_to(backend: str, bundle: Bundle, capacity: int, card: GpuInfo) -> str | None:
    """What can be known to be in the way without building or running anything."""
    manifest = bundle.manifest
    if refused := refusal(backend, manifest, card.capability):
        return refused
    assert manifest.gpu
    return video_shortage(backend, manifest, manifest.gpu.caches[backend], capacity, card)
