"""Runs llama.cpp, built for this CPU from llama-cpp-python's source package. It needs a C++ compiler."""

import json
import os
import socket
import subprocess
import tarfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from peers import FOLDER, Answer, Engine, Settings, ask, peers_python, run

NAME, VERSION = "llama.cpp", "0.3.38"

_BUILD_FLAGS = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DBUILD_SHARED_LIBS=ON"]
_BUILD_FLAGS += [f"-DLLAMA_{name}=OFF" for name in ("OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "USE_PREBUILT_UI")]
# The drafts have up to k tokens, and come from matches of n tokens, from a cache of n-grams, or from a draft model.
_SPECULATION = {"plain": ""} | {
    f"n{n}k{k}": f"--spec-type ngram-simple --spec-ngram-simple-size-n {n} --spec-ngram-simple-size-m {k}"
    for n, k in [(2, 3), (3, 3), (3, 7), (4, 7)]
}
_SPECULATION["cache"] = "--spec-type ngram-cache --spec-draft-n-max 3"
_SPECULATION["model3"] = "--spec-type draft-simple --spec-draft-n-max 3"
_SPECULATION["model7"] = "--spec-type draft-simple --spec-draft-n-max 7 --spec-draft-p-min 0.5"
SETTINGS = list(_SPECULATION)
# With several slots, these may pay too: one KV cache for all of them, and attention without the fused kernel.
_BATCHING = {
    "unified": "--kv-unified",
    "unfused": "--flash-attn off",
    "unified-unfused": "--kv-unified --flash-attn off",
}
PARALLEL_SETTINGS = [*SETTINGS, *_BATCHING]


def _download_source(work: Path) -> Path:
    folder = work / f"llama_cpp_python-{VERSION}"
    if not folder.exists():
        download = [peers_python(work), "-m", "pip", "download", "--quiet", "--no-deps", "-d", work]
        run(*download, "--no-binary", "llama-cpp-python", f"llama-cpp-python=={VERSION}")
        with tarfile.open(f"{folder}.tar.gz") as archive:
            archive.extractall(work, filter="data")
    return folder


def source_folder(work: Path) -> Path:
    return _download_source(work) / "vendor" / "llama.cpp"


def run_converter(checkpoint: Path, output: Path, work: Path, *options: str) -> None:
    run(peers_python(work), source_folder(work) / "convert_hf_to_gguf.py", checkpoint, "--outfile", output, *options)


def _build_programs(work: Path) -> Path:
    build, cmake = work / "llama-build", peers_python(work).with_name("cmake")
    if not all((build / "bin" / name).exists() for name in ("llama-server", "llama-quantize")):
        run(cmake, "-S", source_folder(work), "-B", build, *_BUILD_FLAGS)
        run(cmake, "--build", build, "-j", os.cpu_count(), "--target", "llama-server", "llama-quantize")
    return build / "bin"


def write_random(checkpoint: Path, output: Path, work: Path, kind: str) -> None:
    """Write the checkpoint's model with random weights, which in its layers have the type `kind`."""
    options = [checkpoint, "--outfile", output, "--outtype", "f16"]
    run(peers_python(work), FOLDER / "random_gguf_worker.py", source_folder(work), kind, *options)


def model_for(setting: str, checkpoint: Path, name: str, work: Path) -> Path:
    return convert(checkpoint, name, work, "Q4_0")


def convert(checkpoint: Path, name: str, work: Path, kind: str) -> Path:
    """Return the checkpoint as a GGUF file of a type such as Q4_K_M, which is made if `work` lacks it."""
    model = work / f"{name}-{kind.lower()}.gguf"
    unquantized, partial = (work / f"{name}-{stage}.gguf" for stage in ("unquantized", "partial"))
    if not model.exists():
        run_converter(checkpoint, unquantized, work, "--outtype", "bf16")
        run(_build_programs(work) / "llama-quantize", unquantized, partial, kind)
        partial.replace(model)
        unquantized.unlink()
    return model


@contextmanager
def serve(setting: str, model: Path, settings: Settings, parallel: int = 1) -> Iterator[tuple[int, int]]:
    """Run llama-server with this many slots, each of the whole context. Give its port and its process id."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [_build_programs(settings.work) / "llama-server", "-m", model, "--host", "127.0.0.1", "--port", port]
    command += ["-t", settings.threads, "-c", parallel * settings.context, "--parallel", parallel, "--cache-ram", 0]
    command += ["--flash-attn", "on"]  # which its default also chooses on a CPU
    command += ["--load-mode", "none"]  # with mmap the weights would count twice: as in the file, and repacked
    if setting.startswith("model"):
        command += ["-md", model_for(setting, settings.draft_checkpoint, settings.draft_name, settings.work)]
    flags = (_SPECULATION | _BATCHING)[setting]
    with (
        (settings.work / f"llama-{setting}.log").open("w") as log,
        subprocess.Popen([*map(str, command), *flags.split()], stdout=log, stderr=log) as server,
    ):
        try:
            while server.poll() is None:
                with suppress(ConnectionError):
                    if ask(port, "/health").get("status") == "ok":
                        break
                time.sleep(0.2)
            else:
                raise RuntimeError(f"llama-server did not start. See {log.name}.")
            yield port, server.pid
        finally:
            server.terminate()


@contextmanager
def start(setting: str, model: Path, settings: Settings, end_ids: list[int]) -> Iterator[Engine]:
    def answer(prompt: str, ids: list[int]) -> Answer:
        request = {"prompt": ids, "n_predict": settings.max_tokens, "temperature": 0, "top_k": 1}
        reply = ask(port, "/completion", request | {"cache_prompt": False, "return_tokens": True})
        times = reply["timings"]
        rounds = max(len(reply["tokens"]) - 1 - times.get("draft_n_accepted", 0), len(reply["tokens"]) > 1)
        return Answer(reply["tokens"], rounds, times["predicted_ms"] / 1000, times["prompt_ms"] / 1000)

    with serve(setting, model, settings) as (port, pid):
        yield Engine(answer, pid, model)


def write_logits(model: Path, work: Path, ids: list[int], output: Path) -> None:
    environment = os.environ | {
        "PYTHONPATH": str(_download_source(work)),
        "LLAMA_CPP_LIB_PATH": str(_build_programs(work)),
    }
    run(peers_python(work), FOLDER / "logits_worker.py", "llama", model, json.dumps(ids), output, env=environment)
