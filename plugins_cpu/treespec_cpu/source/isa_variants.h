// The kernels, compiled once for each ISA variant, such as AVX2 or NEON. The library picks a variant at run time.
//
// Each variant is a namespace that defines the few things in which instruction sets differ, and then includes
// kernels.h:
// - LANES is the number of 32-bit lanes in a vector.
// - The matmul keeps TILE_ROWS x TILE_VECTORS vectors of sums in registers, and attention FLOAT_TILE_ROWS x 2. These
//   sizes are chosen to fill the registers.
// - `dot_nibbles` (int4) and `dot_bytes` (int8) add to each lane the dot product of its four weights with four
//   activations, which all lanes share.
// - `look_up_mxfp4` replaces each byte, which holds a nibble, by its entry of MXFP4_VALUES.
// - READS_TWO_PANELS says that a matmul of one or two rows may read two panels side by side.
// - LIMITS_PAIRS says that `dot_bytes` needs the sum of two neighbouring activations to fit int8 too.
// - Weights are stored with an offset, which makes them unsigned. `start_nibbles` and `start_bytes` return
//   the initial sum that cancels this offset, and `finish_nibbles` turns an int4 sum into one int32 for each lane.
#pragma once
#include "jobs.h"

#define UNROLLED _Pragma("unroll")
#define PRAGMA(text) _Pragma(#text)
#define BEGIN_TARGET(features) PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#define VECTORS_OF(count)            \
    constexpr int LANES = count;     \
    using Ints = Vector<int32_t, LANES>; \
    using Floats = Vector<float, LANES>;

template <typename Element, int COUNT>
using Vector = Element __attribute__((ext_vector_type(COUNT)));

// Lets a range-based loop run over a polynomial's coefficients without the C++ standard library.
struct Series {
    float factors[6];
};

// Prefetches data that will be read in order. Memory is fastest when its cache lines are requested in order, well ahead
// of their use, and evenly spread through the arithmetic. The lines go to L2, which can have more requests in flight
// than L1.
struct Prefetcher {
    uintptr_t next;  // an integer rather than a pointer, since it may point past the end of the data
    int step;

    // The caller reads the data `sweeps` times, and calls `advance` once for each 64-byte line in each sweep. Each call
    // moves on by 1 / sweeps of a line, so the prefetches are spread over all the sweeps.
    Prefetcher(const void* first, size_t ahead, int sweeps) : next(uintptr_t(first) + ahead), step(blocks_for(64, sweeps)) {}
    void advance() { __builtin_prefetch(reinterpret_cast<const void*>(next), 0, 2), next += step; }
};

// Prefetches the weights of a matmul that reads so many panels side by side.
template <int PANELS>
struct WeightPrefetcher : Prefetcher {
    // One panel's lines go to L2, and from there to L1. For two, the CPU's own prefetcher fills L2 faster than we can.
    static constexpr int L2_AHEAD = 16384, L1_AHEAD = PANELS == 1 ? 4096 : 1024;

    WeightPrefetcher(const void* first, int sweeps) : Prefetcher(first, L2_AHEAD, sweeps) {}
    void advance() {
        __builtin_prefetch(reinterpret_cast<const void*>(next - (L2_AHEAD - L1_AHEAD)), 0, 3);
        PANELS == 1 ? Prefetcher::advance() : void(next += step);
    }
};

namespace plain {
constexpr char NAME[] = "plain";
constexpr bool READS_TWO_PANELS = false;
constexpr int TILE_VECTORS = 2, TILE_ROWS = 4, FLOAT_TILE_ROWS = 4;
VECTORS_OF(4)
inline bool is_supported() { return true; }
inline Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
inline Ints look_up_mxfp4(Ints nibbles) {
    auto bytes = __builtin_bit_cast(Vector<uint8_t, 16>, nibbles);
    for (int at = 0; at < 16; ++at) bytes[at] = MXFP4_VALUES[bytes[at]];
    return __builtin_bit_cast(Ints, bytes);
}
inline Ints dot_bytes(Ints sums, Ints weights, int32_t activations) {
    for (int shift = 0; shift < 32; shift += 8) sums += (weights >> shift & 255) * int32_t(int8_t(activations >> shift));
    return sums;
}
#include "unsigned_dots.h"
#include "kernels.h"
}  // namespace plain

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>

