"""Imports wait until they are needed, so that test_kernels.py runs with only pytest, NumPy, cuda-bindings and NVRTC."""

import gc
import json
import os
import shutil
import signal
import sys
from contextlib import ExitStack, closing, suppress
from functools import cache
from pathlib import Path

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# On a busy machine, the threads of NumPy's BLAS make the many small products of an export several times slower.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# Idle threads spin, so under pytest-xdist each worker and its children keep to cores of their own.
if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and sys.platform == "linux":
    cores, workers = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    os.sched_setaffinity(0, cores[int(worker.removeprefix("gw")) % len(cores) :: workers])
    os.environ["OMP_NUM_THREADS"] = "1"

# A shell's background job ignores Ctrl-C, and so would the commands that the tests interrupt.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

with suppress(ImportError):
    from hypothesis import HealthCheck, settings

    quick = {"database": None, "deadline": None, "max_examples": 60, "suppress_health_check": list(HealthCheck)}
    settings.register_profile("seeded", derandomize=True, **quick)
    settings.load_profile("seeded")

DATA = Path(__file__).parent / "data"


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TREESPEC_HOME", str(tmp_path_factory.mktemp("home")))
        for variable in ("OLLAMA_MODELS", "LMSTUDIO_HOME"):  # so that no test sees the user's models
            patch.setenv(variable, str(tmp_path_factory.getbasetemp() / "no store"))
        yield


@pytest.fixture
def empty_home(tmp_path, monkeypatch):
    monkeypatch.setenv("TREESPEC_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def data():
    return DATA


@pytest.fixture(scope="session")
def stories():
    return [json.loads(line) for line in (DATA / "storyteller.jsonl").read_text().splitlines()]


@pytest.fixture(scope="session")
def story_bundle(tmp_path_factory):
    """The storyteller in fp32, for the CPU alone. Tests must not change it."""
    from treespec_export.pipeline import export

    folder = tmp_path_factory.mktemp("story") / "bundle"
    return export(DATA / "storyteller", folder, precision="fp32", backends=["cpu"])[0].folder


@pytest.fixture(scope="session")
def _storyteller(story_bundle):
    import treespec

    with treespec.load(story_bundle) as model:
        yield model


@pytest.fixture
def storyteller(_storyteller):
    _storyteller.reset()
    return _storyteller


@pytest.fixture(scope="session")
def drafted_story(tmp_path_factory):
    """Call it with a drafter's name for the storyteller's bundle in fp32. Tests must not change it."""
    from treespec_export.pipeline import export

    @cache
    def bundle(name, backend="cpu"):
        drafter = DATA / "storyteller" if name == "itself" else DATA / "drafters" / name
        settings = {"drafter": drafter, "precision": "fp32", "backends": [backend], "warm_prompts": 16}
        return export(DATA / "storyteller", tmp_path_factory.mktemp(name) / "bundle", **settings)[0]

    return bundle


@pytest.fixture(scope="session")
def hybrid_story(tmp_path_factory):
    """Call it for a bundle of the trained hybrid model with its MTP head. Tests must not change it."""
    from treespec_export.pipeline import export

    @cache
    def bundle(precision, backend):
        settings = {"precision": precision, "backends": [backend], "warm_prompts": 0}
        return export(DATA / "hybrid", tmp_path_factory.mktemp("hybrid") / "bundle", **settings)[0]

    return lambda precision="fp32", backend="cpu": bundle(precision, backend)


@pytest.fixture(scope="session")
def ring_bundle(tmp_path_factory):
    """Call it with a family for a tiny model with sliding layers, in int8. Tests must not change it."""
    from ring_models import export_ring_model

    return cache(lambda family: export_ring_model(tmp_path_factory.mktemp(family) / "model", family))


@pytest.fixture(scope="session")
def held_out_prompts():
    """The story prompts that the hybrid model was not trained on."""
    return [json.loads(line)["prompt"] for line in (DATA / "story-prompts.jsonl").read_text().splitlines()[-100:]]


@pytest.fixture(scope="session")
def sorter_bundle(tmp_path_factory):
    """The large diffusion model in fp32, with the small one as its drafter. Tests must not change it."""
    from treespec_export.pipeline import export

    settings = {"drafter": DATA / "sorters/small", "precision": "fp32", "backends": ["cpu"]}
    return export(DATA / "sorters/large", tmp_path_factory.mktemp("sorter") / "bundle", **settings)[0].folder


@cache
def _why_no_gpu():
    from treespec_trt import CudaError
    from treespec_trt.driver import Driver

    try:
        Driver()
    except (CudaError, ImportError) as error:
        return f"needs a GPU ({error})"
    return None


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.get_closest_marker("real_model"))  # the longest first
    gc.freeze()  # or every garbage collection would walk through torch and transformers


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := _why_no_gpu()):
        pytest.skip(reason)


@pytest.fixture(scope="session")
def host_libraries(tmp_path_factory):
    pytest.importorskip("cuda.bindings")
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("the simulated GPU needs Linux and g++")
    return str(tmp_path_factory.mktemp("kernels"))


@pytest.fixture
def simulate(host_libraries, monkeypatch):
    """Call it to get a simulated GPU for the rest of the test, or until the next call.

    It takes `monkeypatch` so as to end first. Otherwise it would bring back the variables that a test has set.
    """
    from simulated import Machine, simulating

    with ExitStack() as stack:

        def start(kernels_only=False, **machine):
            stack.close()
            if not kernels_only:
                pytest.importorskip("tensorrt_rtx")
            return stack.enter_context(simulating(Machine(host_libraries, **machine), kernels_only))

        yield start


@pytest.fixture(params=["simulated", pytest.param("hardware", marks=pytest.mark.gpu)])
def gpu_kind(request):
    """A test that takes it runs on the double, and again on a real GPU if there is one."""
    return request.param


@pytest.fixture
def gpu(gpu_kind, request):
    """Provide a GPU of each kind, with all of NVIDIA's packages if it is simulated."""
    if gpu_kind == "simulated":
        request.getfixturevalue("simulate")()


@pytest.fixture
def require(gpu_kind, request):
    """Call it with a backend, to skip the test unless the GPU can run that."""
    from treespec.backends.nvidia.startup.support import survey_machine

    if gpu_kind == "simulated":
        request.getfixturevalue("simulate")()
    return lambda name: (reason := survey_machine().skip_reasons.get(name)) and pytest.skip(reason)


@pytest.fixture
def device(gpu_kind, request, tmp_path_factory):
    """A GPU for the kernels alone. FORCE_TURING=1 gives it Turing's instructions."""
    from treespec_trt.driver import Device

    if gpu_kind == "simulated":
        request.getfixturevalue("simulate")(kernels_only=True)
    cubins = tmp_path_factory.getbasetemp() / "cubins" if gpu_kind == "hardware" else None
    with closing(Device(cubins, force_turing=bool(os.environ.get("FORCE_TURING")))) as device:
        yield device


@pytest.fixture(scope="session")
def gpu_story_bundle(tmp_path_factory):
    """The storyteller in fp16, with GPU graphs and no engines. Tests must not change it."""
    from treespec_export.pipeline import export

    folder = tmp_path_factory.mktemp("gpu-story") / "bundle"
    return export(DATA / "storyteller", folder, precision="fp16", backends=["cuda"])[0]
