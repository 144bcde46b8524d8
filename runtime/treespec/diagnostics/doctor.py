"""What `treespec doctor` finds, as lines that can be pasted into a bug report. They hold no text of the user's."""

import platform
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from treespec._version import __version__
from treespec.backends.cpu.native import STOCK, choose_kernels
from treespec.backends.nvidia.registry import SPECS
from treespec.backends.nvidia.startup.check import check, prepare_and_check, tolerance_for
from treespec.backends.nvidia.startup.gpu_info import GpuInfo
from treespec.backends.nvidia.startup.prepared import obstacle_to
from treespec.backends.nvidia.startup.support import GpuSupport, version_of
from treespec.bundle.manifest import Bundle
from treespec.core.options import GPU_BACKENDS
from treespec.drafters.ngram.native import load_library
from treespec.engine.backend_selection import Plan, cpu_setup, gpu_setup
from treespec.engine.skip_reasons import Sized, describe_skipped
from treespec.errors import TreespecError
from treespec.profiling.profile import find_profile, needs_measuring, profiles_for
from treespec.utils.cpu_info import cpu_name, default_threads
from treespec.utils.paths import home
from treespec.utils.progress import Progress
from treespec.utils.subprocesses import run_child
from treespec_trt.selfcheck import TOLERANCE


@dataclass(frozen=True)
class Finding:
    subject: str
    text: str
    failed: bool = False


def describe_machine(survey: GpuSupport) -> Iterator[Finding]:
    yield Finding("treespec", f"{__version__}, Python {platform.python_version()}, {platform.platform()}")
    yield Finding("CPU", f"{cpu_name()}, {default_threads()} threads")
    yield Finding(
        "Drafter", "compiled" if load_library() else "in Python, which holds a GPU back. Install treespec again"
    )
    kernels, reason = choose_kernels()
    stock = f"ONNX Runtime's, which are slower: {reason}"
    yield Finding("CPU operators", stock if kernels == STOCK else f"treespec's, with {kernels} kernels")
    if card := survey.card:
        memory = f"{card.free_memory / 1e9:.1f} of {card.memory / 1e9:.1f} GB free"
        yield Finding("GPU", f"{card.name}, compute capability {card.capability / 10}, {memory}")
        yield Finding("Driver", f"{card.driver}, for CUDA {card.cuda // 1000}.{card.cuda % 1000 // 10}")
    else:
        yield Finding("GPU", "none found")
        yield Finding("Driver", "none in use")
    for package in sorted({"onnxruntime", "nvidia-ml-py"}.union(*(spec.packages for spec in SPECS.values()))):
        if (version := version_of(package)) or package != "onnxruntime":
            yield Finding(f"Library {package}", version or "not installed")
    if survey.machine_problem:
        yield Finding("GPU backends", survey.machine_problem)
    for backend in (*GPU_BACKENDS, "cpu"):
        obstacle = survey.obstacles.get(backend)
        reason = "" if survey.machine_problem else f". {obstacle}"
        yield Finding(f"Backend {backend}", f"unusable{reason}" if obstacle else "usable")


def describe_profiles(survey: GpuSupport) -> Iterator[Finding]:
    device = survey.card.name if survey.card and survey.usable else cpu_name()
    found = [
        Finding("Profile", f"{profile.origin}, for {profile.model} in {profile.setup.precision} ({path.name})")
        for path, profile in profiles_for(device, home() / "profiles")
    ]
    yield from found or [Finding("Profile", f"none for {device}; the first run measures one")]


def describe_model(survey: GpuSupport, models: Sequence[Sized]) -> Iterator[Finding]:
    """What `--backend auto` would try first, and the profile that it would size trees by."""
    (bundle, capacity), card = models[0], survey.card
    manifest = bundle.manifest
    yield Finding("Model", f"{manifest.source}, {manifest.precision}, context {capacity}")
    if manifest.native_matrices is None:
        needs = "They take int4 and int8 models whose attention fits fp16"
        yield Finding("Model on cpu", f"has no graph for treespec's faster operators. {needs}")
    setup = cpu_setup(manifest, default_threads())
    plan = Plan.of(survey, survey.usable, models)
    for line in describe_skipped({name: obstacle for name, obstacle in plan.obstacles.items() if obstacle}):
        yield Finding("Model on the GPU", line)
    if card and plan.candidates:
        setup = gpu_setup(plan.candidates[0], manifest, capacity, card)
    why = plan.explain(setup.backend)
    yield Finding("Backend in use", f"{setup.backend}. {why}" if why else setup.backend)
    if manifest.diffusion:
        yield Finding("Profile in use", f"{setup.backend}: none, since a diffusion model has no trees to size")
        return
    profile = find_profile(setup, capacity, home() / "profiles")
    text = f"{profile.origin}, {1000 * profile.seconds(0)[0]:.3g} ms for one row" if profile else "none yet"
    later = "; the first run measures one" if needs_measuring(profile, capacity) else ""
    yield Finding("Profile in use", f"{setup.backend}: {text}{later}")


def check_kernels(progress: Progress) -> Iterator[Finding]:
    try:
        errors = run_child("treespec.engine.gpu_worker", ["kernels", "{}"], progress, "The test", "Please report this.")
    except TreespecError as error:
        yield Finding("Kernels", f"FAILED. {error}", failed=True)
        return
    for name, size in errors.items():
        yield _verdict(f"Kernel {name}", size <= TOLERANCE, f"error {size:.2g}, tolerance {TOLERANCE}")


def check_backend(backend: str, bundle: Bundle, capacity: int, card: GpuInfo, progress: Progress) -> Finding:
    subject = f"Check of {backend}"
    if obstacle := obstacle_to(backend, bundle, capacity, card):
        return Finding(subject, f"not run. {obstacle}")
    try:
        _, errors = prepare_and_check(backend, bundle, capacity, card, progress, lambda target: check(target, progress))
    except TreespecError as error:
        return Finding(subject, f"FAILED. {error}", failed=True)
    tolerance = tolerance_for(backend, bundle, card)
    return _verdict(subject, errors.are_within(tolerance), f"error {errors}, tolerance {tolerance:.2g}")


def _verdict(subject: str, passed: bool, figures: str) -> Finding:
    return Finding(subject, f"{'passed' if passed else 'FAILED'}: {figures}", not passed)
