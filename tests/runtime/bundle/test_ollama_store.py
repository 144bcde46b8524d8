"""`ollama:NAME:TAG`. The weights here are never imported, so they hold only the first bytes."""

import errno
import json
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stores import LIBRARY, add_to_ollama, put
from treespec import TreespecError, load
from treespec.bundle import ollama_store
from treespec.bundle.places import locate
from treespec.bundle.stored_models import stored_models, suggest_stored_copy


@pytest.fixture
def store(tmp_path, empty_home, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", f' "{tmp_path / "ollama"}"')  # as cmd's `set` leaves it
    return tmp_path / "ollama"


@pytest.mark.parametrize(
    ("path", "listed", "spellings"),
    [
        (f"{LIBRARY}/qwen3/4b", "qwen3:4b", ["Qwen3:4B", "library/qwen3:4b", f"https://{LIBRARY}/qwen3:4b"]),
        (f"{LIBRARY}/llama3.2/latest", "llama3.2:latest", ["llama3.2"]),
        ("registry.ollama.ai/ada/tale/v1", "ada/tale:v1", ["registry.ollama.ai/ADA/tale:v1"]),
        ("hf.co/Acme/Tale-GGUF/Q4_K_M", "hf.co/Acme/Tale-GGUF:Q4_K_M", ["hf.co/acme/tale-gguf:q4_k_m"]),
        ("hf.co/acme/tale/tale.gguf", "hf.co/acme/tale:tale.gguf", []),
    ],
)
def test_each_spelling_finds_the_model(store, path, listed, spellings):
    add_to_ollama(store, f"{LIBRARY}/other/latest", model=b"GGUF other")
    add_to_ollama(store, path, model=b"GGUF mine", projector=b"GGUF eyes", template=b"{{ .Prompt }}")
    for name in (listed, *spellings):
        found = locate(f"ollama:{name}")
        assert (str(found), found.path.read_bytes()) == (f"ollama:{listed}", b"GGUF mine")
        assert (found.params, found.system) == ({}, None)


def test_parameters_and_the_system_prompt_are_read(store):
    add_to_ollama(store, f"{LIBRARY}/m/latest", model=b"GGUF", params=b'{"top_k":20}\n', system="Sé breve.".encode())
    assert (locate("OLLAMA:m").params, locate("ollama:m").system) == ({"top_k": 20}, "Sé breve.")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the service")
def test_without_the_variable_the_users_store_comes_before_the_services(store, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(ollama_store, "_SERVICE_STORE", tmp_path / "service")
    add_to_ollama(tmp_path / ".ollama/models", f"{LIBRARY}/both/latest", model=b"GGUF user")
    for name in ("both", "only"):
        add_to_ollama(tmp_path / "service", f"{LIBRARY}/{name}/latest", model=b"GGUF service")
    assert stored_models() == []
    monkeypatch.delenv("OLLAMA_MODELS")
    assert [locate(f"ollama:{name}").path.read_bytes() for name in ("both", "only")] == [b"GGUF user", b"GGUF service"]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("ollama:qwen3", "has no qwen3:latest. Pass ollama:qwen3:4b or ollama:qwen3:8b, or"),
        ("ollama:qwn3:4b", "has no qwn3:4b. It has ollama:phi4:latest, ollama:qwen3:4b, ollama:qwen3:8b."),
        ("ollama:", "is not the name"),
        ("ollama:../library/phi4", "is not the name"),
        ("ollama:phi4:../../qwen3/4b", "is not the name"),
        ("qwen3:8b-q4_K_M", "no tag"),
        ("phi4:", "no tag"),
    ],
)
def test_an_unknown_name_gets_what_is_there(store, name, words):
    for path in ("qwen3/4b", "qwen3/8b", "phi4/latest"):
        add_to_ollama(store, f"{LIBRARY}/{path}", model=b"GGUF")
    with pytest.raises(TreespecError, match=words):
        locate(name)


