import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scripted import babble, scripted_model
from treespec import TreespecError

MODEL = scripted_model(babble())


@pytest.fixture
def version_1(data):
    return (data / "chat-v1.json").read_text(encoding="utf-8")


@given(st.lists(st.fixed_dictionaries({"role": st.sampled_from(["user", "assistant"]), "content": st.text()})))
def test_any_text_comes_back_as_it_was_saved(tmp_path, messages):
    chat, other = MODEL.chat(), MODEL.chat(system="Replaced.")
    chat.messages[:] = messages
    chat.save(tmp_path / "chat.json")
    other.load(tmp_path / "chat.json")
    assert other.messages == messages
    assert os.listdir(tmp_path) == ["chat.json"]  # noqa: PTH208


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_version_1_opens_however_an_editor_saved_it(tmp_path, version_1, encoding):
    (tmp_path / "chat.json").write_text(f"\n{version_1}\n\n", encoding, newline="\r\n")
    (chat := MODEL.chat()).load(tmp_path / "chat.json")
    assert chat.messages == json.loads(version_1)["messages"]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"format_version": 1', '"format_version": 2', "version 2.*Upgrade"),
        ("treespec-chat", "other", "not a saved chat"),
        ('"Be brief."', "7", "damaged. Message 1"),
        (" ]\n}", "", "chat.json"),
    ],
)
def test_a_file_that_cannot_be_read_is_neither_loaded_nor_replaced(tmp_path, version_1, old, new, words):
    (path := tmp_path / "chat.json").write_text(text := version_1.replace(old, new), "utf-8")
    chat = MODEL.chat(system="Kept.")
    with pytest.raises(TreespecError, match=words):
        chat.load(path)
    with pytest.raises(TreespecError, match="another name"):
        chat.save(path)
    assert (chat.messages, path.read_text("utf-8")) == ([{"role": "system", "content": "Kept."}], text)


def test_a_failed_save_keeps_the_earlier_file(tmp_path, version_1, monkeypatch):
    def full_disk(*arguments):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "chat.json").write_text(version_1, "utf-8")
    monkeypatch.setattr(os, "replace", full_disk)
    with pytest.raises(TreespecError, match="No space"):
        MODEL.chat(system="New.").save(path)
    assert (list(tmp_path.iterdir()), path.read_text("utf-8")) == ([path], version_1)
