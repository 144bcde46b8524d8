"""Checking that a GPU backend reproduces the bundle's reference logits on this machine, before it may serve.

The check runs in a child process, since a faulty engine may crash. Its result is remembered until the model, the
software or the GPU changes.
"""

import json
import logging
import math
import os
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from treespec._version import __version__
from treespec.backends.nvidia.cache_layout import slots_for
from treespec.backends.nvidia.registry import SPECS
from treespec.backends.nvidia.startup.engines import can_take_valid_length
from treespec.backends.nvidia.startup.gpu_info import GpuInfo
from treespec.backends.nvidia.startup.prepared import PreparedBackend, without_mtp
from treespec.backends.nvidia.startup.probe import CAPACITY
from treespec.backends.nvidia.startup.reference import backend_error
from treespec.backends.nvidia.startup.shared_check import shares_exactly
from treespec.backends.nvidia.startup.support import version_of
from treespec.bundle.hashing import sampled_hash
from treespec.bundle.manifest import REFERENCE, WEIGHTS, Bundle
from treespec.errors import BackendError, ResourceError, TreespecError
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
    """How far the logits are from the reference, with kernels launched one by one and with CUDA graphs replayed."""

    launched: float
    replayed: float
    # Whether sequences that share a pass get exactly their own logits. None for a backend that shares no passes.
    sharing: Literal["passed", "failed", "lacked memory", None] = None

    def __str__(self) -> str:
        shared = f" (shared passes {self.sharing})" if self.sharing else ""
        return f"{self.launched:.2g} launched and {self.replayed:.2g} replayed{shared}"

    def are_within(self, tolerance: float) -> bool:
        return self.launched <= tolerance and self.replayed <= tolerance


@dataclass(frozen=True)
class _Failure:
    failure: str  # the error's message


def read_tolerance_override() -> float | None:
    """Return the tolerance that the user has set in the environment, or None."""
    if not (text := os.environ.get(TOLERANCE_VARIABLE, "").strip()):
        return None
    with suppress(ValueError):
        if 0 <= float(text) <= math.inf:
            return float(text)
    raise TreespecError(f"{TOLERANCE_VARIABLE} must be a number of logits, such as 0.5, or inf. It is {text!r}.")


def tolerance_for(backend: str, bundle: Bundle, gpu: GpuInfo | None = None) -> float:
    """Return the largest error in the logits that the check accepts."""
    chosen = read_tolerance_override()
    return SPECS[backend].tolerance(bundle.manifest, gpu.capability if gpu else None) if chosen is None else chosen


