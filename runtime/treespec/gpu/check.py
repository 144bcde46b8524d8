"""A GPU backend serves only after it has reproduced the bundle's reference logits on this machine.

The check runs in a child process, which a faulty engine may crash. Its verdict is remembered until anything changes.
"""

import json
import math
import os
import re
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from treespec import __version__
from treespec.backends.buffers import slots_for
from treespec.backends.nvidia.registry import SPECS
from treespec.bundle import REFERENCE, WEIGHTS, Bundle, sampled_hash
from treespec.children import run_child
from treespec.errors import TreespecError
from treespec.files import read_json_object, write_atomically
from treespec.gpu.card import Card
from treespec.gpu.reference import CAPACITY, Reference, lattice_error
from treespec.gpu.survey import version_of
from treespec.gpu.target import Target, obstacle_to
from treespec.home import digest, home
from treespec.progress import Progress
from treespec.records import parse_record
from treespec_trt.compiler import source_digest

TOLERANCE_VARIABLE = "TREESPEC_GPU_TOLERANCE"

_FORMAT = {"format": "treespec-check", "format_version": 1}
_PASSING_CAUSES = re.compile(r"memory|\bRAM\b|Cannot (use|write)", re.IGNORECASE)  # of failures worth another try
_STAGE = "Checking the GPU's logits"


@dataclass(frozen=True)
class Errors:
    """In logits, with every kernel launched anew and with CUDA graphs replayed."""

    launched: float
    replayed: float

    def __str__(self) -> str:
        return f"{self.launched:.2g} launched and {self.replayed:.2g} replayed"

    def are_within(self, tolerance: float) -> bool:
        return self.launched <= tolerance and self.replayed <= tolerance


def chosen_tolerance() -> float | None:
    if not (text := os.environ.get(TOLERANCE_VARIABLE, "").strip()):
        return None
    with suppress(ValueError):
        if 0 <= float(text) <= math.inf:
            return float(text)
    raise TreespecError(f"{TOLERANCE_VARIABLE} must be a number of logits, such as 0.5, or inf. It is {text!r}.")


def tolerance_for(backend: str, bundle: Bundle) -> float:
    chosen = chosen_tolerance()
    return SPECS[backend].tolerance(bundle.manifest) if chosen is None else chosen


def _require_checked(target: Target, card: Card, progress: Progress) -> None:
    tolerance = tolerance_for(target.backend, target.bundle)
    programs = map(sampled_hash, target.programs.values())
    record = _record(_circumstances(target.backend, target.bundle, target.capacity, card), *programs)
    with suppress(TreespecError, ValueError):
        if parse_record(Errors, read_json_object(record, "")).are_within(tolerance):
            return
    errors = check(target, progress)
    if not errors.are_within(tolerance):
        raise TreespecError(
            f"Its logits differ from the bundle's reference by {errors}, and the tolerance is {tolerance:.2g}. "
            f"Please report this with `treespec doctor --self-test`. To run it anyway, raise {TOLERANCE_VARIABLE}."
        )
    with suppress(TreespecError):  # then the next start checks again
        write_atomically(record, json.dumps(_FORMAT | asdict(errors)))


def checked_target(backend: str, bundle: Bundle, capacity: int, card: Card, retry: bool, progress: Progress) -> Target:
    """Build and check it, if that is not done. Unless `retry`, what has failed before fails again at once."""
    if obstacle := obstacle_to(backend, bundle, capacity, card):
        raise TreespecError(obstacle)
    record = _record(_circumstances(backend, bundle, capacity, card), tolerance_for(backend, bundle))
    if not retry and record.is_file():
        raise TreespecError(f"{read_json_object(record, 'Delete it.').get('failure')} --backend {backend} tries again.")
    try:
        target = Target.prepare(backend, bundle, capacity, card, progress)
        _require_checked(target, card, progress)
    except TreespecError as error:
        if not _PASSING_CAUSES.search(str(error)):
            with suppress(TreespecError):
                write_atomically(record, json.dumps(_FORMAT | {"failure": str(error)}))
        raise
    with suppress(OSError):
        record.unlink()
    return target


def _circumstances(backend: str, bundle: Bundle, capacity: int, card: Card) -> list[object]:
    graphs = [SPECS[backend].program_file(part) for part in bundle.manifest.parts]
    files = [bundle.manifest.files[name].sha256 for name in (*graphs, WEIGHTS, REFERENCE)]
    software = [_FORMAT, __version__, source_digest(), *map(version_of, SPECS[backend].packages)]
    return [backend, slots_for(capacity), *files, *software, card.name, card.driver, card.cuda]


def _record(*identity: object) -> Path:
    return home() / "checks" / f"{digest(identity)}.json"


def check(target: Target, progress: Progress) -> Errors:
    request = {"backend": target.backend, "capacity": max(target.capacity, CAPACITY)}
    request |= {
        "bundle": str(target.bundle.folder),
        "programs": {part: str(at) for part, at in target.programs.items()},
    }
    remedy = "Please report this with `treespec doctor --self-test`."
    return Errors(**run_child("treespec.gpu.worker", ["check", json.dumps(request)], progress, "Its check", remedy))


def measure_errors(
    backend: str, bundle: str, capacity: int, programs: dict[str, str], progress: Progress
) -> dict[str, float]:
    """The child's side."""
    target = Target(backend, Bundle.open(Path(bundle)), capacity, {part: Path(at) for part, at in programs.items()})
    reference = Reference.load(target.bundle.folder / REFERENCE)
    progress(_STAGE, 0, 3)
    with closing(target.open()) as gpu:

        def error() -> float:
            return max(reference.error_of(gpu), lattice_error(gpu, target.bundle))

        progress(_STAGE, 1, 3)
        replayed = error()  # first, or a graph that did nothing could find the right values in place
        progress(_STAGE, 2, 3)
        gpu.replays = False
        errors = Errors(error(), replayed)
    progress(_STAGE, 3, 3)
    return asdict(errors)
