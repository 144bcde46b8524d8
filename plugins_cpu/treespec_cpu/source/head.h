// What follows a program: the output head, and each row's top logits. ../program.py mirrors these structures.
#pragma once
#include "program.h"

// Divides a head's outputs into equal clusters, of which each row scores only those with the best centroids.
struct Clusters {
    const float* centroids;  // [count, inputs], or null if every output is scored
    int count, top;

    // Runs a matmul that has no norm, and gives the outputs of a row's other clusters a logit of UNSCORED.
    Failure launch(ThreadPool& threads, const Kernels& kernels, const MatMul& matmul, int rows) const {
        constexpr float UNSCORED = -1e30f;
        const int outputs = matmul.matrix.outputs, size = outputs / count, panels = blocks_for(outputs, PANEL);
        const Scratch<float> scores(size_t(rows) * count + top);
        const Scratch<int32_t> best(top);
        const Scratch<bool> flags(size_t(rows) * count + panels);
        if (!scores.items || !best.items || !flags.items) return OUT_OF_MEMORY;
        bool* is_chosen = static_cast<bool*>(memset(flags.items, 0, size_t(rows) * count + panels));  // [rows, count]
        bool* is_wanted = is_chosen + size_t(rows) * count;                                           // [panels]
        launch_float_matmul(threads, kernels, matmul.activations, centroids, rows, matmul.inputs, count, scores.items);
        for (size_t row = 0; row < size_t(rows); ++row) {
            kernels.find_top(scores.items + row * count, count, top, best.items, scores.items + size_t(rows) * count);
            for (const int32_t* cluster = best.items; cluster < best.items + top; ++cluster) {
                is_chosen[row * count + *cluster] = true;
                for (int panel = *cluster * size / PANEL; panel < blocks_for((*cluster + 1) * size, PANEL); ++panel) is_wanted[panel] = true;
            }
        }
        if (const Failure failure = matmul.launch(threads, kernels, rows, is_wanted)) return failure;
        threads.for_each(rows, [&](size_t row) {
            for (size_t cluster = row * count; cluster < (row + 1) * count; ++cluster) {
                if (is_chosen[cluster]) continue;
                for (int at = 0; at < size; ++at) matmul.results[cluster * size + at] = UNSCORED;
            }
        });
        return NO_FAILURE;
    }
};

struct Head {
    MatMul matmul;
    Clusters clusters;
    int32_t* ids;  // [rows, top], best first. Of equal logits, the lower id comes first
    float *values, *logsumexps;  // [rows, top] and [rows]. The second may be null
    int rows, top;
    float softcap;

    Failure launch(ThreadPool& threads, const Kernels& kernels) const {
        if (const Failure failure = clusters.centroids ? clusters.launch(threads, kernels, matmul, rows) : matmul.launch(threads, kernels, rows)) return failure;
        const int count = matmul.matrix.outputs + matmul.further.outputs;
        threads.for_each(rows, [&](size_t row) {
            float* logits = matmul.results + row * count;
            if (softcap) kernels.cap_logits(logits, count, softcap);
            kernels.find_top(logits, count, top, ids + row * top, values + row * top);
            if (logsumexps) logsumexps[row] = kernels.logsumexp(logits, count, values[row * top]);
        });
        return NO_FAILURE;
    }
};
