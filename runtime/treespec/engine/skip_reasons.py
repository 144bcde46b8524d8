"""What keeps a GPU backend from running a model, and how to tell the user once for all backends that share it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from treespec.backends.nvidia.startup.gpu_info import GpuInfo
from treespec.backends.nvidia.startup.support import refusal
from treespec.bundle.manifest import Bundle

Sized = tuple[Bundle, int]  # with its cache's capacity


@dataclass(frozen=True)
class SkipReason:
    text: str  # sentences that give the cause and the remedy
    is_failure: bool = False  # the backend was tried, as opposed to being ruled out beforehand
    needed_memory: float = 0  # in bytes, if it is video memory that is short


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
            return SkipReason(about_model(models, index, shortage), needed_memory=needed)
        if not retry and (failure := remembered_failure(backend, bundle, capacity, card)):
            return SkipReason(about_model(models, index, failure), is_failure=True)
    return None


def about_model(models: Sequence[Sized], index: int, text: str) -> str:
    """Name the drafter in a text that is about it. The first model is the target."""
    return f"For the drafter {models[index][0].manifest.source}: {text}" if index else text


def describe_skipped(obstacles: Mapping[str, SkipReason]) -> list[str]:
    """One line for each cause, which names the backends that it stops."""
    groups: dict[str, list[str]] = {}
    for backend, obstacle in obstacles.items():
        # Two texts have the same cause if they differ only in the backend's own name and in figures.
        cause = re.sub(rf"(?<![\w-]){re.escape(backend)}(?![\w-])|[\d.]+", "", obstacle.text)
        groups.setdefault("video memory" if obstacle.needed_memory else cause, []).append(backend)
    lines = []
    for backends in groups.values():
        # The backend that needs the least memory names the largest context that would fit.
        nearest = min(backends, key=lambda backend: obstacles[backend].needed_memory)
        lines.append(f"Skipped {', '.join(backends)}: {obstacles[nearest].text}")
    return lines
