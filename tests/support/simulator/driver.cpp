// Stands in for NVRTC and the CUDA driver. A "cubin" is the source itself, which `build` turns into
// a host function when it is loaded. A block's threads take turns, each on a stack of its own.
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "threads.hpp"

Position threadIdx, blockIdx, gridDim;

namespace {

using Kernel = void (*)(void** parameters);
enum State { AT_BARRIER, AT_SHUFFLE, ENDED };
constexpr unsigned WARP = 32, MOST_THREADS = 1024, STACK_WORDS = 1 << 14;

struct Thread {
    void* top;
    State state;
    unsigned shuffles;
    // Two, as a thread reaches the next shuffle before later ones have read this one's.
    unsigned long long offered[2];
    alignas(16) void* stack[STACK_WORDS];
};

Thread threads[MOST_THREADS];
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

void run_block(unsigned count, bool backwards) {
    for (Thread* thread = threads; thread < threads + count; ++thread) {
        thread->stack[STACK_WORDS - 2] = (void*)start;
        thread->top = thread->stack + STACK_WORDS - 8;
        thread->shuffles = 0;
    }
    const unsigned warps = (count + WARP - 1) / WARP;
    for (unsigned ended = 0; ended < warps;) {
        if (ended > 0) fail("only some warps reach a barrier");
        for (unsigned n = 0; n < warps; ++n) {
            const unsigned first = (backwards ? warps - 1 - n : n) * WARP;
            ended += run_warp(first, first + WARP < count ? first + WARP : count) == ENDED;
        }
    }
}

}  // namespace

void __syncthreads() { pause(AT_BARRIER); }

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

int cuLaunchKernelEx(const Position* shape, Kernel kernel, void** parameters) {
    const unsigned count = shape[1].x;
    gridDim = shape[0], running = kernel, arguments = parameters, failed_check = nullptr;
    if (count > MOST_THREADS || gridDim.y > 65535 || gridDim.z > 65535) return 1;
    if (!count || !gridDim.x || !gridDim.y || !gridDim.z) return 1;
    bool backwards = false;
    for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z)
        for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)
            for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) run_block(count, backwards ^= true);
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
