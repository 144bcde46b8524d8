"""Short names like qwen3:4b."""

import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from treespec import TreespecError
from treespec.bundle.bundle_cache import find_cached
from treespec.bundle.hub_names import HubModel, parse_hub_name
from treespec.bundle.places import locate
from treespec.bundle.resolve import open_bundle
from treespec.bundle.short_names import explain_unknown_name, hub_id_of, short_names
from treespec.utils.progress import no_progress


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("smollm2:135m", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("smollm3", "HuggingFaceTB/SmolLM3-3B"),
        ("Qwen3:4B", "Qwen/Qwen3-4B"),
        ("llama3.2:latest", "meta-llama/Llama-3.2-3B-Instruct"),
        ("qwen3:4b@refs/pr/3", "Qwen/Qwen3-4B@refs/pr/3"),
        ("acme/qwen3", "acme/qwen3"),
        ("gpt2", "gpt2"),
    ],
)
def test_a_short_name_stands_for_an_id(empty_home, name, expected):
    assert str(locate(name)) == expected


def test_each_tag_is_a_size_in_its_id():
    for name, hub_id in short_names().items():
        assert (hub_id_of(name), parse_hub_name(hub_id)) == (hub_id, HubModel(hub_id))
        if ":" in name and not name.startswith(("phi", "mistral-nemo")):  # their ids have no size
            assert f"-{name.partition(':')[2]}-" in f"{hub_id.lower()}-"


def test_a_folder_and_a_listed_model_win(data, tmp_path, empty_home, monkeypatch):
    folder = shutil.copytree(data / "storyteller", tmp_path / "models/smollm3")
    monkeypatch.chdir(folder.parent)
    assert locate("smollm3").resolve() == folder
    bundle = open_bundle("smollm3", no_progress)
    monkeypatch.chdir(tmp_path)
    assert (locate("smollm3"), locate("smollm3:3b")) == (folder, HubModel("HuggingFaceTB/SmolLM3-3B"))
    assert ([each.folder for each in find_cached("smollm3", None)], find_cached("smollm3:3b", None)) == (
        [bundle.folder],
        [],
    )


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("qwen3:5b", "no tag '5b' for qwen3. Did you mean qwen3:8b or qwen3:0.6b"),
        ("qwen3:", "no tag ''"),
        ("qwn3:4b", "Did you mean qwen3:4b"),
        ("llama3.1:8b-instruct-q4_K_M", r"pass owner/name:TAG. Did you mean llama3.1:8b\?"),
        ("zephyr:7b", "full id. `treespec list --short-names`"),
    ],
)
def test_an_unknown_name_gets_the_closest(empty_home, name, words):
    with pytest.raises(TreespecError, match=words):
        locate(name)


@given(st.sampled_from([name for name in short_names() if ":" in name]), st.integers(0, 3))
def test_a_name_with_a_letter_missing_is_suggested(name, at):
    assert name in explain_unknown_name(name[:at] + name[at + 1 :]).partition("Did you mean")[2]
