"""Which model a quantized copy is taken for."""

import json

import pytest

from treespec.bundle.catalogue_hints import may_have_paired_drafter
from treespec.bundle.ollama_store import OllamaModel
from treespec_export.checkpoint.gguf.identity import Identity
from treespec_export.checkpoint.gguf.metadata import Metadata
from treespec_export.steps.originals import original_of_file, original_of_folder, original_of_ollama

QWEN, HASH = "Qwen/Qwen3-4B", "1cfa9a7208912126459214e8b04321603b3df60c"


def identity(name, base=None, source=None):
    urls = {"general.base_model.0.repo_url": base, "general.source.repo_url": source}
    values = {key: f"https://huggingface.co/{each}" for key, each in urls.items() if each}
    return Identity.read(Metadata(values | {"general.name": name}, "a file"))


@pytest.mark.parametrize(
    ("file", "inside", "expected"),
    [
        ("Qwen3-4B-UD-Q4_K_XL", ("Qwen3-4B", QWEN), QWEN),
        ("model", ("Qwen3 4B", QWEN), QWEN),
        ("model", ("Checkpoint", None, QWEN), QWEN),
        ("Qwen_Qwen3-4B-Q4_K_M", ("Qwen3 4B", f"{QWEN}-Base"), "Qwen3-4B"),
        ("some-model-q8_0", ("Qwen3 4B", f"{QWEN}-Base"), "Qwen3-4B"),
        ("Qwen3-4B.i1-IQ4_XS-00001-of-00002", (HASH,), "Qwen3-4B"),
        ("qwen3-4b-q4km", ("Qwen3 4B",), "Qwen3-4B"),
        ("model", ("Pirate 4B", QWEN), "Pirate-4B"),
        ("Qwen3-4B-abliterated-Q4_0", ("Qwen3 4B", QWEN), "Qwen3-4B-abliterated"),
        ("Pirate-4B-Q4_0", ("Qwen3 4B", QWEN), "Pirate-4B"),
        ("models--acme--pirate-gguf/snapshots/1a/model", ("Qwen3 4B", QWEN), "pirate"),
        ("models--acme--models/snapshots/1a/Qwen3-4B-Q4_0", ("Qwen3 4B",), "Qwen3-4B"),
        ("pirate", (None, QWEN), "pirate"),
        ("models--Qwen--Qwen3-4B-GGUF/snapshots/1a/Q8_0/model", (HASH,), "Qwen3-4B"),
    ],
)
def test_a_gguf_file(tmp_path, file, inside, expected):
    assert original_of_file(identity(*inside), tmp_path / f"{file}.gguf") == expected


@pytest.mark.parametrize(
    ("name", "inside", "expected"),
    [
        ("qwen3:4b-q8_0", None, QWEN),
        ("llama3.1:8b-instruct-q4_K_M", HASH, "meta-llama/Llama-3.1-8B-Instruct"),
        ("qwen3:4b", "Qwen3 4B Thinking 2507", "Qwen3-4B-Thinking-2507"),
        ("qwen3:4b-instruct", None, "qwen3-4b-instruct"),
        ("acme/qwen3-pirate:4b", "Qwen3 4B", "qwen3-pirate-4b"),
        ("mine:latest", "Qwen3 4B", "Qwen3-4B"),
        ("hf.co/acme/Qwen3-4B-GGUF:Q4_K_M", HASH, "Qwen3-4B"),
    ],
)
def test_a_model_of_ollamas(tmp_path, name, inside, expected):
    assert original_of_ollama(identity(inside), OllamaModel(f"ollama:{name}", tmp_path, {}, None)) == expected


@pytest.mark.parametrize(
    ("name", "loaded_from", "card", "expected"),
    [
        ("out", "", f"base_model: {QWEN}\nbase_model_relation: quantized", QWEN),
        ("Qwen3-4B-quantized.w4a16", "", f"base_model:\n- {QWEN}", QWEN),
        ("Qwen3-4B-GPTQ-Int4", "", f"base_model: {QWEN}-Base", "Qwen3-4B"),
        ("out", "/hub/models--Qwen--Qwen3-4B/snapshots/1a", "", "Qwen3-4B"),
        ("out", QWEN, "base_model: [", "Qwen3-4B"),
        ("Pirate-AWQ", "", f"base_model: {QWEN}", "Pirate"),
        ("out", QWEN, f"base_model: {QWEN}\nbase_model_relation: finetune", "out"),
        ("out", "", f"base_model: [{QWEN}, acme/pirate]\nbase_model_relation: quantized", "out"),
    ],
)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_quantized_checkpoint(tmp_path, name, loaded_from, card, expected, encoding, newline):
    (folder := tmp_path / name).mkdir()
    (folder / "config.json").write_text(json.dumps({"_name_or_path": loaded_from, "quantization_config": {}}))
    (folder / "README.md").write_text(f"---\n{card}\n---\nText", encoding, newline=newline)
    assert original_of_folder(folder) == expected
    assert may_have_paired_drafter(folder)  # the runtime's guess must never miss one
