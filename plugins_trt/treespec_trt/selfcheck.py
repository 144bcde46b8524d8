"""Checks the kernels against NumPy on the GPU that is present. It needs only cuda-bindings and NVRTC."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from treespec_trt.arrays import Array, from_device, run_operation, to_device
from treespec_trt.attention import Addresses, Attention, AttentionSettings, TreeAttention
from treespec_trt.cache import CacheKernels, CacheShape
from treespec_trt.deltanet import DeltaNet
from treespec_trt.deltanet_check import deltanet_error
from treespec_trt.driver import Device
from treespec_trt.layout import LAYOUT_WORDS, MASK_WORDS, MOVES_WORDS, moves_for, write_layout, write_mask, write_moves
from treespec_trt.matmul_check import matmul_error

TOLERANCE = 0.01  # with inputs of unit variance, fp16 rounding gives about 0.002, and one wrong key about 0.1


@dataclass(frozen=True)
class BatchCase:
    """A test case: the sizes of a batch and of the KV cache before it. The seed chooses the tree and the numbers."""

    committed: int
    rows: int
    pending: int = 0
    kind: Literal["tree", "prefill", "block"] = "tree"
    seed: int = 0

    @property
    def end(self) -> int:
        return self.committed + self.pending + self.rows

    def positions_and_mask(self) -> tuple[Array, Array]:
        """Return the positions of the uncommitted tokens, and the attention mask, [rows, uncommitted tokens]."""
        count, generator = self.pending + self.rows, np.random.default_rng(self.seed)
        mask = np.eye(count, dtype=np.bool_)
        for node in range(1, count):
            chains = self.kind != "tree" or generator.random() < 0.5
            mask[node] |= mask[node - 1 if chains else generator.integers(node)]
        return self.committed + mask.sum(axis=1) - 1, mask[self.pending :] | (self.kind == "block")

    def full_mask(self, window: int, from_root: bool = False) -> Array:
        """Return the attention mask over all used slots, [rows, end], within a sliding window unless that is 0."""
        positions, mask = self.positions_and_mask()
        attended = np.concatenate([np.arange(self.committed), positions])
        distances = self.committed - attended if from_root else np.abs(positions[self.pending :, None] - attended)
        mask = np.pad(mask, ((0, 0), (self.committed, 0)), constant_values=True)
        return np.asarray(mask & (distances < window) if window else mask)


def expected_attention(
    settings: AttentionSettings, case: BatchCase, packed: Array, past: Array, sinks: Array | None = None
) -> tuple[Array, Array]:
    """Return the KV cache with the new tokens added, and attention's output, [rows, heads, head_dim].

    `packed` is [rows, all heads, head_dim], and `past` is [2, kv_heads, earlier slots, head_dim].
    """
    pairs, heads = len(settings.frequencies), settings.heads
    positions = case.positions_and_mask()[0][case.pending :].astype(np.float32)
    turns = settings.amplitude * np.exp(1j * (positions[:, None, None] * np.array(settings.frequencies, np.float32)))
    numbers = packed.astype(np.float64)
    rotating = numbers[:, : heads + settings.kv_heads]
    rotated = (rotating[..., :pairs] + 1j * rotating[..., pairs : 2 * pairs]) * turns
    rotating[..., : 2 * pairs] = np.concatenate([rotated.real, rotated.imag], axis=2)
    new = numbers[:, heads:].reshape(case.rows, 2, settings.kv_heads, -1).transpose(1, 2, 0, 3)
    cache = np.concatenate([past, new], axis=2)

    keys, values = cache.repeat(heads // settings.kv_heads, axis=1)
    scale = settings.head_dim**-0.5 if settings.scale is None else settings.scale
    scores = numbers[:, :heads].transpose(1, 0, 2) @ keys.transpose(0, 2, 1) * scale
    if settings.softcap:
        scores = settings.softcap * np.tanh(scores / settings.softcap)
    key_positions = np.concatenate([np.arange(case.committed), case.positions_and_mask()[0]])
    is_later, is_first = key_positions > positions[:, None], (key_positions == 0) & (positions[:, None] > 0)
    hidden = is_later & settings.hides_later | is_first & settings.skips_first
    if isinstance(settings, Attention) and settings.committed_only:
        hidden |= np.arange(case.end) >= case.committed
    scores = np.where(case.full_mask(settings.window, settings.window_from_root) & ~hidden, scores, -np.inf)
    # Without sinks, one far below every score gives zeros to a token that attends to nothing.
    log_totals = np.logaddexp(np.logaddexp.reduce(scores, axis=2), -1e30 if sinks is None else sinks[:, None])
    return cache, (np.exp(scores - log_totals[..., None]) @ values).transpose(1, 0, 2)


def upload_layout_and_mask(device: Device, case: BatchCase) -> tuple[int, int]:
    """Copy a case's layout and mask bits to the GPU, and return their addresses."""
    positions, mask = case.positions_and_mask()
    layout, words = np.zeros(LAYOUT_WORDS, np.int32), np.zeros((case.rows, MASK_WORDS), np.int32)
    write_layout(layout, case.committed, 0, positions)
    write_layout(layout, case.committed, case.pending, positions[case.pending :])
    write_mask(words, mask)
    return to_device(device, layout), to_device(device, words)


