"""What keeps a GPU backend from running a model, and how to tell the user once for all backends that share it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from treespec.backends.nvidia.startup.gpu_info import GpuInfo
from treespec.backends.nvidia.startup.support import refusal
from treespec.bundle.manifest import Bundle
from treespec.errors import BackendError, ResourceError, TreespecError

Sized = tuple[Bundle, int]  # with its cache's capacity


@dataclass(frozen=True)
class SkipReason:
    text: str  # sentences that give the cause and the remedy
    is_failure: bool = False  # the backend was tried, as opposed to being ruled out beforehand
    needed_memory: float = 0  # in bytes, if it is video memory that is short
    error_class: type[TreespecError] = TreespecError  # what to raise if the user asked for this backend by name

    @classmethod
    def from_error(cls, error: TreespecError) -> "SkipReason":
        """Describe a backend that was tried and raised `error`."""
        return cls(str(error), is_failure=True, error_class=type(error))


def find_obstacle(backend: str, models: Sequence[Sized], card: GpuInfo, retry: bool) -> SkipReason | None:
    """What is known to be in the way of a model and any model that drafts for it, without building or running them.

    Unless `retry`, that includes an earlier failure.
    """
    from treespec.backends.nvidia.startup.check import (
        remembered_failure,  # a run on the CPU starts sooner without these
    )
    from treespec.backends.nvidia.startup.prepared import memory_of, obstacle_to

    needed = 0.0
    for index, (bundle, capacity) in enumerate(models):
        if refused := refusal(backend, bundle.manifest, card.capability):
            return SkipReason(about_model(models, index, refused))
        rest = replace(card, free_memory=card.free_memory - int(needed))
        needed += memory_of(backend, bundle.manifest, capacity)
        if shortage := obstacle_to(backend, bundle, capacity, rest):
            return SkipReason(about_model(models, index, shortage), needed_memory=needed, error_class=ResourceError)
        if not retry and (failure := remembered_failure(backend, bundle, capacity, card)):
            return SkipReason(about_model(models, index, failure), is_failure=True, error_class=BackendError)
    return None


def about_model(models: Sequence[Sized], index: int, text: str) -> str:
    """Name the drafter in a text that is about it. The first model is the target."""
    return f"For the drafter {models[index][0].manifest.source}: {text}" if index else text


def describe_skipped(obstacles: Mapping[str, SkipReason]) -> list[str]:
    """One line for each cause, which names the backends that it stops."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for backend, obstacle in obstacles.items():
        # All shortages of video memory have one remedy. Other reasons share a line only if they say the same thing.
        words = () if obstacle.needed_memory else obstacle.text.split()
        groups.setdefault(tuple(word for word in words if word.rstrip(".") != backend), []).append(backend)
    lines = []
    for backends in groups.values():
        # The backend that needs the least memory names the largest context that would fit.
        nearest = min(backends, key=lambda backend: obstacles[backend].needed_memory)
        lines.append(f"Skipped {', '.join(backends)}: {obstacles[nearest].text}")
    return lines
