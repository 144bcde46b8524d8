"""A GPU graph's inputs and outputs, at fixed addresses for each batch size. docs/reference/bundle.md lists them.

The graphs name their batch dimension `rows`, since a tensor has one row for each token, so the GPU code does too. Some
stored names are older than the code's: `visible` is the attention mask as bits, `first_scored` is `logits_start`,
`log_totals` are the log-sum-exps, and `lattice.*` is the result of the beam search.
"""

import math
from collections.abc import Collection, Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from treespec.backends.base import DRAFT_LOGITS, TOP_LOGITS
from treespec.backends.masks import mask_specs
from treespec.backends.nvidia.cache_layout import CacheLayout
from treespec.backends.nvidia.state_layout import StateLayout
from treespec.bundle.schema import DRAFT_TOKEN_IDS, DRAFTER, TARGET, BlockDrafter, Manifest
from treespec.core.beam_search import BEAMS, CHILDREN
from treespec_trt.driver import Device, aligned
from treespec_trt.layout import LAYOUT_WORDS, MASK_WORDS, MAX_BATCH_TOKENS, MAX_SEQUENCES, MOVES_WORDS, SPAN_WORDS
from treespec_trt.matmul import skipped_words
from treespec_trt.replay import PATH_WORDS

TREE_BUCKETS = (1, 4, 8, 16, 32, 64, 128)
BUCKETS = (*TREE_BUCKETS, MAX_BATCH_TOKENS)  # a batch is padded to the next of these; each has a CUDA graph
MTP_BUCKETS = (1, 4, 8, 16, BEAMS)  # an MTP head's batch has at most a node for each beam

_ROWS = -1  # stands for the batch size in a shape, and -n for n times the batch size


def buckets_for(manifest: Manifest, part: str = TARGET) -> tuple[int, ...]:
    """Return the sizes to which a part's batches are padded. A diffusion model needs larger ones, for its canvas."""
    if part == DRAFTER:
        return (manifest.block_drafter.rows,) if manifest.block_drafter else MTP_BUCKETS
    return (*BUCKETS, 384, 512, 640) if manifest.diffusion else BUCKETS


def vocabs(manifest: Manifest) -> dict[str, int]:
    """Return the number of each part's logits. A block drafter's, and those of a drafter's own head, have padding."""
    sizes = dict.fromkeys(manifest.parts, manifest.text.token_count)
    if manifest.block_drafter or (manifest.mtp and manifest.mtp.head != "head"):
        token_ids = manifest.tensors.get(DRAFT_TOKEN_IDS)
        sizes[DRAFTER] = token_ids.shape[0] if token_ids else manifest.parts[DRAFTER].vocab
    return sizes


def host_tables(manifest: Manifest, part: str) -> dict[str, str]:
    """Return the tables in which the host may have to look a part's tokens up, by the input that takes their rows."""
    return {"embeddings": manifest.embedding_of(part)} | {f"lookup.{table}": table for table in manifest.lookups(part)}


@dataclass(frozen=True)
class Tensor:
    """A tensor in video memory."""

    address: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class _Spec(NamedTuple):
    """A tensor's type and shape, before the batch size is known."""

    dtype: DTypeLike
    shape: tuple[int, ...]  # as the host sees it
    is_batched: bool = False  # whether a graph sees it with a first axis of 1

    def size(self, rows: int) -> int:
        return math.prod(_with_rows(self.shape, rows)) * np.dtype(self.dtype).itemsize

    def tensor(self, address: int, rows: int) -> Tensor:
        return Tensor(address, np.dtype(self.dtype), (1,) * self.is_batched + _with_rows(self.shape, rows))


class _Block:
    """Tensors that lie side by side on the device, and again in pinned memory, so that one copy moves them all.

    They are packed anew for each batch size. So a tensor keeps its address across sizes only if no tensor before it
    depends on the size.
    """

    def __init__(self, device: Device, specs: Mapping[str, _Spec], max_rows: int) -> None:
        self.specs, size = specs, sum(aligned(spec.size(max_rows)) for spec in specs.values())
        self._pinned, self.address = device.allocate_pinned((size,), np.uint8), device.allocate(size)

    def _places(self, rows: int) -> Iterator[tuple[str, _Spec, int]]:
        offset = 0
        for name, spec in self.specs.items():
            yield name, spec, offset
            offset += aligned(spec.size(rows))

    def tensors(self, rows: int) -> dict[str, Tensor]:
        return {name: spec.tensor(self.address + offset, rows) for name, spec, offset in self._places(rows)}

    def arrays(self, rows: int) -> dict[str, NDArray[Any]]:
        return {
            name: np.ndarray(_with_rows(spec.shape, rows), spec.dtype, self._pinned, offset)
            for name, spec, offset in self._places(rows)
        }

    def pinned_bytes(self, rows: int) -> NDArray[np.uint8]:
        """Return the pinned memory from its start to the end of the last tensor."""
        return self._pinned[: max(offset + spec.size(rows) for _, spec, offset in self._places(rows))]


