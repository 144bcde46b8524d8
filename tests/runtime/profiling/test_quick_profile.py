"""The first run's profile, on scripted devices with a fake clock and seeded load."""

import random
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from scripted import PROFILE_KEY, ScriptedBackend
from treespec.core.layers import AttentionSpec, LayerSpec, RopeSpec
from treespec.profiling.profile import Profile, find_profile
from treespec.profiling.quick import measure_quick_profile
from treespec.profiling.source import ProfileSource
from treespec.utils.progress import no_progress

# Real measurements, which owe nothing to the fitted formula.
TABLES = {
    "135M": [[3.3, 3.3, 3.3, 3.5, 5.1, 9.1, 35.9], [3.7, 3.7, 4.2, 5.6, 8.7, 16.0, 63.9]],
    "360M": [[7.2, 7.4, 7.7, 8.6, 11.5, 21.2, 79.8], [8.3, 8.3, 9.0, 11.0, 19.3, 33.5, 128.7]],
    "1.7B": [[22.7, 24.1, 24.1, 27.6, 45.9, 90.8, 353.8], [27.0, 27.5, 27.5, 33.1, 58.7, 113.8, 423.9]],
}
TABLES["1.7B, slowed"] = (8 * np.array(TABLES["1.7B"])).tolist()
# For each pass: the factor by which it is slowed, and the share of that time for which its thread runs.
LOADS = {
    "quiet": lambda generator: (generator.uniform(1, 1.05), 1),
    "stalls": lambda generator: (generator.uniform(2, 6) if generator.random() < 0.1 else 1, 1),
    "steady": lambda generator: (2, 0.5),
    "erratic": lambda generator: (generator.uniform(1, 3), 1),
}


def table_of(milliseconds):
    return Profile(PROFILE_KEY, "measured", "test", "test", [1, 2, 4, 8, 16, 32, 128], [0, 1024], milliseconds)


class Device(ScriptedBackend):
    def __init__(self, monkeypatch, truth, load="quiet", seed=0):
        super().__init__(None, capacity=2048)
        self.truth, self.load, self.generator = truth, load, random.Random(seed)
        self.cpu_s, self.sizes = 0.0, []
        monkeypatch.setattr(time, "perf_counter", self.clock)
        monkeypatch.setattr(time, "process_time", lambda: self.cpu_s)

    def forward(self, batch, cache):
        size, (factor, share) = len(batch.tokens), LOADS[self.load](self.generator)
        seconds = factor * self.truth.seconds(len(cache.tokens))[size - 1]
        if self.buckets and size not in self.sizes:  # the capture of a CUDA graph
            seconds += 0.2
        self.clock.now, self.cpu_s = self.clock.now + seconds, self.cpu_s + share * seconds
        self.sizes.append(size)

    def measure(self):
        return measure_quick_profile(self, PROFILE_KEY, "test", no_progress)


def share_of_best_speed(profile, truth):
    """How fast the trees are that `profile` chooses, for drafts of several qualities, against those of `truth`."""
    shares = []
    for context in (100, 2000):
        for decay in (0.5, 0.8, 1.2):
            tokens = np.cumsum(np.arange(1, 129) ** -decay)
            speeds = tokens / truth.seconds(context)
            shares.append(speeds[np.argmax(tokens / profile.seconds(context))] / speeds.max())
    return np.mean(shares)


@pytest.mark.parametrize(("load", "least"), [("quiet", 0.97), ("steady", 0.95), ("stalls", 0.95), ("erratic", 0.92)])
@pytest.mark.parametrize("name", TABLES)
def test_its_trees_are_nearly_as_fast_as_those_of_the_true_table(monkeypatch, name, load, least):
    truth = table_of(TABLES[name])
    profiles = [Device(monkeypatch, truth, load, seed).measure() for seed in range(8)]
    assert np.mean([share_of_best_speed(profile, truth) for profile in profiles]) >= least
    for profile in profiles:
        assert all((np.diff(profile.milliseconds, axis=axis) >= 0).all() for axis in (0, 1))


@pytest.mark.parametrize("name", TABLES)
def test_it_takes_about_a_second_or_else_seven_passes_and_holds_for_sizes_that_it_did_not_time(monkeypatch, name):
    device = Device(monkeypatch, truth := table_of(TABLES[name]))
    profile = device.measure()
    assert device.clock.now < 1.2 or len(device.sizes) == 7
    assert max(device.sizes) <= 32
    assert profile.seconds(500) == pytest.approx(truth.seconds(500), rel=0.15)


def test_it_stops_as_soon_as_its_timings_agree(monkeypatch):
    passes = {}
    for load in ("quiet", "erratic"):
        (device := Device(monkeypatch, table_of(TABLES["135M"]), load)).measure()
        passes[load] = device.sizes.count(32)  # once for each context in a sweep
    assert passes == {"quiet": 4, "erratic": 10}


