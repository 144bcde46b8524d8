"""Writing a forward pass's inputs into pinned memory. An input that the pass does not have is left out."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from treespec.backends.embedding import Embedding
from treespec.backends.nvidia.kv_cache import GpuKVCache
from treespec_trt.layout import Words, write_layout, write_mask_bits, write_moves, write_span
from treespec_trt.replay import write_path

HostArrays = Mapping[str, NDArray[Any]]
Tables = Mapping[str, Embedding]  # those in which the host looks a pass's tokens up, by the input that takes their rows


class ListedBatch(NamedTuple):
    """One sequence's batch in the form of `Batch.as_lists`, with its cache, which must be resident to be staged."""

    cache: GpuKVCache
    tokens: list[int]
    positions: list[int]
    mask: list[int]
    earlier: Sequence[int] = ()  # the positions of the uncommitted tokens before it: pending ones, or an MTP head's
    logits_start: int = 0
    temperature: float = 1.0


def stage(host: HostArrays, size: int, batch: ListedBatch, tables: Tables) -> None:
    """Write the inputs of one sequence's pass, padded to `size` tokens."""
    # Padding repeats the last token, which keeps its keys and values finite. That matters because attention
    # multiplies even a masked slot's value, by zero.
    cache, padding = batch.cache, size - len(batch.tokens)
    positions, first_slot = batch.positions + batch.positions[-1:] * padding, len(cache.tokens) + len(batch.earlier)
    _stage_tokens(host, batch.tokens + batch.tokens[-1:] * padding, tables)
    write_moves(host["moves"], cache.moves)
    if "path" in host:
        write_path(host["path"], cache.accepted)
    if "spans" in host:
        write_span(host["spans"], cache.region or 0, 0, size)
    if "positions" in host:
        host["positions"][:] = positions
    if "log_indices" in host:
        host["log_indices"][:] = range(len(batch.earlier), len(batch.earlier) + size)
    if "layout" in host:
        _stage_layout(host["layout"], batch, positions)
    if "visible" in host:
        write_mask_bits(host["visible"], batch.mask)
    for name, value in (
        ("first_slot", first_slot),
        ("used_slots", first_slot + size),
        ("first_scored", batch.logits_start),
        ("temperature", batch.temperature),
    ):
        if name in host:
            host[name][0] = value


def stage_shared(host: HostArrays, size: int, batches: Sequence[ListedBatch], tables: Tables) -> list[int]:
    """Write the inputs of a shared pass of `size` tokens. Return the first row of each batch.

    The output head can skip only the pass's first rows. So the padding comes first, and then the batch with the most
    tokens that need no logits. The padding belongs to no sequence, and takes no slots.
    """
    order = sorted(range(len(batches)), key=lambda index: -batches[index].logits_start)
    padding = size - sum(len(batch.tokens) for batch in batches)
    tokens, mask, first_rows = batches[0].tokens[:1] * padding, [0] * padding, [0] * len(batches)
    for sequence, index in enumerate(order):
        batch, first_rows[index] = batches[index], len(tokens)
        assert batch.cache.region is not None
        write_span(host["spans"][sequence], batch.cache.region, len(tokens), len(batch.tokens))
        write_moves(host["moves"][sequence], batch.cache.moves)
        _stage_layout(host["layout"][sequence], batch, batch.positions)
        host["temperature"][len(tokens) :] = batch.temperature
        tokens += batch.tokens
        mask += batch.mask
    for unused in range(len(batches), len(host["spans"])):
        write_span(host["spans"][unused], 0, size, 0)
        write_moves(host["moves"][unused], [])
    for sequence, path in enumerate(host.get("path", ())):
        write_path(path, batches[order[sequence]].cache.accepted if sequence < len(batches) else [])
    _stage_tokens(host, tokens, tables)
    write_mask_bits(host["visible"], mask)
    host["first_scored"][0] = padding + batches[order[0]].logits_start
    return first_rows


def _stage_tokens(host: HostArrays, tokens: list[int], tables: Tables) -> None:
    if "tokens" in host:
        host["tokens"][:] = tokens
    for name, look_up in tables.items():
        look_up(tokens, out=host[name])


def _stage_layout(layout: Words, batch: ListedBatch, positions: list[int]) -> None:
    if batch.earlier:
        write_layout(layout, len(batch.cache.tokens), 0, batch.earlier)
    write_layout(layout, len(batch.cache.tokens), len(batch.earlier), positions)
