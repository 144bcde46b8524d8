"""Which GPU backends this machine can use, and what stands in the way of the others.

Libraries are known by their metadata alone. Importing them is slow, and the two TensorRTs may clash in one process.
"""

from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata

from packaging.version import InvalidVersion, Version

from treespec.backends.nvidia.registry import SPECS
from treespec.backends.nvidia.spec import TURING
from treespec.backends.nvidia.startup.gpu_info import GpuInfo, find_card, has_driver
from treespec.bundle.manifest import Manifest
from treespec.core.options import GPU_BACKENDS
from treespec_trt import CudaError

_OLDEST_CUDA = 13000
_USUAL_EXTRA = "gpu"


@dataclass(frozen=True)
class GpuSupport:
    card: GpuInfo | None
    obstacles: dict[str, str]  # backend -> sentences that give the cause and the remedy
    expects_gpu: bool  # a driver or a GPU extra is installed, so a run on the CPU needs explaining
    machine_problem: str | None = None  # what stands in the way of every backend, and the remedy

    @property
    def usable(self) -> list[str]:
        return [backend for backend in GPU_BACKENDS if backend not in self.obstacles]


def survey_machine() -> GpuSupport:
    missing = {backend: problem for backend in GPU_BACKENDS if (problem := missing_package(backend))}
    try:
        card = find_card()
    except ImportError:
        obstacle = f"cuda-bindings is not installed. {_install(_USUAL_EXTRA)}"
        return GpuSupport(None, dict.fromkeys(GPU_BACKENDS, obstacle) | missing, has_driver(), obstacle)
    except CudaError as error:
        obstacle = f"There is no usable GPU: {error}. It takes an NVIDIA card and a driver from R580 on."
        return GpuSupport(None, dict.fromkeys(GPU_BACKENDS, obstacle), len(missing) < len(GPU_BACKENDS), obstacle)
    if card.capability < TURING:
        obstacle = f"The {card.name} is too old for CUDA 13. It takes a GTX 16 or RTX 20 card, or a later one."
        return GpuSupport(card, dict.fromkeys(GPU_BACKENDS, obstacle), True, obstacle)
    if card.cuda < _OLDEST_CUDA:
        obstacle = f"The NVIDIA driver ({card.driver}) is too old for CUDA 13. Update it to R580 or later."
        return GpuSupport(card, dict.fromkeys(GPU_BACKENDS, obstacle), True, obstacle)
    for backend, spec in SPECS.items():
        if not spec.supports_card(card.capability):
            others = [name for name, other in SPECS.items() if not other.builds_engine]
            missing[backend] = f"{backend} does not serve the {card.name}. Use the {' or '.join(others)} backend."
    return GpuSupport(card, missing, True)


def missing_package(backend: str) -> str | None:
    spec = SPECS[backend]
    for package, oldest in spec.packages.items():
        if (version := version_of(package)) is None:
            return f"{package} is not installed. {_install(spec.extra)}"
        # A version that cannot be parsed, as of a vendor's own build, is left to the check of the logits.
        with suppress(InvalidVersion):
            if Version(version).release < oldest:
                return f"{package} {version} is too old. {_install(spec.extra)}"
    return None


def version_of(package: str) -> str | None:
    for name in (package, f"{package}-cu13"):
        with suppress(metadata.PackageNotFoundError):
            return metadata.version(name)
    return None


def library_of(backend: str) -> str:
    """Its main package and that package's version."""
    package = next(iter(SPECS[backend].packages))
    return f"{package} {version_of(package)}"


def refusal(backend: str, manifest: Manifest, capability: int) -> str | None:
    """Why the backend cannot run this bundle on a card of that capability, and the remedy."""
    if refused := model_refusal(backend, manifest, capability):
        return refused
    if manifest.gpu is None or backend not in manifest.gpu.caches | manifest.gpu.refusals:
        return f"The bundle has no graph for it. Export the model again with --backend {backend}."
    return manifest.gpu.refusals.get(backend)


def model_refusal(backend: str, manifest: Manifest, capability: int | None = None) -> str | None:
    """Why no export of this model would run on the backend, and the remedy."""
    cause = SPECS[backend].model_refusal(manifest, capability)
    return cause and f"{cause} {suggest_backend(manifest, capability)}"


def suggest_backend(manifest: Manifest, capability: int | None = None) -> str:
    """Sentences that name a backend for this model and card, and how to install it if it is missing.

    One that builds no engine comes first, since a build can fail for reasons of its own. Any other is named only if
    it is installed and the card is known.
    """
    exported = manifest.gpu.caches if manifest.gpu else SPECS
    specs = [
        spec
        for spec in sorted(SPECS.values(), key=lambda spec: spec.builds_engine)
        if spec.name in exported
        and (spec.supports_card(capability) if capability else not spec.builds_engine)
        and not spec.model_refusal(manifest, capability)
    ]
    if installed := next((spec for spec in specs if not missing_package(spec.name)), None):
        return f"Use the {installed.name} backend."
    if specs and not specs[0].builds_engine:
        return f"Use the {specs[0].name} backend. {_install(specs[0].extra)}"
    return "Use --backend cpu."


def _install(extra: str) -> str:
    return f'Run pip install ".[{extra}]" in treespec\'s folder.'
