"""The notice for text that is piped to `treespec run` beside a prompt."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from treespec.cli.run import _report_unread_input

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX terminals, sockets or /dev/stdin")


@pytest.fixture
def is_noticed(monkeypatch, capsys):
    def is_noticed(stdin, prompt="Summarise:", file=None):
        monkeypatch.setattr(sys, "stdin", stdin)
        _report_unread_input(prompt, file and Path(file))
        output, notice = capsys.readouterr()
        assert output == ""
        return "--file -" in notice

    return is_noticed


@pytest.mark.parametrize(("text", "is_open"), [(b"text", True), (b"text", False), (b"", True), (b"", False)])
def test_a_pipe_is_noticed_until_its_end_and_never_read(is_noticed, text, is_open):
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb") as reader, os.fdopen(writing, "wb", buffering=0) as writer:
        writer.write(text)
        if not is_open:
            writer.close()
        assert is_noticed(reader) == (bool(text) or is_open)
        writer.close()
        assert reader.read() == text


def test_a_redirected_file_is_noticed_unless_it_is_the_prompt_or_at_its_end(is_noticed, tmp_path):
    for name in ("text.txt", "other.txt"):
        (tmp_path / name).write_text("text")
    with (tmp_path / "text.txt").open("rb") as file:
        assert is_noticed(file)
        assert is_noticed(file, None, tmp_path / "other.txt")
        assert not is_noticed(file, None)
        assert not is_noticed(file, file="-")
        assert not is_noticed(file, file=tmp_path / "text.txt")
        assert file.read() == b"text"
        assert not is_noticed(file)


def test_the_null_device_and_a_closed_stream_are_not_noticed(is_noticed):
    with Path(os.devnull).open() as null:
        assert not is_noticed(null)
    assert not is_noticed(null)


@posix_only
def test_a_socket_is_noticed_and_a_terminal_is_not(is_noticed):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.send(b"text")
        assert is_noticed(ours)
    controller, device = os.openpty()
    with os.fdopen(controller, "wb", buffering=0) as keyboard, os.fdopen(device, "rb") as terminal:
        keyboard.write(b"typed ahead\n")
        assert not is_noticed(terminal)


def test_run_answers_beside_an_idle_pipe(story_bundle, stories):
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb") as reader, os.fdopen(writing, "wb"):
        command = [sys.executable, "-m", "treespec", "run", story_bundle, stories[0]["prompt"], "--tree", "off"]
        result = subprocess.run(command, stdin=reader, capture_output=True, text=True, timeout=600, check=True)
    assert result.stdout == stories[0]["greedy_text"].removesuffix("<|im_end|>") + "\n"
    assert result.stderr.count("--file -") == 1
    assert "cut off" not in result.stderr
