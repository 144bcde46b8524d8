"""Preparing a bundle for one GPU backend, so that it can be checked and then run."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from treespec.backends.nvidia.backend import GpuBackend
from treespec.backends.nvidia.registry import SPECS
from treespec.backends.nvidia.startup.engines import EngineKey, provide_engine
from treespec.backends.nvidia.startup.gpu_info import GpuInfo
from treespec.backends.nvidia.startup.memory import describe_memory_shortage
from treespec.backends.nvidia.startup.support import refusal
from treespec.bundle.manifest import Bundle
from treespec.bundle.schema import DRAFTER, Manifest
from treespec.utils.paths import wrap_os_errors
from treespec.utils.progress import Progress


@dataclass(frozen=True)
class PreparedBackend:
    """A bundle on one GPU backend, with any engines already built."""

    backend: str
    bundle: Bundle
    capacity: int
    programs: dict[str, Path]  # for each part that runs, the engine, or the bundle's file if the backend builds none
    may_share: bool = True  # whether sequences may share a forward pass, if the backend can do that

    @classmethod
    def prepare(
        cls,
        backend: str,
        bundle: Bundle,
        capacity: int,
        gpu: GpuInfo,
        progress: Progress,
        valid_length: bool = True,
        with_mtp: bool = True,
    ) -> "PreparedBackend":
        """Find or build the engines. The caller must first have checked `find_refusal_or_shortage`."""

        def program(part: str) -> Path:
            if not SPECS[backend].builds_engine:
                return bundle.folder / SPECS[backend].program_file(part)
            return provide_engine(EngineKey.of(backend, bundle, capacity, gpu, part, valid_length), bundle, progress)

        parts = (bundle if with_mtp else without_mtp(bundle)).manifest.parts
        with wrap_os_errors(bundle.folder):
            return cls(backend, bundle, capacity, {part: program(part) for part in parts})

    def to_request(self) -> dict[str, Any]:
        """Return it as JSON data, for a child process."""
        programs = {part: str(program) for part, program in self.programs.items()}
        return {
            "backend": self.backend,
            "bundle": str(self.bundle.folder),
            "capacity": self.capacity,
            "programs": programs,
            "may_share": self.may_share,
        }

    @classmethod
    def from_request(cls, request: dict[str, Any]) -> "PreparedBackend":
        programs = {part: Path(program) for part, program in request["programs"].items()}
        bundle = Bundle.open(Path(request["bundle"]))
        return cls(request["backend"], bundle, request["capacity"], programs, request["may_share"])

    @property
    def max_sequences(self) -> int:
        """How many sequences can share a forward pass, if there is enough video memory."""
        return SPECS[self.backend].max_sequences if self.may_share else 1

    def open(self) -> GpuBackend:
        spec = SPECS[self.backend]
        opener, has_rings = spec.opener(self.bundle, self.programs), spec.has_rings(self.bundle.manifest)
        return GpuBackend(
            self.backend, self.bundle, self.capacity, opener, self.max_sequences, self.programs, has_rings
        )


def without_mtp(bundle: Bundle) -> Bundle:
    """Describe a bundle as if it had no MTP head, to plan for a start that leaves the head out.

    The target's pass still writes the head's KV cache. So the tensors that it needs for that remain, and an estimate
    of memory leaves that one layer's cache to its allowance.
    """
    manifest = bundle.manifest
    if manifest.mtp is None:
        return bundle
    in_target_s_pass = () if manifest.mtp.family == "assistant" else (".kv", ".fuse", "norm")
    tensors = {
        name: tensor
        for name, tensor in manifest.tensors.items()
        if not name.startswith(DRAFTER) or any(each in name for each in in_target_s_pass)
    }
    return replace(bundle, manifest=replace(manifest, mtp=None, tensors=tensors))


def estimate_video_memory(backend: str, manifest: Manifest, capacity: int) -> float:
    """Estimate the bytes of video memory that the bundle takes on this backend."""
    assert manifest.gpu
    return SPECS[backend].video_memory(manifest, manifest.gpu.caches[backend], capacity)


def find_refusal_or_shortage(backend: str, bundle: Bundle, capacity: int, gpu: GpuInfo) -> str | None:
    """Return why the backend cannot run the bundle, as far as is known without building or running anything."""
    manifest = bundle.manifest
    if refused := refusal(backend, manifest, gpu.capability):
        return refused
    assert manifest.gpu
    return describe_memory_shortage(backend, manifest, manifest.gpu.caches[backend], capacity, gpu)
