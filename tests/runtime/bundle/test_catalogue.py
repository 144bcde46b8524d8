"""The shipped catalogue: which drafters a name gets, and which of them promise a gain on a device."""

import json
import tomllib
from dataclasses import replace
from types import SimpleNamespace

import pytest

from treespec.bundle import catalogue
from treespec.bundle.catalogue import default_thinking, find_drafters
from treespec.bundle.catalogue_names import library_id
from treespec.bundle.drafter_costs import Target
from treespec.bundle.hub_names import HubModel, parse_hub_name
from treespec.bundle.manifest import Bundle
from treespec.bundle.schema import Diffusion, Experts, LayerGroup, LinearLayers, ModelDims, MtpHead
from treespec.core.layers import LinearAttentionSpec
from treespec.errors import NewerFormatError
from treespec_export.distill.comparison import compare_with_catalogue
from treespec_export.distill.plan import drafter_config

SMOL, SIBLING = "HuggingFaceTB/SmolLM2-135M-Instruct", "Qwen/Qwen3-0.6B"
E2B_GROUPS = (
    LayerGroup(12, 6144, 1, 256, False),
    LayerGroup(3, 6144, 1, 512, False),
    LayerGroup(16, 12288, 1, 256, True),
    LayerGroup(4, 12288, 1, 512, True),
)
DIMS = {
    SMOL: ModelDims(30, 576, 1536, 9, 3, 64, 49152),
    "HuggingFaceTB/SmolLM2-360M-Instruct": ModelDims(32, 960, 2560, 15, 5, 64, 49152),
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": ModelDims(24, 2048, 8192, 32, 32, 64, 49152),
    "HuggingFaceTB/SmolLM3-3B": ModelDims(36, 2048, 11008, 16, 4, 128, 128256),
    "Qwen/Qwen3-1.7B": ModelDims(28, 2048, 6144, 16, 8, 128, 151936),
    "Qwen/Qwen3-4B": ModelDims(36, 2560, 9728, 32, 8, 128, 151936),
    "google/gemma-4-E2B-it": ModelDims(35, 1536, 6144, 8, 1, 256, 262144, groups=E2B_GROUPS, per_layer_width=256),
    "google/gemma-4-26B-A4B-it": ModelDims(
        30,
        2816,
        2112,
        16,
        8,
        256,
        262144,
        Experts(30, 128, 8, 704, 2112),
        groups=(LayerGroup(25, 2112, 8, 256, False), LayerGroup(5, 2112, 2, 512, False)),
    ),
    "openai/gpt-oss-20b": ModelDims(24, 2880, 2880, 64, 8, 64, 201088, Experts(24, 32, 4, 2880, 0)),
    "acme/7B": ModelDims(32, 4096, 14336, 32, 8, 128, 32000),
    "acme/3B-A0.3B": ModelDims(24, 1024, 512, 16, 8, 64, 49152, Experts(24, 64, 4, 512, 0)),
    "Qwen/Qwen3.8-27B": ModelDims(
        64, 5120, 17408, 24, 4, 256, 248320, linear=LinearLayers(48, LinearAttentionSpec(16, 48, 128, 128, 4))
    ),
}


@pytest.fixture
def manifest_of(data):
    manifest = Bundle.open(data / "format-1/bundle").manifest
    return lambda name, **changes: replace(
        manifest, **{"shape": DIMS[name], "precision": "int4", "default_context": 8192, "tensors": {}, **changes}
    )


def names(model):
    return [each.name for each in find_drafters(model)]


def test_every_drafter_is_described_and_used_and_only_two_pairs_have_been_run():
    values = tomllib.loads(catalogue.PATH.read_text())
    assert {name for each in values["models"] for name in each["drafters"]} == set(values["drafters"])
    assert all(parse_hub_name(name) == HubModel(name) for name in values["drafters"])
    models = [name for each in values["models"] for name in each["names"]]
    assert {(name, each.name) for name in models for each in find_drafters(HubModel(name)) if each.has_run} == {
        ("HuggingFaceTB/SmolLM2-1.7B-Instruct", SMOL),
        ("HuggingFaceTB/SmolLM3-3B", SMOL),
    }


