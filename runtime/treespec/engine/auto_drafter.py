"""`--drafter auto`: opening a checkpoint with the first drafter in the catalogue that promises a gain and works.

Such a drafter is optional. It never fails the load, and never moves the model to another backend. A model's own MTP
head comes after the block drafters, and takes the place of all draft models.
"""

import logging
import os
from functools import cached_property
from itertools import takewhile

from treespec.backends.nvidia.startup.support import GpuSupport
from treespec.bundle.catalogue import Entry, find_drafters
from treespec.bundle.catalogue_hints import may_have_paired_drafter
from treespec.bundle.drafter_costs import Target
from treespec.bundle.drafter_record import DrafterFailure, DrafterRecord, Stage
from treespec.bundle.places import Name, is_downloaded, locate
from treespec.bundle.resolve import describe_checkpoint, is_cached
from treespec.engine.backend_selection import Plan
from treespec.engine.models import (
    Models,
    add_draft_model,
    check_context,
    open_alone,
    open_models,
    without_block_drafter,
)
from treespec.engine.skip_reasons import find_skip_reason
from treespec.errors import HubUnreachableError, InvalidRequestError, ResourceError, TreespecError
from treespec.utils.paths import home
from treespec.utils.progress import Progress

logger = logging.getLogger(__name__)


