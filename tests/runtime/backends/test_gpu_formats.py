"""Whole models with int4 in blocks of 32 and with minima on the GPU backends: simulated, and on any real GPU."""

from contextlib import closing
from functools import cache

import numpy as np
import pytest

import treespec
from block_formats import BLOCK_32, INT4_FORMATS, INT8, MINIMA_32, export_in_formats, mixed
from checkpoints import bundle_logits, make_checkpoint, random_ids, reference_logits
from drafter_checkpoints import make_drafter
from gpu_models import SMALL_HYBRID, large, wide_checkpoint
from hybrid_checkpoints import make_hybrid
from stored_weights import model_with_stored_weights
from treespec import TreespecError
from treespec.backends.base import Batch
from treespec.backends.nvidia.executors import weights
from treespec.backends.nvidia.executors.kernel_model import read_program
from treespec.backends.nvidia.footprint import stored_weights_size
from treespec.backends.nvidia.startup.check import tolerance_for
from treespec.backends.nvidia.startup.gpu_info import find_gpu
from treespec.backends.nvidia.startup.prepared import PreparedBackend
from treespec.backends.nvidia.startup.reference import backend_error
from treespec.backends.nvidia.startup.shared_check import shares_exactly
from treespec.backends.nvidia.startup.support import survey_machine
from treespec.bundle.schema import TARGET
from treespec.utils.progress import no_progress
from treespec_export.pipeline import export
from treespec_trt.experts import Experts
from treespec_trt.matmul import Product
from treespec_trt.packing import INT4_FORMATS as PACKED_FORMATS
from treespec_trt.packing import Format

