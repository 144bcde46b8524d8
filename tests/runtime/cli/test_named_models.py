"""`pull`, `show`, downloads in `list` and `rm`, and running every name that `list` shows."""

import json
import shutil

import huggingface_hub
import pytest
from click.testing import CliRunner
from safetensors.numpy import load_file

import treespec
from checkpoints import edit_json
from mock_hub import COMMIT, files_of, serve_hub, use_environment
from treespec import TreespecError, cli
from treespec.bundle.downloads import downloads
from treespec.bundle.drafter_record import DrafterFailure, DrafterRecord
from treespec.bundle.hub_listing import listing_path
from treespec.utils.progress import no_progress
from treespec_export.checkpoint.freeing import delete_download
from treespec_export.checkpoint.hub import download_checkpoint
from treespec_export.steps.preview import preview

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ASK = ("Tell me about Ada and the cat.", "--max-tokens", 8, "--backend", "cpu")


@pytest.fixture
def hub(data, tmp_path, empty_home, monkeypatch):
    """Its `size` is that of what an export downloads, and its `cache` the folder of acme/story."""
    files = files_of(data / "storyteller")
    repositories = {"acme/story": files | {"README.md": b"Hello"}, SMOL: files}
    repositories["acme/domino"] = files_of(data / "drafters/domino")
    with serve_hub(repositories, tmp_path / "hf") as server:
        use_environment(monkeypatch, server.online)
        server.size, server.cache = sum(map(len, files.values())), tmp_path / "hf/hub/models--acme--story"
        server.files, server.snapshot = repositories["acme/story"], server.cache / "snapshots" / COMMIT
        server.disconnect = lambda: use_environment(monkeypatch, server.unreachable)
        yield server


