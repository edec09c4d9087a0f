// GPU memory is host memory: a memfd if it can be exported, and otherwise anonymous pages.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <map>

#include "emulator.h"

namespace {

constexpr size_t GRANULARITY = 2 << 20, PAGE = 4096;
// New memory is not zeroed on a GPU. Soiling all of it would take too long, so only its start is.
constexpr size_t SOILED_BYTES = 2 << 20;
constexpr char SOIL = '\xCD';

struct Allocation {
    int file, gpu;
    size_t size;
};

auto &ranges = *new std::map<uintptr_t, Range>;
auto &reservations = *new std::map<uintptr_t, size_t>;
auto &allocations = *new std::map<CUmemGenericAllocationHandle, Allocation>;

size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

size_t total_bytes() { return size_t(number_setting("MEMORY_MIB")) << 20; }

size_t free_bytes(int gpu) {
    size_t used = 0;
    for (const auto &[_, range] : ranges) used += range.on_gpu() && range.gpu == gpu ? range.size : 0;
    return total_bytes() - std::min(used, total_bytes());
}

bool overlaps_a_range(uintptr_t start, size_t size) {
    auto next = ranges.lower_bound(start);
    return find_range((void *)start) || (next != ranges.end() && next->first < start + size);
}

// Addresses are never given back, so that work which outlives its memory always faults.
void retire(uintptr_t start, size_t size) {
    mmap((void *)start, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
}

// Inaccessible pages follow, to catch an overrun.
uintptr_t reserve(size_t size, size_t alignment) {
    void *start = mmap(nullptr, size + 2 * alignment, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    require(start != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
    return round_up(uintptr_t(start), alignment);
}

void *allocate(size_t size, Range::Kind kind) {
    forbid_during_strict_capture();
    if (!size) return nullptr;
    require(kind == Range::pinned || size <= free_bytes(*current_gpu()), CUDA_ERROR_OUT_OF_MEMORY);
    uintptr_t start = reserve(round_up(size, PAGE), PAGE);
    require(!mprotect((void *)start, size, PROT_READ | PROT_WRITE), CUDA_ERROR_OUT_OF_MEMORY);
    ranges[start] = {start, size, kind, *current_gpu(), PROT_READ | PROT_WRITE};
    return memset((void *)start, SOIL, std::min(size, SOILED_BYTES));
}

// Unlike unmapping, freeing waits for the GPU.
void release(void *start, Range::Kind kind) {
    if (!start) return;
    auto found = ranges.find(uintptr_t(start));
    require(found != ranges.end() && found->second.kind == kind);
    forbid_during_strict_capture();
    synchronize_gpu(found->second.gpu);
    retire(found->first, found->second.size);
    ranges.erase(found);
}

void register_host(void *start, size_t size) {
    require(start && size);
    require(!overlaps_a_range(uintptr_t(start), size), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    ranges[uintptr_t(start)] = {uintptr_t(start), size, Range::registered, *current_gpu(), PROT_READ | PROT_WRITE};
}

void unregister_host(void *start) {
    auto found = ranges.find(uintptr_t(start));
    require(found != ranges.end() && found->second.kind == Range::registered, CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
    ranges.erase(found);
}

CUmemGenericAllocationHandle adopt(Allocation allocation) {
    static CUmemGenericAllocationHandle last;
    require(allocation.file >= 0, CUDA_ERROR_OPERATING_SYSTEM);
    allocations[++last] = allocation;
    return last;
}

const Allocation &allocation_of(CUmemGenericAllocationHandle handle) {
    require(allocations.count(handle));
    return allocations[handle];
}

Range &whole_mapping(CUdeviceptr start, size_t size) {
    require(ranges.count(start) && ranges[start].kind == Range::mapped && ranges[start].size == size);
    return ranges[start];
}

}  // namespace

const Range *find_range(const void *address) {
    auto after = ranges.upper_bound(uintptr_t(address));
    if (after == ranges.begin()) return nullptr;
    const Range &range = std::prev(after)->second;
    return uintptr_t(address) < range.start + range.size ? &range : nullptr;
}

// ---- Virtual memory management

EXPORT CUresult cuMemGetAllocationGranularity(size_t *bytes, const CUmemAllocationProp *,
                                              CUmemAllocationGranularity_flags) {
    return driver_call(__func__, Needs::healthy, [&] { *bytes = GRANULARITY; });
}

EXPORT CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *properties,
                            unsigned long long flags) {
    return driver_call(__func__, Needs::healthy, [&] {
        require(size && size % GRANULARITY == 0 && !flags);
        require(properties->type == CU_MEM_ALLOCATION_TYPE_PINNED);
        require(properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE);
        require(properties->requestedHandleTypes == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
        require(number_setting("EXPORTS"), CUDA_ERROR_NOT_SUPPORTED);
        int gpu = properties->location.id;
        // The name tells an importer which GPU the memory is on.
        std::string name = "emulated-gpu-" + std::to_string(machine_number(gpu));
        require(size <= free_bytes(gpu), CUDA_ERROR_OUT_OF_MEMORY);
        *handle = adopt({memfd_create(name.c_str(), MFD_CLOEXEC), gpu, size});
        int file = allocations[*handle].file;
        std::string soil(SOILED_BYTES, SOIL);
        require(write(file, soil.data(), soil.size()) > 0 && !ftruncate(file, size), CUDA_ERROR_OUT_OF_MEMORY);
    });
}

EXPORT CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    return driver_call(__func__, Needs::healthy, [&] {
        close(allocation_of(handle).file);
        allocations.erase(handle);
    });
}

EXPORT CUresult cuMemExportToShareableHandle(void *descriptor, CUmemGenericAllocationHandle handle,
                                             CUmemAllocationHandleType type, unsigned long long flags) {
    return driver_call(__func__, Needs::healthy, [&] {
        require(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && !flags);
        *(int *)descriptor = fcntl(allocation_of(handle).file, F_DUPFD_CLOEXEC, 0);
        require(*(int *)descriptor >= 0, CUDA_ERROR_OPERATING_SYSTEM);
    });
}

EXPORT CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *descriptor,
                                               CUmemAllocationHandleType type) {
    return driver_call(__func__, Needs::healthy, [&] {
        int file = intptr_t(descriptor), number;
        char name[64] = "";
        struct stat status;
        require(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && !fstat(file, &status));
        require(readlink(("/proc/self/fd/" + std::to_string(file)).c_str(), name, sizeof name - 1) > 0);
        require(sscanf(name, "/memfd:emulated-gpu-%d", &number) == 1);
        require(ordinal_of(number).has_value(), CUDA_ERROR_INVALID_DEVICE);
        *handle = adopt({fcntl(file, F_DUPFD_CLOEXEC, 0), *ordinal_of(number), size_t(status.st_size)});
    });
}

EXPORT CUresult cuMemAddressReserve(CUdeviceptr *start, size_t size, size_t, CUdeviceptr, unsigned long long flags) {
    return driver_call(__func__, Needs::healthy, [&] {
        require(size && size % GRANULARITY == 0 && !flags);
        *start = reserve(size, GRANULARITY);
        reservations[*start] = size;
    });
}

EXPORT CUresult cuMemAddressFree(CUdeviceptr start, size_t size) {
    return driver_call(__func__, Needs::healthy, [&] {
        require(reservations.count(start) && reservations[start] == size && !overlaps_a_range(start, size));
        reservations.erase(start);
    });
}

EXPORT CUresult cuMemMap(CUdeviceptr start, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                         unsigned long long flags) {
    return driver_call(__func__, Needs::healthy, [&] {
        const Allocation &allocation = allocation_of(handle);
        require(!flags && reservations.count(start) && size <= reservations[start] && !overlaps_a_range(start, size));
        require(!offset && size == allocation.size, CUDA_ERROR_NOT_SUPPORTED);
        void *mapped = mmap((void *)start, size, PROT_NONE, MAP_SHARED | MAP_FIXED, allocation.file, 0);
        require(mapped != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
        madvise(mapped, size, MADV_DONTFORK);
        ranges[start] = {start, size, Range::mapped, allocation.gpu, PROT_NONE};
    });
}

EXPORT CUresult cuMemSetAccess(CUdeviceptr start, size_t size, const CUmemAccessDesc *access, size_t count) {
    return driver_call(__func__, Needs::healthy, [&] {
        Range &range = whole_mapping(start, size);
        require(count == 1 && access->location.type == CU_MEM_LOCATION_TYPE_DEVICE);
        require(access->location.id == range.gpu, CUDA_ERROR_INVALID_DEVICE);  // the GPUs are not peers
        mprotect((void *)start, size, range.protection = access->flags);
    });
}

EXPORT CUresult cuMemUnmap(CUdeviceptr start, size_t size) {
    return driver_call(__func__, Needs::healthy, [&] {
        whole_mapping(start, size);
        retire(start, size);
        ranges.erase(start);
    });
}

// ---- Plain allocations, in the driver's API and then the runtime's

EXPORT CUresult cuMemGetInfo(size_t *free, size_t *total) {
    return driver_call(__func__, Needs::context, [&] { *free = free_bytes(*current_gpu()), *total = total_bytes(); });
}

EXPORT CUresult cuMemAlloc(CUdeviceptr *start, size_t size) {
    return driver_call(__func__, Needs::context, [&] {
        require(size);
        *start = CUdeviceptr(allocate(size, Range::allocated));
    });
}

EXPORT CUresult cuMemFree(CUdeviceptr start) {
    return driver_call(__func__, Needs::context, [&] { release((void *)start, Range::allocated); });
}

EXPORT CUresult cuPointerGetAttribute(void *value, CUpointer_attribute which, CUdeviceptr address) {
    return driver_call(__func__, Needs::healthy, [&] {
        const Range *range = find_range((void *)address);
        require(range);
        switch (which) {
            case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: *(int *)value = range->gpu; break;
            case CU_POINTER_ATTRIBUTE_IS_MANAGED: *(bool *)value = false; break;
            case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
                *(int *)value = range->on_gpu() ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
                break;
            default: throw Failure{CUDA_ERROR_NOT_SUPPORTED};
        }
    });
}

EXPORT cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    return runtime_call(__func__, Needs::context, [&] { *free = free_bytes(*current_gpu()), *total = total_bytes(); });
}

EXPORT cudaError_t cudaMalloc(void **start, size_t size) {
    return runtime_call(__func__, Needs::context, [&] { *start = allocate(size, Range::allocated); });
}

EXPORT cudaError_t cudaFree(void *start) {
    return runtime_call(__func__, Needs::context, [&] { release(start, Range::allocated); });
}

EXPORT cudaError_t cudaHostAlloc(void **start, size_t size, unsigned) {
    return runtime_call(__func__, Needs::context, [&] { *start = allocate(size, Range::pinned); });
}

EXPORT cudaError_t cudaFreeHost(void *start) {
    return runtime_call(__func__, Needs::context, [&] { release(start, Range::pinned); });
}

EXPORT cudaError_t cudaHostRegister(void *start, size_t size, unsigned) {
    return runtime_call(__func__, Needs::context, [&] { register_host(start, size); });
}

EXPORT cudaError_t cudaHostUnregister(void *start) {
    return runtime_call(__func__, Needs::context, [&] { unregister_host(start); });
}

EXPORT cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *address) {
    return runtime_call(__func__, Needs::healthy, [&] {
        *attributes = {.type = cudaMemoryTypeUnregistered, .device = cudaInvalidDeviceId};
        if (const Range *range = find_range(address)) {
            attributes->type = range->on_gpu() ? cudaMemoryTypeDevice : cudaMemoryTypeHost;
            attributes->device = range->gpu;
            attributes->devicePointer = const_cast<void *>(address);
            attributes->hostPointer = range->on_gpu() ? nullptr : attributes->devicePointer;
        }
    });
}
