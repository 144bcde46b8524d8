"""A GGUF file that treespec cannot run is refused from its header, in the file's own terms."""

import io
import math

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checkpoints import quick_export
from gguf_edits import GGUF, edited_gguf
from treespec import TreespecError
from treespec_export.checkpoint.gguf.header import Header, read_header
from treespec_export.checkpoint.gguf.model import GgufModel
from treespec_export.checkpoint.gguf.types import find_type
from treespec_export.steps.gguf_files import GgufFiles
from treespec_export.steps.sources import _check_drafter

Type = gguf.GGMLQuantizationType


def header_of(path):
    content = path.read_bytes()
    return read_header(io.BytesIO(content), len(content), "model.gguf")


def with_values(header, values):
    """Return a model that has only this header, with other values, of which None removes a key."""
    changed = {key: value for key, value in {**header.metadata.values, **values}.items() if value is not None}
    return GgufModel.from_headers([Header(header.metadata.with_values(changed), header.tensors)])


REFUSED = [
    ("llama", {"general.architecture": "clip", "general.type": None}, "is a projector"),
    ("llama", {"general.type": "mmproj"}, "is a projector"),
    ("llama", {"general.type": "adapter"}, "is a LoRA adapter"),
    ("llama", {"general.type": "imatrix", "general.architecture": None}, "is an importance matrix"),
    ("llama", {"general.architecture": None}, "general.architecture is missing"),
    ("llama", {"general.architecture": "mamba"}, 'general.architecture to "mamba".* llama, mistral3'),
    ("llama", {"tokenizer.ggml.pre": "falcon"}, "pre-tokenizer 'falcon'"),
    ("llama", {"llama.expert_count": 8}, "llama.expert_count to 8"),
    ("llama", {"llama.attention.causal": False}, "llama.attention.causal to false"),
    ("llama", {"llama.attention.value_length": 16}, "llama.attention.value_length to 16"),
    ("llama", {"llama.attention.head_count": [4, 2]}, r"llama.attention.head_count to \[4, 2\].* same size"),
    ("llama", {"llama.rope.dimension_count": 4}, "llama.rope.dimension_count to 4.* whole heads"),
    ("llama", {"llama.rope.scaling.type": "ntk"}, 'llama.rope.scaling.type to "ntk"'),
    ("llama", {"llama.rope.freq_base": math.nan}, "llama.rope.freq_base is NaN"),
    ("llama", {"llama.context_length": None}, "llama.context_length is missing"),
    ("llama", {"llama.block_count": 2**32 - 1}, "llama.block_count is 4294967295"),
    ("llama", {"llama.block_count": 3}, "lacks the tensor blk.2.attn_norm.weight"),
    ("llama", {"llama.block_count": 1}, "holds the tensor 'blk.1.* and 15 more"),
    ("llama", {"llama.feed_forward_length": 64}, r"blk.0.ffn_gate.weight .* \[48, 32\], where .* \[64, 32\]"),
    ("llama", {"prism.hadamard.version": 1}, "Hadamard"),
    ("mistral3", {"mistral3.attention.temperature_scale": 0.1}, "mistral3.attention.temperature_scale to 0.1"),
    ("mistral3", {"mistral3.rope.scaling.mscale_all_dim": 1.0}, "mscale_all_dim to 1.0"),
    ("qwen2", {"tokenizer.chat_template": "{% if"}, "chat template has an error on line 1.* another GGUF file"),
    ("qwen2", {"qwen2.rope.freq_base": 1.0}, "qwen2.rope.freq_base is 1.0, but it must be above 1"),
    ("qwen3", {"qwen3.pooling_type": 3}, "embedding or ranking model"),
    ("qwen3moe", {"qwen3moe.expert_used_count": 5}, "qwen3moe.expert_used_count is 5, but it must be at most 4"),
    ("qwen35", {"qwen35.ssm.group_count": 4}, r"qwen35.ssm.group_count is 4.* divisor of qwen35.ssm.time_step_rank"),
    ("gemma4", {"gemma4.attention.sliding_window_pattern": [True] * 5}, "sliding_window_pattern to .* last layer"),
    ("gemma4", {"gemma4.attention.shared_kv_layers": 6}, "shared_kv_layers is 6.* at most gemma4.block_count"),
    ("gemma4", {"gemma4.feed_forward_length": [48, 48, 48, 48, 96]}, "feed_forward_length to .* same size"),
    ("gemma4", {"gemma4.feed_forward_length": [48, 48, 48, 64, 64]}, "feed_forward_length to .* twice as wide"),
    ("gemma4", {"gemma4.attention.head_count_kv": [2, 2, 1, 2, 1]}, "head_count_kv to .* same size"),
    ("gemma4", {"gemma4.rope.dimension_count_swa": 8}, "gemma4.rope.dimension_count_swa to 8"),
    ("gemma4", {"gemma4.rope.scaling.factor": 8.0}, "gemma4.rope.scaling.factor to 8"),
    ("gemma4", {"gemma4.attention.causal": False}, "gemma4.attention.causal to false"),
    ("gpt-oss", {"gpt-oss.attention.sliding_window": None}, "gpt-oss.attention.sliding_window is missing"),
    ("eagle3", {}, "is a drafter.*--drafter"),
    ("gemma4-assistant", {}, "is a drafter.*--drafter"),
    ("dflash2", {}, "is a drafter.*--drafter"),
]


