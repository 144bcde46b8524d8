"""Which model a path to GGUF stands for. The files here are never imported, so most hold only the first bytes."""

import os
import sys

import pytest

from stores import put
from treespec import TreespecError
from treespec.bundle.bundle_cache import cache_label
from treespec.bundle.hub_names import HubModel
from treespec.bundle.places import full_name, is_bundle, listed_name, locate

pytestmark = pytest.mark.usefixtures("empty_home")
needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs links and pipes")


@pytest.mark.parametrize(
    ("file", "name"),
    [("m-Q4_0.gguf", "m-Q4_0"), ("M.GGUF", "M"), ("qwen2.5", "qwen2.5"), ("a [b] é.bin", "a [b] é.bin")],
)
def test_a_file_is_gguf_whatever_it_is_called(tmp_path, monkeypatch, file, name):
    path = put(tmp_path / file)
    monkeypatch.chdir(tmp_path)
    assert (locate(file), full_name(file), listed_name(file), is_bundle(file)) == (path, str(path), name, False)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_listed_name_is_valid_unicode(tmp_path):
    assert listed_name(put(tmp_path / os.fsdecode(b"a\xff.gguf"))) == "a?"


def test_every_part_and_the_folder_are_one_model(tmp_path):
    parts = [put(tmp_path / f"m-Q8_0-{number:05}-of-00003.gguf") for number in (1, 2, 3)]
    names = [*parts, tmp_path]
    assert {(locate(each), listed_name(each)) for each in names} == {(parts[0], "m-Q8_0")}
    assert len(set(map(cache_label, names))) == 1
    parts[0].unlink()
    for name in names[1:]:
        with pytest.raises(TreespecError, match=r"00001-of-00003\.gguf, the first part .* is missing"):
            locate(name)


@needs_posix
def test_links_lead_to_the_file_that_has_the_name_and_the_parts(tmp_path):
    (snapshot := tmp_path / "snapshots/abc").mkdir(parents=True)
    links = [snapshot / name for name in ("m-00001-of-00002.gguf", "m-00002-of-00002.gguf", "whole.gguf")]
    for number, link in enumerate(links):
        link.symlink_to(f"../../blobs/{put(tmp_path / 'blobs' / str(number)).name}")
    for name, target in {"a.gguf": links[1], "b": links[2], "c": snapshot, links[0].name: links[0]}.items():
        (tmp_path / name).symlink_to(target)
    assert {locate(each) for each in (*links[:2], tmp_path / "a.gguf", tmp_path / links[0].name)} == {links[0]}
    assert {locate(each) for each in (links[2], tmp_path / "b", tmp_path / "c/whole.gguf")} == {links[2]}
    assert listed_name(tmp_path / "b") == "whole"


@needs_posix
def test_broken_links_loops_and_pipes_are_refused_at_once(tmp_path):
    (tmp_path / "broken.gguf").symlink_to("absent")
    (tmp_path / "loop.gguf").symlink_to("loop.gguf")
    os.mkfifo(tmp_path / "pipe.gguf")
    for name, words in {"broken": "is a link", "loop": "is a link", "pipe": "not a regular file"}.items():
        with pytest.raises(TreespecError, match=words):
            locate(tmp_path / f"{name}.gguf")


@pytest.mark.parametrize(
    "other", ["mmproj-F16.gguf", "m.mmproj-Q8_0.gguf", "imatrix.gguf", "mtp-m.gguf", "._m.gguf", "config.json"]
)
def test_a_folder_stands_for_its_one_model(tmp_path, other):
    put(tmp_path / other)
    model = put(tmp_path / "m.gguf")
    assert locate(tmp_path) == model
    put(tmp_path / "n.GGUF")
    with pytest.raises(TreespecError, match=r"several GGUF files: m\.gguf, n\.GGUF\. Pass"):
        locate(tmp_path)


@pytest.mark.parametrize(("old", "new"), [(b"qwen3", b"clip"), (b"model", b"adapter")])
def test_a_projector_or_an_adapter_is_known_by_its_header_too(data, tmp_path, old, new):
    content = (data / "gguf/qwen3-BF16.gguf").read_bytes()
    other = put(
        tmp_path / "a.gguf", content.replace(*(len(each).to_bytes(8, "little") + each for each in (old, new)), 1)
    )
    assert locate(tmp_path) == other  # alone, it goes to the exporter, which says what it is
    put(tmp_path / "b.gguf", content)
    assert locate(tmp_path) == tmp_path / "b.gguf"


@pytest.mark.parametrize(
    "files", [("config.json", "model.safetensors"), ("manifest.json", "weights.bin"), ("adapter_config.json",)]
)
def test_a_checkpoint_or_a_bundle_wins_over_a_file_inside_it(tmp_path, files):
    for name in (*files, "m.gguf"):
        put(tmp_path / name)
    assert locate(tmp_path) == tmp_path


def test_a_folder_of_quantizations_points_inside(tmp_path):
    put(tmp_path / "Q4_0/m.gguf")
    with pytest.raises(TreespecError, match=r"such as .*m\.gguf"):
        is_bundle(tmp_path)


@pytest.mark.parametrize("name", ["x.gguf", "models/x.GGUF", "~/absent/x.gguf", "a\0.gguf", "x" * 5000 + ".gguf"])
def test_a_missing_file_is_not_a_name_on_the_hub(name):
    with pytest.raises(TreespecError, match="There is no file"):
        locate(name)


@pytest.mark.parametrize("name", ["acme/m:x.gguf", "hf.co/acme/m/blob/main/x.gguf", "acme/m.gguf:Q4_0"])
def test_a_file_on_the_hub_is_not_a_missing_file(name):
    assert isinstance(locate(name), HubModel)
