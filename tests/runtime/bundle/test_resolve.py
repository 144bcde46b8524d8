"""Models by name: the cache of bundles, and the hub, played by a server on loopback."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import save_file

import treespec
from checkpoints import edit_json
from commands import assert_one_error, run_export, run_treespec, succeeded
from mock_hub import COMMIT, files_of, serve_hub, use_environment
from treespec import TreespecError
from treespec.bundle import resolve
from treespec.bundle.manifest import Bundle
from treespec.bundle.resolve import open_bundle
from treespec.bundle.schema import EXPORTER_REVISION
from treespec.utils.progress import no_progress
from treespec_export.pipeline import export

ASK = ("Tell me about Ada and the cat.", "--max-tokens", 8, "--budget", 3)


@pytest.fixture
def hub(data, tmp_path, empty_home):
    files = {path.name: path.read_bytes() for path in (data / "storyteller").iterdir()}
    files |= {"modeling.py": b"raise SystemExit", "pytorch_model.bin": b"pickle"}
    drafter = {path.name: path.read_bytes() for path in (data / "drafters" / "domino").iterdir()}
    repositories = {
        "acme/domino": drafter | {"modeling.py": files["modeling.py"]},
        "acme/wide": files | {"config.json": files["config.json"].replace(b'"hidden_size": 64', b'"hidden_size": 128')},
        "acme/story": files,
        "acme/gated": files,
        "acme/pickled": {"config.json": files["config.json"], "pytorch_model.bin": b"pickle"},
        "acme/mamba": files | {"config.json": b'{"architectures": ["MambaForCausalLM"]}'},
    }

    with serve_hub(repositories, tmp_path / "hf") as server:
        server.fail = lambda method, path: path.startswith("/acme/gated") and (401, {"X-Error-Code": "GatedRepo"})
        yield server


def test_a_drafter_comes_from_the_hub_too_and_a_misfit_is_refused_before_the_model_is_downloaded(hub, tmp_path):
    assert_one_error(
        run_export("acme/wide", "--drafter", "acme/domino", "-o", tmp_path / "out", env=hub.online), "width"
    )
    assert hub.downloads == {"config.json", "model.safetensors"}
    assert not list(tmp_path.glob("hf/hub/*wide/snapshots/*/model.safetensors"))
    result = run_treespec("run", "acme/story", *ASK, "--drafter", "acme/domino", "--tree", "dominotree", env=hub.online)
    assert "Ada" in succeeded(result)
    assert "modeling.py" not in hub.downloads
    (cached,) = (tmp_path / "home" / "bundles").iterdir()
    assert Bundle.open(cached).manifest.hub_commits == {"acme/story": COMMIT, "acme/domino": COMMIT}


def test_a_hub_model_is_downloaded_once_and_then_runs_offline(hub, tmp_path, empty_home):
    first = run_treespec("run", "https://huggingface.co/acme/story/tree/main", *ASK, env=hub.online)
    assert "Ada" in succeeded(first)
    assert "Downloading model.safetensors" in first.stderr
    assert not hub.downloads & {"modeling.py", "pytorch_model.bin"}

    shutil.rmtree(empty_home)  # the hub's cache is enough
    assert succeeded(run_treespec("run", "acme/story", *ASK, env=hub.unreachable)) == first.stdout
    shutil.rmtree(tmp_path / "hf")  # and so is the bundle
    last = run_treespec("run", "acme/story", *ASK, "--backend", "cpu", env=hub.unreachable)
    assert (succeeded(last), last.stderr) == (first.stdout, "")


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("acme/absent", ["acme/absent", "spelling"]),
        ("acme/gated", ["gated", "huggingface.co/acme/gated", "HF_TOKEN"]),
        ("acme/pickled", ["safetensors"]),
        ("acme/mamba", ["MambaForCausalLM"]),
        ("lama3.2", ["Did you mean llama3.2", "models?search=lama3.2"]),
    ],
)
def test_what_the_hub_refuses_gets_one_message(hub, model, words):
    assert_one_error(run_treespec("run", model, "Hi", env=hub.online), *words)
    assert "model.safetensors" not in hub.downloads


def test_no_network_gets_one_message(hub, tmp_path):
    assert_one_error(run_treespec("run", "acme/story", "Hi", env=hub.unreachable), "cannot be reached", "network")
    offline = hub.online | {"HF_HUB_OFFLINE": "1"}
    assert_one_error(run_export("acme/story", "-o", tmp_path / "out", env=offline), "HF_HUB_OFFLINE")


@pytest.mark.parametrize(
    ("model", "words"),
    [("./absent", "no folder"), ("/a/b", "no folder"), ("", "path or"), (None, "path or"), (__file__, "is a file")],
)
def test_names_that_are_no_model(model, words):
    with pytest.raises(TreespecError, match=words):
        treespec.load(model)


def test_a_folder_that_is_no_model(tmp_path):
    with pytest.raises(TreespecError, match="neither"):
        treespec.load(tmp_path)


def exports(model):
    """Whether loading the model exported it."""
    stages = set()
    treespec.load(model, progress=lambda stage, done, total: stages.add(stage)).close()
    return "Converting weights" in stages


def test_a_checkpoint_is_exported_again_only_when_it_or_its_bundle_changes(data, tmp_path, empty_home, capfd):
    checkpoint = shutil.copytree(data / "storyteller", tmp_path / "checkpoint")
    assert [exports(checkpoint), exports(checkpoint)] == [True, False]
    edit_json(checkpoint / "generation_config.json", top_k=5)
    assert exports(checkpoint)
    (bundle,) = (empty_home / "bundles").iterdir()
    os.truncate(bundle / "weights.bin", 100)
    assert [exports(checkpoint), exports(checkpoint)] == [True, False]
    assert capfd.readouterr() == ("", "")


def test_callers_at_once_share_one_export(data, empty_home):
    with ThreadPoolExecutor() as pool:
        assert sorted(pool.map(exports, [data / "storyteller"] * 3)) == [False, False, True]


def test_code_in_a_checkpoint_never_runs(data, tmp_path, empty_home, monkeypatch):
    checkpoint = shutil.copytree(data / "storyteller", tmp_path / "checkpoint")
    edit_json(checkpoint / "config.json", auto_map={"AutoModelForCausalLM": "modeling.Model"})
    for name in ("modeling.py", "numpy.py"):
        (checkpoint / name).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.chdir(checkpoint)
    assert exports(".")
    assert not (tmp_path / "ran").exists()


@pytest.fixture
def cached_story(hub, empty_home, monkeypatch):
    """The folder of acme/story's cached bundle, in int8 and with a context of its own, and with the hub still up."""
    for name, value in hub.online.items():
        monkeypatch.setenv(name, value)
    folder = empty_home / "bundles" / "acme--story"
    succeeded(run_export("acme/story", "-o", folder, "--precision", "int8", "--context", 100, "--warm-prompts", 0))
    hub.requests = 0
    return folder


