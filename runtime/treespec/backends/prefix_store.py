"""Keeping KV caches on disk, so that a prefix outlives its process. docs/conversations.md gives the format.

A text is stored in blocks, a file for each, and a file is named by a hash of the model and of all the tokens up to its
end. So texts share the files of their common prefix, and nothing but that very text can find a file. A checksum covers
the name and the content, and a file that fails it is removed. Any number of processes may share a folder.

A hybrid model's blocks are useless without its recurrent state. So each of its checkpoints has a file too, with the
state and the last block up to there, and a text is restored only as far as such a file.

If the cache has a ring, a block's slots in the ring have a file of their own. A text can be restored to wherever the
window before has those files, so they are written only near the points to which a prompt is likely to return.
"""

import hashlib
import io
import logging
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treespec.backends.checkpoints import Priority
from treespec.backends.kv_cache import SLOT_BLOCK, KVCache, window_blocks
from treespec.core.tree import shared_length
from treespec.errors import TreespecError
from treespec.utils.files import error_class_for

FORMAT_VERSION = 1  # it must also rise if a release changes the keys and values that a bundle computes
MAX_BYTES = 10 << 30  # for all models in the folder together
MIN_FREE_BYTES = 1 << 30  # what is left of the disk for others

# The suffixes of a block of all layers, of the layers that have no ring, and of those that have one.
_WHOLE, _BESIDE_RING, _IN_RING = ".kv", ".full.kv", ".ring.kv"

_MAGIC = f"treespec-kv {FORMAT_VERSION}\n".encode()
_CHECKSUM_BYTES = 32
_MAX_HEADER_BYTES = 4096  # all of a file but the keys and values
_TICK_NS = 100  # the finest step of a file's time on NTFS
_KEPT_SHARE = 0.9  # of the limit, after evicting. The margin saves listing the folder for every block

logger = logging.getLogger(__name__)


def open_cache_folder(cache_dir: str | os.PathLike[str]) -> Path:
    """Return the folder within `cache_dir` that holds this format's files, and which only this user can enter."""
    folder = Path(os.path.expanduser(cache_dir)).absolute() / f"treespec-kv-{FORMAT_VERSION}"  # noqa: PTH111
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if sys.platform != "win32":
            if folder.stat().st_uid != os.geteuid():
                raise TreespecError(f"{folder} belongs to another user, who could change it. Choose another cache-dir.")
            folder.chmod(0o700)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise error_class_for(error)(f"Cannot use {folder}: {error.strerror}. Choose another cache-dir.") from None
    except ValueError as error:
        raise TreespecError(f"Cannot use {str(folder)!r}: {error}. Choose another cache-dir.") from None
    return folder


