"""Which exports derive a warm table, and how a bundle keeps one or gets one later."""

import shutil

import pytest

import treespec
from checkpoints import edit_json
from commands import assert_one_error, run_export, succeeded
from gpu_models import scaled_checkpoint
from treespec.bundle.manifest import WARM_TABLE, Bundle
from treespec.bundle.resolve import open_bundle
from treespec.drafters.ngram.warm_table import WarmTable
from treespec.utils.progress import no_progress
from treespec_export.pipeline import export
from treespec_export.steps.warming import add_warm_table


def ngrams(folder):
    """Check a bundle, and count the n-grams in its warm table."""
    return WarmTable.load(Bundle.open(folder).folder / WARM_TABLE).keys.size


def interrupt_warming(stage, done, total):
    if stage == "Warming the drafter":
        raise KeyboardInterrupt


def test_a_first_use_derives_no_table_and_an_update_keeps_one_that_was_added(data, empty_home):
    folder = open_bundle(data / "storyteller", no_progress).folder
    assert ngrams(folder) == 0
    succeeded(run_export(data / "storyteller", "--warm-only", "--warm-prompts", 2))
    added = ngrams(folder)
    edit_json(folder / "manifest.json", exporter_revision=0)
    assert open_bundle(data / "storyteller", no_progress).manifest.exporter_revision > 0
    assert ngrams(folder) == added > 0


def test_an_update_drops_a_table_of_other_tokens(data, story_bundle, tmp_path):
    checkpoint = shutil.copytree(data / "storyteller", tmp_path / "checkpoint")
    tokenizer = checkpoint / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace("<|endoftext|>", "<|end|>"))
    folder = shutil.copytree(story_bundle, tmp_path / "bundle")
    export(checkpoint, folder, backends=["cpu"], on_first_use=True)
    assert ngrams(story_bundle) > ngrams(folder) == 0


def test_a_first_use_still_finds_a_cache_that_would_overflow(tmp_path, empty_home):
    checkpoint = scaled_checkpoint(tmp_path / "model", self_attn__v_proj=3e4, self_attn__o_proj=1e-4)
    assert open_bundle(checkpoint, no_progress).manifest.native_matrices is None


@pytest.mark.parametrize("drafter", ["storyteller", "drafters/dflash"])
def test_an_export_with_a_drafter_derives_a_table_only_on_request(data, tmp_path, drafter):
    for count in (None, 2):
        export(data / "storyteller", tmp_path / "out", drafter=data / drafter, backends=["cpu"], warm_prompts=count)
        assert bool(ngrams(tmp_path / "out")) == bool(count)


def test_ctrl_c_during_the_warming_keeps_the_conversion(data, stories, tmp_path, caplog):
    with pytest.raises(KeyboardInterrupt):
        export(data / "storyteller", tmp_path / "out", precision="fp32", backends=["cpu"], progress=interrupt_warming)
    assert ([path.name for path in tmp_path.iterdir()], "out --warm-only" in caplog.text) == (["out"], True)
    with treespec.load(tmp_path / "out") as model:
        with pytest.raises(KeyboardInterrupt):
            add_warm_table(Bundle.open(tmp_path / "out"), 2, interrupt_warming)
        assert ngrams(tmp_path / "out") == 0
        add_warm_table(Bundle.open(tmp_path / "out"), 2, no_progress)
        assert model.generate(stories[0]["prompt"], budget=3).token_ids == stories[0]["greedy_ids"]
    assert (ngrams(tmp_path / "out") > 0, len(list(tmp_path.iterdir()))) == (True, 1)


def test_a_bundle_of_the_first_release_gets_a_table_and_keeps_all_else(data, tmp_path):
    folder = shutil.copytree(data / "format-1/gpu-bundle", tmp_path / "bundle")
    (folder / "notes.txt").write_text("mine")
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    add_warm_table(Bundle.open(folder), 2, no_progress)
    changed = {name for name, content in before.items() if (folder / name).read_bytes() != content}
    assert (changed, ngrams(folder) > 0) == ({"manifest.json", WARM_TABLE}, True)


def test_what_warm_only_refuses(story_bundle, sorter_bundle, data):
    assert_one_error(run_export(sorter_bundle, "--warm-only"), "diffusion")
    for arguments, words in [(["--warm-only", "--precision", "int8"], "takes no option"), ([], "--output")]:
        result = run_export(story_bundle, *arguments)
        assert (result.returncode, words in result.stderr) == (2, True)
