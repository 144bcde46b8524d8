"""The advice for a missing extra fits the way in which treespec was installed."""

import json
import shlex
import sys

import pytest

from treespec.utils.extras import install_advice

METADATA = """\
Name: treespec-llm
Version: 1
Requires-Dist: click>=8
Requires-Dist: numpy; python_version >= '3'
Requires-Dist: fastapi>=0.115; extra == 'serve'
Requires-Dist: elsewhere; sys_platform == 'none' and extra == 'serve'
Requires-Dist: treespec-llm[serve]; extra == 'package'
Requires-Dist: pyinstaller; extra == 'package'
Requires-Dist: onnxruntime-gpu[cuda]; extra == 'cuda'
"""


@pytest.fixture
def record(tmp_path, monkeypatch):
    """The metadata's folder of an installation that is found before the real one."""
    (folder := tmp_path / "treespec_llm-1.dist-info").mkdir()
    (folder / "METADATA").write_text(METADATA)
    monkeypatch.syspath_prepend(tmp_path)
    return folder


@pytest.mark.parametrize(
    ("extras", "packages"),
    [
        (["serve"], ["fastapi>=0.115"]),
        (["package", "serve", "cuda"], ["fastapi>=0.115", "pyinstaller", "onnxruntime-gpu[cuda]"]),
    ],
)
def test_the_command_names_this_python_and_what_the_extras_add(record, monkeypatch, extras, packages):
    monkeypatch.setattr(sys, "executable", "/my apps/python")
    assert shlex.split(install_advice(*extras)) == ["Run:", "/my apps/python", "-m", "pip", "install", *packages]


@pytest.mark.parametrize("origin", [{"vcs_info": {}}, {"archive_info": {}}, {"dir_info": {"editable": False}}])
def test_only_an_editable_installation_is_sent_to_its_clone(record, origin):
    (record / "direct_url.json").write_text(json.dumps(origin))
    assert "fastapi" in install_advice("serve")
    (record / "direct_url.json").write_text(json.dumps({"dir_info": {"editable": True}}))
    assert 'pip install ".[serve]"' in install_advice("serve")
