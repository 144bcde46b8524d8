"""A LoRA is merged into its base, and the bundle then computes what PEFT's model does."""

import json
import shutil
from copy import deepcopy
from functools import cache

import numpy as np
import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from byte_text import byte_tokenizer
from checkpoints import (
    bundle_logits,
    edit_json,
    edit_tensors,
    make_checkpoint,
    quick_export,
    random_ids,
    reference_logits,
    reference_model,
)
from gemma4_checkpoints import make_gemma4
from gpt_oss_checkpoints import make_mxfp4_gpt_oss
from mock_hub import COMMIT, files_of, serve_hub, use_environment
from quantized_checkpoints import copy_quantized
from stored_weights import stored_tensor
from treespec import TreespecError
from treespec.utils.progress import no_progress
from treespec_export.checkpoint import reader
from treespec_export.checkpoint.quantized.reader import open_checkpoint
from treespec_export.pipeline import export
from treespec_export.steps import calibrate
from treespec_export.steps.reference_models import load_reference
from treespec_export.steps.sources import read_source

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

BASES = {
    "llama": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "biased": ("qwen2", {}),
    "fused": ("phi3", {}),
    "gemma": ("gemma3_text", {"head_dim": 16, "query_pre_attn_scalar": 16}),
    "experts": ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
}
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
TABLES = ["embed_tokens", "lm_head"]
Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return cache(lambda name: make_checkpoint(tmp_path_factory.mktemp(name), BASES[name][0], **BASES[name][1]))


def train(base, folder, vocab=None, save_embedding_layers="auto", **options):
    """Save an adapter whose trainable parameters have all moved, and return PEFT's model."""
    torch.manual_seed(1)
    model = reference_model(base)
    if vocab:
        model.resize_token_embeddings(vocab, mean_resizing=False)
    options = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "down_proj"], "task_type": "CAUSAL_LM"} | options
    model = peft.get_peft_model(model, peft.LoraConfig(**deepcopy(options))).eval()  # PEFT changes the lists
    with torch.no_grad():
        for parameter in filter(lambda each: each.requires_grad, model.parameters()):
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return model


@pytest.fixture(scope="module")
def trained(bases, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    return folder, train(bases("llama"), folder)


@pytest.fixture
def adapter(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "adapter")


def read(model):
    return read_source(model, None, "fp32", None, no_progress)


def assert_matches_peft(adapter, model):
    ids = [*random_ids(24), 3, 5, model.config.vocab_size - 1]
    np.testing.assert_allclose(bundle_logits(quick_export(adapter), ids), reference_logits(model, ids), atol=3e-4)


def assert_refused(adapter, *words):
    with pytest.raises(TreespecError) as caught:
        quick_export(adapter)
    assert all(word in str(caught.value) for word in words), caught.value
    assert not adapter.with_name("bundle").exists()


def edit_adapter(adapter, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(adapter / "adapter_model.safetensors").items()}
    change(tensors)
    save_file(tensors, adapter / "adapter_model.safetensors")


@pytest.mark.parametrize(
    ("base", "options"),
    [
        ("llama", {"target_modules": "all-linear"}),
        ("llama", {"use_rslora": True, "layers_to_transform": [1], "init_lora_weights": "gaussian"}),
        ("llama", {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"^model\.layers\.1.*": 0.5, "proj": 99}}),
        ("llama", {"fan_in_fan_out": True, "use_dora": True}),
        ("llama", {"target_modules": TABLES}),
        ("llama", {"target_modules": TABLES, "use_dora": True}),
        ("llama", {"modules_to_save": [*TABLES, "norm", "up_proj"], "vocab": 264}),
        ("llama", {"vocab": 264}),
        ("llama", {"vocab": 264, "trainable_token_indices": {"embed_tokens": [263, 3], "lm_head": [5]}}),
        ("llama", {"init_lora_weights": "nora"}),
        ("llama", {"init_lora_weights": "mica"}),
        ("tied", {}),
        ("tied", {"target_modules": ["embed_tokens"], "vocab": 264}),
        ("tied", {"target_modules": ["lm_head"]}),
        ("tied", {"target_modules": ["q_proj", *TABLES], "ensure_weight_tying": True}),
        ("tied", {"modules_to_save": ["embed_tokens"]}),
        ("tied", {"modules_to_save": ["lm_head"]}),
        ("tied", {"modules_to_save": ["lm_head"], "vocab": 264}),
        ("tied", {"modules_to_save": TABLES, "ensure_weight_tying": True}),
        ("tied", {"trainable_token_indices": [5, 3]}),
        ("tied", {"trainable_token_indices": {"embed_tokens": [3], "lm_head": [5]}}),
        ("tied", {"trainable_token_indices": [259, 258, 3], "vocab": 260, "save_embedding_layers": False}),
        ("biased", {"bias": "all"}),
        ("biased", {"bias": "lora_only", "use_dora": True}),
        ("biased", {"lora_bias": True, "target_modules": ["v_proj"]}),
        ("fused", {"target_modules": "all-linear", "use_dora": True}),
        ("gemma", {"target_modules": ["embed_tokens", "v_proj"], "modules_to_save": ["q_norm"]}),
        ("experts", {"target_modules": ["q_proj", "gate", "gate_proj", "up_proj", "down_proj"]}),
        ("experts", {"target_modules": [], "target_parameters": ["experts.down_proj"], "use_rslora": True}),
        (
            "experts",
            {"target_modules": [], "target_parameters": ["gate.weight"], "alpha_pattern": {"gate.weight": 1}},
        ),
    ],
    ids=str,
)
def test_the_bundle_computes_what_peft_does(bases, tmp_path, monkeypatch, base, options):
    monkeypatch.setattr(reader, "_SLICE_ELEMENTS", 3000)  # so that tensors are read in several slices
    model = train(bases(base), adapter := tmp_path / "adapter", **options)
    if vocab := options.get("vocab"):
        (tokenizer := byte_tokenizer()).add_tokens([f"<{index}>" for index in range(258, vocab)])
        tokenizer.save(str(adapter / "tokenizer.json"))
    assert_matches_peft(adapter, model)