def test_a_published_drafter_precedes_the_sibling_unless_its_thinking_mode_is_not_the_models():
    coder = HubModel("Qwen/Qwen3-Coder-30B-A3B-Instruct")
    assert names(coder) == ["z-lab/Qwen3-Coder-30B-A3B-DFlash", SIBLING, SMOL]
    assert names(HubModel("Qwen/Qwen3-14B")) == [
        SIBLING,
        "deepseek-ai/dspark_qwen3_14b_block7",
        "RedHatAI/Qwen3-14B-speculator.eagle3",
        SMOL,
    ]
    assert names(HubModel("acme/Qwen3-14B")) == [SMOL]


def test_a_model_is_known_in_any_case_at_any_revision_and_by_its_folder(tmp_path):
    expected = names(HubModel("Qwen/Qwen3-8B"))
    snapshot = tmp_path / "models--Qwen--Qwen3-8B" / "snapshots" / "1a2b"
    for model in (HubModel("qwen/QWEN3-8b"), HubModel("Qwen/Qwen3-8B", "v2"), snapshot, tmp_path / "qwen3-8b"):
        assert names(model) == expected
    assert (len(expected), names(tmp_path / "checkpoint-500")) == (7, [SMOL])


def test_an_adapter_gets_the_draft_models_of_its_base(tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "Qwen/Qwen3-8B"}))
    assert names(tmp_path) == [SIBLING, SMOL]


def test_a_catalogue_of_a_later_format_is_refused(tmp_path, monkeypatch):
    (later := tmp_path / "later.toml").write_text('format = "treespec-catalogue"\nformat_version = 2')
    monkeypatch.setattr(catalogue, "PATH", later)
    with pytest.raises(NewerFormatError):
        find_drafters(HubModel(SMOL))


@pytest.mark.parametrize(
    ("model", "on_cpu", "on_gpu"),
    [
        (SMOL, None, None),
        ("HuggingFaceTB/SmolLM2-360M-Instruct", None, None),
        ("HuggingFaceTB/SmolLM2-1.7B-Instruct", SMOL, None),
        ("HuggingFaceTB/SmolLM3-3B", SMOL, None),
        ("Qwen/Qwen3-1.7B", SMOL, None),
        *((name, f"{name}-assistant", f"{name}-assistant") for name in DIMS if "gemma-4" in name),
        ("openai/gpt-oss-20b", *["z-lab/gpt-oss-20b-DFlash"] * 2),
        ("Qwen/Qwen3-4B", SIBLING, "z-lab/Qwen3-4B-DFlash-b16"),
        ("acme/7B", SMOL, SMOL),
        ("acme/3B-A0.3B", None, None),
    ],
)
def test_the_first_drafter_that_promises_a_gain(manifest_of, model, on_cpu, on_gpu):
    def first(free_video_memory, **changes):
        target = Target.of(manifest_of(model, **changes), None, free_video_memory)
        return next((each.name for each in find_drafters(HubModel(model)) if target.promises_gain(each)), None)

    assert (first(None), first(24 << 30)) == (on_cpu, on_gpu)
    assert first(500 << 20) == on_cpu  # the model does not fit on this GPU
    assert first(None, diffusion=Diffusion(1, 2)) is None


def test_releases_of_one_shape_have_their_own_drafters_which_want_thinking():
    drafters = [find_drafters(HubModel(f"Qwen/Qwen{release}-27B"))[0] for release in ("3.5", "3.6", "3.8")]
    assert [each.name for each in drafters] == [
        "z-lab/Qwen3.5-27B-DFlash",
        "z-lab/Qwen3.6-27B-DFlash",
        "z-lab/Qwen3.8-27B-DFlash2",
    ]
    for source in (drafters[0].name, "incoai/Qwen3.8-27B-DFlash2@main", "qwen3.5-9b-dflash"):
        assert default_thinking(source) is True
    assert default_thinking("z-lab/Qwen3-8B-DFlash-b16") is default_thinking("my-drafter") is False