def attention_error(device: Device, settings: AttentionSettings, case: BatchCase, replayed: bool = False) -> float:
    """Return the largest error in attention's output or in the KV cache.

    The scratch memory and the unused slots start as NaN, so reading them shows. Writing an unused slot gives infinity.
    """
    attention, generator = TreeAttention(settings, device), np.random.default_rng(case.seed)
    slots, earlier = case.end + case.seed % 70, case.end - case.rows
    packed = generator.normal(size=(case.rows, settings.heads + 2 * settings.kv_heads, settings.head_dim))
    packed = packed.astype(np.float16)
    cache = np.full((2, settings.kv_heads, slots, settings.head_dim), np.nan, np.float16)
    cache[:, :, :earlier] = generator.normal(size=cache[:, :, :earlier].shape)
    attended = np.full((case.rows, max(settings.heads, 1), settings.head_dim), np.nan, np.float16)
    workspace = np.full(attention.workspace_size(case.rows) + 1, 255, np.uint8)
    tensors = [to_device(device, array) for array in (*cache, attended, workspace)]
    at = Addresses(to_device(device, packed), *upload_layout_and_mask(device, case), *tensors)

    def enqueue() -> None:
        attention.enqueue(at, case.rows, slots, device.stream)

    launch: Callable[[], None] = device.capture(enqueue) if replayed else enqueue
    launch()
    found = np.stack([from_device(device, address, cache[0]) for address in (at.present_keys, at.present_values)])
    expected_cache, expected = expected_attention(settings, case, packed, cache[:, :, :earlier])
    errors = [
        found[:, :, : case.end] - expected_cache,
        from_device(device, at.attended, attended)[:, : settings.heads] - expected,
    ]
    worst = np.max([np.abs(error).max(initial=0) for error in errors])
    return float(worst) if np.isfinite(worst) and np.isnan(found[:, :, case.end :]).all() else np.inf


def run_layer(
    device: Device, attention: Attention, case: BatchCase, packed: Array, cache: Array, **weights: Array
) -> dict[str, Array]:
    """Run attention on the logical slots of `cache`, [2, kv_heads, case.end, head_dim], and return its outputs.

    The GPU gets only the slots that the batch may read, in their places in any ring. All others hold NaN.
    """
    oldest = max(case.committed - attention.window + 1, 0) if attention.window else 0
    end = case.committed if attention.committed_only else case.end if attention.shares_kv else case.end - case.rows
    stored = np.full((2, *attention.cache.dimensions(case.rows, slots := case.end + 3)[1:]), np.nan, np.float16)
    stored[:, :, np.arange(oldest, end) % stored.shape[2]] = cache[:, :, oldest:end]
    ports = ("keys", "values") if attention.shares_kv else ("present_keys", "present_values")
    with device.temporary():
        inputs = [packed, *stored, *upload_layout_and_mask(device, case)]
        tensors = dict(zip(("packed", *ports, "layout", "visible"), inputs, strict=True))
        return run_operation(device, attention, case.rows, tensors | weights, slots)