def open_story():
    return open_bundle("acme/story", no_progress).manifest


def test_a_bundle_from_an_older_exporter_is_exported_again_once_without_the_network(hub, cached_story, caplog):
    assert (open_story().hub_commits, caplog.messages) == ({"acme/story": COMMIT}, [])
    edit_json(cached_story / "manifest.json", drop=["exporter_revision", "hub_commits"])
    for _ in range(2):
        manifest = open_story()
        assert (manifest.exporter_revision, manifest.hub_commits) == (EXPORTER_REVISION, {"acme/story": COMMIT})
        assert (manifest.precision, manifest.default_context) == ("int8", 100)
    (notice,) = caplog.messages
    assert ("older treespec" in notice, hub.requests) == (True, 0)


def test_an_update_that_fails_leaves_the_old_bundle_and_waits_a_week(hub, cached_story, empty_home, tmp_path, caplog):
    edit_json(cached_story / "manifest.json", exporter_revision=0)
    (tmp_path / "hf").rename(tmp_path / "away")
    assert open_story().exporter_revision == 0
    assert ("old bundle stays in use" in caplog.text, hub.requests) == (True, 0)

    (tmp_path / "away").rename(tmp_path / "hf")
    caplog.clear()
    assert (open_story().exporter_revision, caplog.messages) == (0, [])
    (marker,) = (empty_home / "updates").iterdir()
    os.utime(marker, (0, marker.stat().st_mtime - 8 * 24 * 3600))
    assert open_story().exporter_revision == EXPORTER_REVISION


