"""Stored JSON is checked for its format, its version and the type of every field."""

import json
import subprocess
import sys
from dataclasses import dataclass

import msgspec
import pytest

from treespec.errors import NewerFormatError, TreespecError
from treespec.utils.records import FileFormat, read_versioned

FORMAT = FileFormat("treespec-test", 2, "a test's file")


class Chain(msgspec.Struct, tag_field="kind", tag="chain"):
    depth: int


class Block(msgspec.Struct, tag_field="kind", tag="block"):
    size: int


@dataclass(frozen=True)
class Stored:
    count: int
    drafters: list[Chain | Block]


def read(tmp_path, **changes):
    stored = FORMAT.header | {"count": 3, "drafters": [{"kind": "block", "size": 8}, {"kind": "chain", "depth": 2}]}
    (tmp_path / "file.json").write_text(json.dumps(stored | changes))
    return read_versioned(Stored, tmp_path / "file.json", FORMAT, "Make another.")


@pytest.mark.parametrize("changes", [{}, {"format_version": 1}, {"unknown": []}])
def test_a_record_with_a_tagged_union_is_read(tmp_path, changes):
    assert read(tmp_path, **changes) == Stored(3, [Block(8), Chain(2)])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"format": "other"}, "is not a test's file"),
        ({"format_version": True}, "is not a test's file"),
        ({"format_version": 0}, "is not a test's file"),
        ({"count": "3"}, "damaged.*count"),
        ({"count": True}, "damaged.*count"),
        ({"drafters": [{"kind": "block"}]}, r"damaged.*size.*drafters\[0\]"),
        ({"drafters": [{"kind": "tree"}]}, r"damaged.*drafters\[0\].kind"),
    ],
)
def test_a_fault_is_named_with_the_file_and_the_remedy(tmp_path, changes, words):
    with pytest.raises(TreespecError, match=f"file.json .*{words}.*Make another"):
        read(tmp_path, **changes)


def test_a_newer_version_is_reported_before_any_field(tmp_path):
    with pytest.raises(NewerFormatError, match=r"version 3.*Upgrade"):
        read(tmp_path, format_version=3, count=None)


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "treespec", "--help"]
    imported = {
        line.split()[-1] for line in subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    }
    assert "click" in imported
    assert not imported & {"msgspec", "numpy", "packaging", "rich"}
