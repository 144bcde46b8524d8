"""Models by name: the cache of bundles, and the hub, played by a server on loopback."""

import hashlib
import json
import os
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import treespec
from checkpoints import edit_json
from commands import assert_one_error, run_export, run_treespec, succeeded
from treespec import TreespecError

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
            path = self.path.partition("?")[0]
            model = "/".join(path.removeprefix("/api/models").split("/")[1:3])
            if model not in repositories:
                self.answer(401, b"", {"X-Error-Code": "RepoNotFound"})
            elif path.startswith("/api/"):
                siblings = [{"rfilename": name} for name in repositories[model]]
                self.answer(200, json.dumps({"id": model, "sha": COMMIT, "siblings": siblings}).encode(), {})
            elif model == "acme/gated":
                self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
            else:
                server.downloads.add(name := path.rpartition("/")[2])
                body = repositories[model][name]
                self.answer(200, body, {"ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": COMMIT})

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
        server.downloads = set()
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
