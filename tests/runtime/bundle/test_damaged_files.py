"""Whatever is wrong in a stored file, its reader gives a TreespecError or a notice, or else something that works."""

import io
import json
import math
import shutil
import zipfile
from contextlib import suppress
from dataclasses import asdict, replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

import treespec
from mutations import mutated_bytes, mutated_json
from scripted import PROFILE_KEY, babble, scripted_model
from treespec import TreespecError
from treespec.backends.nvidia.startup.engines import EngineKey, EngineRecord, find_engine_problem, record_path
from treespec.bundle.hashing import describe_file
from treespec.bundle.manifest import Bundle
from treespec.cli.editor import _StoredHistory
from treespec.diagnostics.bench import accuracy, read_prompts
from treespec.drafters.ngram.warm_table import WarmTable
from treespec.profiling.cost_model import LatencyEstimator
from treespec.profiling.profile import Profile, find_profile
from treespec.profiling.ranking import Ranking
from treespec_export.distill.workspace import Evaluation, Record, Shard, Workspace
from treespec_export.pipeline import export

MODEL = scripted_model(babble())
PROFILE = Profile(PROFILE_KEY, "measured", "test", "test", [1, 4, 8], [0, 1000], [[10, 16, 32], [20, 26, 50]])


@pytest.fixture(scope="module")
def originals(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    export(data / "storyteller", folder / "drafted", drafter=data / "drafters/domino", backends=["cpu"], warm_prompts=2)
    export(data / "sorters/small", folder / "mixture", backends=["cpu"])
    return folder


def answer(folder):
    with treespec.load(folder, backend="cpu", threads=1, context=64) as model:
        return model.generate("1 2", max_tokens=4, temperature=0, **{} if model.is_diffusion else {"budget": 4})


@pytest.mark.parametrize("name", ["drafted", "mixture"])
@pytest.mark.parametrize("has_checksums", [True, False])
def test_manifests(originals, tmp_path, name, has_checksums):
    folder = shutil.copytree(originals / name, tmp_path / "bundle")
    manifest, expected = json.loads((folder / "manifest.json").read_text()), answer(folder).token_ids
    kept = {key: manifest.pop(key) for key in ("checksums", "text", "sampling") if has_checksums or key == "checksums"}

    @given(mutated_json(manifest))
    def check(text):
        (folder / "manifest.json").write_text(f"{text[:-1]}, {json.dumps(kept)[1:]}" if has_checksums else text)
        with suppress(TreespecError):
            assert answer(folder).token_ids == expected or not has_checksums

    check()


@settings(max_examples=200)
@given(mutated_json(json.loads(PROFILE.to_json())))
def test_profiles(tmp_path, text):
    (tmp_path / "profile.json").write_text(text)
    with suppress(TreespecError), np.errstate(all="raise"):
        profile = Profile.read(tmp_path / "profile.json")
        estimator = LatencyEstimator(profile)
        estimator.record(100, 3, 0.01)
        assert all(0 < seconds < math.inf for context in (0, 5000) for seconds in estimator.seconds(context))
        assert Ranking.of([profile]).fastest == profile.setup.backend


@pytest.mark.parametrize(
    "change",
    [
        {"milliseconds": [[5e-324] * 3] * 2},
        {"milliseconds": [[10**400] * 3] * 2},
        {"milliseconds": [[1e308] * 3] * 2},
        {"rows": [1, 4, 10**30]},
        {"contexts": [0, 10**30]},
        {"contexts": [-1, 1000]},
        {"contexts": list(range(20_000)), "milliseconds": [[1, 2, 3]] * 20_000},
    ],
)
def test_a_profile_with_absurd_numbers_is_skipped_with_a_notice(tmp_path, caplog, change):
    (tmp_path / "absurd.json").write_text(json.dumps(json.loads(PROFILE.to_json()) | change))
    assert find_profile(PROFILE_KEY, 1000, tmp_path) is None
    assert "absurd.json is damaged" in caplog.text


def test_a_broken_link_does_not_hide_the_other_profiles(tmp_path):
    PROFILE.save(tmp_path)
    (tmp_path / "link.json").symlink_to("nowhere")
    assert find_profile(PROFILE_KEY, 1000, tmp_path) == PROFILE


def test_saved_chats(data, tmp_path):
    saved, path = json.loads((data / "chat-v1.json").read_text("utf-8")), tmp_path / "chat.json"
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    saved["messages"] += [{"role": "assistant", "content": "", "tool_calls": [call], "further": 0}]

    @settings(max_examples=200)
    @given(mutated_json({"messages": saved.pop("messages")}))
    def check(text):
        path.write_text(f"{json.dumps(saved)[:-1]}, {text[1:]}")
        chat = MODEL.chat(system="Kept.", max_tokens=2)
        try:
            chat.load(path)
        except TreespecError:
            assert chat.messages == [{"role": "system", "content": "Kept."}]
            return
        chat.save(path)
        with suppress(TreespecError):
            assert chat.send("Hi").token_ids

    check()


@pytest.mark.parametrize("depth", [600, 5000])
def test_a_chat_that_is_nested_too_deep_is_neither_loaded_nor_saved(data, tmp_path, depth):
    text, path = (data / "chat-v1.json").read_text("utf-8"), tmp_path / "chat.json"
    path.write_text(text.replace('"role"', f'"further": {"[" * depth}{"]" * depth}, "role"', 1), "utf-8")
    with pytest.raises(TreespecError, match=r"chat\.json"):
        MODEL.chat().load(path)
    chat = MODEL.chat(system="Hi.")
    for _ in range(depth):
        chat.messages[0]["further"] = [chat.messages[0].get("further")]
    with pytest.raises(TreespecError):
        chat.save(tmp_path / "new.json")
    assert list(tmp_path.iterdir()) == [path]


def test_a_chat_that_would_be_too_large_to_load_is_not_saved(tmp_path, monkeypatch):
    monkeypatch.setattr("treespec.api.chat_file.MAX_TEXT_BYTES", 1000)
    with pytest.raises(TreespecError, match="larger than the limit"):
        MODEL.chat(system="x" * 1000).save(tmp_path / "chat.json")


@given(mutated_json({"format": "treespec-history", "format_version": 1, "entries": ["one", "two"]}))
def test_histories(empty_home, caplog, text):
    empty_home.mkdir(exist_ok=True)
    (empty_home / "history.json").write_text(text)
    caplog.clear()
    _StoredHistory().store_string("three")
    entries = list(_StoredHistory().load_history_strings())
    if caplog.messages:
        assert (entries, (empty_home / "history.json").read_text()) == ([], text)
    else:
        assert entries[0] == "three" and all(isinstance(entry, str) for entry in entries)


@given(mutated_json({"prompt": "Add 1 and 2.", "group": "maths", "answer": 3}))
def test_bench_files(tmp_path, text):
    (tmp_path / "prompts.jsonl").write_text(text)
    with suppress(TreespecError):
        assert accuracy(read_prompts(tmp_path / "prompts.jsonl"), ["It is 3."]) in (None, 0, 1)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('{"prompt": "Hi"},', r"not valid JSON \(Extra data, at column 17\)"),
        ('{"prompt": "Hi", "answer": NaN}', "neither text nor a number"),
    ],
)
def test_a_bad_bench_line_gets_its_reason(tmp_path, line, words):
    (tmp_path / "prompts.jsonl").write_text(f'{{"prompt": "Hi"}}\n{line}\n')
    with pytest.raises(TreespecError, match=f"Line 2 .*{words}"):
        read_prompts(tmp_path / "prompts.jsonl")