def test_a_model_with_an_mtp_head_takes_no_draft_model(manifest_of):
    def promising(**changes):
        target = Target.of(manifest_of(name, **changes), None, None)
        return [each.name for each in find_drafters(HubModel(name)) if target.promises_gain(each)]

    name = "Qwen/Qwen3.8-27B"
    blocks = ["z-lab/Qwen3.8-27B-DFlash2", "RedHatAI/Qwen3.8-27B-speculator.dspark"]
    assert promising() == [*blocks, "Qwen/Qwen3.5-0.8B", SMOL]
    assert promising(mtp=MtpHead(replace(DIMS[name], layers=1, linear=None), [])) == blocks


@pytest.mark.parametrize("name", DIMS)
def test_a_models_drafters_fit_its_shape_and_the_paired_ones_no_other(name):
    for drafter in find_drafters(HubModel(name)):
        assert (drafter.fits(DIMS[name]), drafter.fits(DIMS["acme/7B"])) == (True, not drafter.is_paired)


def test_a_head_pays_only_while_its_output_head_is_small(manifest_of):
    name = "openai/gpt-oss-20b"
    eagle3 = next(each for each in find_drafters(HubModel(name)) if each.kind == "eagle3")
    for free_video_memory in (None, 24 << 30):
        target = Target.of(manifest_of(name), None, free_video_memory)
        assert target.promises_gain(eagle3) and not target.promises_gain(replace(eagle3, draft_vocab=None))


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("gemma4:latest", "google/gemma-4-E4B-it"),
        ("gemma4:26b-a4b-it-q8_0", "google/gemma-4-26B-A4B-it"),
        ("gemma4:e2b-it-q4_K_M", "google/gemma-4-E2B-it"),
        ("gpt-oss:20b", "openai/gpt-oss-20b"),
        ("qwen3:30b-a3b-thinking-2507-q4_K_M", None),
    ],
)
def test_ollamas_tags_name_their_originals(name, model):
    assert library_id(SimpleNamespace(name=f"ollama:{name}")) == model


def test_only_a_hybrids_attention_layers_count_for_its_cache(manifest_of):
    drafter, manifest = find_drafters(HubModel("Qwen/Qwen3.8-27B"))[0], manifest_of("Qwen/Qwen3.8-27B")
    target = Target.of(manifest, 32768, int(22e9))  # a cache for all 64 layers would take 8.6 GB, and not 2.1
    assert (target.is_on_gpu, target.describe_shortage(drafter)) == (True, None)
    assert "video memory" in Target.of(manifest, 32768, int(19e9)).describe_shortage(drafter)


def test_a_drafter_must_fit_in_video_memory_beside_the_model_and_both_caches(manifest_of):
    (drafter,), manifest = find_drafters(HubModel("acme/7B")), manifest_of("acme/7B")
    assert "video memory" in Target.of(manifest, None, int(5.7e9)).describe_shortage(drafter)
    assert Target.of(manifest, 2048, int(5.7e9)).describe_shortage(drafter) is None


@pytest.mark.parametrize(
    ("model", "tokens_per_round", "words"),
    [
        ("HuggingFaceTB/SmolLM3-3B", 1.4, "is unlikely to beat"),
        ("HuggingFaceTB/SmolLM3-3B", 6.0, "is likely to beat"),
        (SMOL, 1.4, "has no drafter"),
    ],
)
def test_a_distilled_drafter_is_compared_with_the_catalogues(manifest_of, model, tokens_per_round, words, monkeypatch):
    monkeypatch.setattr(Target, "is_on_gpu", False)
    manifest = manifest_of(model)
    verdict = compare_with_catalogue(model, manifest, drafter_config(manifest, True, None, None), tokens_per_round)
    assert (verdict.startswith("An estimate"), words in verdict, SMOL in verdict) == (True, True, model != SMOL)
