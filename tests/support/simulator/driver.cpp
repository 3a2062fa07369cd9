// Stands in for NVRTC and the CUDA driver. A "cubin" is the source itself, which `build` turns into
// a host function when it is loaded. A block's threads take turns, each on a stack of its own.
// So do a cluster's blocks, whose shared memory is swapped in for their turns.
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "threads.hpp"

Position threadIdx, blockIdx, gridDim;
char *shared_start, *shared_end;

namespace {

using Kernel = void (*)(void** parameters);
enum State { AT_BARRIER, AT_SHUFFLE, AT_CLUSTER, ENDED };
constexpr unsigned WARP = 32, MOST_THREADS = 1024, MOST_BLOCKS = 8, STACK_WORDS = 1 << 14, CLUSTER_ATTRIBUTE = 4;

struct Thread {
    void* top;
    State state;
    unsigned shuffles;
    // Whether it has arrived at its cluster's barrier, and has yet to wait there.
    bool has_arrived;
    // Two, as a thread reaches the next shuffle before later ones have read this one's.
    unsigned long long offered[2];
    alignas(16) void* stack[STACK_WORDS];
};

struct Block {
    Thread threads[MOST_THREADS];
    State state;
    alignas(16) char shared[256 << 10];
};

struct Attribute { unsigned id, padding, value[16]; };

struct Configuration {
    Position grid, block;
    unsigned shared_bytes;
    void* stream;
    const Attribute* attributes;
    unsigned attribute_count;
};

Block blocks[MOST_BLOCKS];
unsigned cluster;
Thread* threads;
void* scheduler;
Kernel running;
void** arguments;

[[noreturn]] void fail(const char* why) {
    fprintf(stderr, "simulated GPU: %s\n", why);
    abort();
}

// Saves the registers that a call preserves, and goes on where another stack left off.
__attribute__((naked, noipa)) void switch_stacks(void** save, void* resume) {
    asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
        "mov %rsp, (%rdi); mov %rsi, %rsp;"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}

void pause(State state) {
    threads[threadIdx.x].state = state;
    switch_stacks(&threads[threadIdx.x].top, scheduler);
}

void start() {
    running(arguments);
    pause(ENDED);
}

// Runs a warp alone until its next barrier, so that a missing one lets it see stale memory.
State run_warp(unsigned first, unsigned end) {
    do {
        for (threadIdx.x = first; threadIdx.x < end; ++threadIdx.x) {
            switch_stacks(&scheduler, threads[threadIdx.x].top);
            if (threads[threadIdx.x].state != threads[first].state) fail("a warp diverges at a barrier or a shuffle");
        }
    } while (threads[first].state == AT_SHUFFLE);
    return threads[first].state;
}

// Runs a block until it waits for its cluster, or ends.
State run_block(unsigned count, bool backwards) {
    const unsigned warps = (count + WARP - 1) / WARP;
    State state;
    do {
        for (unsigned n = 0; n < warps; ++n) {
            const unsigned first = (backwards ? warps - 1 - n : n) * WARP;
            const State own = run_warp(first, first + WARP < count ? first + WARP : count);
            if (n > 0 && own != state) fail("only some warps reach a barrier");
            state = own;
        }
    } while (state == AT_BARRIER);
    return state;
}

void run_cluster(unsigned first, unsigned count, bool backwards) {
    for (Block* block = blocks; block < blocks + cluster; ++block) {
        block->state = AT_CLUSTER;
        for (Thread* thread = block->threads; thread < block->threads + count; ++thread) {
            thread->stack[STACK_WORDS - 2] = (void*)start;
            thread->top = thread->stack + STACK_WORDS - 8;
            thread->shuffles = 0, thread->has_arrived = false;
        }
    }
    while (blocks[0].state != ENDED) {
        for (unsigned n = 0; n < cluster; ++n) {
            const unsigned rank = backwards ? cluster - 1 - n : n;
            blockIdx.x = first + rank, threads = blocks[rank].threads;
            if (cluster > 1) memcpy(shared_start, blocks[rank].shared, shared_end - shared_start);
            blocks[rank].state = run_block(count, backwards);
            if (cluster > 1) memcpy(blocks[rank].shared, shared_start, shared_end - shared_start);
        }
        for (unsigned n = 1; n < cluster; ++n)
            if (blocks[n].state != blocks[0].state) fail("only some blocks reach a barrier");
    }
}

}  // namespace

