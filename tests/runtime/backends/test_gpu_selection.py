"""Engines that go stale, the check on first use, falling back, and `treespec doctor`. All on the simulated device."""

import json
import re
import shutil
import sys
from dataclasses import replace

import pytest

import treespec
from checkpoints import edit_json, quick_export
from commands import assert_one_error, run_treespec, succeeded
from gpu_models import wide_checkpoint, without_own_kernels
from treespec import TreespecError
from treespec.backends.nvidia.startup import support
from treespec.backends.nvidia.startup.check import check, tolerance_for
from treespec.backends.nvidia.startup.engines import EngineKey, find_engine_problem, provide_engine
from treespec.backends.nvidia.startup.gpu_info import GpuInfo, find_gpu
from treespec.backends.nvidia.startup.memory import describe_memory_shortage
from treespec.backends.nvidia.startup.prepared import PreparedBackend
from treespec.bundle.manifest import Bundle
from treespec.profiling.profile import Profile
from treespec.utils.progress import no_progress
from treespec_export.pipeline import export

RTX_ONLY = {"tensorrt-rtx": "1.7.1"}


def load(source, **settings):
    """The backend that it came to, and the stages on the way."""
    stages = []
    with treespec.load(source, progress=lambda stage, *_: stages.append(stage), **settings) as model:
        return model.backend, [stage.split()[0] for stage in dict.fromkeys(stages) if stage != "Loading"]


def test_an_engine_is_built_and_checked_once_for_each_context_and_driver(
    simulate, gpu_story_bundle, empty_home, caplog
):
    folder, before = gpu_story_bundle.folder, sorted(gpu_story_bundle.folder.iterdir())
    simulate(packages=RTX_ONLY)
    assert load(folder) == ("tensorrt-rtx", ["Building", "Checking"])
    assert "model runs on the Simulated GPU with tensorrt-rtx." in caplog.text
    assert load(folder, context=500) == ("tensorrt-rtx", [])
    assert load(folder, context=20) == ("tensorrt-rtx", ["Building", "Checking"])
    simulate(packages=RTX_ONLY, cuda=13010)
    assert load(folder, context=20) == ("tensorrt-rtx", ["Checking"])
    assert sorted(folder.iterdir()) == before


def test_a_stale_or_damaged_engine_is_noticed_and_rebuilt(simulate, tmp_path, empty_home, caplog):
    simulate()
    with without_own_kernels():  # so that the engines hold the weights
        bundle = quick_export(wide_checkpoint(tmp_path / "model"), "int4", backends=["auto"])
        other = quick_export(wide_checkpoint(tmp_path / "other", rms_norm_eps=1e-3), "int8", "other-bundle", ["cuda"])
    assert sorted(path.name for path in bundle.folder.glob("*.engine")) == ["tensorrt-rtx.engine", "tensorrt.engine"]
    engine, gpu = bundle.folder / "tensorrt.engine", find_gpu()
    key = EngineKey.of("tensorrt", bundle, 512, gpu)
    assert provide_engine(key, bundle, no_progress) == engine

    others = EngineKey.of("tensorrt", other, 512, gpu)
    for changed, cause in [
        (EngineKey.of("tensorrt", bundle, 300, gpu), "another context"),
        (EngineKey.of("tensorrt", bundle, 512, replace(gpu, name="RTX 4060")), "another GPU"),
        (EngineKey.of("tensorrt", bundle, 512, replace(gpu, capability=120)), "another GPU"),
        (EngineKey.of("tensorrt", bundle, 512, replace(gpu, multiprocessors=30)), "another GPU"),
        (replace(key, graph=others.graph), "another graph"),
        (replace(key, weights=others.weights), "other weights"),
        (replace(key, kernels="edited"), "another release"),
    ]:
        assert cause in find_engine_problem(engine, changed)
    edit_json(engine.with_name("tensorrt.engine.json"), format_version=2)
    assert "another release" in find_engine_problem(engine, key)
    edit_json(engine.with_name("tensorrt.engine.json"), format_version=1)

    engine.write_bytes(engine.read_bytes()[:-1000])
    rebuilt = provide_engine(key, bundle, no_progress)
    assert "tensorrt.engine is damaged, so a new one is built" in caplog.text
    simulate(packages={"tensorrt": "11.5.0"})
    assert load(bundle.folder, backend="tensorrt") == ("tensorrt", ["Building", "Checking"])
    assert "was built for another version of TensorRT" in caplog.text
    assert list(empty_home.glob("engines/*.engine")) == [rebuilt]


@pytest.mark.parametrize(
    ("backend", "fault"),
    [
        ("tensorrt", "wrong mask"),
        ("tensorrt-rtx", "wrong position"),
        ("tensorrt-rtx", "empty graph"),
        ("tensorrt", None),
    ],
)
def test_rounding_is_well_within_the_tolerance_and_a_fault_is_well_outside(simulate, gpu_story_bundle, backend, fault):
    simulate(faults={backend: fault})
    errors = check(PreparedBackend.prepare(backend, gpu_story_bundle, 512, find_gpu(), no_progress), no_progress)
    tolerance = tolerance_for(backend, gpu_story_bundle)
    assert errors.replayed > 3 * tolerance if fault else 0 < errors.replayed < tolerance / 3
    assert (errors.launched < tolerance / 3) == (fault in (None, "empty graph"))