@pytest.mark.parametrize(("name", "values", "message"), REFUSED)
def test_the_cause_is_named_by_the_files_own_key(name, values, message):
    with pytest.raises(TreespecError, match=rf"model\.gguf.*{message}"):
        GgufFiles(with_values(header_of(GGUF / f"{name}-BF16.gguf"), values)).check()


def test_a_vocabulary_is_no_model():
    with pytest.raises(TreespecError, match="holds only a vocabulary"):
        GgufFiles.open(GGUF / "vocabulary.gguf").check()


def test_ollamas_first_layout_of_mxfp4_is_named():
    with pytest.raises(TreespecError, match=r"model\.gguf holds MXFP4 .*ollama pull"):
        find_type(4, "blk.0.ffn_gate_up_exps.weight", "model.gguf")


def test_a_download_that_only_reserved_the_files_end_is_refused(tmp_path):
    content = (GGUF / "storyteller-Q4_0.gguf").read_bytes()
    (path := tmp_path / "model.gguf").write_bytes(content[: len(content) * 3 // 4].ljust(len(content), b"\0"))
    with pytest.raises(TreespecError, match=r"model\.gguf holds only zeros"):
        quick_export(path, None)
    assert list(tmp_path.iterdir()) == [path]


def _keep_only_the_head(tensors):
    for name in [name for name in tensors if name.startswith("blk.") and not name.startswith("blk.5.")]:
        del tensors[name]


def _keep_only(kept):
    return lambda tensors: [tensors.pop(name) for name in tensors.keys() - {kept}]


def _replace(name, values, kind):
    return lambda tensors: tensors.update({name: (values, kind)})


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("qwen35", _keep_only_the_head, "only an MTP head"),
        ("llama", lambda tensors: tensors.pop("token_embd.weight"), "lacks the tensor token_embd.weight"),
        ("llama", _replace("blk.0.attn_q.scale", np.ones(1, np.float32), Type.F32), "'blk.0.attn_q.scale', which"),
        ("llama", _replace("blk.0.attn_q.weight", np.ones((32, 32), np.int8), Type.I8), "type I8.* Q4_K_M"),
        ("gemma4", lambda tensors: tensors.pop("per_layer_token_embd.weight"), "lacks its per-layer embeddings"),
        ("gemma4", _keep_only("per_layer_token_embd.weight"), "only per-layer embeddings"),
        ("gemma4", _replace("rope_freqs.weight", np.arange(1, 17, dtype=np.float32), Type.F32), "does more than stop"),
        ("eagle3", _replace("d2t", np.ones(96, np.float32), Type.F32), "d2t has the type F32"),
        ("llama3", _replace("rope_freqs.weight", np.zeros(8, np.float32), Type.F32), "8 numbers above zero"),
        ("llama3", _replace("rope_freqs.weight", np.ones(4, np.float32), Type.F32), "8 numbers above zero"),
    ],
)
def test_tensors_that_do_not_make_a_model_are_named(tmp_path, name, edit, message):
    with pytest.raises(TreespecError, match=rf"model\.gguf.*{message}"):
        GgufFiles.open(edited_gguf(f"{name}-BF16", tmp_path / "model.gguf", edit_tensors=edit)).check()


