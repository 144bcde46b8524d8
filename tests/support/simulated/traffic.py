"""Counts the loads, stores and tensor core instructions of each launch on the simulated GPU, through counter.h.

No cache is modelled. Instead, counts of distinct 32-byte sectors stand for the traffic at two levels:
- For video memory they are counted per launch, as if L2 kept everything within a launch and nothing between launches.
- For L2 they are counted per thread block, as if L1 kept everything within a thread block and nothing between them.
"""

import ctypes
from contextlib import contextmanager
from dataclasses import astuple, dataclass

import numpy as np

SECTOR_BYTES = 32
WHOLE_SECTOR = 2**SECTOR_BYTES - 1  # as a mask

# The structures of counter.h.
_USE = np.dtype([(name, np.uint32) for name in ("bytes", "mask", "blocks", "last_block")])
_SECTOR = np.dtype([("address", np.uint64), ("loads", _USE), ("stores", _USE)])


@dataclass(frozen=True)
class Totals:
    """Launches, bytes in whole sectors, and warp-wide tensor-core instructions."""

    launches: int = 0
    memory_read: int = 0
    memory_written: int = 0
    l2_read: int = 0
    l2_written: int = 0
    fp16_instructions: int = 0
    int8_instructions: int = 0

    def __add__(self, other):
        return Totals(*(own + others for own, others in zip(astuple(self), astuple(other), strict=True)))


@dataclass(frozen=True)
class Traffic:
    """The accesses and instructions of one launch."""

    kernel: str
    sectors: np.ndarray  # a record of each sector that it touched
    fp16_instructions: int
    int8_instructions: int

    def loads(self, address, size):
        """Return the `bytes`, `mask` and `blocks` of the loads from each sector of this range, in order."""
        return self._uses("loads", address, size)

    def stores(self, address, size):
        return self._uses("stores", address, size)

    def _uses(self, kind, address, size):
        assert address % SECTOR_BYTES == 0
        uses, addresses = np.zeros(-(-size // SECTOR_BYTES), _USE), self.sectors["address"]
        inside = self.sectors[(address <= addresses) & (addresses < address + size)]
        uses[(inside["address"] - address) // SECTOR_BYTES] = inside[kind]
        return uses

    def totals(self):
        blocks = [self.sectors[kind]["blocks"] for kind in ("loads", "stores")]
        sizes = [SECTOR_BYTES * int(add_up(each)) for add_up in (np.count_nonzero, np.sum) for each in blocks]
        return Totals(1, *sizes, self.fp16_instructions, self.int8_instructions)


@contextmanager
def counting(driver):
    """Yield a list that receives the Traffic of each launch within the block. `Machine.counts` must be set."""
    launches = []

    @contextmanager
    def record(library, kernel, allocations):
        # Pages of zeros take no memory until they are written, so it is cheap to have room for every sector.
        record_numbers = {each: np.zeros(len(each.data) // SECTOR_BYTES + 2, np.uint32) for each in allocations}
        table = np.array(
            [(each.address, len(each.data), at.ctypes.data) for each, at in record_numbers.items()], np.uint64
        )
        sectors = np.zeros(sum(map(len, record_numbers.values())), _SECTOR)
        counter = (ctypes.c_uint64 * 4).in_dll(library, "shim_counter")
        instructions = (ctypes.c_uint64 * 2).in_dll(library, "shim_tensor_instructions")
        counter[:], instructions[:] = (table.ctypes.data, len(table), sectors.ctypes.data, 0), (0, 0)
        try:
            yield
            launches.append(Traffic(kernel, sectors[: counter[3]], *instructions))
        finally:
            counter[:] = 0, 0, 0, 0

    before, driver.around_launch = driver.around_launch, record
    try:
        yield launches
    finally:
        driver.around_launch = before
