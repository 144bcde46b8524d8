// A wrapper for each PTX instruction that the kernels use. To run the kernels on a CPU, the tests replace this file
// with tests/support/simulated/shim.h. A pair of fp16 numbers is held in one `unsigned`, with the first in the low
// half.
#pragma once

__device__ inline unsigned pack_halves(float low, float high) {
    unsigned pair;
    asm("{ .reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
        : "=r"(pair) : "f"(low), "f"(high));
    return pair;
}

__device__ inline float2 unpack_halves(unsigned pair) {
    float2 values;
    asm("{ .reg .f16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h; }"
        : "=f"(values.x), "=f"(values.y) : "r"(pair));
    return values;
}

__device__ inline float power_of_two(float exponent) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

__device__ inline float from_lane_xor(float value, int lane_bits) {
    return __shfl_xor_sync(0xffffffff, value, lane_bits);
}

// Gives lane 4g + t the value of lane 4g + `source`.
__device__ inline unsigned from_lane_of_four(unsigned value, int source) {
    return __shfl_sync(0xffffffff, value, source, 4);
}

__device__ inline unsigned shared_address(const void* pointer) {
    return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// Loads 16 bytes that this thread block reads only once, without letting them push other data out of the L1 cache.
__device__ inline uint4 load_streaming(const uint4* global) {
    uint4 data;
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(data.x), "=r"(data.y), "=r"(data.z), "=r"(data.w) : "l"(__cvta_generic_to_global(global)));
    return data;
}

// Starts copying 16 bytes into shared memory, or zeros if `wanted` is false. It needs sm_80 or later.
__device__ inline void cp_async(uint4* shared, const uint4* global, bool wanted) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(shared_address(shared)), "l"(__cvta_generic_to_global(global)), "r"(wanted ? 16 : 0)
                 : "memory");
}

__device__ inline void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// A warp loads four 8x8 matrices. Lane 8m + r points at row r of matrix m.
// Lane 4g + t receives columns 2t and 2t + 1 of row g of each.
__device__ inline void load_matrices(unsigned (&pairs)[4], const uint4* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3]) : "r"(shared_address(row))
                 : "memory");
}

// Like `load_matrices`, but lane 4g + t receives rows 2t and 2t + 1 of column g.
__device__ inline void load_transposed_matrices(unsigned (&pairs)[4], const uint4* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3]) : "r"(shared_address(row))
                 : "memory");
}

// The tensor cores compute c [m, n] += a [m, k] x b [k, n], with the operands spread over the lanes of a warp. A 32-bit
// word holds W elements that are consecutive along k: two in fp16, and four in int8. Lane 4g + t holds:
//   a[0]: row g, k from Wt         a[2]: row g, k from W(t + 4)         b0: column g, k from Wt
//   a[1]: row g + 8, k from Wt     a[3]: row g + 8, k from W(t + 4)     b1: column g, k from W(t + 4)
//   c[0], c[1]: row g, columns 2t and 2t + 1        c[2], c[3]: row g + 8, columns 2t and 2t + 1
// Turing has only the smaller shapes, which use the first words of this layout.

__device__ inline void mma_m16n8k16_f16(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__device__ inline void mma_m16n8k8_f16(float (&c)[4], unsigned a0, unsigned a1, unsigned b0) {
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a0), "r"(a1), "r"(b0));
}

__device__ inline void mma_m16n8k32_s8(int (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__device__ inline void mma_m8n8k16_s8(int& c0, int& c1, unsigned a0, unsigned b0) {
    asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
                 : "+r"(c0), "+r"(c1) : "r"(a0), "r"(b0));
}
