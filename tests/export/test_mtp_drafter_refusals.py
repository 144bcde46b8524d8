"""An EAGLE-3 drafter or an assistant that cannot serve is refused by name, and a manifest that misdescribes one too."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from hypothesis import Phase, given, settings

from assistant_checkpoints import ORDERED, make_assistant
from checkpoints import edit_json, edit_tensors, quick_export
from eagle_checkpoints import TAPS, make_eagle3
from gemma4_checkpoints import make_gemma4
from mock_hub import files_of, serve_hub, use_environment
from mutations import mutated_json
from treespec import TreespecError
from treespec.bundle.schema import ModelDims
from treespec.bundle.validation import validate_manifest
from treespec.utils.progress import no_progress
from treespec_export.checkpoint.config import Config, drafter_kind
from treespec_export.models.eagle3_config import read_eagle3_layout
from treespec_export.steps.sources import read_source

NESTED = {"speculators": "transformer_layer_config", "authors": "eagle_config", "assistant": "text_config"}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A folder with a Gemma 4 of five layers as `target`, and a drafter for it of each kind in NESTED."""
    folder = tmp_path_factory.mktemp("made")
    target = make_gemma4(folder / "target")
    make_assistant(folder / "assistant", target, **ORDERED)
    make_eagle3(folder / "speculators", target, embedding="own", fc_norm=True, **{TAPS: [1, 2, 4]})
    make_eagle3(folder / "authors", target, authors=True, **{TAPS: [1, 2, 4]})
    return folder


@pytest.fixture
def edited(made, tmp_path):
    def edit(kind, nested=(), **changes):
        folder = shutil.copytree(made / kind, tmp_path / kind)
        inner = json.loads((folder / "config.json").read_text())[NESTED[kind]] | dict(nested)
        edit_json(folder / "config.json", **{NESTED[kind]: inner} | changes)
        return folder

    return edit


def refusal(target, drafter):
    with pytest.raises(TreespecError) as error:
        read_source(target, drafter, None, None, no_progress)
    return str(error.value)


@pytest.mark.parametrize(
    ("kind", "changes", "words"),
    [
        ("speculators", {"speculators_model_type": "peagle"}, 'speculators_model_type to "peagle"'),
        ("speculators", {"speculators_model_type": "eagle"}, 'speculators_model_type to "eagle"'),
        ("speculators", {"speculators_model_type": "xpress"}, 'speculators_model_type to "xpress"'),
        ("speculators", {"nested": {"num_hidden_layers": 2}}, "num_hidden_layers to 2"),
        ("speculators", {"nested": {"model_type": "qwen3_next"}}, 'model_type to "qwen3_next"'),
        ("speculators", {"nested": {"hidden_act": "relu"}}, 'hidden_act to "relu"'),
        ("speculators", {"transformer_layer_config": None}, "transformer_layer_config is null"),
        ("speculators", {"norm_before_fc": True}, "does not go with fc_norm"),
        ("speculators", {TAPS: [1, 1, 2]}, "distinct layers"),
        ("speculators", {TAPS: [-1, 1, 2]}, "distinct layers"),
        ("speculators", {"draft_vocab_size": 259}, "at most vocab_size (258)"),
        ("speculators", {"draft_vocab_size": 8}, "at least 64"),
        ("authors", {"architectures": ["Eagle3DeepseekV2ForCausalLM"]}, "Eagle3DeepseekV2ForCausalLM"),
        ("authors", {"num_hidden_layers": 4}, "num_hidden_layers to 4"),
        ("authors", {"nested": {"use_aux_hidden_state": False}}, "use_aux_hidden_state to false"),
        ("authors", {"nested": {"parallel_draft_step": 2}}, "parallel_draft_step to 2"),
        ("authors", {"ptd_token_id": 0}, "ptd_token_id to 0"),
        ("authors", {"num_local_experts": 8}, "num_local_experts to 8"),
        ("authors", {"bias": True}, "bias to true"),
        ("authors", {"num_aux_hidden_states": 4}, "num_aux_hidden_states to 4"),
        ("assistant", {"model_type": "gemma5_assistant"}, "gemma5_assistant"),
        ("assistant", {"architectures": ["Gemma4ForCausalLM"]}, "Gemma4AssistantForCausalLM and"),
        ("assistant", {"text_config": None}, "text_config is null"),
        ("assistant", {"nested": {"enable_moe_block": True}}, "enable_moe_block to true"),
        ("assistant", {"nested": {"hidden_size_per_layer_input": 64}}, "hidden_size_per_layer_input to 64"),
        ("assistant", {"nested": {"num_kv_shared_layers": 1}}, "num_kv_shared_layers to 1"),
        ("assistant", {"num_centroids": 5}, "a divisor of vocab_size"),
        ("assistant", {"centroid_intermediate_top_k": 7}, "at most num_centroids"),
    ],
)
def test_an_unknown_variant_is_refused_from_its_config_alone(made, edited, kind, changes, words):
    (edited_folder := edited(kind, **changes)).joinpath("model.safetensors").unlink()
    assert words in refusal(made / "target", edited_folder)


