// Runs a CUDA kernel on the host. Each GPU thread is a fibre (a coroutine with a stack of its own), and thread blocks
// run one after another.
//
// A warp runs as far as it can before the next one starts, and the order of the warps alternates between thread blocks.
// So a missing barrier gives wrong numbers every time.
#pragma once
#include <stdint.h>
#ifndef __x86_64__
#include <ucontext.h>
#endif

// The sanitizers are meant for the kernels. In the scheduler they would only double the running time.
#define SHIM_INLINE __attribute__((always_inline, no_sanitize("alignment", "bounds"))) inline

struct dim3 { unsigned x, y, z; };

static dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace shim {

constexpr unsigned MAX_THREADS = 256;
// A stack's size is not a power of two, so that the fibres' frames fall in different cache sets.
constexpr int STACK_BYTES = (1 << 16) + 17 * 64;

alignas(64) static char stacks[MAX_THREADS][STACK_BYTES];

#ifdef __x86_64__
// A forward pass switches fibres millions of times, and swapcontext would make a system call each time.
struct Context { void *instruction, *stack, *frame; };

static void prepare(Context& context, char* stack, void (*start)()) {
    context = {reinterpret_cast<void*>(start), stack + STACK_BYTES - 8, nullptr};
}

SHIM_INLINE void switch_to(Context* from, Context* to) {
    asm volatile("lea 1f(%%rip), %%rax; mov %%rax, (%0); mov %%rsp, 8(%0); mov %%rbp, 16(%0);"
                 "mov 8(%1), %%rsp; mov 16(%1), %%rbp; jmp *(%1); 1:"
                 : "+D"(from), "+S"(to) :
                 : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "xmm0", "xmm1", "xmm2",
                   "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14",
                   "xmm15", "memory", "cc");
}
#else
using Context = ucontext_t;

static void prepare(Context& context, char* stack, void (*start)()) {
    getcontext(&context);
    context.uc_stack.ss_sp = stack, context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, start, 0);
}

inline void switch_to(Context* from, Context* to) { swapcontext(from, to); }
#endif

// The reason why a fibre stopped: `at_barrier`, `at_end`, or a function that runs an instruction for its whole warp.
using Stop = void (*)();
static void at_barrier() {}
static void at_end() { asm volatile("nop"); }

static Context fibres[MAX_THREADS], scheduler;
static Stop stops[32];  // of the warp that is running
static void (*body)(void**);
static void** arguments;
static int copies_in_flight;

// Switches to the next lane, or after the warp's last lane to the scheduler.
SHIM_INLINE void stop(Stop reason) {
    const unsigned thread = threadIdx.x++;
    stops[thread % 32] = reason;
    switch_to(fibres + thread, thread % 32 == 31 ? &scheduler : fibres + thread + 1);
}

static void run_fibre() {
    for (;;) {
        body(arguments);
        stop(at_end);
    }
}

// Runs a warp until it reaches a barrier or ends, and returns which. Returns null if its lanes diverged.
static Stop run_warp(unsigned first) {
    for (;; stops[0]()) {
        switch_to(&scheduler, fibres + (threadIdx.x = first));
        bool diverged = false;
        for (const Stop reason : stops) diverged |= reason != stops[0];
        if (diverged) return nullptr;
        if (stops[0] == at_barrier || stops[0] == at_end) return stops[0];
    }
}

static const char* run_block(bool backwards) {
    for (const unsigned threads = blockDim.x;;) {
        unsigned ended = 0;
        for (unsigned first = 0; first < threads; first += 32) {
            const Stop reason = run_warp(backwards ? threads - 32 - first : first);
            if (!reason) return "a warp diverged at a warp-wide step or a barrier";
            ended += 32 * (reason == at_end);
        }
        if (ended == threads) return copies_in_flight ? "a block ended with a copy in flight" : nullptr;
        if (ended) return "only some threads reached a barrier";
    }
}

// Runs a whole launch. Returns an error message, or null.
extern "C" const char* shim_launch(void (*kernel)(void**), const unsigned* grid, unsigned threads, void** values) {
    if (threads % 32 || threads > MAX_THREADS) return "the shim takes whole warps, up to 256 threads";
    for (unsigned thread = 0; thread < threads; ++thread) prepare(fibres[thread], stacks[thread], run_fibre);
    body = kernel, arguments = values, gridDim = {grid[0], grid[1], grid[2]}, blockDim = {threads, 1, 1};
    copies_in_flight = 0;
    for (unsigned block = 0; block < grid[0] * grid[1] * grid[2]; ++block) {
        blockIdx = {block % grid[0], block / grid[0] % grid[1], block / grid[0] / grid[1]};
        if (const char* fault = run_block(block % 2)) return fault;
    }
    return nullptr;
}

template <typename... Parameters>
void call(void (*kernel)(Parameters...), void** values) {
    [&]<int... indices>() { kernel(*static_cast<Parameters*>(values[indices])...); }
    .template operator()<__integer_pack(static_cast<int>(sizeof...(Parameters)))...>();
}

// ctypes' letter for each type of parameter.
template <typename> constexpr char LETTER = '?';
template <typename Element> constexpr char LETTER<Element*> = 'P';
template <> constexpr char LETTER<int> = 'i';
template <> constexpr char LETTER<float> = 'f';

template <typename... Parameters>
const char* signature(void (*)(Parameters...)) {
    static const char letters[] = {LETTER<Parameters>..., 0};
    return letters;
}

}  // namespace shim

#define SHIM_EXPORT(kernel)                                                      \
    extern "C" void call_##kernel(void** values) { shim::call(kernel, values); } \
    extern "C" const char* signature_##kernel() { return shim::signature(kernel); }
