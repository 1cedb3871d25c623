// A size read back from the device is arbitrary, and the host may try to allocate it. Stop before RAM runs out.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "simulation.h"

#define DEFAULT_LIMIT_MIB 5120

static long resident_mib(void) {
    long pages = 0;
    FILE *statm = fopen("/proc/self/statm", "re");
    if (statm) {
        if (fscanf(statm, "%*d %ld", &pages) != 1) {
            pages = 0;
        }
        fclose(statm);
    }
    return pages * sysconf(_SC_PAGESIZE) >> 20;
}

static void *watch(void *limit) {
    long limit_mib = (long)limit;
    while (resident_mib() <= limit_mib) {
        usleep(50 * 1000);
    }
    fprintf(stderr, "simulated CUDA: stopped above %ld MiB of RAM (SIMULATED_CUDA_RAM_MIB)\n", limit_mib);
    _exit(137);
}

void start_memory_guard(void) {
    static pid_t guarded;  // a thread does not survive a fork
    if (guarded != getpid()) {
        guarded = getpid();
        const char *limit = getenv("SIMULATED_CUDA_RAM_MIB");
        pthread_t watcher;
        pthread_create(&watcher, NULL, watch, (void *)(limit ? atol(limit) : DEFAULT_LIMIT_MIB));
    }
}
