"""Which backend `auto` takes once the user has timed them, and what a user is told. All on the simulated device."""

import json
import re
import shlex
import shutil
from dataclasses import replace

import pytest

import treespec
from checkpoints import edit_json, quick_export
from commands import run_export, run_treespec, succeeded
from gpu_models import wide_checkpoint
from treespec.backends.nvidia.startup import memory
from treespec.backends.nvidia.startup.gpu_info import find_gpu
from treespec.backends.nvidia.startup.support import GpuSupport, refusal, survey_machine
from treespec.bundle.manifest import Bundle
from treespec.core.options import GPU_BACKENDS
from treespec.engine.backend_selection import Plan, gpu_profile_key
from treespec.engine.models import open_models
from treespec.errors import BackendError, ResourceError
from treespec.profiling.profile import Profile
from treespec.profiling.ranking import Ranking
from treespec.utils.progress import no_progress

RTX_ONLY = {"tensorrt-rtx": "1.7.1"}


@pytest.fixture(scope="module")
def int4_bundle(tmp_path_factory):
    return quick_export(wide_checkpoint(tmp_path_factory.mktemp("choice") / "model"), "int4", backends=["cuda"])


def backend_of(folder, **settings):
    with treespec.load(folder, **{"context": 8} | settings) as model:
        return model.backend


def timed(bundle, backend, one_token, many_tokens, requested=True):
    setup = gpu_profile_key(backend, bundle.manifest, 8, find_gpu())
    return Profile(
        setup, "measured", "quick", "", [1, 32], [0, 1024], [[one_token, many_tokens]] * 2, requested=requested
    )


def test_backends_are_compared_on_a_pass_that_every_table_covers(simulate, gpu_story_bundle):
    simulate()
    wide, narrow = timed(gpu_story_bundle, "cuda", 2, 3), timed(gpu_story_bundle, "tensorrt", 1, 9)
    assert Ranking.of([narrow, wide]) == Ranking(32, 1024, {"cuda": pytest.approx(3), "tensorrt": pytest.approx(9)})
    assert Ranking.of([narrow, wide]).fastest == "cuda"
    short = Ranking.of([wide, replace(narrow, rows=[1, 4], contexts=[0, 60], milliseconds=[[1, 1.5]] * 2)])
    assert (short.batch_size, short.context, short.fastest) == (4, 60, "tensorrt")


def test_auto_and_doctor_take_the_fastest_only_by_profiles_that_were_asked_for(
    simulate, gpu_story_bundle, empty_home, caplog
):
    def first_choice():
        gpu_support = survey_machine()
        return Plan.of(gpu_support, gpu_support.usable, [(gpu_story_bundle, 8)]).candidates[0]

    simulate()
    timed(gpu_story_bundle, "cuda", 2, 3).save(empty_home / "profiles")
    assert first_choice() == "tensorrt"  # one figure is no comparison
    timed(gpu_story_bundle, "tensorrt-rtx", 1, 9, requested=False).save(empty_home / "profiles")
    assert first_choice() == "tensorrt"
    timed(gpu_story_bundle, "tensorrt-rtx", 1, 9).save(empty_home / "profiles")
    assert backend_of(gpu_story_bundle.folder) == "cuda"
    why = (
        "It is the fastest by `treespec profile`: a pass of 32 tokens after 1024 cached ones takes "
        "3.00 ms with cuda, 9.00 ms with tensorrt-rtx. Run it again to time tensorrt too."
    )
    assert f"with cuda. {why}" in caplog.text
    assert f" cuda. {why}" in succeeded(run_treespec("doctor", gpu_story_bundle.folder, "--context", 8))


def test_profile_times_each_backend_and_one_that_fails_costs_a_notice(simulate, gpu_story_bundle, empty_home, tmp_path):
    simulate(faults={"tensorrt": "no build"})
    arguments = [gpu_story_bundle.folder, "--context", 8]
    result = run_treespec("profile", *arguments, "--quick", "--json", "-o", tmp_path / "fastest.json")
    saved = list(map(Profile.read, empty_home.glob("profiles/*.json")))
    assert sorted(profile.setup.backend for profile in saved) == ["cuda", "tensorrt-rtx"]
    fastest = min(saved, key=lambda profile: profile.milliseconds[-1][-1])
    assert json.loads(succeeded(result)) == json.loads(fastest.to_json())
    assert Profile.read(tmp_path / "fastest.json") == fastest
    assert f"{fastest.setup.backend} is the fastest" in result.stderr
    assert re.search("Skipped tensorrt: .*Could not find any implementation", result.stderr)
    assert backend_of(gpu_story_bundle.folder) == fastest.setup.backend
    report = succeeded(run_treespec("doctor", *arguments))
    assert re.search(rf"Skipped tensorrt: .*tries again.*Backend in use: +{fastest.setup.backend}\. ", report, re.S)


@pytest.mark.parametrize(
    ("machine", "remedy"),
    [
        ({"capability": 61}, "It takes a GTX 16"),
        ({"cuda": 12080}, "Update it to R580"),
        ({"memory": 10**8}, "use a smaller model"),
        ({"memory": 10**8, "packages": RTX_ONLY}, "use a smaller model"),
    ],
)
def test_a_gpu_that_is_too_old_or_too_small_gets_one_remedy(simulate, int4_bundle, caplog, machine, remedy):
    simulate(**machine)
    assert backend_of(int4_bundle.folder) == "cpu"
    (notice,) = caplog.messages
    assert (notice.count("Skipped"), notice.count(remedy)) == (1, 1)


