// What the parts of the simulated device share. The entry points that no file here defines return success.
#pragma once

// device.py reads this through ctypes. Keep the two in the same order.
struct counts {
    long aten_kernels;
    long triton_kernels;
    long matmuls;
    long copies;
    long host_syncs;
    long event_waits;
    long graph_launches;
};
extern struct counts simulated_cuda_counts;

// The autograd engine launches from threads of its own.
#define COUNT(field) __atomic_fetch_add(&simulated_cuda_counts.field, 1, __ATOMIC_RELAXED)

// The limits of an H100, but with enough memory to measure a job that would not fit on one.
#define MEMORY_BYTES (400UL << 30)
#define CUDA_RELEASE 13000
enum {
    CAPABILITY_MAJOR = 9,
    MULTIPROCESSORS = 132,
    WARP_SIZE = 32,
    THREADS_PER_BLOCK = 1024,
    THREADS_PER_MULTIPROCESSOR = 2048,
    REGISTERS = 64 << 10,
    REGISTERS_PER_THREAD = 32,
    SHARED_BYTES_PER_BLOCK = 48 << 10,
    SHARED_BYTES_ON_REQUEST = 227 << 10,
    SHARED_BYTES_PER_MULTIPROCESSOR = 228 << 10,
    MEMORY_BUS_BITS = 5120,
};

// A distinct, non-null value for a stream, an event, a module or a graph. Nothing is behind it.
void *new_handle(void);

// The runtime and the driver number their device attributes alike.
int device_attribute(int attribute);

void start_memory_guard(void);
