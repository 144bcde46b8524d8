"""Times tree attention against PyTorch's scaled_dot_product_attention, at Qwen3-4B's shape.

The KV caches together exceed L2. Our side also applies the rotary embedding and writes the cache, and PyTorch's does
not.
"""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gpu_steps import IS_SIMULATED, Result, at_least, time_in_turns
from gpu_steps.replays import REPLAYS, TORCH_DEVICE, copies_beyond_l2, replay_ours, replay_torch
from treespec.utils.paths import home
from treespec_trt.arrays import from_device, to_device
from treespec_trt.attention import Attention
from treespec_trt.driver import Device, Launch
from treespec_trt.operation import Call, workspace_size
from treespec_trt.selfcheck import TOLERANCE, BatchCase, upload_layout_and_mask

_ATTENTION = Attention(*((4, 2, 32) if IS_SIMULATED else (32, 8, 128)), causal=True, is_fp16=True)
_CONTEXTS = (300,) if IS_SIMULATED else (512, 4096, 16384)
_ROWS = (1, 16) if IS_SIMULATED else (1, 16, 32, 128, 256)


def run(work: Path, output: Path) -> Iterator[Result]:
    with closing(Device(home() / "kernels")) as device:
        for context in _CONTEXTS:
            for rows in _ROWS:
                with device.temporary():
                    result = _compare(device, BatchCase(context - rows, rows, kind="prefill" if rows > 128 else "tree"))
                yield {"context": context, "rows": rows, **result}


def _compare(device: Device, case: BatchCase) -> Result:
    heads, kv_heads, head_dim, generator = (
        _ATTENTION.heads,
        _ATTENTION.kv_heads,
        _ATTENTION.head_dim,
        np.random.default_rng(0),
    )
    packed = generator.standard_normal((case.rows, heads + 2 * kv_heads, head_dim), np.float32).astype(np.float16)
    cache = generator.standard_normal((2, kv_heads, case.end, head_dim), np.float32).astype(np.float16)
    cache[:, :, case.committed :] = packed[:, heads:].reshape(case.rows, 2, kv_heads, -1).transpose(1, 2, 0, 3)
    layers, attended = copies_beyond_l2(device, cache.nbytes), np.empty_like(packed[:, :heads])

    tensors = dict(zip(("layout", "visible"), upload_layout_and_mask(device, case), strict=True))
    tensors |= {"packed": to_device(device, packed), "attended": device.allocate(attended.nbytes)}
    first_cache, workspace = to_device(device, cache), device.allocate(workspace_size(_ATTENTION, device, case.rows))
    launches: list[Launch] = []
    for _ in range(layers):
        device.copy(keys := device.allocate(cache.nbytes), first_cache, cache.nbytes)
        caches = {"present_keys": keys, "present_values": keys + cache[0].nbytes}
        launches += _ATTENTION.launches(Call(device, tensors | caches, case.rows, case.end, workspace))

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
