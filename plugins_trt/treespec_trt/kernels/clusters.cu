// The kernels around the matmul of an output head whose outputs are divided into equal *clusters*, of which each row
// scores only its best. A row is a token. `is_chosen` is [rows, clusters].
//
// clusters.py defines THREADS and MAX_CLUSTERS.

#include "quantized.cuh"
#include "ranking.cuh"

// Marks the clusters with the `top` largest scores. A thread block handles one row.
extern "C" __global__ void __launch_bounds__(THREADS) choose_clusters(
    const float* __restrict__ scores, int* __restrict__ is_chosen, int clusters, int top
) {
    scores += blockIdx.x * clusters, is_chosen += blockIdx.x * clusters;
    for (int cluster = threadIdx.x; cluster < clusters; cluster += THREADS) is_chosen[cluster] = 0;
    select_largest<MAX_CLUSTERS>(
        clusters, top, [&](int at) { return key_of(scores[at], at); }, [&](int, Key key) { is_chosen[index_of(key)] = 1; });
}

// Writes the matmul's `skipped`, with a bit for each panel that no row needs. A thread writes one word.
extern "C" __global__ void __launch_bounds__(THREADS) skip_panels(
    const int* __restrict__ is_chosen, unsigned* __restrict__ skipped, int rows, int clusters, int cluster_size
) {
    const int word = blockIdx.x * THREADS + threadIdx.x, first = 32 * PANEL * word;
    const int end = min(first + 32 * PANEL, clusters * cluster_size);
    if (first >= end) return;
    unsigned needed = 0;
    for (int cluster = first / cluster_size; cluster * cluster_size < end; ++cluster) {
        int is_needed = 0;
#pragma unroll 8
        for (int row = 0; row < rows; ++row) is_needed |= is_chosen[row * clusters + cluster];
        const int lowest = max(cluster * cluster_size - first, 0) / PANEL;
        const int highest = (min((cluster + 1) * cluster_size, end) - 1 - first) / PANEL;
        if (is_needed) needed |= ~0u << lowest & ~0u >> (31 - highest);
    }
    skipped[word] = ~needed;
}

// Overwrites the logits of the clusters that a row has not chosen, which the matmul may have computed for another row's
// sake. The grid is (rows, pieces of a row).
extern "C" __global__ void __launch_bounds__(THREADS) mask_clusters(
    const int* __restrict__ is_chosen, float* __restrict__ logits, int clusters, int cluster_size
) {
    const int row = blockIdx.x, output = blockIdx.y * THREADS + threadIdx.x, width = clusters * cluster_size;
    if (output < width && !is_chosen[row * clusters + output / cluster_size]) logits[row * width + output] = SKIPPED_RESULT;
}
