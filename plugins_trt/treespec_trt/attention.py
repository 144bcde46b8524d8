"""The attention operation, which launches kernels/attention.cu. It does not need TensorRT. A row is a token."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from treespec_trt.driver import Device, Launch, blocks_for, enqueue_all
from treespec_trt.layout import MAX_BATCH_TOKENS, MAX_SEQUENCES
from treespec_trt.operation import Call, Tensor, ring_slots, slots_in, stored_settings, workspace_size
from treespec_trt.packing import BLOCK, quantized_rows

HEAD_DIMS = (16, 32, 64, 80, 96, 128, 256, 512)
EXACT_DEPTH = 32  # up to this depth, a tree's tokens get exactly the bits that plain decoding gives

_THREADS = 128
_WARP_COLUMNS = 256  # the most columns of a head whose results fit one warp's registers
_MAX_RESIDENT = 2  # thread blocks on one multiprocessor
_MAX_SPLITS = 16  # each split costs a partial result for every query
# The bytes that a thread block needs besides its tiles: for small arrays and, from sm_80 on, for the driver.
_RESERVED_SHARED = 1024


@dataclass(frozen=True)
class AttentionSettings:
    """The settings that are compiled into the kernels. With `heads` of 0, they only write the KV cache."""

    heads: int
    kv_heads: int
    head_dim: int
    # The rotary embedding rotates the first 2 * len(frequencies) elements of a head.
    frequencies: tuple[float, ...] = ()
    amplitude: float = 1.0  # multiplies the cosines and sines; transformers calls it attention_factor
    scale: float | None = None  # multiplies the scores; by default 1 / sqrt(head_dim)
    softcap: float = 0.0  # scaled scores become softcap * tanh(score / softcap); 0 turns this off
    window: int = 0  # the sliding window in positions, including the token's own; 0 turns it off
    skips_first: bool = False  # only the token at position 0 attends to that position, as in an MTP head
    hides_later: bool = False  # no token attends to a later position, whatever the attention mask says
    window_from_root: bool = False  # every token has the window of the first uncommitted position

    def __post_init__(self) -> None:
        if self.head_dim not in HEAD_DIMS:
            raise ValueError(f"the head size is {self.head_dim}, not one of {', '.join(map(str, HEAD_DIMS))}")
        if self.kv_heads < 1 or self.heads < 0 or self.heads % self.kv_heads:
            raise ValueError(f"{self.heads} query heads cannot be divided among {self.kv_heads} KV heads")
        if 2 * len(self.frequencies) > self.head_dim:
            raise ValueError(f"a head of size {self.head_dim} has too many rotary frequencies")
        if self.softcap < 0 or self.window < 0:
            raise ValueError("softcap and window cannot be negative")

    def to_json(self) -> str:
        return json.dumps(stored_settings(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> "AttentionSettings":
        values = json.loads(text)
        return cls(**values | {"frequencies": tuple(values.get("frequencies", ()))})

    @property
    def tile_keys(self) -> int:
        """The number of keys in a tile, such that a key tile and a value tile fit 48 KB of shared memory."""
        return 64 if self.head_dim <= 128 else 8192 // self.head_dim

    @property
    def slices(self) -> int:
        """The number of warps that share 16 queries, each with a part of the head's columns."""
        return blocks_for(self.head_dim, _WARP_COLUMNS)

    def defines(self) -> dict[str, object]:
        """Return the kernels' macros. All are formatted as numbers, so that a bundle cannot inject code."""
        scale = self.head_dim**-0.5 if self.scale is None else self.scale
        integers = {"HEADS": self.heads, "KV_HEADS": self.kv_heads, "HEAD_DIM": self.head_dim, "WINDOW": self.window}
        integers |= {"ROTARY_PAIRS": len(self.frequencies), "TILE_KEYS": self.tile_keys, "THREADS": _THREADS}
        integers |= {"SKIPS_FIRST": self.skips_first, "HIDES_LATER": self.hides_later}
        integers |= {"WINDOW_FROM_ROOT": self.window_from_root, "SLICES": self.slices}
        floats = {"SCALE": [scale], "SOFTCAP": [self.softcap], "AMPLITUDE": [self.amplitude]}
        floats["FREQUENCIES"] = list(self.frequencies)
        return {name: int(value) for name, value in integers.items()} | {
            name: ", ".join(f"{value:.9e}f" for value in values) for name, values in floats.items()
        }


