"""Launching kernels/attention.cu. Nothing here knows TensorRT, so any CUDA GPU can test it."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import NamedTuple

from treespec_trt.driver import Device, Launch, blocks_for, enqueue_all
from treespec_trt.layout import MAX_BATCH_TOKENS
from treespec_trt.operation import SLOTS, Call, Tensor, workspace_size
from treespec_trt.packing import BLOCK, quantized_rows

HEAD_DIMS = (16, 32, 64, 80, 96, 128, 256)
EXACT_DEPTH = 32  # of the deepest tree whose nodes get the very bits of plain decoding

_THREADS = 128
_TILE_QUERIES = _THREADS // 2  # 16 for each warp
_MOST_RESIDENT = 2  # thread blocks for each multiprocessor
_MOST_SPLITS = 16  # each costs every query a partial result
_RESERVED_SHARED = 1024  # bytes that the driver, from sm_80 on, and the kernel's small arrays add to a thread block's


@dataclass(frozen=True)
class AttentionSettings:
    """All that is fixed when the kernels are compiled. With no `heads`, they only write the cache."""

    heads: int
    kv_heads: int
    head_dim: int
    frequencies: tuple[float, ...] = ()  # rotary turns the first 2 * len(frequencies) numbers of a head
    amplitude: float = 1.0  # multiplies cosine and sine
    scale: float | None = None  # of the scores; by default 1 / sqrt(head_dim)
    softcap: float = 0.0  # scaled scores become softcap * tanh(score / softcap); 0 is none
    window: int = 0  # positions that a row sees, its own included; 0 is all

    def __post_init__(self) -> None:
        if self.head_dim not in HEAD_DIMS:
            raise ValueError(f"the head size is {self.head_dim}, not one of {', '.join(map(str, HEAD_DIMS))}")
        if self.kv_heads < 1 or self.heads < 0 or self.heads % self.kv_heads:
            raise ValueError(f"{self.kv_heads} key heads cannot serve {self.heads} query heads")
        if 2 * len(self.frequencies) > self.head_dim:
            raise ValueError("rotary cannot turn more numbers than a head has")
        if self.softcap < 0 or self.window < 0:
            raise ValueError("softcap and window cannot be negative")

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> "AttentionSettings":
        values = json.loads(text)
        return cls(**values | {"frequencies": tuple(values.get("frequencies", ()))})

    @property
    def tile_keys(self) -> int:
        """A tile of keys and one of values must fit the 48 KB of shared memory that every GPU grants."""
        return 64 if self.head_dim <= 128 else 32

    def defines(self) -> dict[str, object]:
        """Settings may come from a file. They reach the source as numbers only."""
        scale = self.head_dim**-0.5 if self.scale is None else self.scale
        integers = {"HEADS": self.heads, "KV_HEADS": self.kv_heads, "HEAD_DIM": self.head_dim, "WINDOW": self.window}
        integers |= {"ROTARY_PAIRS": len(self.frequencies), "TILE_KEYS": self.tile_keys, "THREADS": _THREADS}
        floats = {"SCALE": [scale], "SOFTCAP": [self.softcap], "AMPLITUDE": [self.amplitude]}
        floats["FREQUENCIES"] = list(self.frequencies)
        return {name: int(value) for name, value in integers.items()} | {
            name: ", ".join(f"{value:.9e}f" for value in values) for name, values in floats.items()
        }


@dataclass(frozen=True)
class Attention(AttentionSettings):
    """Rotate the `packed` queries, keys and values, write them to `present_keys` and `present_values`, and attend.

    Queries and keys are first normed, if `query_weights` and `key_weights` are given. `layout` and `visible` say where
    the rows lie and what they see. The present caches must have the addresses of `past_keys` and `past_values`.
    """

    causal: bool = False  # whether the rows are a tree. Only then does a row's result depend on its own path alone
    is_fp16: bool = False  # `packed` and `attended`. Otherwise the first is fp32, and the second as `bits` says
    norm_epsilon: float = 0.0
    reach: int = MAX_BATCH_TOKENS  # the most open slots

    def defines(self) -> dict[str, object]:
        return super().defines() | {"NEAR": EXACT_DEPTH * bool(self.causal), "REACH": int(self.reach)}

    @property
    def bits(self) -> int:
        """The bits of a number in `attended`. It is quantised for a product wherever its width allows."""
        return 16 if self.is_fp16 else 32 if self.heads * self.head_dim % BLOCK else 8

    def outputs(self) -> dict[str, Tensor]:
        cache, width = Tensor("float16", (1, self.kv_heads, SLOTS, self.head_dim)), self.heads * self.head_dim
        attended = quantized_rows(width) if self.bits == 8 else Tensor.rows_of(width, f"float{self.bits}")
        return {"present_keys": cache, "present_values": cache} | ({"attended": attended} if self.heads else {})

    def splits(self, device: Device) -> int:
        """Return how many thread blocks share out the cache of one KV head: just enough to fill the GPU with one row.

        The number of rows must have no say, since the splits decide the order of a row's sums.
        """
        tiles = 2 * self.tile_keys * (2 * self.head_dim + 16)
        resident = min(device.shared_memory // (tiles + _RESERVED_SHARED), _MOST_RESIDENT)
        return min(max(resident * device.multiprocessors // self.kv_heads, 1), _MOST_SPLITS)

    def launches(self, call: Call) -> Iterator[Launch]:
        kernel = partial(call.device.kernel, "attention.cu", self.defines(), threads=_THREADS)
        rows, slots, all_queries = call.rows, call.slots, call.rows * self.heads
        queries = call.scratch(2 * all_queries * self.head_dim) if self.heads else 0
        caches = call.at("present_keys", "present_values")
        yield kernel("rotate_and_store").launch(
            (rows, blocks_for(self.heads + 2 * self.kv_heads, _THREADS // 32), 1),
            [*call.at("packed", "query_weights", "key_weights", "layout"), queries, *caches],
            [rows, slots, int(self.is_fp16), float(self.norm_epsilon)],
        )
        if not self.heads:
            return
        group, splits = self.heads // self.kv_heads, self.splits(call.device)
        blocks, parts = splits * blocks_for(rows * group, _TILE_QUERIES), splits
        if self.causal:  # the nearest keys are one more part, and a tile holds those of several rows
            blocks += blocks_for(rows * blocks_for(group, 16), self.tile_keys // EXACT_DEPTH)
            parts += 1
        partials = [call.scratch(8 * all_queries * parts), call.scratch(2 * all_queries * parts * self.head_dim)]
        addresses = [queries, *caches, *call.at("layout", "visible"), *partials]
        yield kernel("attend").launch((blocks, self.kv_heads, 1), addresses, [rows, slots, splits])
        grid = (blocks_for(all_queries * self.head_dim // 4, _THREADS), 1, 1)
        yield kernel("merge").launch(grid, [*partials, *call.at("attended")], [rows, parts, self.bits])


class Addresses(NamedTuple):
    packed: int  # fp16 [rows, heads + 2 * kv_heads, head_dim]: queries, keys and values
    layout: int
    visible: int
    present_keys: int  # fp16 [kv_heads, slots, head_dim]
    present_values: int
    attended: int  # fp16 [rows, heads, head_dim]
    workspace: int


class TreeAttention:
    """`Attention` in fp16 and under any mask, as the TreeAttention plugin has it."""

    def __init__(self, settings: AttentionSettings, device: Device) -> None:
        self.settings, self._device = settings, device
        self._operation = replace(Attention(**vars(settings)), is_fp16=True)
        self.workspace_size(1)  # which loads the kernels

    def workspace_size(self, most_rows: int) -> int:
        return workspace_size(self._operation, self._device, most_rows)

    def enqueue(self, at: Addresses, rows: int, slots: int, stream: int) -> None:
        """It only launches, and the same way at every length, so a CUDA graph can record it."""
        if not 1 <= rows <= min(MAX_BATCH_TOKENS, slots):
            raise ValueError(f"a pass takes 1 to {min(MAX_BATCH_TOKENS, slots)} rows, not {rows}")
        enqueue_all(self._operation.launches(Call(self._device, at._asdict(), rows, slots, at.workspace)), stream)
