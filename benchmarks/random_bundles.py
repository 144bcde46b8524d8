"""Writes int4 bundles with random weights in a real model's shape, in seconds and without export."""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from random_checkpoints import MXFP4_PARTS, list_shapes, write_tokenizer

from treespec.bundle.manifest import WEIGHTS, Bundle, graph_file
from treespec.bundle.schema import GPU_RINGS, GpuGraphs, StoredTensor
from treespec.utils.progress import no_progress
from treespec_export.graph.lowering.kernels import build_program
from treespec_export.pipeline import finish_bundle
from treespec_export.steps.gpu import GpuExport
from treespec_export.steps.sources import ExportSource, read_source

_NOISE_BYTES = 1 << 24  # one buffer of this size is written repeatedly


def write_random_bundle(folder: Path, config: Mapping[str, Any], tokens: int) -> Bundle:
    """Write a bundle for cuda-native. It has no manifest file or reference logits, so use the returned object."""
    manifest = _write_random_weights(folder, config, tokens).manifest
    manifest = replace(manifest, gpu=GpuGraphs({"cuda-native": "fp16"}, {}, [], 0, 0), requires=[GPU_RINGS])
    for part in manifest.parts:
        (folder / graph_file("cuda-native", part)).write_text(build_program(manifest, part).to_json())
    return Bundle(folder, manifest)


def write_random_cpu_bundle(folder: Path, config: Mapping[str, Any], tokens: int) -> Bundle:
    """Write a whole bundle for the CPU, which every command takes."""
    source = _write_random_weights(folder, config, tokens)
    for name in ("model.safetensors", "config.json"):
        (folder / name).unlink()
    return finish_bundle(folder, source, GpuExport(["cpu"], False), no_progress, None, tries_cache=False)[0]


def _write_random_weights(folder: Path, config: Mapping[str, Any], tokens: int) -> ExportSource:
    source = read_source(write_empty_checkpoint(folder, config, tokens), None, "int4", None, no_progress)
    noise = np.random.default_rng(0).bytes(_NOISE_BYTES)
    with (folder / WEIGHTS).open("wb") as file:
        for tensor in source.plan:
            _write_random(file, tensor.name, source.manifest.tensors[tensor.name], noise)
    return source


def write_empty_checkpoint(folder: Path, config: Mapping[str, Any], tokens: int) -> Path:
    """Write a checkpoint with a real header, which is all that planning reads, and a sparse hole for its data."""
    header, end = {}, 0
    for name, shape in (item for shard in list_shapes(config) for item in shard.items()):
        dtype, size = ("U8", 1) if name.endswith(MXFP4_PARTS) else ("BF16", 2)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + size * math.prod(shape)]}
    text = json.dumps(header).encode()
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    (folder / "config.json").write_text(json.dumps(config))
    return write_tokenizer(folder, tokens)


def _write_random(file: BinaryIO, name: str, stored: StoredTensor, noise: bytes) -> None:
    """Write one tensor: random values that keep the activations near one."""
    (start, end), count, inputs = stored.extents[0], math.prod(stored.shape), stored.shape[-1]
    file.seek(start)
    if not (stored.block and stored.scales_offset):
        values = np.random.default_rng(start).normal(0, inputs**-0.5, count)
        values += 1 if name.endswith("_norm") else -3 if name.endswith("a_log") else 0
        file.write(values.astype(np.float32).tobytes())
        return
    for written in range(start, end, len(noise)):
        file.write(noise[: end - written])
    scale = 1 / ({"mxfp4": 6, "int4": 8, "int8": 128}[stored.encoding] * inputs**0.5)
    encoded = np.uint8(127 + round(math.log2(scale))) if stored.encoding == "mxfp4" else np.float16(scale)
    file.seek(stored.scales_offset)
    file.write(np.full(count // stored.block, encoded).tobytes())
