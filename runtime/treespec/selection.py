"""Starting the backend that was asked for, or under `auto` the first that works, and saying which and why."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace

from treespec.backends import Backend
from treespec.backends.buffers import slots_for
from treespec.backends.cpu import CpuBackend
from treespec.backends.cpu_native import choose_kernels, kernels_for
from treespec.backends.nvidia.registry import SPECS
from treespec.bundle import Bundle, Manifest
from treespec.device import cpu_name
from treespec.errors import TreespecError
from treespec.gpu.card import Card
from treespec.gpu.survey import Survey, library_of, survey_machine
from treespec.latency import Setup
from treespec.options import BACKENDS, GPU_BACKENDS
from treespec.progress import Progress

Sized = tuple[Bundle, int]  # with its cache's capacity

logger = logging.getLogger(__name__)


class Selection:
    """Made before the bundle is opened, so that a backend which this machine lacks is refused before a long export."""

    def __init__(self, asked: str) -> None:
        if asked not in BACKENDS:
            raise TreespecError(f"There is no backend {asked!r}. Choose one of {', '.join(BACKENDS)}.")
        choose_kernels()  # a mistake in the choice, before a long export
        self._asked = asked
        self._candidates = [backend for backend in GPU_BACKENDS if asked in ("auto", backend)]
        self._survey = survey_machine() if self._candidates else Survey(None, {}, False)
        if asked in self._survey.obstacles:
            raise self._failure(self._survey.obstacles[asked])
        self.wants_gpu = any(backend in self._survey.usable for backend in self._candidates)
        if self.wants_gpu:
            from treespec.gpu.check import chosen_tolerance  # a run on the CPU starts sooner without it

            chosen_tolerance()  # a mistake in it is no reason to step down

    def start(self, models: Sequence[Sized], threads: int, progress: Progress) -> tuple[list[Backend], Setup]:
        """Start the target, and any model that drafts for it, on one device."""
        (bundle, capacity), card, skipped = models[0], self._survey.card, dict[str, str]()
        has_network = len(models) > 1 or bundle.manifest.block_drafter
        for name in self._candidates:
            if card is None or name in self._survey.obstacles:
                skipped[name] = self._survey.obstacles[name]
                continue
            try:
                backends = self._start_on_gpu(name, models, card, progress)
            except TreespecError as error:
                if self._asked == name:
                    raise self._failure(str(error)) from None
                skipped[name] = str(error)
            else:
                drafter = "as does its drafter" if has_network else "and its drafter on the CPU"
                self._announce(f"the {card.name} with {name}, {drafter}", skipped)
                return backends, gpu_setup(name, bundle.manifest, capacity, card)
        backends = [CpuBackend(*model, threads) for model in models]
        self._announce("the CPU, as does its drafter", skipped)
        return backends, cpu_setup(bundle.manifest, threads)

    def _start_on_gpu(self, name: str, models: Sequence[Sized], card: Card, progress: Progress) -> list[Backend]:
        from treespec.gpu.check import checked_target
        from treespec.gpu.target import memory_of

        targets = []
        for bundle, capacity in models:
            try:
                targets.append(checked_target(name, bundle, capacity, card, self._asked == name, progress))
            except TreespecError as error:
                raise TreespecError(
                    f"For the drafter {bundle.manifest.source}: {error}" if targets else error
                ) from None
            card = replace(card, free_memory=card.free_memory - int(memory_of(name, bundle.manifest, capacity)))
        with ExitStack() as started:
            backends: list[Backend] = [started.enter_context(closing(target.open())) for target in targets]
            started.pop_all()
        return backends

    def _failure(self, reason: str) -> TreespecError:
        return TreespecError(f"The {self._asked} backend cannot start. {reason} --backend auto would step down.")

    def _announce(self, where: str, skipped: Mapping[str, str]) -> None:
        by_reason: dict[str, list[str]] = {}
        for name, reason in skipped.items():
            by_reason.setdefault(reason, []).append(name)
        reasons = "".join(f" Skipped {', '.join(names)}: {reason}" for reason, names in by_reason.items())
        level = logging.WARNING if self._survey.expects_gpu else logging.INFO
        logger.log(level, "The model runs on %s.%s", where, reasons)


def cpu_setup(manifest: Manifest, threads: int) -> Setup:
    return Setup(cpu_name(), threads, CpuBackend.name, kernels_for(manifest), manifest.precision, manifest.shape)


def gpu_setup(backend: str, manifest: Manifest, capacity: int, card: Card) -> Setup:
    # The cost of a backend that reads every slot, used or not, depends on their number.
    operators = library_of(backend) + (f", {slots_for(capacity)} slots" if SPECS[backend].reads_whole_cache else "")
    return Setup(card.name, 0, backend, operators, manifest.precision, manifest.shape)
