"""Running the commands as a user would."""

import os
import subprocess
import sys


def run_module(module, *arguments, stdin=b"", env=(), **settings):
    result = subprocess.run(
        [sys.executable, "-m", module, *map(str, arguments)],
        input=stdin,
        capture_output=True,
        env=os.environ | dict(env),
        timeout=600,
        **settings,
    )
    result.stdout, result.stderr = result.stdout.decode(), result.stderr.decode()
    return result


def run_treespec(*arguments, **settings):
    return run_module("treespec", *arguments, **settings)


def run_export(*arguments, **settings):
    return run_module("treespec_export", *arguments, **settings)


def succeeded(result):
    assert result.returncode == 0, result.stderr
    return result.stdout


def assert_one_error(result, *words):
    lines = result.stderr.splitlines()  # besides errors, they name stages and the device
    errors = [line for line in lines if not line.endswith("...") and not line.startswith("The model runs on")]
    assert result.returncode != 0
    assert result.stdout == ""
    assert len(errors) == 1, result.stderr
    assert errors[0].startswith("Error: ")
    for word in words:
        assert word in errors[0]
