"""Text reads the same however it was saved, and what is not text gets one clear message."""

import errno
import io
import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from treespec import TreespecError
from treespec.utils import files

BOM = "\ufeff"
WIDE = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
NEWLINES = st.sampled_from(["\n", "\r\n", "\r"])
LINES = st.lists(st.text(st.characters(codec="utf-8", exclude_characters=f"\0\r\n{BOM}")), min_size=1, max_size=4)


def read_whole(content):
    return files.read_stream(io.BytesIO(content), "notes.txt")


def read_by_line(content):
    return list(files.read_lines(io.BytesIO(content), "notes.txt"))


def assert_reads_as(content, lines):
    assert read_whole(content) == "".join(f"{line}\n" for line in lines)
    assert read_by_line(content) == lines


@given(LINES, NEWLINES)
@example(["é"], "\n")
@example(["你好"], "\n")
@example(["\x1b[31m红色\x1b[0m"], "\n")
@example(["ÿþ"], "\n")
def test_utf_8_is_never_misread(lines, newline):
    assert_reads_as("".join(line + newline for line in lines).encode(), lines)


@given(LINES, NEWLINES, st.sampled_from(["utf-8", *WIDE]))
def test_any_text_after_a_byte_order_mark_is_read(lines, newline, encoding):
    assert_reads_as((BOM + "".join(line + newline for line in lines)).encode(encoding), lines)


@given(st.sampled_from(["Hi", "¿Qué", "{ ", "  "]), LINES, NEWLINES, st.sampled_from(WIDE))
def test_text_that_begins_in_latin_1_needs_no_byte_order_mark(start, lines, newline, encoding):
    lines = [start + lines[0], *lines[1:]]
    assert_reads_as("".join(line + newline for line in lines).encode(encoding), lines)


@given(st.dictionaries(st.text(), st.text()), st.sampled_from(["utf-8", *WIDE]), st.sampled_from(["", BOM]), NEWLINES)
def test_json_is_read_in_any_unicode_encoding(tmp_path, value, encoding, mark, newline):
    text = json.dumps(value, ensure_ascii=False, indent=1).replace("\n", newline)
    (tmp_path / "file.json").write_bytes((mark + text).encode(encoding))
    assert files.read_json_object(tmp_path / "file.json", "") == value


@pytest.mark.parametrize("read", [read_whole, read_by_line])
@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("café au lait".encode("cp1252"), "Save it as UTF-8"),
        ("Привет, как дела?".encode("utf-16-le"), "Save it as UTF-8"),
        ("cut short".encode("utf-16")[:-1], "Save it as UTF-8"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "binary"),
        (b"\0\0\0 ftypisom\0\0\2\0", "binary"),
        (b"one\0two\0", "binary"),
        (b"x" * 101, "limit"),
    ],
)
def test_what_is_not_text_is_refused(monkeypatch, read, content, words):
    monkeypatch.setattr(files, "MAX_TEXT_BYTES", 100)
    with pytest.raises(TreespecError, match=f"notes.txt .*{words}"):
        read(content)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16-le"])
def test_a_pipe_yields_each_line_before_the_next_is_written(encoding):
    reading, writing = os.pipe()
    with (
        os.fdopen(reading, "rb") as source,
        ThreadPoolExecutor() as pool,
        os.fdopen(writing, "w", encoding=encoding) as sink,
    ):
        lines = files.read_lines(source, "Standard input")
        for line in ("é", "", "你好"):
            print(line, file=sink, flush=True)
            assert pool.submit(next, lines).result(timeout=30) == line
        lines.close()
        assert not source.closed


def test_the_lines_before_an_invalid_one_are_yielded():
    lines = files.read_lines(io.BytesIO(b"one\ncaf\xe9\n"), "notes.txt")
    assert next(lines) == "one"
    with pytest.raises(TreespecError, match="Line 2 of notes"):
        next(lines)


@pytest.mark.parametrize(
    ("platform", "number", "is_retried"),
    [("win32", errno.EACCES, True), ("linux", errno.EACCES, False), ("linux", errno.ENOTEMPTY, True)],
)
def test_a_rename_is_retried_only_if_the_cause_may_pass(monkeypatch, platform, number, is_retried):
    rename = mock.Mock(side_effect=[OSError(number, "In the way"), None])
    monkeypatch.setattr(files, "sys", SimpleNamespace(platform=platform))
    with nullcontext() if is_retried else pytest.raises(OSError, match="In the way"):
        files.retry_rename(rename)
    assert rename.call_count == 1 + is_retried
