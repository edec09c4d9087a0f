// The GPUs that this process sees, and their primary contexts.
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <sstream>

#include "emulator.h"

// A GPU, and its primary context, which exists while it has users.
struct CUctx_st {
    int ordinal, machine_number;
    int users = 0;
    bool runtime_is_a_user = false;
    int exclusive_lock = -1;
};

namespace {

auto &gpus = *new std::vector<CUctx_st>;
thread_local std::vector<CUcontext> context_stack;

// It has zeros within, to catch code that takes it for a string. `Emulator.uuid` gives the same bytes.
CUuuid uuid_of(int machine_number) {
    CUuuid uuid;
    for (int i = 0; i < 16; i++) uuid.bytes[i] = char(i % 5 == 4 ? 0 : 0x80 + 16 * machine_number + i);
    return uuid;
}

std::string uuid_text(int machine_number) {
    std::string text = number_setting("MIG") ? "MIG" : "GPU";
    for (int i = 0; i < 16; i++) {
        char digits[4];
        bool starts_group = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
        snprintf(digits, sizeof digits, starts_group ? "-%02x" : "%02x", uint8_t(uuid_of(machine_number).bytes[i]));
        text += digits;
    }
    return text;
}

// An entry of CUDA_VISIBLE_DEVICES is a number, or the start of a UUID.
std::optional<int> named_gpu(const std::string &entry) {
    for (int number = 0; number < number_setting("GPUS"); number++)
        if (entry == std::to_string(number) || (entry.size() > 4 && uuid_text(number).starts_with(entry)))
            return number;
    return {};
}

bool admits_one_process() { return number_setting("EXCLUSIVE") && !number_setting("MPS"); }

CUcontext retain(int gpu) {
    require_gpu(gpu);
    CUctx_st &context = gpus[gpu];
    if (!context.users && admits_one_process()) {
        std::string path = setting("FOLDER") + "/owner-of-" + std::to_string(context.machine_number);
        context.exclusive_lock = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
        if (flock(context.exclusive_lock, LOCK_EX | LOCK_NB)) {
            close(context.exclusive_lock);
            throw Failure{CUDA_ERROR_DEVICE_UNAVAILABLE};
        }
    }
    if (!context.users++) trace("contextCreated", gpu);
    return &context;
}

void set_current(CUcontext context) {
    if (!context_stack.empty()) context_stack.pop_back();
    if (context) context_stack.push_back(context);
}

// An H100's, apart from the settings. The runtime's attributes have the driver's numbers.
int attribute(int which, int gpu) {
    require_gpu(gpu);
    switch (which) {
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return number_setting("CAPABILITY") / 10;
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return number_setting("CAPABILITY") % 10;
        case CU_DEVICE_ATTRIBUTE_COMPUTE_MODE:
            return number_setting("EXCLUSIVE") ? CU_COMPUTEMODE_EXCLUSIVE_PROCESS : CU_COMPUTEMODE_DEFAULT;
        case CU_DEVICE_ATTRIBUTE_MPS_ENABLED: return number_setting("MPS");
        case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
        case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
        case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: return 1024;
        case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: return 64;
        case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return INT32_MAX;
        case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
        case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return UINT16_MAX;
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return 48 << 10;
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return 227 << 10;
        case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return 2048;
        case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return 132;
        case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
        // As on WSL, the last two say yes even where exporting fails.
        case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
        case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
        case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED: return 1;
        default: return 0;
    }
}

constexpr char NAME[] = "Emulated GPU";

}  // namespace

// As the real driver does, this ignores everything from the first entry that names no GPU, and refuses repeats.
void find_gpus() {
    std::vector<int> numbers;
    if (const char *visible = getenv("CUDA_VISIBLE_DEVICES")) {
        std::istringstream entries(visible);
        for (std::string entry; getline(entries, entry, ',') && named_gpu(entry);) {
            require(!std::ranges::count(numbers, *named_gpu(entry)), CUDA_ERROR_INVALID_DEVICE);
            numbers.push_back(*named_gpu(entry));
        }
    } else {
        for (int number = 0; number < number_setting("GPUS"); number++) numbers.push_back(number);
    }
    require(!numbers.empty(), CUDA_ERROR_NO_DEVICE);
    for (int number : numbers) gpus.push_back({int(gpus.size()), number});
}

void require_gpu(int gpu) { require(0 <= gpu && gpu < int(gpus.size()), CUDA_ERROR_INVALID_DEVICE); }

int machine_number(int gpu) { return require_gpu(gpu), gpus[gpu].machine_number; }

std::optional<int> ordinal_of(int machine_number) {
    for (const CUctx_st &gpu : gpus)
        if (gpu.machine_number == machine_number) return gpu.ordinal;
    return {};
}