def prepare_checked_backend(
    backend: str, bundle: Bundle, capacity: int, gpu: GpuInfo, progress: Progress, with_mtp: bool = False
) -> PreparedBackend:
    """Build the backend's engines and check its logits, unless both were done before.

    An MTP head is left out, unless `with_mtp`.
    A BackendError is remembered, since it would happen again. Any other error, such as a ResourceError, is not.
    """
    record = _failure_record(backend, bundle if with_mtp else without_mtp(bundle), capacity, gpu)
    tolerance = tolerance_for(backend, bundle, gpu)
    try:
        prepared, errors = prepare_and_check(
            backend, bundle, capacity, gpu, progress, lambda prepared: _check_once(prepared, gpu, progress), with_mtp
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
    if errors.sharing == "failed":
        logger.warning(
            "On this GPU, %s failed its check of passes that several requests share, so requests take turns instead. "
            "Please report this with `treespec doctor --self-test`.",
            backend,
        )
    return replace(prepared, may_share=errors.sharing == "passed")


def recall_failure(backend: str, bundle: Bundle, capacity: int, gpu: GpuInfo) -> str | None:
    """Return why `prepare_checked_backend` failed before, if nothing has changed since."""
    with suppress(TreespecError):
        failure = read_versioned(_Failure, _failure_record(backend, bundle, capacity, gpu), _FORMAT).failure
        return f"{failure} --backend {backend} tries again."
    return None


def prepare_and_check(
    backend: str,
    bundle: Bundle,
    capacity: int,
    gpu: GpuInfo,
    progress: Progress,
    find_errors: Callable[[PreparedBackend], Errors],
    with_mtp: bool = True,
) -> tuple[PreparedBackend, Errors]:
    """Find or build the engines, and measure their errors with `find_errors`.

    If attention with a valid length fails, the engines are built again without it. If that helps, the choice is
    remembered for this model and machine, at any context.
    """
    tolerance = tolerance_for(backend, bundle, gpu)

    def attempt(valid_length: bool) -> tuple[PreparedBackend, Errors]:
        prepared = PreparedBackend.prepare(backend, bundle, capacity, gpu, progress, valid_length, with_mtp)
        return prepared, find_errors(prepared)

    record = _record_path(_cache_key(backend, bundle, 0, gpu), "valid length")
    if record.is_file() or not any(can_take_valid_length(backend, bundle.manifest, at) for at in bundle.manifest.parts):
        return attempt(valid_length=False)
    try:
        prepared, errors = attempt(valid_length=True)
        if errors.are_within(tolerance):
            return prepared, errors
        failure = f"Its logits differ by {errors}."
    except BackendError as error:
        failure = str(error)
    logger.warning("%s failed with attention that skips unused slots, so it is built again to read them all.", backend)
    prepared, errors = attempt(valid_length=False)
    if errors.are_within(tolerance):
        _remember(record, failure=failure)
    return prepared, errors


def _check_once(prepared: PreparedBackend, gpu: GpuInfo, progress: Progress) -> Errors:
    """Return the errors of an earlier check that passed, or else run a new check."""
    tolerance = tolerance_for(prepared.backend, prepared.bundle, gpu)
    programs = map(sampled_hash, prepared.programs.values())
    record = _record_path(_cache_key(prepared.backend, prepared.bundle, prepared.capacity, gpu), *programs)
    with suppress(TreespecError):
        if (errors := read_versioned(Errors, record, _FORMAT)).are_within(tolerance):
            return errors
    if (errors := check(prepared, progress)).are_within(tolerance) and errors.sharing != "lacked memory":
        _remember(record, **asdict(errors))
    return errors


def _remember(record: Path, **fields: object) -> None:
    with suppress(TreespecError):  # then the next start repeats the check
        write_atomically(record, json.dumps(_FORMAT.header | fields))


def _failure_record(backend: str, bundle: Bundle, capacity: int, gpu: GpuInfo) -> Path:
    return _record_path(_cache_key(backend, bundle, capacity, gpu), tolerance_for(backend, bundle, gpu))


def _cache_key(backend: str, bundle: Bundle, capacity: int, gpu: GpuInfo) -> list[object]:
    """List everything on which the result of a check depends."""
    graphs = [SPECS[backend].program_file(part) for part in bundle.manifest.parts]
    files = [bundle.manifest.files[name].sha256 for name in (*graphs, WEIGHTS, REFERENCE)]
    software = [_FORMAT.header, __version__, source_digest(), *map(version_of, SPECS[backend].packages)]
    return [backend, slots_for(capacity), *files, *software, gpu.name, gpu.driver, gpu.cuda]


def _record_path(*identity: object) -> Path:
    return home() / "checks" / f"{digest(identity)}.json"


def check(prepared: PreparedBackend, progress: Progress) -> Errors:
    """Measure the backend's errors in a child process. If that ends in an error, try again without shared passes."""
    try:
        return _check_in_child(prepared, progress)
    except (BackendError, ResourceError) as error:
        if prepared.max_sequences == 1:
            raise
        errors = _check_in_child(replace(prepared, may_share=False), progress)
        return replace(errors, sharing="lacked memory" if isinstance(error, ResourceError) else "failed")


def _check_in_child(prepared: PreparedBackend, progress: Progress) -> Errors:
    request = {"backend": replace(prepared, capacity=max(prepared.capacity, CAPACITY)).to_request()}
    remedy = "Please report this with `treespec doctor --self-test`."
    return Errors(
        **run_child("treespec.engine.gpu_worker", ["check", json.dumps(request)], progress, "Its check", remedy)
    )


def measure_errors(backend: dict[str, Any], progress: Progress) -> dict[str, Any]:
    """Do the child's side of `check`. The argument and the result are JSON data."""
    prepared = PreparedBackend.from_request(backend)
    progress(_STAGE, 0, 3)
    with closing(prepared.open()) as gpu:
        progress(_STAGE, 1, 3)
        # Replay comes first. Otherwise a CUDA graph that did nothing could pass, on the results of the launches.
        replayed = backend_error(gpu, prepared.bundle, gpu.runs_mtp)
        is_exact = shares_exactly(gpu, prepared.bundle.manifest)
        progress(_STAGE, 2, 3)
        gpu.replays = False
        errors = Errors(backend_error(gpu, prepared.bundle, gpu.runs_mtp), replayed)
    if prepared.max_sequences > 1:
        if is_exact is None:  # a later start may find more memory, so small caches stand in for the real ones
            with closing(replace(prepared, capacity=CAPACITY).open()) as gpu:
                is_exact = shares_exactly(gpu, prepared.bundle.manifest)
        errors = replace(errors, sharing="lacked memory" if is_exact is None else "passed" if is_exact else "failed")
    progress(_STAGE, 3, 3)
    return asdict(errors)
