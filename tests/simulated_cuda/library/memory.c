// Device memory is address space that nothing touches, so a tensor of any size costs no RAM.
#include <cuda_runtime_api.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

#include "simulation.h"

#define ALIGNMENT (2UL << 20)

// Small transfers do move their bytes: scalars, seeds and shapes make the round trip intact.
#define LARGEST_REAL_TRANSFER (64UL << 10)

// Kept just below each allocation, for cudaFree.
struct mapping {
    void *start;
    size_t bytes;
};

cudaError_t cudaMalloc(void **pointer, size_t bytes) {
    size_t padded = bytes + ALIGNMENT;
    void *start = mmap(NULL, padded, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) {
        return cudaErrorMemoryAllocation;
    }
    madvise(start, padded, MADV_NOHUGEPAGE);  // or one written scalar would cost 2 MiB
    *pointer = (void *)(((uintptr_t)start / ALIGNMENT + 1) * ALIGNMENT);
    ((struct mapping *)*pointer)[-1] = (struct mapping){start, padded};
    return cudaSuccess;
}

cudaError_t cudaFree(void *pointer) {
    if (pointer) {
        struct mapping mapping = ((struct mapping *)pointer)[-1];
        munmap(mapping.start, mapping.bytes);
    }
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **pointer, size_t bytes, unsigned flags) {
    return cudaMalloc(pointer, bytes);
}

cudaError_t cudaFreeHost(void *pointer) {
    return cudaFree(pointer);
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    *free = *total = MEMORY_BYTES;
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer) {
    *attributes = (struct cudaPointerAttributes){.type = cudaMemoryTypeDevice};
    return cudaGetDevice(&attributes->device);
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
    COUNT(copies);
    if (bytes <= LARGEST_REAL_TRANSFER) {
        memmove(to, from, bytes);
    }
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind, cudaStream_t stream) {
    return cudaMemcpy(to, from, bytes, kind);
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t bytes, cudaStream_t stream) {
    COUNT(copies);
    if (bytes <= LARGEST_REAL_TRANSFER) {
        memset(to, value, bytes);
    }
    return cudaSuccess;
}
