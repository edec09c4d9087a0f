// What the driver's files share. Each section names the file that defines it. The other two are
// copies.cpp, for copies and memsets, and kernels.cpp, for modules and launches.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#define EXPORT extern "C" __attribute__((visibility("default")))

// ---- calls.cpp: what happens around every call

// Thrown to end a call with a status. The runtime's statuses have the driver's numbers.
struct Failure {
    CUresult status;
};

inline void require(bool condition, CUresult status = CUDA_ERROR_INVALID_VALUE) {
    if (!condition) throw Failure{status};
}

enum class Needs {
    nothing,
    initialised,  // cuInit has succeeded in this very process
    healthy,      // and no fatal error has happened since
    context,      // and the calling thread has a current context
};

using Body = std::function<void()>;

// Both run `body` under the emulator's one lock, unless a status was injected, and add the call to the trace.
CUresult driver_call(const char *name, Needs needs, const Body &body);
// The runtime initialises the driver, and makes a context current, by itself.
cudaError_t runtime_call(const char *name, Needs needs, const Body &body);

void trace(const std::string &name, int gpu, CUresult status = CUDA_SUCCESS);
// From now on, every call that needs a healthy process fails with `status`.
void poison(CUresult status, const char *why);
void require_healthy();

// The value of CUDA_EMULATOR_<name>.
std::string setting(const char *name);
inline long number_setting(const char *name) { return std::stol(setting(name)); }

// ---- devices.cpp: GPUs and their primary contexts. A `gpu` is always this process's ordinal.

void find_gpus();
void require_gpu(int gpu);
int machine_number(int gpu);
std::optional<int> ordinal_of(int machine_number);
int gpu_of(CUcontext context);
std::optional<int> current_gpu();
void set_runtime_gpu(int gpu);

// ---- memory.cpp: the address space

struct Range {
    uintptr_t start;
    size_t size;
    enum Kind { mapped, allocated, pinned, registered } kind;
    int gpu;
    int protection;  // mprotect's flags, which have the values of CUmemAccess_flags

    bool on_gpu() const { return kind == mapped || kind == allocated; }
};

// Null for pageable host memory.
const Range *find_range(const void *address);

// ---- streams.cpp: queued work

// Also resolves the null stream, to the current context's.
int gpu_of(CUstream stream);
// `work` runs when something waits for it, and no sooner.
void enqueue(CUstream stream, Body work);
void synchronize_stream(CUstream stream);
void synchronize_gpu(int gpu);
// Called by whatever the manual calls "potentially unsafe" during a capture.
void forbid_during_strict_capture();

// ---- faults.cpp: stray accesses

// Runs queued work. A stray access or a call to `fault` ends it, and poisons the process.
void run_guarded(const Body &work);
[[noreturn]] void fault(int status, const char *why);
