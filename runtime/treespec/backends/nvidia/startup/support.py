"""Finding out which GPU backends this machine can use, and why it cannot use the others.

Libraries are detected by their metadata alone. Importing them is slow, and the two TensorRTs may clash in one process.
"""

from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata

from packaging.version import InvalidVersion, Version

from treespec.backends.nvidia.registry import SPECS
from treespec.backends.nvidia.spec import TURING
from treespec.backends.nvidia.startup.gpu_info import GpuInfo, find_gpu, has_driver
from treespec.bundle.schema import Manifest
from treespec.core.options import GPU_BACKENDS
from treespec.utils.extras import install_advice
from treespec_trt import CudaError

_OLDEST_CUDA = 13000
_USUAL_EXTRA = "gpu"


@dataclass(frozen=True)
class GpuSupport:
    """This machine's GPU, and the reason for each backend that it cannot use."""

    gpu: GpuInfo | None
    skip_reasons: dict[str, str]  # the skip reason of each unusable backend: its cause and its remedy
    expects_gpu: bool  # a driver or a GPU extra is installed, so a run on the CPU needs explaining
    machine_problem: str | None = None  # a skip reason that applies to every backend
    has_driver: bool = True

    @property
    def usable(self) -> list[str]:
        return [backend for backend in GPU_BACKENDS if backend not in self.skip_reasons]


def survey_machine() -> GpuSupport:
    """Find the GPU and check each backend's packages against it."""
    missing = {backend: problem for backend in GPU_BACKENDS if (problem := missing_package(backend))}
    try:
        gpu = find_gpu()
    except ImportError:
        reason = f"cuda-bindings is not installed. {install_advice(_USUAL_EXTRA)}"
        is_installed = has_driver()
        return GpuSupport(None, dict.fromkeys(GPU_BACKENDS, reason) | missing, is_installed, reason, is_installed)
    except CudaError as error:
        reason = f"There is no usable GPU: {error}. treespec needs an NVIDIA GPU with driver R580 or later."
        has_extra = len(missing) < len(GPU_BACKENDS)
        return GpuSupport(None, dict.fromkeys(GPU_BACKENDS, reason), has_extra, reason, has_driver())
    if gpu.capability < TURING:
        reason = f"The {gpu.name} is too old for CUDA 13. It takes a GTX 16 or RTX 20 card, or a later one."
        return GpuSupport(gpu, dict.fromkeys(GPU_BACKENDS, reason), True, reason)
    if gpu.cuda < _OLDEST_CUDA:
        reason = f"The NVIDIA driver ({gpu.driver}) is too old for CUDA 13. Update it to R580 or later."
        return GpuSupport(gpu, dict.fromkeys(GPU_BACKENDS, reason), True, reason)
    for backend, spec in SPECS.items():
        if not spec.supports_gpu(gpu.capability):
            others = [name for name, other in SPECS.items() if not other.builds_engine]
            missing[backend] = f"{backend} does not serve the {gpu.name}. Use the {' or '.join(others)} backend."
    return GpuSupport(gpu, missing, True)


def missing_package(backend: str) -> str | None:
    """Return sentences on a package of the backend that is missing or too old, or None."""
    spec = SPECS[backend]
    for package, oldest in spec.packages.items():
        if (version := version_of(package)) is None:
            return f"{package} is not installed. {install_advice(spec.extra)}"
        # A version that cannot be parsed, as of a vendor's own build, is left to the check of the logits.
        with suppress(InvalidVersion):
            if Version(version).release < oldest:
                return f"{package} {version} is too old. {install_advice(spec.extra)}"
    return None


def version_of(package: str) -> str | None:
    """Return the version of an installed package or of its CUDA 13 build, or None."""
    for name in (package, f"{package}-cu13"):
        with suppress(metadata.PackageNotFoundError):
            return metadata.version(name)
    return None


def library_of(backend: str) -> str:
    """Return the name and version of the backend's main package."""
    package = next(iter(SPECS[backend].packages))
    return f"{package} {version_of(package)}"


def refusal(backend: str, manifest: Manifest, capability: int) -> str | None:
    """Return why the backend cannot run this bundle on a GPU of this capability, and the remedy, or None."""
    if refused := model_refusal(backend, manifest, capability):
        return refused
    if manifest.gpu is None or backend not in manifest.gpu.caches | manifest.gpu.refusals:
        return f"The bundle has no graph for it. Export the model again with --backend {backend}."
    return manifest.gpu.refusals.get(backend)


def model_refusal(backend: str, manifest: Manifest, capability: int | None = None) -> str | None:
    """Return why no export of this model would run on the backend, and the remedy, or None."""
    cause = SPECS[backend].model_refusal(manifest, capability)
    return cause and f"{cause} {suggest_backend(manifest, capability)}"


def suggest_backend(manifest: Manifest, capability: int | None = None) -> str:
    """Return sentences that recommend a backend for this model and GPU, and say how to install it if need be.

    A backend that builds no engine is preferred, since a build can fail for reasons of its own. One that builds an
    engine is recommended only if it is installed and the GPU is known.
    """
    exported = manifest.gpu.caches if manifest.gpu else SPECS
    specs = [
        spec
        for spec in sorted(SPECS.values(), key=lambda spec: spec.builds_engine)
        if spec.name in exported
        and (spec.supports_gpu(capability) if capability else not spec.builds_engine)
        and not spec.model_refusal(manifest, capability)
    ]
    if installed := next((spec for spec in specs if not missing_package(spec.name)), None):
        return f"Use the {installed.name} backend."
    if specs and not specs[0].builds_engine:
        return f"Use the {specs[0].name} backend. {install_advice(specs[0].extra)}"
    return "Use --backend cpu."
