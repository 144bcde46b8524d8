"""What an import's encodings change in its latency profile and in the estimates of its costs."""

from dataclasses import replace

import pytest

from block_formats import BLOCK_32, INT8, MINIMA_32, SIX_BITS, quantized_as
from checkpoints import make_checkpoint
from gemma4_checkpoints import make_gemma4
from treespec.bundle.drafter_costs import Target
from treespec.bundle.schema import TARGET
from treespec.engine.backend_selection import cpu_profile_key
from treespec.profiling.profile import Profile, find_profile
from treespec.utils.progress import no_progress
from treespec_export.steps.sources import read_source


def like_q4_k_m(*wide_layers):
    return lambda name: SIX_BITS if any(f"layers.{each}.mlp.down" in name for each in wide_layers) else MINIMA_32


@pytest.fixture(scope="module")
def manifest_of(tmp_path_factory):
    root, sizes = tmp_path_factory.mktemp("encodings"), {"hidden_size": 256, "tie_word_embeddings": True}
    dense = make_checkpoint(root / "dense", **sizes, intermediate_size=512, num_hidden_layers=4)
    moe = make_checkpoint(
        root / "moe", "qwen3_moe", **sizes, num_experts=8, num_experts_per_tok=2, moe_intermediate_size=64
    )

    def read(formats, has_experts=False):
        with quantized_as(formats):
            return read_source(moe if has_experts else dense, None, None, None, no_progress).manifest

    return read


def test_each_mix_of_encodings_has_a_profile_of_its_own(manifest_of, tmp_path):
    keys = [cpu_profile_key(manifest_of(each), 1) for each in (None, INT8, BLOCK_32, MINIMA_32, like_q4_k_m(0, 1))]
    names = ["int4", "int8", "100% int4/32", "100% int4/32+min", "90% int4/32+min, 10% int8"]
    assert [key.precision for key in keys] == names
    for key in keys:
        assert find_profile(key, 8, tmp_path) is None
        Profile(key, "measured", "test", key.precision, [1, 8], [0], [[1, 2]]).save(tmp_path)
    assert [find_profile(key, 8, tmp_path).model for key in keys] == names
    assert "-90-int4-32-min-10-int8-" in keys[-1].file_name()
    assert cpu_profile_key(manifest_of(like_q4_k_m(2, 3)), 1) == keys[-1]


@pytest.mark.parametrize(("formats", "bits"), [(BLOCK_32, 4.5), (MINIMA_32, 5)])
@pytest.mark.parametrize("has_experts", [False, True])
@pytest.mark.parametrize("batch_size", [None, 1])
def test_the_matrices_size_follows_the_encodings(manifest_of, formats, bits, has_experts, batch_size):
    manifest = manifest_of(formats, has_experts)
    in_layers, in_head = manifest.shape.matrix_weights(batch_size)
    routers = has_experts * 2 * 8 * 256 * 4
    assert manifest.matrices_size(TARGET, batch_size) == in_layers * bits / 8 + in_head + 2 * 258 + routers


def test_the_matrices_size_counts_a_key_matrix_that_gives_the_values_too(tmp_path):
    manifest = read_source(make_gemma4(tmp_path / "model", "experts"), None, None, None, no_progress).manifest
    matrices = {name: each for name, each in manifest.tensors.items() if len(each.shape) == 2}
    assert any(name.endswith(".kv") for name in matrices)
    assert manifest.matrices_size() == sum(each.nbytes for name, each in matrices.items() if name != "embedding")


def test_an_import_needs_more_memory_than_our_own_int4_and_affords_a_larger_drafter(manifest_of):
    own, imported = manifest_of(None), manifest_of(like_q4_k_m(0, 1))
    free = next(size for size in range(600_000_000, 700_000_000, 10_000) if Target.of(own, 8, size).is_on_gpu)
    assert not Target.of(imported, 8, free).is_on_gpu
    drafter = replace(own.shape, layers=1)
    shares = [
        Target.of(each, 8, None).pass_share(drafter, "int4") for each in (own, replace(own, tensors={}), imported)
    ]
    assert shares[:2] == pytest.approx([0.25, 0.25], rel=0.01) and shares[2] < 0.21
