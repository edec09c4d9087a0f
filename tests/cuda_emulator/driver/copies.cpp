// Copies and memsets, which return as early as "API synchronization behavior" in CUDA's manual lets them.
#include <sys/mman.h>

#include <cstring>
#include <memory>

#include "emulator.h"

namespace {

enum class Place { pageable, pinned, gpu };

Place place_of(const void *start, size_t size, int protection) {
    const Range *range = find_range(start);
    if (!range) return Place::pageable;
    require(uintptr_t(start) + size <= range->start + range->size && (range->protection & protection));
    return range->on_gpu() ? Place::gpu : Place::pinned;
}

// Host memory that was unregistered would still be readable here, though not by a GPU.
void fault_unless_reachable(const void *start, Place place) {
    if (place != Place::pageable && !find_range(start))
        fault(CUDA_ERROR_ILLEGAL_ADDRESS, "a queued copy outlived its memory");
}

void copy(void *dst, const void *src, size_t size, cudaMemcpyKind kind, CUstream stream, bool asynchronous) {
    if (!size) return;
    Place to = place_of(dst, size, PROT_WRITE), from = place_of(src, size, PROT_READ);
    if (kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice) require(to == Place::gpu);
    if (kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice) require(from == Place::gpu);

    // Pageable memory is staged before the call returns, but reaches the GPU later.
    std::shared_ptr<std::string> staged;
    if (from == Place::pageable && to == Place::gpu) {
        if (!asynchronous) synchronize_stream(stream);
        staged = std::make_shared<std::string>((const char *)src, size);
    }
    enqueue(stream, [=] {
        fault_unless_reachable(dst, to);
        fault_unless_reachable(src, from);
        memmove(dst, staged ? staged->data() : src, size);
    });
    bool within_host = to != Place::gpu && from != Place::gpu;
    bool uses_pinned = to == Place::pinned || from == Place::pinned;
    if (within_host || to == Place::pageable || (uses_pinned && !asynchronous)) synchronize_stream(stream);
}

void fill(void *dst, int byte, size_t size, CUstream stream) {
    if (!size) return;
    require(place_of(dst, size, PROT_WRITE) == Place::gpu);
    enqueue(stream, [=] { memset(dst, byte, size); });
}

}  // namespace

EXPORT CUresult cuMemcpyHtoD(CUdeviceptr dst, const void *src, size_t size) {
    return driver_call(__func__, Needs::context,
                       [&] { copy((void *)dst, src, size, cudaMemcpyHostToDevice, nullptr, false); });
}

EXPORT CUresult cuMemcpyDtoH(void *dst, CUdeviceptr src, size_t size) {
    return driver_call(__func__, Needs::context,
                       [&] { copy(dst, (void *)src, size, cudaMemcpyDeviceToHost, nullptr, false); });
}

EXPORT CUresult cuMemcpyHtoDAsync(CUdeviceptr dst, const void *src, size_t size, CUstream stream) {
    return driver_call(__func__, Needs::context,
                       [&] { copy((void *)dst, src, size, cudaMemcpyHostToDevice, stream, true); });
}

EXPORT CUresult cuMemcpyAsync(CUdeviceptr dst, CUdeviceptr src, size_t size, CUstream stream) {
    return driver_call(__func__, Needs::context,
                       [&] { copy((void *)dst, (void *)src, size, cudaMemcpyDefault, stream, true); });
}

EXPORT cudaError_t cudaMemcpy(void *dst, const void *src, size_t size, cudaMemcpyKind kind) {
    return runtime_call(__func__, Needs::context, [&] { copy(dst, src, size, kind, nullptr, false); });
}

EXPORT cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t size, cudaMemcpyKind kind, cudaStream_t stream) {
    return runtime_call(__func__, Needs::context, [&] { copy(dst, src, size, kind, stream, true); });
}

EXPORT cudaError_t cudaMemset(void *dst, int byte, size_t size) {
    return runtime_call(__func__, Needs::context, [&] { fill(dst, byte, size, nullptr); });
}

EXPORT cudaError_t cudaMemsetAsync(void *dst, int byte, size_t size, cudaStream_t stream) {
    return runtime_call(__func__, Needs::context, [&] { fill(dst, byte, size, stream); });
}
