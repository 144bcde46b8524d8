"""The estimate of video memory: against what tiny models allocate, and at the sizes of published ones."""

import re
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers

from checkpoints import quick_export, write_byte_tokenizer
from dflash_checkpoints import authors_class, make_dflash2
from eagle_checkpoints import TAPS, make_eagle3
from gemma4_checkpoints import make_gemma4
from gpu_models import SMALL_HYBRID, large
from hybrid_checkpoints import make_hybrid
from published_configs import DRAFTERS, GEMMA4, GPT_OSS_20B, MODELS, headers_of, saved
from simulated.counted_pass import planned_manifest
from treespec.backends.nvidia.buffers import buckets_for
from treespec.backends.nvidia.executors.cuda_native import plan_scratch
from treespec.backends.nvidia.executors.weights import weight_size
from treespec.backends.nvidia.footprint import region_size, stored_weights_size
from treespec.backends.nvidia.registry import SPECS
from treespec.backends.nvidia.startup.gpu_info import find_gpu
from treespec.backends.nvidia.startup.memory import OVERHEAD, describe_memory_shortage
from treespec.backends.nvidia.startup.prepared import PreparedBackend, estimate_video_memory, without_mtp
from treespec.backends.nvidia.state_layout import StateLayout
from treespec.bundle.schema import GPU_RINGS, TARGET
from treespec.utils.progress import no_progress
from treespec_export.graph.lowering.kernels import build_program
from treespec_export.quantization.blocks import MXFP4_FORMAT
from treespec_export.steps import model_files
from treespec_trt.driver import Device
from treespec_trt.operation import workspace_size

NATIVE = "cuda-native"
MANUAL = Path(__file__).parents[3] / "docs/gpu.md"


@pytest.fixture(scope="module")
def large_manifest(tmp_path_factory):
    """The manifest that an int4 export of the 27B model with DFlash 2 would write."""
    folder, config = tmp_path_factory.mktemp("27B"), DRAFTERS["Qwen3.8-27B-DFlash2"]
    target, drafter = saved(folder / "target", MODELS["Qwen3.6-27B"]), saved(folder / "drafter", config)
    with torch.device("meta"):
        models = {
            target: transformers.AutoModelForImageTextToText.from_config(
                transformers.AutoConfig.from_pretrained(target)
            ),
            drafter: authors_class(config)(transformers.Qwen3Config.from_pretrained(drafter)),
        }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model_files, "open_checkpoint", lambda folder: headers_of(models[folder].state_dict()))
        return planned_manifest(write_byte_tokenizer(target), "int4", drafter)


def plan_sliding_model(folder, monkeypatch, name):
    """Return the manifest that the default export of a Gemma 4, or of gpt-oss-20b, would write."""
    config = transformers.AutoConfig.from_pretrained(saved(folder, GEMMA4.get(name, GPT_OSS_20B))).get_text_config()
    with torch.device("meta"):
        headers = headers_of(transformers.AutoModelForCausalLM.from_config(config).state_dict())
    for key in [key for key in headers.tensors if key.endswith("_proj") and name not in GEMMA4]:
        count, inputs, outputs = (floats := headers.tensors.pop(key)).shape
        headers.tensors[f"{key}_blocks"] = replace(
            floats, shape=[count, outputs, inputs], bits=4, block_format=MXFP4_FORMAT
        )
    if config.tie_word_embeddings:
        del headers.tensors["lm_head.weight"]
    monkeypatch.setattr(model_files, "open_checkpoint", lambda _: headers)
    return planned_manifest(write_byte_tokenizer(folder), None)


@pytest.mark.parametrize(("name", "card"), [large("E2B", 4), large("26B-A4B", 16), ("31B", 24), ("gpt-oss-20b", 16)])
def test_gemma4_and_gpt_oss_fit_their_cards_as_the_manual_says(simulate, tmp_path, monkeypatch, name, card):
    simulate()
    manifest, gpu = plan_sliding_model(tmp_path, monkeypatch, name), replace(find_gpu(), free_memory=int(card * 1e9))
    assert not SPECS[NATIVE].model_refusal(manifest, gpu.capability)
    assert describe_memory_shortage(NATIVE, manifest, "fp16", 8192, gpu) is None
    weights, caches = (
        stored_weights_size(manifest),
        [region_size(manifest, "fp16", 8192, each) for each in (True, False)],
    )
    totals = [OVERHEAD + SPECS[NATIVE].video_memory(manifest, "fp16", context) for context in (8192, 32_768)]
    row = " | ".join(f"{size / 1e9:.2f} GB" for size in (weights, *caches, *totals))
    assert f"{name} | {row} |" in MANUAL.read_text("utf-8") and caches[0] <= 1.8e9

    program = build_program(replace(manifest, requires=[GPU_RINGS]), TARGET)
    assert weights == pytest.approx(
        sum(weight_size(each, manifest.tensors) for each in program.weights.values()), 0.005
    )
    assert caches[0] == sum(program.tensors[each].size(0, 8192 + 128) for each in program.inputs if "past_" in each)
    assert plan_scratch(program, 256)[1] < OVERHEAD / 6

    gpu = replace(gpu, free_memory=int(sum(totals) / 2))  # halfway, since only the full layers grow
    assert (
        re.search("--context (.*) would fit", describe_memory_shortage(NATIVE, manifest, "fp16", 32_768, gpu))[1]
        == "20480"
    )


