"""A bundle is whole or absent, opens wherever it is moved, and says what is wrong when it is damaged."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx
import pytest

import treespec
from checkpoints import edit_json
from commands import assert_one_error, run_export, succeeded
from treespec import TreespecError
from treespec.bundle.hashing import describe_file
from treespec.bundle.manifest import Bundle
from treespec.profiling.profile import Profile
from treespec_export.pipeline import export

FILES = ["cpu.onnx", "manifest.json", "tokenizer.json", "warm-table.npz", "weights.bin"]
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals or limits")


@pytest.fixture
def bundle(story_bundle, tmp_path):
    return shutil.copytree(story_bundle, tmp_path / "out" / "bundle")


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def assert_tells_stories(bundle, stories):
    with treespec.load(bundle) as model:
        assert model.generate(stories[0]["prompt"], budget=7).token_ids == stories[0]["greedy_ids"]


def test_a_bundle_needs_neither_its_checkpoint_nor_its_place(data, tmp_path, stories):
    checkpoint = shutil.copytree(data / "storyteller", tmp_path / "checkpoint")
    export(checkpoint, tmp_path / "first", precision="fp32")
    shutil.rmtree(checkpoint)
    moved = (tmp_path / "first").rename(tmp_path / "modèle 模型")
    assert_tells_stories(moved, stories)
    assert not any(os.fsencode(tmp_path) in path.read_bytes() for path in moved.iterdir())
    weights = onnx.load(moved / "cpu.onnx", load_external_data=False).graph.initializer
    assert {onnx.external_data_helper.ExternalDataInfo(tensor).location for tensor in weights} == {"weights.bin"}


def test_what_format_version_1_stored_still_opens(data, stories):
    assert_tells_stories(data / "format-1" / "bundle", stories)
    with treespec.load(data / "format-1" / "drafted-bundle") as model:
        reply = model.generate(stories[0]["prompt"], tree="dartree", max_tokens=10)
    assert (reply.token_ids, reply.accepted) == (stories[0]["greedy_ids"][:10], [9])
    profile = Profile.read(data / "format-1" / "profile.json")
    assert profile.seconds(0)[0] == pytest.approx(profile.milliseconds[0][0] / 1000)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("damage", ["missing", "truncated", "foreign"])
def test_a_damaged_file_is_named(bundle, name, damage):
    content = (bundle / name).read_bytes()
    (bundle / name).unlink()
    if damage != "missing":
        (bundle / name).write_bytes(content[:-100] if damage == "truncated" else b'{"name": "a web app"}')
    with pytest.raises(TreespecError, match=name):
        treespec.load(bundle)


def test_weights_that_were_only_partly_copied_are_noticed(bundle):
    weights = bytearray((bundle / "weights.bin").read_bytes())
    weights[400_000:420_000] = bytes(20_000)
    (bundle / "weights.bin").write_bytes(weights)
    with pytest.raises(TreespecError, match=r"weights\.bin is not the file"):
        treespec.load(bundle)


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [("shape", "layers", 3), ("shape", "kv_heads", 1), ("shape", "hidden", 32), ("text", "longest_token", 0)],
)
def test_a_manifest_that_contradicts_the_bundle_is_noticed(bundle, section, key, value):
    values = json.loads((bundle / "manifest.json").read_text())[section]
    edit_json(bundle / "manifest.json", **{section: values | {key: value}})
    with pytest.raises(TreespecError, match="damaged"):
        treespec.load(bundle)


def test_a_config_copied_into_a_bundle_does_not_make_it_a_checkpoint(bundle, data, stories):
    shutil.copy(data / "storyteller" / "config.json", bundle)
    assert_tells_stories(bundle, stories)


def test_a_changed_graph_of_the_same_size_is_noticed(bundle):
    (bundle / "cpu.onnx").write_bytes((bundle / "cpu.onnx").read_bytes().replace(b"Cos", b"Sin"))
    with pytest.raises(TreespecError, match=r"cpu\.onnx is not the file"):
        treespec.load(bundle)


@pytest.mark.parametrize("change", [{"shape": None}, {"precision": "int3"}, {"max_context": "8k"}, {"embedding": "x"}])
def test_a_damaged_manifest_names_the_field(bundle, change):
    edit_json(bundle / "manifest.json", **change)
    with pytest.raises(TreespecError, match=f"damaged.*{next(iter(change))}"):
        treespec.load(bundle)


def test_a_newer_format_is_neither_read_nor_overwritten(bundle, data):
    edit_json(bundle / "manifest.json", format_version=3, drop=["shape"])
    for action in (lambda: treespec.load(bundle), lambda: export(data / "storyteller", bundle)):
        with pytest.raises(TreespecError, match=r"version 3.*Upgrade treespec"):
            action()


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json"])
def test_a_folder_that_is_no_bundle_is_never_overwritten(data, tmp_path, name):
    (tmp_path / name).write_text('{"files": ["mine"]}')
    for destination in (tmp_path, tmp_path / name):
        with pytest.raises(TreespecError, match="not a treespec bundle"):
            export(data / "storyteller", destination)
    assert names(tmp_path) == [name]
    assert (tmp_path / name).read_text() == '{"files": ["mine"]}'


def test_a_folder_that_appears_during_the_export_is_not_overwritten(data, tmp_path):
    def meanwhile(stage, done, total):
        (tmp_path / "out").mkdir(exist_ok=True)
        (tmp_path / "out" / "thesis.txt").touch()

    with pytest.raises(TreespecError, match="not a treespec bundle"):
        export(data / "storyteller", tmp_path / "out", progress=meanwhile)
    assert (names(tmp_path), names(tmp_path / "out")) == (["out"], ["thesis.txt"])


def test_an_empty_folder_is_used(data, tmp_path):
    assert names(export(data / "storyteller", tmp_path)[0].folder) == sorted([*FILES, "native.onnx"])


def test_a_bundle_is_replaced_and_a_users_files_in_it_are_kept(bundle, data):
    (bundle / "notes").mkdir()
    (bundle / "notes" / "licence.txt").write_text("keep me")
    export(data / "storyteller", bundle, precision="int8")
    assert Bundle.open(bundle).manifest.precision == "int8"
    assert (bundle / "notes" / "licence.txt").read_text() == "keep me"
    assert names(bundle.parent) == ["bundle"]


@posix_only
def test_a_bundle_that_is_replaced_through_a_link_keeps_the_link_and_its_modes(bundle, data, tmp_path):
    for path in bundle.iterdir():
        path.chmod(0o640 if path.name == "weights.bin" else 0o600)
    bundle.chmod(0o750)
    (tmp_path / "link").symlink_to(bundle)
    export(data / "storyteller", tmp_path / "link", precision="int8", warm_prompts=0)
    assert (tmp_path / "link").is_symlink() and Bundle.open(bundle).manifest.precision == "int8"
    modes = {path.name: path.stat().st_mode & 0o777 for path in (bundle, *bundle.iterdir())}
    assert modes == dict.fromkeys([*FILES, "native.onnx"], 0o600) | {"bundle": 0o750, "weights.bin": 0o640}


@pytest.mark.parametrize("stage", ["Converting weights", "Warming the drafter"])
def test_an_interrupted_export_leaves_the_old_bundle(bundle, data, stories, stage):
    def interrupt(current, done, total):
        if current == stage:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        export(data / "storyteller", bundle, progress=interrupt)
    assert names(bundle.parent) == ["bundle"]
    assert_tells_stories(bundle, stories)


def test_a_failure_between_the_two_renames_puts_the_old_bundle_back(bundle, data, monkeypatch):
    rename = Path.rename

    def failing(source, target):
        if source.name == "new":
            raise OSError(errno.EIO, "Input/output error")
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", failing)
    with pytest.raises(TreespecError, match="Input/output error"):
        export(data / "storyteller", bundle)
    assert names(bundle.parent) == ["bundle"]
    assert Bundle.open(bundle).manifest.precision == "fp32"


@posix_only
def test_the_next_export_clears_up_after_one_that_was_killed(data, tmp_path):
    script = (
        "import os, pathlib, sys; from treespec_export.pipeline import export;"
        "export(sys.argv[1], pathlib.Path(sys.argv[2]), progress=lambda *_: os.kill(os.getpid(), 9))"
    )
    killed = subprocess.run([sys.executable, "-c", script, data / "storyteller", tmp_path / "out"])
    assert killed.returncode == -signal.SIGKILL
    assert len(names(tmp_path)) == 1
    assert not (tmp_path / "out").exists()
    export(data / "storyteller", tmp_path / "out")
    assert names(tmp_path) == ["out"]


@posix_only
def test_a_write_that_fails_gives_one_message_and_leaves_the_old_bundle(bundle, data):
    import resource

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    assert_one_error(run_export(data / "storyteller", "-o", bundle, preexec_fn=limit_file_size), "Free some space")
    assert names(bundle.parent) == ["bundle"]
    assert Bundle.open(bundle).manifest.precision == "fp32"


def test_a_disk_without_room_is_noticed_before_the_work(data, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(TreespecError, match="Free some space"):
        export(data / "storyteller", tmp_path / "out", progress=lambda *_: pytest.fail("the work began"))
    assert names(tmp_path) == []


def test_exports_at_once_leave_one_whole_bundle(data, tmp_path):
    def run(precision):
        return run_export(data / "storyteller", "-o", tmp_path / "out", "--precision", precision)

    with ThreadPoolExecutor() as pool:
        for result in pool.map(run, ["int4", "int8", "fp32"]):
            succeeded(result)
    assert names(tmp_path) == ["out"]
    manifest = Bundle.open(tmp_path / "out").manifest
    alone, _ = export(data / "storyteller", tmp_path / "alone", precision=manifest.precision, warm_prompts=0)
    assert describe_file(tmp_path / "out" / "weights.bin") == alone.manifest.files["weights.bin"]


def test_an_export_inside_another_does_not_disturb_it(data, tmp_path):
    def meanwhile(stage, done, total):
        if not (tmp_path / "out").exists():
            export(data / "storyteller", tmp_path / "out", precision="int8", warm_prompts=0)

    export(data / "storyteller", tmp_path / "out", precision="fp32", progress=meanwhile)
    assert Bundle.open(tmp_path / "out").manifest.precision == "fp32"
    assert names(tmp_path) == ["out"]


def test_an_open_bundle_can_tell_whether_it_was_replaced(bundle, data):
    opened = Bundle.open(bundle)
    assert opened.manifest_is_unchanged()
    export(data / "storyteller", bundle, precision="int8", warm_prompts=0)
    assert not opened.manifest_is_unchanged()
    shutil.rmtree(bundle)
    assert not opened.manifest_is_unchanged()


def test_a_whole_number_among_the_sampling_defaults_stays_one(bundle):
    edit_json(bundle / "manifest.json", sampling={"top_k": 5, "top_p": 0.5})
    assert list(map(type, Bundle.open(bundle).manifest.sampling.values())) == [int, float]
