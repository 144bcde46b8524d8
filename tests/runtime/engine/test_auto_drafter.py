"""`--drafter auto`, with a catalogue of tiny models and the hub played by a server on loopback."""

import json
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

import treespec
from assistant_checkpoints import make_assistant
from commands import run_treespec, succeeded
from gemma4_checkpoints import make_gemma4
from gguf_edits import edited_gguf
from internals import loaded_of
from mock_hub import files_of, serve_hub, use_environment
from treespec import TreespecError, cli
from treespec.backends.cpu.backend import CpuBackend
from treespec.backends.nvidia.startup import check
from treespec.backends.nvidia.startup.prepared import PreparedBackend, estimate_video_memory
from treespec.bundle import catalogue, drafter_costs, resolve
from treespec.bundle.manifest import Bundle
from treespec.errors import BackendError, ResourceError
from treespec.utils.progress import no_progress
from treespec_export.pipeline import export
from treespec_export.steps import staging
from treespec_export.steps.auto_drafter import read_with_auto_drafter
from treespec_export.steps.gpu import GpuExport
from treespec_export.steps.sources import read_source

CATALOGUE = """
format = "treespec-catalogue"
format_version = 1
models = [
    { names = ["acme/blocked"], drafters = ["acme/dflash", "acme/domino"] },
    { names = ["acme/hybrid"], drafters = ["acme/dflash", "acme/small"] },
    { names = ["acme/story", "acme/other"], drafters = ["acme/large", "acme/small", "acme/spare"] },
    { names = ["acme/tapped"], drafters = ["acme/pickled", "acme/missing", "acme/eagle3", "acme/small"] },
    { names = ["acme/gemma4"], drafters = ["acme/assistant"] },
]
[drafters]
"""
SHAPE = "{{ layers = {}, hidden = 64, intermediate = 8, heads = 1, kv_heads = 1, head_dim = 16, vocab = 8 }}"
# The draft models are copies of the storyteller, which the catalogue passes off as smaller or larger.
DRAFTERS = {"dflash": 1, "domino": 1, "large": 400, "small": 1, "spare": 1}
DRAFTERS |= dict.fromkeys(("pickled", "missing", "eagle3", "assistant"), 1)
KINDS = dict.fromkeys(("dflash", "domino"), "block") | dict.fromkeys(("pickled", "missing", "eagle3"), "eagle3")
KINDS["assistant"] = "assistant"
PROMPT = "Tell me about Ada and the cat."


@pytest.fixture
def hub(data, tmp_path, empty_home, monkeypatch):
    """The hub. Its `exports` lists the folders that the cache has exported, in this process to save time."""
    entries = (
        f'"acme/{name}" = {{ kind = "{KINDS.get(name, "model")}", thinking = "off", download_mb = 12, '
        f"shape = {SHAPE.format(layers)} }}"
        for name, layers in DRAFTERS.items()
    )
    (tmp_path / "catalogue.toml").write_text(CATALOGUE + "\n".join(entries))
    monkeypatch.setattr(catalogue, "PATH", tmp_path / "catalogue.toml")
    story = files_of(data / "storyteller")
    repositories = {f"acme/{name}": story for name in ("story", "other", "large", "tapped")}
    # Its last weight differs, since the verdict of a GPU's check is remembered by the hash of the weights.
    repositories["acme/small"] = story | {"model.safetensors": story["model.safetensors"][:-2] + b"\0\0"}
    repositories |= {
        f"acme/{name}": files_of(data / "drafters" / name) for name in ("dflash", "domino", "eagle3", "assistant")
    }
    repositories["acme/pickled"] = {
        "config.json": repositories["acme/eagle3"]["config.json"],
        "pytorch_model.bin": b"PK",
    }
    repositories |= {f"acme/{name}": files_of(data / name) for name in ("hybrid", "gemma4")}
    repositories["acme/blocked"] = story | {"chat_template.jinja": b"{{ enable_thinking | default('Ada') }}"}

    def run_exporter(destination, progress, sources, replaces=None):
        model, drafter, *_ = (*(each.name for each in sources), None)
        export(model, destination, drafter=drafter, engines=False, on_first_use=True, progress=progress)
        server.exports.append(destination.name)

    monkeypatch.setattr(resolve, "_run_exporter", run_exporter)
    with serve_hub(repositories, tmp_path / "hf") as server:
        server.exports = []
        use_environment(monkeypatch, server.online)
        yield server