class DrafterChoice:
    """The choice of a drafter for one load of a checkpoint.

    Call `open`, start what it returns, and call `finish`. If the start fails, `drop` returns the model alone.
    """

    def __init__(self, model: Name, context: int | None, support: GpuSupport, backend: str, progress: Progress) -> None:
        check_context(context)
        self._model, self._context, self._progress, self._support = model, context, progress, support
        self._asked = backend
        self._gpu_backends = [name for name in support.usable if backend in ("auto", name)]
        self.chosen: Entry | None = None
        self.gpu_backend: str | None = None  # where the model would start without the chosen drafter
        self.failures: dict[str, DrafterFailure] = {}  # of each drafter that was passed over, now or by an earlier load
        self._opened: dict[bool, Models] = {}
        self._no_download: str | None = _explain_no_download()  # why no drafter can be fetched now

    @cached_property
    def target(self) -> Target:
        # A paired drafter is exported with its model, so it must be chosen before the model is exported.
        has_pair = may_have_paired_drafter(self._model)
        manifest = describe_checkpoint(self._model, self._progress) if has_pair else self._alone[0][0].manifest
        gpu = self._support.gpu if self._gpu_backends else None
        return Target.of(manifest, self._context, gpu.free_memory if gpu else None)

    @cached_property
    def candidates(self) -> list[Entry]:
        """The drafters that promise a gain, in order. The model is exported with at most one paired drafter."""
        target = self.target  # first, since its download may show that the model is an adapter
        entries = [each for each in find_drafters(locate(self._model), target.manifest) if target.promises_gain(each)]
        if home().exists() and not os.access(home(), os.W_OK):  # neither a bundle nor a failure could be stored
            entries = [each for each in entries if self.is_ready(each)]
        # Beside a cached bundle in another precision, a new export would change the text.
        manifest = target.manifest
        is_default = not manifest.precision_flags if manifest.quantization else manifest.precision == "int4"
        paired = [each for each in entries if each.is_paired and is_default]
        if exported := [each for each in paired if self.is_ready(each)]:
            return exported + [each for each in entries if not each.is_paired]
        has_checkpoint = is_downloaded(self._model)  # one that was deleted is not fetched again for a drafter's sake
        return [each for each in entries if not each.is_paired or (each in paired and has_checkpoint)]

    def is_ready(self, drafter: Entry) -> bool:
        """Tell whether a drafter needs no download and no export."""
        return is_cached(self._model, drafter.name) if drafter.is_paired else is_cached(drafter.name)

    def open(self) -> Models:
        """Open the model with the first drafter that works, downloading and exporting it if need be, or else alone."""
        for drafter in takewhile(self._beats_mtp, self.candidates):
            if not self._is_ruled_out(drafter) and (models := self._try_to_open(drafter)):
                if self._fits(drafter, models) and self._passes_check(drafter, models):
                    self.chosen = drafter
                    return models
                break  # the next one would most likely be downloaded only to fail in the same way
        return self._alone

    def preview(self) -> Models | None:
        """Choose like `open`, but fetch and check no drafter. Return None if the chosen one is not ready."""
        for drafter in takewhile(self._beats_mtp, self.candidates):
            if self._is_ruled_out(drafter):
                continue
            if not self.is_ready(drafter):
                self.chosen = drafter
                return None
            if models := self._try_to_open(drafter):
                if self._fits(drafter, models):
                    self.chosen = drafter
                    return models
                break
        return self._alone

    def drop(self, reason: str) -> Models:
        """Give up the chosen drafter, with which the model did not start. Return the model alone."""
        assert self.chosen
        self.failures[self.chosen.name], self.chosen = DrafterFailure(self._device, reason), None
        return self._alone

    def finish(self) -> None:
        """Remember the outcome, and give one notice for all new failures.

        It comes once the model has started, so that no drafter is blamed for a fault of the model.
        """
        record = self._record
        new = [name for name, each in self.failures.items() if not self._is_known(name, each.stage)]
        if new:
            first, *others = new
            retry = f"It is tried again in a week, or at once with --drafter {first}."
            logger.warning(
                "The drafter %s is not used, which only costs speed. %s %s%s%s",
                first,
                self.failures[first].reason,
                "It is used once it fits." if self.failures[first].stage == "memory" else retry,
                f" Nor is {' or '.join(others)}: `treespec doctor MODEL` says why." if others else "",
                " The model's own MTP head drafts instead." if not self.chosen and self._has_mtp else "",
            )
        record.failures |= {name: self.failures[name] for name in new}
        record.chosen = self.chosen.name if self.chosen else None
        record.save()

    @property
    def _alone(self) -> Models:
        # A block drafter is started with its bundle even if it is not used. So a GPU may need a bundle without it.
        avoids_pair = bool(self._gpu_backends) and not self._only_lacks_room_for_head
        avoids_pair |= any(each.stage == "cpu" for each in self.failures.values())
        # That bundle also lacks the MTP head that hybrid models come with.
        avoids_pair |= bool(self.failures) and self._is_hybrid and is_downloaded(self._model)
        if avoids_pair not in self._opened:
            for_gpu = bool(self._gpu_backends)
            self._opened[avoids_pair] = open_alone(self._model, self._context, self._progress, for_gpu, avoids_pair)
        return self._opened[avoids_pair]

    @property
    def _only_lacks_room_for_head(self) -> bool:
        """Whether the cached pair has EAGLE-3 or an assistant that does not fit. A GPU can start it without them."""
        too_large = {name for name, failure in self.failures.items() if failure.stage == "memory"}
        return bool(too_large) and any(
            each.is_head and each.name in too_large and self.is_ready(each) for each in self.candidates
        )

    @property
    def _is_hybrid(self) -> bool:
        return self.target.manifest.shape.linear is not None

    @property
    def _has_mtp(self) -> bool:
        """Whether the model alone has an MTP head. Finding that out exports it, so other models are not asked."""
        return self._is_hybrid and self._alone[0][0].manifest.has_own_mtp

    def _beats_mtp(self, drafter: Entry) -> bool:
        """Tell whether a drafter goes before any MTP head, which `target` does not show if it is from a cached pair."""
        return drafter.is_block or not self._has_mtp

    @cached_property
    def _record(self) -> DrafterRecord:
        return DrafterRecord.read(self.target.manifest.source)

    @property
    def _device(self) -> Stage:
        return "gpu" if self._gpu_backends else "cpu"

    def _is_known(self, drafter: str, stage: Stage) -> bool:
        return drafter in self._record.failures and self._record.failures[drafter].stage == stage

    def _is_ruled_out(self, drafter: Entry) -> bool:
        """Tell whether a drafter failed lately, or would not fit in memory now."""
        # A failed export no longer counts once the bundle is there, as when another model has fetched it.
        if self._is_known(drafter.name, self._device) or (
            self._is_known(drafter.name, "export") and not self.is_ready(drafter)
        ):
            self.failures[drafter.name] = self._record.failures[drafter.name]
        elif shortage := self.target.describe_shortage(drafter):
            self.failures[drafter.name] = DrafterFailure("memory", shortage)
        elif not self.is_ready(drafter):
            # A lesser drafter is not fetched for the sake of a shortage that may soon pass.
            shortages = (each for each in self.failures.values() if each.stage == "memory")
            if known := next(shortages, None):
                self.failures[drafter.name] = known
            elif self._no_download and not is_downloaded(drafter.name):
                self.failures[drafter.name] = DrafterFailure("export", self._no_download)
        return drafter.name in self.failures

    def _try_to_open(self, drafter: Entry) -> Models | None:
        # The model's own bundle comes before a draft model's, so that an interruption or a failure keeps it.
        target = None if drafter.is_paired else self._alone[0]
        if not self.is_ready(drafter):
            self._announce(drafter)
        for_gpu = bool(self._gpu_backends)
        try:
            if target:
                return add_draft_model(target, drafter.name, self._progress, for_gpu)
            context = self._context or self.target.manifest.default_context
            return open_models(self._model, context, self._progress, for_gpu, drafter.name)
        except InvalidRequestError:  # the context is wrong for the model
            raise
        except TreespecError as error:
            self.failures[drafter.name] = DrafterFailure(
                self._device if self.is_ready(drafter) else "export", str(error)
            )
            # Each further try would wait for its own timeout, or fetch gigabytes for an export that has no room.
            if isinstance(error, HubUnreachableError | ResourceError):
                self._no_download = str(error)
            return None

    def _announce(self, drafter: Entry) -> None:
        action = "Exporting" if is_downloaded(drafter.name) else f"Downloading {drafter.download} for"
        second_copy = (
            " It is exported with the model, whose present bundle `treespec rm MODEL --drafter none` then removes."
            if drafter.is_paired and is_cached(self._model)
            else ""
        )
        logger.warning(
            "%s the drafter %s, which makes replies faster. %s.%s",
            action,
            drafter.name,
            "--drafter mtp uses the model's own MTP head instead"
            if self.target.manifest.has_own_mtp
            else "--drafter none does without it",
            second_copy,
        )

    def _fits(self, drafter: Entry, models: Models) -> bool:
        """Tell whether the GPU backend that the model alone would take has a graph and room for the drafter too."""
        (bundle, capacity), gpu, retry = models[0], self._support.gpu, self._asked != "auto"
        plan = Plan.of(self._support, self._gpu_backends, [(without_block_drafter(bundle), capacity)], retry)
        self.gpu_backend = next(iter(plan.candidates), None)
        if gpu and self.gpu_backend and (reason := find_skip_reason(self.gpu_backend, models, gpu, retry)):
            self.failures[drafter.name] = DrafterFailure("memory" if reason.needed_memory else "gpu", reason.text)
        return drafter.name not in self.failures

    def _passes_check(self, drafter: Entry, models: Models) -> bool:
        """Build and check the drafter for that backend. A failure in the start itself would make it fall back."""
        if (gpu := self._support.gpu) and self.gpu_backend:
            # This is imported late, so that a run on the CPU starts sooner.
            from treespec.backends.nvidia.startup.check import prepare_checked_backend

            try:
                prepare_checked_backend(self.gpu_backend, *models[-1], gpu, self._progress, with_mtp=drafter.is_head)
            except TreespecError as error:
                self.failures[drafter.name] = DrafterFailure("gpu", str(error))
        return drafter.name not in self.failures


def _explain_no_download() -> str | None:
    is_offline = os.environ.get("HF_HUB_OFFLINE", "").upper() in (
        "1",
        "ON",
        "YES",
        "TRUE",
    )  # as huggingface_hub reads it
    return "It is not cached, and offline mode is on. Unset HF_HUB_OFFLINE." if is_offline else None