def test_a_base_with_stacked_experts(bases, tmp_path):
    base = shutil.copytree(bases("experts"), tmp_path / "base")
    save_file(reference_model(base).state_dict(), base / "model.safetensors", {"format": "pt"})
    model = train(base, tmp_path / "adapter", target_modules=["gate_proj", "up_proj", "down_proj"])
    assert_matches_peft(tmp_path / "adapter", model)


def test_an_adapter_from_when_each_expert_was_a_module(bases, tmp_path):
    adapter, generator = tmp_path / "adapter", torch.Generator().manual_seed(0)
    adapter.mkdir()
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 3, "target_modules": ["gate_proj", "up_proj", "down_proj"]}
    config["base_model_name_or_path"] = str(bases("experts"))
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    tensors = {}
    for name, weight in load_file(bases("experts") / "model.safetensors").items():
        if ".experts." in name:
            for factor, shape in {"A": (2, weight.shape[1]), "B": (weight.shape[0], 2)}.items():
                key = f"base_model.model.{name.removesuffix('.weight')}.lora_{factor}.weight"
                tensors[key] = 0.1 * torch.randn(shape, generator=generator)
    save_file(tensors, adapter / "adapter_model.safetensors")
    assert_matches_peft(adapter, peft.PeftModel.from_pretrained(reference_model(bases("experts")), adapter))


@settings(max_examples=10)
@given(
    targets=st.sets(st.sampled_from(["q_proj", "v_proj", "o_proj", "up_proj", *TABLES]), min_size=1).map(sorted),
    saved=st.sets(st.sampled_from(["norm", "k_proj", *TABLES])).map(sorted),
    base=st.sampled_from(["tied", "biased"]),
    options=st.fixed_dictionaries(
        {
            "r": st.integers(1, 5),
            "lora_alpha": st.integers(0, 9),
            "use_dora": st.booleans(),
            "use_rslora": st.booleans(),
        }
        | {"vocab": st.sampled_from([None, 261]), "save_embedding_layers": st.just(True)}
    ),
)
def test_options_combine_as_in_peft(bases, tmp_path_factory, targets, saved, base, options):
    folder, ids = tmp_path_factory.mktemp("adapter"), random_ids(8)
    saved = [name for name in saved if name not in targets]
    if options["vocab"] and {*targets} & {*TABLES}:  # PEFT would save only the tables that have a LoRA
        targets, saved = sorted({*targets, *TABLES}), [name for name in saved if name not in TABLES]
    expected = reference_logits(
        train(bases(base), folder, target_modules=targets, modules_to_save=saved, **options), ids
    )
    np.testing.assert_allclose(reference_logits(load_reference(read(folder).checkpoint), ids), expected, atol=3e-4)