class Buffers:
    """All that a forward pass reads and writes.

    The host writes the inputs among `host()`, and reads the results among `host()`.
    """

    def __init__(
        self, device: Device, manifest: Manifest, caches: CacheLayout, names: Mapping[str, Collection[str]]
    ) -> None:
        """Allocate everything. `names` has the tensors of each part that has an executor."""
        self._device, self._max_rows = device, {part: buckets_for(manifest, part)[-1] for part in names}
        self._on_device: dict[str, tuple[_Spec, int]] = {}  # tensors that are never copied, with their addresses
        self._fetched: dict[str, NDArray[np.float32]] = {}  # pinned room for one piece of such an output
        self.state_layout = StateLayout(manifest)
        self.groups = {part: dims.heads // dims.kv_heads for part, dims in manifest.parts.items()}
        self.masks = {
            part: {name: mask for name, mask in mask_specs(manifest, part).items() if name in names[part]}
            for part in names
        }
        self._inputs: dict[tuple[str, bool], _Block] = {}  # by part, and by whether the pass is a shared one
        self._results: dict[str, _Block] = {}
        cache_type = np.dtype(f"f{caches.itemsize}")
        for part, rows in self._max_rows.items():
            # Every pass begins with the last commit, and the full masks are expanded from `layout` and `visible`.
            commit = ("moves", "path") if self.state_layout.size else ("moves",)
            wanted = {*names[part], *commit, *(("layout", "visible") if self.masks[part] else ())}
            self._inputs[part, False] = _Block(device, self._describe_inputs(manifest, part, wanted), rows)
            self._results[part] = _Block(device, self._add_outputs(manifest, part), rows)
            for name in self.masks[part]:
                self._allocate(
                    part, name, _Spec(cache_type, (1, _ROWS * self.groups[part], caches.slots), is_batched=True)
                )
        # One allocation holds all of a sequence, so that a single offset leads from each tensor to another region's.
        self.region_size = caches.size + self.state_layout.size
        self.region = device.allocate(self.region_size)
        self.state = self.region + caches.size
        for each in caches.groups:
            spec = _Spec(cache_type, (each.shape.kv_heads, each.shape.slots, each.shape.head_dim), is_batched=True)
            for name, offset in each.tensors():
                # One address for a layer's past and present makes attention write in place.
                self._on_device[f"past_{name}"] = self._on_device[f"present_{name}"] = spec, self.region + offset
        for name, offset, shape in self.state_layout.tensors():
            self._on_device[name] = _Spec(np.float32, shape), self.state + offset

    def add_shared_inputs(self) -> None:
        """Allocate the inputs of shared passes. They are apart, so that a lone sequence's upload stays small."""
        specs = dict(self._inputs[TARGET, False].specs)
        for name in specs.keys() & {"moves", "path", "spans", "layout"}:
            specs[name] = _Spec(np.int32, (MAX_SEQUENCES, *specs[name].shape))
        specs["temperature"] = _Spec(np.float32, (_ROWS,))
        self._inputs[TARGET, True] = _Block(self._device, specs, MAX_BATCH_TOKENS)

    def _describe_inputs(self, manifest: Manifest, part: str, wanted: Container[str]) -> dict[str, _Spec]:
        further = self._max_rows[TARGET] - MAX_BATCH_TOKENS
        specs = {
            "moves": _Spec(np.int32, (MOVES_WORDS + further,)),
            "path": _Spec(np.int32, (PATH_WORDS,)),
            "spans": _Spec(np.int32, (SPAN_WORDS,)),
            "layout": _Spec(np.int32, (LAYOUT_WORDS + further,)),
            "first_slot": _Spec(np.int64, (1,)),
            "used_slots": _Spec(np.int64, (1,)),
            "first_scored": _Spec(np.int32, (1,)),
            "temperature": _Spec(np.float32, (1,)),
            "search": _Spec(np.int32, (3,)),
            f"{part}skipped": _Spec(np.int32, (skipped_words(vocabs(manifest)[part]),)),
            "tokens": _Spec(np.int32, (_ROWS,)),
            "positions": _Spec(np.int32, (_ROWS,)),
            "log_indices": _Spec(np.int32, (_ROWS,)),
            "visible": _Spec(np.int32, (_ROWS, MASK_WORDS + further // 32)),
        }
        for name, table in host_tables(manifest, part).items():
            if name in wanted:
                specs[name] = _Spec(np.float32, (_ROWS, manifest.tensors[table].shape[1]), is_batched=True)
        return {name: spec for name, spec in specs.items() if name in wanted}

    def _add_outputs(self, manifest: Manifest, part: str) -> dict[str, _Spec]:
        """Allocate the outputs that stay on the device, and describe the results that each pass copies to the host."""
        if part == DRAFTER and manifest.block_drafter:
            return self._add_block_outputs(manifest.block_drafter, vocabs(manifest)[part])
        return self._add_logits(part, _ROWS, vocabs(manifest)[part], TOP_LOGITS)

    def _add_logits(self, part: str, rows: int, tokens: int, top: int) -> dict[str, _Spec]:
        self._allocate(part, f"{part}logits", _Spec(np.float32, (rows, tokens), is_batched=True))
        self._fetched[f"{part}logits"] = self._device.allocate_pinned((tokens,), np.float32)
        return {
            f"{part}top_ids": _Spec(np.int32, (rows, min(top, tokens)), is_batched=True),
            f"{part}top_logits": _Spec(np.float32, (rows, min(top, tokens)), is_batched=True),
            f"{part}log_totals": _Spec(np.float32, (rows, 1), is_batched=True),
        }

    def _add_block_outputs(self, drafter: BlockDrafter, vocab: int) -> dict[str, _Spec]:
        depth, hidden = drafter.depth, drafter.shape.hidden
        results = self._add_logits(DRAFTER, depth, vocab, DRAFT_LOGITS)
        self._allocate(DRAFTER, f"{DRAFTER}hidden", _Spec(np.float32, (depth, hidden), is_batched=True))
        self._fetched[f"{DRAFTER}hidden"] = self._device.allocate_pinned((depth, hidden), np.float32)
        if drafter.correction != "none":
            results["lattice.ids"] = _Spec(np.int32, (depth, BEAMS, CHILDREN))
            results["lattice.log_probs"] = _Spec(np.float32, (depth, BEAMS, CHILDREN))
            results["lattice.chosen"] = _Spec(np.int32, (depth, BEAMS))
            results["lattice.scores"] = _Spec(np.float32, (depth, BEAMS))
        return results

    def _allocate(self, part: str, name: str, spec: _Spec) -> None:
        self._on_device[name] = spec, self._device.allocate(spec.size(self._max_rows[part]))

    def tensors(self, part: str, rows: int, shared: bool = False) -> dict[str, Tensor]:
        """Return the tensors that the part's executor may bind for batches of `rows` tokens."""
        on_device = {name: spec.tensor(address, rows) for name, (spec, address) in self._on_device.items()}
        return on_device | self._inputs[part, shared].tensors(rows) | self._results[part].tensors(rows)

    def host(self, part: str, rows: int, shared: bool = False) -> dict[str, NDArray[Any]]:
        """Return the pinned arrays for batches of `rows` tokens: the inputs that this part needs, and its results."""
        return self._inputs[part, shared].arrays(rows) | self._results[part].arrays(rows)

    def upload_inputs(self, part: str, rows: int, shared: bool = False) -> None:
        inputs = self._inputs[part, shared]
        self._device.upload(inputs.address, inputs.pinned_bytes(rows))

    def download_results(self, part: str, rows: int) -> None:
        results = self._results[part]
        self._device.download(results.pinned_bytes(rows), results.address)

    def fetch(self, name: str, index: int = 0) -> NDArray[np.float32]:
        """Download one piece of an output that stays on the device, such as one token's logits."""
        piece, (_, address) = self._fetched[name], self._on_device[name]
        self._device.download(piece, address + index * piece.nbytes)
        self._device.synchronize()
        return piece.copy()


def _with_rows(shape: Collection[int], rows: int) -> tuple[int, ...]:
    return tuple(size * rows // _ROWS if size < 0 else size for size in shape)
