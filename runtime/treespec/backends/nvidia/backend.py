"""The backend for NVIDIA GPUs: it runs forward passes as CUDA graphs. An `Executor` runs the model itself."""

import math
import weakref
from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from treespec.backends.base import Batch, BlockLogits, Logits, TreeBatch
from treespec.backends.draft_tokens import DraftTokens
from treespec.backends.embedding import Embedding
from treespec.backends.kv_cache import FILLER_TOKEN, KVCache
from treespec.backends.nvidia.buffers import TREE_BUCKETS, Buffers, Tensor, buckets_for, host_tables, vocabs
from treespec.backends.nvidia.cache_layout import CacheLayout
from treespec.backends.nvidia.cuda_errors import wrap_cuda_errors
from treespec.backends.nvidia.kv_cache import CacheSwapper, GpuKVCache
from treespec.backends.nvidia.reduced_head import GpuReducedHead
from treespec.backends.nvidia.regions import FIRST_REGION, Regions
from treespec.backends.nvidia.shared_pass import SharedPass, SharingExecutor
from treespec.backends.nvidia.staging import HostArrays, ListedBatch, stage, stage_shared
from treespec.bundle.manifest import Bundle
from treespec.bundle.schema import DRAFTER, TARGET
from treespec.core.beam_search import BEAMS, BeamSearchConfig, BeamSearchResult
from treespec.core.tree import parents_of
from treespec.errors import BackendError, TreespecError
from treespec.utils.arrays import Floats, Ints
from treespec.utils.paths import home
from treespec_trt.driver import Device
from treespec_trt.layout import MAX_BATCH_TOKENS


class Executor(Protocol):
    """Runs a graph on the device's stream, without waiting for it."""

    names: list[str]  # of the graph's inputs and outputs; inputs that are not named are not staged
    needs_warm_up: bool  # whether the first launch of a size allocates or compiles, which a capture forbids
    max_tree_depth: int | None  # set if deeper nodes would not get exactly the logits of plain decoding

    def bind(self, rows: int, tensors: Mapping[str, Tensor]) -> None:
        """Prepare for batches of `rows` tokens, whose inputs and outputs are at these addresses."""

    def enqueue(self, rows: int, may_replay: bool) -> None:
        """Enqueue one forward pass. An executor that records its own CUDA graphs uses them only if `may_replay`."""

    def can_capture(self, rows: int) -> bool:
        """Tell whether a CUDA graph may record `enqueue`. By now it has run once, if it needs a warm-up."""

    def save_caches(self) -> None:
        """Store whatever the warm-ups compiled or tuned, for the next start. It is called once all sizes are bound."""

    def close(self) -> None: ...


class DeviceLogits(NamedTuple):
    ids: Ints
    values: Floats
    logsumexps: list[float]
    full: Callable[[int], Floats]

    def logsumexp(self, row: int) -> float:
        return self.logsumexps[row]