void __syncthreads() { pause(AT_BARRIER); }

void arrive_at_cluster() {
    if (threads[threadIdx.x].has_arrived) fail("a thread arrives twice at its cluster's barrier");
    threads[threadIdx.x].has_arrived = true;
}

void wait_for_cluster() {
    if (!threads[threadIdx.x].has_arrived) fail("a thread waits for a cluster at which it hasn't arrived");
    pause(AT_CLUSTER);
    threads[threadIdx.x].has_arrived = false;
}

const void* in_block(const void* place, unsigned rank) {
    if (threads[threadIdx.x].has_arrived) fail("a thread reads a block that it has released");
    if (rank >= cluster || blocks[rank].state == ENDED) fail("a block reads one that isn't running");
    return blocks[rank].threads == threads ? place : blocks[rank].shared + ((const char*)place - shared_start);
}

unsigned long long exchange(unsigned active, unsigned long long bits, unsigned other) {
    if (!(active >> other % WARP & 1)) fail("a shuffle reads a thread that takes no part");
    const unsigned turn = threads[threadIdx.x].shuffles++ % 2;
    threads[threadIdx.x].offered[turn] = bits;
    pause(AT_SHUFFLE);
    return threads[other].offered[turn];
}

extern "C" {

Kernel (*build)(const char* source);
const char* failed_check;

int cuLibraryLoadData(Kernel* module, const char* source) { return (*module = build(source)) ? 0 : 1; }
int cuLibraryGetKernel(Kernel* function, Kernel module) { return *function = module, 0; }

int cuLaunchKernelEx(const Configuration* given, Kernel kernel, void** parameters) {
    const unsigned count = given->block.x;
    cluster = 1, shared_start = shared_end = nullptr;
    for (unsigned n = 0; n < given->attribute_count; ++n)
        if (given->attributes[n].id == CLUSTER_ATTRIBUTE) cluster = given->attributes[n].value[0];
    if (cluster > MOST_BLOCKS || given->grid.x % cluster) return 1;
    gridDim = given->grid, running = kernel, arguments = parameters, failed_check = nullptr;
    if (count > MOST_THREADS || gridDim.y > 65535 || gridDim.z > 65535) return 1;
    if (!count || !gridDim.x || !gridDim.y || !gridDim.z) return 1;
    bool backwards = false;
    for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z)
        for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)
            for (unsigned first = 0; first < gridDim.x; first += cluster) run_cluster(first, count, backwards ^= true);
    return failed_check != nullptr;
}

int cuGetErrorString(int, const char** text) { return *text = failed_check ? failed_check : "invalid argument", 0; }

int nvrtcCreateProgram(char** program, const char* source) { return *program = strdup(source), 0; }
int nvrtcDestroyProgram(char** program) { return free(*program), 0; }
int nvrtcGetCUBINSize(const char* program, size_t* size) { return *size = strlen(program) + 1, 0; }
int nvrtcGetCUBIN(const char* program, char* cubin) { return strcpy(cubin, program), 0; }

#define IDLE(name) int name() { return 0; }
IDLE(nvrtcVersion) IDLE(nvrtcCompileProgram) IDLE(nvrtcGetProgramLogSize) IDLE(nvrtcGetProgramLog)
IDLE(cuInit) IDLE(cuDriverGetVersion) IDLE(cuDeviceGet) IDLE(cuDevicePrimaryCtxRetain)
IDLE(cuCtxGetCurrent) IDLE(cuCtxGetDevice) IDLE(cuCtxPushCurrent_v2) IDLE(cuCtxPopCurrent_v2)
IDLE(cuStreamIsCapturing) IDLE(cuStreamBeginCapture_v2) IDLE(cuStreamEndCapture) IDLE(cuKernelSetAttribute)
}
