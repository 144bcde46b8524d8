"""Downloads: retries, the causes of refusals, revisions, and cached copies that are stale or incomplete."""

import json
import shutil
from contextlib import suppress

import huggingface_hub
import pytest

from mock_hub import COMMIT, files_of, serve_hub, use_environment
from treespec import TreespecError
from treespec.utils.progress import no_progress
from treespec_export.checkpoint import hub_errors
from treespec_export.checkpoint.hub import download_checkpoint
from treespec_export.steps.preview import preview
from treespec_export.steps.sources import read_source

NEWER = "2" * 40
TOOL_USE = "additional_chat_templates/tool_use.jinja"


@pytest.fixture
def hub(data, tmp_path, monkeypatch):
    files = files_of(data / "storyteller")
    with serve_hub({"acme/story": files}, tmp_path / "hf") as server:
        use_environment(monkeypatch, server.online)
        server.files, server.pauses, server.cache = files, [], tmp_path / "hf/hub/models--acme--story"
        server.go_offline = lambda: use_environment(monkeypatch, server.online | {"HF_HUB_OFFLINE": "1"})
        monkeypatch.setattr(hub_errors, "time", type("Clock", (), {"sleep": server.pauses.append}))
        yield server


def read(name="acme/story"):
    return read_source(name, None, "fp32", None, no_progress).manifest


def refusal(name="acme/story"):
    with pytest.raises(TreespecError) as caught:
        read(name)
    return str(caught.value)


def with_top_k(files, top_k):
    return files | {"generation_config.json": json.dumps({"top_k": top_k}).encode()}


@pytest.mark.parametrize(
    ("failures", "pauses"),
    [
        ([(503, {})], [1]),
        ([(None, {})], [1]),
        ([(429, {"Retry-After": 7})], [7]),
        ([(429, {"RateLimit": '"api";r=0;t=55'}), (502, {}), (500, {})], [55, 2, 4]),
    ],
)
def test_a_listing_that_fails_is_tried_again(hub, failures, pauses):
    remaining = iter(failures)
    hub.fail = lambda method, path: path.startswith("/api/models") and next(remaining, None)
    assert (read().hub_commits, hub.pauses) == ({"acme/story": COMMIT}, pauses)


@pytest.mark.parametrize("status", [200, 403, 404, 503])
def test_a_mirror_without_the_api_is_asked_for_files_by_name(hub, status):
    hub.files[TOOL_USE] = b"tools"
    hub.fail = lambda method, path: path.startswith("/api/") and (status, {})
    manifest = read()
    assert (manifest.hub_commits, manifest.text.tool_use_template) == ({"acme/story": COMMIT}, "tools")
    hub.go_offline()
    assert read() == manifest


@pytest.mark.parametrize(
    ("status", "headers", "words"),
    [
        (401, {"X-Error-Message": "Invalid credentials in Authorization header"}, ["Invalid credentials", "token"]),
        (401, {"X-Error-Message": "User Access Token is expired"}, ["is expired", "settings/tokens"]),
        (403, {"X-Error-Message": "Enable access to gated repositories in your token settings"}, ["Enable access"]),
        (403, {"X-Error-Message": "Access to this resource is disabled."}, ["has been disabled"]),
        (403, {"X-Error-Code": "GatedRepo", "X-Error-Message": "Your request awaits review"}, ["gated", "awaits"]),
        (403, {"X-Error-Message": "Blocked by policy"}, ["HTTP 403: Blocked by policy"]),
        (429, {"Retry-After": 3600}, ["limits", "in 3600 s"]),
        (500, {}, ["failed to serve", "HTTP 500"]),
    ],
)
def test_a_refusal_gives_its_real_cause(hub, status, headers, words):
    hub.fail = lambda method, path: (status, headers)
    message = refusal()
    assert all(word in message for word in words), message
    assert ("spelling" in message, bool(hub.pauses)) == (False, status == 500)


@pytest.mark.parametrize(
    ("drop", "add", "words"),
    [
        ("tokenizer.json", {}, "no tokenizer.json"),
        ("tokenizer.json", {"tokenizer.model": b"pieces"}, "save_pretrained"),
        ("", {"hf_quant_config.json": b"{}"}, "ModelOpt"),
        ("config.json", {"story-Q4_K_M.gguf": b"GGUF"}, "story-Q4_K_M.gguf in acme/story is truncated"),
        ("config.json", {"checkpoint-9/config.json": b"{}"}, "such as checkpoint-9"),
        ("model.safetensors", {"consolidated.safetensors": b""}, "Mistral's own format"),
    ],
)
def test_what_cannot_be_exported_is_refused_before_its_weights_are_downloaded(hub, drop, add, words):
    hub.files.pop(drop, None)
    hub.files.update(add)
    assert words in refusal()
    assert not [name for name in hub.downloads if name.endswith((".safetensors", ".gguf"))]


