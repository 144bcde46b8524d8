"""Damage anywhere in the weights or the manifest is noticed, and each copy of the weights is hashed only once."""

import json
import os
import shutil

import pytest

import treespec
from checkpoints import edit_json
from commands import run_treespec, succeeded
from treespec import TreespecError
from treespec.bundle import verification
from treespec.bundle.hashing import sampled_hash
from treespec.bundle.manifest import DRAFT_MODEL, Bundle
from treespec.diagnostics.doctor import check_weights
from treespec.utils.progress import no_progress
from treespec_export.pipeline import export


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch, empty_home):
    monkeypatch.setattr(verification, "_SMALLEST_RECORDED", 0)
    monkeypatch.setattr(verification, "_SMALLEST_REPORTED", 0)


@pytest.fixture
def bundle(drafted_story, tmp_path):
    """A bundle with a draft model."""
    return shutil.copytree(drafted_story("itself").folder, tmp_path / "bundle")


def count_hashes(folder):
    """Load a model, and count the weights files that were hashed to their ends."""
    reports = []
    treespec.load(folder, backend="cpu", progress=lambda *report: reports.append(report)).close()
    return sum(stage == "Checking the weights" and done == total for stage, done, total in reports)


def flip_a_byte(path):
    """Change one byte, and restore the modification time as `cp -p` would."""
    before, content = path.stat(), bytearray(path.read_bytes())
    content[10_000] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def blind_samples(monkeypatch, bundle):
    """Make the samples miss all damage. They cover the whole of so small a file, but little of a real one."""
    intact = sampled_hash(bundle / "weights.bin")
    monkeypatch.setattr("treespec.bundle.manifest.sampled_hash", lambda path: intact)


def test_each_copy_is_hashed_once(bundle, tmp_path):
    assert [count_hashes(bundle), count_hashes(bundle)] == [2, 0]
    copy = shutil.copytree(bundle, tmp_path / "copy")
    assert [count_hashes(copy), count_hashes(copy), count_hashes(bundle.rename(tmp_path / "moved"))] == [2, 0, 0]


def test_a_fresh_export_is_not_hashed_again(data, tmp_path):
    for _ in range(2):  # the second replaces the first
        export(data / "storyteller", tmp_path / "out", drafter=data / "storyteller", backends=["cpu"], warm_prompts=0)
        assert count_hashes(tmp_path / "out") == 0


def test_a_home_that_cannot_be_written_costs_only_the_hashing(bundle, empty_home):
    shutil.rmtree(empty_home, ignore_errors=True)
    empty_home.write_text("a file in the way")
    assert [count_hashes(bundle), count_hashes(bundle)] == [2, 2]


def test_a_damaged_record_is_replaced(bundle, empty_home):
    Bundle.open(bundle)
    for record in empty_home.glob("verified/*"):
        edit_json(record, copies=[{"inode": None}])
    assert [count_hashes(bundle), count_hashes(bundle)] == [2, 0]


@pytest.mark.skipif(os.name == "nt", reason="Windows has no time of change that a program cannot set")
@pytest.mark.parametrize("inner", ["", DRAFT_MODEL])
def test_damage_between_the_samples_is_noticed_even_after_an_earlier_load(bundle, blind_samples, inner):
    Bundle.open(bundle)
    flip_a_byte(bundle / inner / "weights.bin")
    with pytest.raises(TreespecError, match=rf"{inner} is damaged: weights\.bin is not the file that was exported"):
        treespec.load(bundle)


def test_doctor_notices_damage_that_left_no_trace_and_so_do_later_loads(bundle, blind_samples):
    weights = bundle / DRAFT_MODEL / "weights.bin"
    expected = Bundle.open(weights.parent).manifest.files["weights.bin"]
    flip_a_byte(weights)
    verification.record_verdict(verification.FileStamp.at(weights), expected, matches=True)  # as if the disk did it
    opened = Bundle.open(bundle)
    with pytest.raises(TreespecError, match="damaged"):
        list(check_weights([(opened, 64), (opened.open_draft_model(), 64)], no_progress))
    with pytest.raises(TreespecError, match="damaged"):
        Bundle.open(bundle)


def test_doctor_shows_the_profile_that_earlier_runs_used(story_bundle):
    with treespec.load(story_bundle, backend="cpu", threads=3, context=16) as model:
        model.generate("Hi", max_tokens=3)
    same, other = (succeeded(run_treespec("doctor", story_bundle, "--context", 16, "--threads", n)) for n in (3, 1))
    same, other = " ".join(same.split()), " ".join(other.split())
    assert "Profile in use: cpu: measured" in same and "Weights: match their hash" in same
    assert "Profile in use: cpu: none yet" in other and "Profile with --threads 3: cpu: measured" in other


@pytest.mark.parametrize("is_first_release", [False, True])
def test_any_changed_offset_or_encoding_is_noticed(data, drafted_story, tmp_path, is_first_release):
    original = data / "format-1" / "drafted-bundle" if is_first_release else drafted_story("domino").folder
    path = shutil.copytree(original, tmp_path / "bundle") / "manifest.json"
    tensors = json.loads(path.read_text())["tensors"]
    for name, stored in tensors.items():
        encoding = {"int4": "int8", "int8": "int4", "fp16": "fp32", "fp32": "fp16"}[stored["encoding"]]
        for change in ({"offset": stored["offset"] + 64}, {"encoding": encoding}):
            edit_json(path, tensors=tensors | {name: stored | change})
            with pytest.raises(TreespecError, match=r"manifest\.json is damaged"):
                Bundle.open(path.parent)


@pytest.mark.parametrize("change", [{"embedding_scale": 2.0}, {"max_context": 9999}, {"drop": ["draft_model"]}])
def test_a_plausible_value_that_was_not_exported_is_noticed(bundle, change):
    edit_json(bundle / "manifest.json", **change)
    with pytest.raises(TreespecError, match="does not match its checksum"):
        Bundle.open(bundle)


def test_a_manifest_that_a_tool_has_written_again_still_opens(bundle, caplog):
    def as_javascript(number):
        return int(float(number)) if float(number).is_integer() else float(number)

    path, before = bundle / "manifest.json", Bundle.open(bundle).manifest
    path.write_text(json.dumps(json.loads(path.read_text(), parse_float=as_javascript), sort_keys=True), "utf-16")
    assert (Bundle.open(bundle).manifest, caplog.messages) == (before, [])


def test_an_edited_setting_applies_with_a_notice_until_its_checksum_is_removed(bundle, caplog):
    path = bundle / "manifest.json"
    edit_json(path, default_context=40)
    with treespec.load(bundle) as model:
        assert model.context == 40
    checksums = json.loads(path.read_text())["checksums"]
    del checksums["default_context"]
    edit_json(path, checksums=checksums)
    Bundle.open(bundle)
    assert caplog.text.count("the value of 'default_context' is not the one that was exported") == 1
