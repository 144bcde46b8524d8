"""The engines of against_peers.py. Each setting is a process of its own, so that its memory can be told apart."""

import json
import re
import subprocess
import sys
import venv
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treespec.diagnostics.bench import Timing
from treespec.errors import TreespecError

FOLDER = Path(__file__).parent
_PACKAGES = ["onnxruntime-genai==0.18.0", "torch==2.13.0", "transformers", "onnx", "onnx-ir", "tqdm"]
_PACKAGES += ["cmake", "diskcache", "sentencepiece"]  # for llama.cpp's build, binding and converter


@dataclass(frozen=True)
class Answer(Timing):
    prefill_s: float


@dataclass(frozen=True)
class Settings:
    work: Path
    draft_checkpoint: Path  # of a small model, for the settings that take one
    draft_name: str
    threads: int
    context: int
    max_tokens: int


@dataclass(frozen=True)
class Engine:
    answer: Callable[[str, list[int]], Answer]  # from a prompt and its ids
    pid: int
    weights: Path

    def peak_bytes(self) -> int:
        (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())
        return 1024 * int(kilobytes)


def peers_python(work: Path) -> Path:
    """Of the peers' environment. Their ONNX Runtime wheel clashes with treespec's."""
    python, done = work / "env" / "bin" / "python", work / "env" / "packages.json"
    if not done.exists() or json.loads(done.read_text()) != _PACKAGES:
        venv.create(work / "env", with_pip=True)
        run(python, "-m", "pip", "install", "--quiet", *_PACKAGES)
        done.write_text(json.dumps(_PACKAGES))
    return python


def run(*command: object, **settings: Any) -> None:
    subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr, **settings)


@contextmanager
def worker(command: Sequence[object], weights: Path) -> Iterator[Engine]:
    """A script that takes a JSON line with a prompt and its ids, and gives one with an `Answer`."""
    with subprocess.Popen(list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def answer(prompt: str, ids: list[int]) -> Answer:
            assert process.stdin and process.stdout
            print(json.dumps([prompt, ids]), file=process.stdin, flush=True)
            if not (line := process.stdout.readline()):
                raise TreespecError(f"{Path(str(command[1])).name} ended without an answer. Its messages are above.")
            return Answer(**json.loads(line))

        yield Engine(answer, process.pid, weights)
