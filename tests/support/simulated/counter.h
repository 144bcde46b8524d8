// Records a launch's loads and stores of global memory, sector by sector. traffic.py reads the records.
//
// Only the counting build includes this file. That build is compiled with -fsanitize=kernel-address, which makes g++
// call one of the __asan functions below before every access through a pointer, in the kernels and in shim.h alike.
#pragma once
#include "fibres.h"

#define SHIM_UNCOUNTED __attribute__((no_sanitize("kernel-address", "alignment", "bounds")))

namespace shim {

constexpr uintptr_t SECTOR_BYTES = 32;  // the smallest unit that a GPU moves between video memory, L2 and L1

struct Use {
    uint32_t bytes;       // the total, so a byte that is used twice counts twice
    uint32_t mask;        // a bit for each byte of the sector that was used
    uint32_t blocks;      // the number of thread blocks that used the sector
    uint32_t last_block;  // the latest of those, counting from 1
};

struct Sector {
    uintptr_t address;
    Use loads, stores;
};

struct Allocation {
    uintptr_t address, size;
    uint32_t* record_numbers;  // for each sector: the number of its record, from 1, or 0 if it has none yet
};

// traffic.py fills this in before a launch, with room for a record of every sector of the allocations.
struct Counter {
    const Allocation* allocations;
    uintptr_t allocation_count;
    Sector* sectors;
    uintptr_t sector_count;
};

extern "C" {
Counter shim_counter;
}

SHIM_UNCOUNTED __attribute__((noinline)) static void count_within(const Allocation& allocation, uintptr_t address, uintptr_t end, bool is_store) {
    const uint32_t block = 1 + blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
    while (address < end) {
        const uintptr_t offset = address % SECTOR_BYTES, room = SECTOR_BYTES - offset;
        const uintptr_t size = end - address < room ? end - address : room;
        uint32_t& record_number = allocation.record_numbers[(address - allocation.address) / SECTOR_BYTES];
        if (!record_number) record_number = ++shim_counter.sector_count;
        Sector& sector = shim_counter.sectors[record_number - 1];
        Use& use = is_store ? sector.stores : sector.loads;
        sector.address = address - offset;
        use.bytes += size, use.mask |= ((1ull << size) - 1) << offset;
        use.blocks += use.last_block != block, use.last_block = block;  // blocks run one after another
        address += size;
    }
}

// The linker's bounds of this library's static variables, which stand for registers and shared memory.
extern "C" __attribute__((visibility("hidden"))) char __bss_start[], _end[];

SHIM_UNCOUNTED __attribute__((always_inline)) inline void count(uintptr_t address, uintptr_t size, bool is_store) {
    if (uintptr_t(__bss_start) <= address && address < uintptr_t(_end)) return;  // the commonest case, so it comes first
    for (uintptr_t index = 0; index < shim_counter.allocation_count; ++index) {
        const Allocation& allocation = shim_counter.allocations[index];
        if (address - allocation.address < allocation.size) return count_within(allocation, address, address + size, is_store);
    }
}

}  // namespace shim

#define SHIM_CALLBACK extern "C" SHIM_UNCOUNTED __attribute__((visibility("hidden"))) void
#define SHIM_CALLBACKS(size)                                                                            \
    SHIM_CALLBACK __asan_load##size##_noabort(void* at) { shim::count(uintptr_t(at), size, false); } \
    SHIM_CALLBACK __asan_store##size##_noabort(void* at) { shim::count(uintptr_t(at), size, true); }

SHIM_CALLBACKS(1) SHIM_CALLBACKS(2) SHIM_CALLBACKS(4) SHIM_CALLBACKS(8) SHIM_CALLBACKS(16)
SHIM_CALLBACK __asan_loadN_noabort(void* at, long size) { shim::count(uintptr_t(at), size, false); }
SHIM_CALLBACK __asan_storeN_noabort(void* at, long size) { shim::count(uintptr_t(at), size, true); }
SHIM_CALLBACK __asan_handle_no_return() {}
