// Modules and launches. A "cubin" here holds PTX, which `ptx/` turns into a shared library on first use.
#include <dlfcn.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <fstream>

#include "emulator.h"
#include "launch.h"

struct CUmod_st {
    void *library;
    int gpu;
};

struct CUfunc_st {
    const Kernel *kernel;
    int gpu;
    unsigned most_dynamic_shared_bytes;
};

namespace {

constexpr std::string_view CUBIN_MARK = "\177ELF PTX";
constexpr unsigned USUAL_SHARED_BYTES = 48 << 10, MOST_SHARED_BYTES = 227 << 10, MOST_THREADS = 1024;

void *translated(const std::string &ptx) {
    std::string stem = setting("KERNELS") + "/" + std::to_string(std::hash<std::string>()(ptx));
    std::string library = stem + ".so", source = stem + "." + std::to_string(gettid()) + ".ptx";
    if (access(library.c_str(), R_OK)) {
        std::ofstream(source) << ptx;
        std::string python = setting("PYTHON"), translator = setting("TRANSLATOR");
        const char *command[] = {python.c_str(), "-E", "-S", translator.c_str(),
                                 source.c_str(), library.c_str(), nullptr};
        pid_t child;
        if (!posix_spawn(&child, command[0], nullptr, nullptr, const_cast<char **>(command), environ))
            while (waitpid(child, nullptr, 0) < 0 && errno == EINTR) continue;
        rename(source.c_str(), (stem + ".ptx").c_str());
    }
    return dlopen(library.c_str(), RTLD_NOW);
}

// The GPUs are not peers, so a kernel that is handed another's memory would fault on it.
void fault_on_foreign_pointer(const std::string &argument, int gpu) {
    if (argument.size() != sizeof(void *)) return;
    const Range *range = find_range(*(void *const *)argument.data());
    if (range && range->on_gpu() && range->gpu != gpu)
        fault(CUDA_ERROR_ILLEGAL_ADDRESS, "a kernel was given another GPU's memory");
}

}  // namespace

EXPORT CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    // Translating takes a while, so it happens outside the lock.
    std::string_view text = (const char *)image;
    void *library = text.starts_with(CUBIN_MARK) ? translated(std::string(text.substr(CUBIN_MARK.size()))) : nullptr;
    return driver_call(__func__, Needs::context, [&] {
        require(library, CUDA_ERROR_INVALID_IMAGE);
        *module = new CUmod_st{library, *current_gpu()};
    });
}

EXPORT CUresult cuModuleUnload(CUmodule module) {
    return driver_call(__func__, Needs::initialised, [&] { delete module; });
}

EXPORT CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    return driver_call(__func__, Needs::context, [&] {
        auto kernel = (const Kernel *)dlsym(module->library, (std::string("kernel_") + name).c_str());
        require(kernel, CUDA_ERROR_NOT_FOUND);
        *function = new CUfunc_st{kernel, module->gpu, USUAL_SHARED_BYTES - kernel->static_shared_bytes};
    });
}

EXPORT CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
    return driver_call(__func__, Needs::context, [&] {
        require(which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, CUDA_ERROR_NOT_SUPPORTED);
        require(value >= 0 && value + function->kernel->static_shared_bytes <= MOST_SHARED_BYTES);
        function->most_dynamic_shared_bytes = value;
    });
}

EXPORT CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction function) {
    return driver_call(__func__, Needs::context, [&] {
        switch (which) {
            case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: *value = MOST_THREADS; break;
            case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: *value = function->kernel->static_shared_bytes; break;
            case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: *value = function->most_dynamic_shared_bytes; break;
            default: throw Failure{CUDA_ERROR_NOT_SUPPORTED};
        }
    });
}

EXPORT CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                               unsigned block_y, unsigned block_z, unsigned dynamic_shared_bytes, CUstream stream,
                               void **arguments, void **) {
    return driver_call(__func__, Needs::context, [&] {
        const Kernel *kernel = function->kernel;
        int gpu = function->gpu;
        require(gpu == *current_gpu() && gpu == gpu_of(stream), CUDA_ERROR_INVALID_HANDLE);
        require(grid_x && grid_y && grid_z && grid_x <= INT32_MAX && grid_y <= UINT16_MAX && grid_z <= UINT16_MAX);
        uint64_t threads = uint64_t(block_x) * block_y * block_z;
        require(threads && threads <= MOST_THREADS && block_z <= 64);
        require(dynamic_shared_bytes <= function->most_dynamic_shared_bytes);

        std::vector<std::string> values;
        for (unsigned i = 0; i < kernel->parameter_count; i++)
            values.emplace_back((const char *)arguments[i], kernel->parameter_bytes[i]);
        Launch launch = {
            .grid = {grid_x, grid_y, grid_z},
            .block = {block_x, block_y, block_z},
            .shared_bytes = kernel->static_shared_bytes + dynamic_shared_bytes,
            .backwards = int(number_setting("BACKWARDS")),
            .fault = fault,
        };
        enqueue(stream, [=]() mutable {
            std::vector<void *> pointers;
            for (std::string &value : values) fault_on_foreign_pointer(value, gpu), pointers.push_back(value.data());
            launch.arguments = pointers.data();
            kernel->run(&launch);
        });
    });
}

// ---- NVRTC still assembles machine code, and so checks its limits, but hands back the PTX that it came from.
// `site/sitecustomize.py` fills in the pointers to the real functions.

EXPORT int (*real_nvrtcGetPTXSize)(void *program, size_t *size);
EXPORT int (*real_nvrtcGetPTX)(void *program, char *ptx);
int (*real_nvrtcGetPTXSize)(void *, size_t *), (*real_nvrtcGetPTX)(void *, char *);

// CuPy drops a cubin's last byte, so the text ends with two zeros.
EXPORT int nvrtcGetCUBINSize(void *program, size_t *size) {
    int status = real_nvrtcGetPTXSize(program, size);
    *size += CUBIN_MARK.size() + 1;
    return status;
}

EXPORT int nvrtcGetCUBIN(void *program, char *cubin) {
    int status = real_nvrtcGetPTX(program, cubin + CUBIN_MARK.copy(cubin, CUBIN_MARK.size()));
    if (!status) cubin[strlen(cubin) + 1] = '\0';
    return status;
}
