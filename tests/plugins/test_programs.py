"""Programs and plugin nodes as bundles store them, and the models that get none."""

from dataclasses import replace

import pytest

from treespec.backends.nvidia.kernel_support import kernel_refusal, replay_refusal
from treespec.bundle.manifest import Bundle
from treespec.bundle.schema import LinearLayers
from treespec.core.layers import LinearAttentionSpec
from treespec_trt import CudaError
from treespec_trt.attention import Attention, AttentionSettings
from treespec_trt.hidden_log import LogHidden
from treespec_trt.operation import Tensor
from treespec_trt.packing import Format
from treespec_trt.plugin_node import PluginNode
from treespec_trt.program import Node
from treespec_trt.search import CANDIDATES


@pytest.fixture
def manifest(data):
    return replace(Bundle.open(data / "format-1" / "drafted-bundle").manifest, precision="int4")


def test_settings_that_an_earlier_release_stored_keep_their_meaning():
    def read(operation, settings):
        record = {"operation": operation, "settings": settings, "inputs": {}, "outputs": {}, "rows": None}
        return Node.from_record(record).operation

    heads = {"heads": 4, "kv_heads": 2, "head_dim": 32, "frequencies": [1.0], "amplitude": 1.0, "scale": 0.2}
    rest = {"softcap": 0.0, "window": 0, "causal": True, "is_fp16": False, "norm_epsilon": 1e-6, "reach": 256}
    attention = read("Attention", heads | rest)
    assert attention.bits == 8 and not attention.defines()["SKIPS_FIRST"]
    assert not AttentionSettings.from_json('{"heads": 4, "kv_heads": 2, "head_dim": 32}').defines()["HIDES_LATER"]
    sizes = {"depth": 7, "plain_depths": 0, "top": 128, "hidden": 64, "vocab": 512, "table_width": 64, "table_bits": 8}
    search = read("BeamSearch", sizes | {"rank": 64, "readout_bits": 8, "state": 0})
    assert (search.candidates, search.is_gated) == (64, False)
    assert read("Product", {"inputs": 64, "widths": [8, 8], "bits": [4, 8]}).formats == [Format.INT4, Format.INT8]
    assert read("Experts", {"hidden": 64, "width": 64, "bits": 8, "count": 4, "chosen": 2}).down_bits is None
    with pytest.raises(ValueError, match="260 is not a valid Format"):
        read("Product", {"inputs": 64, "widths": [8], "bits": [260]})


def test_a_node_stores_no_setting_that_is_at_its_default():
    """So a release that lacks the newer settings can still read a program that needs none of them."""
    node = Node(Attention(4, 2, 32, causal=True), {}, {})
    assert node.to_record()["settings"] == {"heads": 4, "kv_heads": 2, "head_dim": 32, "causal": True}
    assert Node.from_record(node.to_record()) == node


def test_a_plugin_that_gets_a_copy_of_a_log_fails():
    log = Tensor.log_of(8)
    node = PluginNode(LogHidden(8), {"hidden": Tensor.rows_of(8), "past_log": log}, {"present_log": log})
    with pytest.raises(CudaError, match=r"a copy of .* log"):
        node.launches(None, [(1, 3, 8), log.shape], [256, 512, 1024], workspace=0)


def test_a_model_or_a_selector_that_the_kernels_cannot_run_is_refused_by_name(manifest):
    def with_linear(key_dim):
        linear = LinearLayers(1, LinearAttentionSpec(2, 4, key_dim, 64, 4))
        return replace(manifest, shape=replace(manifest.shape, linear=linear), block_drafter=None)

    def with_selector(candidates):
        shape = replace(manifest.block_drafter.shape, hidden=64)
        return replace(manifest, block_drafter=replace(manifest.block_drafter, shape=shape, candidates=candidates))

    assert kernel_refusal(with_linear(128)) is None and kernel_refusal(with_selector(CANDIDATES)) is None
    assert "key size is 48" in kernel_refusal(with_linear(48))
    assert "key size is 48" in replay_refusal(replace(with_linear(48), precision="fp16"))
    assert "65 candidates" in kernel_refusal(with_selector(CANDIDATES + 1))
