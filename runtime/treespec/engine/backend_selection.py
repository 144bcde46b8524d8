"""Starting the requested backend, or under `auto` the best one that works, and telling the user which and why."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Literal

from treespec.backends.base import Backend
from treespec.backends.cpu.backend import CpuBackend
from treespec.backends.cpu.native import choose_kernels, kernels_for
from treespec.backends.cpu.threads import CpuThreads
from treespec.backends.nvidia.cache_layout import slots_for
from treespec.backends.nvidia.registry import SPECS
from treespec.backends.nvidia.startup.gpu_info import GpuInfo
from treespec.backends.nvidia.startup.support import GpuSupport, library_of, survey_machine
from treespec.bundle.schema import Manifest
from treespec.core.options import BACKENDS, GPU_BACKENDS
from treespec.engine.skip_reasons import (
    BundleWithCapacity,
    SkipReason,
    describe_skipped,
    find_skip_reason,
    prefix_with_drafter,
)
from treespec.errors import TreespecError
from treespec.profiling.encodings import describe_encodings
from treespec.profiling.profile import ProfileKey
from treespec.profiling.ranking import Ranking, find_ranking
from treespec.utils.cpu_info import cpu_name
from treespec.utils.progress import Progress

MtpUse = Literal["unused", "optional", "required"]  # of the bundle's `MtpHead`, whatever its family

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """The order in which GPU backends are tried: the fastest first if the user has timed two or more."""

    skip_reasons: dict[str, SkipReason | None]  # by backend, in that order; None if the backend is worth trying
    ranking: Ranking | None

    @classmethod
    def of(
        cls, support: GpuSupport, backends: Sequence[str], models: Sequence[BundleWithCapacity], retry: bool = False
    ) -> "Plan":
        """Plan for `models`, the target and any draft model. Unless `retry`, a remembered failure skips a backend.

        An MTP head has no say in the choice of a backend.
        """
        (bundle, capacity), gpu = models[0], support.gpu
        if gpu is None or support.machine_problem:
            return cls(
                {name: SkipReason(support.machine_problem or support.skip_reasons[name]) for name in backends}, None
            )
        from treespec.backends.nvidia.startup.prepared import without_mtp  # late, so that the CPU starts sooner

        models = [(without_mtp(each), context) for each, context in models]
        skip_reasons = {
            name: SkipReason(support.skip_reasons[name])
            if name in support.skip_reasons
            else find_skip_reason(name, models, gpu, retry)
            for name in backends
        }
        keys = [gpu_profile_key(name, bundle.manifest, capacity, gpu) for name in backends if not skip_reasons[name]]
        ranking = find_ranking(keys, capacity) if len(keys) > 1 else None
        timed = ranking.milliseconds if ranking else {}
        return cls({name: skip_reasons[name] for name in (*timed, *backends)}, ranking)

    @property
    def candidates(self) -> list[str]:
        """The backends that have no skip reason, in order."""
        return [name for name, reason in self.skip_reasons.items() if not reason]

    def explain(self, chosen: str) -> str | None:
        """Return sentences on how the user's measurements led to the chosen backend, or None if they did not."""
        if self.ranking is None or chosen not in self.ranking.milliseconds:
            return None
        place = "the fastest" if chosen == self.ranking.fastest else "the fastest that started"
        untimed = [name for name in self.candidates if name not in self.ranking.milliseconds]
        advice = f" Run it again to time {' and '.join(untimed)} too." if untimed else ""
        return f"It is {place} by `treespec profile`: {self.ranking}.{advice}"


