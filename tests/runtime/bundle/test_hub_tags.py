"""Which of a repository's GGUF files a tag chooses."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from treespec import TreespecError
from treespec.bundle.hub_names import parse_hub_name
from treespec.bundle.hub_tags import choose_gguf

SPLIT = ["Q8_0/Story-4B-Q8_0-00001-of-00002.gguf", "Q8_0/Story-4B-Q8_0-00002-of-00002.gguf"]
FILES = [
    *("README.md", "imatrix.gguf", "mmproj-F16.gguf", "mmproj-F32.gguf", "mtp-Story-4B-Q4_K_M.gguf"),
    *("Story-4B-BF16.gguf", "Story-4B.f16.gguf", "Story-4B-Q4_K_M.gguf", "Story-4B-UD-Q4_K_M.gguf"),
    *("Story-4B-UD-Q2_K_XL.gguf", "Story-4B-Q4_0.gguf", "Story-4B-Q4_0_4_4.gguf", "Story_4B_IQ4_XS.gguf"),
    *("dflash-Story-4B-Q4_0.gguf", "Story-4B-Q6_K-imatrix.gguf", "../Story-Q5_0.gguf", *SPLIT),
]
TYPES = ["Q4_0", "Q4_1", "Q4_K", "Q4_K_S", "Q4_K_M", "UD-Q4_K_M", "IQ4_XS", "IQ3_XXS", "Q8_0", "F16", "BF16", "TQ1_0"]


def choose(tag, files=FILES):
    return choose_gguf(parse_hub_name(f"acme/story:{tag}"), files)


def listed_tags(tag, files=FILES):
    with pytest.raises(TreespecError, match="one of these tags") as caught:
        choose(tag, files)
    return str(caught.value).rpartition("tags: ")[2].removesuffix(".").split(", ")


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        ("q4_k_m", ["Story-4B-Q4_K_M.gguf"]),
        ("latest", ["Story-4B-Q4_K_M.gguf"]),
        ("UD-Q4_K_M", ["Story-4B-UD-Q4_K_M.gguf"]),
        ("Q2_K_XL", ["Story-4B-UD-Q2_K_XL.gguf"]),
        ("F16", ["Story-4B.f16.gguf"]),
        ("Q4_0", ["Story-4B-Q4_0.gguf"]),
        ("IQ4_XS", ["Story_4B_IQ4_XS.gguf"]),
        ("Q6_K", ["Story-4B-Q6_K-imatrix.gguf"]),
        ("Q8_0", SPLIT),
        ("story-4b-q8_0-00002-of-00002.gguf", SPLIT),
        ("Story-4B-Q4_0", ["Story-4B-Q4_0.gguf"]),
        ("dflash", ["dflash-Story-4B-Q4_0.gguf"]),
        ("mtp-Q4_K_M", ["mtp-Story-4B-Q4_K_M.gguf"]),
        ("mmproj-F16.gguf", ["mmproj-F16.gguf"]),
    ],
)
def test_a_tag_chooses_its_file(tag, expected):
    assert choose(tag) == expected


@pytest.mark.parametrize("tag", ["Q4_K", "Q4", "F32", "Q5_0", "4B-Q4_0.gguf", "K_M"])
def test_a_tag_that_is_no_whole_word_of_a_models_name_lists_the_tags(tag):
    expected = ["BF16", "F16", "IQ4_XS", "Q4_0", "Q4_0_4_4", "Q4_K_M", "Q6_K", "Q8_0", "UD-Q2_K_XL", "UD-Q4_K_M"]
    assert listed_tags(tag) == expected


def test_an_ambiguous_tag_lists_its_files_and_more_words_choose_one():
    files = ["a-1.7B-Q4_0.gguf", "a-7B-Q4_0.gguf", "a-7B-Q8_0.gguf"]
    assert (listed_tags("Q4_0", files), choose("7b-q4_0", files)) == (files[:2], [files[1]])


@pytest.mark.parametrize(
    "files",
    [
        ["a-Q8_0.gguf", "a-Q4_0.gguf", "mtp-a-Q4_K_M.gguf"],
        ["a.gguf", "mmproj-a-Q8_0.gguf", "a-imatrix.gguf"],
        ["a-q4_k_m.gguf", "a-q4_k_m-00001-of-00002.gguf", "a-q4_k_m-00002-of-00002.gguf"],
        ["dflash-a-Q8_0.gguf", "dflash-a-BF16.gguf"],
    ],
)
def test_the_default_is_the_first_of_these(files):
    assert choose("latest", files) == files[:1]


def test_no_default_and_a_missing_part_are_explained():
    assert listed_tags("latest", ["a-Q4_0.gguf", "a-F16.gguf"]) == ["F16", "Q4_0"]
    with pytest.raises(TreespecError, match="lacks its part Q8_0/Story-4B-Q8_0-00001-of-00002"):
        choose("Q8_0", SPLIT[1:])
    with pytest.raises(TreespecError, match=r"For a branch or a commit, write .*@REVISION"):
        choose("v2", ["config.json", "model.safetensors"])


_NAME = st.tuples(st.sampled_from(["a-1B", "x/a-1B", "b"]), st.sampled_from("-._"), st.sampled_from(TYPES))


@given(st.sets(_NAME.map(lambda words: f"{''.join(words)}.gguf"), min_size=1))
def test_the_listed_tags_reach_every_file_once(files):
    assert sorted(name for tag in listed_tags("none", files) for name in choose(tag, files)) == sorted(files)
