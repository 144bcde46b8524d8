"""The way in which a child process ends decides the class of the error, whatever the child has written."""

import os
import sys

import pytest

from treespec.errors import BackendError, InvalidRequestError, NewerFormatError, ResourceError, TreespecError
from treespec.utils.progress import no_progress
from treespec.utils.subprocesses import run_child

CHILD = """
import errno, os, signal, sys
from treespec.errors import *
from treespec.utils.subprocesses import report, reporting

print(sys.argv[2], file=sys.stderr, flush=True)
with reporting():
    exec(sys.argv[1])
"""
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals")


@pytest.mark.parametrize("stderr", ["", "out of memory"])
@pytest.mark.parametrize(
    ("code", "expected", "words"),
    [
        ("raise BackendError('Free some memory.')", BackendError, "Free some memory"),
        ("raise ResourceError('Try later.')", ResourceError, "Try later"),
        ("raise NewerFormatError('Upgrade.')", NewerFormatError, "Upgrade"),
        ("raise OptionError('top_k', 'is wrong.')", InvalidRequestError, "top-k is wrong"),
        ("raise TreespecError('No such file.')", TreespecError, "No such file"),
        ("bytearray(1 << 60)", ResourceError, "not enough memory"),
        ("raise OSError(errno.ENOSPC, 'No space')", ResourceError, "No space"),
        ("raise OSError(errno.EACCES, 'Not allowed')", TreespecError, "Not allowed"),
        ("1 / 0", BackendError, "ZeroDivisionError.*Report it"),
        ("os._exit(3)", BackendError, "status 3.*Report it"),
        pytest.param("os.kill(os.getpid(), signal.SIGKILL)", ResourceError, "The job was killed", marks=posix_only),
        pytest.param("os.kill(os.getpid(), signal.SIGTERM)", ResourceError, "The job was killed", marks=posix_only),
    ],
)
def test_the_parent_raises_the_class_of_the_childs_failure(tmp_path, monkeypatch, code, stderr, expected, words):
    (tmp_path / "child.py").write_text(CHILD)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with pytest.raises(TreespecError, match=words) as raised:
        run_child("child", [code, stderr], no_progress, "The job", "Report it.")
    assert raised.type is expected