def test_a_step_that_no_roofline_has_is_kept_on_a_quiet_machine(monkeypatch):
    truth = table_of([[2, 6, 6, 6, 7, 12, 48]] * 2)
    assert Device(monkeypatch, truth).measure().seconds(0)[:32] == pytest.approx(truth.seconds(0)[:32], rel=0.1)


def test_a_gpus_table_is_not_fitted_and_leaves_out_graph_captures(monkeypatch):
    device = Device(monkeypatch, truth := table_of([[4, 4, 4, 4.1, 7, 7.1, 12], [5, 5, 5, 5.2, 8, 8.5, 15]]))
    device.buckets = truth.rows
    profile = device.measure()
    assert (profile.rows, profile.under_load) == (truth.rows, 0)
    assert np.array(profile.milliseconds) == pytest.approx(np.array(truth.milliseconds), rel=0.05)


@pytest.mark.parametrize(("load", "is_busy"), [("quiet", False), ("steady", True), ("erratic", True)])
def test_load_is_noticed(monkeypatch, load, is_busy):
    assert Device(monkeypatch, table_of(TABLES["135M"]), load).measure().under_load == is_busy


def start_at(monkeypatch, seconds, load, progress=no_progress, name="135M"):
    """Start a run at a Unix time. Return its profile, and whether it measured."""
    monkeypatch.setattr(time, "time", lambda: seconds)
    device = Device(monkeypatch, table_of(TABLES[name]), load)
    return ProfileSource(device, PROFILE_KEY, "test")(progress), bool(device.sizes)


def test_a_profile_taken_under_load_serves_for_now_and_is_replaced_later(monkeypatch, empty_home):
    runs = [start_at(monkeypatch, *run) for run in [(0, "steady"), (60, "quiet"), (600, "quiet"), (10**9, "steady")]]
    assert [has_measured for _, has_measured in runs] == [True, False, True, False]
    assert [1000 * profile.seconds(0)[0] for profile, _ in runs] == pytest.approx([6.6, 6.6, 3.3, 3.3], rel=0.05)


def test_a_machine_that_is_always_busy_seldom_measures_and_keeps_the_faster_table(monkeypatch, empty_home):
    start_at(monkeypatch, 0, "steady")
    runs = [start_at(monkeypatch, seconds, "steady", name="360M") for seconds in range(600, 86400, 600)]
    assert sum(has_measured for _, has_measured in runs) == 3
    assert 1000 * runs[-1][0].seconds(0)[0] == pytest.approx(6.6, rel=0.05)


@pytest.mark.parametrize("requested", [False, True])
def test_an_earlier_releases_quick_profile_is_measured_again_once(monkeypatch, empty_home, data, requested):
    old = Profile.read(data / "format-1" / "profile.json")
    replace(old, setup=PROFILE_KEY, contexts=[0, 1024], requested=requested).save(empty_home / "profiles")
    assert [start_at(monkeypatch, 0, "quiet")[1] for _ in range(2)] == [not requested, False]


def test_a_shipped_profile_comes_before_an_expired_one(tmp_path):
    shipped = Profile.read(next((Path(__file__).parents[3] / "profiles").glob("*.json")))
    replace(shipped, model="mine", requested=False, under_load=1, expires=1).save(tmp_path)
    assert find_profile(shipped.setup, 2048, tmp_path).model == shipped.model


def test_nothing_is_measured_for_a_run_that_can_do_without(monkeypatch, empty_home):
    assert start_at(monkeypatch, 0, "quiet", progress=None) == (None, False)
    profile, _ = start_at(monkeypatch, 0, "quiet")
    assert start_at(monkeypatch, 0, "quiet", progress=None) == (profile, False)


@pytest.mark.parametrize(("window", "growth"), [(512, 3072 / 1536), (2048, 4096 / 2048), (3072, 5120 / 2048)])
def test_beyond_its_window_a_sliding_layer_adds_no_cost(monkeypatch, empty_home, window, growth):
    full = AttentionSpec(4, 2, 64, RopeSpec((), 1), 0, 1, 0, False, True)
    layers = [LayerSpec(each, None, None, False, 1e-6) for each in (full, replace(full, window=window))]
    device = Device(monkeypatch, table_of(TABLES["135M"]), "quiet")
    device.capacity = 8192
    stored = ProfileSource(device, PROFILE_KEY, "test")(no_progress)
    profile = ProfileSource(device, PROFILE_KEY, "test", layers)(None)
    assert profile.seconds(1024) == pytest.approx(stored.seconds(1024))
    # `growth` is the slots that both layers add from 1,024 to 4,096 tokens, divided by those that they add before.
    before = stored.seconds(1024) - stored.seconds(0)
    assert before.min() > 0 and profile.seconds(4096) - profile.seconds(1024) == pytest.approx(growth * before)
