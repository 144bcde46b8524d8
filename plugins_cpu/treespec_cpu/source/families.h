// The kernels, built for each family of processors from the few operations in which they differ.
//
// `dot_nibbles` and `dot_bytes` add to each lane the products of its four weights with four activations. A sum begins
// with `start_...`, which takes out the weights' offset. A tile of sums has TALL rows of WIDE vectors, to fill the registers.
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

struct Series {
    float factors[6];
};

// Memory is fastest when it is asked for its lines in order, well ahead, and at an even pace through the arithmetic.
// They go to the second-level cache, which can wait for more lines at once than the first.
struct Prefetcher {
    uintptr_t next;  // not a pointer, since it may lie past the end
    int pace;

    // For that many sweeps over the same data, each of which calls `advance` once for each line.
    Prefetcher(const void* first, size_t ahead, int sweeps) : next(uintptr_t(first) + ahead), pace(blocks_for(64, sweeps)) {}
    void advance() { __builtin_prefetch(reinterpret_cast<const void*>(next), 0, 2), next += pace; }
    // Also lifts an earlier line, which has arrived by now, into the first-level cache.
    void advance_and_lift(size_t behind) { __builtin_prefetch(reinterpret_cast<const void*>(next - behind), 0, 3), advance(); }
};

namespace plain {
constexpr char NAME[] = "plain";
constexpr int WIDE = 2, TALL = 4, TALL_FLOATS = 4;
VECTORS_OF(4)
inline bool is_supported() { return true; }
inline Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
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

struct X86 {
    bool avx2 = false, avx_vnni = false, avx512 = false, avx512_vnni = false;

    X86() {
        unsigned a, b, c, d, saved;  // `saved` has the registers that the system preserves
        const unsigned basics = bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C;
        if (!__get_cpuid(1, &a, &b, &c, &d) || (c & basics) != basics || !__get_cpuid_count(7, 0, &a, &b, &c, &d)) return;
        asm("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
        const unsigned wide = bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL;
        avx2 = (saved & 6) == 6 && (b & bit_AVX2);
        avx512 = avx2 && (saved & 0xE0) == 0xE0 && (b & wide) == wide;
        avx512_vnni = avx512 && (c & bit_AVX512VNNI);
        avx_vnni = avx2 && a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & bit_AVXVNNI);
    }
};

namespace avx2 {
constexpr char NAME[] = "avx2";
constexpr int WIDE = 2, TALL = 5, TALL_FLOATS = 6;
VECTORS_OF(8)
inline bool is_supported() { return X86().avx2; }
BEGIN_TARGET("avx2,fma,f16c")
inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
// A lane holds two 16-bit sums of 32 products each. They may wrap on the way, but end within 8 * 127 * 32 of zero.
inline Ints start_nibbles(const Quantized& row) { return __builtin_bit_cast(int32_t, row.half_offsets); }
inline Ints dot_nibbles(Ints sums, Ints weights, int32_t activations) {
    sums = Ints(_mm256_add_epi16(__m256i(sums), _mm256_maddubs_epi16(__m256i(weights), _mm256_set1_epi32(activations))));
    asm("" : "+x"(sums));  // or the compiler regroups the additions, and runs out of registers
    return sums;
}
inline Ints finish_nibbles(Ints sums) { return Ints(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1))); }
// Pairs of offset bytes would saturate, so the weights' signs move to the activations.
inline Ints start_bytes(const Quantized&) { return 0; }
inline Ints dot_bytes(Ints sums, Ints weights, int32_t activations) {
    const __m256i bytes = __m256i(weights ^ int32_t(0x80808080));
    sums += finish_nibbles(Ints(_mm256_maddubs_epi16(_mm256_abs_epi8(bytes), _mm256_sign_epi8(_mm256_set1_epi32(activations), bytes))));
    asm("" : "+x"(sums));
    return sums;
}
#include "kernels.h"
END_TARGET
}  // namespace avx2

