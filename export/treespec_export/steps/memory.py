"""Keeping an export's memory bounded. By default it loads only a small model, and streams the weights of any other."""

import numpy as np

from treespec.backends.base import TOP_LOGITS
from treespec.backends.cpu.backend import CpuBackend
from treespec.backends.cpu.native import STOCK, kernels_for
from treespec.backends.cpu.recurrent_state import LOG_STEP
from treespec.backends.forward_pass import build_part
from treespec.bundle.manifest import WEIGHTS, Bundle
from treespec.bundle.schema import DRAFTER, TARGET, Manifest
from treespec.utils.arrays import Floats
from treespec.utils.progress import Progress
from treespec_export.graph.logit_summary import LogitSummary
from treespec_export.graph.lowering.eager import EagerBatch, EagerLowering
from treespec_export.graph.rounding import Rounding
from treespec_export.graph.weight_reader import WeightReader
from treespec_export.steps.numerics import overflows_native_cache
from treespec_export.steps.verify import sample_ids

_MAX_LOADED_BYTES = 3e9  # of weights
_MAX_RUNNING_BYTES = 3.4e9  # with caches and logits. With the process and its tokenizer, an export stays within 4 GB
_MAX_RUNNING_IMPORT_BYTES = 1.5e9  # the same for a quantized checkpoint, whose export stays within 2 GB
_SHORT_TEXT = 32


def is_small(bundle: Bundle, sequences: int = 1, tokens: int = _SHORT_TEXT) -> bool:
    """Tell whether an export may load the model unasked, and run this many sequences of `tokens` at once."""
    is_stock = kernels_for(bundle.manifest) == STOCK  # ONNX Runtime widens or repacks the mapped weights
    weights = (2 if is_stock else 1) * (bundle.folder / WEIGHTS).stat().st_size
    running = running_size(bundle.manifest, sequences, tokens, cache_itemsize=4 if is_stock else 2)
    limit = _MAX_RUNNING_IMPORT_BYTES if bundle.manifest.quantization else _MAX_RUNNING_BYTES
    return weights <= _MAX_LOADED_BYTES and weights + running <= limit


def running_size(manifest: Manifest, sequences: int, tokens: int, cache_itemsize: int) -> int:
    """Return the bytes of these sequences' caches, states and logs on the CPU, and of a prefill's log and logits."""
    linear, rows = manifest.shape.linear, min(sequences * tokens, CpuBackend.prefill_chunk)
    cache = manifest.cache_bytes(tokens, cache_itemsize, has_rings=cache_itemsize == 2)  # the stock cache has no rings
    log_row = 4 * linear.count * linear.spec.log_width if linear else 0
    logits = 2 * 4 * manifest.shape.vocab  # a pass's logits are kept until the next has made its own
    return sequences * (cache + manifest.state_bytes + LOG_STEP * log_row) + rows * (log_row + logits)


def overflows_cache(bundle: Bundle, progress: Progress) -> bool:
    """Tell whether the model's keys or values overflow the fp16 KV cache of treespec's CPU operators."""
    if is_small(bundle):
        return overflows_native_cache(bundle)
    manifest, watcher = bundle.manifest, _CacheWatcher()
    tokens = np.array(sample_ids(bundle)[: min(_SHORT_TEXT, manifest.max_context)])
    positions, done = np.arange(len(tokens)), iter(range(1, manifest.shape.layers + 1))
    nothing, mask = positions[:0], np.tri(len(tokens), dtype=np.bool_)
    batches = {
        TARGET: EagerBatch(tokens, positions, nothing, mask, nothing),
        # Only the drafter's context is computed, and not its own token.
        DRAFTER: EagerBatch(
            tokens[:1], positions[:1], positions, np.ones((1, len(tokens) + 1), np.bool_), nothing, positions - 1
        ),
    }

    def report() -> None:
        progress("Checking attention's range", next(done), manifest.shape.layers)

    with (bundle.folder / WEIGHTS).open("rb") as file, np.errstate(all="ignore"):
        weights, unused = WeightReader(file, manifest.tensors), LogitSummary(0, TOP_LOGITS, 1)
        lowerings: dict[str, EagerLowering] = {}
        for part in manifest.parts:
            target = lowerings.get(TARGET)
            lowerings[part] = _WithoutHead(manifest, part, weights, watcher, batches[part], unused, report, target)
        build_part(manifest, TARGET, lowerings.__getitem__)
    return watcher.has_overflowed


class _CacheWatcher(Rounding):
    has_overflowed = False

    def round_qkv(self, values: Floats) -> Floats:
        self.has_overflowed |= bool(np.abs(values).max() >= np.finfo(np.float16).max)
        return values


class _WithoutHead(EagerLowering):
    def compute_logits(self, normed: Floats) -> None:
        """Skip the logits, which no cache holds."""
