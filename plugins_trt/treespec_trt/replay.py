"""Launches kernels/replay.cu, which commits an accepted path to the recurrent state. Every GPU backend uses it."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from treespec_trt.deltanet import DeltaNetSizes
from treespec_trt.driver import Device, Launch
from treespec_trt.layout import MAX_BATCH_TOKENS, Words

PATH_WORDS = 1 + MAX_BATCH_TOKENS

_NO_LAYERS = DeltaNetSizes(1, 1, 16, 256, 2)  # any sizes will do for a model that keeps only its last hidden state


def write_path(words: Words, path: Sequence[int]) -> None:
    """Write the indices of the uncommitted tokens to commit, root first. An empty path commits nothing."""
    struct.pack_into(f"{1 + len(path)}i", words.data, 0, len(path), *path)


class Layers(NamedTuple):
    """An array that each linear layer has."""

    address: int  # of the first layer's
    stride: int  # the bytes from one layer's to the next, a multiple of 16


class ReplayAddresses(NamedTuple):
    """Where a sequence's state and logs are, before its span's offset is added."""

    state: Layers
    conv_state: Layers
    log: Layers
    last_hidden: int = 0
    hidden_log: int = 0


class Replay:
    """Updates `state`, `conv_state` and `last_hidden` from the logs, which it only reads."""

    def __init__(self, device: Device, sizes: DeltaNetSizes | None, layers: int, hidden: int = 0) -> None:
        """Load the kernel for this many linear layers. `hidden` is the width of `last_hidden`, or 0 without one."""
        sizes = sizes or _NO_LAYERS
        self._kernel = device.kernel("replay.cu", sizes.defines(), "replay", sizes.tile_threads)
        self._grid, self._layers, self._hidden = (sizes.tiles, layers + bool(hidden), 1), layers, hidden

    def launches(self, at: ReplayAddresses, path: int, spans: int = 0, sequences: int = 1) -> list[Launch]:
        """Return the one launch that replays each sequence's path. `path` is int32 [sequences, PATH_WORDS]."""
        arrays = at.state, at.conv_state, at.log
        addresses = [*(each.address for each in arrays), at.last_hidden, at.hidden_log, path, spans]
        numbers = [*(each.stride // 4 for each in arrays), self._layers, self._hidden, sequences]
        return [self._kernel.launch(self._grid, addresses, numbers)]