// The instruction sets that both this CPU and the operating system support.
struct X86 {
    bool avx2 = false, avx_vnni = false, avx512 = false, avx512_vnni = false;

    X86() {
        unsigned a, b, c, d, saved;  // `saved` is XCR0: the registers that the operating system preserves
        const unsigned required = bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C;
        if (!__get_cpuid(1, &a, &b, &c, &d) || (c & required) != required || !__get_cpuid_count(7, 0, &a, &b, &c, &d)) return;
        asm("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
        const unsigned avx512_bits = bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL;
        avx2 = (saved & 6) == 6 && (b & bit_AVX2);
        avx512 = avx2 && (saved & 0xE0) == 0xE0 && (b & avx512_bits) == avx512_bits;
        avx512_vnni = avx512 && (c & bit_AVX512VNNI);
        avx_vnni = avx2 && a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & bit_AVXVNNI);
    }
};

inline __m128i mxfp4_table() { return _mm_load_si128(reinterpret_cast<const __m128i*>(MXFP4_VALUES)); }

namespace avx2 {
constexpr char NAME[] = "avx2";
constexpr bool READS_TWO_PANELS = true;
constexpr int TILE_VECTORS = 2, TILE_ROWS = 5, FLOAT_TILE_ROWS = 6;
VECTORS_OF(8)
inline bool is_supported() { return X86().avx2; }
BEGIN_TARGET("avx2,fma,f16c")
inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Ints look_up_mxfp4(Ints nibbles) { return Ints(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(mxfp4_table()), __m256i(nibbles))); }
// Here a lane holds two 16-bit sums of up to 32 products each. They may wrap around on the way, but their final values
// are within 8 * 127 * 32 of zero, or in MXFP4 12 * 127 * 16, which fits.
inline Ints start_nibbles(const BlockSums& row) { return __builtin_bit_cast(int32_t, row.half_offsets); }
inline Ints dot_nibbles(Ints sums, Ints weights, int32_t activations) {
    sums = Ints(_mm256_add_epi16(__m256i(sums), _mm256_maddubs_epi16(__m256i(weights), _mm256_set1_epi32(activations))));
    asm("" : "+x"(sums));  // stops the compiler from regrouping the additions and running out of registers
    return sums;
}
inline Ints finish_nibbles(Ints sums) { return Ints(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1))); }
// `maddubs` adds two products in 16 bits. With weights of up to 255, that fits if the two activations' sum is within 128
// of zero. Quantizing them so costs about a third of a bit, and saves a quarter of the instructions.
constexpr bool LIMITS_PAIRS = true;
inline Ints start_bytes(const BlockSums& row) { return row.offset; }
inline Ints dot_bytes(Ints sums, Ints weights, int32_t activations) {
    sums += finish_nibbles(Ints(_mm256_maddubs_epi16(__m256i(weights), _mm256_set1_epi32(activations))));
    asm("" : "+x"(sums));
    return sums;
}
#include "kernels.h"
END_TARGET
}  // namespace avx2

namespace avx_vnni {
constexpr char NAME[] = "avx-vnni";
constexpr bool READS_TWO_PANELS = false;
constexpr int TILE_VECTORS = 2, TILE_ROWS = 6, FLOAT_TILE_ROWS = 6;
VECTORS_OF(8)
inline bool is_supported() { return X86().avx_vnni; }
BEGIN_TARGET("avx2,fma,f16c,avxvnni")
inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Ints look_up_mxfp4(Ints nibbles) { return Ints(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(mxfp4_table()), __m256i(nibbles))); }
inline Ints dot_bytes(Ints sums, Ints weights, int32_t activations) {
    return Ints(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(weights), _mm256_set1_epi32(activations)));
}
#include "unsigned_dots.h"
#include "kernels.h"
END_TARGET
}  // namespace avx_vnni

#if __clang_major__ < 22
#define AVX512 "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,evex512"
#else
#define AVX512 "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl"
#endif

