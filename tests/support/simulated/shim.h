// Replaces kernels/ptx.cuh on the host, with a plain C++ emulation of each instruction and of CUDA's built-in
// functions.
//
// For a warp-wide instruction, each lane stores its operands and stops. When all lanes have stopped, one function
// computes all their results. An asynchronous copy fills its destination with NaNs at once, and delivers the data only
// when it is waited for, so a missing wait gives wrong numbers.
#pragma once
#include <math.h>
#include <string.h>

#include "fibres.h"

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(...)

struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };

static int min(int a, int b) { return a < b ? a : b; }
static int max(int a, int b) { return a > b ? a : b; }
static int __clz(unsigned bits) { return bits ? __builtin_clz(bits) : 32; }
static int __ffs(unsigned bits) { return __builtin_ffs(bits); }
static unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    unsigned result = 0;
    for (int at = 0; at < 4; ++at) result |= ((uint64_t(high) << 32 | low) >> 8 * (selector >> 4 * at & 7) & 255) << 8 * at;
    return result;
}
static int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
static float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
static int atomicAdd(int* address, int value) { return (*address += value) - value; }
SHIM_INLINE void __syncthreads() { shim::stop(shim::at_barrier); }

namespace shim {

SHIM_INLINE float half_of(unsigned pair, int which) { return __builtin_bit_cast(_Float16, static_cast<uint16_t>(pair >> 16 * which)); }

SHIM_INLINE unsigned lane() { return threadIdx.x % 32; }

using Words = int __attribute__((vector_size(32)));
using Floats = float __attribute__((vector_size(32)));

// The operands of a warp's mma, as words of consecutive k, and their product. Lane 4g + t holds words t and t + 4 of
// rows g and g + 8 of a and of column g of b, and columns 2t and 2t + 1 of rows g and g + 8 of the product.
alignas(64) static unsigned a_words[4][32];  // [register][lane]
alignas(64) static unsigned b_words[2][4][8];  // [register][t][g]
// The result is [rows from 0 or 8][8g + column]. A float holds a sum of 32 int8 products exactly.
alignas(64) static float product[2][64];

SHIM_INLINE void put_a(int index, unsigned word) { a_words[index][lane()] = word; }
SHIM_INLINE void put_b(int index, unsigned word) { b_words[index][lane() % 4][lane() / 4] = word; }
SHIM_INLINE float result(int index) { return product[index / 2][2 * lane() + index % 2]; }

// Extracts element `which` from each of eight words of fp16 or int8 elements. The bits of an fp16 number are shifted to
// their places in a float, and a factor then corrects the exponent's bias, which works for subnormal numbers too.
template <int PER_WORD>
SHIM_INLINE Floats numbers_of(const unsigned* from, int which) {
    const Words words = *reinterpret_cast<const Words*>(from);
    if (PER_WORD == 4) return __builtin_convertvector(words << (24 - 8 * which) >> 24, Floats);
    const Words bits = words << (16 - 16 * which) >> 3 & static_cast<int>(0x8FFFE000);
    return (bits & 0x0F800000) == 0x0F800000 ? reinterpret_cast<Floats>(bits | 0x7F800000) : reinterpret_cast<Floats>(bits) * 0x1p112f;
}

extern "C" {
uint64_t shim_tensor_instructions[2];  // counts of warp-wide instructions in fp16 and in int8, for traffic.py
}

// Computes a x b, where a has HALVES times eight rows, and both operands have STEPS times four words along k.
template <int HALVES, int STEPS, int PER_WORD>
__attribute__((no_sanitize("kernel-address", "alignment", "bounds"))) void multiply() {
    ++shim_tensor_instructions[PER_WORD == 4];
    for (int half = 0; half < HALVES; ++half) {
        Floats sums[8] = {};
        for (int step = 0; step < STEPS; ++step) {
#pragma GCC unroll 4
            for (int which = 0; which < PER_WORD; ++which) {
                alignas(32) float a[32];
                for (int at = 0; at < 32; at += 8) *reinterpret_cast<Floats*>(a + at) = numbers_of<PER_WORD>(a_words[2 * step + half] + at, which);
                asm volatile("" : "+m"(a));  // broadcasts from memory are cheaper than shuffles
                for (int t = 0; t < 4; ++t) {
                    const Floats b = numbers_of<PER_WORD>(b_words[step][t], which);
#pragma GCC unroll 8
                    for (int g = 0; g < 8; ++g) sums[g] += a[4 * g + t] * b;
                }
            }
        }
        memcpy(product[half], sums, sizeof sums);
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

static Copies copies[MAX_THREADS];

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

SHIM_INLINE unsigned from_lane_of_four(unsigned value, int source) {
    memcpy(shim::offered + shim::lane(), &value, sizeof value);
    shim::stop(shim::exchange);
    return __builtin_bit_cast(unsigned, shim::exchanged[shim::lane() / 4 * 4 + source]);
}

static uint4 load_streaming(const uint4* global) { return *global; }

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
    shim::put_a(0, a[0]), shim::put_a(1, a[1]), shim::put_a(2, a[2]), shim::put_a(3, a[3]);
    shim::put_b(0, b0), shim::put_b(1, b1);
    shim::stop(shim::multiply<2, 2, 2>);
    for (int index = 0; index < 4; ++index) c[index] += shim::result(index);
}

SHIM_INLINE void mma_m16n8k8_f16(float (&c)[4], unsigned a0, unsigned a1, unsigned b0) {
    shim::put_a(0, a0), shim::put_a(1, a1), shim::put_b(0, b0);
    shim::stop(shim::multiply<2, 1, 2>);
    for (int index = 0; index < 4; ++index) c[index] += shim::result(index);
}

SHIM_INLINE void mma_m16n8k32_s8(int (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    shim::put_a(0, a[0]), shim::put_a(1, a[1]), shim::put_a(2, a[2]), shim::put_a(3, a[3]);
    shim::put_b(0, b0), shim::put_b(1, b1);
    shim::stop(shim::multiply<2, 2, 4>);
    for (int index = 0; index < 4; ++index) c[index] += static_cast<int>(shim::result(index));
}

SHIM_INLINE void mma_m8n8k16_s8(int& c0, int& c1, unsigned a0, unsigned b0) {
    shim::put_a(0, a0), shim::put_b(0, b0);
    shim::stop(shim::multiply<1, 1, 4>);
    c0 += static_cast<int>(shim::result(0)), c1 += static_cast<int>(shim::result(1));
}
