// What happens around every call: the lock, initialisation, injected and fatal statuses, and the trace.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <map>
#include <mutex>
#include <set>

#include "emulator.h"

namespace {

// Objects are never destroyed, here and elsewhere, because threads may still call the driver during exit.
std::mutex &lock = *new std::mutex;
std::atomic<pid_t> initialised_by;
CUresult fatal_status;

// Those after which, says cuda.h, "the process must be terminated and relaunched", and a failed assertion.
bool is_fatal(int status) {
    return std::set{226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911}.count(status);
}

// Takes the last of the statuses that a test has left in a file.
CUresult pop_status(const std::string &path) {
    CUresult status = CUDA_SUCCESS;
    int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
    if (file < 0) return status;
    flock(file, LOCK_EX);
    off_t last = lseek(file, -off_t(sizeof status), SEEK_END);
    if (last >= 0 && (read(file, &status, sizeof status) < 0 || ftruncate(file, last))) perror("CUDA emulator");
    close(file);
    return status;
}

void fail_if_injected(const std::string &name) {
    std::string path = setting("FOLDER") + "/injected/" + name;
    for (const std::string &file : {path + "." + std::to_string(getpid()), path}) {
        CUresult status = pop_status(file);
        if (is_fatal(status)) poison(status, "a fatal status was injected");
        require(status == CUDA_SUCCESS, status);
    }
}

void initialise() {
    if (!initialised_by) find_gpus();
    initialised_by = getpid();
}

CUresult call(std::string name, Needs needs, bool initialises, const Body &body) {
    // A forked child may have inherited the lock while another thread held it.
    if (initialised_by && initialised_by != getpid()) return CUDA_ERROR_NOT_INITIALIZED;
    std::lock_guard held(lock);
    name = name.substr(0, name.find("_v"));
    CUresult status = CUDA_SUCCESS;
    try {
        fail_if_injected(name);
        if (initialises) initialise();
        if (needs >= Needs::initialised) require(initialised_by, CUDA_ERROR_NOT_INITIALIZED);
        if (needs >= Needs::healthy) require_healthy();
        if (needs >= Needs::context && initialises) set_runtime_gpu(current_gpu().value_or(0));
        if (needs >= Needs::context) require(current_gpu().has_value(), CUDA_ERROR_INVALID_CONTEXT);
        body();
    } catch (const Failure &failure) {
        status = failure.status;
    }
    trace(name, current_gpu().value_or(-1), status);
    return status;
}

CUresult describe(CUresult status, const char **text) {
    static const auto &texts = *new std::map<int, const char *>{
        {1, "invalid argument"},
        {2, "out of memory"},
        {46, "CUDA-capable device(s) is/are busy or unavailable"},
        {201, "invalid device context"},
        {700, "an illegal memory access was encountered"},
        {716, "misaligned address"},
    };
    *text = texts.count(status) ? texts.at(status) : "see cuda.h";
    return CUDA_SUCCESS;
}

}  // namespace

CUresult driver_call(const char *name, Needs needs, const Body &body) { return call(name, needs, false, body); }

cudaError_t runtime_call(const char *name, Needs needs, const Body &body) {
    return cudaError_t(call(name, needs, needs != Needs::nothing, body));
}

void trace(const std::string &name, int gpu, CUresult status) {
    static int file = open((setting("FOLDER") + "/trace").c_str(), O_WRONLY | O_APPEND | O_CLOEXEC);
    dprintf(file, "%d %s %d %d\n", getpid(), name.c_str(), gpu, status);
}

void poison(CUresult status, const char *why) {
    fprintf(stderr, "CUDA emulator: %s\n", why);
    fatal_status = status;
}

void require_healthy() { require(fatal_status == CUDA_SUCCESS, fatal_status); }

std::string setting(const char *name) {
    const char *value = getenv((std::string("CUDA_EMULATOR_") + name).c_str());
    if (!value) fprintf(stderr, "CUDA emulator: CUDA_EMULATOR_%s is not set\n", name), abort();
    return value;
}

EXPORT CUresult cuInit(unsigned flags) {
    return call(__func__, Needs::initialised, true, [&] { require(flags == 0); });
}

EXPORT CUresult cuDriverGetVersion(int *version) { return *version = CUDA_VERSION, CUDA_SUCCESS; }
EXPORT cudaError_t cudaDriverGetVersion(int *version) { return *version = CUDA_VERSION, cudaSuccess; }
EXPORT cudaError_t cudaRuntimeGetVersion(int *version) { return *version = CUDART_VERSION, cudaSuccess; }
EXPORT cudaError_t cudaGetLastError() { return cudaError_t(fatal_status); }
EXPORT CUresult cuGetErrorString(CUresult status, const char **text) { return describe(status, text); }

EXPORT CUresult cuGetErrorName(CUresult status, const char **name) {
    static thread_local char text[32];
    snprintf(text, sizeof text, "CUDA_ERROR_%d", status);
    return *name = text, CUDA_SUCCESS;
}

// NVRTC and the real runtime ask for the driver's private tables, and do without.
EXPORT CUresult cuGetExportTable(const void **table, const CUuuid *) {
    return *table = nullptr, CUDA_ERROR_NOT_SUPPORTED;
}

// This is how cuda-bindings finds every other function.
EXPORT CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t,
                                 CUdriverProcAddressQueryResult *result) {
    static void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    bool wants_first_version = std::string(name) == "cuDeviceGetUuid" && version < 11040;
    *function = wants_first_version ? nullptr : dlsym(self, (std::string(name) + "_v2").c_str());
    if (!*function) *function = dlsym(self, name);
    if (result) *result = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}
