// ATen's kernels and cuBLAS: counted, and never run. A function declared (void) ignores its arguments.
#include <cuda_runtime_api.h>

#include "simulation.h"

cudaError_t __cudaLaunchKernel(void) {
    COUNT(aten_kernels);
    return cudaSuccess;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *kernel, void **arguments) {
    return __cudaLaunchKernel();
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel) {
    *attributes = (struct cudaFuncAttributes){
        .binaryVersion = 10 * CAPABILITY_MAJOR,
        .ptxVersion = 10 * CAPABILITY_MAJOR,
        .maxThreadsPerBlock = THREADS_PER_BLOCK,
        .numRegs = REGISTERS_PER_THREAD,
        .maxDynamicSharedSizeBytes = SHARED_BYTES_ON_REQUEST,
    };
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *kernel, int threads,
                                                                   size_t shared_bytes, unsigned flags) {
    *blocks = THREADS_PER_MULTIPROCESSOR / THREADS_PER_BLOCK;
    return cudaSuccess;
}

int cublasCreate_v2(void **handle) {
    *handle = new_handle();
    return 0;
}

size_t cublasLtGetVersion(void) {
    return 130100;
}

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted, void *algorithms, int *found) {
    *found = 1;
    return 0;
}

#define MATMUL(name)    \
    int name(void) {    \
        COUNT(matmuls); \
        return 0;       \
    }

MATMUL(cublasLtMatmul)
MATMUL(cublasGemmEx)
MATMUL(cublasGemmStridedBatchedEx)
MATMUL(cublasSgemm_v2)
MATMUL(cublasSgemmStridedBatched)
MATMUL(cublasDgemm_v2)
MATMUL(cublasDgemmStridedBatched)
