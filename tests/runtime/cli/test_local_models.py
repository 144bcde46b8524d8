"""GGUF files and Ollama's models, from their import to their removal."""

import json
import shutil

import pytest
from click.testing import CliRunner

import treespec
from child_servers import SERVE, read_address, started
from servers import answered
from stores import LIBRARY, add_to_ollama, put, snapshot
from treespec import TreespecError, cli
from treespec.bundle.bundle_cache import cached_bundles
from treespec.bundle.places import locate
from treespec.bundle.resolve import open_bundle
from treespec.cli.last_chat import read_last_chat
from treespec.utils.progress import no_progress

FILE = "gguf/storyteller-Q4_0.gguf"
GREEDY = ("--max-tokens", 12, "--temperature", 0, "--tree", "off")
PROMPT = "Tell me about Ada and the cat."


@pytest.fixture
def stores(tmp_path, empty_home, monkeypatch):
    for variable, folder in {"OLLAMA_MODELS": "ollama", "LMSTUDIO_HOME": "lm studio"}.items():
        monkeypatch.setenv(variable, str(tmp_path / "stores" / folder))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return tmp_path / "stores"


def command(*arguments, typed=None):
    result = CliRunner().invoke(cli.treespec, list(map(str, arguments)), typed, catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def imported():
    return [each["imported"] for each in json.loads(command("list", "--stores", "--json"))]


def test_a_file_of_lm_studios_is_imported_once_and_its_bundle_outlives_it(data, stores):
    file = put(stores / "lm studio/models/acme/tale/Tale-Q4_0.gguf", (data / FILE).read_bytes())
    before = snapshot(stores)
    reply = command("chat", file.parent, "--keep", *GREEDY, typed=PROMPT)
    [bundle] = cached_bundles()
    assert ("Ada" in reply, bundle.model, imported()) == (True, "Tale-Q4_0", [True])
    assert (read_last_chat().model, locate("Tale-Q4_0")) == (str(file), file)
    shown = json.loads(command("show", file, "--json"))
    assert (shown["folder"], shown["checkpoint_folder"]) == (str(bundle.folder), str(file))
    command("pull", file)
    assert (cached_bundles(), snapshot(stores)) == ([bundle], before)

    shutil.rmtree(stores)
    with pytest.raises(TreespecError, match=r"There is no file .* pass Tale-Q4_0\."):
        treespec.load(file)
    assert command("run", "Tale-Q4_0", PROMPT, *GREEDY) == reply
    command("chat", "--continue", *GREEDY, typed="Go on.")
    assert len(read_last_chat().messages) == 4
    command("rm", file)
    assert cached_bundles() == []


def test_a_deleted_file_is_not_mistaken_for_another_of_its_name(data, stores, monkeypatch):
    gone, other = (put(stores / folder / "tale.gguf", (data / FILE).read_bytes()) for folder in "ab")
    monkeypatch.chdir(gone.parent)
    command("chat", gone.name, "--keep", *GREEDY, typed=PROMPT)
    [bundle] = cached_bundles()
    open_bundle(other, no_progress)
    gone.unlink()
    with pytest.raises(TreespecError, match=f"pass .*{bundle.folder.name}"):
        locate(gone.name)
    command("chat", "--continue", *GREEDY, typed="Go on.")
    assert locate(read_last_chat().model) == bundle.folder


def test_a_model_of_ollamas_drafts_and_is_imported_again_when_it_changes(data, stores):
    def create(**layers):
        return add_to_ollama(stores / "ollama", "hf.co/acme/tale/Q4_0", model=(data / FILE).read_bytes(), **layers)

    name = "ollama:hf.co/acme/tale:Q4_0"
    create()
    with treespec.load(name.upper(), drafter=data / FILE) as model:
        assert (model.name, model.drafter) == (name, (data / FILE).stem)
    assert imported() == [True]
    manifest = create(params=b'{"temperature": 0.25, "num_ctx": 99}', system=b"Be brief.")
    assert imported() == [False]
    before, bundle = snapshot(stores), open_bundle(name, no_progress)
    assert (bundle.manifest.sampling["temperature"], bundle.manifest.text.default_system) == (0.25, "Be brief.")
    assert [each.folder for each in cached_bundles()] == [bundle.folder]  # the pair had the old defaults
    assert snapshot(stores) == before

    manifest.unlink()
    assert open_bundle(name, no_progress).folder == bundle.folder
    before = snapshot(stores)
    command("rm", name.lower())
    assert (cached_bundles(), snapshot(stores)) == ([], before)


def test_a_changed_file_replaces_its_bundle_but_a_damaged_one_does_not(data, stores):
    content = (data / FILE).read_bytes()
    old = open_bundle(file := put(stores / "tale", content), no_progress).folder
    put(file, content[: len(content) // 2])
    with pytest.raises(TreespecError, match="tale"):
        open_bundle(file, no_progress)
    assert list(old.parent.iterdir()) == [old]
    new = open_bundle(put(file, content), no_progress).folder
    assert list(old.parent.iterdir()) == [new] != [old]


def test_a_split_model_behind_links_takes_a_block_drafter_and_outlives_a_part(data, stores):
    (stores / "snapshot").mkdir(parents=True)
    for number, part in enumerate(sorted(data.glob("gguf/split-*"))):
        (last := stores / "snapshot" / part.name).symlink_to(put(stores / "blobs" / str(number), part.read_bytes()))
    drafter = put(stores / "snapshot/dflash-Q4_0.gguf", (data / "gguf/dflash-Q4_0.gguf").read_bytes())
    reply = command("run", last, PROMPT, "--drafter", drafter, *GREEDY)
    assert "Ada" in reply
    assert open_bundle(last.parent, no_progress, drafter=drafter).folder == cached_bundles()[0].folder
    (stores / "blobs/1").unlink()
    assert command("run", "split-Q4_0", PROMPT, "--drafter", "dflash-Q4_0", *GREEDY) == reply
    assert [(each.model, each.drafter) for each in cached_bundles()] == [("split-Q4_0", "dflash-Q4_0")]


def test_a_server_offers_only_what_was_imported(data, stores):
    for tag in ("4b", "8b"):
        add_to_ollama(stores / "ollama", f"{LIBRARY}/qwen3/{tag}", model=(data / FILE).read_bytes(), system=b"Hi.")
    folder = open_bundle("ollama:qwen3:4b", no_progress).folder
    with started([*SERVE, "--port", 0, "--tree", "off"]) as process:
        url, _ = read_address(process)

        def post(route, model):
            body = {"model": str(model), "prompt": PROMPT, "stream": False, "options": {"num_predict": 4}}
            return answered(url, route, json.dumps(body))[:2]

        [card] = answered(url, "/api/tags", None, "GET")[1]["models"]
        assert (card["name"], card["details"]["quantization_level"]) == ("ollama:qwen3:4b", "Q4_0")
        shown = post("/api/show", "qwen3:4b")[1]
        assert (shown["details"], shown["system"]) == (card["details"], "Hi.")
        assert [post("/api/generate", name)[0] for name in (card["name"], "Qwen3:4B")] == [200, 200]
        for name in ("ollama:qwen3:8b", "qwen3:8b", data / FILE, locate("ollama:qwen3:4b").path):
            assert post("/api/generate", name)[0] == post("/api/show", name)[0] == 404
    assert list(folder.parent.iterdir()) == [folder]