class GpuBackend:
    """A `BatchingBackend`, a `BlockDraftingBackend` and an `MtpBackend`, as far as its executors and bundle allow."""

    min_turn_s = 0.1
    prefill_chunk = MAX_BATCH_TOKENS
    buckets: Sequence[int] = TREE_BUCKETS

    def __init__(
        self,
        name: str,
        bundle: Bundle,
        capacity: int,
        open_executor: Callable[[str, Device], Executor],
        max_sequences: int = 1,
        parts: Collection[str] = (),
        has_rings: bool = False,
    ) -> None:
        """Load the bundle, calling `open_executor` for each of `parts`, or by default for all that it has.

        Every part gets a KV cache, since the target's pass writes them all.
        `max_sequences` above 1 needs a `SharingExecutor`. It is lowered to the number of KV caches that fit.
        `has_rings` says that the executors keep the caches of sliding layers as rings.
        """
        manifest = bundle.manifest
        assert manifest.gpu
        self.name, self.capacity = name, capacity
        self.replays = True  # whether to replay CUDA graphs. If not, each pass launches its kernels one by one
        self._drafter = manifest.block_drafter
        self._sizes = {part: buckets_for(manifest, part) for part in parts or manifest.parts}
        self.runs_mtp = manifest.mtp is not None and DRAFTER in self._sizes
        self._is_assistant = manifest.mtp is not None and manifest.mtp.family == "assistant"
        self._draft_tokens = DraftTokens.of(bundle)
        self._new_reduced_heads = {part: partial(GpuReducedHead, size) for part, size in vocabs(manifest).items()}
        self.max_batch_tokens = self._sizes[TARGET][-1]
        sizes = [(part, size) for part, each in self._sizes.items() for size in each[: bisect_left(each, capacity) + 1]]
        caches = CacheLayout(manifest, capacity, manifest.gpu.caches[name], has_rings)
        with wrap_cuda_errors(name), ExitStack() as owned:
            self._device = Device(home() / "kernels")
            owned.callback(self._device.close)
            self._executors = {
                part: owned.enter_context(closing(open_executor(part, self._device))) for part in self._sizes
            }
            owned.callback(self._device.synchronize)  # nothing may be freed while it is in use
            self.max_tree_depth = self._executors[TARGET].max_tree_depth
            names = {part: executor.names for part, executor in self._executors.items()}
            self._tables = {
                part: {
                    name: Embedding(bundle, table) for name, table in host_tables(manifest, part).items() if name in own
                }
                for part, own in names.items()
            }
            self._buffers = Buffers(self._device, manifest, caches, names)
            self._regions = regions = Regions(self._device, caches, self._buffers, self.max_batch_tokens)
            self._swapper = CacheSwapper(name, regions, manifest.shape.linear is not None)
            self._host = {(part, size): self._buffers.host(part, size) for part, size in sizes}
            self._tensors = {(part, size): self._buffers.tensors(part, size) for part, size in sizes}
            self._graphs: dict[tuple[str, int], Callable[[], None]] = {}
            for part, size in sizes:
                self._prepare(part, size)
            for executor in self._executors.values():
                executor.save_caches()
            regions.zero(FIRST_REGION)  # of what the warm-ups wrote
            regions.allow_more()
            self.max_sequences = min(max_sequences, regions.limit)
            self._reads_spans = self.max_sequences > 1  # if not, a pass finds its cache in the first region
            if self._reads_spans:
                self._buffers.add_shared_inputs()
            self._shared_passes: dict[int, SharedPass] = {}  # by size; each is recorded when it is first needed
            self._device.synchronize()
            owned.callback(self._swapper.close)
            owned.callback(self._device.activate)
            self._release = weakref.finalize(self, owned.pop_all().close)  # for a model that is never closed

    def _prepare(self, part: str, size: int) -> None:
        """Bind the executor to batches of this size, and record one as a CUDA graph."""
        tensors, executor = self._tensors[part, size], self._executors[part]
        if unknown := set(executor.names) - set(tensors):
            raise BackendError(f"The bundle's manifest does not fit its graph's {min(unknown)}. Export it again.")
        executor.bind(size, {name: tensors[name] for name in executor.names})
        if executor.needs_warm_up:
            stage(self._host[part, size], size, ListedBatch(self.new_cache(), [0], [0], [1]), self._tables[part])
            self._enqueue(part, size)
            self._device.synchronize()
        if executor.can_capture(size):
            self._graphs[part, size] = self._device.capture(partial(self._enqueue, part, size))

    def new_cache(self) -> GpuKVCache:
        return GpuKVCache(self.capacity, self._swapper)

    def forward(self, batch: Batch | TreeBatch, cache: KVCache) -> DeviceLogits:
        if isinstance(logits := self._forward_alone(batch, cache), BackendError):
            raise logits
        return logits

    def forward_many(self, batches: Sequence[tuple[Batch | TreeBatch, KVCache]]) -> list[Logits | TreespecError]:
        """Run one pass over all the batches.

        If their caches no longer fit in video memory together, they run one by one, and `max_sequences` falls.
        """
        if not (1 < len(batches) <= self.max_sequences and self._swapper.reserve(len(batches))):
            self.max_sequences = min(self.max_sequences, self._regions.limit)
            return [_keep_on_host(self._forward_alone(batch, cache)) for batch, cache in batches]
        listed = [self._list_batch(batch, cache) for batch, cache in batches]
        caches = [batch.cache for batch in listed]
        size = self._bucket(TARGET, sum(len(batch.tokens) for batch in listed))
        assert size <= MAX_BATCH_TOKENS and len(set(caches)) == len(caches)
        for batch in listed:
            assert len(batch.cache.pending_tokens) + len(batch.tokens) <= self.max_batch_tokens
            batch.cache.begin_pass(len(batch.tokens))
        for batch in listed:
            self._swapper.bring_in(batch.cache, beside=caches)
        shared = self._shared_passes.get(size) or self._record_shared_pass(size)
        first_rows = stage_shared(shared.host, size, listed, self._tables[TARGET])
        for batch in listed:
            self._stage_head(TARGET, shared.host, batch, wants_reduced=False)
        self._launch(shared.replay if self.replays else shared.enqueue, caches)
        return [self._read_logits(shared.host, batch, row) for batch, row in zip(listed, first_rows, strict=True)]

    def draft(self, root: int, search: BeamSearchConfig, cache: KVCache) -> BlockLogits:
        """Run the block drafter. The same launch runs the beam search, if the drafter has a correction head."""
        assert self._drafter and isinstance(cache, GpuKVCache) and not cache.pending_tokens
        size, host = self._drafter.rows, self._host[DRAFTER, self._drafter.rows]
        tokens, start = [root] + [self._drafter.mask_token] * (size - 1), len(cache.tokens)
        if "search" in host:
            host["search"][:] = root, search.beams, search.children
        whole_block = [2**size - 1]  # the mask: every token attends to all the others
        block = ListedBatch(cache, tokens, [*range(start, start + size)], whole_block)
        self._run_alone(DRAFTER, size, block, search.reduced_head)
        ids, values, logsumexps = (host[DRAFTER + name].copy() for name in ("top_ids", "top_logits", "log_totals"))
        if not np.isfinite(logsumexps).all():
            self._erase_drafter(cache)
        beams = None
        if "lattice.ids" in host and 0 < search.beams <= BEAMS:
            arrays = (host[f"lattice.{name}"].copy() for name in ("ids", "log_probs", "chosen", "scores"))
            beams = BeamSearchResult(*arrays)
        full, hidden = partial(self._fetch_logits, DRAFTER), partial(self._fetch, f"{DRAFTER}hidden")
        return BlockLogits(ids, values, logsumexps[:, 0], full, hidden, beams)

    def forward_mtp(self, batch: TreeBatch, cache: KVCache) -> DeviceLogits:
        """Run the MTP head on at most BEAMS nodes. If it overflows, its logits are not finite."""
        assert self.runs_mtp and isinstance(cache, GpuKVCache) and not cache.pending_tokens
        size, (tokens, _, mask) = self._bucket(DRAFTER, batch.size), batch.as_lists()
        assert len(cache.tokens) + len(batch.tree) <= self.capacity and batch.first + size <= self.max_batch_tokens
        positions = [batch.start + (0 if self._is_assistant else depth) for depth in batch.tree.depths]
        earlier, own = positions[: batch.first], positions[batch.first :]
        listed = ListedBatch(cache, tokens, own, mask, earlier, batch.logits_start, batch.temperature)
        self._run_alone(DRAFTER, size, listed, batch.reduced_head)
        logits = self._results(DRAFTER, self._host[DRAFTER, size], listed, 0)
        if not math.isfinite(sum(logits.logsumexps)):
            self._erase_drafter(cache)
        return logits

    def _erase_drafter(self, cache: GpuKVCache) -> None:
        """Erase a drafter's keys and values after an overflow, which would spoil every later draft.

        The filler token keeps the next prompt from reusing this cache's prefix, so that its prefill writes them again.
        """
        assert cache.region is not None
        with wrap_cuda_errors(self.name):
            self._regions.zero_drafter(cache.region)
        if not self._is_assistant:  # which has no keys and values of its own
            cache.tokens[:1] = [FILLER_TOKEN] * bool(cache.tokens)

    def _bucket(self, part: str, tokens: int) -> int:
        return self._sizes[part][bisect_left(self._sizes[part], tokens)]

    def _list_batch(self, batch: Batch | TreeBatch, cache: KVCache) -> ListedBatch:
        tokens, positions, mask = batch.as_lists()
        assert isinstance(cache, GpuKVCache) and cache.used_slots + len(tokens) <= self.capacity
        if cache.state_bytes:
            parents_of(cache.pending_masks + mask)  # the device takes for granted that the mask is a forest's
        earlier = cache.pending_positions
        return ListedBatch(cache, tokens, positions, mask, earlier, batch.logits_start, batch.temperature)

    def _forward_alone(self, batch: Batch | TreeBatch, cache: KVCache) -> DeviceLogits | BackendError:
        listed = self._list_batch(batch, cache)
        size = self._bucket(TARGET, len(listed.tokens))
        assert len(cache.pending_tokens) + size <= self.max_batch_tokens
        cache.begin_pass(size)  # the padding is written too
        self._run_alone(TARGET, size, listed, batch.reduced_head)
        return self._read_logits(self._host[TARGET, size], listed, 0)

    def _run_alone(self, part: str, size: int, batch: ListedBatch, wants_reduced: bool) -> None:
        """Run a part's forward pass for one sequence, and wait for its results."""
        if self._reads_spans:
            self._swapper.bring_in(batch.cache)
        else:
            self._swapper.bring_to_first_region(batch.cache)
        host, replay = self._host[part, size], self._graphs.get((part, size)) if self.replays else None
        stage(host, size, batch, self._tables[part])
        self._stage_head(part, host, batch, wants_reduced)
        self._launch(replay or partial(self._enqueue, part, size), [batch.cache])

    def _record_shared_pass(self, size: int) -> SharedPass:
        executor = self._executors[TARGET]
        assert isinstance(executor, SharingExecutor)
        with wrap_cuda_errors(self.name):
            self._device.activate()
            self._shared_passes[size] = SharedPass(self._regions, self._buffers, executor, size)
        return self._shared_passes[size]

    def _stage_head(self, part: str, host: HostArrays, batch: ListedBatch, wants_reduced: bool) -> None:
        """Write which tokens the output head may skip. Only treespec's own kernels have an input for that."""
        if (skipped := host.get(f"{part}skipped")) is not None:
            cache, make = batch.cache, self._new_reduced_heads[part]
            reduced = cache.reduced_head.for_pass(cache.tokens, batch.tokens, wants_reduced, make)
            skipped[:] = reduced.skipped if reduced else 0

    def _launch(self, enqueue: Callable[[], None], caches: list[GpuKVCache]) -> None:
        """Run the forward pass that is staged for these caches, and wait for its results."""
        try:
            self._device.activate()
            enqueue()
            self._device.synchronize()
            for cache in caches:
                cache.moves, cache.accepted = [], []
        except BaseException:  # Ctrl-C too. It is unknown whether the commits were made, so no cache can be trusted
            with wrap_cuda_errors(self.name):
                self._swapper.erase(caches)
                raise

    def _enqueue(self, part: str, size: int) -> None:
        """Enqueue a whole forward pass. The device reads all that varies from the inputs, so it can be replayed."""
        buffers, tensors = self._buffers, self._tensors[part, size]
        buffers.upload_inputs(part, size)
        self._regions.enqueue_commit(tensors)
        for name, mask in buffers.masks[part].items():  # such a graph has no rings, so any group's kernel serves
            output, layout, visible = (tensors[each].address for each in (name, "layout", "visible"))
            self._regions.kernels[0].expand_mask(output, layout, visible, size, buffers.groups[part], **mask._asdict())
        self._executors[part].enqueue(size, self.replays)
        buffers.download_results(part, size)

    def _read_logits(self, host: HostArrays, batch: ListedBatch, first_row: int) -> DeviceLogits | BackendError:
        """Make a finished batch's tokens pending, and return its logits. If those are not finite, empty its cache."""
        logits = self._results(TARGET, host, batch, first_row)
        if not math.isfinite(sum(logits.logsumexps)):
            self._swapper.erase([batch.cache])
            return BackendError(
                "The GPU produced logits that are not finite, most likely because fp16 overflowed. "
                "Export with --precision fp32, or use --backend cpu."
            )
        batch.cache.add_pending(batch.tokens, batch.positions, batch.mask)
        return logits

    def _results(self, part: str, host: HostArrays, batch: ListedBatch, first_row: int) -> DeviceLogits:
        # An executor may leave anything in the other rows of its results.
        rows = slice(first_row + batch.logits_start, first_row + len(batch.tokens))
        ids, values = host[f"{part}top_ids"][rows].copy(), host[f"{part}top_logits"][rows].copy()
        logsumexps = host[f"{part}log_totals"][rows, 0].tolist()
        return DeviceLogits(ids, values, logsumexps, lambda row: self._fetch_logits(part, rows.start + row))

    def _fetch_logits(self, part: str, row: int) -> Floats:
        logits = self._fetch(f"{part}logits", row)
        return self._draft_tokens.spread(logits) if part == DRAFTER and self._draft_tokens else logits

    def _fetch(self, name: str, index: int = 0) -> Floats:
        with wrap_cuda_errors(self.name):
            self._device.activate()
            return self._buffers.fetch(name, index)

    def close(self) -> None:
        del self._buffers, self._host, self._tables, self._shared_passes  # their pinned arrays are about to be freed
        with wrap_cuda_errors(self.name):
            self._release()


def _keep_on_host(logits: DeviceLogits | BackendError) -> DeviceLogits | BackendError:
    """Download all the rows of these logits, so that they outlast the next pass."""
    if isinstance(logits, BackendError):
        return logits
    return logits._replace(full=[logits.full(row) for row in range(len(logits.ids))].__getitem__)