def test_27b_with_dflash2_fits_24_gb_as_the_manual_says(simulate, large_manifest):
    simulate()
    gpu, manual = replace(find_gpu(), free_memory=int(24e9)), MANUAL.read_text("utf-8")
    totals = []
    for context in (8192, 32_768):
        assert describe_memory_shortage(NATIVE, large_manifest, "fp16", context, gpu) is None
        totals.append(OVERHEAD + SPECS[NATIVE].video_memory(large_manifest, "fp16", context))
    assert "| **Total** | | **{:.1f} GB** | **{:.1f} GB** |".format(*(total / 1e9 for total in totals)) in manual


def test_27b_s_programs_take_the_estimated_weights_and_a_small_part_of_the_allowance(large_manifest):
    programs = {part: build_program(large_manifest, part) for part in large_manifest.parts}
    weights = {name: weight for program in programs.values() for name, weight in program.weights.items()}
    uploaded = sum(weight_size(weight, large_manifest.tensors) for weight in weights.values())
    scratch = sum(plan_scratch(program, buckets_for(large_manifest, part)[-1])[1] for part, program in programs.items())
    assert stored_weights_size(large_manifest) == pytest.approx(uploaded, rel=0.005)
    assert stored_weights_size(replace(large_manifest, tensors={})) == pytest.approx(uploaded, rel=0.05)
    assert scratch < OVERHEAD / 3


@pytest.mark.large
def test_27b_s_kernels_need_little_workspace_on_a_large_gpu(simulate, large_manifest):
    simulate(kernels_only=True, multiprocessors=170)
    with closing(Device()) as device:
        for part in large_manifest.parts:
            rows, nodes = buckets_for(large_manifest, part)[-1], build_program(large_manifest, part).nodes
            uses = {(node.operation, node.rows or rows) for node in nodes}
            assert max(workspace_size(operation, device, count) for operation, count in uses) < OVERHEAD / 6


def test_a_tree_of_64_tokens_uses_less_than_300_mb_of_27b_s_log(large_manifest):
    log = StateLayout(large_manifest).logs["log"]
    assert round(log.layers * 64 * 4 * log.shape[-1] / 1e6) == 227


@pytest.mark.parametrize("drafter", ["mtp", pytest.param("dflash2", marks=pytest.mark.large)])
def test_the_estimate_is_what_a_tiny_model_allocates(simulate, tmp_path, drafter):
    folder = make_hybrid(tmp_path / "model", mtp=True, **SMALL_HYBRID, intermediate_size=64)
    block = make_dflash2(tmp_path / "drafter", folder, {"conv_group_size": 4}) if drafter == "dflash2" else None
    bundle, device, sizes = quick_export(folder, "int8", drafter=block, backends=[NATIVE]), simulate(), []
    manifest = bundle.manifest
    for context in (256, 8192):
        with closing(PreparedBackend.prepare(NATIVE, bundle, context, find_gpu(), no_progress).open()):
            allocations = [len(each.data) for each in device.device_memory.values()]
        logits = [4 * buckets_for(manifest, part)[-1] * 258 for part in manifest.parts if part == TARGET or not block]
        assert {region_size(manifest, "fp16", context), *logits} <= set(allocations)
        assert pytest.approx(stored_weights_size(manifest), rel=0.15) in allocations  # each tensor is aligned
        sizes.append((sum(allocations), estimate_video_memory(NATIVE, manifest, context)))
    (taken, estimate), (more_taken, larger_estimate) = sizes
    assert more_taken - taken == larger_estimate - estimate
    assert 0 < taken - estimate < 2e6  # the activations, which are left to the allowance


@pytest.mark.large
def test_tables_that_the_host_reads_and_a_head_that_is_left_out_take_no_video_memory(simulate, tmp_path):
    folder = make_gemma4(tmp_path / "model", max_position_embeddings=320)
    drafter = make_eagle3(tmp_path / "drafter", folder, embedding="own", **{TAPS: [1, 2]})
    bundle, device = quick_export(folder, "int8", drafter=drafter, backends=[NATIVE]), simulate()
    for planned, with_mtp in ((bundle, True), (without_mtp(bundle), False)):
        with closing(
            PreparedBackend.prepare(NATIVE, bundle, 8192, find_gpu(), no_progress, with_mtp=with_mtp).open()
        ) as gpu:
            allocations = [len(each.data) for each in device.device_memory.values()]
            weights = {weight for each in gpu._executors.values() for weight in each._program.weights.values()}
        uploaded = {name: bundle.manifest.tensors[name].nbytes for weight in weights for name in weight.sources}
        assert not any("embedding" in name for name in uploaded)
        assert region_size(bundle.manifest, "fp16", 8192, has_rings=True) in allocations
        assert stored_weights_size(planned.manifest) == pytest.approx(sum(uploaded.values()), rel=0.002)