@pytest.mark.parametrize(
    ("kind", "changes", "words"),
    [
        ("speculators", {"nested": {"hidden_size": 64}}, "hidden_size is 64, and the model's width is 128"),
        ("speculators", {"target_hidden_size": 64}, "target_hidden_size is 64"),
        ("speculators", {"nested": {"vocab_size": 300}}, "vocab_size is 300"),
        ("speculators", {TAPS: [1, 2, 6]}, "the model has 5 layers"),
        ("speculators", {TAPS: None}, "the default needs"),
        ("authors", {"nested": {TAPS: [1, 2, 6]}}, "the model has 5 layers"),
        ("assistant", {"backbone_hidden_size": 64}, "backbone_hidden_size is 64"),
        ("assistant", {"nested": {"sliding_window": 32}}, "sliding_window is 32, and the model's is 24"),
        ("assistant", {"nested": {"head_dim": 32}}, "sliding_attention is 32, and the model's is 64"),
    ],
)
def test_a_misfit_is_refused_from_the_models_config_alone(made, edited, tmp_path, kind, changes, words):
    target = shutil.copytree(made / "target", tmp_path / "target", ignore=shutil.ignore_patterns("*.safetensors"))
    assert words in refusal(target, edited(kind, **changes))


def test_an_assistant_serves_only_gemma_4_and_no_drafter_runs_alone(made, data):
    assert "the model is of another family" in refusal(data / "storyteller", made / "assistant")
    for kind in NESTED:
        assert "runs only if it is exported with that model" in refusal(made / kind, None)


ORDERING = "masked_embedding.token_ordering"


@pytest.mark.parametrize(
    ("kind", "name", "change", "words"),
    [
        ("authors", "d2t", None, "lacks d2t"),
        ("authors", "d2t", lambda offsets: offsets + torch.arange(96), "another of the 258 tokens"),  # ids, not offsets
        ("authors", "d2t", lambda offsets: -torch.arange(96), "another of the 258 tokens"),
        ("authors", "d2t", lambda offsets: offsets - 9, "another of the 258 tokens"),
        ("authors", "d2t", torch.Tensor.bfloat16, "is BF16"),
        ("authors", "d2t", lambda offsets: offsets[:90], "implies 96 integers"),
        ("authors", "lm_head.weight", None, "lacks lm_head.weight"),
        ("authors", "midlayer.self_attn.k_proj.weight", lambda rows: rows[:, :128], "implies [256, 256]"),
        ("speculators", "fc_norm.2.weight", None, "lacks fc_norm.2.weight"),
        ("speculators", "embed_tokens.weight", lambda rows: rows[:9], "implies [258, 128]"),
        ("assistant", ORDERING, torch.zeros_like, "another of the 258 tokens"),
        ("assistant", ORDERING, None, f"lacks {ORDERING}"),
        ("assistant", "model.layers.0.layer_scalar", None, "lacks model.layers.0.layer_scalar"),
    ],
)
def test_a_faulty_tensor_is_named(made, edited, kind, name, change, words):
    def edit(tensors):
        old = tensors.pop(name)
        tensors.update({name: change(old).contiguous()} if change else {})

    edit_tensors(folder := edited(kind), edit)
    assert words in refusal(made / "target", folder)


def test_a_named_drafter_with_damaged_weights_is_not_dropped_in_silence(made, edited):
    edit_tensors(folder := edited("authors"), lambda tensors: tensors["fc.weight"].fill_(torch.nan))
    with pytest.raises(TreespecError, match=r"fc\.weight .* not finite"):
        quick_export(made / "target", drafter=folder)