@dataclass(frozen=True)
class Attention(AttentionSettings):
    """Rotate the queries and keys in `packed`, write the keys and values to the KV cache, and attend.

    Queries and keys first get an RMS norm, if `query_weights` and `key_weights` are given. `layout` and `visible`,
    which is the attention mask, are the structures of kernels/layout.cuh. The cache is updated in place, so
    `present_keys` and `present_values` must have the addresses of `past_keys` and `past_values`. Any `sinks`, fp32
    [heads], add a score without a value to each head's softmax.

    A call may add `spans`, which no program stores. They give the place of each sequence's cache, and in a shared pass
    also its rows.
    """

    # `causal` says that tokens attend only to their ancestors. Only then are their bits the same in every batch.
    # It implies `hides_later`.
    causal: bool = False
    # With `is_fp16`, `packed` and `attended` are fp16. Otherwise `packed` is fp32, and `attended` follows `bits`.
    is_fp16: bool = False
    norm_epsilon: float = 0.0
    reach: int = MAX_BATCH_TOKENS  # the stored name for max_batch_tokens: the most uncommitted tokens
    is_gated: bool = False  # `attended` goes to a gate and not to a matmul, so it is not quantized
    value_norm: bool = False  # each head of the values gets an RMS norm without weights
    ring: int = 0  # if not 0, the cache has at most this many slots, and slot i is stored at i % ring
    shares_kv: bool = False  # `packed` has only queries, and the cache is the inputs `keys` and `values`
    committed_only: bool = False  # no token attends to an uncommitted one

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ring and not 0 < self.window <= self.ring - self.reach:
            raise ValueError(f"a ring of {self.ring} slots cannot hold a window of {self.window} and a batch")

    def defines(self, is_shared: bool = False) -> dict[str, object]:
        integers = {"RECENT": self._recent, "MAX_BATCH_TOKENS": self.reach, "PACKED_HEADS": self.packed_heads}
        integers |= {"VALUE_NORM": self.value_norm, "RING": self.ring, "COMMITTED_ONLY": self.committed_only}
        integers |= {"SEQUENCES": MAX_SEQUENCES if is_shared else 1}
        return super().defines() | {name: int(value) for name, value in integers.items()}

    @property
    def _recent(self) -> int:
        """How many of a token's last positions may lie in slots that depend on the tree."""
        return EXACT_DEPTH if self.causal and not self.committed_only else 0

    @property
    def packed_heads(self) -> int:
        return self.heads if self.shares_kv else self.heads + 2 * self.kv_heads

    @property
    def cache(self) -> Tensor:
        """The type of the cache's keys, and of its values."""
        return Tensor("float16", (1, self.kv_heads, ring_slots(self.ring), self.head_dim))

    @property
    def bits(self) -> int:
        """The bits of each number in `attended`, which is quantized for the next matmul if its width allows."""
        return 16 if self.is_fp16 else 32 if self.is_gated or self.heads * self.head_dim % BLOCK else 8

    def outputs(self) -> dict[str, Tensor]:
        width = self.heads * self.head_dim
        attended = quantized_rows(width) if self.bits == 8 else Tensor.rows_of(width, f"float{self.bits}")
        written = {} if self.shares_kv else {"present_keys": self.cache, "present_values": self.cache}
        return written | ({"attended": attended} if self.heads else {})

    def splits(self, device: Device) -> int:
        """Return how many thread blocks divide one KV head's cache: just enough to fill the GPU for one token.

        This must not depend on the size of the batch, because the splits decide the order of a token's sums.
        """
        tiles = 2 * self.tile_keys * (2 * self.head_dim + 16)
        resident = min(device.shared_memory // (tiles + _RESERVED_SHARED), _MAX_RESIDENT)
        return min(max(resident * device.multiprocessors // self.kv_heads, 1), _MAX_SPLITS)

    def launches(self, call: Call) -> Iterator[Launch]:
        kernel = partial(call.device.kernel, "attention.cu", self.defines(call.is_shared), threads=_THREADS)
        rows, slots, all_queries = call.rows, slots_in(ring_slots(self.ring), call.slots), call.rows * self.heads
        queries = call.scratch(2 * all_queries * self.head_dim) if self.heads else 0
        caches = call.at("keys", "values") if self.shares_kv else call.at("present_keys", "present_values")
        spans = call.at("spans")
        yield kernel("rotate_and_store").launch(
            (rows, blocks_for(self.packed_heads, _THREADS // 32), 1),
            [*call.at("packed", "query_weights", "key_weights", "layout"), queries, *caches, *spans],
            [rows, slots, int(self.is_fp16), float(self.norm_epsilon)],
        )
        if not self.heads:
            return
        group, splits = self.heads // self.kv_heads, self.splits(call.device)
        tile_queries = 16 * (_THREADS // 32 // self.slices)
        blocks, parts = splits * blocks_for(rows * group, tile_queries), splits
        if self._recent:  # the recent keys are one more part, and a tile may hold those of several tokens
            blocks += blocks_for(rows * blocks_for(group, 16), max(self.tile_keys // EXACT_DEPTH, 1))
            parts += 1
        if call.is_shared:  # rounding up to whole tiles may cost each further sequence a thread block for every part
            blocks += (min(rows, MAX_SEQUENCES) - 1) * parts
        partials = [call.scratch(8 * all_queries * parts), call.scratch(2 * all_queries * parts * self.head_dim)]
        addresses = [queries, *caches, *call.at("layout", "visible"), *partials, *spans]
        yield kernel("attend").launch((blocks, self.kv_heads, 1), addresses, [rows, slots, splits])
        grid = (blocks_for(all_queries * self.head_dim // 4, _THREADS), 1, 1)
        yield kernel("merge").launch(grid, [*partials, *call.at("sinks", "attended"), *spans], [rows, parts, self.bits])


class Addresses(NamedTuple):
    """The GPU addresses of a `TreeAttention` call's tensors."""

    packed: int  # fp16 [rows, heads + 2 * kv_heads, head_dim]: queries, keys and values
    layout: int
    visible: int  # the attention mask
    present_keys: int  # fp16 [kv_heads, slots, head_dim]
    present_values: int
    attended: int  # fp16 [rows, heads, head_dim]
    workspace: int


class TreeAttention:
    """`Attention` as the TreeAttention plugin runs it: in fp16, and with any attention mask."""

    def __init__(self, settings: AttentionSettings, device: Device) -> None:
        self.settings, self._device = settings, device
        self._operation = replace(Attention(**vars(settings)), is_fp16=True)
        self.workspace_size(1)  # compiles and loads the kernels now, since that cannot be done during a graph capture

    def workspace_size(self, max_rows: int) -> int:
        return workspace_size(self._operation, self._device, max_rows)

    def enqueue(self, at: Addresses, rows: int, slots: int, stream: int) -> None:
        """Launch the kernels. The launches do not depend on the cache's length, so a CUDA graph can record them."""
        if not 1 <= rows <= min(MAX_BATCH_TOKENS, slots):
            raise ValueError(f"a batch must have 1 to {min(MAX_BATCH_TOKENS, slots)} tokens, not {rows}")
        enqueue_all(self._operation.launches(Call(self._device, at._asdict(), rows, slots, at.workspace)), stream)