int gpu_of(CUcontext context) { return require(context, CUDA_ERROR_INVALID_CONTEXT), context->ordinal; }

std::optional<int> current_gpu() {
    if (context_stack.empty() || !context_stack.back()->users) return {};
    return context_stack.back()->ordinal;
}

// Since CUDA 12, choosing a device creates its context.
void set_runtime_gpu(int gpu) {
    require_gpu(gpu);
    if (!gpus[gpu].runtime_is_a_user) retain(gpu)->runtime_is_a_user = true;
    set_current(&gpus[gpu]);
}

// ---- The driver's API

EXPORT CUresult cuDeviceGetCount(int *count) {
    return driver_call(__func__, Needs::initialised, [&] { *count = gpus.size(); });
}

EXPORT CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    return driver_call(__func__, Needs::initialised, [&] { require_gpu(ordinal), *device = ordinal; });
}

EXPORT CUresult cuDeviceGetName(char *name, int length, CUdevice gpu) {
    return driver_call(__func__, Needs::initialised, [&] { require_gpu(gpu), snprintf(name, length, NAME); });
}

EXPORT CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice gpu) {
    return driver_call(__func__, Needs::initialised, [&] { *uuid = uuid_of(machine_number(gpu)); });
}

// Under MIG, the first version names the card that the instances share.
#undef cuDeviceGetUuid
EXPORT CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice gpu) {
    constexpr int CARD = 7;
    return driver_call(__func__, Needs::initialised,
                       [&] { *uuid = uuid_of(number_setting("MIG") ? CARD : machine_number(gpu)); });
}

EXPORT CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice gpu) {
    return driver_call(__func__, Needs::initialised, [&] { *value = attribute(which, gpu); });
}

EXPORT CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice gpu) {
    return driver_call(__func__, Needs::healthy, [&] { *context = retain(gpu); });
}

EXPORT CUresult cuDevicePrimaryCtxRelease(CUdevice gpu) {
    return driver_call(__func__, Needs::initialised, [&] {
        require_gpu(gpu);
        require(gpus[gpu].users, CUDA_ERROR_INVALID_CONTEXT);
        if (--gpus[gpu].users) return;
        if (admits_one_process()) close(gpus[gpu].exclusive_lock);
        trace("contextDestroyed", gpu);
    });
}

EXPORT CUresult cuDevicePrimaryCtxGetState(CUdevice gpu, unsigned *flags, int *active) {
    return driver_call(__func__, Needs::initialised, [&] {
        require_gpu(gpu);
        *flags = 0, *active = gpus[gpu].users > 0;
    });
}

EXPORT CUresult cuCtxPushCurrent(CUcontext context) {
    return driver_call(__func__, Needs::initialised, [&] { require(context), context_stack.push_back(context); });
}

EXPORT CUresult cuCtxPopCurrent(CUcontext *popped) {
    return driver_call(__func__, Needs::initialised, [&] {
        require(!context_stack.empty(), CUDA_ERROR_INVALID_CONTEXT);
        if (popped) *popped = context_stack.back();
        context_stack.pop_back();
    });
}

EXPORT CUresult cuCtxSetCurrent(CUcontext context) {
    return driver_call(__func__, Needs::initialised, [&] { set_current(context); });
}

EXPORT CUresult cuCtxGetCurrent(CUcontext *context) {
    return driver_call(__func__, Needs::initialised,
                       [&] { *context = context_stack.empty() ? nullptr : context_stack.back(); });
}

#undef cuCtxGetDevice
EXPORT CUresult cuCtxGetDevice(CUdevice *gpu) {
    return driver_call(__func__, Needs::context, [&] { *gpu = *current_gpu(); });
}

// ---- The runtime's API

EXPORT cudaError_t cudaGetDeviceCount(int *count) {
    *count = 0;
    return runtime_call(__func__, Needs::initialised, [&] { *count = gpus.size(); });
}

EXPORT cudaError_t cudaGetDevice(int *gpu) {
    return runtime_call(__func__, Needs::initialised, [&] { *gpu = current_gpu().value_or(0); });
}

EXPORT cudaError_t cudaSetDevice(int gpu) {
    return runtime_call(__func__, Needs::initialised, [&] { set_runtime_gpu(gpu); });
}

EXPORT cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr which, int gpu) {
    return runtime_call(__func__, Needs::initialised, [&] { *value = attribute(which, gpu); });
}

EXPORT cudaError_t cudaDeviceCanAccessPeer(int *can, int, int) {
    return runtime_call(__func__, Needs::initialised, [&] { *can = false; });
}
