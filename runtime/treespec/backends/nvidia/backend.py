"""The backend for NVIDIA GPUs. An `Executor` runs the graph, and all else is common to every way of doing so."""

import math
import weakref
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from treespec.backends.base import FILLER_TOKEN, Batch, BlockLogits, TreeBatch
from treespec.backends.embedding import Embedding
from treespec.backends.nvidia.buffers import TREE_BUCKETS, Buffers, Tensor, buckets_for, cache_shape
from treespec.bundle.manifest import DRAFTER, TARGET, Bundle
from treespec.core.beam_search import BEAMS, BeamSearchConfig, BeamSearchResult
from treespec.errors import TreespecError
from treespec.utils.arrays import Floats, Ints
from treespec.utils.paths import home
from treespec_trt import CudaError
from treespec_trt.cache import CacheKernels
from treespec_trt.driver import Device
from treespec_trt.layout import MAX_BATCH_TOKENS, clear_moves, write_layout, write_moves, write_visible_bits


class Executor(Protocol):
    """Runs a graph on the device's stream, without waiting for it."""

    names: list[str]  # of the graph's inputs and outputs; inputs that are not named are not staged
    needs_warm_up: bool  # whether the first launch of a size allocates or compiles, which a capture forbids
    max_tree_depth: int | None  # if deeper nodes would not get the very logits that plain decoding gives them

    def bind(self, rows: int, tensors: Mapping[str, Tensor]) -> None:
        """Get ready for passes of this many rows."""

    def enqueue(self, rows: int, may_replay: bool) -> None:
        """`may_replay` concerns CUDA graphs that it records itself."""

    def can_capture(self, rows: int) -> bool:
        """Whether a CUDA graph may record `enqueue`, which has run once if it needs a warm-up."""

    def save_caches(self) -> None:
        """Every size is ready."""

    def close(self) -> None: ...


class DeviceLogits(NamedTuple):
    ids: Ints
    values: Floats
    logsumexps: list[float]
    full: Callable[[int], Floats]

    def logsumexp(self, row: int) -> float:
        return self.logsumexps[row]