def test_a_tied_base_stays_one_table_if_the_adapter_keeps_it_so(bases, tmp_path):
    train(bases("tied"), tmp_path, trainable_token_indices=[3])
    assert read(tmp_path).manifest.embedding == "head"


def test_an_adapter_in_bfloat16_under_other_names_on_a_multimodal_base(bases, tmp_path):
    base, adapter = shutil.copytree(bases("gemma"), tmp_path / "base"), tmp_path / "adapter"
    model = train(base, adapter, target_modules=["v_proj", "lm_head"], save_embedding_layers=False)
    for parameter in filter(lambda each: each.requires_grad, model.parameters()):
        parameter.data = parameter.data.bfloat16().float()

    def rename(tensors):
        for name in list(tensors):
            renamed = name.replace("model.layers", "model.language_model.layers").replace(".weight", ".default.weight")
            tensors[f"_orig_mod.{renamed}"] = tensors.pop(name).bfloat16()
        tensors["base_model.model.model.vision_tower.q_proj.lora_A.weight"] = torch.ones(4, 8)

    edit_adapter(adapter, rename)
    edit_tensors(
        base, lambda tensors: tensors.update({f"language_model.{name}": tensors.pop(name) for name in [*tensors]})
    )
    assert_matches_peft(adapter, model)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"peft_type": "IA3"}, ["peft_type", "IA3", "merge_and_unload"]),
        ({"peft_type": None}, ["peft_type", "LORA"]),
        ({"task_type": "SEQ_CLS"}, ["SEQ_CLS"]),
        ({"init_lora_weights": "pissa_niter_4"}, ["pissa_niter_4", "altered base"]),
        ({"layer_replication": [[0, 2], [1, 2]]}, ["layer_replication"]),
        ({"alora_invocation_tokens": [5]}, ["alora_invocation_tokens"]),
        ({"use_a_later_variant": True}, ["use_a_later_variant"]),
        ({"use_dora": True}, ["magnitude"]),
        ({"r": 8}, ["lora_A", "[4, 128]", "[8, 128]"]),
        ({"lora_alpha": "16"}, ["lora_alpha", "a number"]),
        ({"rank_pattern": {"(": 2}}, ["rank_pattern"]),
        ({"base_model_name_or_path": None}, ["base_model_name_or_path"]),
        ({"base_model_name_or_path": "/content/gone"}, ["LoRA", "/content/gone", "set base_model_name_or_path"]),
        ({"base_model_name_or_path": "../adapter"}, ["adapter too"]),
    ],
)
def test_settings_that_cannot_be_merged_are_refused_by_name(adapter, changes, words):
    edit_json(adapter / "adapter_config.json", **changes)
    assert_refused(adapter, *words)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda tensors: tensors.clear(), ["no tensors"]),
        (lambda tensors: tensors.pop(f"{Q_PROJ}.lora_B.weight"), ["has A for", "q_proj"]),
        (lambda tensors: tensors.update({f"{Q_PROJ}.lora_E": torch.ones(4)}), ["lora_E"]),
        (lambda tensors: tensors.update({f"{Q_PROJ}.lora_A.weight": torch.ones(0)}), ["[0]", "whole adapter"]),
        (lambda tensors: tensors.update({f"{Q_PROJ}.lora_B.bias": torch.ones(64)}), ["lora_bias"]),
        (lambda tensors: tensors.update({"base_model.model.score.weight": torch.ones(2, 64)}), ["score.weight"]),
        (lambda tensors: tensors.update({"lm_head.weight": torch.ones(300, 64)}), ["resizes", "embed_tokens"]),
        (lambda tensors: tensors[f"{Q_PROJ}.lora_A.weight"].fill_(torch.nan), ["not finite"]),
    ],
)
def test_tensors_that_cannot_be_merged_are_refused_by_name(adapter, change, words):
    edit_adapter(adapter, change)
    assert_refused(adapter, *words)