@pytest.mark.parametrize("has_api", [True, False])
def test_a_quantized_checkpoint_comes_with_its_settings_and_its_card(hub, has_api):
    extra = {"quantize_config.json": b'{"bits": 4, "group_size": 64}'}
    extra["README.md"] = b"---\nbase_model: acme/original\nbase_model_relation: quantized\n---\n"
    hub.files.update(extra)
    hub.fail = lambda method, path: not has_api and path.startswith("/api/") and (404, {})
    assert preview("acme/story").base_model == "acme/original"
    snapshot = download_checkpoint("acme/story", no_progress)
    assert extra.items() <= files_of(snapshot).items()


def test_only_the_weights_that_transformers_would_load_are_downloaded(hub):
    index = json.dumps({"weight_map": {"lm_head.weight": "gone.safetensors"}}).encode()
    others = {"model.safetensors.index.json": index, "consolidated.safetensors": b"", "model.fp16.safetensors": b""}
    hub.files.update(others | {"training_args.bin": b"", "vocab.json": b"", "merges.txt": b""})
    read()
    assert hub.downloads == {"config.json", "generation_config.json", "model.safetensors"} | {
        "tokenizer.json",
        "tokenizer_config.json",
    }


@pytest.mark.parametrize(
    ("name", "recorded"),
    [
        ("acme/story@v1.0", "acme/story@v1.0"),
        (f"acme/story@{NEWER}", f"acme/story@{NEWER}"),
        ("https://huggingface.co/acme/story/tree/refs%2Fpr%2F3", "acme/story@refs/pr/3"),
    ],
)
def test_a_revision_is_downloaded_recorded_and_never_taken_for_main(hub, name, recorded):
    hub.revisions = dict.fromkeys(("v1.0", "refs/pr/3"), (NEWER, with_top_k(hub.files, 7)))
    assert "has no branch, tag or commit v2" in refusal("acme/story@v2")
    manifest = read(name)
    assert (manifest.source, manifest.hub_commits, manifest.sampling["top_k"]) == (recorded, {recorded: NEWER}, 7)
    hub.go_offline()
    assert read(name) == manifest
    assert "not cached" in refusal()


@pytest.mark.parametrize("by_another_program", [False, True])
def test_an_interrupted_update_leaves_the_offline_copy(hub, by_another_program, caplog):
    before = read()
    hub.revisions = {"experiment": ("3" * 40, with_top_k(hub.files, 7))}
    read("acme/story@experiment")
    hub.commit, hub.files["model.safetensors"] = NEWER, b"new weights"
    hub.fail = lambda method, path: path.endswith(".safetensors") and (403, {"X-Error-Message": "Not now"})
    if by_another_program:
        huggingface_hub.hf_hub_download("acme/story", "config.json")
    else:
        assert "Not now" in refusal()
    hub.go_offline()
    assert read() == before
    assert ("is incomplete" in caplog.text) == by_another_program


def test_a_failed_download_is_not_answered_with_an_older_commit(hub):
    read()
    hub.commit = NEWER
    hub.fail = lambda method, path: "/resolve/" in path and (403, {"X-Error-Message": "Not now"})
    assert "Not now" in refusal()


def test_a_cached_copy_serves_with_a_notice_if_the_hub_fails(hub, caplog):
    before = read()
    hub.fail = lambda method, path: (429, {"Retry-After": 3600})
    assert (read(), "HTTP 429, so the cached copy" in caplog.text) == (before, True)


@pytest.mark.parametrize("lost", [TOOL_USE, "chat_template.jinja", "tokenizer_config.json", "model.safetensors"])
def test_a_download_that_has_lost_a_file_is_refused_offline(hub, lost):
    hub.files.update({TOOL_USE: b"tools", "chat_template.jinja": b"chat"})
    assert read().text.tool_use_template == "tools"
    (hub.cache / "snapshots" / COMMIT / lost).unlink()
    hub.go_offline()
    assert f"incomplete without {lost}." in refusal()


def test_another_programs_download_counts_only_with_its_text_files_or_proof_of_none(hub, monkeypatch, caplog):
    def download(*names):
        use_environment(monkeypatch, hub.online)
        for name in names:
            with suppress(huggingface_hub.errors.EntryNotFoundError):
                huggingface_hub.hf_hub_download("acme/story", name)
        hub.go_offline()

    del hub.files["generation_config.json"]
    hub.files.update({"tokenizer_config.json": b"{}", "chat_template.jinja": b"chat"})
    download("config.json", "model.safetensors", "tokenizer.json")
    assert "without generation_config.json, tokenizer_config.json." in refusal()
    download("generation_config.json", "tokenizer_config.json")
    assert "without chat_template.jinja." in refusal()
    download("chat_template.jinja")
    assert (read().text.chat_template, "may lack" in caplog.text) == ("chat", True)


def test_the_library_can_read_what_was_downloaded(hub):
    read()
    (repository,) = (report := huggingface_hub.scan_cache_dir(hub.cache.parent)).repos
    assert (list(repository.refs), report.warnings) == (["main"], [])
    shutil.rmtree(hub.cache / ".treespec")  # as the first release left it
    hub.go_offline()
    assert read().hub_commits == {"acme/story": COMMIT}