def test_auto_falls_back_to_the_cpu_and_says_why(simulate, gpu_story_bundle, empty_home, stories):
    simulate(faults={"tensorrt": "crash", "tensorrt-rtx": "no build", "cuda": "no libraries"})
    result = run_treespec("run", gpu_story_bundle.folder, stories[0]["prompt"], "--json", "--budget", 3)
    reply = json.loads(succeeded(result))
    assert (reply["backend"], reply["token_ids"]) == ("cpu", stories[0]["greedy_ids"])
    assert re.search(
        r"runs on the CPU.*Skipped tensorrt: Its check ended with status.*"
        r"Skipped tensorrt-rtx: .*Could not find any implementation.*Skipped cuda: .*CUDAExecutionProvider.*\[cuda\]",
        result.stderr,
    )
    assert load(gpu_story_bundle.folder) == ("cpu", [])  # nothing is tried again, until it is asked for by name
    simulate()
    assert load(gpu_story_bundle.folder, backend="cuda") == ("cuda", ["Checking"])
    assert load(gpu_story_bundle.folder) == ("cuda", [])


def test_wrong_logits_keep_a_backend_from_serving_unless_the_user_insists(
    simulate, gpu_story_bundle, empty_home, monkeypatch
):
    simulate(faults={"tensorrt-rtx": "wrong mask"}, packages=RTX_ONLY | {"nvidia-cublas": "13.0"})
    assert load(gpu_story_bundle.folder, context=8)[0] == "cuda"
    monkeypatch.setenv("TREESPEC_GPU_TOLERANCE", "lots")
    with pytest.raises(TreespecError, match="TREESPEC_GPU_TOLERANCE must be a number"):
        load(gpu_story_bundle.folder)
    monkeypatch.setenv("TREESPEC_GPU_TOLERANCE", "inf")
    assert load(gpu_story_bundle.folder, context=8)[0] == "tensorrt-rtx"
    monkeypatch.delenv("TREESPEC_GPU_TOLERANCE")
    with pytest.raises(TreespecError, match=r"tensorrt-rtx backend cannot start.*differ.*TREESPEC_GPU_TOLERANCE"):
        load(gpu_story_bundle.folder, context=8, backend="tensorrt-rtx")


@pytest.mark.parametrize(
    ("machine", "backend", "words"),
    [
        ({"packages": {}}, "tensorrt-rtx", r"tensorrt-rtx is not installed.*\.\[gpu\]"),
        ({"packages": {}}, "cuda", r"nvidia-cublas is not installed.*\.\[cuda\]"),
        ({"packages": {"tensorrt": "10.9.0"}}, "tensorrt", r"10.9.0 is too old.*\.\[tensorrt\]"),
        ({"cuda": 12080}, "cuda", "driver.*R580"),
        ({"capability": 61}, "cuda", "too old for CUDA 13"),
        ({"capability": 90}, "tensorrt-rtx", "does not serve.*cuda-native or cuda backend"),
    ],
)
def test_a_backend_that_the_machine_lacks_is_refused_before_any_export(
    simulate, data, empty_home, machine, backend, words
):
    simulate(**machine)
    with pytest.raises(TreespecError, match=words):
        treespec.load(data / "storyteller", backend=backend)
    assert not empty_home.exists()


def test_without_a_gpu_an_explicit_backend_fails_and_auto_says_what_it_took(story_bundle):
    pytest.importorskip("tensorrt_rtx")
    hidden = {"CUDA_VISIBLE_DEVICES": "-1"}
    for backend in ("tensorrt", "tensorrt-rtx", "cuda"):
        result = run_treespec("run", story_bundle, "Hi", "--backend", backend, env=hidden)
        assert_one_error(result, f"The {backend} backend cannot start", "R580")
    assert "runs on the CPU" in run_treespec("run", story_bundle, "Hi", "--max-tokens", 2, env=hidden).stderr
    report = run_treespec("doctor", story_bundle, env=hidden)
    assert re.search(
        r"GPU: +none found.*tensorrt-rtx: +1\..*cuda: +unusable.*cpu: +usable.*in use: +cpu", succeeded(report), re.S
    )
    self_test = run_treespec("doctor", "--self-test", env=hidden)
    assert (self_test.returncode, "needs a GPU" in self_test.stderr) == (1, True)


@pytest.mark.parametrize("driver", [False, True])
def test_without_the_extra_only_a_machine_with_a_driver_is_told_of_it(story_bundle, monkeypatch, caplog, driver):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    monkeypatch.setattr(support, "has_driver", lambda: driver)
    assert load(story_bundle)[0] == "cpu"
    assert (".[gpu]" in caplog.text) == driver


