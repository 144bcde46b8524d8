// Helpers that several kernels share, including the operations that need other instructions on Turing (sm_75).
//
// The kernels are compiled with --fmad=false, so the compiler fuses no multiply with an add, and the source alone
// decides how each number is rounded.
#pragma once
#include "ptx.cuh"

// Later GPUs also run Turing's instructions, so FORCE_TURING lets them test this branch.
#if __CUDA_ARCH__ < 800 || defined(FORCE_TURING)

__device__ inline void start_copy(uint4* shared, const uint4* global, bool wanted) {
    *shared = wanted ? *global : uint4{0, 0, 0, 0};
}

__device__ inline void finish_copies() {}

__device__ inline void multiply_add(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    mma_m16n8k8_f16(c, a[0], a[1], b0);
    mma_m16n8k8_f16(c, a[2], a[3], b1);
}

__device__ inline void multiply_add(int (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    mma_m8n8k16_s8(c[0], c[1], a[0], b0);
    mma_m8n8k16_s8(c[2], c[3], a[1], b0);
    mma_m8n8k16_s8(c[0], c[1], a[2], b1);
    mma_m8n8k16_s8(c[2], c[3], a[3], b1);
}

#else

// Starts copying 16 bytes into shared memory, or zeros if `wanted` is false.
__device__ inline void start_copy(uint4* shared, const uint4* global, bool wanted) { cp_async(shared, global, wanted); }

// Waits for this thread's copies. Reading those of other threads needs a barrier as well.
__device__ inline void finish_copies() { cp_async_wait_all(); }

// c [16, 8] += a [16, 16] x b [16, 8], in fp16 with fp32 sums. ptx.cuh says which lane holds which element.
__device__ inline void multiply_add(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    mma_m16n8k16_f16(c, a, b0, b1);
}

// c [16, 8] += a [16, 32] x b [32, 8], in int8 with int32 sums.
__device__ inline void multiply_add(int (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    mma_m16n8k32_s8(c, a, b0, b1);
}

#endif

using Half = unsigned short;  // the bits of an fp16 number

__device__ inline Half to_half(float value) { return static_cast<Half>(pack_halves(value, 0)); }
__device__ inline float from_half(Half bits) { return unpack_halves(bits).x; }

__device__ inline float sigmoid(float value) { return 1 / (1 + expf(-value)); }

// GELU's tanh approximation, which is x * sigmoid(a cubic in x).
__device__ inline float gelu(float x) { return x * sigmoid(x * (1.59576912f + 0.0713548163f * x * x)); }

// Returns the sum over each group of LANES neighbouring lanes. Every lane of a group gets the same bits.
template <int LANES = 32>
__device__ inline float warp_sum(float value) {
#pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2) value += from_lane_xor(value, distance);
    return value;
}

// Returns the sum over a thread block, added in a fixed order. Every thread must call it, and all get the same bits.
template <int BLOCK_THREADS>
__device__ inline float block_sum(float value) {
    __shared__ float sums[BLOCK_THREADS / 32];
    value = warp_sum(value);
    __syncthreads();  // an earlier call may still be reading
    if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = value;
    __syncthreads();
    float total = 0;
#pragma unroll
    for (const float sum : sums) total += sum;
    return total;
}
