"""GGUF files on the hub, which a server on loopback plays: their downloads, their updates and their removal."""

import huggingface_hub
import pytest

from gguf_edits import GGUF, edited_gguf
from mock_hub import COMMIT, files_of, serve_hub, use_environment
from treespec import TreespecError
from treespec.bundle.downloads import downloads, find_download
from treespec.bundle.manifest import Bundle
from treespec.bundle.places import is_downloaded
from treespec.bundle.updates import find_update
from treespec.utils.progress import no_progress
from treespec_export.checkpoint import hub_errors
from treespec_export.checkpoint.freeing import delete_download
from treespec_export.steps.preview import preview
from treespec_export.steps.sources import read_source

NEWER, REPOSITORY = "2" * 40, "acme/story-GGUF"
Q4, Q8, SPLIT = (f"{REPOSITORY}:{tag}" for tag in ("Q4_0", "Q8_0", "SPLIT"))
PARTS = [f"big/split-0000{number}-of-00003.gguf" for number in (1, 2, 3)]


@pytest.fixture
def hub(tmp_path, empty_home, monkeypatch):
    files = {f"story-{kind}.gguf": (GGUF / f"storyteller-{kind}.gguf").read_bytes() for kind in ("Q4_0", "Q8_0")}
    files |= {name: path.read_bytes() for name, path in zip(PARTS, sorted(GGUF.glob("split-*")), strict=True)}
    with serve_hub({REPOSITORY: files}, tmp_path / "hf") as server:
        use_environment(monkeypatch, server.online)
        server.files, server.cache = files, tmp_path / "hf/hub/models--acme--story-GGUF"
        server.go_offline = lambda: use_environment(monkeypatch, server.online | {"HF_HUB_OFFLINE": "1"})
        monkeypatch.setattr(hub_errors, "_PAUSES_S", ())
        yield server


def read(name):
    return read_source(name, None, None, None, no_progress).manifest


def refusal(name):
    with pytest.raises(TreespecError) as caught:
        read(name)
    return str(caught.value)


def sizes():
    return {each.name: each.size for each in downloads()}


def test_a_file_is_announced_downloaded_once_and_then_serves_offline(hub, caplog):
    source = read_source(f"hf.co/{REPOSITORY}:q4_0", None, None, None, no_progress)
    assert (source.manifest.source, source.manifest.hub_commits) == (Q4, {Q4: COMMIT})
    assert hub.downloads == {"story-Q4_0.gguf"}
    (notice,) = caplog.messages
    assert f"(0.2 MB). Its bundle will take about {source.weights_size / 1e6:.1f} MB" in notice
    hub.downloads, hub.ranges, hub.commit = set(), [], NEWER  # a commit that leaves the file as it is
    assert read(f"https://huggingface.co/{REPOSITORY}/blob/main/story-Q4_0.gguf").quantization == "Q4_0"
    assert (hub.downloads, hub.ranges, caplog.messages) == (set(), [], [notice])
    hub.go_offline()
    assert read(Q4).tensors == source.manifest.tensors
    assert "lacks story-Q8_0.gguf" in refusal(Q8)


@pytest.mark.parametrize("others", [[], ["config.json"], ["model.safetensors"]])
def test_a_repository_without_a_safetensors_model_needs_no_tag(hub, data, others):
    hub.files |= {name: files_of(data / "storyteller")[name] for name in others}
    manifest = read(REPOSITORY)
    assert (manifest.source, manifest.quantization, hub.downloads) == (REPOSITORY, "Q8_0", {"story-Q8_0.gguf"})
    hub.go_offline()
    assert (read(REPOSITORY), is_downloaded(REPOSITORY), is_downloaded(Q4)) == (manifest, True, False)


def test_safetensors_and_a_tag_of_one_repository_stay_apart(hub, data):
    hub.files |= files_of(data / "storyteller")
    assert (read(Q8).quantization, is_downloaded(REPOSITORY)) == ("Q8_0", False)
    assert read(REPOSITORY).quantization is None
    delete_download(find_download(REPOSITORY))
    hub.go_offline()
    assert (read(Q8).quantization, list(sizes())) == ("Q8_0", [Q8])


def test_another_programs_download_is_used_and_never_freed(hub):
    huggingface_hub.hf_hub_download(REPOSITORY, "story-Q4_0.gguf")
    hub.downloads.clear()
    with pytest.MonkeyPatch.context() as patch:
        use_environment(patch, hub.online | {"HF_HUB_OFFLINE": "1"})
        offline = read(Q4)
    assert (read(Q4), hub.downloads, sizes()) == (offline, set(), {})


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"general.architecture": "mamba"}, "mamba"),
        ({"general.architecture": "clip"}, "projector"),
        ({"general.type": "adapter"}, "adapter"),
        ({"tokenizer.ggml.pre": "unheard-of"}, "unheard-of"),
        (None, "Choose another tag"),
    ],
)
def test_a_bad_file_is_refused_from_its_header(hub, tmp_path, changes, words):
    edited_gguf("storyteller-Q4_0", bad := tmp_path / "bad.gguf", changes or {})
    hub.files["story-Q4_0.gguf"] = bad.read_bytes()[: None if changes else -100]
    message = refusal(Q4)
    assert words in message
    assert f"story-Q4_0.gguf in {REPOSITORY}" in message
    assert (hub.downloads, hub.cache.exists()) == (set(), False)


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_preview_reads_only_the_header(hub, tmp_path, has_ranges):
    edited_gguf("storyteller-Q4_0", path := tmp_path / "long.gguf", {"general.description": "a" * 1_500_000})
    hub.files["story-Q4_0.gguf"], hub.has_ranges = path.read_bytes() + bytes(10_000_000), has_ranges
    found = preview(Q4)
    assert (found.bytes_to_download, found.quantization) == (len(hub.files["story-Q4_0.gguf"]), "Q4_0")
    assert found.matrices == preview(str(GGUF / "storyteller-Q4_0.gguf")).matrices != {}
    assert 1_500_000 < sum(end - start for _, start, end in hub.ranges) < 5_000_000
    assert (hub.downloads, hub.cache.exists()) == (set(), False)