def command(*words):
    """Run a command in this process, and return its `stdout` and `stderr`."""
    result = CliRunner().invoke(cli.treespec, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def as_json(*words):
    return json.loads(command(*words, "--json").stdout)


def download(name="acme/story"):
    download_checkpoint(name, no_progress)


def assert_the_library_reads(cache):
    assert huggingface_hub.scan_cache_dir(cache.parent).warnings == []


def test_a_pulled_model_starts_at_once_offline_and_without_its_download(hub, empty_home):
    DrafterRecord(SMOL, failures={"acme/small": DrafterFailure("export", "There was no network.")}).save()
    pulled = command("pull", "smollm2:135m", "--backend", "cpu")
    assert (pulled.stdout, f"{SMOL} is ready" in pulled.stderr, DrafterRecord.read(SMOL).failures) == ("", True, {})
    assert any((empty_home / "profiles").iterdir())
    hub.disconnect()
    assert [(each["model"], each["download_bytes"]) for each in as_json("list")] == [(SMOL, hub.size)]
    assert [each["name"] for each in as_json("list", "--short-names") if each["cached"]] == ["smollm2:135m"]
    shown = as_json("show", "smollm2:135m")
    assert (shown["bytes"], shown["download_bytes"]) == (as_json("list")[0]["bytes"], hub.size)

    command("rm", "smollm2:135m", "--only-downloads")
    assert not list(hub.cache.parent.glob("models--*"))
    ran = command("run", "smollm2:135m", *ASK)
    assert ("Ada" in ran.stdout, ran.stderr) == (True, "")  # no stage makes it wait
    assert as_json("show", SMOL) == shown | {"download_bytes": 0, "checkpoint_folder": None}
    command("rm", "smollm2:135m")
    assert as_json("list") == []


def test_a_pair_runs_by_either_listed_name_without_its_downloads(hub):
    hub.revisions = {"v1": ("2" * 40, hub.files)}
    command("pull", "acme/story@v1", "--drafter", "acme/domino", "--backend", "cpu")
    assert command("rm", "acme/story@v1", "--only-downloads").stderr.count("Freed") == 2
    hub.disconnect()
    ((model, drafter),) = [(each["model"], each["drafter"]) for each in as_json("list")]
    assert (model, drafter, downloads()) == ("acme/story@v1", "acme/domino", [])
    assert "Ada" in command("run", model, *ASK).stdout
    assert "Ada" in command("run", model, "--drafter", drafter, *ASK, "--tree", "dominotree").stdout


@pytest.mark.parametrize("gone", ["my story", "guesser"])
def test_a_pair_of_folders_runs_by_its_listed_names_after_one_is_gone(hub, data, tmp_path, gone):
    folders = {"my story": "storyteller", "guesser": "drafters/domino"}
    model, drafter = (shutil.copytree(data / source, tmp_path / name) for name, source in folders.items())
    treespec.load(model, drafter=drafter, backend="cpu").close()
    for _ in ("there", "gone"):
        with treespec.load("my story", drafter="guesser", backend="cpu") as loaded:
            assert (loaded.name, loaded.drafter) == ("my story", "guesser")
        shutil.rmtree(tmp_path / gone, ignore_errors=True)
    assert len(as_json("list")) == 1
    if model.exists():
        edit_json(model / "generation_config.json", top_k=5)
        with pytest.raises(TreespecError, match="guesser"):
            treespec.load("my story", drafter="guesser", backend="cpu")


def test_show_fetches_no_weights_leaves_nothing_and_agrees_with_the_bundle(hub, story_bundle, data, empty_home):
    before, after = as_json("show", "acme/story"), as_json("show", story_bundle)
    assert "model.safetensors" not in hub.downloads
    assert (hub.cache.exists(), empty_home.exists()) == (False, False)
    assert (before["folder"], before["bytes_to_download"], after["folder"]) == (None, hub.size, str(story_bundle))
    same = ["family", "parameters", "context", "max_context", "chat", "thinking", "tools", "sampling"]
    assert {key: before[key] for key in same} == {key: after[key] for key in same}
    weights = sum(each.size for each in load_file(data / "storyteller/model.safetensors").values() if each.ndim == 2)
    assert (before["family"], before["parameters"]) == ("qwen3", weights)


def test_a_preview_of_a_lora_counts_its_base_and_a_refusal_names_the_model(hub):
    config = json.dumps({"peft_type": "LORA", "r": 1, "lora_alpha": 1, "base_model_name_or_path": "acme/story"})
    hub.repositories["acme/lora"] = {"adapter_config.json": config.encode(), "adapter_model.safetensors": b"12345"}
    assert preview("acme/lora").bytes_to_download == hub.size + len(config) + 5
    hub.files["config.json"] = b'{"architectures": ["MambaForCausalLM"]}'
    with pytest.raises(TreespecError, match=r"^acme/story.config\.json sets architectures"):
        preview("acme/story")


def test_text_from_a_checkpoint_stays_text(story_bundle, tmp_path):
    bundle, hostile = shutil.copytree(story_bundle, tmp_path / "bundle"), "a\x1b[2J\nPrecision  \u202eint1"
    edit_json(bundle / "manifest.json", source=hostile, family="[red]\x9b")
    assert [line.split() for line in command("show", bundle).stdout.splitlines()[:2]] == [
        ["Model", "a[2J", "Precision", "int1"],
        ["Family", "[red]"],
    ]
    assert as_json("show", bundle)["model"] == hostile


def test_a_bundle_of_the_first_release_is_shown(data):
    assert "not recorded" in command("show", data / "format-1/drafted-bundle").stdout


def test_an_interrupted_download_is_listed_and_freed_only_on_request(hub):
    hub.fail = lambda method, path: method == "GET" and path.endswith(".safetensors") and (403, {})
    with pytest.raises(TreespecError):
        download()
    (etag,) = json.loads(listing_path(hub.snapshot).read_text())["etags"]
    (hub.cache / f"blobs/{etag}.0123abcd.incomplete").write_bytes(b"half")  # as a killed process leaves it
    (foreign := hub.cache / "blobs/other.incomplete").write_bytes(b"another program's")
    assert as_json("list", "--downloads")[0]["bytes"] == hub.size - len(hub.files["model.safetensors"]) + 4
    assert command("list").stdout.splitlines()[1].split()[:5] == ["acme/story", "-", "-", "-", "no"]
    assert as_json("list") == []  # programs take each entry for a bundle
    for words in (["acme/story"], ["acme/story", "acme/absent", "--downloads"]):
        with pytest.raises(TreespecError, match="nothing was removed"):
            command("rm", *words)
    assert downloads()
    command("rm", "acme/story", "--downloads")
    assert [path for path in hub.cache.rglob("*") if path.is_file()] == [foreign]
    assert_the_library_reads(hub.cache)


def test_other_programs_files_stay(hub):
    hub.revisions = {"old": ("2" * 40, hub.files)}
    theirs = [("README.md", "main"), ("tokenizer.json", "main"), ("config.json", "old")]
    paths = [huggingface_hub.hf_hub_download("acme/story", name, revision=revision) for name, revision in theirs]
    download()
    (own,) = downloads()
    assert delete_download(own) == hub.size - len(hub.files["tokenizer.json"]) - len(hub.files["config.json"])
    assert sorted(str(path) for path in hub.cache.glob("snapshots/*/*") if path.exists()) == sorted(paths)
    assert (downloads(), (hub.cache / "refs/main").read_text()) == ([], COMMIT)
    assert_the_library_reads(hub.cache)


def test_revisions_that_share_their_files_are_freed_one_by_one(hub):
    hub.revisions = {"refs/pr/3": ("2" * 40, hub.files)}
    download()
    download("acme/story@refs/pr/3")
    assert delete_download(downloads()[1]) == 0
    assert_the_library_reads(hub.cache)
    assert ([delete_download(each) for each in downloads()], hub.cache.exists()) == ([hub.size], False)


def test_a_listing_of_an_earlier_release_counts_the_files_that_an_export_reads(hub):
    download()
    huggingface_hub.hf_hub_download("acme/story", "README.md")
    edit_json(listing_path(hub.snapshot), fetched=None)
    assert [delete_download(each) for each in downloads()] == [hub.size]
    assert [path.name for path in hub.snapshot.iterdir()] == ["README.md"]


def test_a_download_of_the_first_release_stays_and_the_command_that_deletes_it_is_named(hub):
    command("pull", "acme/story")
    assert "hf cache rm" not in command("rm", "acme/story", "--only-downloads").stderr
    download()
    shutil.rmtree(hub.cache / ".treespec")
    assert "hf cache rm model/acme/story" in command("rm", "acme/story", "--downloads").stderr
    assert list(hub.cache.glob("snapshots/*/model.safetensors"))


def test_nothing_outside_the_repository_is_deleted(hub, tmp_path):
    download()
    (outside := tmp_path / "notes.txt").write_text("mine")
    (hub.snapshot / "linked").symlink_to(outside)
    edit_json(listing_path(hub.snapshot), fetched=["linked", str(outside), "../../../../../notes.txt"])
    assert ([delete_download(each) for each in downloads()], outside.read_text()) == ([0], "mine")


def test_a_cache_without_links_is_freed(hub):
    download()
    for path in hub.snapshot.iterdir():
        path.resolve().replace(path)
    assert ([delete_download(each) for each in downloads()], hub.cache.exists()) == ([hub.size], False)


def test_a_blob_in_the_store_of_all_repositories_is_freed(hub):
    store = pytest.importorskip("huggingface_hub.utils._shared_blobs")
    download()
    blob, size = (hub.snapshot / "model.safetensors").resolve(), len(hub.files["model.safetensors"])
    store.publish_blob_to_shared_store(
        blob_path=str(blob), xet_hash="a" * 64, cache_dir=str(hub.cache.parent), expected_size=size
    )
    assert blob.is_symlink()
    assert [delete_download(each) for each in downloads()] == [hub.size]