def test_a_newer_commit_counts_once_it_is_downloaded_whole_and_changes_the_checkpoint(hub, cached_story, caplog):
    def download(commit, *names):
        hub.commit = commit
        script = "import sys, huggingface_hub as h; [h.hf_hub_download('acme/story', name) for name in sys.argv[1:]]"
        subprocess.run([sys.executable, "-c", script, *names], check=True)

    files = hub.repositories["acme/story"]
    download("2" * 40, *files)  # as if only the README had changed
    assert open_story().hub_commits == {"acme/story": COMMIT}
    files["generation_config.json"] = json.dumps(json.loads(files["generation_config.json"]) | {"top_k": 7}).encode()
    download("3" * 40, "config.json", "model.safetensors")
    assert (open_story().hub_commits, caplog.messages) == ({"acme/story": COMMIT}, [])
    download("3" * 40, *files)
    hub.requests = 0
    manifest = open_story()
    assert (manifest.hub_commits, manifest.sampling["top_k"], hub.requests) == ({"acme/story": "3" * 40}, 7, 0)


def test_an_old_bundle_is_left_alone_in_a_users_folder_or_in_a_cache_that_cannot_be_written(data, empty_home, caplog):
    cached = shutil.copytree(data / "format-1" / "bundle", empty_home / "bundles" / "acme--story")
    before = Bundle.open(cached)
    assert open_bundle(cached, no_progress) == before
    assert [path.name for path in empty_home.iterdir()] == ["bundles"]
    (empty_home / "updates").write_text("a file in the way")
    assert (open_bundle("acme/story", no_progress), caplog.messages) == (before, [])


@pytest.fixture
def exported(empty_home, monkeypatch):
    """The models that the cache has exported. To save time, it does so in this process and with no warm table."""
    names = []

    def run_exporter(destination, progress, sources, replaces=None):
        names.append(sources[0].name)
        drafter = sources[1].name if sources[1:] else None
        export(sources[0].name, destination, drafter=drafter, backends=["cpu"], warm_prompts=0)

    monkeypatch.setattr(resolve, "_run_exporter", run_exporter)
    return names


def write_adapter(folder, base):
    folder.mkdir()
    config = {"peft_type": "LORA", "r": 1, "base_model_name_or_path": str(base)}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    name = "base_model.model.model.layers.0.self_attn.o_proj.lora_{}.weight"
    factors = {name.format("A"): np.full((1, 128), 0.01, "f"), name.format("B"): np.full((64, 1), 0.01, "f")}
    save_file(factors, folder / "adapter_model.safetensors")
    return folder


def test_a_lora_runs_as_a_model(data, tmp_path, empty_home):
    assert "Ada" in succeeded(run_treespec("run", write_adapter(tmp_path / "tuned", data / "storyteller"), *ASK))


@pytest.mark.parametrize("is_on_hub", [False, True])
def test_a_lora_is_exported_again_when_its_local_base_changes(hub, data, tmp_path, exported, monkeypatch, is_on_hub):
    base = shutil.copytree(data / "storyteller", tmp_path / "base")
    adapter = write_adapter(tmp_path / "tuned", base)
    hub.repositories["acme/tuned"] = files_of(adapter)
    use_environment(monkeypatch, hub.online)

    def load():
        return open_bundle("acme/tuned" if is_on_hub else adapter, no_progress).manifest

    assert (load() == load(), len(exported)) == (True, 1)
    (base / "additional_chat_templates").mkdir()
    (base / "additional_chat_templates/tool_use.jinja").write_text("tools")
    assert (load().text.tool_use_template, len(exported)) == ("tools", 2)
    (base / "model.safetensors").write_bytes(b"half written")
    with pytest.raises(TreespecError, match="truncated"):
        load()
    shutil.rmtree(base)  # as a download may be, to free the disk
    assert load().text.tool_use_template == "tools"


