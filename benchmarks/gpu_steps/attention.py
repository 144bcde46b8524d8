"""Checks Gemma 4's and gpt-oss's attention, and times tree attention against PyTorch's scaled_dot_product_attention.

The timed KV caches together exceed L2. Our side also applies the rotary embedding and writes the cache, and PyTorch's
does not.
"""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gpu_steps import IS_SIMULATED, Result, at_least, time_in_turns
from gpu_steps.replays import REPLAYS, TORCH_DEVICE, copies_beyond_l2, replay_ours, replay_torch
from treespec.core.layers import ring_size
from treespec.utils.paths import home
from treespec_trt.arrays import from_device, to_device
from treespec_trt.attention import Attention
from treespec_trt.driver import Device, Launch
from treespec_trt.operation import Call, workspace_size
from treespec_trt.selfcheck import TOLERANCE, BatchCase, layer_error, upload_layout_and_mask


def _layer(heads: int, kv_heads: int, head_dim: int, window: int = 0) -> Attention:
    """Return a layer of these sizes. The simulated GPU gets a single group of heads."""
    heads, kv_heads = (heads // kv_heads, 1) if IS_SIMULATED else (heads, kv_heads)
    return Attention(heads, kv_heads, head_dim, window=window, causal=True, ring=window and ring_size(window))


_FULL, _SLIDING = _layer(32, 4, 512), _layer(32, 16, 256, 1024)
_CHECKED = {
    "Gemma 4 31B, full": replace(_FULL, value_norm=True),
    "Gemma 4 31B, sliding": replace(_SLIDING, value_norm=True),
    "Gemma 4 31B's assistant": replace(_SLIDING, shares_kv=True, committed_only=True),
    "gpt-oss": _layer(64, 8, 64, 128),
}
_CASES = (BatchCase(1330, 33, 5), BatchCase(1500, 1))  # the first one's batch wraps around both rings

_ROWS = (1, 16) if IS_SIMULATED else (1, 16, 32, 128, 256)
# Each timed layer, with its contexts and its batch sizes.
_TIMED = {
    "Qwen3-4B": (_layer(32, 8, 128), (300,) if IS_SIMULATED else (512, 4096, 16384), _ROWS),
    "Gemma 4 31B, full": (_FULL, (100,) if IS_SIMULATED else (4096,), _ROWS[:2]),
}


def run(work: Path, output: Path) -> Iterator[Result]:
    with closing(Device(home() / "kernels")) as device:
        for name, layer in _CHECKED.items():
            error = max(layer_error(device, replace(layer, is_gated=True), case, name == "gpt-oss") for case in _CASES)
            yield {"layer": name, "error": round(error, 4), "passed": error < TOLERANCE}
        for name, (layer, contexts, row_counts) in _TIMED.items():
            for context, rows in product(contexts, row_counts):
                case = BatchCase(context - rows, rows, kind="prefill" if rows > 128 else "tree")
                with device.temporary():
                    result = _compare(device, replace(layer, is_fp16=True), case)
                yield {"layer": name, "context": context, "rows": rows, **result}


def _compare(device: Device, layer: Attention, case: BatchCase) -> Result:
    heads, kv_heads, head_dim, generator = layer.heads, layer.kv_heads, layer.head_dim, np.random.default_rng(0)
    packed = generator.standard_normal((case.rows, heads + 2 * kv_heads, head_dim), np.float32).astype(np.float16)
    cache = generator.standard_normal((2, kv_heads, case.end, head_dim), np.float32).astype(np.float16)
    cache[:, :, case.committed :] = packed[:, heads:].reshape(case.rows, 2, kv_heads, -1).transpose(1, 2, 0, 3)
    layers, attended = copies_beyond_l2(device, cache.nbytes), np.empty_like(packed[:, :heads])

    tensors = dict(zip(("layout", "visible"), upload_layout_and_mask(device, case), strict=True))
    tensors |= {"packed": to_device(device, packed), "attended": device.allocate(attended.nbytes)}
    first_cache, workspace = to_device(device, cache), device.allocate(workspace_size(layer, device, case.rows))
    launches: list[Launch] = []
    for _ in range(layers):
        device.copy(keys := device.allocate(cache.nbytes), first_cache, cache.nbytes)
        caches = {"present_keys": keys, "present_values": keys + cache[0].nbytes}
        launches += layer.launches(Call(device, tensors | caches, case.rows, case.end, workspace))

    # Each group of query heads is folded into the rows, so PyTorch need not copy the cache for each head.
    queries = _to_torch(packed[:, :heads].swapaxes(0, 1).reshape(1, kv_heads, -1, head_dim))
    their_caches = _to_torch(cache[:, None]).repeat(layers, 1, 1, 1, 1, 1)
    full_mask = np.tile(case.full_mask(0), (heads // kv_heads, 1))
    mask = None if full_mask.all() else _to_torch(np.where(full_mask, 0, -np.inf))

    def theirs() -> Any:
        return [torch.nn.functional.scaled_dot_product_attention(queries, *each, mask) for each in their_caches][-1]

    seconds = time_in_turns({"ours": replay_ours(device, launches), "torch": replay_torch(theirs)})
    expected = theirs().reshape(heads, case.rows, head_dim).transpose(0, 1).float().cpu().numpy()
    error, speed = (
        float(np.abs(from_device(device, tensors["attended"], attended) - expected).max()),
        seconds["torch"] / seconds["ours"],
    )
    times = {f"{name}_us": round(1e6 * each / (layers * REPLAYS), 1) for name, each in seconds.items()}
    return {**times, "speed": round(speed, 2), **at_least(speed, 1.0), "passed": error < TOLERANCE}


def _to_torch(array: Any) -> Any:
    return torch.tensor(array, dtype=torch.float16, device=TORCH_DEVICE)
