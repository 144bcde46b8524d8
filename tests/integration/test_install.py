"""The package does its main job when it is installed outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from checkpoints import make_checkpoint
from treespec.backends.cpu.native import choose_kernels

ROOT = Path(__file__).parents[2]


def check(*command, **settings):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600, **settings)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def built_wheel(source):
    check(sys.executable, "-m", "build", "--no-isolation", source)  # by way of the source distribution
    return next((source / "dist").glob("*.whl"))


def git_url(source):
    check("git", "init", "--quiet", cwd=source)
    check("git", "add", ".", cwd=source)
    check("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-qm", "Test", cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.skipif(sys.platform == "win32" or not shutil.which("git"), reason="needs git and POSIX scripts")
@pytest.mark.parametrize("package", [built_wheel, git_url])
def test_an_installed_package_exports_and_answers(package, data, stories, tmp_path, empty_home):
    source, site = tmp_path / "source", tmp_path / "site"
    built = ("auto-*", "operators-*")  # so that the install must compile both libraries itself
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "venv", "dist", "tests", *built))
    shutil.copy(ROOT / ".gitignore", source)  # it lists the libraries, so they ship only if the build hook adds them
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index"]
    check(*install, "--target", site, package(source))
    shutil.rmtree(source)

    elsewhere = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    where = "import treespec, treespec_export; print(treespec.__file__, treespec_export.__file__, sep='\\n')"
    assert all(Path(file).is_relative_to(site) for file in check(sys.executable, "-c", where, **elsewhere).splitlines())
    assert {path.name for path in (site / "treespec_profiles").glob("*.json")} == {
        path.name for path in (ROOT / "profiles").glob("*.json")
    }

    both_load = "import treespec_cpu as cpu, treespec.drafters.ngram.native as drafter\n"
    both_load += "print(cpu.load_library().path, drafter.load_library()._name)"
    libraries = check(sys.executable, "-c", both_load, **elsewhere).split()
    assert [Path(library).is_relative_to(site) for library in libraries] == [True, True]
    assert {path.name for path in (site / "treespec_trt/kernels").iterdir()} >= {"attention.cu", "ptx.cuh"}
    check(site / "bin/treespec-export", data / "storyteller", "-o", "bundle", "--precision", "fp32", **elsewhere)
    reply = json.loads(check(site / "bin/treespec", "run", "bundle", stories[0]["prompt"], "--json", **elsewhere))
    assert reply["token_ids"] == stories[0]["greedy_ids"]

    # The default export is in int4, and must run on treespec's own operators. The profile that it measures names them.
    assert "Ada" in check(site / "bin/treespec", "run", data / "storyteller", stories[0]["prompt"], **elsewhere)
    keys = [json.loads(path.read_text())["setup"] for path in (empty_home / "profiles").glob("*.json")]
    assert [key["operators"] for key in keys if key["precision"] == "int4"] == [choose_kernels()[0]]

    # The built-in prompts need a longer context than the storyteller has.
    roomy = make_checkpoint(tmp_path / "roomy", max_position_embeddings=8192)
    check(site / "bin/treespec-export", roomy, "-o", "roomy-bundle", "--warm-prompts", 0, **elsewhere)
    assert "all" in check(site / "bin/treespec", "bench", "roomy-bundle", "--max-tokens", 3, **elsewhere)
    assert (site / "treespec" / "py.typed").is_file()

    # The clone is gone, so the advice for an extra must not need it.
    advise = "from treespec.utils.extras import install_advice; print(install_advice('package'))"
    advice = check(sys.executable, "-c", advise, **elsewhere)
    assert all(word in advice for word in (sys.executable, "pyinstaller", "uvicorn"))
