// Times the CPU kernels beside this CPU's limits: loops that only read memory, or only multiply. cpu_limits.py builds it.
//
// VARIANT names the namespace of an ISA variant. The arguments are the threads and the repeats. Each line of the output
// has a measurement's name and its rate in one repeat, in bytes or multiply-adds a second.

#include <pthread.h>
#include <stdio.h>
#include <sys/mman.h>
#include <time.h>

#include "program.h"

using namespace VARIANT;
constexpr size_t MEMORY = size_t{1} << 30;  // far more than the CPU's caches hold
constexpr int INPUTS = 2048, OUTPUTS = 8192, HEADS = 32, HEAD_DIM = 64, CONTEXT = 8000, MAX_ROWS = 128, ROUNDS = 1 << 22;
constexpr int CHAINS = LANES == 8 ? 12 : 24;  // independent sums, enough to hide an instruction's latency
constexpr int INT4 = 1;                       // an index into FORMATS
static_assert(FORMATS[INT4].block_bytes() == PANEL * (BLOCK / 2 + 2));

ThreadPool pool;
uint8_t* memory;
float activations[MAX_ROWS * 3 * INPUTS], results[MAX_ROWS * OUTPUTS];
volatile int32_t unknown = 1;  // keeps the compiler from working a loop out

double read_memory() {
    const size_t share = MEMORY / pool.size() / 128 * 128;
    pool.for_each(pool.size(), [&](int thread) {
        Ints sums = 0;
        constexpr int STREAMS = 1 + READS_TWO_PANELS;  // as the matmul reads
        const uint8_t* own = memory + thread * share;
        WeightPrefetcher<STREAMS> prefetchers[] = {{own, 1}, {own + share / 2, 1}};
        for (size_t at = 0; at < share / STREAMS; at += 64) {
            UNROLLED for (int stream = 0; stream < STREAMS; ++stream) prefetchers[stream].advance(), sums += load<Ints>(own + stream * share / 2 + at);
        }
        unknown = __builtin_reduce_or(sums) | 1;
    });
    return MEMORY;
}

template <typename Sums, typename Step>
double repeat_instruction(Step step) {
    pool.for_each(pool.size(), [&](int) {
        Sums sums[CHAINS];
        UNROLLED for (Sums& sum : sums) sum = unknown;
        const int32_t factor = unknown;
        for (int round = 0; round < ROUNDS; ++round) {
            UNROLLED for (int chain = 0; chain < CHAINS; ++chain) sums[chain] = step(sums[chain], factor);
        }
        UNROLLED for (const Sums& sum : sums) unknown = int(sum[0] != 7);
    });
    return double(pool.size()) * ROUNDS * CHAINS * LANES;
}

double multiply(int rows) {
    MatMul matmul = {activations, nullptr, nullptr, results, {memory, OUTPUTS, INT4}, {}, nullptr, INPUTS};
    const int count = int(MEMORY / matmul.bytes()) / (rows > 32 ? 4 : 1);
    for (int index = 0; index < count; ++index, matmul.matrix.packed += matmul.bytes()) matmul.launch(pool, KERNELS, rows);
    return double(count) * rows * INPUTS * OUTPUTS;
}

double attend_causally(int rows) {
    int32_t positions[MAX_ROWS];
    uint32_t mask[MAX_ROWS][MAX_ROWS / 32] = {};
    for (int row = 0; row < rows; ++row) {
        positions[row] = CONTEXT + row;
        for (int seen = 0; seen <= row; ++seen) mask[row][seen / 32] |= 1u << seen % 32;
    }
    const Batch batch = {rows, CONTEXT, 0, MAX_ROWS / 32, blocks_for(CONTEXT + MAX_ROWS, TILE), positions, mask[0], {reinterpret_cast<_Float16*>(memory)}};
    const int layers = rows > 32 ? 3 : 15;
    for (int layer = 0; layer < layers; ++layer) TreeAttention{activations, activations, results, 0, layer, HEADS, HEADS, HEAD_DIM, 0, 0, 0.125f}.launch(pool, KERNELS, Pass{&batch, 1, rows});
    return 2.0 * layers * HEADS * HEAD_DIM * (CONTEXT + rows) * rows;
}

double now() {
    timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

int main(int, char** arguments) {
    memory = static_cast<uint8_t*>(mmap(nullptr, MEMORY, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    madvise(memory, MEMORY, MADV_HUGEPAGE);
    for (size_t at = 0; at < MEMORY; ++at) memory[at] = at % 2 ? 0x30 + at % 7 : uint8_t(at * 37 >> 3);  // ordinary numbers in fp16
    for (size_t at = 0; at < sizeof activations / 4; ++at) activations[at] = sinf(at);
    pool.begin(atoi(arguments[1]));
    for (intptr_t thread = 1; thread < pool.size(); ++thread) {
        pthread_t handle;
        pthread_create(&handle, nullptr, [](void* thread) -> void* { return pool.serve(int(intptr_t(thread))), nullptr; }, reinterpret_cast<void*>(thread));
    }
    const struct {
        const char* name;
        double (*run)();
    } measurements[] = {
        {"read", read_memory},
        // The sums serve as the weights. Where multiplying is an instruction of its own, constants would be multiplied only once.
        {"int8", [] { return 4 * repeat_instruction<Ints>([](Ints sums, int32_t factor) { return dot_nibbles(sums, sums, factor); }); }},
        {"fp32", [] { return repeat_instruction<Floats>([](Floats sums, int32_t factor) { return multiply_add(float(factor), float(factor), sums); }); }},
        {"matmul-1", [] { return multiply(1); }},
        {"matmul-8", [] { return multiply(8); }},
        {"matmul-16", [] { return multiply(16); }},
        {"matmul-128", [] { return multiply(128); }},
        {"attention-1", [] { return attend_causally(1); }},
        {"attention-8", [] { return attend_causally(8); }},
        {"attention-128", [] { return attend_causally(128); }},
    };
    for (int repeat = atoi(arguments[2]); repeat > 0; --repeat) {
        for (const auto& [name, run] : measurements) {
            const double started = now(), work = run();
            printf("%s %g\n", name, work / (now() - started));
        }
    }
    fflush(stdout);
    _Exit(0);  // the workers are still spinning
}