NATIVE, TENSORRT = "cuda-native", "tensorrt"
SMALL = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32, "max_position_embeddings": 320}
# Rounding would change some tokens' choice of experts, so they take them all.
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 64, "head_dim": 16}
CHECKPOINTS = {
    "dense": lambda folder: wide_checkpoint(folder, attention_bias=True, num_hidden_layers=3, **SMALL),
    "mixture": lambda folder: make_checkpoint(folder, "qwen3_moe", **EXPERTS),
    "hybrid": lambda folder: make_hybrid(folder, mtp=True, intermediate_size=64, **SMALL_HYBRID),
    "drafted": lambda folder: wide_checkpoint(folder, **SMALL),
}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Call it with a kind of model and its formats, to get the bundle. The checkpoint is `model`, beside it."""

    @cache
    def make(kind, formats):
        folder = CHECKPOINTS[kind](tmp_path_factory.mktemp("formats") / "model")
        drafter = make_drafter(folder.parent / "drafter", folder, "domino") if kind == "drafted" else None
        return export_in_formats(folder, formats, drafter=drafter, backends=[NATIVE])

    return lambda kind, formats=mixed: make(kind, formats)


def opened(bundle, backend=NATIVE, capacity=32):
    return closing(PreparedBackend.prepare(backend, bundle, capacity, find_gpu(), no_progress).open())


def logits_in_chunks(backend, ids, size):
    kv_cache, logits = backend.new_cache(), []
    for start in range(0, len(ids), size):
        output = backend.forward(Batch.causal(chunk := ids[start : start + size], start), kv_cache)
        logits += [output.full(row).copy() for row in range(len(chunk))]
        kv_cache.commit(range(len(chunk)))
    return np.array(logits)


def test_the_mixed_models_have_every_format_and_stacks_of_two(exported):
    def operations(kind, of_type):
        return [
            node.operation for node in read_program(exported(kind), TARGET).nodes if type(node.operation) is of_type
        ]

    matmuls = operations("dense", Product)
    assert {each for matmul in matmuls for each in matmul.formats} == {*PACKED_FORMATS, Format.INT8}
    assert any([each.bits for each in matmul.formats] == [4, 4] for matmul in matmuls)
    assert all(experts.bits != experts.down_bits for experts in operations("mixture", Experts))


@pytest.mark.parametrize(
    ("kind", "formats"),
    [(kind, mixed) for kind in ("dense", "mixture", "hybrid")]
    + [large(kind, formats) for kind in ("dense", "mixture", "hybrid") for formats in INT4_FORMATS.values()],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_the_logits_are_those_of_transformers_and_the_cpu_whatever_the_batch(gpu, exported, kind, formats):
    bundle, ids = exported(kind, formats), random_ids(19)
    with opened(bundle) as backend:
        together, alone = (logits_in_chunks(backend, ids, size) for size in (19, 1))
    np.testing.assert_array_equal(together, alone)
    references = [bundle_logits(bundle, ids)]
    if kind != "mixture":  # transformers stacks the experts' weights in its own way
        model = model_with_stored_weights(bundle.folder.parent / "model", bundle)
        references.append(reference_logits(model, ids)[:, :258])
    for expected in references:  # rounding the activations to int8 gives a few percent, and most in a hybrid model
        assert np.sqrt(np.mean(np.square(together - expected))) < (0.1 if kind == "hybrid" else 0.05) * expected.std()


def test_weights_that_are_uploaded_a_few_rows_at_a_time_give_the_same_bits(gpu, exported, monkeypatch):
    results = []
    for size in (weights._STAGING_BYTES, 8192):
        monkeypatch.setattr(weights, "_STAGING_BYTES", size)
        with opened(exported("dense")) as backend:
            results.append(logits_in_chunks(backend, random_ids(2), 2))
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("kind", ["dense", large("mixture"), large("hybrid")])
def test_tensorrts_plugins_give_the_very_bits_of_cuda_native(gpu, exported, kind):
    if reason := survey_machine().skip_reasons.get(TENSORRT):
        pytest.skip(reason)
    results = []
    for name in (NATIVE, TENSORRT):
        with opened(exported(kind), name) as backend:
            results.append(logits_in_chunks(backend, random_ids(10), 9))
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("kind", ["drafted", large("mixture"), large("hybrid")])
def test_a_model_and_its_drafter_pass_the_check_and_share_passes_exactly(gpu, exported, kind):
    with opened(bundle := exported(kind), capacity=256) as backend:
        assert backend_error(backend, bundle) < tolerance_for(NATIVE, bundle)
        assert shares_exactly(backend, bundle.manifest) is True


@pytest.mark.parametrize(
    "name", [large("storyteller-Q4_0"), "experts-Q4_1", large("wide-Q4_K_M"), large("hybrid-Q4_0")]
)
def test_a_gguf_file_passes_the_check(gpu, data, tmp_path, name):
    bundle = export(data / "gguf" / f"{name}.gguf", tmp_path / "bundle", backends=[NATIVE], warm_prompts=0)[0]
    assert "int4-block-32" in bundle.manifest.requires
    with opened(bundle, capacity=256) as backend:
        assert backend_error(backend, bundle) < tolerance_for(NATIVE, bundle)


def test_the_estimate_of_video_memory_counts_scales_and_minima(exported):
    for bundle in (exported("dense"), exported("mixture")):
        program = read_program(bundle, TARGET)
        matrices = [name for name, weight in program.weights.items() if "head" not in weight.sources]
        uploaded = sum(program.tensors[name].size(0) for name in matrices) + bundle.manifest.tensors["head"].nbytes
        assert 0.85 * uploaded < stored_weights_size(bundle.manifest) <= uploaded  # narrow panels are padded


def test_a_backend_that_lacks_the_formats_says_so_at_export_and_at_load(simulate, exported, tmp_path):
    simulate()
    bundle = exported("mixture")
    assert bundle.manifest.gpu.caches.keys() == {NATIVE, TENSORRT}
    with pytest.raises(TreespecError, match=r"experts have minima or mix formats.*cuda-native"):
        treespec.load(bundle.folder, backend="cuda")
    with pytest.raises(TreespecError, match=r"blocks of 32 or with minima.*cuda-native"):
        treespec.load(exported("dense").folder, backend="tensorrt-rtx")
    with pytest.raises(TreespecError, match=r"--backend tensorrt-rtx.*blocks of 32 or with minima.*cuda-native"):
        model = exported("dense").folder.parent / "model"
        export_in_formats(model, BLOCK_32, tmp_path / "bundle", backends=["tensorrt-rtx"])
    assert not (tmp_path / "bundle").exists()


@pytest.mark.large
def test_auto_passes_over_the_backends_that_lack_the_formats(simulate, tmp_path):
    """Our kernels lack this head size, and so does TensorRT's attention plugin. TensorRT-RTX lacks the minima."""
    simulate()
    folder = wide_checkpoint(tmp_path / "model", **SMALL | {"head_dim": 48})
    bundle = export_in_formats(folder, lambda name: INT8 if "v_proj" in name else MINIMA_32, backends=["cuda"])
    with treespec.load(bundle.folder, context=32) as model:
        assert model.backend == "cuda"