namespace avx512 {  // the same method as AVX2, with vectors twice as wide
constexpr char NAME[] = "avx512";
constexpr bool READS_TWO_PANELS = false;
constexpr int TILE_VECTORS = 2, TILE_ROWS = 8, FLOAT_TILE_ROWS = 12;
VECTORS_OF(16)
inline bool is_supported() { return X86().avx512; }
BEGIN_TARGET(AVX512)
inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Ints look_up_mxfp4(Ints nibbles) { return Ints(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(mxfp4_table()), __m512i(nibbles))); }
inline Ints start_nibbles(const BlockSums& row) { return __builtin_bit_cast(int32_t, row.half_offsets); }
inline Ints dot_nibbles(Ints sums, Ints weights, int32_t activations) {
    sums = Ints(_mm512_add_epi16(__m512i(sums), _mm512_maddubs_epi16(__m512i(weights), _mm512_set1_epi32(activations))));
    asm("" : "+v"(sums));
    return sums;
}
inline Ints finish_nibbles(Ints sums) { return Ints(_mm512_madd_epi16(__m512i(sums), _mm512_set1_epi16(1))); }
constexpr bool LIMITS_PAIRS = true;
inline Ints start_bytes(const BlockSums& row) { return row.offset; }
inline Ints dot_bytes(Ints sums, Ints weights, int32_t activations) {
    sums += finish_nibbles(Ints(_mm512_maddubs_epi16(__m512i(weights), _mm512_set1_epi32(activations))));
    asm("" : "+v"(sums));
    return sums;
}
#include "kernels.h"
END_TARGET
}  // namespace avx512

namespace avx512_vnni {
constexpr char NAME[] = "avx512-vnni";
constexpr bool READS_TWO_PANELS = false;
constexpr int TILE_VECTORS = 2, TILE_ROWS = 8, FLOAT_TILE_ROWS = 12;
VECTORS_OF(16)
inline bool is_supported() { return X86().avx512_vnni; }
BEGIN_TARGET(AVX512 ",avx512vnni")
inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Ints look_up_mxfp4(Ints nibbles) { return Ints(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(mxfp4_table()), __m512i(nibbles))); }
inline Ints dot_bytes(Ints sums, Ints weights, int32_t activations) {
    return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(weights), _mm512_set1_epi32(activations)));
}
#include "unsigned_dots.h"
#include "kernels.h"
END_TARGET
}  // namespace avx512_vnni

constexpr const Kernels* ISA_VARIANTS[] = {&avx512_vnni::KERNELS, &avx_vnni::KERNELS, &avx512::KERNELS, &avx2::KERNELS, &plain::KERNELS};

#elif defined(__aarch64__)
#include <arm_neon.h>
#if defined(__linux__)
#include <sys/auxv.h>
#elif defined(_WIN32)
extern "C" __declspec(dllimport) int IsProcessorFeaturePresent(unsigned long feature);
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace neon {
constexpr char NAME[] = "neon";
constexpr bool READS_TWO_PANELS = false;
constexpr int TILE_VECTORS = 4, TILE_ROWS = 5, FLOAT_TILE_ROWS = 8;
VECTORS_OF(4)
inline bool is_supported() {
#if defined(__linux__)
    return getauxval(AT_HWCAP) >> 20 & 1;  // HWCAP_ASIMDDP
#elif defined(_WIN32)
    return IsProcessorFeaturePresent(43);  // PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE
#else
    return true;  // every Mac has it
#endif
}
BEGIN_TARGET("dotprod")
inline Floats multiply_add(Floats a, Floats b, Floats c) { return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b))); }
inline Ints look_up_mxfp4(Ints nibbles) { return Ints(vqtbl1q_u8(vld1q_u8(MXFP4_VALUES), uint8x16_t(nibbles))); }
// NEON's dot product takes two signed operands. An offset int4 weight (0 to 15) is a valid signed byte as it is, and an
// int8 weight has its offset removed.
inline Ints dot_nibbles(Ints sums, Ints weights, int32_t activations) {
    return Ints(vdotq_s32(int32x4_t(sums), int8x16_t(weights), int8x16_t(vdupq_n_s32(activations))));
}
inline Ints dot_bytes(Ints sums, Ints weights, int32_t activations) { return dot_nibbles(sums, weights ^ int32_t(0x80808080), activations); }
constexpr bool LIMITS_PAIRS = false;
inline Ints start_nibbles(const BlockSums& row) { return row.offset; }
inline Ints start_bytes(const BlockSums&) { return 0; }
inline Ints finish_nibbles(Ints sums) { return sums; }
#include "kernels.h"
END_TARGET
}  // namespace neon

