"""`treespec package`, and the examples that run the server as a child process."""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from runpy import run_path

import psutil
import pytest
from click.testing import CliRunner

import treespec
import treespec_cpu
from child_servers import SERVE, has_ended, read_address, slow_hub, started
from commands import assert_one_error, run_treespec, succeeded
from servers import answered, wait_until
from treespec import TreespecError, cli
from treespec.__pyinstaller import hook_folders
from treespec.__pyinstaller.excludes import find_unneeded_modules
from treespec.backends.nvidia.startup.engines import EngineKey, find_engine_problem, provide_engine
from treespec.bundle.manifest import Bundle
from treespec.drafters.ngram import native
from treespec.errors import BackendError
from treespec.server import standalone
from treespec.utils import subprocesses
from treespec.utils.progress import no_progress
from treespec_cpu.library import library_path

EXAMPLES = Path(__file__).parents[2] / "examples"
NODE = [shutil.which("node"), EXAMPLES / "child_server.mjs"]
needs_node = pytest.mark.skipif(not NODE[0], reason="needs Node")


def check_example(command, storyteller, **settings):
    """Run an example to its end, and check its replies and that its server is gone."""
    with started([*command, "--temperature", 0], **settings) as app:
        output, errors = app.communicate(timeout=300)
    assert app.returncode == 0, errors
    pattern = r"Started process (\d+) .*?\nReply: (.*)\nCancelled: (.+)\nThe server has stopped.\n"
    pid, reply, cancelled = re.fullmatch(pattern, output, re.DOTALL).groups()
    prompts = ("Tell me about Ada and the cat.", "Tell me a long story.")
    whole, longer = (storyteller.generate(each, temperature=0, max_tokens=100).answer for each in prompts)
    assert (reply, longer.startswith(cancelled), cancelled != longer) == (whole, True, True)
    assert not psutil.pid_exists(int(pid))


@needs_node
def test_the_node_example_streams_cancels_and_quits(story_bundle, storyteller):
    check_example([*NODE, *SERVE, story_bundle], storyteller)


@needs_node
def test_the_node_example_shows_progress_and_leaves_no_server_when_it_is_killed(data, tmp_path, empty_home):
    with (
        slow_hub(data / "storyteller", tmp_path / "hf") as hub,
        started([*NODE, *SERVE, "acme/story"], env=os.environ | hub.online) as app,
    ):
        app.others.append(server := psutil.Process(int(app.stdout.readline().split()[2])))
        assert app.stdout.readline() == "Loading: 0%\n"
        app.kill()
        wait_until(lambda: has_ended(server))


@pytest.fixture
def package(monkeypatch):
    """Runs the command in this process. In place of PyInstaller, it makes a folder with an empty program."""

    def freeze(workspace, for_gpu, progress):
        (folder := workspace / "dist").mkdir()
        (folder / "treespec-server").touch()
        return folder

    monkeypatch.setattr(standalone, "_freeze", freeze)
    monkeypatch.setattr(subprocesses, "unwind_when_terminated", lambda: None)
    return lambda *words: CliRunner().invoke(cli.treespec, ["package", *map(str, words)], catch_exceptions=False)


def test_a_checkpoint_is_packaged_as_a_bundle_that_needs_no_cache(package, data, stories, tmp_path, empty_home):
    (folder := tmp_path / "app").mkdir()
    assert package(data / "storyteller", "-o", folder).stdout.startswith(str(folder / "treespec-server"))
    assert not any(str(data).encode() in path.read_bytes() for path in folder.glob("model/*.json"))
    shutil.rmtree(empty_home)
    with treespec.load(folder / "model", backend="cpu") as model:
        assert "Ada" in model.generate("Tell me about Ada and the cat.", max_tokens=8, tree="off").answer


@pytest.mark.parametrize("missing", ["PyInstaller", "fastapi", "prometheus_client", "uvicorn"])
def test_a_missing_library_is_named_before_anything_is_built(package, tmp_path, monkeypatch, missing):
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(TreespecError, match=f"needs {missing}.*pip install"):
        package("-o", tmp_path / "app")
    assert not (tmp_path / "app").exists()


def test_a_draft_model_goes_inside_the_packaged_bundle(package, story_bundle, tmp_path):
    standalone.build_standalone(tmp_path / "one", [Bundle.open(story_bundle)] * 2, False, no_progress)
    package(tmp_path / "one/model", "-o", tmp_path / "two")
    with treespec.load(tmp_path / "two/model", backend="cpu") as model:
        assert model.drafter == "storyteller"


@pytest.mark.parametrize("error", [BackendError("It crashed."), KeyboardInterrupt(), OSError(28, "No space")])
def test_a_build_that_fails_leaves_nothing(story_bundle, tmp_path, monkeypatch, error):
    def fail(*arguments):
        raise error

    monkeypatch.setattr(standalone, "run_child", fail)
    with pytest.raises((TreespecError, KeyboardInterrupt)):
        standalone.build_standalone(tmp_path / "app", [Bundle.open(story_bundle)], False, no_progress)
    assert list(tmp_path.iterdir()) == []


def test_a_folder_that_holds_something_is_refused_and_kept(tmp_path):
    (tmp_path / "mine.txt").write_text("Keep me")
    assert_one_error(run_treespec("package", "-o", tmp_path), "left as it is")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["Keep me"]


