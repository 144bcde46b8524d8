// The threads of a forward pass. Python starts them, and puts them to sleep between passes. Within a pass they spin,
// since a small model's operation takes less time than waking a thread does.
//
// Each thread gets a range of consecutive tasks, so that it reads its weights in order. A thread that runs out steals
// from the others. So a slower core does less of the work, and nothing waits for a thread that has not woken up.
#pragma once
#include "jobs.h"

#ifdef _WIN32
extern "C" __declspec(dllimport) int SwitchToThread(), QueryPerformanceCounter(int64_t*), QueryPerformanceFrequency(int64_t*);
inline void yield_core() { SwitchToThread(); }
inline int64_t microseconds() {
    int64_t count, frequency;
    QueryPerformanceCounter(&count), QueryPerformanceFrequency(&frequency);
    return int64_t(1e6 * count / frequency);
}
#else
#include <sched.h>
#include <time.h>
inline void yield_core() { sched_yield(); }
inline int64_t microseconds() {
    timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return int64_t{time.tv_sec} * 1000000 + time.tv_nsec / 1000;
}
#endif

constexpr int MAX_THREADS = 256;

// A value that several threads use, alone in its cache line.
template <typename Value>
struct alignas(128) Shared {
    Value value;

    Value load() const { return __atomic_load_n(&value, __ATOMIC_ACQUIRE); }
    void store(Value stored) { __atomic_store_n(&value, stored, __ATOMIC_RELEASE); }
    void add(Value added) { __atomic_fetch_add(&value, added, __ATOMIC_RELEASE); }
    bool replace(Value expected, Value stored) { return __atomic_compare_exchange_n(&value, &expected, stored, true, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE); }
};

// All zeros is a valid pool. Thread 0 is the one that calls `begin`, `for_each` and `end`.
class ThreadPool {
public:
    void begin(int threads) { threads_.store(threads), began_at_.store(microseconds()); }
    void end() { began_at_.store(0); }
    int size() const { return threads_.load(); }

    // Returns the microseconds of all stalls so far. A stall is a wait within a pass that is too long for a task, so
    // the waiting thread, or one that it waited for, had probably lost its core.
    int64_t stalled() const { return stalled_.load(); }

    // Threads prefetch their shares of the next matmul's weights while they wait. `expect` names those weights, and
    // `start_matmul` says that the ones before them are now being read.
    void expect(const uint8_t* weights, size_t bytes) { expected_ = {uintptr_t(weights), bytes}; }
    void start_matmul() { next_weights_.store(expected_.weights), next_bytes_.store(expected_.bytes); }

    // Calls `task(index)` for each index below `count`, and returns when all have finished.
    template <typename Task>
    void for_each(int count, Task task) {
        const int threads = size();
        if (threads == 1 || count <= 1) {
            for (int index = 0; index < count; ++index) task(index);
            return;
        }
        job_ = {[](void* task, int index) { (*static_cast<Task*>(task))(index); }, &task};
        unfinished_.store(count);
        for (int thread = 0; thread < threads; ++thread) {
            ranges_[thread].store(uint64_t(int64_t{count} * (thread + 1) / threads) << 32 | int64_t{count} * thread / threads);
        }
        jobs_.add(1);
        run_tasks(0);
        wait(0, [&](int64_t) { return !unfinished_.load(); });
    }

    // Works as thread number `thread`, until that is not wanted or it has long had nothing to do between passes.
    void serve(int thread) {
        for (bool is_wanted = true; is_wanted;) {
            const uint32_t seen = jobs_.load();
            run_tasks(thread);
            wait(thread, [&](int64_t waited) {
                is_wanted = thread < size() && (waited < MAX_IDLE || began_at_.load());
                return jobs_.load() != seen || !is_wanted;
            });
        }
    }

private:
    static constexpr int BUSY_SPINS = 2000;                     // each spin after these yields the core
    static constexpr int MAX_IDLE = 1500, SHORTEST_STALL = 800;  // microseconds
    static constexpr size_t MAX_PREFETCHED = 256 << 10;         // well within a core's L2 cache

    // A thread claims a share of what is left of a range, since a claim costs as much as a small task. It takes its own
    // from the front, and steals from the back.
    //
    // It reads `job_` only after it has claimed tasks. The job cannot end before they have, so even a thread that comes
    // late never sees half of one job and half of the next.
    void run_tasks(int thread) {
        int finished = 0;
        for (int threads = size(), step = 0; step < threads && thread < threads; ++step) {
            Shared<uint64_t>& shared = ranges_[(thread + step) % threads];
            for (uint64_t range = shared.load(); uint32_t(range) < range >> 32; range = shared.load()) {
                const int next = int(uint32_t(range)), end = int(range >> 32), count = blocks_for(end - next, 3), first = step ? end - count : next;
                if (!shared.replace(range, step ? range - (uint64_t(count) << 32) : range + count)) continue;
                for (int index = first; index < first + count; ++index) job_.run(job_.task, index);
                finished += count;
            }
        }
        if (finished) unfinished_.add(-finished);
    }

    // Spins until `is_over(microseconds since the first yield)` is true.
    template <typename Condition>
    void wait(int thread, Condition is_over) {
        const size_t share = next_bytes_.load() / max_of(size(), 1);
        uintptr_t line = next_weights_.load() + share * thread;
        const uintptr_t last = line + (share < MAX_PREFETCHED ? share : MAX_PREFETCHED);
        int64_t first_yield = 0, now = 0;
        for (int spins = 0; !is_over(now - first_yield); spins += spins < BUSY_SPINS) {
            if (line < last) {
                for (int count = 0; count < 8; ++count, line += 64) __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);
            } else if (spins < BUSY_SPINS) {
                pause();
            } else {
                first_yield = first_yield ? first_yield : microseconds();
                yield_core();  // the thread that is waited for may need this very core
                now = microseconds();
            }
        }
        if (const int64_t began_at = first_yield ? began_at_.load() : 0) {
            const int64_t waited = now - (first_yield > began_at ? first_yield : began_at);
            if (waited >= SHORTEST_STALL) stalled_.add(waited);
        }
    }

    static void pause() {
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        asm volatile("isb");
#endif
    }

    struct {
        void (*run)(void* task, int index);
        void* task;
    } job_;
    struct alignas(128) {
        uintptr_t weights;
        size_t bytes;
    } expected_;
    Shared<int> threads_, unfinished_;
    Shared<int64_t> began_at_, stalled_;  // the first is 0 between passes
    Shared<uint32_t> jobs_;  // counts the calls of `for_each`
    Shared<uintptr_t> next_weights_;
    Shared<size_t> next_bytes_;
    Shared<uint64_t> ranges_[MAX_THREADS];  // the end of a thread's tasks in the high half, and the next in the low half
};