def test_a_missing_or_unreadable_store_is_named(store, monkeypatch):
    with pytest.raises(TreespecError, match=r"There is no model in .*ollama\. .* set OLLAMA_MODELS"):
        locate("ollama:m")

    def refuse(folder):  # root could read it whatever its mode
        raise PermissionError(errno.EACCES, "Permission denied", folder)

    monkeypatch.setattr(Path, "iterdir", refuse)
    with pytest.raises(TreespecError, match="manifests cannot be read"):
        locate("ollama:m")
    assert stored_models() == []


@pytest.mark.parametrize(
    ("layers", "words"),
    [
        ({"model": b"GGUF", "adapter": b"GGUF lora"}, "LoRA adapter"),
        ({"tensor": b"{}"}, "MLX engine"),
        ({"config": {"remote_host": "https://ollama.com:443", "remote_model": "m"}}, "cloud model"),
        ({"projector": b"GGUF"}, "lists no weights"),
        ({"model": b"tjgg"}, "not in GGUF"),
        ({"model": b"GGUF", "params": b"[1]"}, "JSON object"),
    ],
)
def test_other_kinds_of_model_are_refused(store, layers, words):
    add_to_ollama(store, f"{LIBRARY}/m/latest", **layers)
    with pytest.raises(TreespecError, match=words):
        locate("ollama:m")
    assert words in stored_models()[0].problem


def test_a_damaged_model_gets_its_cause(store):
    manifest = add_to_ollama(store, f"{LIBRARY}/m/latest", model=b"GGUF weights")
    blob, text = locate("ollama:m").path, manifest.read_text()
    put(store / "outside")
    for damage, words in [
        (lambda: blob.write_bytes(b"GGUF"), "has 4 of its 12 bytes"),
        (blob.unlink, "is missing"),
        (lambda: put(blob.with_name(f"{blob.name}-partial")), "partly downloaded"),
        (blob.mkdir, "not a regular file"),
        (lambda: manifest.write_text(text.replace(blob.name.replace("-", ":"), "../outside")), "no SHA-256 digest"),
        (lambda: manifest.write_text("{}"), "no list of layers"),
        (lambda: manifest.write_text(text[:50]), "not valid JSON"),
    ]:
        damage()
        with pytest.raises(TreespecError, match=f"{words}.*`ollama pull m:latest`"):
            locate("ollama:m")


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=3,
)


@given(st.data())
def test_no_value_in_a_manifest_hides_another_model_or_crashes(store, data):
    add_to_ollama(store, f"{LIBRARY}/good/latest", model=b"GGUF")
    path = add_to_ollama(store, f"{LIBRARY}/m/latest", model=b"GGUF", params=b"{}", system=b"Hi")
    manifest = json.loads(path.read_text())
    for _ in range(data.draw(st.integers(1, 2))):
        inner = manifest["layers"] if isinstance(manifest["layers"], list) else []
        holder = data.draw(st.sampled_from([manifest, *(each for each in inner if each and isinstance(each, dict))]))
        holder[data.draw(st.sampled_from(sorted(holder)))] = data.draw(VALUES)
    path.write_text(json.dumps(manifest))
    found = None
    with suppress(TreespecError):
        found = locate("ollama:m")
    assert [each.problem is None for each in stored_models()] == [True, found is not None]
    assert found is None or found.path.parent == store / "blobs"


def test_a_short_name_keeps_its_meaning_and_gets_a_hint(store, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hf"))
    add_to_ollama(store, f"{LIBRARY}/qwen3/4b", model=b"GGUF")
    add_to_ollama(store, f"{LIBRARY}/mine/v1", model=b"GGUF")
    assert str(locate("qwen3:4b")) == "Qwen/Qwen3-4B"
    with pytest.raises(TreespecError, match="pass ollama:mine:v1"):
        locate("mine:v1")
    for name in ("qwen3:8b", "Qwen/Qwen3-4B", "ollama:qwen3:4b", "qwen3:4b@v1"):
        suggest_stored_copy(name)
    assert caplog.messages == []
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(TreespecError, match="HF_HUB_OFFLINE"):
        load("qwen3:4b")
    assert ["pass ollama:qwen3:4b" in each for each in caplog.messages] == [True]