class Selection:
    """The choice of a backend for one load.

    It is created before the bundle is opened, so that a backend which this machine lacks is refused before a long
    export.
    """

    def __init__(self, asked: str) -> None:
        if asked not in BACKENDS:
            raise TreespecError(f"There is no backend {asked!r}. Choose one of {', '.join(BACKENDS)}.")
        choose_kernels()  # so that a mistake in the choice of CPU kernels is reported before a long export
        self._asked = asked
        self.has_dropped_mtp = False  # whether the last `start` had to leave out an optional MTP head
        self._candidates = [backend for backend in GPU_BACKENDS if asked in ("auto", backend)]
        self.support = survey_machine() if self._candidates else GpuSupport(None, {}, False)
        if asked in self.support.skip_reasons:
            raise self._cannot_start(SkipReason(self.support.skip_reasons[asked]))
        self.wants_gpu = any(backend in self.support.usable for backend in self._candidates)
        if self.wants_gpu:
            # This is imported late, so that a run on the CPU starts sooner.
            from treespec.backends.nvidia.startup.check import read_tolerance_override

            read_tolerance_override()  # an invalid value must stop the load, and not make it fall back

    def start(
        self,
        models: Sequence[BundleWithCapacity],
        threads: int | None,
        progress: Progress,
        has_drafter: bool = False,
        mtp: MtpUse = "unused",
    ) -> tuple[list[Backend], ProfileKey]:
        """Start the target and any draft model on one device. Return their backends and the target's profile key.

        With `threads` of None, the CPU backend uses as many cores as are free from moment to moment.
        """
        self.has_dropped_mtp = False
        (bundle, capacity), gpu, skipped = models[0], self.support.gpu, dict[str, SkipReason]()
        drafter_note = ", and so does its neural drafter" if has_drafter or mtp != "unused" else ""
        plan = Plan.of(self.support, self._candidates, models, retry=self._asked != "auto")
        for name, reason in plan.skip_reasons.items():
            if reason is None:
                assert gpu
                try:
                    backends, no_mtp = self._start_with_any_mtp(name, models, mtp, progress)
                except TreespecError as error:
                    reason = SkipReason.from_error(error)
                else:
                    where = f"the {gpu.name} with {name}{'' if no_mtp else drafter_note}"
                    self._announce(where, plan.explain(name), skipped)
                    if no_mtp:
                        self.has_dropped_mtp = True
                        paired = bundle.manifest.paired_drafter
                        head = f"drafter {paired}" if paired else "model's MTP head"
                        logger.warning("The %s is not used, which only costs speed. %s", head, no_mtp.text)
                    return backends, gpu_profile_key(name, bundle.manifest, capacity, gpu)
            if self._asked == name:
                raise self._cannot_start(reason)
            if not any(_predates(each.manifest, name) for each, _ in models):  # `advise_new_export` covers that
                skipped[name] = reason
        shared = CpuThreads(threads)
        backends = [CpuBackend(*model, shared) for model in models]
        if gpu is None:  # then no backend has a reason of its own
            self._announce(f"the CPU{drafter_note}", self._explain_missing_gpu(), {})
        else:
            self._announce(f"the CPU{drafter_note}", None, self._select_actionable(skipped))
        return backends, cpu_profile_key(bundle.manifest, shared.maximum)

    def _start_with_any_mtp(
        self, name: str, models: Sequence[BundleWithCapacity], mtp: MtpUse, progress: Progress
    ) -> tuple[list[Backend], SkipReason | None]:
        """Start a GPU backend. If it starts only without an optional MTP head, also return why."""
        gpu, reason, retry = self.support.gpu, None, self._asked != "auto" or mtp == "required"
        assert gpu
        if mtp != "unused" and not (reason := find_skip_reason(name, models, gpu, retry)):
            try:
                return _start_on_gpu(name, models, gpu, progress, with_mtp=True), None
            except TreespecError as error:
                reason = SkipReason.from_error(error)
        if reason and mtp == "required":
            raise reason.error_class(reason.text)
        return _start_on_gpu(name, models, gpu, progress, with_mtp=False), reason

    def _explain_missing_gpu(self) -> str | None:
        """Return why no GPU was found, if one was looked for. A machine without a driver most likely has none."""
        if not self._candidates:
            return None
        return self.support.machine_problem if self.support.has_driver else "There is no NVIDIA driver."

    def _select_actionable(self, skipped: dict[str, SkipReason]) -> dict[str, SkipReason]:
        """Keep those of the reasons for a run on the CPU whose remedies are worth trying."""
        if any(reason.is_failure for reason in skipped.values()):
            return skipped  # a backend that is not installed may work where this one failed
        too_small = {name: reason for name, reason in skipped.items() if reason.needed_memory}
        # An installed backend's refusal says which other one to install.
        installed = {name: reason for name, reason in skipped.items() if name in self.support.usable}
        return too_small or installed or skipped

    def _cannot_start(self, reason: SkipReason) -> TreespecError:
        return reason.error_class(
            f"The {self._asked} backend cannot start. {reason.text} --backend auto would fall back to another one."
        )

    def _announce(self, where: str, why: str | None, skipped: Mapping[str, SkipReason]) -> None:
        level = logging.WARNING if self.support.expects_gpu else logging.INFO
        logger.log(
            level, "%s", " ".join(filter(None, [f"The model runs on {where}.", why, *describe_skipped(skipped)]))
        )


def _predates(manifest: Manifest, backend: str) -> bool:
    """Tell whether the bundle is older than the backend. An export lists every backend that it knows."""
    return manifest.gpu is not None and backend not in manifest.gpu.caches | manifest.gpu.refusals


def _start_on_gpu(
    name: str, models: Sequence[BundleWithCapacity], gpu: GpuInfo, progress: Progress, with_mtp: bool
) -> list[Backend]:
    """Prepare and check the backend for every model, and then load them all."""
    from treespec.backends.nvidia.startup.check import prepare_checked_backend
    from treespec.backends.nvidia.startup.memory import warn_if_nearly_full

    prepared = []
    for index, (bundle, capacity) in enumerate(models):
        try:
            prepared.append(prepare_checked_backend(name, bundle, capacity, gpu, progress, with_mtp))
        except TreespecError as error:
            raise type(error)(prefix_with_drafter(models, index, str(error))) from None
    with ExitStack() as started:
        backends: list[Backend] = [started.enter_context(closing(each.open())) for each in prepared]
        warn_if_nearly_full(gpu)
        started.pop_all()
    return backends


def cpu_profile_key(manifest: Manifest, threads: int) -> ProfileKey:
    """Return the key of this model's profile on this machine's CPU."""
    precision = describe_encodings(manifest)
    return ProfileKey(cpu_name(), threads, CpuBackend.name, kernels_for(manifest), precision, manifest.shape)


def gpu_profile_key(backend: str, manifest: Manifest, capacity: int, gpu: GpuInfo) -> ProfileKey:
    """Return the key of this model's profile on a GPU backend."""
    spec = SPECS[backend]
    operators = ["treespec's kernels"] if spec.uses_own_kernels(manifest) else []
    if spec.builds_engine or not operators:  # then the library's version affects the speed
        operators.insert(0, library_of(backend))
    if spec.reads_whole_cache:  # then every slot costs time, whether it is used or not
        operators.append(f"{slots_for(capacity)} slots")
    return ProfileKey(gpu.name, 0, backend, ", ".join(operators), describe_encodings(manifest), manifest.shape)