def test_a_lora_is_exported_again_when_it_or_its_base_on_the_hub_changes(hub, tmp_path, exported, monkeypatch):
    use_environment(monkeypatch, hub.online)
    adapter = write_adapter(tmp_path / "tuned", "acme/story")
    first = open_bundle(adapter, no_progress).manifest
    edit_json(adapter / "adapter_config.json", lora_alpha=99)
    assert open_bundle(adapter, no_progress).manifest.files["weights.bin"] != first.files["weights.bin"]
    hub.commit, hub.repositories["acme/story"]["additional_chat_templates/tool_use.jinja"] = "2" * 40, b"tools"
    open_story()  # this downloads the newer commit
    assert [open_bundle(adapter, no_progress).manifest.text.tool_use_template for _ in range(2)] == ["tools"] * 2
    assert exported.count(str(adapter)) == 3


def test_each_revision_has_a_bundle_of_its_own(hub, exported, empty_home, monkeypatch):
    use_environment(monkeypatch, hub.online)
    hub.revisions = {"refs/pr/3": ("2" * 40, hub.repositories["acme/story"])}
    for name in ("acme/story", "acme/story@refs/pr/3", "acme/story@main", "hf.co/acme/story/tree/refs%2Fpr%2F3"):
        open_bundle(name, no_progress)
    assert exported == ["acme/story", "acme/story@refs/pr/3"]
    assert "Removed acme/story@refs/pr/3" in run_treespec("rm", "hf.co/acme/story/tree/refs/pr/3").stderr
    assert [path.name for path in (empty_home / "bundles").iterdir()] == ["acme--story"]


def test_a_template_that_reaches_the_hubs_cache_after_the_export_counts(hub, exported, tmp_path, monkeypatch):
    use_environment(monkeypatch, hub.online)
    open_story()
    hub.repositories["acme/story"]["additional_chat_templates/tool_use.jinja"] = b"tools"
    huggingface_hub.hf_hub_download("acme/story", "additional_chat_templates/tool_use.jinja")
    assert ([open_story().text.tool_use_template for _ in range(2)], len(exported)) == (["tools"] * 2, 2)


def test_a_newer_commit_that_lacks_a_shard_is_not_tried_at_every_start(hub, exported, monkeypatch):
    use_environment(monkeypatch, hub.online)
    open_story()
    hub.commit, files = "2" * 40, hub.repositories["acme/story"]
    files["model-1.safetensors"] = files.pop("model.safetensors")
    index = {"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}
    files["model.safetensors.index.json"] = json.dumps(index).encode()
    for name in files:
        huggingface_hub.hf_hub_download("acme/story", name)
    use_environment(monkeypatch, hub.online | {"HF_HUB_OFFLINE": "1"})
    assert ([open_story().hub_commits for _ in range(3)], len(exported)) == ([{"acme/story": COMMIT}] * 3, 2)


def test_a_name_from_the_list_stands_for_its_folder_and_then_for_its_bundle(data, tmp_path, exported):
    checkpoint = shutil.copytree(data / "storyteller", tmp_path / "my teller")
    drafter = shutil.copytree(data / "drafters/domino", tmp_path / "small")
    alone, pair = open_bundle(checkpoint, no_progress), open_bundle(checkpoint, no_progress, drafter=drafter)
    assert (open_bundle("my teller", no_progress), len(exported)) == (alone, 2)
    assert open_bundle("my teller", no_progress, drafter="small") == pair
    edit_json(checkpoint / "generation_config.json", top_k=5)
    assert (changed := open_bundle("my teller", no_progress)).manifest.sampling["top_k"] == 5

    namesake = shutil.copytree(checkpoint, tmp_path / "other" / "my teller")
    other = open_bundle(namesake, no_progress)
    with pytest.raises(TreespecError, match="Several models are listed as my teller"):
        open_bundle("my teller", no_progress)
    shutil.rmtree(other.folder)
    shutil.rmtree(checkpoint)
    assert open_bundle("my teller", no_progress) == changed