@pytest.mark.parametrize("fault", ["pickled", "peagle"])
def test_a_refusal_on_the_hub_downloads_no_weights(made, edited, tmp_path, monkeypatch, fault):
    files = files_of(edited("authors") if fault == "pickled" else edited("speculators", speculators_model_type=fault))
    if fault == "pickled":
        files["pytorch_model.bin"] = files.pop("model.safetensors")
    with serve_hub({"acme/model": files_of(made / "target"), "acme/eagle3": files}, tmp_path / "hub") as hub:
        use_environment(monkeypatch, hub.online)
        message = refusal("acme/model", "acme/eagle3")
    assert fault in message and "save_pretrained" not in message
    assert hub.downloads == {"config.json"}


@pytest.mark.parametrize(
    ("changes", "layers", "taps"),
    [
        ({"architectures": ["LlamaForCausalLM"]}, 32, [1, 15, 28]),  # as the authors publish it
        ({"architectures": ["Eagle3LlamaForCausalLM"]}, 36, [1, 17, 32]),
        ({"eagle_config": {TAPS: [1, 11, 21]}}, 24, [1, 11, 21]),
        ({"eagle_config": {TAPS: [24, 30, 36]}}, 36, [23, 29, 35]),
        ({"eagle_config": {TAPS: None}, TAPS: [2, 12, 21]}, 24, [1, 11, 20]),
    ],
)
def test_the_taps_of_the_authors_layout_are_those_that_sglang_and_vllm_take(changes, layers, taps):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_hidden_layers": 1}
    config = Config(sizes | {"vocab_size": 128_256, "draft_vocab_size": 32_000} | changes, "config.json")
    assert drafter_kind(config) == "eagle3"
    assert read_eagle3_layout(config, "name").taps(ModelDims(layers, 4096, 1, 1, 1, 1, 128_256)) == taps


@pytest.mark.parametrize("kind", NESTED)
def test_any_config_gives_a_valid_manifest_or_one_error(made, edited, kind):
    values = json.loads((path := edited(kind) / "config.json").read_text())

    @settings(max_examples=40, phases=[Phase.generate])
    @given(mutated_json(values))
    def check(text):
        path.write_text(text)
        try:
            source = read_source(made / "target", path.parent, None, None, no_progress)
        except TreespecError:
            return
        validate_manifest(source.manifest)

    check()


def with_attention(head, **changes):
    first, *others = head.layers
    return {"layers": [replace(first, attention=replace(first.attention, **changes)), *others]}


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("speculators", lambda head: {"taps": [0, 1, 5]}),
        ("speculators", lambda head: {"taps": [-2, 1, 3]}),
        ("speculators", lambda head: {"taps": [0, 4, 1]}),
        ("speculators", lambda head: {"taps": [0, 1]}),
        ("speculators", lambda head: {"embedding": "drafter.fuse"}),
        ("speculators", lambda head: {"head": "head"}),
        ("speculators", lambda head: {"family": "mtp"}),
        ("speculators", lambda head: {"source": None}),
        ("speculators", lambda head: {"top_clusters": 1}),
        ("speculators", lambda head: {"shape": replace(head.shape, vocab=97)}),
        ("speculators", lambda head: with_attention(head, kv_source=0)),
        ("speculators", lambda head: with_attention(head, window=-1)),
        ("assistant", lambda head: with_attention(head, kv_source=1)),  # a full layer, with larger heads
        ("assistant", lambda head: with_attention(head, kv_source=3)),  # it has no cache of its own
        ("assistant", lambda head: with_attention(head, kv_source=-3)),
        ("assistant", lambda head: with_attention(head, committed_only=False)),
        ("assistant", lambda head: with_attention(head, window=0)),  # it would read beyond the ring
        ("assistant", lambda head: {"top_clusters": 7}),
        ("assistant", lambda head: {"top_clusters": 0}),
        ("assistant", lambda head: {"family": "eagle3"}),
    ],
)
def test_a_manifest_that_misdescribes_the_drafter(made, kind, change):
    validate_manifest(manifest := read_source(made / "target", made / kind, None, None, no_progress).manifest)
    with pytest.raises(ValueError, match="mtp"):
        validate_manifest(replace(manifest, mtp=replace(manifest.mtp, **change(manifest.mtp))))


@pytest.mark.parametrize("kind", ["speculators", "assistant"])
def test_a_manifest_needs_each_tensor_around_the_drafters_layers(made, kind):
    manifest = read_source(made / "target", made / kind, None, None, no_progress).manifest
    names = [name for name in manifest.tensors if name.startswith("drafter.") and ".layers." not in name]
    for name in names:
        with pytest.raises(ValueError, match="mtp"):
            validate_manifest(replace(manifest, tensors={k: v for k, v in manifest.tensors.items() if k != name}))
    assert len(names) > 5
