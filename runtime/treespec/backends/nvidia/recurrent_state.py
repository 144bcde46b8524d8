"""The recurrent states and logs in the regions of video memory: replaying a commit, and copying them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from treespec.backends.nvidia.state_layout import LayerArrays, StateLayout
from treespec.backends.nvidia.transfer import Transfer
from treespec.utils.arrays import Floats
from treespec_trt.deltanet import DeltaNetSizes
from treespec_trt.driver import Device, enqueue_all
from treespec_trt.replay import PATH_WORDS, Layers, Replay, ReplayAddresses, write_path


class HostState(NamedTuple):
    """A recurrent state in host memory. By default it is that of an empty text."""

    numbers: Floats | None = None  # as `KVCache.read_state` gives them, or None for zeros
    logs: Sequence[Floats] = ()  # the rows in use, if there are any. For each log, it has [layers, rows, width]

    @property
    def log_bytes(self) -> int:
        return sum(log.nbytes for log in self.logs)


class RecurrentStates:
    """Works on the state of any region, which is named by its offset."""

    def __init__(self, device: Device, layout: StateLayout, address: int, transfer: Transfer) -> None:
        """Take over the first region's state, which is at `address`."""
        self._device, self._layout, self._address, self._transfer = device, layout, address, transfer
        self.state_bytes = 4 * sum(arrays.layers * arrays.numbers for arrays in layout.state.values())
        linear = layout.linear
        sizes = DeltaNetSizes(**vars(linear.spec)) if linear else None
        self._replay = Replay(device, sizes, linear.count if linear else 0, layout.hidden)
        # For a replay outside a forward pass.
        self._host_path, self._path = device.allocate_pinned([PATH_WORDS], np.int32), device.allocate(4 * PATH_WORDS)

    def enqueue_replay(self, paths: int, spans: int = 0, sequences: int = 1, region: int = 0) -> None:
        """Start replaying each sequence's path, in the region that its span names or else in `region`."""
        found = {
            name: Layers(self._address + region + arrays.offset, arrays.pitch)
            for name, arrays in (self._layout.state | self._layout.logs).items()
        }
        state, conv_state, log, last_hidden, hidden_log = (
            found.get(name, Layers(0, 0)) for name in ("state", "conv_state", "log", "last_hidden", "hidden_log")
        )
        addresses = ReplayAddresses(state, conv_state, log, last_hidden.address, hidden_log.address)
        enqueue_all(self._replay.launches(addresses, paths, spans, sequences), self._device.stream)

    def upload_path(self, path: Sequence[int]) -> int:
        """Start uploading one path for `enqueue_replay`, and return its address."""
        self._device.synchronize()  # the last upload may still read the pinned memory
        write_path(self._host_path, path)
        self._device.upload(self._path, self._host_path)
        return self._path

    def zero_hidden_log(self, region: int) -> None:
        if log := self._layout.logs.get("hidden_log"):
            self._device.zero(self._address + region + log.offset, log.pitch)

    def copy(self, region: int, source_region: int, log_rows: int) -> None:
        """Start copying a state, and the first rows of its logs, on the device."""
        pieces = [(0, self._layout.state_size)]
        for log in self._layout.logs.values() if log_rows else ():
            pieces += [(log.offset + layer * log.pitch, 4 * log_rows * log.shape[-1]) for layer in range(log.layers)]
        for offset, size in pieces:
            self._device.copy(self._address + region + offset, self._address + source_region + offset, size)

    def download(self, region: int, log_rows: int) -> HostState:
        logs = [np.empty((log.layers, log_rows, log.shape[-1]), np.float32) for log in self._layout.logs.values()]
        host = HostState(np.empty(self.state_bytes // 4, np.float32), logs if log_rows else ())
        for arrays, values in self._pair_up(host):
            self._transfer.download(values, self._address + region + arrays.offset, arrays.pitch)
        return host

    def upload(self, region: int, host: HostState) -> None:
        if host.numbers is None:
            self._device.zero(self._address + region, self._layout.state_size)
        for arrays, values in self._pair_up(host):
            self._transfer.upload(self._address + region + arrays.offset, arrays.pitch, values)

    def _pair_up(self, host: HostState) -> Iterator[tuple[LayerArrays, Floats]]:
        """Yield each of the host's arrays as a view with a row for each layer, after its place on the device."""
        if (rest := host.numbers) is not None:
            for arrays in self._layout.state.values():
                values, rest = np.split(rest, [arrays.layers * arrays.numbers])
                yield arrays, values.reshape(arrays.layers, -1)
        yield from zip(self._layout.logs.values(), host.logs, strict=False)
