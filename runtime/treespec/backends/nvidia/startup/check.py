"""A GPU backend serves only after it has reproduced the bundle's reference logits on this machine.

The check runs in a child process, which a faulty engine may crash. Its verdict is remembered until anything changes.
"""

import json
import logging
import math
import os
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from treespec._version import __version__
from treespec.backends.nvidia.buffers import slots_for
from treespec.backends.nvidia.registry import SPECS
from treespec.backends.nvidia.startup.engines import can_take_valid_length
from treespec.backends.nvidia.startup.gpu_info import GpuInfo
from treespec.backends.nvidia.startup.prepared import PreparedBackend
from treespec.backends.nvidia.startup.reference import CAPACITY, backend_error
from treespec.backends.nvidia.startup.support import version_of
from treespec.bundle.hashing import sampled_hash
from treespec.bundle.manifest import REFERENCE, WEIGHTS, Bundle
from treespec.errors import BackendError, TreespecError
from treespec.utils.files import write_atomically
from treespec.utils.paths import digest, home
from treespec.utils.progress import Progress
from treespec.utils.records import FileFormat, read_versioned
from treespec.utils.subprocesses import run_child
from treespec_trt.compiler import source_digest

TOLERANCE_VARIABLE = "TREESPEC_GPU_TOLERANCE"

_FORMAT = FileFormat("treespec-check", 1, "a check's record")
_STAGE = "Checking the GPU's logits"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Errors:
    """In logits, with every kernel launched anew and with CUDA graphs replayed."""

    launched: float
    replayed: float

    def __str__(self) -> str:
        return f"{self.launched:.2g} launched and {self.replayed:.2g} replayed"

    def are_within(self, tolerance: float) -> bool:
        return self.launched <= tolerance and self.replayed <= tolerance


@dataclass(frozen=True)
class _Failure:
    failure: str  # the error's message


def chosen_tolerance() -> float | None:
    if not (text := os.environ.get(TOLERANCE_VARIABLE, "").strip()):
        return None
    with suppress(ValueError):
        if 0 <= float(text) <= math.inf:
            return float(text)
    raise TreespecError(f"{TOLERANCE_VARIABLE} must be a number of logits, such as 0.5, or inf. It is {text!r}.")


def tolerance_for(backend: str, bundle: Bundle, card: GpuInfo | None = None) -> float:
    chosen = chosen_tolerance()
    return SPECS[backend].tolerance(bundle.manifest, card.capability if card else None) if chosen is None else chosen


def checked_target(backend: str, bundle: Bundle, capacity: int, card: GpuInfo, progress: Progress) -> PreparedBackend:
    """Build the backend's engines and check its logits, unless both were done before.

    A BackendError is remembered, since it would happen again. Any other error, such as a ResourceError, is not.
    """
    record, tolerance = _failure_record(backend, bundle, capacity, card), tolerance_for(backend, bundle, card)
    try:
        target, errors = prepare_and_check(
            backend, bundle, capacity, card, progress, lambda target: _check_once(target, card, progress)
        )
        if not errors.are_within(tolerance):
            raise BackendError(
                f"Its logits differ from the bundle's reference by {errors}, and the tolerance is {tolerance:.2g}. "
                f"Please report this with `treespec doctor --self-test`. To run it anyway, raise {TOLERANCE_VARIABLE}."
            )
    except BackendError as error:
        _remember(record, failure=str(error))
        raise
    with suppress(OSError):
        record.unlink()
    return target


def remembered_failure(backend: str, bundle: Bundle, capacity: int, card: GpuInfo) -> str | None:
    """Why `checked_target` failed before, if nothing has changed since."""
    with suppress(TreespecError):
        failure = read_versioned(_Failure, _failure_record(backend, bundle, capacity, card), _FORMAT).failure
        return f"{failure} --backend {backend} tries again."
    return None


