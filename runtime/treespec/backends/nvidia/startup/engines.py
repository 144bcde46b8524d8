"""Finding the engine that suits a bundle, a context and a GPU, and building one if there is none.

An engine can always be rebuilt. Beside each lies a record of what it was built from, and an engine whose record does
not match is never loaded.
"""

import json
import logging
import platform
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import product
from pathlib import Path

from treespec.backends.nvidia.cache_layout import slots_for
from treespec.backends.nvidia.executors.tensorrt import profiles_for
from treespec.backends.nvidia.registry import SPECS
from treespec.backends.nvidia.spec import TURING, Engine
from treespec.backends.nvidia.startup.gpu_info import GpuInfo
from treespec.backends.nvidia.startup.memory import require_memory_to_build
from treespec.backends.nvidia.startup.support import library_of
from treespec.bundle.hashing import StoredFile, describe_file, sampled_hash
from treespec.bundle.manifest import WEIGHTS, Bundle
from treespec.bundle.schema import TARGET, Manifest
from treespec.errors import NewerFormatError, TreespecError
from treespec.utils.files import write_atomically
from treespec.utils.paths import digest, file_lock, home
from treespec.utils.progress import Progress
from treespec.utils.records import FileFormat, read_versioned
from treespec.utils.subprocesses import run_child
from treespec_trt.compiler import source_digest

_FORMAT = FileFormat("treespec-engine", 1, "an engine's record")
_BUILDER_VERSION = 1  # raise it when the same graph would give another engine, as when a plugin's workspace grows
_FUSED_HEAD_DIMS = (16, 32, 64, 80, 96, 128, 256)  # for which TensorRT-RTX has an attention kernel
_CHANGES = {
    "library": "another version of TensorRT",
    "machine": "another GPU or system",
    "graph": "another graph",
    "weights": "other weights",
    "slots": "another context",
    "valid_length": "another kind of attention",
}

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EngineKey:
    """All that an engine depends on."""

    backend: str
    library: str
    machine: str  # empty for TensorRT-RTX, whose engines serve every GPU of their capabilities, on any system
    capabilities: list[int]
    graph: str
    weights: str  # their hash; empty if they are the engine's inputs, so that models with equal dims share it
    slots: int
    profiles: list[list[int]]
    kernels: str  # the hash of the source of the plugins' kernels
    part: str = TARGET
    valid_length: bool = False  # whether attention is told how many slots are in use
    builder: int = 0

    @classmethod
    def of(
        cls,
        backend: str,
        bundle: Bundle,
        capacity: int,
        gpu: GpuInfo | Sequence[int],
        part: str = TARGET,
        valid_length: bool = True,
    ) -> "EngineKey":
        """Return the key of the engine that these need.

        TensorRT-RTX builds without a GPU, so for it `gpu` may be a list of compute capabilities. `valid_length` counts
        only if the backend has a single attention kernel that can take one.
        """
        files, portable = bundle.manifest.files, SPECS[backend].engine is Engine.PORTABLE
        uses_own_kernels = SPECS[backend].uses_own_kernels(bundle.manifest)
        return cls(
            backend,
            library_of(backend),
            _describe_machine(gpu) if isinstance(gpu, GpuInfo) and not portable else "",
            [gpu.capability] if isinstance(gpu, GpuInfo) else list(gpu),
            files[SPECS[backend].program_file(part)].sha256,
            "" if uses_own_kernels else files[WEIGHTS].sha256,
            slots_for(capacity),
            profiles_for(bundle.manifest, part, uses_own_kernels, portable),
            "" if portable else source_digest(),
            part,
            valid_length and can_take_valid_length(backend, bundle.manifest, part),
            _BUILDER_VERSION,
        )


@dataclass(frozen=True)
class EngineRecord:
    """What is stored beside an engine."""

    key: EngineKey
    file: StoredFile
    modified_ns: int  # while the file keeps this time, its sampled hash is enough


def _describe_machine(gpu: GpuInfo) -> str:
    """Name the GPU and the system. GPUs of one name may differ in multiprocessors, and so in the workspace needed."""
    return f"{gpu.name}, {gpu.multiprocessors} multiprocessors, {platform.system()}"


def can_take_valid_length(backend: str, manifest: Manifest, part: str) -> bool:
    """Tell whether the part's attention can be told how many slots are in use."""
    return SPECS[backend].takes_valid_length and _is_fused(backend, manifest, part)


