"""Saving changes a file's contents and nothing else about it, as writing to it in place would."""

import os
import stat
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from scripted import PROFILE_KEY, babble, scripted_model
from treespec import TreespecError
from treespec.cli.editor import _StoredHistory
from treespec.profiling.profile import Profile
from treespec.utils.files import write_atomically

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX modes, links and pipes")
PROFILE = Profile(PROFILE_KEY, "measured", "test", "test", [1, 4], [0], [[10, 16]])


def save_chat(home, text):
    scripted_model(babble()).chat(system=text).save(home / "chat.json")


def save_profile(home, text):
    Profile(**vars(PROFILE) | {"model": text}).save(home)


WRITERS = {
    "page.html": lambda home, text: write_atomically(home / "page.html", text),
    "chat.json": save_chat,
    PROFILE_KEY.file_name(): save_profile,
    "history.json": lambda home, text: _StoredHistory().store_string(text),
}


@pytest.fixture(params=WRITERS)
def saved(request, empty_home):
    """A file that one of the writers has saved, and a function that saves it again with other text."""
    WRITERS[request.param](empty_home, "Older")
    return empty_home / request.param, lambda text: WRITERS[request.param](empty_home, text)


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_the_mode_is_kept(saved, mode):
    path, save = saved
    path.chmod(mode)
    os.utime(path, (0, 0))
    save("Newer")
    assert (stat.S_IMODE(path.stat().st_mode), "Newer" in path.read_text()) == (mode, True)
    assert path.stat().st_mtime > 0


def test_a_link_is_followed(saved, tmp_path):
    path, save = saved
    target = path.rename(tmp_path / "elsewhere")
    path.symlink_to("../elsewhere")
    save("Newer")
    assert path.is_symlink() and "Newer" in target.read_text()
    target.unlink()
    save("Newest")
    assert path.is_symlink() and "Newest" in target.read_text()


def test_what_a_killed_save_left_is_removed_and_nothing_else(saved):
    path, save = saved
    kept = [f".{path.name}.mine.partial", ".other.0123abcd.partial"]
    for name in (f".{path.name}.0123abcd.partial", *kept):
        path.with_name(name).touch()
    save("Newer")
    assert {each.name for each in path.parent.iterdir()} == {path.name, *kept}


@pytest.mark.parametrize("name", list(WRITERS)[:3])
@pytest.mark.parametrize("make", [lambda path: os.mkfifo(path), os.mkdir, lambda path: path.symlink_to(path.name)])
def test_what_is_no_regular_file_is_refused(tmp_path, name, make):
    make(tmp_path / name)
    before = (tmp_path / name).lstat()
    with pytest.raises(TreespecError, match=name):
        WRITERS[name](tmp_path, "Text")
    assert [path.lstat().st_ino for path in tmp_path.iterdir()] == [before.st_ino]


def test_a_read_only_file_is_refused(tmp_path, monkeypatch):
    (path := tmp_path / "file").write_text("Older")
    path.chmod(0o444)
    if os.geteuid() == 0:  # root may write any file
        monkeypatch.setattr(os, "access", lambda *_: False)
    with pytest.raises(TreespecError, match="read-only"):
        write_atomically(path, "Newer")
    assert path.read_text() == "Older"


@pytest.mark.parametrize(("may_set_them", "expected"), [(True, (1234, 5678, 0o640)), (False, (0, 0, 0o600))])
def test_the_owner_and_group_are_kept_or_the_group_gets_no_rights(tmp_path, monkeypatch, may_set_them, expected):
    def refuse(*arguments):
        raise PermissionError

    if (os.geteuid(), os.getegid()) != (0, 0):
        pytest.skip("only root can give a file away")
    (path := tmp_path / "file").touch(0o640)
    os.chown(path, 1234, 5678)
    if not may_set_them:
        monkeypatch.setattr(os, "chown", refuse)
    write_atomically(path, "Newer")
    assert (path.stat().st_uid, path.stat().st_gid, stat.S_IMODE(path.stat().st_mode)) == expected


@pytest.mark.parametrize("name", ["x" * 255, "🌙" * 63, "[a]*?.json"])
def test_any_name_that_the_system_takes_can_be_saved(tmp_path, name):
    write_atomically(tmp_path / name, "Text")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "Text")]


def test_saves_at_once_all_succeed(tmp_path):
    texts = [str(number) * 10_000 for number in range(40)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda text: write_atomically(tmp_path / "file", text), texts))
    (path,) = tmp_path.iterdir()
    assert path.read_text() in texts
