"""A bundle that is overwritten while in use gives an error, and never a signal or another text."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import treespec
from stored_weights import stored_tensor
from treespec import TreespecError
from treespec.backends import embedding
from treespec.bundle.manifest import DRAFT_MODEL, Bundle
from treespec.bundle.weights_file import WeightsFile
from treespec_export.pipeline import export


@pytest.fixture
def bundle(story_bundle, tmp_path):
    return shutil.copytree(story_bundle, tmp_path / "bundle")


@pytest.fixture(params=["preadv", "seek"])
def either_way_of_reading(request, monkeypatch):
    if request.param == "seek":  # as on Windows
        monkeypatch.delattr(os, "preadv", raising=False)


def tell(model, story):
    return model.generate(story["prompt"], budget=4, max_tokens=8).token_ids


@pytest.mark.parametrize("damage", [lambda whole: b"", lambda whole: whole[:5000], lambda whole: whole[::-1]])
def test_requests_fail_until_the_same_weights_are_back(bundle, stories, either_way_of_reading, damage):
    weights, whole = bundle / "weights.bin", (bundle / "weights.bin").read_bytes()
    with treespec.load(bundle, backend="cpu") as model:
        assert tell(model, stories[0]) == stories[0]["greedy_ids"][:8]
        weights.write_bytes(damage(whole))
        for story in stories[:2]:
            with pytest.raises(TreespecError, match=r"weights\.bin was overwritten while the model was in use"):
                tell(model, story)
        weights.write_bytes(whole)
        assert tell(model, stories[1]) == stories[1]["greedy_ids"][:8]


def test_a_write_during_a_read_is_noticed(bundle):
    def pieces():
        (bundle / "weights.bin").write_bytes((bundle / "weights.bin").read_bytes()[::-1])
        yield 0, np.empty(64, np.uint8)

    with pytest.raises(TreespecError, match="overwritten"):
        WeightsFile(Bundle.open(bundle)).read(pieces())


def test_a_file_that_changes_during_the_load_is_noticed(bundle):
    def meanwhile(stage, done, total):
        if stage == "Loading" and done == 0:
            (bundle / "cpu.onnx").write_bytes((bundle / "cpu.onnx").read_bytes().replace(b"Cos", b"Sin"))

    with pytest.raises(TreespecError, match="changed while it was loading"):
        treespec.load(bundle, backend="cpu", progress=meanwhile)


def test_an_overwritten_draft_model_costs_a_notice(drafted_story, tmp_path, stories, caplog):
    folder = shutil.copytree(drafted_story("itself").folder, tmp_path / "bundle")
    with treespec.load(folder, backend="cpu") as model:
        os.truncate(folder / DRAFT_MODEL / "weights.bin", 0)
        reply = model.generate(stories[0]["prompt"], tree="chain", budget=4, max_tokens=8)
    assert reply.token_ids == stories[0]["greedy_ids"][:8]
    assert "The drafter failed" in caplog.text


@pytest.mark.skipif(sys.platform == "win32", reason="Windows refuses to rename a folder whose files are open")
def test_a_new_export_does_not_disturb_a_model_in_use(bundle, data, stories):
    with treespec.load(bundle, backend="cpu") as model:
        export(data / "storyteller", bundle, warm_prompts=0, backends=["cpu"])
        assert tell(model, stories[0]) == stories[0]["greedy_ids"][:8]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("precision", "kernels"),
    [("int4", ""), ("int4", "onnxruntime"), ("int8", "onnxruntime"), ("fp16", ""), ("fp32", "")],
)
@pytest.mark.parametrize(("model", "drafter"), [("storyteller", "drafters/domino"), ("sorters/small", None)])
def test_no_file_of_a_loaded_bundle_stays_mapped(data, tmp_path, monkeypatch, model, drafter, precision, kernels):
    monkeypatch.setenv("TREESPEC_CPU_KERNELS", kernels)
    settings = {"drafter": drafter and data / drafter, "precision": precision, "backends": ["cpu"], "warm_prompts": 0}
    export(data / model, tmp_path / "bundle", **settings)
    with treespec.load(tmp_path / "bundle", backend="cpu"):
        assert str(tmp_path / "bundle") not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("name", ["bundle", "drafted-bundle", "gpu-bundle"])
def test_rows_are_right_however_often_the_cache_is_emptied(data, monkeypatch, either_way_of_reading, name):
    monkeypatch.setattr(embedding, "_CACHE_BYTES", 1000)
    bundle, random = Bundle.open(data / "format-1" / name), np.random.default_rng(0)
    table, look_up = stored_tensor(bundle, bundle.manifest.embedding), embedding.Embedding(bundle)
    for count in (1, 5, 5, 5, 40, 3, 300, 1, *[20] * 30):
        tokens = random.integers(0, len(table), count)
        np.testing.assert_array_equal(look_up(tokens), table[tokens])
