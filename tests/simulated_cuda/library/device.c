// Which devices there are, and what they can do.
#include <cuda_runtime_api.h>
#include <stdlib.h>

#include "simulation.h"

struct counts simulated_cuda_counts;
static __thread int current_device;

void *new_handle(void) {
    static long last = 4096;
    return (void *)__atomic_add_fetch(&last, 64, __ATOMIC_RELAXED);
}

cudaError_t cudaGetDeviceCount(int *count) {
    start_memory_guard();  // here, so that it spares the compilers that inherit this library
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    const char *wanted = getenv("SIMULATED_CUDA_DEVICES");
    if (visible && !*visible) {
        *count = 0;
    } else {
        *count = wanted ? atoi(wanted) : 1;
    }
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device) {
    *device = current_device;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    current_device = device;
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *version) {
    *version = CUDA_RELEASE;
    return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int *version) {
    *version = CUDA_RELEASE;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    *properties = (struct cudaDeviceProp){
        .name = "Simulated CUDA device",
        .major = CAPABILITY_MAJOR,
        .totalGlobalMem = MEMORY_BYTES,
        .multiProcessorCount = MULTIPROCESSORS,
        .warpSize = WARP_SIZE,
        .maxThreadsPerBlock = THREADS_PER_BLOCK,
        .maxThreadsPerMultiProcessor = THREADS_PER_MULTIPROCESSOR,
        .maxBlocksPerMultiProcessor = 32,
        .maxThreadsDim = {THREADS_PER_BLOCK, THREADS_PER_BLOCK, 64},
        .maxGridSize = {0x7fffffff, 0xffff, 0xffff},
        .regsPerBlock = REGISTERS,
        .regsPerMultiprocessor = REGISTERS,
        .sharedMemPerBlock = SHARED_BYTES_PER_BLOCK,
        .sharedMemPerBlockOptin = SHARED_BYTES_ON_REQUEST,
        .sharedMemPerMultiprocessor = SHARED_BYTES_PER_MULTIPROCESSOR,
        .memoryBusWidth = MEMORY_BUS_BITS,
        .l2CacheSize = 1 << 20,  // small: autotuning allocates this much, which would show in a peak
    };
    return cudaSuccess;
}

int device_attribute(int attribute) {
    switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return CAPABILITY_MAJOR;
    case cudaDevAttrMultiProcessorCount: return MULTIPROCESSORS;
    case cudaDevAttrWarpSize: return WARP_SIZE;
    case cudaDevAttrMaxGridDimX: return 0x7fffffff;
    case cudaDevAttrMaxThreadsPerBlock: return THREADS_PER_BLOCK;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return THREADS_PER_MULTIPROCESSOR;
    case cudaDevAttrMaxRegistersPerBlock: return REGISTERS;
    case cudaDevAttrMaxRegistersPerMultiprocessor: return REGISTERS;
    case cudaDevAttrMaxSharedMemoryPerBlock: return SHARED_BYTES_PER_BLOCK;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return SHARED_BYTES_ON_REQUEST;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return SHARED_BYTES_PER_MULTIPROCESSOR;
    case cudaDevAttrGlobalMemoryBusWidth: return MEMORY_BUS_BITS;
    case cudaDevAttrClockRate: return 1980000;  // kHz
    case cudaDevAttrMemoryClockRate: return 2619000;
    default: return 0;
    }
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
    *value = device_attribute(attribute);
    return cudaSuccess;
}

const char *cudaGetErrorString(cudaError_t error) {
    switch (error) {
    case cudaErrorStreamCaptureUnsupported: return "the host waited for the device during a graph capture";
    case cudaErrorMemoryAllocation: return "out of address space";
    default: return "an error of the simulated device";
    }
}

const char *cudaGetErrorName(cudaError_t error) {
    return "cudaErrorSimulated";
}
