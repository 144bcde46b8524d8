"""`treespec serve` without MODEL, over a cache of real bundles, beside a hub that must never be asked."""

import hashlib
import json
import math
import shutil
import signal
import sys
from dataclasses import replace

import pytest
from safetensors import safe_open

from child_servers import SERVE, read_address, started
from internals import loaded_of
from mock_hub import files_of, serve_hub
from servers import answered
from treespec.bundle.drafter_record import DrafterRecord
from treespec.bundle.manifest import Bundle
from treespec.core.options import Options
from treespec.server.cached_models import find_model, list_cached_models
from treespec.server.errors import ApiError
from treespec.utils.progress import no_progress

LOADING = {"backend": "cpu", "context": None, "threads": 1, "progress": no_progress, "drafter": "auto"}


@pytest.fixture
def cache(empty_home, story_bundle):
    """Call it to put a copy of a bundle in the cache, as the model `source`."""

    def add(label, source, bundle=story_bundle, **changes):
        folder = shutil.copytree(bundle, empty_home / "bundles" / label)
        manifest = replace(Bundle.open(folder).manifest, source=source, **changes)
        (folder / "manifest.json").write_text(manifest.to_json())
        return folder

    return add


def find(name):
    return find_model(name, list_cached_models())


def open_and_close(name, **changes):
    loaded = find(name).open(LOADING | changes)
    context = loaded.backend.capacity
    loaded.close()
    return loaded.drafter_name, context


def test_requests_get_cached_models_and_never_a_download_an_export_or_a_path(
    cache, data, stories, story_bundle, empty_home, tmp_path, monkeypatch
):
    # The catalogue has a drafter for the first, which `treespec run` would fetch.
    name, drafter = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
    folder, damaged = cache(name.replace("/", "--"), name), cache("acme--damaged", "acme/damaged")
    (damaged / "cpu.onnx").rename(tmp_path / "cpu.onnx")
    shutil.copytree(story_bundle, tmp_path / "nearby")
    repositories = dict.fromkeys([name, drafter, "acme/damaged", "acme/other"], files_of(data / "storyteller"))
    with serve_hub(repositories, tmp_path / "hf") as hub:
        for variable, value in hub.online.items():
            monkeypatch.setenv(variable, value)
        with started([*SERVE, "--port", 0, "--max-models", 1, "--temperature", 0], cwd=tmp_path) as process:
            url, _ = read_address(process)

            def ask(model):
                body = {"model": model, "messages": [{"role": "user", "content": stories[0]["prompt"]}]}
                status, answer, _ = answered(url, body=json.dumps(body))
                return status, answer["choices"][0]["message"]["content"] if status == 200 else answer["error"][
                    "message"
                ]

            assert answered(url, "/health", None, "GET")[0] == 200
            listed = answered(url, "/v1/models", None, "GET")[1]["data"]
            assert [each["id"] for each in listed] == ["acme/damaged", name]
            reply = (200, stories[0]["greedy_text"].removesuffix("<|im_end|>"))
            assert ask(name) == ask(f"{name.lower()}:latest") == ask("smollm2:1.7b") == reply
            assert answered(url, "/v1/models/smollm2:1.7b", None, "GET")[1]["id"] == name
            for unknown in (
                "acme/other",
                "smollm2:135m",
                "nearby",
                "../bundles",
                folder,
                story_bundle,
                data / "storyteller",
            ):
                status, message = ask(str(unknown))
                assert (status, "treespec pull" in message) == (404, True)
            status, message = ask("acme/damaged")
            assert (status, "cpu.onnx is missing" in message) == (500, True)
            (tmp_path / "cpu.onnx").rename(damaged / "cpu.onnx")
            assert ask("acme/damaged") == reply
            if sys.platform != "win32":
                process.send_signal(signal.SIGINT)
                assert process.wait(60) == 130
                assert f"Unloaded {name}, to make room." in process.stderr.read()
        assert hub.requests == 0
    assert sorted((empty_home / "bundles").iterdir()) == sorted([folder, damaged])


