"""`cache_dir`: prefixes outlive a process, and nothing that happens to their files can change a reply."""

import hashlib
import io
import os
import random
import shutil
import stat
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import treespec
from checkpoints import edit_tensors
from internals import loaded_of
from scripted import PROFILE_KEY, babble, scripted_model
from treespec.backends import prefix_store
from treespec.backends.kv_cache import SLOT_BLOCK
from treespec.engine.caching import CacheSettings
from treespec_export.pipeline import export

PROMPT = "Once upon a time there was a fox, and it was 12345 years old. " * 5
SETTINGS = {"precision": "int8", "backends": ["cpu"], "warm_prompts": 0}


@pytest.fixture(scope="module")
def bundle(data, tmp_path_factory):
    return export(data / "storyteller", tmp_path_factory.mktemp("stored") / "bundle", **SETTINGS)[0].folder


def ask(bundle, cache_dir, prompt=PROMPT):
    """Answer in a model that has just been loaded. The log-probabilities would show one wrong bit in the cache."""
    with treespec.load(bundle, cache_dir=cache_dir, threads=1) as model:
        return model.generate(prompt, max_tokens=4, logprobs=3, tree="off")


def blocks_in(folder):
    return sorted(folder.rglob("*.kv"), key=lambda path: path.stat().st_mtime_ns)


def whole_blocks(reply):
    return (reply.prompt_tokens - 1) // SLOT_BLOCK * SLOT_BLOCK


@pytest.mark.parametrize("kernels", ["", "onnxruntime"])
def test_a_prefix_outlives_its_model(bundle, tmp_path, kernels, monkeypatch):
    monkeypatch.setenv("TREESPEC_CPU_KERNELS", kernels)
    first, second = ask(bundle, tmp_path), ask(bundle, tmp_path)
    assert (first.cached_tokens, second.cached_tokens) == (0, whole_blocks(first)) and whole_blocks(first) >= 96
    assert second.token_ids == first.token_ids and (kernels or second.logprobs == first.logprobs)
    other = ask(bundle, tmp_path, PROMPT[:190] + "hen")
    assert other.cached_tokens >= SLOT_BLOCK
    assert other.token_ids == ask(bundle, None, PROMPT[:190] + "hen").token_ids


def test_blocks_are_written_while_a_reply_runs_and_extend_a_prefix_in_memory(bundle, tmp_path):
    with treespec.load(bundle, cache_dir=tmp_path) as writer, treespec.load(bundle, cache_dir=tmp_path) as reader:
        reader.prefill(PROMPT[:100])
        next(unfinished := writer.stream(PROMPT, tree="off"))
        next(unfinished)
        reply = reader.generate(PROMPT, max_tokens=4, logprobs=3, tree="off")
    assert reply.cached_tokens == whole_blocks(reply) and reply.logprobs == ask(bundle, None).logprobs


def test_a_draft_models_prefix_is_kept_too(drafted_story, tmp_path):
    for expected in (False, True):
        with treespec.load(drafted_story("itself").folder, cache_dir=tmp_path) as model:
            pool, ids = loaded_of(model).decoder.pools[1], model.tokenize(PROMPT)
            cache = pool.acquire(ids)
            assert bool(cache.tokens) == expected
            pool.release(cache)
            model.generate(PROMPT, max_tokens=4, budget=3)


def test_nothing_is_written_by_default(bundle, empty_home):
    ask(bundle, None)
    assert not blocks_in(empty_home)


def test_a_changed_model_or_other_kernels_find_nothing(bundle, data, tmp_path, monkeypatch):
    ask(own := shutil.copytree(bundle, tmp_path / "bundle"), tmp_path)
    checkpoint = shutil.copytree(data / "storyteller", tmp_path / "storyteller")
    edit_tensors(checkpoint, lambda tensors: tensors["model.layers.0.self_attn.v_proj.weight"].mul_(1.01))
    shutil.rmtree(own)
    assert ask(export(checkpoint, own, **SETTINGS)[0].folder, tmp_path).cached_tokens == 0
    monkeypatch.setenv("TREESPEC_CPU_KERNELS", "plain")
    assert ask(bundle, tmp_path).cached_tokens == 0


def test_a_models_folder_keeps_the_name_that_earlier_releases_gave_it(tmp_path):
    (tmp_path / "manifest.json").write_text("{}")
    model = scripted_model(babble())
    bundle = replace(loaded_of(model).bundle, folder=tmp_path)
    CacheSettings.of(None, None, tmp_path).apply(loaded_of(model).decoder, [bundle], PROFILE_KEY)
    assert loaded_of(model).decoder.caches.store._folder.name == "1316f75ac8f49d3a"


