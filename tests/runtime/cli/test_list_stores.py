"""What `treespec list` finds in Ollama's and LM Studio's folders."""

import json
import os
import sys

import pytest
from click.testing import CliRunner

from commands import run_treespec, succeeded
from stores import LIBRARY, add_to_ollama, put, snapshot
from treespec import cli
from treespec.bundle.places import locate


@pytest.fixture
def user(tmp_path, empty_home, monkeypatch):
    """A user's home folder, in which both programs have their default places."""
    user = tmp_path / "user"
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(user))
    monkeypatch.setenv("OLLAMA_MODELS", str(user / ".ollama/models"))  # which keeps the service's store out
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hf"))
    for variable in ("LMSTUDIO_HOME", "XDG_CONFIG_HOME"):
        monkeypatch.delenv(variable, raising=False)
    return user


def listed(*flags):
    return CliRunner().invoke(cli.treespec, ["list", *flags], catch_exceptions=False).stdout


def entries():
    return json.loads(listed("--stores", "--json"))


def test_each_model_is_listed_once_under_a_name_that_works(user):
    add_to_ollama(user / ".ollama/models", f"{LIBRARY}/qwen3/4b", model=b"GGUF" * 5, projector=b"GGUF")
    add_to_ollama(user / ".ollama/models", f"{LIBRARY}/torn/latest").write_text("{")
    put(user / ".ollama/models/manifests" / LIBRARY / "qwen3/.DS_Store")
    acme = user / ".lmstudio/models/acme"
    for name in (
        *("a/a-Q4_0.gguf", "a/a-Q8_0.gguf", "a/mmproj-a.gguf", "a/downloading_a-F16.gguf.part", "a/config.json"),
        *("b/Q8_0/b-00001-of-00002.gguf", "b/Q8_0/b-00002-of-00002.gguf", "c/c-00002-of-00002.gguf"),
        *("mlx/config.json", "mlx/model.safetensors", "mlx/tokenizer.json", "stray.txt"),
    ):
        put(acme / name)
    before = snapshot(user)
    assert [(each["model"], each["store"], each["bytes"], bool(each["problem"])) for each in entries()] == [
        ("ollama:qwen3:4b", "Ollama", 20, False),
        ("ollama:torn:latest", "Ollama", 0, True),
        (str(acme / "a/a-Q4_0.gguf"), "LM Studio", 4, False),
        (str(acme / "a/a-Q8_0.gguf"), "LM Studio", 4, False),
        (str(acme / "b/Q8_0/b-00001-of-00002.gguf"), "LM Studio", 8, False),
        (str(acme / "c/c-00002-of-00002.gguf"), "LM Studio", 4, True),
        (str(acme / "mlx"), "LM Studio", 12, False),
    ]
    assert all(str(locate(each["model"])) == each["model"] for each in entries() if not each["problem"])
    assert [(line.split()[0], line.split()[-1]) for line in listed().splitlines()[:3]] == [
        ("MODEL", "IMPORTED"),
        ("ollama:qwen3:4b", "no"),
        ("ollama:torn:latest", "unusable"),
    ]
    assert (listed("--json"), listed("--downloads"), snapshot(user)) == ("[]\n", "", before)


def test_the_table_of_bundles_comes_first_and_is_unchanged(user, empty_home):
    (empty_home / "bundles/broken").mkdir(parents=True)
    alone = listed()
    put(user / ".lmstudio/models/acme/a/a.gguf")
    assert listed() == f"{alone}\n{listed('--stores')}"


@pytest.mark.parametrize(
    ("files", "models"),
    [
        ({}, ".cache/lm-studio/models"),
        ({".lmstudio-home-pointer": "{user}/moved\r\n"}, "moved/models"),
        ({".lmstudio-home-pointer": "{user}/.lmstudio"}, ".lmstudio/models"),
        ({".lmstudio/settings.json": "{settings}"}, "disk"),
        ({".lmstudio-home-pointer": "{user}/moved", "moved/settings.json": "{settings}"}, "disk"),
        pytest.param(
            {".config/LM Studio/settings.json": "{settings}"},
            "disk",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="the place differs by system"),
        ),
        ({".lmstudio-home-pointer": "\0", ".lmstudio/settings.json": '{{"downloadsFolder": 1}}'}, ".lmstudio/models"),
        ({".lmstudio/settings.json": '{{"downloadsFolder": "/\\u0000"}}'}, ".lmstudio/models"),
        ({".lmstudio/settings.json": "[", ".cache/lm-studio": ""}, ".lmstudio/models"),
    ],
)
def test_a_moved_folder_is_found_and_damaged_settings_are_passed_over(user, files, models):
    for name, text in files.items():
        put(user / name, text.format(user=user, settings=json.dumps({"downloadsFolder": str(user / "disk")})).encode())
    model = put(user / models / "acme/a/a.gguf")
    assert [each["model"] for each in entries()] == [str(model)]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_odd_entries_neither_control_the_terminal_nor_stop_the_list(user):
    folder = user / ".lmstudio/models/acme/a"
    names = [put(folder / name) for name in ("\x1b[2Jx\nfake  row.gguf", os.fsdecode(b"\xff.gguf"))]
    os.mkfifo(folder / "pipe.gguf")
    (folder / "loop").symlink_to("loop")
    (folder / "again").symlink_to(".")
    (folder / "broken.gguf").symlink_to("absent")
    text = succeeded(run_treespec("list"))
    assert (len(text.splitlines()), "\x1b" in text) == (3, False)
    assert [each["model"] for each in entries()] == list(map(str, names))
