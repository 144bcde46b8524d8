"""The chat window, offscreen, and the recipe that freezes it."""

import os
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from runpy import run_path

import pytest

import treespec
from checkpoints import quick_export
from gpu_models import wide_checkpoint
from scripted import reciting_model
from treespec import TreespecError
from treespec.backends.nvidia.startup.engines import EngineKey, find_engine_problem, provide_engine
from treespec.utils import subprocesses
from treespec.utils.progress import no_progress

EXAMPLES = Path(__file__).parents[2] / "examples"
needs_rtx = pytest.mark.skipif(not find_spec("tensorrt_rtx"), reason="needs TensorRT-RTX")


@pytest.fixture
def open_window(monkeypatch):
    monkeypatch.setenv("QT_QPA_PLATFORM", "offscreen")
    widgets = pytest.importorskip("PySide6.QtWidgets", exc_type=ImportError)  # it needs the system's OpenGL libraries
    application, windows = widgets.QApplication.instance() or widgets.QApplication([]), []

    def wait_until(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            application.processEvents()
            time.sleep(0.002)

    def open_window(load):
        windows.append(run_path(EXAMPLES / "chat_window.py")["ChatWindow"](load))
        windows[-1].show()
        return windows[-1], wait_until

    yield open_window
    for window in windows:
        window.close()


def test_the_window_streams_stops_and_goes_on(open_window):
    model = reciting_model(lambda prompt: "<b>Done</b>" if "Enough" in prompt else "on " * 9999, context=20_000)
    window, wait_until = open_window(lambda progress: model)

    def send(text):
        wait_until(window.entry.isEnabled)
        window.entry.setText(text)
        window.entry.returnPressed.emit()

    send("Go")
    wait_until(lambda: "on on" in window.transcript.toPlainText())
    window.stop.click()
    wait_until(lambda: "cancelled" in window.status.text())
    send("Enough")
    wait_until(window.entry.isEnabled)
    assert window.transcript.toPlainText().endswith("Enough\n<b>Done</b>\n\n")
    assert not window.stop.isEnabled()
    send("x" * 30_000)
    assert "context of 20000" in window.status.text()
    window.close()
    with pytest.raises(TreespecError, match="closed"):
        model.reset()


def test_the_window_says_why_a_model_does_not_load(open_window, tmp_path):
    window, wait_until = open_window(lambda progress: treespec.load(tmp_path, progress=progress))
    wait_until(window.status.text)
    assert str(tmp_path) in window.status.text()


def build_engine_through(program, tmp_path, monkeypatch):
    """As a frozen app would, whose only executable is itself."""
    bundle = quick_export(wide_checkpoint(tmp_path / "model"), "int4", "gpu-bundle", ["cuda"])
    key = EngineKey.of("tensorrt-rtx", bundle, 256, [89])
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    monkeypatch.setattr(sys, "executable", str(program))
    monkeypatch.setattr(subprocesses, "_is_prepared", False)
    with pytest.raises(TreespecError, match="freeze_support"):
        provide_engine(key, bundle, no_progress)
    treespec.freeze_support()
    assert find_engine_problem(provide_engine(key, bundle, no_progress), key) is None
    with pytest.raises(TreespecError, match="no exporter"):
        treespec.load(tmp_path / "model")


@needs_rtx
@pytest.mark.skipif(sys.platform == "win32", reason="the stand-in for an app is a script")
def test_a_frozen_app_builds_an_engine_without_starting_over(tmp_path, monkeypatch, empty_home):
    app = tmp_path / "app"
    lines = ["import sys, treespec", "sys.frozen = True", "treespec.freeze_support()", "sys.exit('It started over')"]
    app.write_text("\n".join([f"#!{sys.executable}", *lines]))
    app.chmod(0o700)
    build_engine_through(app, tmp_path, monkeypatch)


@pytest.mark.large
@pytest.mark.parametrize("flags", [[], pytest.param(["--gpu"], marks=needs_rtx)])
def test_the_recipe_freezes_an_app_without_the_exporter(
    story_bundle, stories, tmp_path, monkeypatch, empty_home, flags
):
    recipe = [sys.executable, "-m", "PyInstaller", EXAMPLES / "chat_window.spec", "--", story_bundle, *flags]
    subprocess.run(recipe, cwd=tmp_path, check=True)
    app = (tmp_path / "dist/chat_window").rename(tmp_path / "modèle 模型") / "chat_window"
    bare = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    result = subprocess.run([app, "--say", stories[0]["prompt"]], capture_output=True, text=True, env=bare)
    assert result.stdout.strip() == stories[0]["greedy_text"].removesuffix("<|im_end|>"), result.stderr
    assert "'treespec_export" not in (tmp_path / "build/chat_window/PYZ-00.toc").read_text()
    if flags:
        build_engine_through(app, tmp_path, monkeypatch)
