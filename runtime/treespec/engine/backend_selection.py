"""Starting the backend that was asked for, or under `auto` the best one that works, and saying which and why."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass

from treespec.backends.base import Backend
from treespec.backends.cpu.backend import CpuBackend
from treespec.backends.cpu.native import choose_kernels, kernels_for
from treespec.backends.nvidia.buffers import slots_for
from treespec.backends.nvidia.registry import SPECS
from treespec.backends.nvidia.startup.gpu_info import GpuInfo
from treespec.backends.nvidia.startup.support import GpuSupport, library_of, survey_machine
from treespec.bundle.manifest import Manifest
from treespec.core.options import BACKENDS, GPU_BACKENDS
from treespec.engine.skip_reasons import Sized, SkipReason, about_model, describe_skipped, find_obstacle
from treespec.errors import TreespecError
from treespec.profiling.profile import ProfileKey
from treespec.profiling.ranking import Ranking, find_ranking
from treespec.utils.cpu_info import cpu_name
from treespec.utils.progress import Progress

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """The order in which GPU backends are tried. It is the default one unless the user has timed at least two."""

    obstacles: dict[str, SkipReason | None]  # by backend, in that order: what is known to be in its way
    ranking: Ranking | None

    @classmethod
    def of(cls, survey: GpuSupport, backends: Sequence[str], models: Sequence[Sized], retry: bool = False) -> "Plan":
        """`models` are the target, and any model that drafts for it. Unless `retry`, earlier failures count."""
        (bundle, capacity), card = models[0], survey.card
        if card is None or survey.machine_problem:
            return cls({name: SkipReason(survey.machine_problem or survey.obstacles[name]) for name in backends}, None)
        obstacles = {
            name: SkipReason(survey.obstacles[name])
            if name in survey.obstacles
            else find_obstacle(name, models, card, retry)
            for name in backends
        }
        setups = [gpu_setup(name, bundle.manifest, capacity, card) for name in backends if not obstacles[name]]
        ranking = find_ranking(setups, capacity) if len(setups) > 1 else None
        timed = ranking.milliseconds if ranking else {}
        return cls({name: obstacles[name] for name in (*timed, *backends)}, ranking)

    @property
    def candidates(self) -> list[str]:
        """Those with nothing known against them."""
        return [name for name, obstacle in self.obstacles.items() if not obstacle]

    def explain(self, chosen: str) -> str | None:
        """Sentences on how the measurements led to that backend, if they did."""
        if self.ranking is None or chosen not in self.ranking.milliseconds:
            return None
        place = "the fastest" if chosen == self.ranking.fastest else "the fastest that started"
        untimed = [name for name in self.candidates if name not in self.ranking.milliseconds]
        advice = f" Run it again to time {' and '.join(untimed)} too." if untimed else ""
        return f"It is {place} by `treespec profile`: {self.ranking}.{advice}"


class Selection:
    """Made before the bundle is opened, so that a backend which this machine lacks is refused before a long export."""

    def __init__(self, asked: str) -> None:
        if asked not in BACKENDS:
            raise TreespecError(f"There is no backend {asked!r}. Choose one of {', '.join(BACKENDS)}.")
        choose_kernels()  # a mistake in the choice, before a long export
        self._asked = asked
        self._candidates = [backend for backend in GPU_BACKENDS if asked in ("auto", backend)]
        self.survey = survey_machine() if self._candidates else GpuSupport(None, {}, False)
        if asked in self.survey.obstacles:
            raise self._failure(SkipReason(self.survey.obstacles[asked]))
        self.wants_gpu = any(backend in self.survey.usable for backend in self._candidates)
        if self.wants_gpu:
            from treespec.backends.nvidia.startup.check import (
                chosen_tolerance,  # a run on the CPU starts sooner without it
            )

            chosen_tolerance()  # a mistake in it is no reason to step down

    def start(self, models: Sequence[Sized], threads: int, progress: Progress) -> tuple[list[Backend], ProfileKey]:
        """Start the target, and any model that drafts for it, on one device."""
        (bundle, capacity), card, skipped = models[0], self.survey.card, dict[str, SkipReason]()
        drafter_note = ", and so does its neural drafter" if len(models) > 1 or bundle.manifest.block_drafter else ""
        plan = Plan.of(self.survey, self._candidates, models, retry=self._asked != "auto")
        for name, obstacle in plan.obstacles.items():
            if obstacle is None:
                assert card
                try:
                    backends = _start_on_gpu(name, models, card, progress)
                except TreespecError as error:
                    obstacle = SkipReason.from_error(error)
                else:
                    self._announce(f"the {card.name} with {name}{drafter_note}", plan.explain(name), skipped)
                    return backends, gpu_setup(name, bundle.manifest, capacity, card)
            if self._asked == name:
                raise self._failure(obstacle)
            if not any(_predates(each.manifest, name) for each, _ in models):  # that has a notice of its own
                skipped[name] = obstacle
        backends = [CpuBackend(*model, threads) for model in models]
        self._announce(f"the CPU{drafter_note}", None, self._decisive(skipped))
        return backends, cpu_setup(bundle.manifest, threads)

    def _decisive(self, skipped: dict[str, SkipReason]) -> dict[str, SkipReason]:
        """Of the reasons for a run on the CPU, those whose remedies are worth trying."""
        if any(obstacle.is_failure for obstacle in skipped.values()):
            return skipped  # another backend may well work
        too_small = {name: obstacle for name, obstacle in skipped.items() if obstacle.needed_memory}
        # An installed backend's refusal says which other one to install.
        installed = {name: obstacle for name, obstacle in skipped.items() if name in self.survey.usable}
        return too_small or installed or skipped

    def _failure(self, reason: SkipReason) -> TreespecError:
        return reason.error_class(
            f"The {self._asked} backend cannot start. {reason.text} --backend auto would fall back to another one."
        )

    def _announce(self, where: str, why: str | None, skipped: Mapping[str, SkipReason]) -> None:
        level = logging.WARNING if self.survey.expects_gpu else logging.INFO
        logger.log(
            level, "%s", " ".join(filter(None, [f"The model runs on {where}.", why, *describe_skipped(skipped)]))
        )


def _predates(manifest: Manifest, backend: str) -> bool:
    """An export lists every backend that it knew, with a graph or with a refusal."""
    return manifest.gpu is not None and backend not in manifest.gpu.caches | manifest.gpu.refusals


def _start_on_gpu(name: str, models: Sequence[Sized], card: GpuInfo, progress: Progress) -> list[Backend]:
    from treespec.backends.nvidia.startup.check import checked_target
    from treespec.backends.nvidia.startup.memory import warn_if_nearly_full

    targets = []
    for index, (bundle, capacity) in enumerate(models):
        try:
            targets.append(checked_target(name, bundle, capacity, card, progress))
        except TreespecError as error:
            raise type(error)(about_model(models, index, str(error))) from None
    with ExitStack() as started:
        backends: list[Backend] = [started.enter_context(closing(target.open())) for target in targets]
        warn_if_nearly_full(card)
        started.pop_all()
    return backends


def cpu_setup(manifest: Manifest, threads: int) -> ProfileKey:
    return ProfileKey(cpu_name(), threads, CpuBackend.name, kernels_for(manifest), manifest.precision, manifest.shape)


def gpu_setup(backend: str, manifest: Manifest, capacity: int, card: GpuInfo) -> ProfileKey:
    spec = SPECS[backend]
    operators = ["treespec's kernels"] if spec.uses_own_kernels(manifest) else []
    if spec.builds_engine or not operators:  # then a library's version bears on the speed
        operators.insert(0, library_of(backend))
    if spec.reads_whole_cache:  # then the number of slots does, used or not
        operators.append(f"{slots_for(capacity)} slots")
    return ProfileKey(card.name, 0, backend, ", ".join(operators), manifest.precision, manifest.shape)
