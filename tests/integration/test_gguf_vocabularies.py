"""Real tokenizers from GGUF files, against their originals and against llama.cpp's own cases.

llama.cpp is installed as the benchmarks do it, in the folder that TREESPEC_PEERS names, or else in a temporary one.
"""

import os
import unicodedata
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import snapshot_download
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from gguf_text import check_formats, metadata_of, varied_text
from treespec.bundle.compatibility import find_different_token
from treespec.core.options import Options
from treespec.text.prompts import PromptEncoder, load_tokenizer
from treespec.text.vocabulary import Vocabulary
from treespec_export.checkpoint import tokenizer as original_files
from treespec_export.checkpoint.gguf.sampling import read_sampling_defaults
from treespec_export.checkpoint.gguf.text_settings import read_text_settings
from treespec_export.checkpoint.gguf.tokenizer import build_tokenizer

pytestmark = pytest.mark.large

ROWS = 1 << 18
SEPARATOR = "\n__ggml_vocab_test__\n"
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Is it cold? <|im_end|> é 日本 🦙"},
    {"role": "assistant", "content": "<think>\nAsk.\n</think>\n", "tool_calls": [CALL]},
    {"role": "tool", "content": "-3", "tool_call_id": "1"},
]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "In a city", "parameters": PARAMETERS}}


@pytest.fixture(scope="module")
def peers(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
        work = Path(os.environ.get("TREESPEC_PEERS") or tmp_path_factory.mktemp("peers"))
        return SimpleNamespace(llama=import_module("peers.llama"), work=work)


@pytest.fixture(scope="module", params=["SmolLM2-135M-Instruct", "SmolLM3-3B"])
def model(request, peers, tmp_path_factory):
    files = [*original_files.TEXT_FILES, "config.json"]
    folder = Path(snapshot_download(f"HuggingFaceTB/{request.param}", allow_patterns=files))
    peers.llama.run_converter(folder, path := tmp_path_factory.mktemp("gguf") / "a.gguf", peers.work, "--vocab-only")
    metadata, original = metadata_of(path), load_tokenizer(folder / "tokenizer.json")
    own = Tokenizer.from_str(build_tokenizer(metadata, ROWS).to_str())
    return SimpleNamespace(
        folder=folder,
        metadata=metadata,
        own=own,
        original=original,
        own_text=read_text_settings(metadata, own, ROWS),
        original_text=original_files.read_text_settings(folder, original, ROWS),
        texts=varied_text([token.content for token in original.get_added_tokens_decoder().values()]),
    )


@settings(max_examples=3000)
@given(data=st.data())
def test_any_text_gets_the_originals_ids_and_decodes_as_there(model, data):
    text = data.draw(model.texts)
    assert model.own.encode(text).ids == (ids := model.original.encode(text).ids)
    for skips in (True, False):
        assert model.own.decode(ids, skips) == model.original.decode(ids, skips)


def test_the_vocabulary_and_the_defaults_are_the_originals(model):
    assert find_different_token(model.own, model.original) is None
    for name in ("chat_template", "end_ids", "token_count", "longest_token"):
        assert getattr(model.own_text, name) == getattr(model.original_text, name)
    assert read_sampling_defaults(model.metadata) == original_files.read_sampling_defaults(model.folder)
    own, original = (Vocabulary(each, model.own_text.token_count) for each in (model.own, model.original))
    assert (own.bytes_of, own.special) == (original.bytes_of, original.special)
    check_formats(model.own, model.own_text)


@pytest.mark.parametrize("think", [None, True, False])
@pytest.mark.parametrize("tools", [None, [WEATHER]], ids=["no tools", "tools"])
def test_the_template_gives_the_originals_prompts(model, think, tools):
    own = PromptEncoder(model.own, model.own_text, 2048)
    original = PromptEncoder(model.original, model.original_text, 2048)
    options = Options.of({"think": think, "tools": tools})
    for prompt in ("Hi", CONVERSATION[:2], CONVERSATION):
        assert own.prepare(prompt, options) == original.prepare(prompt, options)


@pytest.mark.parametrize(
    "name", ["llama-spm", "phi-3", "llama-bpe", "qwen2", "qwen35", "gpt-2", "starcoder", "refact", "gemma-4"]
)
def test_llama_cpps_cases_get_its_ids(peers, name):
    """Qwen's own tokenizers compose accents, and these files do not tell llama.cpp to, so here that is left out."""
    path = peers.llama.source_folder(peers.work) / "models" / f"ggml-vocab-{name}.gguf"
    tokenizer = build_tokenizer(metadata := metadata_of(path), ROWS)
    check_formats(tokenizer, read_text_settings(metadata, tokenizer, ROWS))
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    assert len(texts) > 40
    for text, line in zip(texts, Path(f"{path}.out").read_text().splitlines(), strict=True):
        if unicodedata.is_normalized("NFC", text) or not name.startswith("qwen"):
            assert tokenizer.encode(text, add_special_tokens=False).ids == list(map(int, line.split()))
        assert tokenizer.decode(list(map(int, line.split()))) == text