def prepare_and_check(
    backend: str,
    bundle: Bundle,
    capacity: int,
    card: GpuInfo,
    progress: Progress,
    find_errors: Callable[[PreparedBackend], Errors],
) -> tuple[PreparedBackend, Errors]:
    """Provide the engines and find their errors.

    If attention with a valid length fails, the engines are built again without it. If that helps, it is remembered
    for this model and machine, at any context.
    """
    tolerance = tolerance_for(backend, bundle, card)

    def attempt(valid_length: bool) -> tuple[PreparedBackend, Errors]:
        target = PreparedBackend.prepare(backend, bundle, capacity, card, progress, valid_length)
        return target, find_errors(target)

    record = _record(_circumstances(backend, bundle, 0, card), "valid length")
    if record.is_file() or not any(can_take_valid_length(backend, bundle.manifest, at) for at in bundle.manifest.parts):
        return attempt(valid_length=False)
    try:
        target, errors = attempt(valid_length=True)
        if errors.are_within(tolerance):
            return target, errors
        failure = f"Its logits differ by {errors}."
    except BackendError as error:
        failure = str(error)
    logger.warning("%s failed with attention that skips unused slots, so it is built again to read them all.", backend)
    target, errors = attempt(valid_length=False)
    if errors.are_within(tolerance):
        _remember(record, failure=failure)
    return target, errors


def _check_once(target: PreparedBackend, card: GpuInfo, progress: Progress) -> Errors:
    """The errors of an earlier check that passed, or else of a new one."""
    tolerance = tolerance_for(target.backend, target.bundle, card)
    programs = map(sampled_hash, target.programs.values())
    record = _record(_circumstances(target.backend, target.bundle, target.capacity, card), *programs)
    with suppress(TreespecError):
        if (errors := read_versioned(Errors, record, _FORMAT)).are_within(tolerance):
            return errors
    if (errors := check(target, progress)).are_within(tolerance):
        _remember(record, **asdict(errors))
    return errors


def _remember(record: Path, **fields: object) -> None:
    with suppress(TreespecError):  # then the next start finds it out again
        write_atomically(record, json.dumps(_FORMAT.header | fields))


def _failure_record(backend: str, bundle: Bundle, capacity: int, card: GpuInfo) -> Path:
    return _record(_circumstances(backend, bundle, capacity, card), tolerance_for(backend, bundle, card))


def _circumstances(backend: str, bundle: Bundle, capacity: int, card: GpuInfo) -> list[object]:
    graphs = [SPECS[backend].program_file(part) for part in bundle.manifest.parts]
    files = [bundle.manifest.files[name].sha256 for name in (*graphs, WEIGHTS, REFERENCE)]
    software = [_FORMAT.header, __version__, source_digest(), *map(version_of, SPECS[backend].packages)]
    return [backend, slots_for(capacity), *files, *software, card.name, card.driver, card.cuda]


def _record(*identity: object) -> Path:
    return home() / "checks" / f"{digest(identity)}.json"


def check(target: PreparedBackend, progress: Progress) -> Errors:
    request = {"target": replace(target, capacity=max(target.capacity, CAPACITY)).to_request()}
    remedy = "Please report this with `treespec doctor --self-test`."
    return Errors(
        **run_child("treespec.engine.gpu_worker", ["check", json.dumps(request)], progress, "Its check", remedy)
    )


def measure_errors(target: dict[str, Any], progress: Progress) -> dict[str, float]:
    """The child's side."""
    prepared = PreparedBackend.from_request(target)
    progress(_STAGE, 0, 3)
    with closing(prepared.open()) as gpu:
        progress(_STAGE, 1, 3)
        # Replayed first, or a graph that did nothing could find the right values in place.
        replayed = backend_error(gpu, prepared.bundle)
        progress(_STAGE, 2, 3)
        gpu.replays = False
        errors = Errors(backend_error(gpu, prepared.bundle), replayed)
    progress(_STAGE, 3, 3)
    return asdict(errors)
