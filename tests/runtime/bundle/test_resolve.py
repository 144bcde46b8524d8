"""Models by name: the cache of bundles, and the hub, played by a server on loopback."""

import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import treespec
from checkpoints import edit_json
from commands import assert_one_error, run_export, run_treespec, succeeded
from treespec import TreespecError
from treespec.bundle.manifest import Bundle
from treespec.bundle.resolve import open_bundle
from treespec.bundle.schema import EXPORTER_REVISION
from treespec.utils.progress import no_progress

COMMIT = "1" * 40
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

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests += 1
            path = self.path.partition("?")[0]
            model = "/".join(path.removeprefix("/api/models").split("/")[1:3])
            if model not in repositories:
                self.answer(401, b"", {"X-Error-Code": "RepoNotFound"})
            elif path.startswith("/api/"):
                siblings = [{"rfilename": name} for name in repositories[model]]
                self.answer(200, json.dumps({"id": model, "sha": server.commit, "siblings": siblings}).encode(), {})
            elif model == "acme/gated":
                self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
            else:
                server.downloads.add(name := path.rpartition("/")[2])
                body = repositories[model][name]
                self.answer(200, body, {"ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": server.commit})

        do_HEAD = do_GET

        def answer(self, status, body, headers):
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))  # ours, and never listening
        server.downloads, server.requests, server.commit, server.repositories = set(), 0, COMMIT, repositories
        shared = {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_CACHE": str(tmp_path / "hf" / "hub"), "HF_TOKEN": ""}
        shared |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"}
        server.online = shared | {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        server.unreachable = shared | {"HF_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}"}
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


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
    first = run_treespec("run", "acme/story", *ASK, env=hub.online)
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
    [("./absent", "no folder"), ("/a/b", "no folder"), ("", "folder or"), (None, "folder or"), (__file__, "is a file")],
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