namespace i8mm {
constexpr char NAME[] = "i8mm";
constexpr bool READS_TWO_PANELS = false;
constexpr int TILE_VECTORS = 4, TILE_ROWS = 6, FLOAT_TILE_ROWS = 8;
VECTORS_OF(4)
inline bool is_supported() {
#if defined(__linux__)
    return getauxval(AT_HWCAP2) >> 13 & 1;  // HWCAP2_I8MM
#elif defined(_WIN32)
    return IsProcessorFeaturePresent(66);  // PF_ARM_V82_I8MM_INSTRUCTIONS_AVAILABLE
#elif defined(__APPLE__)
    int has = 0;
    size_t size = sizeof has;
    return !sysctlbyname("hw.optional.arm.FEAT_I8MM", &has, &size, nullptr, 0) && has;
#else
    return false;
#endif
}
BEGIN_TARGET("i8mm")
inline Floats multiply_add(Floats a, Floats b, Floats c) { return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b))); }
inline Ints look_up_mxfp4(Ints nibbles) { return Ints(vqtbl1q_u8(vld1q_u8(MXFP4_VALUES), uint8x16_t(nibbles))); }
inline Ints dot_bytes(Ints sums, Ints weights, int32_t activations) {
    return Ints(vusdotq_s32(int32x4_t(sums), uint8x16_t(weights), int8x16_t(vdupq_n_s32(activations))));
}
// USMMLA multiplies two outputs by two rows over eight inputs, which is twice a dot product's work. Its lanes are the
// first output's sums for the two rows, and then the second output's. An odd last row is paired with itself.
template <int SIZE, int ROWS, typename LoadWeights>
__attribute__((always_inline)) inline void dot_tile_in_pairs(const QuantizedBlock<SIZE>* rows, Ints (&sums)[ROWS][TILE_VECTORS], LoadWeights load_weights) {
    constexpr int PAIRS = blocks_for(ROWS, 2);
    int32x4_t squares[PAIRS][TILE_VECTORS][2] = {};
    for (int word = 0; word < SIZE / 4; word += 2) {
        UNROLLED for (int column = 0; column < TILE_VECTORS; ++column) {
            const int32x4_t first = int32x4_t(load_weights(word, column)), second = int32x4_t(load_weights(word + 1, column));
            const int32x4_t outputs[2] = {vzip1q_s32(first, second), vzip2q_s32(first, second)};
            UNROLLED for (int at = 0; at < 2 * PAIRS; ++at) {
                const int32x4_t pair = vcombine_s32(vld1_s32(rows[at / 2 * 2].words + word), vld1_s32(rows[min_of(at | 1, ROWS - 1)].words + word));
                int32x4_t& square = squares[at / 2][column][at % 2];
                square = vusmmlaq_s32(square, uint8x16_t(outputs[at % 2]), int8x16_t(pair));
            }
        }
    }
    UNROLLED for (int row = 0; row < ROWS; ++row) {
        UNROLLED for (int column = 0; column < TILE_VECTORS; ++column) {
            const auto& [low, high] = squares[row / 2][column];
            sums[row][column] += Ints(row % 2 ? vuzp2q_s32(low, high) : vuzp1q_s32(low, high));
        }
    }
}
#define DOT_TILE_IN_PAIRS
#include "unsigned_dots.h"
#include "kernels.h"
#undef DOT_TILE_IN_PAIRS
END_TARGET
}  // namespace i8mm

constexpr const Kernels* ISA_VARIANTS[] = {&i8mm::KERNELS, &neon::KERNELS, &plain::KERNELS};

#else
constexpr const Kernels* ISA_VARIANTS[] = {&plain::KERNELS};
#endif

constexpr int ISA_VARIANT_COUNT = sizeof ISA_VARIANTS / sizeof *ISA_VARIANTS;  // ISA_VARIANTS lists the fastest first
