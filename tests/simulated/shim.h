// Takes the place of kernels/ptx.cuh on the host, with a plain twin of each instruction and of CUDA's own functions.
//
// For an instruction of a whole warp, each lane leaves its operands and stops. Once all have, one function works out
// all the results. An asynchronous copy poisons its destination at once, and lands only when it is waited for.
#pragma once
#include <math.h>
#include <string.h>

#include "fibres.h"

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(...)
#define SHIM_INLINE __attribute__((always_inline)) inline

struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };

static int min(int a, int b) { return a < b ? a : b; }
static int max(int a, int b) { return a > b ? a : b; }
static int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
static float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
static int atomicAdd(int* address, int value) { return (*address += value) - value; }
SHIM_INLINE void __syncthreads() { shim::stop(shim::at_barrier); }

namespace shim {

static float half_of(unsigned pair, int which) { return __builtin_bit_cast(_Float16, static_cast<uint16_t>(pair >> 16 * which)); }
static float byte_of(unsigned word, int which) { return static_cast<int>(word << (24 - 8 * which)) >> 24; }

static unsigned lane() { return threadIdx.x % 32; }

// The operands of a warp's mma, as words of consecutive k, and their product.
alignas(64) static unsigned a_words[16][8], b_words[8][8];  // [row][word], [word][column]
alignas(64) static float product[16][8];  // a float holds any sum of 32 int8 products exactly

// Lane 4g + t holds words t and t + 4 of rows g and g + 8 of a, and of column g of b.
SHIM_INLINE void leave_a(int index, unsigned word) { a_words[lane() / 4 + index % 2 * 8][lane() % 4 + index / 2 * 4] = word; }
SHIM_INLINE void leave_b(int index, unsigned word) { b_words[lane() % 4 + index * 4][lane() / 4] = word; }
SHIM_INLINE float result(int index) { return product[lane() / 4 + index / 2 * 8][lane() % 4 * 2 + index % 2]; }

template <int M, int WORDS, int PER_WORD>
__attribute__((optimize("O3", "fp-contract=fast"), no_sanitize("alignment", "bounds"))) void multiply() {
    using Row = float __attribute__((vector_size(32)));
    constexpr auto number = PER_WORD == 2 ? half_of : byte_of;
    alignas(32) float a[PER_WORD][M * 8], b[PER_WORD][WORDS * 8];
    for (int which = 0; which < PER_WORD; ++which) {
        for (int at = 0; at < M * 8; ++at) a[which][at] = number((&a_words[0][0])[at], which);
        for (int at = 0; at < WORDS * 8; ++at) b[which][at] = number((&b_words[0][0])[at], which);
    }
    for (int first = 0; first < M; first += 8) {
        Row sums[8] = {};
        for (int word = 0; word < WORDS; ++word) {
            for (int which = 0; which < PER_WORD; ++which) {
                for (int row = 0; row < 8; ++row) sums[row] += a[which][(first + row) * 8 + word] * reinterpret_cast<Row*>(b[which])[word];
            }
        }
        memcpy(product[first], sums, sizeof sums);
    }
}

static const uint4* matrix_rows[32];
static uint16_t matrices[4][8][8];

static void load_matrices() {
    for (int row = 0; row < 32; ++row) {
        const uint4 data = *matrix_rows[row];
        memcpy(matrices[row / 8][row % 8], &data, 16);
    }
}

static float offered[32], exchanged[32];

static void exchange() { memcpy(exchanged, offered, sizeof offered); }

struct Copies {
    struct { uint4* to; uint4 data; } pending[64];
    int count;
};

static Copies copies[MOST_THREADS];

}  // namespace shim

static unsigned pack_halves(float low, float high) {
    const auto bits = [](float value) -> unsigned { return __builtin_bit_cast(uint16_t, static_cast<_Float16>(value)); };
    return bits(low) | bits(high) << 16;
}

SHIM_INLINE float2 unpack_halves(unsigned pair) { return {shim::half_of(pair, 0), shim::half_of(pair, 1)}; }

static float power_of_two(float exponent) { return exponent < -126 ? 0 : exp2f(exponent); }

SHIM_INLINE float from_lane_xor(float value, int lane_bits) {
    shim::offered[shim::lane()] = value;
    shim::stop(shim::exchange);
    return shim::exchanged[shim::lane() ^ lane_bits];
}

SHIM_INLINE uint4 load_streaming(const uint4* global) { return *global; }

static void cp_async(uint4* shared, const uint4* global, bool wanted) {
    shim::Copies& own = shim::copies[threadIdx.x];
    own.pending[own.count++] = {shared, wanted ? *global : uint4{}};
    *shared = {~0u, ~0u, ~0u, ~0u};
    ++shim::copies_in_flight;
}

static void cp_async_wait_all() {
    for (shim::Copies& own = shim::copies[threadIdx.x]; own.count; --shim::copies_in_flight) {
        const auto& copy = own.pending[--own.count];
        *copy.to = copy.data;
    }
}

SHIM_INLINE void load_matrices(unsigned (&pairs)[4], const uint4* row) {
    shim::matrix_rows[shim::lane()] = row;
    shim::stop(shim::load_matrices);
    const int g = shim::lane() / 4, t = shim::lane() % 4;
    for (int index = 0; index < 4; ++index) pairs[index] = shim::matrices[index][g][2 * t] | shim::matrices[index][g][2 * t + 1] << 16;
}

SHIM_INLINE void load_transposed_matrices(unsigned (&pairs)[4], const uint4* row) {
    shim::matrix_rows[shim::lane()] = row;
    shim::stop(shim::load_matrices);
    const int g = shim::lane() / 4, t = shim::lane() % 4;
    for (int index = 0; index < 4; ++index) pairs[index] = shim::matrices[index][2 * t][g] | shim::matrices[index][2 * t + 1][g] << 16;
}

SHIM_INLINE void mma_m16n8k16_f16(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    shim::leave_a(0, a[0]), shim::leave_a(1, a[1]), shim::leave_a(2, a[2]), shim::leave_a(3, a[3]);
    shim::leave_b(0, b0), shim::leave_b(1, b1);
    shim::stop(shim::multiply<16, 8, 2>);
    for (int index = 0; index < 4; ++index) c[index] += shim::result(index);
}

SHIM_INLINE void mma_m16n8k8_f16(float (&c)[4], unsigned a0, unsigned a1, unsigned b0) {
    shim::leave_a(0, a0), shim::leave_a(1, a1), shim::leave_b(0, b0);
    shim::stop(shim::multiply<16, 4, 2>);
    for (int index = 0; index < 4; ++index) c[index] += shim::result(index);
}

SHIM_INLINE void mma_m16n8k32_s8(int (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    shim::leave_a(0, a[0]), shim::leave_a(1, a[1]), shim::leave_a(2, a[2]), shim::leave_a(3, a[3]);
    shim::leave_b(0, b0), shim::leave_b(1, b1);
    shim::stop(shim::multiply<16, 8, 4>);
    for (int index = 0; index < 4; ++index) c[index] += static_cast<int>(shim::result(index));
}

SHIM_INLINE void mma_m8n8k16_s8(int& c0, int& c1, unsigned a0, unsigned b0) {
    shim::leave_a(0, a0), shim::leave_b(0, b0);
    shim::stop(shim::multiply<8, 4, 4>);
    c0 += static_cast<int>(shim::result(0)), c1 += static_cast<int>(shim::result(1));
}