def drafter_of(model, **settings):
    with treespec.load(model, backend="cpu", **settings) as loaded:
        return loaded.drafter


def notices(caplog):
    """Return the notices of drafters that are not used, since the last call."""
    found = [message for message in caplog.messages if "is not used" in message]
    caplog.clear()
    return found


def command(*arguments):
    result = CliRunner().invoke(cli.treespec, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def test_a_draft_model_is_announced_and_shared_and_leaves_the_models_bundle_and_text_alone(hub, caplog):
    with treespec.load("acme/story", drafter="none", backend="cpu") as alone:
        assert (alone.drafter, drafter_of("acme/story", drafter=None), hub.exports) == (None, None, ["acme--story"])
        with treespec.load("acme/story", backend="cpu") as model:
            texts = [each.generate(PROMPT, budget=3, max_tokens=20).text for each in (alone, model)]
    assert (model.drafter, texts[0]) == ("acme/small", texts[1])
    assert drafter_of("acme/other") == drafter_of("acme/other", drafter="acme/small") == "acme/small"
    assert hub.exports == ["acme--story", "acme--small", "acme--other"]
    (notice,) = caplog.messages
    assert "Downloading about 12 MB for the drafter acme/small" in notice
    hub.requests = 0
    assert (drafter_of("acme/story"), hub.requests) == ("acme/small", 0)


def test_a_bundles_path_downloads_nothing_and_none_switches_its_own_drafter_off(hub, empty_home, drafted_story):
    drafter_of("acme/story", drafter="none")
    hub.requests = 0
    assert (drafter_of(empty_home / "bundles/acme--story"), hub.requests) == (None, 0)
    for name in ("itself", "dflash"):
        folder = drafted_story(name).folder
        assert drafter_of(folder) == drafter_of(folder, drafter=None) != drafter_of(folder, drafter="none")
        with treespec.load(folder, drafter="none", backend="cpu") as model:
            assert max(model.generate(PROMPT, tree="chain", max_tokens=6).accepted) < 5
            with pytest.raises(TreespecError, match="needs a neural drafter"):
                model.generate(PROMPT, tree="ddtree")


def test_a_folder_called_auto_needs_a_path(hub, story_bundle, tmp_path, monkeypatch):
    shutil.copytree(story_bundle, tmp_path / "auto")
    monkeypatch.chdir(tmp_path)
    found = [drafter_of(story_bundle, drafter=name) for name in ("auto", "./auto", Path("auto"))]
    assert found == [None, "storyteller", "storyteller"]


def test_missing_drafters_cost_one_notice_until_a_week_has_passed(hub, empty_home, caplog):
    small = hub.repositories.pop("acme/small")
    assert drafter_of("acme/story") is None
    (notice,) = notices(caplog)
    assert all(words in notice for words in ("acme/small", "spelling", "in a week", "acme/spare"))
    hub.requests, hub.repositories["acme/small"] = 0, small
    assert (drafter_of("acme/story"), hub.requests, caplog.messages) == (None, 0, [])

    (path,) = (empty_home / "drafters").iterdir()
    record = json.loads(path.read_text())
    record["failures"]["acme/small"]["time"] = time.time() - 8 * 24 * 3600
    path.write_text(json.dumps(record))
    assert (record["format_version"], drafter_of("acme/story")) == (1, "acme/small")
    path.write_text("{")
    assert (drafter_of("acme/story"), notices(caplog)) == ("acme/small", [])


def test_offline_the_model_loads_and_a_drafter_that_another_model_fetches_is_used(hub, monkeypatch, caplog):
    drafter_of("acme/story", drafter="none")
    use_environment(monkeypatch, hub.unreachable)
    assert (drafter_of("acme/story"), "cannot be reached" in notices(caplog)[0]) == (None, True)
    use_environment(monkeypatch, hub.online)
    assert [drafter_of(model) for model in ("acme/story", "acme/other", "acme/story")] == [None, *["acme/small"] * 2]


def test_a_drafter_that_does_not_start_is_dropped_until_it_is_named(hub, monkeypatch, caplog):
    start, started = CpuBackend.__init__, []

    def failing(self, bundle, *arguments, **settings):
        if bundle.folder.name == "acme--small":
            started.append(bundle)
            raise BackendError("It is broken.")
        start(self, bundle, *arguments, **settings)

    with monkeypatch.context() as patch:
        patch.setattr(CpuBackend, "__init__", failing)
        assert (drafter_of("acme/story"), "It is broken." in notices(caplog)[0]) == (None, True)
        assert (drafter_of("acme/story"), len(started)) == (None, 1)
    assert drafter_of("acme/story", drafter="acme/small") == drafter_of("acme/story") == "acme/small"


def test_a_fault_of_the_model_is_not_blamed_on_the_drafter(hub, monkeypatch, caplog):
    def failing(*arguments):
        raise BackendError("It is broken.")

    with monkeypatch.context() as patch, pytest.raises(BackendError):
        patch.setattr("treespec.engine.loader.open_decoder", failing)
        drafter_of("acme/story")
    with pytest.raises(TreespecError, match="context must be"):
        drafter_of("acme/blocked", context=10**6)
    assert (drafter_of("acme/story"), drafter_of("acme/blocked"), notices(caplog)) == ("acme/small", "acme/dflash", [])


def test_too_little_memory_costs_one_notice_and_no_download_while_it_lasts(hub, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(drafter_costs.psutil, "virtual_memory", lambda: SimpleNamespace(total=1 << 34, available=10**8))
        assert [drafter_of("acme/story") for _ in range(2)] == [None, None]
    (notice,) = notices(caplog)
    assert ("0.1 GB are free" in notice, hub.exports) == (True, ["acme--story"])
    assert drafter_of("acme/story") == "acme/small"


@pytest.mark.parametrize("stage", ["Downloading model.safetensors", "Converting weights"])
def test_ctrl_c_during_the_drafters_turn_keeps_the_models_bundle(hub, stage):
    def interrupt(current, done, total):
        if current == stage and hub.exports:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        drafter_of("acme/story", progress=interrupt)
    assert (drafter_of("acme/story"), hub.exports) == ("acme/small", ["acme--story", "acme--small"])


def test_a_block_drafter_is_exported_once_with_its_model_and_turns_thinking_off_only_if_named(hub, tmp_path):
    chosen = export("acme/blocked", tmp_path / "chosen", drafter="auto", backends=["cpu"])[0].folder
    for name, drafter, prompt in [("acme/blocked", "auto", "Ada"), ("acme/blocked", "acme/dflash", "False")]:
        with treespec.load(name, drafter=drafter, backend="cpu") as model:
            assert (model.drafter, model.tokenize("Hi")) == ("acme/dflash", model.tokenize(prompt, raw=True))
    with treespec.load(chosen, backend="cpu") as model:
        assert (model.drafter, model.tokenize("Hi")) == ("acme/dflash", model.tokenize("Ada", raw=True))
    assert hub.exports == ["acme--blocked--with--acme--dflash"]


@pytest.mark.parametrize(("name", "drafter"), [("acme/tapped", "acme/eagle3"), ("acme/gemma4", "acme/assistant")])
def test_eagle3_and_an_assistant_are_exported_once_with_their_model(hub, empty_home, name, drafter):
    assert "The next run downloads it" in command("doctor", name)
    with treespec.load(name, backend="cpu") as model:
        drafted, plain = (model.generate(PROMPT, tree=tree, max_tokens=20, temperature=0) for tree in ("chain", "off"))
    assert (model.drafter, drafted.text, max(drafted.accepted) > 2) == (drafter, plain.text, True)
    hub.requests = 0
    assert (drafter_of(name), drafter_of(name, drafter="none"), hub.requests) == (drafter, None, 0)
    assert hub.exports == [f"{name}--with--{drafter}".replace("/", "--")]


def test_pickled_and_missing_drafters_cost_one_notice_and_the_next_is_used(hub, tmp_path, caplog):
    assert [drafter_of("acme/tapped") for _ in range(2)] == ["acme/eagle3"] * 2
    (notice,) = notices(caplog)
    assert all(words in notice for words in ("acme/pickled", "pickle", "Nor is acme/missing"))
    assert not list((tmp_path / "hf").rglob("*.bin"))
    manifest = export("acme/tapped", tmp_path / "out", drafter="auto", backends=["cpu"], warm_prompts=0)[0].manifest
    assert manifest.paired_drafter == "acme/eagle3"


@pytest.mark.large
def test_a_head_that_does_not_fit_on_the_gpu_costs_no_second_export(hub, simulate, monkeypatch, caplog):
    monkeypatch.setattr(check, "check", lambda prepared, progress: check.Errors(0.0, 0.0))
    monkeypatch.setattr(drafter_costs, "_LAUNCH_BYTES", 0)
    simulate(packages={})
    for drafter in ("acme/assistant", None):
        with treespec.load("acme/gemma4", context=64) as loaded:
            assert (loaded.backend, loaded.drafter) == ("cuda-native", drafter)
        monkeypatch.setattr(drafter_costs.Target, "describe_shortage", lambda target, drafter: "It does not fit.")
    assert (len(notices(caplog)), len(hub.exports)) == (1, 1)


def test_adding_a_block_drafter_does_not_fetch_a_newer_model(hub):
    drafter_of("acme/blocked", drafter="none")
    hub.commit = "2" * 40
    hub.repositories["acme/blocked"] = hub.repositories["acme/blocked"] | {"chat_template.jinja": b"Tom"}
    with treespec.load("acme/blocked", backend="cpu") as model:
        assert (model.drafter, model.tokenize("Hi")) == ("acme/dflash", model.tokenize("Ada", raw=True))


def test_a_model_that_is_cached_only_with_its_block_drafter_runs_without_it_too(hub, monkeypatch):
    assert drafter_of("acme/blocked") == "acme/dflash"
    assert drafter_of("acme/blocked", drafter="none") is None
    monkeypatch.setattr(drafter_costs.psutil, "virtual_memory", lambda: SimpleNamespace(total=1 << 34, available=10**8))
    assert (drafter_of("acme/blocked"), len(hub.exports)) == (None, 1)


def test_the_mtp_head_takes_the_place_of_a_missing_block_drafter_and_of_all_draft_models(hub, caplog):
    del hub.repositories["acme/dflash"]
    assert drafter_of("acme/hybrid") == "mtp"
    (notice,) = notices(caplog)
    assert ("acme/dflash" in notice, "MTP head drafts instead" in notice, "acme/small" in notice) == (True, True, False)
    assert [drafter_of("acme/hybrid", drafter=name) for name in ("none", None, "mtp")] == [None, "mtp", "mtp"]
    assert hub.exports == ["acme--hybrid"]
    assert drafter_of("acme/hybrid", drafter="acme/small") == "acme/small"

    assert [each["drafter"] for each in json.loads(command("list", "--json"))][:2] == ["mtp", None]
    shown, report = json.loads(command("show", "acme/hybrid", "--json")), command("doctor", "acme/hybrid")
    # Each of three layers has six states of 32 by 64, and three inputs of 512. The head reads a hidden state of 64.
    assert (shown["drafter"], shown["state_bytes"]) == ("mtp", 4 * (3 * (6 * 32 * 64 + 3 * 512) + 64))
    assert ("own MTP head" in report, "acme/dflash" in report, "acme/small" in report) == (True, True, False)
    assert "Ada" in command("run", "acme/hybrid", PROMPT, "--tree", "dartree", "--max-tokens", 8, "--backend", "cpu")
    assert "Removed acme/hybrid" in command("rm", "acme/hybrid", "--drafter", "mtp")


def test_a_block_drafter_goes_before_the_mtp_head_while_it_fits(hub, monkeypatch, caplog):
    assert (drafter_of("acme/hybrid"), "--drafter mtp" in caplog.text) == ("acme/dflash", True)
    assert (drafter_of("acme/hybrid", drafter="none"), len(hub.exports)) == (None, 1)
    with monkeypatch.context() as patch:
        patch.setattr(drafter_costs.Target, "describe_shortage", lambda target, drafter: "It does not fit.")
        assert (drafter_of("acme/hybrid"), "acme/small" in notices(caplog)[0]) == ("mtp", False)
    assert (drafter_of("acme/hybrid"), drafter_of("acme/hybrid", drafter="mtp")) == ("acme/dflash", "mtp")
    assert hub.exports == ["acme--hybrid--with--acme--dflash", "acme--hybrid"]


def test_a_model_without_an_mtp_head_is_refused_before_its_export(hub, story_bundle):
    for model in ("acme/story", story_bundle):
        with pytest.raises(TreespecError, match="has no MTP head"):
            drafter_of(model, drafter="mtp")
    assert hub.exports == []


def test_a_named_block_drafter_sets_its_own_thinking_mode_and_the_mtp_head_none(hub, tmp_path):
    def prompt_of(drafter):
        with treespec.load("acme/hybrid", drafter=drafter, backend="cpu") as model:
            return loaded_of(model).tokenizer.decode(model.tokenize(PROMPT))

    hub.repositories["acme/hybrid"]["chat_template.jinja"] = b"{{ enable_thinking | default('Ada') }}"
    (tmp_path / "catalogue.toml").write_text((tmp_path / "catalogue.toml").read_text().replace('"off"', '"on"'))
    assert [prompt_of(name) for name in ("acme/dflash", "auto", "mtp")] == ["True", "Ada", "Ada"]


def test_a_shortage_of_memory_fetches_no_lesser_drafter(hub, monkeypatch):
    def shortage(target, drafter):
        return "It does not fit." if drafter.name == "acme/dflash" else None

    monkeypatch.setattr(drafter_costs.Target, "describe_shortage", shortage)
    assert (drafter_of("acme/blocked"), hub.exports) == (None, ["acme--blocked"])


@pytest.mark.parametrize(("state", "announced"), [("offline", 0), ("unreachable", 1), ("read-only", 0)])
def test_downloads_that_cannot_work_are_not_tried_one_after_another(hub, monkeypatch, caplog, state, announced):
    drafter_of("acme/story", drafter="none")
    if state == "read-only":
        monkeypatch.setattr("os.access", lambda path, mode: False)
    else:
        use_environment(monkeypatch, hub.unreachable)
        monkeypatch.setenv("HF_HUB_OFFLINE", str(int(state == "offline")))
    assert drafter_of("acme/story") is None
    assert (caplog.text.count("Downloading"), len(notices(caplog))) == (announced, state != "read-only")


def test_plain_decoding_fetches_no_drafter(hub):
    assert "Ada" in command("run", "acme/story", PROMPT, "--tree", "off", "--max-tokens", 8, "--backend", "cpu")
    assert hub.exports == ["acme--story"]


def test_a_block_drafter_that_the_user_has_exported_is_preferred(hub):
    assert drafter_of("acme/blocked", drafter="acme/domino") == drafter_of("acme/blocked") == "acme/domino"
    assert len(hub.exports) == 1


def test_refused_block_drafters_leave_the_model_alone(hub, caplog):
    del hub.repositories["acme/domino"]
    files = hub.repositories["acme/dflash"]
    files["config.json"] = json.dumps(json.loads(files["config.json"]) | {"hidden_size": 128}).encode()
    assert [drafter_of("acme/blocked") for _ in range(2)] == [None, None]
    (notice,) = notices(caplog)
    assert ("width is 64" in notice, hub.exports) == (True, ["acme--blocked"])


def test_a_block_drafter_neither_changes_a_cached_models_precision_nor_fetches_its_checkpoint(hub, empty_home):
    folder = empty_home / "bundles/acme--blocked"
    export("acme/blocked", folder, precision="int8", backends=["cpu"], warm_prompts=0)
    assert drafter_of("acme/blocked") is None
    export("acme/blocked", folder, backends=["cpu"], warm_prompts=0)
    shutil.rmtree(hub.online["HF_HUB_CACHE"])
    hub.requests = 0
    assert (drafter_of("acme/blocked"), hub.requests) == (None, 0)


def test_an_export_takes_the_catalogues_drafter_or_names_it(hub, tmp_path, caplog):
    def exported(**settings):
        caplog.clear()
        return export("acme/story", tmp_path / "out", backends=["cpu"], warm_prompts=0, **settings)[0].manifest

    assert (exported().draft_model, "acme/small (about 12 MB)" in caplog.text) == (None, True)
    assert (exported(drafter="none").draft_model, caplog.messages) == (None, [])
    assert exported(drafter="auto").draft_model == "acme/small"
    hub.repositories["acme/spare"] = hub.repositories["acme/small"]
    hub.commit, hub.repositories["acme/small"] = "2" * 40, {"config.json": b"{}"}
    assert (exported(drafter="auto").draft_model, len(notices(caplog))) == ("acme/spare", 1)


@pytest.mark.parametrize(("model", "damaged"), [("acme/gemma4", "acme/assistant"), ("acme/story", "acme/small")])
def test_an_export_passes_over_a_drafter_whose_weights_are_not_finite(hub, tmp_path, caplog, model, damaged):
    files = hub.repositories[damaged]
    hub.repositories[damaged] = files | {"model.safetensors": files["model.safetensors"][:-4] + b"\xff" * 4}
    manifest = export(model, tmp_path / "out", drafter="auto", backends=["cpu"], warm_prompts=0)[0].manifest
    assert (manifest.paired_drafter, manifest.draft_model) == (None, None)
    assert damaged in (notice := notices(caplog)[0]) and "finite" in notice


def test_an_export_passes_over_a_drafter_that_a_named_backend_cannot_run(hub, tmp_path, caplog):
    """The TreeAttention plugin cannot read another layer's cache, as an assistant does and this model does not."""
    model = make_gemma4(tmp_path / "model", "wide_heads")
    assistant = make_assistant(tmp_path / "assistant", model)
    hub.repositories |= {"acme/gemma4": files_of(model), "acme/assistant": files_of(assistant)}

    def drafter_for(backend):
        gpu = GpuExport([backend], engines=False)
        return read_with_auto_drafter("acme/gemma4", "fp16", None, gpu, no_progress).manifest.paired_drafter

    assert drafter_for("cuda") and not notices(caplog)
    assert not drafter_for("tensorrt") and "no graph for the tensorrt backend" in notices(caplog)[0]


def test_no_further_drafter_is_downloaded_after_an_export_has_run_out_of_room(hub, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(staging, "shutil", SimpleNamespace(disk_usage=lambda path: SimpleNamespace(free=0)))
        with pytest.raises(ResourceError, match="Free some space"):
            drafter_of("acme/blocked")
    assert {path.name for path in (tmp_path / "hf").rglob("models--*")} == {
        "models--acme--blocked",
        "models--acme--dflash",
    }
    assert drafter_of("acme/blocked") == "acme/dflash"


def test_list_and_rm_know_which_models_share_a_drafter(hub, empty_home):
    assert drafter_of("acme/story") == drafter_of("acme/other") == "acme/small"
    rows = [line.split()[:3] for line in command("list").splitlines()[1:]]
    assert rows == [
        ["acme/other", "acme/small", "(auto)"],
        ["acme/small", "-", "int4"],
        ["acme/story", "acme/small", "(auto)"],
    ]
    assert "acme/small" not in command("rm", "acme/other")
    assert "`treespec rm acme/small`" in command("rm", "acme/story", "--drafter", "none")
    assert not any((empty_home / "drafters").iterdir())


@pytest.mark.parametrize(("model", "drafter"), [("acme/story", "acme/small"), ("acme/blocked", "acme/dflash")])
def test_pull_fetches_the_drafter_which_then_needs_no_download(hub, monkeypatch, model, drafter):
    assert f"with the drafter {drafter}" in command("pull", model, "--backend", "cpu")
    command("rm", *(each["model"] for each in json.loads(command("list", "--json"))), "--only-downloads")
    use_environment(monkeypatch, hub.unreachable)
    assert command("list", "--downloads", "--json") == "[]\n"
    assert json.loads(command("show", model, "--json"))["drafter"] == drafter_of(model) == drafter


def test_doctor_explains_the_choice_without_downloading_a_drafter(hub, empty_home):
    report = command("doctor", "acme/story")
    assert "acme/large. On the CPU, its pass costs an estimated" in report
    assert "acme/small (untested with this model). The next run downloads it (about 12 MB)" in report
    assert "Pass --drafter acme/small" in command("doctor", empty_home / "bundles/acme--story")
    assert "acme/dflash (untested with this model). The next run" in command("doctor", "acme/blocked")
    assert (hub.exports, "warm table" in report) == (["acme--story"], False)

    small = hub.repositories.pop("acme/small")
    drafter_of("acme/story")
    report = command("doctor", "acme/story")
    assert all(words in report for words in ("spelling", "--drafter acme/small tries", "acme/story --warm-only"))
    hub.repositories["acme/small"] = small
    command("profile", "acme/other", "--quick", "--backend", "cpu", "--context", 16)
    report = command("doctor", "acme/story")
    assert ("Draft model's weights" in report, "Faster" in report) == (True, False)


def test_doctor_names_int4_and_a_new_export(data, story_bundle):
    report = command("doctor", story_bundle)
    assert ("Faster in int4" in report, "warm table" in report, "first release" in report) == (True, False, False)
    assert "first release" in command("doctor", data / "format-1/drafted-bundle")


def test_the_commands_use_the_shipped_catalogue_by_default(data, tmp_path, empty_home):
    model, drafter = "Qwen/Qwen3-4B", "z-lab/Qwen3-4B-DFlash-b16"
    repositories = {model: files_of(data / "storyteller"), drafter: files_of(data / "drafters/dflash")}
    with serve_hub(repositories, tmp_path / "hf") as hub:
        result = run_treespec("run", model, PROMPT, "--tree", "ddtree", "--max-tokens", 8, env=hub.online)
    assert ("Ada" in succeeded(result), f"about 1.1 GB for the drafter {drafter}" in result.stderr) == (True, True)
    assert len(list((empty_home / "bundles").iterdir())) == 1


@pytest.mark.parametrize("model", ["acme/story", "acme/blocked", pytest.param("acme/gemma4", marks=pytest.mark.large)])
@pytest.mark.parametrize("fault", [None, "memory", "check", "start"])
def test_a_drafter_never_moves_the_model_off_the_gpu(hub, simulate, empty_home, monkeypatch, caplog, model, fault):
    def has_drafter(bundle):
        return bundle.folder.name == "acme--small" or bundle.manifest.paired_drafter

    def check_logits(prepared, progress):
        return check.Errors(*[99.0 if fault == "check" and has_drafter(prepared.bundle) else 0.0] * 2)

    def start(prepared, start=PreparedBackend.open):
        if fault == "start" and has_drafter(prepared.bundle):
            raise ResourceError("The GPU is out of memory.")
        return start(prepared)

    monkeypatch.setattr(check, "check", check_logits)
    monkeypatch.setattr(PreparedBackend, "open", start)
    monkeypatch.setattr(drafter_costs, "_LAUNCH_BYTES", 0)
    monkeypatch.setattr(drafter_costs, "_OVERHEAD", 0)  # so that only the backend's own estimate finds the shortage
    simulate(packages={})
    if fault == "memory":
        resolve.open_bundle(model, lambda *_: None, for_gpu=True)
        manifest = Bundle.open(empty_home / "bundles" / model.replace("/", "--")).manifest
        simulate(packages={}, memory=int(600e6 + 1.01 * estimate_video_memory("cuda-native", manifest, 64)))
    with treespec.load(model, context=64) as loaded:
        assert (loaded.backend, loaded.drafter is None) == ("cuda-native", bool(fault))
    assert len(notices(caplog)) == bool(fault)


@pytest.fixture
def copy_of(hub, tmp_path, monkeypatch):
    """Makes GGUF files of the storyteller with a name inside. Its `asked` lists those that a child had to describe."""
    catalogue.PATH.write_text(catalogue.PATH.read_text().replace("vocab = 8", "vocab = 512"))

    def make(name, kind="Q4_0", source=None):
        keys = {"general.name": name, "general.base_model.0.repo_url": "https://huggingface.co/acme/blocked"}
        edited_gguf(source or f"storyteller-{kind}", path := tmp_path / f"model-{kind}.gguf", keys)
        return path

    def describe(model, progress):
        make.asked.append(model)
        return json.loads(read_source(model, None, None, None, progress).manifest.to_json())

    make.asked = []
    monkeypatch.setattr(resolve, "describe_in_child", describe)
    return make


@pytest.mark.parametrize("kind", ["Q4_0", "Q8_0"])
def test_a_quantized_copy_gets_its_originals_block_drafter_in_one_export(hub, copy_of, kind):
    path = copy_of("Blocked", kind)
    with treespec.load(path, backend="cpu") as model:
        drafted, plain = (model.generate(PROMPT, tree=tree, max_tokens=20) for tree in ("chain", "off"))
    assert (model.drafter, drafted.text, max(drafted.accepted) > 2) == ("acme/dflash", plain.text, True)
    assert (drafter_of(path), drafter_of(path, drafter="none")) == ("acme/dflash", None)
    assert (len(hub.exports), copy_of.asked) == (1, [path])


def test_a_copy_whose_block_drafters_are_missing_is_exported_once(hub, copy_of):
    del hub.repositories["acme/dflash"], hub.repositories["acme/domino"]
    assert (drafter_of(copy_of("Blocked")), len(hub.exports)) == (None, 1)


def test_a_fine_tune_or_another_shape_gets_no_block_drafter(hub, copy_of):
    assert drafter_of(copy_of("Pirate")) is drafter_of(copy_of("Blocked", "Q4_1", "wide-Q4_1")) is None
    assert hub.requests == 0


def test_a_copy_gets_a_draft_model_with_no_child_but_the_exports(hub, copy_of, tmp_path):
    edited_gguf("storyteller-Q4_0", path := tmp_path / "model.gguf", {"general.name": "Story"})
    assert (drafter_of(path), len(hub.exports), copy_of.asked) == ("acme/small", 2, [])


def test_a_tag_is_pulled_shown_and_removed_with_its_drafter(hub, copy_of):
    card = b"---\nbase_model: acme/blocked\nbase_model_relation: quantized\n---\n"
    hub.repositories["fan/copies"] = {"a-Q4_0.gguf": copy_of("Anything").read_bytes(), "README.md": card}
    assert "with the drafter acme/dflash" in command("pull", "fan/copies:q4_0", "--backend", "cpu")
    assert hub.exports == ["fan--copies+Q4_0--with--acme--dflash"]
    assert "Freed the download of fan/copies:Q4_0" in command("rm", "fan/copies:q4_0", "--only-downloads")
    hub.requests = 0
    assert (drafter_of("hf.co/fan/copies:Q4_0"), hub.requests) == ("acme/dflash", 0)
    shown = " ".join(command("show", "fan/copies:Q4_0").split())
    assert all(words in shown for words in ("quantized as Q4_0", "Copy of acme/blocked", "int4 in blocks of 32"))
    assert "Removed fan/copies:Q4_0 with acme/dflash" in command("rm", "fan/copies:Q4_0")
