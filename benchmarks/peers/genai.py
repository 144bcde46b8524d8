"""Runs onnxruntime-genai on a model from its own builder. A setting is an int4 block size and a kind of speculation."""

import json
from contextlib import AbstractContextManager
from pathlib import Path

from peers import FOLDER, Engine, Settings, peers_python, run, worker

NAME = "onnxruntime-genai"

_SPECULATION: dict[str, dict[str, int]] = {
    "plain": {},
    "n3k2": {"ngram_size": 3, "max_draft_tokens": 2},
    "n3k4": {"ngram_size": 3, "max_draft_tokens": 4},
    "n4k4": {"ngram_size": 4, "max_draft_tokens": 4},
    "n3adaptive": {"ngram_size": 3, "max_draft_tokens": 8, "min_adaptive_k": 1, "cooldown": True},
}
SETTINGS = [f"{block}:{name}" for block in (32, 128) for name in _SPECULATION]


def model_for(setting: str, checkpoint: Path, name: str, work: Path) -> Path:
    block = setting.partition(":")[0]
    folder = work / f"{name}-block{block}"
    if not (folder / "genai_config.json").exists():
        builder = [peers_python(work), "-m", "onnxruntime_genai.models.builder", "-c", work / "cache"]
        options = ["--extra_options", f"block_size={block}", "accuracy_level=4", "hf_token=false"]
        run(*builder, "-i", checkpoint, "-o", folder, "-p", "int4", "-e", "cpu", *options)
    return folder


def start(setting: str, model: Path, settings: Settings, end_ids: list[int]) -> AbstractContextManager[Engine]:
    request: dict[str, object] = {
        "folder": str(model),
        "speculation": _SPECULATION[setting.partition(":")[2]],
        "end_ids": end_ids,
    }
    request |= {"threads": settings.threads, "max_tokens": settings.max_tokens}
    command = [peers_python(settings.work), FOLDER / "genai_worker.py", json.dumps(request)]
    return worker(command, model / "model.onnx.data")


def write_logits(model: Path, work: Path, ids: list[int], output: Path) -> None:
    run(peers_python(work), FOLDER / "logits_worker.py", "genai", model, json.dumps(ids), output)