def _is_fused(backend: str, manifest: Manifest, part: str) -> bool:
    """Tell whether TensorRT-RTX has a single kernel for the part's attention."""
    assert manifest.gpu
    head_dims = {group.head_dim for group in manifest.parts[part].attention_groups}
    return manifest.gpu.caches[backend] == "fp16" and head_dims <= set(_FUSED_HEAD_DIMS)


def bundled_engine(folder: Path, backend: str, capabilities: Sequence[int], part: str) -> Path:
    """Return the path of an engine in a bundle. Turing has its own, since sharing one would slow later GPUs."""
    return folder / f"{part}{backend}{'-turing' if TURING in capabilities else ''}.engine"


def record_path(engine: Path) -> Path:
    return engine.with_suffix(".engine.json")


def provide_engine(key: EngineKey, bundle: Bundle, progress: Progress) -> Path:
    """Return the bundle's own engine if it matches `key`, and else a cached one, which is built if need be.

    New engines go into the user's cache, since a bundle may be read-only.
    """
    bundled = bundled_engine(bundle.folder, key.backend, key.capabilities, key.part)
    # A new library's engine takes the old one's name, so that updates do not fill the disk.
    name = f"{key.backend}-{digest([key.machine, key.capabilities, key.graph, key.weights, key.slots])}.engine"
    cached = home() / "engines" / name
    # A portable engine of the first release still serves, since a new build may need more RAM than this machine has.
    # But when an engine has failed its check, a second one is built without the valid-length input. The old engine
    # may be the one that failed, so it does not count for that second attempt.
    is_second_attempt = not key.valid_length and can_take_valid_length(key.backend, bundle.manifest, key.part)
    suitable = [key]
    if SPECS[key.backend].engine is Engine.PORTABLE and not is_second_attempt:
        suitable.append(replace(key, valid_length=False, builder=0))
    for wanted, engine in product(suitable, (bundled, cached)):
        if not find_engine_problem(engine, wanted):
            return engine
    with file_lock(name, "building the engine"):
        if find_engine_problem(cached, key):
            if unsuited := next((engine for engine in (cached, bundled) if engine.exists()), None):
                logger.warning("%s %s, so a new one is built.", unsuited, find_engine_problem(unsuited, key))
            build_engine(key, bundle, cached, progress)
    return cached


def find_engine_problem(engine: Path, wanted: EngineKey) -> str | None:
    """Return why the engine cannot serve, as words that follow its name, or None if it can."""
    try:
        record = read_versioned(EngineRecord, record_path(engine), _FORMAT)
        status, expected = engine.stat(), record.file
        if (status.st_size, sampled_hash(engine)) != (expected.size, expected.sampled_sha256):
            return "is damaged"
    except NewerFormatError:
        return "was built for another release of treespec"
    except (TreespecError, OSError):
        return "has no readable record"
    if not set(wanted.capabilities) <= set(record.key.capabilities):
        return f"was built for {_CHANGES['machine']}"
    found = asdict(replace(record.key, capabilities=wanted.capabilities))
    for name, value in asdict(wanted).items():
        if found[name] != value:
            return f"was built for {_CHANGES.get(name, 'another release of treespec')}"
    return None if status.st_mtime_ns == record.modified_ns or describe_file(engine) == expected else "is damaged"


def build_engine(key: EngineKey, bundle: Bundle, engine: Path, progress: Progress) -> None:
    """Build an engine in a child process, and write its record."""
    require_memory_to_build(key.backend, bundle.manifest, key.part)
    request = {
        "backend": key.backend,
        "graph": str(bundle.folder.absolute() / SPECS[key.backend].program_file(key.part)),
        "engine": str(engine.absolute()),
        "slots": key.slots,
        "profiles": key.profiles,
        "capabilities": key.capabilities,
        "fused": _is_fused(key.backend, bundle.manifest, key.part),
        "valid_length": key.valid_length,
    }
    remedy = "Please report this with `treespec doctor --self-test`, and choose another backend."
    try:
        run_child("treespec.engine.gpu_worker", ["build", json.dumps(request)], progress, "The engine's build", remedy)
    finally:  # a child that was killed leaves its temporary file, and no other process is building this engine
        for partial in engine.parent.glob(f".{engine.name}.*.partial"):
            partial.unlink(missing_ok=True)
    record = EngineRecord(key, describe_file(engine), engine.stat().st_mtime_ns)
    write_atomically(record_path(engine), json.dumps(_FORMAT.header | asdict(record), indent=1))