def test_engine_records(tmp_path):
    (engine := tmp_path / "test.engine").write_bytes(b"an engine")
    key = EngineKey("tensorrt", "library", "machine", [86], "graph", "weights", 640, [[1, 2, 3]], "kernels")
    record = {"format": "treespec-engine", "format_version": 1} | asdict(EngineRecord(key, describe_file(engine), 0))
    record_path(engine).write_text(json.dumps(record))
    assert find_engine_problem(engine, key) is None

    @settings(max_examples=200)
    @given(mutated_json(record))
    def check(text):
        record_path(engine).write_text(text)
        if find_engine_problem(engine, key) is None:
            stored = json.loads(text)
            assert stored["file"] == record["file"] and 86 in stored["key"]["capabilities"]
            assert replace(EngineKey(**stored["key"]), capabilities=[86]) == key

    check()


@st.composite
def mutated_tables(draw, arrays):
    """The bytes of a warm table in which one array has another value, type or shape, or is missing."""
    name = draw(st.sampled_from(sorted(arrays)))
    array, changed = arrays[name], arrays[name].copy()
    limits = (np.iinfo if array.dtype.kind == "i" else np.finfo)(array.dtype)
    odd = [limits.min, limits.max, -2, 0, 49, 512, *([math.nan, math.inf] if array.dtype.kind == "f" else [])]
    changed.flat[:: draw(st.sampled_from([1, 7]))] = draw(st.sampled_from(odd))
    others = [array[1:], array[:0], array[None], array.flat[0], array.astype(str), array.astype(complex), None]
    new = draw(st.just(changed) | st.sampled_from(others))
    np.savez(file := io.BytesIO(), **{key: each for key, each in (arrays | {name: new}).items() if each is not None})
    return file.getvalue()


