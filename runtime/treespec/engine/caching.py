"""The settings for running and caching several conversations, and applying them to a model's pools of KV caches."""

import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from treespec.backends.prefix_store import PrefixStore, open_cache_folder
from treespec.bundle.manifest import MANIFEST, Bundle
from treespec.core.option_specs import check_number
from treespec.decoding.base import Decoder
from treespec.errors import OptionError
from treespec.profiling.profile import ProfileKey

DEFAULT_PARALLEL, MAX_PARALLEL = 8, 32

_MAX_DEFAULT_BYTES = 4 << 30
_TYPICAL_TOKENS, _TYPICAL_CHECKPOINTS = 4096, 2  # of a conversation

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CacheSettings:
    parallel: int  # the most requests that run at a time
    limit: int  # the bytes of all KV caches together
    folder: Path | None  # where prefixes are also stored

    @classmethod
    def of(
        cls, parallel: int | None, cache_ram: int | None, cache_dir: str | os.PathLike[str] | None
    ) -> "CacheSettings":
        """Check the arguments of `treespec.load`, and make the folder."""
        parallel = DEFAULT_PARALLEL if parallel is None else check_number("parallel", parallel, int, 1, MAX_PARALLEL)
        if cache_ram is None:
            limit = min(psutil.virtual_memory().total // 4, _MAX_DEFAULT_BYTES)
        else:
            limit = check_number("cache_ram", cache_ram, int, 0) << 20
        if cache_dir is not None and not (isinstance(cache_dir, str | os.PathLike) and os.fspath(cache_dir)):
            raise OptionError("cache_dir", "must be the path of a folder.")
        return cls(parallel, limit, None if cache_dir is None else open_cache_folder(cache_dir))

    def apply(self, decoder: Decoder, bundles: list[Bundle], key: ProfileKey) -> None:
        """Set up the pools of a model and of any draft model. Each gets room for as many conversations."""
        caches = (pool.new_cache() for pool in decoder.pools)
        sizes = [
            cache.bytes_for(_TYPICAL_TOKENS) + _TYPICAL_CHECKPOINTS * cache.checkpoint_bytes(_TYPICAL_TOKENS)
            for cache in caches
        ]
        for pool, size in zip(decoder.pools, sizes, strict=True):
            pool.limit = self.limit * size // max(sum(sizes), 1)
        if self.folder and bundles[0].manifest.diffusion:
            logger.warning("A diffusion model's prefixes are not stored, so cache-dir has no effect.")
        elif self.folder:
            for pool, bundle in zip(decoder.pools, bundles, strict=True):
                # The manifest has the weights' hash and the architecture. The key has the device and its kernels.
                identity = (bundle.folder / MANIFEST).read_bytes() + repr(replace(key, threads=0)).encode()
                pool.store = PrefixStore(self.folder, identity)