namespace avx_vnni {
constexpr char NAME[] = "avx-vnni";
constexpr int WIDE = 2, TALL = 6, TALL_FLOATS = 6;
VECTORS_OF(8)
inline bool is_supported() { return X86().avx_vnni; }
BEGIN_TARGET("avx2,fma,f16c,avxvnni")
inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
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

namespace avx512 {  // AVX2's method, twice as wide
constexpr char NAME[] = "avx512";
constexpr int WIDE = 2, TALL = 8, TALL_FLOATS = 8;
VECTORS_OF(16)
inline bool is_supported() { return X86().avx512; }
BEGIN_TARGET(AVX512)
inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Ints start_nibbles(const Quantized& row) { return __builtin_bit_cast(int32_t, row.half_offsets); }
inline Ints dot_nibbles(Ints sums, Ints weights, int32_t activations) {
    sums = Ints(_mm512_add_epi16(__m512i(sums), _mm512_maddubs_epi16(__m512i(weights), _mm512_set1_epi32(activations))));
    asm("" : "+v"(sums));
    return sums;
}
inline Ints finish_nibbles(Ints sums) { return Ints(_mm512_madd_epi16(__m512i(sums), _mm512_set1_epi16(1))); }
inline Ints start_bytes(const Quantized&) { return 0; }
inline Ints dot_bytes(Ints sums, Ints weights, int32_t activations) {
    const __m512i bytes = __m512i(weights ^ int32_t(0x80808080)), factors = _mm512_set1_epi32(activations);
    const __m512i signed_factors = _mm512_mask_sub_epi8(factors, _mm512_movepi8_mask(bytes), _mm512_setzero_si512(), factors);
    sums += finish_nibbles(Ints(_mm512_maddubs_epi16(_mm512_abs_epi8(bytes), signed_factors)));
    asm("" : "+v"(sums));
    return sums;
}
#include "kernels.h"
END_TARGET
}  // namespace avx512

namespace avx512_vnni {
constexpr char NAME[] = "avx512-vnni";
constexpr int WIDE = 2, TALL = 8, TALL_FLOATS = 8;
VECTORS_OF(16)
inline bool is_supported() { return X86().avx512_vnni; }
BEGIN_TARGET(AVX512 ",avx512vnni")
inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Ints dot_bytes(Ints sums, Ints weights, int32_t activations) {
    return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(weights), _mm512_set1_epi32(activations)));
}
#include "unsigned_dots.h"
#include "kernels.h"
END_TARGET
}  // namespace avx512_vnni

constexpr const Kernels* FAMILIES[] = {&avx512_vnni::KERNELS, &avx_vnni::KERNELS, &avx512::KERNELS, &avx2::KERNELS, &plain::KERNELS};

#elif defined(__aarch64__)
#include <arm_neon.h>
#if defined(__linux__)
#include <sys/auxv.h>
#elif defined(_WIN32)
extern "C" __declspec(dllimport) int IsProcessorFeaturePresent(unsigned long feature);
#endif

namespace neon {
constexpr char NAME[] = "neon";
constexpr int WIDE = 4, TALL = 5, TALL_FLOATS = 8;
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
// Both factors are signed here. An offset nibble is small enough to pass for signed, and a byte gives its offset up.
inline Ints dot_nibbles(Ints sums, Ints weights, int32_t activations) {
    return Ints(vdotq_s32(int32x4_t(sums), int8x16_t(weights), int8x16_t(vdupq_n_s32(activations))));
}
inline Ints dot_bytes(Ints sums, Ints weights, int32_t activations) { return dot_nibbles(sums, weights ^ int32_t(0x80808080), activations); }
inline Ints start_nibbles(const Quantized& row) { return -8 * row.sum; }
inline Ints start_bytes(const Quantized&) { return 0; }
inline Ints finish_nibbles(Ints sums) { return sums; }
#include "kernels.h"
END_TARGET
}  // namespace neon

constexpr const Kernels* FAMILIES[] = {&neon::KERNELS, &plain::KERNELS};

#else
constexpr const Kernels* FAMILIES[] = {&plain::KERNELS};
#endif

constexpr int FAMILY_COUNT = sizeof FAMILIES / sizeof *FAMILIES;  // the fastest first
