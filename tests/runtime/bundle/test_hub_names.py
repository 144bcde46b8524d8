"""The forms in which people name a model on the hub."""

from pathlib import PurePosixPath
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from treespec import TreespecError
from treespec.bundle.hub_names import HubModel, parse_hub_name


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("acme/story@main", "acme/story"),
        ("acme/story@refs/pr/3", "acme/story@refs/pr/3"),
        ("https://huggingface.co/acme/story", "acme/story"),
        (" HTTP://www.huggingface.co/acme/story/?library=transformers#usage\n", "acme/story"),
        ("hf.co/acme/story@v1", "acme/story@v1"),
        ("huggingface.co/acme/story/discussions/4", "acme/story"),
        ("https://huggingface.co/acme/story/tree/main", "acme/story"),
        ("https://huggingface.co/acme/story/tree/refs/pr/3", "acme/story@refs/pr/3"),
        ("https://huggingface.co/acme/story/blob/v1.0/config.json", "acme/story@v1.0"),
        ("https://huggingface.co/acme/story/commit/12fd25f", "acme/story@12fd25f"),
        ("acme/story:q4_k_m", "acme/story:Q4_K_M"),
        ("hf.co/acme/story:UD-Q4_K_XL@v1", "acme/story:UD-Q4_K_XL@v1"),
        ("acme/story@refs/pr/3:F16", "acme/story:F16@refs/pr/3"),
        ("hf.co/acme/story:latest", "acme/story"),
        ("hf.co/acme/story:big/Story.gguf", "acme/story:big/Story.gguf"),
        ("https://huggingface.co/acme/story/resolve/main/story.gguf?download=true", "acme/story:story.gguf"),
        ("https://huggingface.co/acme/story/blob/v1/Q8_0/a%20b.gguf", "acme/story:Q8_0/a b.gguf@v1"),
        ("./acme/story", "None"),
        ("C:\\models\\story", "None"),
        ("a/b/c", "None"),
    ],
)
def test_names_and_addresses(name, expected):
    assert str(parse_hub_name(name)) == expected


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("https://huggingface.co/datasets/acme/stories", "not a model's page"),
        ("https://huggingface.co/acme", "not a model's page"),
        ("https://huggingface.co/acme/story/tree/main/checkpoint-5", "folder checkpoint-5"),
        ("https://example.com/acme/story", "HF_ENDPOINT"),
        ("acme/story:", "no valid tag"),
        ("acme/story:../x.gguf", "no valid tag"),
        ("acme/story@", "no valid revision"),
        ("acme/story@../../x", "no valid revision"),
    ],
)
def test_names_that_cannot_be_used(name, words):
    with pytest.raises(TreespecError, match=words):
        parse_hub_name(name)


_WORD = st.from_regex(r"[a-c0-9][a-c0-9._-]{0,5}", fullmatch=True)


@given(_WORD, _WORD, st.lists(_WORD, min_size=1, max_size=3).map("/".join))
def test_a_name_and_its_page_give_the_same_model(owner, name, revision):
    model, page = HubModel(f"{owner}/{name}", revision), f"hf.co/{owner}/{name}/tree/{quote(revision, safe='')}"
    assert parse_hub_name(str(model)) == parse_hub_name(page) == model


@given(_WORD, st.lists(_WORD, min_size=1, max_size=3).map("/".join), _WORD)
def test_a_file_and_its_page_give_the_same_model(name, file, revision):
    model, page = HubModel(f"acme/{name}", revision, f"{file}.gguf"), f"hf.co/acme/{name}/blob/{revision}/{file}.gguf"
    assert parse_hub_name(str(model)) == HubModel.of(str(model)) == parse_hub_name(page) == model


@given(
    st.lists(st.sampled_from(["hf.co/", "a/b", "/", "..", "@", ":", "%2F", "/tree/", "v1", "\\", "\0"])).map("".join)
)
def test_no_name_leads_out_of_a_cache(name):
    try:
        model = parse_hub_name(name)
    except TreespecError as error:
        assert name in str(error)
    else:
        assert model is None or not ({*model.label} & {*"/\\:\0"} or ".." in PurePosixPath(model.revision).parts)