def layer_error(device: Device, attention: Attention, case: BatchCase, has_sinks: bool = False) -> float:
    """Return the largest error in what a program's attention writes. It must be gated, so that it gives floats."""
    generator, heads, kv_heads = np.random.default_rng(case.seed), attention.heads, attention.kv_heads
    packed = generator.standard_normal((case.rows, heads + 2 * kv_heads, attention.head_dim), np.float32)
    past = generator.standard_normal((2, kv_heads, case.end - case.rows, attention.head_dim), np.float32)
    weights = {"sinks": generator.normal(3, 2, heads).astype(np.float32)} if has_sinks else {}
    normed = packed.copy()
    if attention.value_norm:
        values = packed[:, -kv_heads:] = 3 * packed[:, -kv_heads:]
        normed[:, -kv_heads:] = values / np.sqrt(np.square(values).mean(2, keepdims=True) + attention.norm_epsilon)
    cache, expected = expected_attention(attention, case, normed, past.astype(np.float16), weights.get("sinks"))

    found = run_layer(device, attention, case, packed[:, : attention.packed_heads], cache, **weights)
    errors, new = [found.pop("attended").reshape(expected.shape) - expected], np.arange(case.end - case.rows, case.end)
    for written, whole in zip(found.values(), cache, strict=False):
        errors.append(written[0][:, new % written.shape[2]] - whole[:, new])
    return float(np.nan_to_num(np.max([np.abs(error).max() for error in errors]), nan=np.inf))


def compaction_error(device: Device, shape: CacheShape, committed: int, path: list[int]) -> float:
    """Return the largest error in the KV cache after `path` is committed."""
    size = (2 * shape.layers * shape.kv_heads, shape.slots, shape.head_dim)
    cache, moves = (
        np.random.default_rng(0).normal(size=size).astype(f"f{shape.itemsize}"),
        np.zeros(MOVES_WORDS, np.int32),
    )
    write_moves(moves, moves_for(committed, path))
    address = to_device(device, cache)
    CacheKernels(shape, device).compact(address, to_device(device, moves))
    written, read = (
        (committed + np.array(each, int)) % (shape.ring or shape.slots) for each in (range(len(path)), path)
    )
    cache[:, written] = cache[:, read]
    return float(np.abs(from_device(device, address, cache) - cache).max())


def slot_copy_error(device: Device, shape: CacheShape, start: int, count: int) -> float:
    """Return 1 if slots go wrong on their way from the host to a KV cache, to another one and back, and otherwise 0."""
    first, second = device.allocate(shape.size), device.allocate(shape.size)
    sent, received = (device.allocate_pinned((shape.planes, count, shape.slot_size), np.uint8) for _ in range(2))
    sent[...] = np.random.default_rng(0).integers(256, size=sent.shape)
    pitch, offset = shape.slots * shape.slot_size, start * shape.slot_size
    device.upload_rows(first, pitch, sent)
    CacheKernels(shape, device).copy_slots(second + offset, first, count)
    device.download_rows(received, second + offset, pitch)
    expected = np.pad(sent, ((0, 0), (start, shape.slots - start - count), (0, 0)))
    return float(not (np.array_equal(from_device(device, second, expected), expected) and (received == sent).all()))