def test_a_failing_gpu_gets_one_remedy(simulate, int4_bundle, empty_home, monkeypatch, caplog):
    def prepare(backend, *_):
        raise BackendError(f"The {backend} backend failed: the card is lost. Run `treespec doctor`.")

    simulate()
    monkeypatch.setattr("treespec.backends.nvidia.startup.check.PreparedBackend.prepare", prepare)
    for _ in range(2):  # as it happens, and as it is remembered
        assert backend_of(int4_bundle.folder) == "cpu"
        assert f"Skipped {', '.join(GPU_BACKENDS)}: " in caplog.messages[-1]
        assert caplog.messages[-1].count("the card is lost") == 1


def as_first_release(folder):
    """Take from a bundle's manifest what the first release did not write."""
    gpu = json.loads((folder / "manifest.json").read_text())["gpu"]
    del gpu["caches"]["cuda-native"], gpu["int8_rounding"]
    later_keys = ["exporter_revision", "hub_commits", "checksums"]
    edit_json(folder / "manifest.json", layers=None, requires=[], gpu=gpu, drop=later_keys)
    return folder


def test_on_turing_each_refusal_names_a_remedy_that_works(simulate, int4_bundle, gpu_story_bundle, tmp_path):
    old = Bundle.open(as_first_release(shutil.copytree(int4_bundle.folder, tmp_path / "old")))
    in_fp16, in_fp32 = gpu_story_bundle.manifest, replace(gpu_story_bundle.manifest, precision="fp32")
    simulate(capability=75, packages=RTX_ONLY)
    assert refusal("tensorrt-rtx", in_fp16, 75) is None
    assert refusal("cuda-native", in_fp16, 75).endswith("Use the tensorrt-rtx backend.")
    assert refusal("tensorrt-rtx", int4_bundle.manifest, 75).endswith("no int4. Use the cuda-native backend.")
    for manifest in (old.manifest, in_fp32):
        assert 'Use the cuda backend. Run pip install ".[cuda]"' in refusal("tensorrt-rtx", manifest, 75)
    simulate(capability=75, packages=RTX_ONLY | {"nvidia-cublas": "13.0"})
    assert backend_of(old.folder) == "cuda"


@pytest.mark.parametrize("size", [250e6, 400e6])
def test_a_gpu_that_is_nearly_full_after_loading_is_warned_of(simulate, gpu_story_bundle, monkeypatch, caplog, size):
    simulate(memory=int(size))
    monkeypatch.setattr(memory, "OVERHEAD", 0)  # an estimate that is too low
    assert backend_of(gpu_story_bundle.folder, backend="cuda") == "cuda"
    assert bool(re.search(r"only 2\d\d MB of video memory left.*smaller --context", caplog.text)) == (size < 300e6)


def test_a_first_release_bundle_is_told_once_what_a_new_export_gains(simulate, int4_bundle, tmp_path, caplog):
    simulate(packages=RTX_ONLY)
    open_models(int4_bundle.folder, None, no_progress, for_gpu=True)
    folder = as_first_release(shutil.copytree(int4_bundle.folder, tmp_path / "old bundle"))
    assert backend_of(folder, backend="cpu") == "cpu"
    assert "first release" not in caplog.text
    assert backend_of(folder) == "tensorrt-rtx"
    assert (caplog.text.count("first release"), "Skipped cuda-native" in caplog.text) == (1, False)
    assert f'builds no engine. To replace it, run: treespec-export model -o "{folder}" --backend' in caplog.text


def test_a_cached_first_release_bundle_that_cannot_be_updated_is_replaced_by_the_advised_command(
    simulate, int4_bundle, empty_home, monkeypatch, caplog
):
    exports = []

    def export(destination, *_, replaces=None):
        if replaces:
            raise ResourceError("The disk is full.")
        exports.append(as_first_release(shutil.copytree(int4_bundle.folder, destination)))

    simulate(packages={})
    monkeypatch.setattr("treespec.bundle.resolve._run_exporter", export)
    for _ in range(2):
        open_models(int4_bundle.folder.with_name("model"), None, no_progress, for_gpu=True)
    (cached,) = exports
    program, *arguments = shlex.split(caplog.messages[-1].partition("run: ")[2])
    succeeded(run_export(*arguments, "--warm-prompts", 0))
    assert (program, "cuda-native" in Bundle.open(cached).manifest.gpu.caches) == ("treespec-export", True)


def test_the_notice_mentions_a_neural_drafter_only_if_there_is_one(story_bundle, drafted_story, caplog):
    caplog.set_level("INFO", "treespec")
    for folder in (story_bundle, drafted_story("dflash").folder):
        backend_of(folder, backend="cpu")
    assert [message for message in caplog.messages if "runs on" in message] == [
        "The model runs on the CPU.",
        "The model runs on the CPU, and so does its neural drafter.",
    ]


@pytest.mark.parametrize(("has_driver", "why"), [(False, "There is no NVIDIA driver."), (True, "No device.")])
def test_without_a_gpu_no_backend_is_listed_as_skipped(story_bundle, monkeypatch, caplog, has_driver, why):
    support = GpuSupport(None, dict.fromkeys(GPU_BACKENDS, "No device."), True, "No device.", has_driver)
    monkeypatch.setattr("treespec.engine.backend_selection.survey_machine", lambda: support)
    assert backend_of(story_bundle) == "cpu"
    assert caplog.messages == [f"The model runs on the CPU. {why}"]