def test_a_model_gets_the_draft_model_that_run_chose_and_does_without_a_damaged_one(cache, caplog):
    cache("acme--story", "acme/story")
    DrafterRecord("acme/story", "acme/small").save()
    assert open_and_close("acme/story")[0] is None  # it is not cached
    small = cache("acme--small", "acme/small")
    assert open_and_close("acme/story")[0] == "acme/small"
    assert open_and_close("acme/story", drafter="none")[0] is None
    assert "is not used" not in caplog.text
    (small / "tokenizer.json").unlink()
    assert open_and_close("acme/story")[0] is None
    assert "The drafter of acme/story is not used" in caplog.text


def test_a_block_drafter_is_used_if_run_chose_it_and_leaves_thinking_alone(cache, drafted_story, storyteller):
    text = replace(loaded_of(storyteller).bundle.manifest.text, chat_template="{{ enable_thinking | default('Ada') }}")
    pair = cache("acme--story--with--dflash", "acme/story", drafted_story("dflash").folder, text=text)
    assert find("acme/story").folder == pair
    alone = cache("acme--story", "acme/story")
    assert [each.folder for each in list_cached_models()] == [alone]
    DrafterRecord("acme/story", "dflash").save()
    loaded = find("acme/story").open(LOADING)
    prompt = loaded.tokenizer.decode(loaded.encoder.encode("Hi", Options.of({})))
    loaded.close()
    assert (loaded.drafter_name, prompt) == ("dflash", "Ada")


def test_an_exact_name_wins_and_a_shared_one_is_refused(cache):
    for label, source in {"local-1-1": "Tale", "local-2-1": "tale", "local-3-1": "twin", "local-4-1": "twin"}.items():
        cache(label, source)
    assert [each.name for each in list_cached_models()] == ["Tale", "tale", "local-3-1", "local-4-1"]
    assert [find(name).folder.name for name in ("Tale", "tale", "local-4-1")] == ["local-1-1", "local-2-1", "local-4-1"]
    for name, choices in (("TALE", "Tale, tale"), ("twin", "local-3-1, local-4-1")):
        with pytest.raises(ApiError, match=choices):
            find(name)


def test_a_card_comes_from_the_manifest_and_the_context_is_cut_to_the_models_limit(cache, data):
    folder = cache("acme--story", "acme/story")
    manifest, card = Bundle.open(folder).manifest, find("acme/story").describe(10**9)
    with safe_open(data / "storyteller/model.safetensors", "numpy") as weights:
        shapes = [weights.get_slice(key).get_shape() for key in weights.keys()]  # noqa: SIM118
    parameters = sum(math.prod(shape) for shape in shapes if len(shape) == 2)  # as `treespec show` counts them
    content = (folder / "weights.bin").read_bytes()
    assert (card.size, card.digest, card.parameters) == (len(content), hashlib.sha256(content).hexdigest(), parameters)
    assert (card.precision, card.chat_template, card.can_think) == ("fp32", manifest.text.chat_template, False)
    assert card.context == open_and_close("acme/story", context=10**9)[1] == manifest.max_context
    assert find("acme/story").describe(64).context == open_and_close("acme/story", context=64)[1] == 64


def test_a_model_from_ollama_has_its_own_name_unless_that_is_taken(cache):
    cache("local-1-1", "ollama:qwen3:latest")
    assert {find(name).folder.name for name in ("qwen3", "library/qwen3:latest", "ollama:qwen3")} == {"local-1-1"}
    cache("Qwen--Qwen3-8B", "Qwen/Qwen3-8B")
    assert [find(name).name for name in ("qwen3", "ollama:qwen3")] == ["Qwen/Qwen3-8B", "ollama:qwen3:latest"]


def test_a_gguf_model_has_the_names_that_other_servers_give_it(cache):
    cache("acme--story+Q4_0", "acme/story:Q4_0")
    cache("local-1-1", "story-Q8_0")
    assert [find(name).name for name in ("hf.co/acme/story:q4_0", "story-Q8_0.gguf")] == [
        "acme/story:Q4_0",
        "story-Q8_0",
    ]
    cache("local-2-2", "ollama:hf.co/acme/story:Q4_0")
    assert find("hf.co/acme/story:Q4_0").folder.name == "local-2-2"