def mask_error(device: Device, cache: CacheShape, case: BatchCase, group: int, window: int) -> float:
    """Return 1 if the expanded attention mask is wrong for any slot, and otherwise 0."""
    mask = np.full((group, case.rows, cache.slots), np.nan, f"f{cache.itemsize}")
    address = to_device(device, mask)
    CacheKernels(cache, device).expand_mask(address, *upload_layout_and_mask(device, case), case.rows, group, window)
    found, full_mask = (
        from_device(device, address, mask),
        np.pad(case.full_mask(window), ((0, 0), (0, cache.slots - case.end))),
    )
    return float(not np.where(full_mask, found == 0, np.isfinite(found) & (found < -6e4)).all())


def _rotary(pairs: int) -> tuple[float, ...]:
    return tuple(10_000 ** -(pair / pairs) for pair in range(pairs))


VARIANTS = {
    "head 32, no rotary, own scale": AttentionSettings(2, 2, 32, scale=0.3),
    "head 64, groups of 3": AttentionSettings(6, 2, 64, _rotary(32), amplitude=1.1),
    "head 96, partial rotary, window": AttentionSettings(2, 1, 96, _rotary(24), window=37),
    "head 128, groups of 4": AttentionSettings(4, 1, 128, _rotary(64)),
    "head 256, soft cap, window": AttentionSettings(2, 1, 256, _rotary(128), softcap=2.0, window=300),
    "head 512, window": AttentionSettings(2, 1, 512, _rotary(64), window=70),
    "cache write alone": AttentionSettings(0, 2, 64, _rotary(32)),
}
BATCH_CASES = (
    BatchCase(0, 1),
    BatchCase(700, 1, seed=1),
    BatchCase(63, 4, seed=2),
    BatchCase(130, 33, pending=5, seed=3),
    BatchCase(0, 128, seed=4),
    BatchCase(1, 256, kind="prefill", seed=5),
    BatchCase(45, 16, kind="block", seed=6),
)

_SLIDING = Attention(4, 2, 64, _rotary(32), window=128, causal=True, is_gated=True, ring=448)
# The layers that only programs have.
LAYERS = {
    "Gemma 4": Attention(8, 1, 512, _rotary(64), causal=True, norm_epsilon=0.5, is_gated=True, value_norm=True),
    "gpt-oss": _SLIDING,
    "shared cache": replace(_SLIDING, shares_kv=True),
    "assistant": replace(_SLIDING, shares_kv=True, committed_only=True),
}
# The last two wrap around a ring of 448: within the batch, and within the window.
LAYER_CASES = (BatchCase(0, 3), BatchCase(20, 9, 4, seed=1), BatchCase(420, 37, 9, seed=2), BatchCase(930, 1, seed=3))


def check_kernels(device: Device) -> dict[str, float]:
    """Return the largest error of each kind of kernel. Half the attention cases are replayed from a CUDA graph."""
    errors = {
        f"attention, {name}": max(attention_error(device, settings, case, bool(case.seed % 2)) for case in BATCH_CASES)
        for name, settings in VARIANTS.items()
    }
    caches = [CacheShape(3, 2, 200, 40, itemsize) for itemsize in (2, 4)]
    errors["compaction"] = max(compaction_error(device, cache, 7, [0, 1, 3, 4, 9, 40]) for cache in caches)
    errors["slot copies"] = max(slot_copy_error(device, cache, 7, 130) for cache in caches)
    errors["mask"] = max(mask_error(device, cache, BATCH_CASES[3], 3, window) for cache in caches for window in (0, 9))
    errors["ring compaction"] = compaction_error(device, replace(caches[0], ring=200), 797, [0, 1, 3, 4, 9, 40])
    for name, attention in LAYERS.items():
        errors[f"attention, {name}"] = max(
            layer_error(device, attention, case, name == "gpt-oss") for case in LAYER_CASES
        )
    errors["product"] = matmul_error(device)
    errors["linear attention"] = deltanet_error(device, DeltaNet(1, 2, 128, 128, 4, 256, 1e-6), rows=21, pending=5)
    return errors
