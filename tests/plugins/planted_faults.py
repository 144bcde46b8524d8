"""Plants faults in a copy of the kernels' source, to show that a check can fail."""

import shutil

from treespec_trt import compiler


def plant(tmp_path, monkeypatch, file, edits):
    """Compile the kernels with these replacements in one file, for the rest of the test."""
    kernels = shutil.copytree(compiler._KERNELS, tmp_path / "kernels")
    source = (kernels / file).read_text()
    for right, wrong in edits.items():
        assert source.count(right) == 1
        source = source.replace(right, wrong)
    (kernels / file).write_text(source)
    monkeypatch.setattr(compiler, "_KERNELS", kernels)
