import json
import shutil
import time
from dataclasses import replace
from pathlib import Path

import pytest

import treespec
from checkpoints import edit_json
from commands import run_treespec
from scripted import PROFILE_KEY, ScriptedBackend, peak
from treespec.profiling import measure
from treespec.profiling import profile as latency
from treespec.profiling.profile import Profile, find_profile
from treespec.utils.progress import no_progress

SHIPPED = Path(__file__).parents[3] / "profiles"
PROFILE = Profile(PROFILE_KEY, "measured", "test", "test", [1, 4, 8], [0, 1000], [[10, 16, 32], [20, 26, 50]])


def test_a_table_is_interpolated_and_extended():
    assert 1000 * PROFILE.seconds(0)[[0, 1, 3, 5, 11]] == pytest.approx([10, 12, 16, 24, 48])
    assert 1000 * PROFILE.seconds(500)[[0, 7]] == pytest.approx([15, 41])
    assert 1000 * PROFILE.seconds(3000)[[0, 7]] == pytest.approx([40, 86])


def test_the_users_measurement_comes_first_and_an_estimate_last(tmp_path, monkeypatch):
    user, shipped = tmp_path / "user", tmp_path / "shipped"
    monkeypatch.setattr(latency, "_shipped_folders", lambda: [shipped])
    replace(PROFILE, setup=replace(PROFILE_KEY, threads=9)).save(user)
    assert find_profile(PROFILE_KEY, 1000, user) is None
    for profile, folder in [
        (replace(PROFILE, origin="estimated"), user),
        (replace(PROFILE, model="shipped"), shipped),
        (replace(PROFILE, model="user's"), user),
    ]:
        profile.save(folder)
        assert find_profile(PROFILE_KEY, 1000, user) == profile


@pytest.mark.parametrize(
    "change",
    [
        {"rows": [2, 4, 8]},
        {"contexts": [5, 5]},
        {"milliseconds": [[1, 2, 3]]},
        {"milliseconds": [[1, 0, 3]] * 2},
        {"setup": 1},
        {"format": "x"},
    ],
)
def test_a_damaged_profile_is_skipped_with_a_notice_and_can_be_replaced(tmp_path, caplog, change):
    path = PROFILE.save(tmp_path)
    edit_json(path, **change)
    assert find_profile(PROFILE_KEY, 1000, tmp_path) is None
    assert path.name in caplog.text
    assert PROFILE.save(tmp_path) == path
    assert find_profile(PROFILE_KEY, 1000, tmp_path) == PROFILE


def test_a_table_from_a_small_cache_does_not_serve_a_large_one(tmp_path):
    small = replace(PROFILE, contexts=[0, 56])
    small.save(tmp_path)
    assert [find_profile(PROFILE_KEY, capacity, tmp_path) for capacity in (64, 65)] == [small, None]


def test_a_later_releases_profile_is_left_alone(tmp_path):
    path = PROFILE.save(tmp_path)
    edit_json(path, format_version=2)
    PROFILE.save(tmp_path)
    assert json.loads(path.read_text())["format_version"] == 2
    assert find_profile(PROFILE_KEY, 1000, tmp_path) == PROFILE


def test_every_shipped_profile_is_installed_and_found(tmp_path):
    paths = list(SHIPPED.glob("*.json"))
    assert paths
    for path in paths:
        profile = Profile.read(path)
        assert path.name == profile.setup.file_name()
        assert find_profile(profile.setup, 8192, tmp_path).milliseconds == profile.milliseconds


def timed_backend(monkeypatch, slowness):
    backend = ScriptedBackend(lambda text: peak(0, 2), capacity=1100)
    backend.milliseconds = lambda rows: slowness * (8 + 2 * rows + backend.context / 100)
    monkeypatch.setattr(time, "perf_counter", backend.clock)
    return backend


def test_measuring_recovers_the_devices_costs(monkeypatch):
    backend = timed_backend(monkeypatch, 1)
    profile = measure.measure_profile(backend, PROFILE_KEY, "test", no_progress)
    assert (profile.rows[-1], profile.contexts) == (128, [0, 256, 512, 972])
    assert 1000 * profile.seconds(700)[[0, 9, 127]] == pytest.approx([17, 35, 271])


@pytest.mark.parametrize("slowness", [0.1, 1, 5, 20])
def test_a_quick_profile_takes_a_few_seconds_on_any_device(monkeypatch, slowness):
    backend = timed_backend(monkeypatch, slowness)
    profile = measure.measure_quick_profile(backend, PROFILE_KEY, "test", no_progress)
    assert backend.clock.now < 5
    assert 1000 * profile.seconds(500)[7] == pytest.approx(29 * slowness, rel=0.01)


def measures(bundle, context=None, **options):
    stages = []
    with treespec.load(bundle, context=context, progress=lambda stage, done, total: stages.append(stage)) as model:
        model.generate("Hi", max_tokens=5, **options)
    return "Measuring latency" in stages


def test_the_first_run_that_needs_a_profile_measures_and_saves_one(story_bundle, empty_home):
    assert not measures(story_bundle, budget=3)
    assert [measures(story_bundle, context) for context in (32, 32, 512, 512, 32)] == [True, False, True, False, False]
    assert len(list((empty_home / "profiles").iterdir())) == 1


def test_a_home_that_cannot_be_written_does_not_stop_a_run(story_bundle, empty_home, caplog):
    empty_home.write_text("a file in the way")
    assert measures(story_bundle)
    assert "measure again" in caplog.text


def test_a_home_that_cannot_be_written_does_not_lose_a_requested_measurement(story_bundle, empty_home, tmp_path):
    empty_home.write_text("a file in the way")
    arguments = ["profile", story_bundle, "--quick", "--context", 16, "--json"]
    written, printed = run_treespec(*arguments, "-o", tmp_path / "mine.json"), run_treespec(*arguments)
    assert (written.returncode, printed.returncode) == (0, 1)
    assert written.stdout == (tmp_path / "mine.json").read_text()
    for result in (written, printed):
        assert json.loads(result.stdout)["requested"] and "Later runs will not use" in result.stderr


def test_a_padded_table_costs_each_size_as_the_next_bucket():
    assert 1000 * replace(PROFILE, padded=True).seconds(0)[:10] == pytest.approx(
        [10, 16, 16, 16, 32, 32, 32, 32, 36, 40]
    )


def test_a_backend_with_buckets_is_measured_at_those(monkeypatch):
    backend = timed_backend(monkeypatch, 0.1)
    backend.buckets = (1, 4, 32, 128)
    for measuring in (measure.measure_profile, measure.measure_quick_profile):
        profile = measuring(backend, PROFILE_KEY, "test", no_progress)
        assert (profile.rows, profile.padded) == ([1, 4, 32, 128], True)


def test_the_first_releases_profiles_still_open_under_the_same_name(data, tmp_path):
    path = Path(shutil.copy(data / "format-1" / "profile.json", tmp_path))
    profile = Profile.read(path)
    assert profile.setup.file_name() == "amd-epyc-1t-int8-4x64-9772df5f.json"
    edit_json(path, origin="estimated", roofline={"gigabytes_per_second": 1008, "teraflops": 165})
    assert Profile.read(path) == replace(profile, origin="estimated")