def test_warm_tables(originals, tmp_path, caplog):
    folder = shutil.copytree(originals / "drafted", tmp_path / "bundle")
    path, manifest, expected = folder / "warm-table.npz", Bundle.open(folder).manifest, answer(folder).token_ids
    assert "warm table" not in caplog.text

    @given(mutated_tables(vars(WarmTable.load(path))) | mutated_bytes(path.read_bytes()))
    def check(content):
        path.write_bytes(content)
        rehashed = replace(manifest, files=manifest.files | {path.name: describe_file(path)})
        (folder / "manifest.json").write_text(rehashed.to_json())
        assert answer(folder).token_ids == expected

    check()
    assert "The warm table is not used" in caplog.text


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_warm_table_that_claims_a_huge_array_is_refused(tmp_path, compression):
    with zipfile.ZipFile(tmp_path / "table.npz", "w", compression) as archive, archive.open("keys.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<i8", "fortran_order": False, "shape": (10**15,)})
        member.write(bytes(100_000))
    with pytest.raises(TreespecError, match="is damaged"):
        WarmTable.load(tmp_path / "table.npz")


@pytest.fixture
def workspace(tmp_path):
    """The folder of a distillation that was interrupted while it was training."""
    workspace, shards = Workspace(tmp_path / "out"), [Shard("held-out", 10), Shard("answers", 90)]
    workspace.training.mkdir(parents=True)
    for shard in shards:
        save_file({"tokens": np.arange(shard.tokens)}, workspace.training / shard.name)
    workspace.record = Record({"model": "1"}, 60.0, 30.0, 2, 8, shards, 10.0, 5, 100, [Evaluation(20.0, 50, 1.5)])
    save_file({"network:head": np.ones(2)}, workspace.checkpoint, workspace.metadata())
    assert Workspace(workspace.folder).record == workspace.record
    return workspace


def test_distillation_workspaces(workspace):
    records = mutated_json(json.loads(workspace.metadata()["record"]))

    @settings(max_examples=200)
    @given(records | mutated_bytes(workspace.checkpoint.read_bytes()))
    def check(content):
        if isinstance(content, bytes):
            workspace.checkpoint.write_bytes(content)
        else:
            save_file({"network:head": np.ones(2)}, workspace.checkpoint, {"record": content})
        with suppress(TreespecError):
            record = Workspace(workspace.folder).record
            assert 0 <= 1000 * (record.prompts_used + record.steps) < 2**63  # it seeds torch
            assert 0 <= record.seconds + record.budget < math.inf
            assert all((workspace.training / shard.name).is_file() for shard in record.shards)

    check()


def test_damaged_answers_are_noticed_when_a_distillation_resumes(workspace):
    save_file({"tokens": -np.arange(90)}, workspace.training / "answers")
    with pytest.raises(TreespecError, match="'answers' is not the file that was written"):
        Workspace(workspace.folder)