def test_a_bundle_without_gpu_graphs_is_explained_or_if_cached_exported_again(
    simulate, data, story_bundle, empty_home, tmp_path
):
    simulate(cuda=12080)
    checkpoint = shutil.copytree(data / "storyteller", tmp_path / "model")
    assert load(checkpoint)[0] == "cpu"
    simulate(packages=RTX_ONLY)
    with pytest.raises(TreespecError, match="Export the model again with --backend tensorrt-rtx"):
        load(story_bundle, backend="tensorrt-rtx")
    shutil.rmtree(empty_home / "locks")
    (empty_home / "locks").write_text("a file in the way")
    assert load(checkpoint) == ("cpu", [])
    (empty_home / "locks").unlink()
    backend, stages = load(checkpoint, context=8, backend="tensorrt-rtx")
    assert (backend, stages.count("Building"), "Converting" in stages) == ("tensorrt-rtx", 1, True)
    assert load(checkpoint, context=8, backend="tensorrt-rtx") == ("tensorrt-rtx", [])


def test_a_model_that_will_not_fit_is_told_beforehand_which_context_would(simulate, tmp_path, caplog):
    folder = wide_checkpoint(tmp_path / "model", max_position_embeddings=100_000)
    simulate(memory=620_000_000, packages=RTX_ONLY)
    told_first = []
    export(
        folder, tmp_path / "bundle", context=100_000, warm_prompts=0, progress=lambda *_: told_first.append(caplog.text)
    )
    fitting = int(re.search(r"0.6 GB free. --context (\d+) would fit", told_first[0])[1])
    with pytest.raises(TreespecError, match=f"--context {fitting} would fit"):
        load(tmp_path / "bundle", backend="cuda-native")
    manifest = Bundle.open(tmp_path / "bundle").manifest
    sizes = ("cuda-native", manifest, "fp16")
    assert [bool(describe_memory_shortage(*sizes, context, find_gpu())) for context in (fitting, fitting + 1)] == [
        False,
        True,
    ]
    assert "No context fits" in describe_memory_shortage(*sizes, 2, GpuInfo("small", 86, 10**8, 10**8, "", 13000))


def test_the_first_run_on_a_gpu_measures_its_profile(simulate, gpu_story_bundle, empty_home, tmp_path):
    simulate(packages=RTX_ONLY)
    folder = gpu_story_bundle.folder
    assert re.search(r"in use: +tensorrt-rtx: none yet", succeeded(run_treespec("doctor", folder)))
    with treespec.load(folder) as model:
        model.generate("Hi", max_tokens=3)
        model.generate("Hi", max_tokens=3)
    (measured,) = map(Profile.read, empty_home.glob("profiles/*.json"))
    assert (measured.origin, measured.padded, measured.rows[:2]) == ("measured", True, [1, 4])
    assert re.search(r"in use: +tensorrt-rtx: measured", succeeded(run_treespec("doctor", folder)))
    succeeded(run_treespec("profile", folder, "--quick", "-o", tmp_path))
    assert Profile.read(tmp_path / measured.setup.file_name()).setup == measured.setup


@pytest.mark.parametrize("backend", ["tensorrt", "tensorrt-rtx", "cuda"])
def test_the_gpu_graphs_of_format_version_1_still_pass_their_check(simulate, data, backend):
    simulate()
    assert load(data / "format-1" / "gpu-bundle", backend=backend, context=4)[0] == backend
    if backend == "cuda":
        assert load(data / "format-1" / "drafted-bundle", backend=backend, context=4)[0] == backend


def test_a_jetson_is_known_by_its_memory(simulate):
    simulate(name="Orin", capability=87, memory=int(15.3 * 2**30))
    assert (find_gpu().name, find_gpu().driver) == ("Orin 16 GB", "unknown")


def test_the_self_test_reports_every_kernel_and_backend(gpu_kind, request, gpu_story_bundle):
    if simulated := gpu_kind == "simulated":
        request.getfixturevalue("simulate")(faults={"tensorrt-rtx": "wrong position"})
    result = run_treespec("doctor", "--self-test", gpu_story_bundle.folder)
    assert len(re.findall(r"Kernel .*passed", result.stdout)) == 17, result.stdout + result.stderr
    assert result.returncode == simulated
    if simulated:
        assert re.search(
            r"GPU: +Simulated GPU, compute capability 8.9.*Driver: +580.00, for CUDA 13.0", result.stdout, re.S
        )
        verdicts = re.findall(r"Check of (\S+): +(\w+)", result.stdout)
        assert verdicts == [
            ("cuda-native", "not"),
            ("tensorrt", "passed"),
            ("tensorrt-rtx", "FAILED"),
            ("cuda", "passed"),
        ]


@pytest.mark.parametrize(
    ("version", "is_too_old"), [("10.9.0", True), ("10.15.0rc1", False), ("10rc16", True), ("vendor-build", False)]
)
def test_versions_are_compared_by_their_release_numbers(simulate, version, is_too_old):
    simulate(packages={"tensorrt": version})
    assert bool(support.missing_package("tensorrt")) == is_too_old