_SCALARS = st.none() | st.booleans() | st.integers(-2, 9) | st.floats() | st.sampled_from(["", "(", "q_proj", "\0"])


@given(st.data())
def test_any_value_in_the_config_is_merged_or_refused(trained, tmp_path_factory, data):
    adapter = shutil.copytree(trained[0], tmp_path_factory.mktemp("fuzzed") / "adapter")
    keys = sorted(json.loads((adapter / "adapter_config.json").read_text()))
    values = _SCALARS | st.lists(_SCALARS) | st.dictionaries(st.sampled_from(["q_proj", "*", ""]), _SCALARS)
    edit_json(adapter / "adapter_config.json", **{data.draw(st.sampled_from(keys)): data.draw(values)})
    try:
        checkpoint = read(adapter).checkpoint
    except TreespecError as error:
        assert "adapter" in str(error)
    else:
        assert np.isfinite(checkpoint.read("model.layers.0.self_attn.q_proj.weight")).all()


def test_a_pickled_adapter_is_refused(adapter):
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    assert_refused(adapter, "adapter_model.bin", "pickled")


def test_a_quantised_base_keeps_the_integers_that_the_adapter_leaves_alone(tmp_path):
    base = copy_quantized("auto-round", tmp_path)
    load_reference(open_checkpoint(base)).save_pretrained(widened := tmp_path / "widened")
    model = train(widened, tmp_path / "adapter")
    edit_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path=str(base))
    assert_matches_peft(tmp_path / "adapter", model)
    bundle = quick_export(tmp_path / "adapter", None, "kept")
    assert [bundle.manifest.tensors[f"layers.0.{name}"].encoding for name in ("up", "down")] == ["int4", "int8"]
    up = model.base_model.model.model.layers[0].mlp.up_proj.weight
    np.testing.assert_array_equal(stored_tensor(bundle, "layers.0.up"), up.numpy())


def test_a_bitsandbytes_base_is_refused_with_the_way_to_another(bases, adapter):
    base = shutil.copytree(bases("llama"), adapter.with_name("base-bnb-4bit"))
    edit_json(base / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(base))
    assert_refused(adapter, "bitsandbytes", "set base_model_name_or_path")


def test_a_relative_base_is_found_from_where_the_trainer_ran(bases, trained, tmp_path):
    shutil.copytree(bases("llama"), tmp_path / "models/base")
    adapter = shutil.copytree(trained[0], tmp_path / "out/checkpoint-5")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="./models/base")
    shutil.copy(bases("llama") / "config.json", adapter)
    assert_matches_peft(adapter, trained[1])


def test_an_adapter_beside_a_whole_model_is_applied_to_it_as_in_transformers(bases, adapter, caplog):
    shutil.copytree(bases("llama"), adapter, dirs_exist_ok=True)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="/content/gone")
    assert_matches_peft(adapter, reference_model(adapter))
    assert "both a whole model and an adapter" in caplog.text


