/* Device memory, pinned host memory, and the copies between them. */
#include <pthread.h>

#include "../addresses.h"
#include "runtime.h"

typedef struct PinnedRange {
    const char *start;
    size_t bytes;
    struct PinnedRange *next;
} PinnedRange;

static PinnedRange *pinned_ranges;
static pthread_mutex_t pinned_lock = PTHREAD_MUTEX_INITIALIZER;

static int is_on_device(const void *address) { return ordinal_at((uint64_t)address) >= 0; }

cudaError_t cudaMalloc(void **address, size_t bytes) {
    CUresult result = enter_context();
    if (!result) result = cuMemAlloc((CUdeviceptr *)address, bytes);
    return note_error(result);
}

cudaError_t cudaFree(void *address) {
    CUresult result = enter_context();
    if (!result && address) result = cuMemFree((CUdeviceptr)address);
    return note_error(result);
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    CUresult result = enter_context();
    if (!result) result = cuMemGetInfo(free_bytes, total_bytes);
    return note_error(result);
}

cudaError_t cudaHostRegister(void *start, size_t bytes, unsigned flags) {
    PinnedRange *range = malloc(sizeof *range);
    pthread_mutex_lock(&pinned_lock);
    *range = (PinnedRange){start, bytes, pinned_ranges};
    pinned_ranges = range;
    pthread_mutex_unlock(&pinned_lock);
    return note_error(enter_context());
}

cudaError_t cudaHostUnregister(void *start) {
    pthread_mutex_lock(&pinned_lock);
    PinnedRange **link = &pinned_ranges;
    while (*link && (*link)->start != start) link = &(*link)->next;
    PinnedRange *range = *link;
    if (range) *link = range->next;
    pthread_mutex_unlock(&pinned_lock);
    if (!range) return note_error(cudaErrorHostMemoryNotRegistered);
    free(range);
    return cudaSuccess;
}

static int is_pinned(const char *address) {
    int found = 0;
    pthread_mutex_lock(&pinned_lock);
    for (PinnedRange *range = pinned_ranges; range && !found; range = range->next)
        found = address >= range->start && address < range->start + range->bytes;
    pthread_mutex_unlock(&pinned_lock);
    return found;
}

cudaError_t cudaHostAlloc(void **address, size_t bytes, unsigned flags) {
    enum { PAGE_BYTES = 4096 };
    if (posix_memalign(address, PAGE_BYTES, bytes)) return note_error(cudaErrorMemoryAllocation);
    return cudaHostRegister(*address, bytes, flags);
}

cudaError_t cudaFreeHost(void *address) {
    if (!address) return cudaSuccess;
    cudaError_t error = cudaHostUnregister(address);
    if (!error) free(address);
    return error;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *address) {
    *attributes = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered};
    if (is_on_device(address)) {
        attributes->type = cudaMemoryTypeDevice;
        attributes->device = ordinal_at((uint64_t)address);
        attributes->devicePointer = (void *)address;
    } else if (is_pinned(address)) {
        attributes->type = cudaMemoryTypeHost;
        attributes->hostPointer = (void *)address;
    }
    return cudaSuccess;
}

cudaError_t cudaMemcpy(void *target, const void *source, size_t bytes, enum cudaMemcpyKind kind) {
    if (is_on_device(target)) return cudaSuccess;
    if (is_on_device(source)) memset(target, 0, bytes);
    else memcpy(target, source, bytes);
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t bytes, enum cudaMemcpyKind kind, cudaStream_t stream) {
    return cudaMemcpy(target, source, bytes, kind);
}

SUCCEEDS(cudaMemcpyPeerAsync)
SUCCEEDS(cudaMemcpyToSymbol)
SUCCEEDS(cudaMemset)
SUCCEEDS(cudaMemsetAsync)
