"""Finding out why a GPU backend cannot run a model, and telling the user each reason only once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from treespec.backends.nvidia.startup.gpu_info import GpuInfo
from treespec.backends.nvidia.startup.support import refusal
from treespec.bundle.manifest import Bundle
from treespec.errors import BackendError, ResourceError, TreespecError

BundleWithCapacity = tuple[Bundle, int]  # a bundle, and the capacity of its KV cache in tokens


@dataclass(frozen=True)
class SkipReason:
    """Why a backend is not used."""

    text: str  # sentences that give the cause and the remedy
    is_failure: bool = False  # the backend was tried, as opposed to being ruled out beforehand
    needed_memory: float = 0  # the bytes of video memory needed, if a shortage of it is the reason
    error_class: type[TreespecError] = TreespecError  # what to raise if the user asked for this backend by name

    @classmethod
    def from_error(cls, error: TreespecError) -> "SkipReason":
        """Describe a backend that was tried and raised `error`."""
        return cls(str(error), is_failure=True, error_class=type(error))


def find_skip_reason(
    backend: str, models: Sequence[BundleWithCapacity], gpu: GpuInfo, retry: bool
) -> SkipReason | None:
    """Return why the backend cannot run the target and any draft model, without building or running them.

    A remembered failure counts as a reason, unless `retry`.
    """
    # This is imported late, so that a run on the CPU starts sooner.
    from treespec.backends.nvidia.startup.check import recall_failure
    from treespec.backends.nvidia.startup.prepared import estimate_video_memory, find_refusal_or_shortage

    needed = 0.0
    for index, (bundle, capacity) in enumerate(models):
        if refused := refusal(backend, bundle.manifest, gpu.capability):
            return SkipReason(prefix_with_drafter(models, index, refused))
        remaining = replace(gpu, free_memory=gpu.free_memory - int(needed))
        needed += estimate_video_memory(backend, bundle.manifest, capacity)
        if shortage := find_refusal_or_shortage(backend, bundle, capacity, remaining):
            return SkipReason(
                prefix_with_drafter(models, index, shortage), needed_memory=needed, error_class=ResourceError
            )
        if not retry and (failure := recall_failure(backend, bundle, capacity, gpu)):
            return SkipReason(prefix_with_drafter(models, index, failure), is_failure=True, error_class=BackendError)
    return None


def prefix_with_drafter(models: Sequence[BundleWithCapacity], index: int, text: str) -> str:
    """Name the draft model before a text that is about it. The model at index 0 is the target."""
    return f"For the drafter {models[index][0].manifest.source}: {text}" if index else text


def describe_skipped(reasons: Mapping[str, SkipReason]) -> list[str]:
    """Return one line for each reason, which names the backends that it applies to."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for backend, reason in reasons.items():
        # All shortages of video memory have one remedy. Other reasons share a line only if they say the same thing.
        words = () if reason.needed_memory else reason.text.split()
        groups.setdefault(tuple(word for word in words if word.rstrip(".") != backend), []).append(backend)
    lines = []
    for backends in groups.values():
        # The backend that needs the least memory names the largest context that would fit.
        nearest = min(backends, key=lambda backend: reasons[backend].needed_memory)
        lines.append(f"Skipped {', '.join(backends)}: {reasons[nearest].text}")
    return lines