class PrefixStore:
    """One model's blocks. Its methods do not fail for the disk's sake: a block that is missing is computed again."""

    def __init__(self, root: Path, identity: bytes) -> None:
        """`root` is from `open_cache_folder`. `identity` must cover all that the keys and values depend on."""
        self._seed = hashlib.sha256(_MAGIC + identity)
        self._root, self._folder = root, root / self._seed.hexdigest()[:16]
        self._room = 0  # the bytes that may be written before the folder is listed again
        self._has_warned = False

    def restore(self, cache: KVCache, prompt: Sequence[int], recomputed: int = 0) -> None:
        """Extend the cache's part of the prompt by the stored blocks that follow it.

        The cache can then be cut to before the prompt's last `recomputed` tokens, which are at most a block.
        """
        if cache.is_recurrent:
            self._restore_checkpoint(cache, prompt[: max(len(prompt) - recomputed, 0)])
        elif cache.ring:
            self._restore_ring(cache, prompt)
        else:
            first = shared_length(cache.tokens, prompt) // SLOT_BLOCK
            for index, path in enumerate(self._paths(prompt)[first:], first):
                if (slots := self._read(path, SLOT_BLOCK * cache.token_bytes)) is None:
                    return
                cache.truncate(start := index * SLOT_BLOCK)
                cache.load_block(list(prompt[start : start + SLOT_BLOCK]), slots)

    def save_new(self, cache: KVCache) -> None:
        """Write the blocks after the last one that is stored, and any that a ring still has."""
        paths = self._block_paths(cache)
        with self._surviving_failure():
            first = next((index + 1 for index in reversed(range(len(paths))) if paths[index].exists()), 0)
            for index in range(first, len(paths)):
                self._write_block(paths[index], cache, (index + 1) * SLOT_BLOCK)
            for end, path in _ring_files(cache, paths):
                if end - SLOT_BLOCK >= cache.ring_start and not path.exists():
                    self._write_ring_block(path, cache, end)

    def save(self, cache: KVCache) -> None:
        """Write all blocks and pinned checkpoints that are missing, and mark the others as used.

        A file is useless without the blocks before it, so they get later times and are evicted after it.
        """
        now_ns, paths = time.time_ns(), self._block_paths(cache)
        files: list[tuple[int, Path, Callable[[Path, KVCache, int], None]]]
        files = [(index * SLOT_BLOCK, path, self._write_block) for index, path in enumerate(paths, 1)]
        files += [(end, path, self._write_ring_block) for end, path in _ring_files(cache, paths)]
        for end in cache.checkpoints.lengths(Priority.SHARED) if cache.is_recurrent else ():
            files.append((end, self._checkpoint_path(cache.tokens[:end]), self._write_checkpoint))
        with self._surviving_failure():
            for index, (end, path, write) in enumerate(sorted(files, key=lambda file: file[0])):
                if not path.exists():
                    write(path, cache, end)
                with suppress(FileNotFoundError):  # another process has just evicted it, or the ring had lost it
                    os.utime(path, ns=(now_ns - index * _TICK_NS,) * 2)

    def clear(self) -> None:
        """Remove all of this model's blocks."""
        shutil.rmtree(self._folder, ignore_errors=True)

    def _block_paths(self, cache: KVCache) -> list[Path]:
        """Return the files of the blocks that could be restored. A hybrid model's end at its last pinned checkpoint."""
        tokens = cache.tokens[: max(cache.checkpoints.pins, default=0)] if cache.is_recurrent else cache.tokens
        return self._paths(tokens, _BESIDE_RING if cache.ring else _WHOLE)

    def _paths(self, tokens: Sequence[int], suffix: str = _WHOLE) -> list[Path]:
        """Return the file of each whole block of a text."""
        running, paths = self._seed.copy(), []
        for block in np.array(tokens[: len(tokens) // SLOT_BLOCK * SLOT_BLOCK], "<i4").reshape(-1, SLOT_BLOCK):
            running.update(block)
            paths.append(self._folder / (running.hexdigest() + suffix))
        return paths

    def _checkpoint_path(self, tokens: Sequence[int] | NDArray[Any]) -> Path:
        """Return the file of the checkpoint after a text. Its name has the length, so that a prompt can look for it."""
        key = self._seed.copy()
        key.update(np.array(tokens, "<i4").tobytes())
        return self._folder / f"{len(tokens)}-{key.hexdigest()}.kv"

    def _restore_ring(self, cache: KVCache, prompt: Sequence[int]) -> None:
        """Extend a cache that has a ring to the last block that is stored together with the window before it."""
        assert cache.ring
        first = (length := cache.restorable(shared_length(cache.tokens, prompt))) // SLOT_BLOCK
        paths = self._paths(prompt, _BESIDE_RING)
        reach = window_blocks(cache.ring)  # which covers the window before any point in the last block
        stop, usable_from = first, first  # the blocks from `usable_from` on have their ring's file
        for index, path in enumerate(takewhile(Path.exists, paths[first:]), first):
            if not _ring_path(path).exists():
                usable_from = index + 1
            elif usable_from == first or index + 1 - usable_from >= reach:
                stop = index + 1
        if stop > first:
            cache.truncate(length)
        for index, path in enumerate(paths[first:stop], first):
            slots, in_ring = self._read(path, SLOT_BLOCK * cache.token_bytes), None
            if is_needed := index >= stop - reach:
                in_ring = self._read(_ring_path(path), SLOT_BLOCK * cache.ring.token_bytes)
            if slots is None or (is_needed and not in_ring):
                cache.truncate(len(cache.tokens))  # as far back as it has a window
                return
            cache.load_block(list(prompt[index * SLOT_BLOCK : (index + 1) * SLOT_BLOCK]), slots, *in_ring or ())

    def _restore_checkpoint(self, cache: KVCache, prompt: Sequence[int]) -> None:
        """Extend a hybrid model's cache, which holds a prefix of the prompt, to the last checkpoint that is whole."""
        ids, paths, block_bytes = np.array(prompt, "<i4"), self._paths(prompt), SLOT_BLOCK * cache.token_bytes
        for length in sorted(self._checkpoint_lengths(), reverse=True):
            if not (
                len(cache.tokens) < length <= len(prompt) and (path := self._checkpoint_path(ids[:length])).exists()
            ):
                continue
            blocks = paths[len(cache.tokens) // SLOT_BLOCK : (length - 1) // SLOT_BLOCK]
            if all(map(Path.exists, blocks)) and (arrays := self._read(path, block_bytes + cache.state_bytes)):
                state, *last_block = arrays
                slots = chain((self._read(block, block_bytes) or [] for block in blocks), [last_block])
                if cache.load_checkpoint(list(prompt[:length]), takewhile(len, slots), state):
                    return

    def _checkpoint_lengths(self) -> set[int]:
        """Return the lengths of all texts that have a checkpoint."""
        with suppress(OSError):
            starts = {name.partition("-")[0] for name in os.listdir(self._folder)}  # noqa: PTH208 (there are thousands)
            return {int(start) for start in starts if start.isdecimal()}
        return set()

    def _read(self, path: Path, slot_bytes: int) -> list[NDArray[Any]] | None:
        try:
            with path.open("rb") as file:
                header, body = file.read(len(_MAGIC) + _CHECKSUM_BYTES), file.read(slot_bytes + _MAX_HEADER_BYTES)
            if header != _header_for(path, body):
                path.unlink()
                return None
        except OSError:
            return None
        stream, arrays = io.BytesIO(body), []
        while stream.tell() < len(body):
            arrays.append(np.load(stream, allow_pickle=False))
        return arrays

    def _write_block(self, path: Path, cache: KVCache, end: int, *first: NDArray[Any]) -> None:
        """Write the last block of the first `end` tokens, which need not be whole, after any `first` arrays."""
        self._make_room(SLOT_BLOCK * cache.token_bytes + sum(array.nbytes for array in first) + _MAX_HEADER_BYTES)
        self._write(path, [*first, *cache.read_slots((end - 1) // SLOT_BLOCK * SLOT_BLOCK, end)])

    def _write_checkpoint(self, path: Path, cache: KVCache, end: int) -> None:
        self._write_block(path, cache, end, cache.checkpoints.states[end])

    def _write_ring_block(self, path: Path, cache: KVCache, end: int) -> None:
        """Write the ring's slots of the block that ends here, unless it has lost them."""
        if cache.ring and end - SLOT_BLOCK >= cache.ring_start:
            self._make_room(SLOT_BLOCK * cache.ring.token_bytes + _MAX_HEADER_BYTES)
            self._write(path, [cache.read_ring(end - SLOT_BLOCK, end)])

    def _write(self, path: Path, arrays: list[NDArray[Any]]) -> None:
        """Write a file, which gets its name once it is complete. The checksum makes waiting for the disk needless."""
        body = io.BytesIO()
        for array in arrays:
            np.save(body, array, allow_pickle=False)
        for folder in (self._root, self._folder):  # the user may have removed them meanwhile
            folder.mkdir(0o700, parents=True, exist_ok=True)
        descriptor, unfinished = tempfile.mkstemp(".partial", dir=self._folder)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.writelines([_header_for(path, body.getbuffer()), body.getbuffer()])
            Path(unfinished).replace(path)
        finally:
            Path(unfinished).unlink(missing_ok=True)

    def _make_room(self, size: int) -> None:
        """Evict the least recently used files of any model, if a file of this size would pass the limits."""
        if self._room < size:
            files = sorted(_list_files(self._root), reverse=True)
            total = sum(each for _, each, _ in files)
            limit = min(MAX_BYTES, total + shutil.disk_usage(self._root.parent).free - MIN_FREE_BYTES)
            if limit < size:
                raise OSError(0, f"Less than {MIN_FREE_BYTES >> 30} GB of the disk is free")
            while files and total + size > _KEPT_SHARE * limit:
                _, freed, path = files.pop()
                path.unlink(missing_ok=True)
                total -= freed
            # Other processes write too, so the folder is listed again well before this one alone could fill it.
            self._room = min(limit - total, int((1 - _KEPT_SHARE) * limit))
        self._room -= size

    @contextmanager
    def _surviving_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, TreespecError, MemoryError) as error:
            if not self._has_warned:
                reason = str(getattr(error, "strerror", None) or error).rstrip(".") or "Memory is short"
                logger.warning("Cannot save a prefix in %s, which only costs speed. %s.", self._root, reason)
            self._has_warned = True


def _ring_path(block: Path) -> Path:
    return block.with_name(block.name.removesuffix(_BESIDE_RING) + _IN_RING)


def _ring_files(cache: KVCache, blocks: list[Path]) -> list[tuple[int, Path]]:
    """Return the end and the ring's file of each block whose slots in the ring are worth storing.

    Those are the text's start as far as one ring holds it, the window before each pin, and all after the last pin.
    """
    if not (ring := cache.ring):
        return []
    pins = sorted(pin // SLOT_BLOCK for pin in cache.checkpoints.pins) or [0]
    wanted = {*range(ring.slots // SLOT_BLOCK), *range(pins[-1], len(blocks))}
    wanted.update(index for pin in pins for index in range(pin - window_blocks(ring), pin))
    return [((index + 1) * SLOT_BLOCK, _ring_path(path)) for index, path in enumerate(blocks) if index in wanted]


def _header_for(path: Path, body: bytes | memoryview) -> bytes:
    checksum = hashlib.sha256(path.name.encode())
    checksum.update(body)
    return _MAGIC + checksum.digest()


def _list_files(root: Path) -> Iterator[tuple[int, int, Path]]:
    """Yield each block's time of last use, size and path. So too for any half-written file of a killed process."""
    for path in (*root.glob("*/*.kv"), *root.glob("*/*.partial")):
        with suppress(FileNotFoundError):
            status = path.stat()
            yield status.st_mtime_ns, status.st_size, path