def flip_a_bit(path, others, generator):
    content = bytearray(path.read_bytes())
    content[generator.randrange(generator.choice([200, len(content)]))] ^= 1 << generator.randrange(8)
    path.write_bytes(content)


DAMAGE = {
    "a flipped bit": flip_a_bit,
    "cut short": lambda path, _, generator: os.truncate(path, generator.randrange(path.stat().st_size)),
    "empty": lambda path, *_: path.write_bytes(b""),
    "longer": lambda path, *_: os.truncate(path, 1 << 26),
    "another block": lambda path, others, generator: shutil.copy(generator.choice(others), path),
    "missing": lambda path, *_: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_block_is_computed_and_written_again(bundle, tmp_path, damage):
    expected, generator = ask(bundle, tmp_path), random.Random(0)
    contents = {path: path.read_bytes() for path in blocks_in(tmp_path)}
    for path in contents:
        DAMAGE[damage](path, [other for other in contents if other != path], generator)
        assert ask(bundle, tmp_path).logprobs == expected.logprobs
        assert {path: path.read_bytes() for path in blocks_in(tmp_path)} == contents


def test_the_files_are_as_the_manual_says_and_hold_no_token(bundle, tmp_path):
    with treespec.load(bundle, cache_dir=tmp_path) as model:
        model.prefill(PROMPT)
        ids, cache = model.tokenize(PROMPT), loaded_of(model).decoder.caches.caches[0]
        expected = {cache.read_slots(at, at + 32)[0].tobytes() for at in range(0, len(ids) - 31, 32)}
    stored = set()
    for path in tmp_path.glob("treespec-kv-1/*/*.kv"):
        magic, rest = path.read_bytes().split(b"\n", 1)
        assert magic == b"treespec-kv 1" and rest[:32] == hashlib.sha256(path.name.encode() + rest[32:]).digest()
        stored.add(np.load(body := io.BytesIO(rest[32:])).tobytes())
        assert not body.read()
    assert stored == expected


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
def test_only_their_owner_can_read_or_change_them(bundle, tmp_path, monkeypatch):
    (tmp_path / "treespec-kv-1").mkdir()
    (tmp_path / "treespec-kv-1").chmod(0o777)
    ask(bundle, tmp_path)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o700, 0o600}
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    with pytest.raises(treespec.TreespecError, match="another user"):
        ask(bundle, tmp_path)


def test_the_oldest_text_is_evicted_from_its_end_and_other_files_stay(bundle, tmp_path, monkeypatch):
    mine = [tmp_path / "mine.kv", tmp_path / "treespec-kv-2" / "model" / "later.kv"]
    count, size = whole_blocks(ask(bundle, tmp_path)) // SLOT_BLOCK, blocks_in(tmp_path)[0].stat().st_size
    for path in mine:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"x")
        os.utime(path, (0, 0))
    monkeypatch.setattr(prefix_store, "MAX_BYTES", (2 * count) * size)
    newer = ask(bundle, tmp_path, "A " + PROMPT)
    assert sum(path.stat().st_size for path in blocks_in(tmp_path)) <= prefix_store.MAX_BYTES
    assert ask(bundle, tmp_path, "A " + PROMPT).cached_tokens == whole_blocks(newer)
    assert 0 < ask(bundle, tmp_path).cached_tokens < count * SLOT_BLOCK
    assert all(path.exists() for path in mine)


def test_a_full_disk_costs_one_notice(bundle, tmp_path, monkeypatch, caplog):
    expected = ask(bundle, None)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    assert ask(bundle, tmp_path).logprobs == expected.logprobs
    assert caplog.text.count("Cannot save a prefix") == 1
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_reset_forgets_the_files_too_and_the_folder_may_vanish(bundle, tmp_path, caplog):
    with treespec.load(bundle, cache_dir=tmp_path / "a" / "b") as model:
        model.prefill(PROMPT)
        model.reset()
        assert not blocks_in(tmp_path)
        shutil.rmtree(tmp_path / "a")
        assert model.prefill(PROMPT).cached_tokens == 0
    assert blocks_in(tmp_path) and "Cannot save" not in caplog.text


@pytest.mark.parametrize("name", ["file", "file/below", "nul\0", "", 7])
def test_a_bad_folder_is_refused_before_the_model_is_looked_for(tmp_path, name, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(treespec.TreespecError, match="cache-dir"):
        treespec.load("./missing", cache_dir=name)