class GpuBackend:
    prefill_chunk = MAX_BATCH_TOKENS
    buckets: Sequence[int] = TREE_BUCKETS

    def __init__(
        self, name: str, bundle: Bundle, capacity: int, open_executor: Callable[[str, Device], Executor]
    ) -> None:
        """`open_executor` is called for each part of the bundle."""
        manifest = bundle.manifest
        assert manifest.gpu
        self.name, self.capacity = name, capacity
        self.committed: list[int] = []
        self.replays = True  # if not, each pass is launched anew
        self._pending: list[int] = []
        self._window, self._drafter = manifest.window, manifest.block_drafter
        self._sizes = buckets_for(manifest)
        self.max_batch_tokens = self._sizes[-1]
        sizes = [(TARGET, bucket) for bucket in self._sizes[: bisect_left(self._sizes, capacity) + 1]]
        if self._drafter:
            sizes.append((DRAFTER, self._drafter.rows))
        cache_type = manifest.gpu.caches[name]
        self._caches = {part: cache_shape(shape, capacity, cache_type) for part, shape in manifest.parts.items()}
        with self._explained(), ExitStack() as owned:
            self._device = Device(home() / "kernels")
            owned.callback(self._device.close)
            self._kernels = {
                part: CacheKernels(cache, self._device, self.max_batch_tokens) for part, cache in self._caches.items()
            }
            self._executors = {
                part: owned.enter_context(closing(open_executor(part, self._device))) for part in self._caches
            }
            owned.callback(self._device.synchronize)  # nothing may be freed while it is in use
            self.max_tree_depth = self._executors[TARGET].max_tree_depth
            names = {part: executor.names for part, executor in self._executors.items()}
            tables = {TARGET: None} | ({DRAFTER: self._drafter.embedding} if self._drafter else {})
            self._embed = {part: Embedding(bundle, tables[part]) for part in names if "embeddings" in names[part]}
            self._buffers = Buffers(self._device, manifest, self._caches, names)
            self._host = {(part, size): self._buffers.host(part, size) for part, size in sizes}
            self._tensors = {(part, size): self._buffers.tensors(part, size) for part, size in sizes}
            self._graphs: dict[tuple[str, int], Callable[[], None]] = {}
            for part, size in sizes:
                self._prepare(part, size)
            for executor in self._executors.values():
                executor.save_caches()
            self._clear_caches()
            owned.callback(self._device.activate)
            self._release = weakref.finalize(self, owned.pop_all().close)  # for a model that is never closed

    def _prepare(self, part: str, size: int) -> None:
        """Bind the executor to passes of this size, and record one as a CUDA graph."""
        tensors, executor = self._tensors[part, size], self._executors[part]
        if unknown := set(executor.names) - set(tensors):
            raise TreespecError(f"The bundle's manifest does not fit its graph's {min(unknown)}. Export it again.")
        executor.bind(size, {name: tensors[name] for name in executor.names})
        if executor.needs_warm_up:
            self._stage(part, size, [0], [0], [1])
            self._enqueue(part, size)
            self._device.synchronize()
        if executor.can_capture(size):
            self._graphs[part, size] = self._device.capture(partial(self._enqueue, part, size))

    def run(self, rows: Batch | TreeBatch) -> DeviceLogits:
        tokens, positions, visible = rows.as_lists()
        count, pending = len(tokens), len(self._pending)
        bucket = self._sizes[bisect_left(self._sizes, count)]
        assert pending + bucket <= self.max_batch_tokens and len(self.committed) + pending + count <= self.capacity
        host = self._host[TARGET, bucket]
        self._stage(TARGET, bucket, tokens, positions, visible, rows.logits_start, rows.temperature)
        self._launch(TARGET, bucket)
        self._pending += tokens
        scored = slice(rows.logits_start, count)  # an executor may leave anything in the results of the other rows
        logsumexps = host["log_totals"][scored, 0].tolist()
        if not math.isfinite(sum(logsumexps)):
            with self._explained():
                self._clear_caches()
            raise TreespecError(
                "The GPU produced logits that are not finite, most likely because fp16 overflowed. "
                "Export with --precision fp32, or use --backend cpu."
            )
        return DeviceLogits(
            host["top_ids"][scored].copy(),
            host["top_logits"][scored].copy(),
            logsumexps,
            lambda row: self._fetch("logits", rows.logits_start + row),
        )

    def draft(self, root: int, search: BeamSearchConfig) -> BlockLogits:
        """One launch runs the whole block, and then the search, if the drafter has a correction head."""
        assert self._drafter and not self._pending
        size, host = self._drafter.rows, self._host[DRAFTER, self._drafter.rows]
        tokens, start = [root] + [self._drafter.mask_token] * (size - 1), len(self.committed)
        if "search" in host:
            host["search"][:] = root, search.lanes, search.children
        self._stage(DRAFTER, size, tokens, [*range(start, start + size)], [2**size - 1])  # every row sees all
        self._launch(DRAFTER, size)
        ids, logits, logsumexps = (host[DRAFTER + name].copy() for name in ("top_ids", "top_logits", "log_totals"))
        if not np.isfinite(logsumexps).all():  # what overflowed would spoil every later block
            with self._explained():
                self._device.zero(self._buffers.caches[DRAFTER], self._caches[DRAFTER].size)
            self.committed[:1] = [FILLER_TOKEN] * bool(self.committed)  # so that the next prompt fills it again
        lattice = None
        if "lattice.ids" in host and 0 < search.lanes <= BEAMS:
            lattice = BeamSearchResult(
                *(host[f"lattice.{name}"].copy() for name in ("ids", "log_probs", "chosen", "scores"))
            )
        full, hidden = (partial(self._fetch, DRAFTER + name) for name in ("logits", "hidden"))
        return BlockLogits(ids, logits, logsumexps[:, 0], full, hidden, lattice)

    def _launch(self, part: str, size: int) -> None:
        """Run the pass that is staged, and wait for its results."""
        replay = self._graphs.get((part, size)) if self.replays else None
        try:
            self._device.activate()
            replay() if replay else self._enqueue(part, size)
            self._device.synchronize()
            clear_moves(self._buffers.moves)
        except BaseException:  # Ctrl-C too: it is unknown whether the moves were made
            with self._explained():
                self._clear_caches()
                raise

    def _stage(
        self,
        part: str,
        size: int,
        tokens: list[int],
        positions: list[int],
        visible: list[int],
        logits_start: int = 0,
        temperature: float = 1.0,
    ) -> None:
        """Write the inputs that this part needs into pinned memory, padded to `size` rows."""
        host, committed, pending = self._host[part, size], len(self.committed), len(self._pending)
        # Padding repeats the last row. So it stays finite, which matters: even a hidden slot enters the value product.
        padding = size - len(tokens)
        tokens, positions = tokens + tokens[-1:] * padding, positions + positions[-1:] * padding
        if "tokens" in host:
            host["tokens"][:] = tokens
        if "embeddings" in host:
            self._embed[part](np.array(tokens), out=host["embeddings"])
        if "positions" in host:
            host["positions"][:] = positions
        if "layout" in host:
            write_layout(host["layout"], committed, pending, positions)
        if "visible" in host:
            write_visible_bits(host["visible"], visible)
        for name, value in (
            ("first_slot", committed + pending),
            ("used_slots", committed + pending + size),
            ("first_scored", logits_start),
            ("temperature", temperature),
        ):
            if name in host:
                host[name][0] = value

    def _enqueue(self, part: str, size: int) -> None:
        """A whole pass. All that varies between passes of one size is read from the inputs, on the device."""
        buffers, tensors = self._buffers, self._tensors[part, size]
        buffers.upload_inputs(part, size)
        for each, cache in buffers.caches.items():
            self._kernels[each].compact(cache, tensors["moves"].address)
        for mask in buffers.masks[part]:
            window = self._window if self._window and mask == "window_mask" else 0
            output, layout, visible = (tensors[name].address for name in (mask, "layout", "visible"))
            self._kernels[part].expand_mask(output, layout, visible, size, buffers.groups[part], window)
        self._executors[part].enqueue(size, self.replays)
        buffers.download_results(part, size)

    def _fetch(self, name: str, index: int = 0) -> Floats:
        with self._explained():
            self._device.activate()
            return self._buffers.fetch(name, index)

    def keep(self, path: Sequence[int]) -> None:
        pending, self._pending = self._pending, []
        if pending:  # the next pass begins with these moves, so they cost no launch of their own
            write_moves(self._buffers.moves, len(self.committed), path)
        self.committed += [pending[row] for row in path]

    def rewind(self, length: int) -> None:
        del self.committed[length:]
        self._pending = []

    def fill(self, length: int) -> None:
        self.rewind(0)
        self.committed += [FILLER_TOKEN] * length

    def _clear_caches(self) -> None:
        self.rewind(0)
        self._device.activate()
        for part, cache in self._buffers.caches.items():
            self._device.zero(cache, self._caches[part].size)
        self._device.synchronize()
        clear_moves(self._buffers.moves)

    def close(self) -> None:
        del self._buffers, self._host, self._embed  # the pinned arrays are about to lose their memory
        with self._explained():
            self._release()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except CudaError as error:
            remedy = (
                "Close other programs that use the GPU, or choose a smaller context or model."
                if "memory" in str(error).lower()
                else "Run `treespec doctor --self-test`, or choose another backend."
            )
            raise TreespecError(f"The {self.name} backend failed: {error}. {remedy}") from None