def test_the_adapters_text_files_win_over_the_bases(bases, tmp_path):
    base, adapter = shutil.copytree(bases("llama"), tmp_path / "base"), tmp_path / "adapter"
    (base / "additional_chat_templates").mkdir()
    (base / "additional_chat_templates/tool_use.jinja").write_text("the base's tools")
    train(base, adapter, vocab=260)
    assert read(adapter).manifest.text == read(base).manifest.text

    (tokenizer := byte_tokenizer()).add_special_tokens(["<|end|>"])
    tokenizer.save(str(adapter / "tokenizer.json"))
    (adapter / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|end|>"}))
    text = read(adapter).manifest.text
    assert (text.end_ids, text.token_count, text.tool_use_template) == ([257, 258], 259, "the base's tools")
    assert text.special_tokens == {"bos_token": "<s>", "eos_token": "<|end|>"}

    (adapter / "chat_template.jinja").write_text("tuned")
    (adapter / "generation_config.json").write_text(json.dumps({"do_sample": True, "temperature": 0.5}))
    source = read(adapter)
    assert (source.manifest.text.chat_template, source.manifest.text.tool_use_template) == ("tuned", None)
    assert (source.manifest.sampling, source.tokenizer.encode("<|end|>").ids) == ({"temperature": 0.5}, [258])


def test_an_adapter_on_the_hub_gets_the_revision_of_its_base(bases, trained, adapter, tmp_path, monkeypatch):
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="acme/base", revision="v1")
    repositories = {"acme/lora": files_of(adapter) | {"training_args.bin": b""}, "acme/base": files_of(bases("tied"))}
    with serve_hub(repositories, tmp_path / "hf") as hub:
        hub.revisions = {"v1": ("2" * 40, files_of(bases("llama")))}
        use_environment(monkeypatch, hub.online)
        bundle, _ = export("acme/lora", tmp_path / "bundle", precision="fp32", backends=["cpu"], warm_prompts=0)
        use_environment(monkeypatch, hub.online | {"HF_HUB_OFFLINE": "1"})
        commits = read("acme/lora").manifest.hub_commits
    assert bundle.manifest.hub_commits == commits == {"acme/lora": COMMIT, "acme/base@v1": "2" * 40}
    assert (bundle.manifest.source, "training_args.bin" in hub.downloads) == ("acme/lora", False)
    ids = random_ids(16)
    np.testing.assert_allclose(bundle_logits(bundle, ids), reference_logits(trained[1], ids), atol=3e-4)


def test_calibration_and_verification_see_the_merged_weights(bases, tmp_path, monkeypatch):
    monkeypatch.setattr(calibrate, "built_in_prompts", lambda: ["Hello"])
    model = train(bases("tied"), tmp_path / "adapter", modules_to_save=["lm_head"], vocab=264, lora_alpha=32)
    model.merge_and_unload().config.tie_word_embeddings = False
    merged = shutil.copytree(bases("tied"), tmp_path / "merged")
    model.get_base_model().save_pretrained(merged)
    found, expected = (
        export(folder, tmp_path / "bundle", backends=["cpu"], warm_prompts=0, calibrate=True, verify=True)[1]
        for folder in (tmp_path / "adapter", merged)
    )
    assert found.divergence == pytest.approx(expected.divergence, rel=0.1)


@pytest.mark.parametrize(
    ("variant", "options"),
    [
        ("per_layer", {"target_modules": "all-linear"}),
        ("per_layer", {"target_modules": ["embed_tokens_per_layer"]}),
        ("experts", {"target_modules": ["k_proj", "proj"], "target_parameters": EXPERTS}),
    ],
)
def test_a_lora_of_gemma4(tmp_path, variant, options):
    model = train(make_gemma4(tmp_path / "base", variant), tmp_path / "adapter", **options)
    assert_matches_peft(tmp_path / "adapter", model)


@pytest.mark.parametrize("width", [128, 64])
def test_a_lora_of_gpt_oss_fits_its_experts_as_floats_and_in_mxfp4(tmp_path, width):
    quantized, floats = make_mxfp4_gpt_oss(tmp_path / "base", intermediate_size=width, num_local_experts=3)
    parameters = [f"1.mlp.{name}" for name in (*EXPERTS, "router.weight")]
    options = {"target_modules": ["q_proj"], "target_parameters": parameters, "alpha_pattern": {"router.weight": 2}}
    model = train(floats, adapter := tmp_path / "adapter", **options)
    assert_matches_peft(adapter, model)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(quantized))
    assert_matches_peft(adapter, model)


@pytest.mark.parametrize("changed", EXPERTS)
def test_only_the_experts_that_a_lora_changes_lose_their_mxfp4(tmp_path, changed):
    quantized, floats = make_mxfp4_gpt_oss(tmp_path / "base", num_local_experts=2)
    model = train(floats, adapter := tmp_path / "adapter", target_modules=[], target_parameters=[f"1.mlp.{changed}"])
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(quantized))
    bundle, ids = quick_export(adapter, None), random_ids(24)
    assert sum(each.encoding == "mxfp4" for each in bundle.manifest.tensors.values()) == 3
    np.testing.assert_allclose(bundle_logits(bundle, ids), reference_logits(model, ids), atol=0.15)