def test_a_header_is_read_through_a_redirect(hub):
    hub.repositories["cdn/files"] = hub.files
    moved = {"Location": "/cdn/files/resolve/main/story-Q4_0.gguf"}
    hub.fail = lambda method, path: method == "GET" and path.startswith("/acme/") and (302, moved)
    assert (preview(Q4).quantization, hub.downloads) == ("Q4_0", set())


def test_a_gated_file_leaves_nothing(hub):
    hub.fail = lambda method, path: "/resolve/" in path and (403, {"X-Error-Code": "GatedRepo"})
    assert ("is gated" in refusal(Q4), hub.cache.exists()) == (True, False)


def test_a_mirror_without_the_api_serves_usual_and_exact_names(hub):
    hub.fail = lambda method, path: path.startswith("/api/") and (404, {})
    found = [read(name).quantization for name in (Q4, REPOSITORY, f"{REPOSITORY}:{PARTS[1]}")]
    assert found == ["Q4_0", "Q8_0", "Q4_0"]
    assert "exact name" in refusal(f"{REPOSITORY}:Q6_K")


@pytest.mark.parametrize("name", [Q4, REPOSITORY])
@pytest.mark.parametrize("unserved", [(".gguf",), (".gguf", "/api/")])
def test_a_mirror_that_leaves_out_gguf_files_is_named_as_the_cause(hub, name, unserved):
    hub.fail = lambda method, path: any(each in path for each in unserved) and (404, {})
    assert "A mirror may leave out GGUF files" in refusal(name)
    assert not sizes()


def test_an_interrupted_download_is_listed_and_then_continued(hub, monkeypatch):
    def fail_last_part(method, path):
        return method == "GET" and path.endswith(PARTS[2]) and PARTS[1] in hub.downloads and (403, {})

    hub.fail = fail_last_part
    assert "HTTP 403" in refusal(SPLIT)
    assert (sizes(), is_downloaded(SPLIT)) == ({SPLIT: sum(len(hub.files[name]) for name in PARTS[:2])}, False)
    with monkeypatch.context() as patch:
        use_environment(patch, hub.unreachable)
        assert "cannot be reached" in refusal(SPLIT)
    hub.downloads, hub.fail = set(), lambda method, path: None
    assert (read(SPLIT).quantization, hub.downloads) == ("Q4_0", {PARTS[2]})


@pytest.mark.parametrize(("freed", "kept"), [(Q4, Q8), (Q8, Q4)])
def test_two_tags_from_different_commits_are_freed_apart(hub, freed, kept):
    manifests = {Q4: read(Q4)}
    hub.commit = NEWER
    manifests[Q8], before = read(Q8), sizes()
    assert before == {f"{REPOSITORY}:{kind}": len(hub.files[f"story-{kind}.gguf"]) for kind in ("Q4_0", "Q8_0")}
    hub.go_offline()
    assert delete_download(find_download(freed.lower().replace("gguf", "GGUF"))) == before[freed]
    assert (read(kept), is_downloaded(freed), list(sizes())) == (manifests[kept], False, [kept])
    assert huggingface_hub.scan_cache_dir(hub.cache.parent).warnings == []
    delete_download(find_download(kept))
    assert not hub.cache.exists()


def test_a_bundle_is_outdated_only_by_a_change_of_its_own_file(hub, tmp_path):
    bundle = Bundle(tmp_path, read(Q4))
    hub.commit = NEWER
    for name in (Q8, Q4):
        read(name)
        assert find_update(bundle) is None
    edited_gguf("storyteller-Q4_0", path := tmp_path / "new.gguf", {"general.description": "New"})
    hub.commit, hub.files["story-Q4_0.gguf"] = "3" * 40, path.read_bytes()
    newer = Bundle(tmp_path, read(Q4))
    assert (Q4 in find_update(bundle).reason, find_update(newer)) == (True, None)


def test_a_revision_has_its_own_file(hub):
    hub.revisions["v1"] = (NEWER, {"story-Q4_0.gguf": hub.files["story-Q8_0.gguf"]})
    assert (read(f"{Q4}@v1").quantization, is_downloaded(Q4), list(sizes())) == ("Q8_0", False, [f"{Q4}@v1"])
