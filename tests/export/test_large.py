"""Memory while converting, and weights past protobuf's limit of 2 GB."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from checkpoints import bundle_logits, make_checkpoint, quick_export, random_ids, reference_logits, reference_model

WIDE = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16, "dtype": torch.bfloat16}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("precision", ["int4", "fp32"])
def test_conversion_never_holds_the_whole_checkpoint(tmp_path, precision):
    """The limit is 1.5 times the checkpoint plus 500 MB. The test asks for far less, so that a small model can fail."""
    folder = make_checkpoint(tmp_path / "model", **WIDE)
    script = (
        "import pathlib, re, sys; from treespec_export.pipeline import export\n"
        "peak = lambda: 1024 * int(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1])\n"
        "before = peak(); export(sys.argv[1], pathlib.Path(sys.argv[2]), precision=sys.argv[3], warm_prompts=0)\n"
        "print(before, peak() - before)"
    )
    output = subprocess.check_output([sys.executable, "-c", script, folder, tmp_path / "bundle", precision])
    before, growth = map(int, output.split())
    assert before < 500e6
    assert growth < (folder / "model.safetensors").stat().st_size / 2
    shutil.rmtree(tmp_path)


@pytest.mark.large
def test_weights_over_two_gigabytes(tmp_path):
    folder = make_checkpoint(tmp_path / "model", **WIDE, num_hidden_layers=10)
    bundle, ids = quick_export(folder), random_ids(8)
    assert max(tensor.offset for tensor in bundle.manifest.tensors.values()) > 2**31
    found, expected = bundle_logits(bundle, ids), reference_logits(reference_model(folder), ids)
    assert np.corrcoef(found.ravel(), expected.ravel())[0, 1] > 0.999
    shutil.rmtree(tmp_path)
