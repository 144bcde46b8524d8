// A kernel for each wrapper in ptx.cuh. One warp calls the wrapper on registers that the test chooses.

#include "common.cuh"

// One lane's operands, which are updated in place. A wrapper that takes fewer words uses the first ones.
template <typename Sum>
struct alignas(16) Registers {
    unsigned a[4], b[4];
    Sum c[4];
};

#define TRY(name, Sum, ...)                                       \
    extern "C" __global__ void try_##name(Registers<Sum>* lanes) { \
        auto& [a, b, c] = lanes[threadIdx.x];                      \
        __VA_ARGS__;                                               \
    }

__device__ inline uint4& chunk_of(unsigned (&words)[4]) { return reinterpret_cast<uint4&>(words); }

// Puts these words in shared memory, shuffled among the lanes, and returns their address.
__device__ inline const uint4* shared_row(unsigned (&words)[4]) {
    __shared__ uint4 rows[32];
    uint4* row = rows + threadIdx.x * 5 % 32;
    *row = chunk_of(words);
    __syncthreads();
    return row;
}

TRY(pack_halves, float, a[0] = pack_halves(c[0], c[1]))
TRY(unpack_halves, float, const float2 pair = unpack_halves(a[0]); c[0] = pair.x, c[1] = pair.y)
TRY(power_of_two, float, c[0] = power_of_two(c[0]))
TRY(from_lane_xor, float, c[0] = from_lane_xor(c[0], b[0]))
TRY(from_lane_of_four, unsigned, c[0] = from_lane_of_four(c[0], b[0]))
TRY(load_streaming, unsigned, chunk_of(c) = load_streaming(&chunk_of(a)))
TRY(load_matrices, unsigned, load_matrices(c, shared_row(a)))
TRY(load_transposed_matrices, unsigned, load_transposed_matrices(c, shared_row(a)))
TRY(mma_m16n8k8_f16, float, mma_m16n8k8_f16(c, a[0], a[1], b[0]))
TRY(mma_m8n8k16_s8, int, mma_m8n8k16_s8(c[0], c[1], a[0], b[0]))

// With FORCE_TURING, these two are common.cuh's compositions of the smaller shapes.
TRY(multiply_add_f16, float, multiply_add(c, a, b[0], b[1]))
TRY(multiply_add_s8, int, multiply_add(c, a, b[0], b[1]))

#if __CUDA_ARCH__ >= 800
TRY(mma_m16n8k16_f16, float, mma_m16n8k16_f16(c, a, b[0], b[1]))
TRY(mma_m16n8k32_s8, int, mma_m16n8k32_s8(c, a, b[0], b[1]))
TRY(cp_async, unsigned,
    __shared__ uint4 rows[32];
    rows[threadIdx.x] = chunk_of(c);
    cp_async(rows + threadIdx.x, &chunk_of(a), b[0]);
    cp_async_wait_all();
    chunk_of(c) = rows[threadIdx.x])
#endif