_ODD_VALUES = [None, 0, 1, 2, 3, -1, 2**32 - 1, 2**64 - 1, 0.5, 1.0, 1e-45, 3e38, math.inf, math.nan, True, False]
_ODD_VALUES += ["", "yarn", "linear", "longrope", [], [0], [1, 2], [[1]], ["a"], [True] * 7]
_MODELS = ["qwen2", "smollm3", "phi3-longrope", "gemma3", "qwen35moe", "gemma4", "gemma4-experts", "gpt-oss"]
_OPTIONAL_KEYS = ["rope.scaling.type", "rope.scaling.factor", "rope.scaling.original_context_length", "pooling_type"]
_OPTIONAL_KEYS += ["attention.sliding_window", "attention.sliding_window_pattern", "final_logit_softcapping"]


@pytest.mark.parametrize("name", [*_MODELS, "dflash2", "eagle3", "gemma4-assistant", "dspark-speculators"])
def test_odd_values_are_accepted_or_refused_without_naming_a_config(name):
    header = header_of(GGUF / f"{name}-BF16.gguf")
    architecture = header.metadata.get("general.architecture")
    keys = [key for key in header.metadata.values if not key.startswith("tokenizer.")]
    keys += [f"{architecture}.{key}" for key in _OPTIONAL_KEYS] + ["split.count", "split.no"]

    @settings(max_examples=100)
    @given(st.dictionaries(st.sampled_from(keys), st.sampled_from(_ODD_VALUES), min_size=1, max_size=3))
    def check(values):
        try:
            _check_drafter(GgufFiles(with_values(header, values)))
        except TreespecError as error:
            assert "model.gguf" in str(error)
            assert not any(word in str(error) for word in ("config.json", "Correct the file", "num_", "hidden_size"))

    check()


HUB = "https://huggingface.co/"
_BASE = "general.base_model.0.repo_url"


@pytest.mark.parametrize(
    ("values", "original"),
    [
        ({"general.name": "Qwen3-4B", _BASE: f"{HUB}Qwen/Qwen3-4B"}, "Qwen/Qwen3-4B"),
        ({"general.name": "Qwen_Qwen3 4B GGUF", _BASE: f"{HUB}Qwen/Qwen3-4B/"}, "Qwen/Qwen3-4B"),
        ({"general.basename": "Qwen3", "general.size_label": "4B", _BASE: f"{HUB}Qwen/Qwen3-4B"}, "Qwen/Qwen3-4B"),
        ({"general.source.huggingface.repository": "Qwen/Qwen3-4B"}, "Qwen/Qwen3-4B"),
        ({"general.source.repo_url": f"{HUB}Qwen/Qwen3-4B", _BASE: f"{HUB}Qwen/Qwen3-4B-Base"}, "Qwen/Qwen3-4B"),
        ({"general.name": "Qwen3 4B", _BASE: f"{HUB}Qwen/Qwen3-4B-Base"}, None),  # its pretrained parent
        ({"general.name": "Qwen3 4B Abliterated", _BASE: f"{HUB}Qwen/Qwen3-4B"}, None),
        ({"general.name": "Qwen3 17B", _BASE: f"{HUB}Qwen/Qwen3-1.7B"}, None),
        ({"general.source.url": "https://example.com/Qwen/Qwen3-4B", _BASE: 7}, None),
        ({"general.source.repo_url": "../Qwen3-4B"}, None),
    ],
)
def test_only_a_copy_names_its_original(values, original):
    assert with_values(header_of(GGUF / "llama-BF16.gguf"), values).identity.original == original
