// A CUDA runtime that computes nothing. It is enough for ONNX Runtime's real CUDA provider to start, assign nodes and
// capture graphs. The test generates a stub that just succeeds for every function that is not defined here.
#include <stdlib.h>
#include <string.h>

struct Triple { unsigned x, y, z; };

static bool capturing;
static thread_local struct { Triple grid, block; size_t shared; void* stream; } launch;

extern "C" {

int graph_launches, kernels_captured, misuses_in_capture;

static int succeed_with(int* result, int value) { return *result = value, 0; }
static int allocate(void** result, size_t size = 8) { return *result = calloc(size + 1, 1), 0; }
static int forbidden_in_capture() { return misuses_in_capture += capturing, 0; }
static int count_kernel() { return kernels_captured += capturing, 0; }

int cudaGetDeviceCount(int* count) { return succeed_with(count, 1); }
int cudaGetDevice(int* device) { return succeed_with(device, 0); }
int cudaRuntimeGetVersion(int* version) { return succeed_with(version, 13000); }
int cudaDriverGetVersion(int* version) { return succeed_with(version, 13000); }
int cudaMemGetInfo(size_t* free, size_t* total) { return *free = *total = 8ul << 30, 0; }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) { return succeed_with(blocks, 4); }
const char* cudaGetErrorString(int) { return "hollow"; }
const char* cudaGetErrorName(int) { return "hollow"; }

// The limits of an RTX 3060. Each has its number in cudaDeviceAttr, and its offset in CUDA 13's cudaDeviceProp.
static const struct { int attribute, offset, value; } LIMITS[] = {
    {8, 296, 49152},                                     // shared memory for a block
    {12, 304, 65536},                                    // registers for a block
    {10, 308, 32},                                       // threads in a warp
    {1, 320, 1024},                                      // threads in a block
    {2, 324, 1024}, {3, 328, 1024}, {4, 332, 64},        // a block's sides
    {5, 336, 0x7fffffff}, {6, 340, 65535}, {7, 344, 65535},  // a grid's sides
    {75, 360, 8}, {76, 364, 6},                          // compute capability
    {16, 384, 28},                                       // multiprocessors
    {39, 604, 1536}, {81, 624, 102400},                  // threads and shared memory of a multiprocessor
    {97, 672, 101376},                                   // shared memory for a block that opts in
};

int cudaGetDeviceProperties(char* properties, int) {
    memset(properties, 0, 1000);
    for (const auto& limit : LIMITS) memcpy(properties + limit.offset, &limit.value, sizeof limit.value);
    return 0;
}

int cudaDeviceGetAttribute(int* value, int attribute, int) {
    for (const auto& limit : LIMITS) {
        if (limit.attribute == attribute) return succeed_with(value, limit.value);
    }
    return succeed_with(value, 1);
}

int cudaFuncGetAttributes(int* attributes, const void*) {
    memset(attributes, 0, 56);
    // These are the maximum number of threads, and the versions of the PTX and the binary.
    attributes[6] = 1024, attributes[8] = attributes[9] = 86;
    return 0;
}

void** __cudaRegisterFatBinary(void*) { static void* handle; return &handle; }
int __cudaGetKernel(const void** kernel, const void* function) { return *kernel = function, 0; }
int __cudaPushCallConfiguration(Triple grid, Triple block, size_t shared, void* stream) {
    return launch = {grid, block, shared, stream}, 0;
}
int __cudaPopCallConfiguration(Triple* grid, Triple* block, size_t* shared, void** stream) {
    return *grid = launch.grid, *block = launch.block, *shared = launch.shared, *stream = launch.stream, 0;
}
int __cudaLaunchKernel() { return count_kernel(); }
int cudaLaunchKernel() { return count_kernel(); }
int cudaLaunchHostFunc(void*, void (*function)(void*), void* argument) { return function(argument), 0; }

int cudaMalloc(void** memory, size_t size) { return allocate(memory, size) + forbidden_in_capture(); }
int cudaMallocHost(void** memory, size_t size) { return allocate(memory, size); }
int cudaHostAlloc(void** memory, size_t size) { return allocate(memory, size); }
int cudaFree(void*) { return forbidden_in_capture(); }
int cudaMemcpy() { return forbidden_in_capture(); }
int cudaMemcpyAsync(void*, void*, size_t, int kind) { return kind == 2 /* to the host */ ? forbidden_in_capture() : 0; }
int cudaStreamSynchronize(void*) { return forbidden_in_capture(); }
int cudaDeviceSynchronize() { return forbidden_in_capture(); }

int cudaStreamCreate(void** stream) { return allocate(stream); }
int cudaStreamCreateWithFlags(void** stream) { return allocate(stream); }
int cudaEventCreate(void** event) { return allocate(event); }
int cudaEventCreateWithFlags(void** event) { return allocate(event); }
int cudaStreamIsCapturing(void*, int* status) { return succeed_with(status, capturing); }
int cudaStreamBeginCapture() { return capturing = true, 0; }
int cudaStreamEndCapture(void*, void** graph) { return capturing = false, allocate(graph); }
int cudaGraphInstantiate(void** executable) { return allocate(executable); }
int cudaGraphLaunch() { return ++graph_launches, 0; }

}