@pytest.mark.skipif(not find_spec("tensorrt_rtx"), reason="needs TensorRT-RTX")
def test_a_model_without_gpu_graphs_is_refused_for_a_gpu(package, story_bundle, tmp_path):
    with pytest.raises(TreespecError, match="--backend cuda-native"):
        package(story_bundle, "-o", tmp_path / "app", "--gpu")
    assert list(tmp_path.iterdir()) == []


def test_what_the_server_does_not_import_is_left_out_and_what_it_does_is_not():
    unneeded = set(find_unneeded_modules(for_gpu=False))
    assert {"torch", "transformers", "PySide6", "huggingface_hub", "onnx", "cuda", "pytest"} <= unneeded
    hide = f"import sys; sys.modules.update(dict.fromkeys({sorted(unneeded)}))"
    server = "import treespec.__pyinstaller.server_main, treespec.cli.serve_loading, treespec.server.app"
    subprocess.run([sys.executable, "-c", f"{hide}; {server}"], check=True)


def test_the_hook_takes_the_compiled_libraries_along():
    hook = run_path(Path(*hook_folders(), "hook-treespec.py"))
    libraries = {library_path(each.SOURCE) for each in (treespec_cpu, native)}
    assert libraries <= {Path(source) for source, _ in hook["binaries"]}


@pytest.mark.large
@pytest.mark.skipif(sys.platform != "linux", reason="reads which files the process has mapped")
def test_the_folder_runs_elsewhere_without_python(story_bundle, storyteller, stories, tmp_path, empty_home):
    built = Path(succeeded(run_treespec("package", story_bundle, "-o", tmp_path / "app")).strip())
    folder = built.parent.rename(tmp_path / "modèle 模型")
    program, bare = folder / built.name, {"TREESPEC_HOME": str(empty_home)}
    assert sum(path.lstat().st_size for path in folder.rglob("*")) < 250e6
    with started([program, "--port", 0, "--threads", 1], env=bare, cwd="/") as process:
        url, server = read_address(process)
        body = {"messages": [{"role": "user", "content": stories[0]["prompt"]}], "temperature": 0}
        for more, text in (({}, stories[0]["greedy_text"].removesuffix("<|im_end|>")), ({"regex": "Ada"}, "Ada")):
            assert answered(url, body=json.dumps(body | more))[1]["choices"][0]["message"]["content"] == text
        libraries = [Path(each.path) for each in server.memory_maps() if ".so" in each.path]
        assert {path.name.partition("-")[0] for path in libraries} >= {"operators", "auto"}  # treespec's C++
        outside = [path for path in libraries if not path.is_relative_to(folder)]
        assert [path for path in outside if not re.match(r"(ld-|lib(c|m|dl|rt|pthread|util)[.-])", path.name)] == []
    # As treespec's child process, the program does the job that it is given, and starts no server.
    worker = subprocess.run([program, "--treespec-worker", "kernels", "{}"], env=bare, capture_output=True, text=True)
    assert (worker.returncode, "No module named 'cuda'" in worker.stderr) == (1, True), worker
    if NODE[0]:
        check_example([*NODE, program], storyteller, env=bare)
        with started([*NODE, program], env=bare) as app:
            app.others.append(server := psutil.Process(int(app.stdout.readline().split()[2])))
            app.kill()
            wait_until(lambda: has_ended(server))


@pytest.mark.large
@pytest.mark.skipif(not find_spec("tensorrt_rtx"), reason="needs TensorRT-RTX")
def test_the_folder_for_gpus_builds_an_engine_in_a_child_process(tmp_path, empty_home, monkeypatch):
    from checkpoints import quick_export
    from gpu_models import wide_checkpoint

    bundle = quick_export(wide_checkpoint(tmp_path / "model"), "int4", "gpu-bundle", ["cuda"])
    built = Path(succeeded(run_treespec("package", bundle.folder, "-o", tmp_path / "app", "--gpu")).strip())
    program = built.parent.rename(tmp_path / "moved") / built.name
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    monkeypatch.setattr(sys, "executable", str(program))
    monkeypatch.setattr(subprocesses, "_is_prepared", True)
    key = EngineKey.of("tensorrt-rtx", bundle, 256, [89])
    assert find_engine_problem(provide_engine(key, bundle, no_progress), key) is None


@pytest.mark.large
@pytest.mark.skipif(not find_spec("tensorrt_rtx"), reason="needs TensorRT-RTX")
def test_the_folder_for_gpus_finds_its_own_nvrtc(tmp_path, empty_home, monkeypatch):
    """The server compiles kernels only for a GPU, so another program is frozen in its place."""
    recipe = shutil.copytree(*hook_folders(), tmp_path / "recipe")
    compile_kernel = "from treespec_trt.compiler import compile_cubin; print(compile_cubin('cache.cu', {}, 89)[0][1:4])"
    (recipe / "server_main.py").write_text(f"import treespec; {compile_kernel}")  # the import brings in the hooks
    monkeypatch.setattr(standalone, "_RECIPE", recipe / "server.spec")
    program = standalone.build_standalone(tmp_path / "app", [], True, no_progress)
    assert subprocess.check_output([program], env={}, text=True) == "b'ELF'\n"
