/* libcuda.so.1: initialisation, contexts and memory. */
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "gpus.h"

enum { CONTEXT_MB = 300, GRANULE_BYTES = 2 * MB, HEADER_BYTES = 4096 };

struct allocation {
    int gpu;
    size_t size;
};

/* The start of CUmemAllocationProp. */
struct placement {
    int type, handle_types, location_type, device;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pid_t initialised_in;
static int device_count, gpus[MAX_GPUS];
static bool has_context[MAX_GPUS];
static __thread int device;

static void log_call(const char *name) {
    int fd = state_open(O_WRONLY | O_CREAT | O_APPEND, "calls");
    dprintf(fd, "%d %s\n", getpid(), name);
    close(fd);
}

static void find_visible_gpus(void) {
    int count = state_number("count"), gpu;
    const char *entry = getenv("CUDA_VISIBLE_DEVICES");
    if (!entry)
        for (; device_count < count; device_count++) gpus[device_count] = device_count;
    while (entry && (sscanf(entry, "%*3[A-Z]-%d", &gpu) == 1 || sscanf(entry, "%d", &gpu) == 1)) {
        if (gpu < 0 || gpu >= count || state_has("lost-%d", gpu)) break;
        gpus[device_count++] = gpu;
        if ((entry = strchr(entry, ','))) entry++;
    }
}

/* A fork of a process that has been here can never use CUDA. */
int cuInit(unsigned flags) {
    if (initialised_in && initialised_in != getpid()) return NOT_INITIALIZED;
    pthread_mutex_lock(&lock);
    if (!initialised_in) {
        find_visible_gpus();
        start_driver_thread();
        log_call("cuInit");
        initialised_in = getpid();
    }
    pthread_mutex_unlock(&lock);
    return device_count ? 0 : NO_DEVICE;
}

int cuDriverGetVersion(int *version) {
    *version = state_number("cuda_version");
    return 0;
}

int cuDeviceGetCount(int *count) {
    *count = device_count;
    return initialised_in == getpid() ? 0 : NOT_INITIALIZED;
}

int current_device(void) { return device; }
int current_gpu(void) { return gpus[device]; }

int select_device(int wanted) {
    int error = cuInit(0) ?: wanted < device_count ? 0 : INVALID_DEVICE;
    if (!error) device = wanted;
    return error;
}

/* What most calls begin with. */
int enter_context(void) {
    int error = cuInit(0);
    if (error) return error;
    pthread_mutex_lock(&lock);
    if (!has_context[device] && !(error = charge(gpus[device], CONTEXT_MB * MB))) {
        sleep_through_signals(state_number("context_ms") / 1000.0);
        open_queue(gpus[device]);
        has_context[device] = true;
    }
    pthread_mutex_unlock(&lock);
    return error ?: sticky_error();
}

int cuDevicePrimaryCtxGetState(int asked, unsigned *flags, int *is_active) {
    *is_active = has_context[asked];
    return 0;
}

int cuCtxGetCurrent(long *context) {
    *context = has_context[device];
    return 0;
}

int cuDeviceGetAttribute(int *value, int attribute, int asked) {
    *value = 0;
    return 0;
}

int cuGetErrorString(int error, const char **text) {
    *text = error == NOT_SUPPORTED   ? "operation not supported"
            : error == OUT_OF_MEMORY ? "out of memory"
                                     : "unknown error";
    return 0;
}

int cuMemGetInfo_v2(size_t *free_bytes, size_t *total) {
    int error = enter_context();
    size_t used = used_bytes(gpus[device]);
    *total = total_bytes();
    *free_bytes = used < *total ? *total - used : 0;
    return error;
}

int cuMemAlloc_v2(void **pointer, size_t size) {
    int error = enter_context() ?: charge(gpus[device], size);
    if (error) return error;
    struct allocation *header = map_device_memory(NULL, HEADER_BYTES + size);
    *header = (struct allocation){gpus[device], size};
    *pointer = (char *)header + HEADER_BYTES;
    return 0;
}

int cuMemFree_v2(void *pointer) {
    int error = enter_context() ?: wait_for_kernels(gpus[device]);
    if (error || !pointer) return error;
    void *start = (char *)pointer - HEADER_BYTES;
    struct allocation freed = *(struct allocation *)start;
    munmap(start, HEADER_BYTES + freed.size);
    return charge(freed.gpu, -freed.size);
}

/* Virtual memory, which expandable segments use. */

static void *reserve(void *address, size_t size) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0);
    return mmap(address, size, PROT_NONE, flags, -1, 0);
}

int cuMemAddressReserve(void **address, size_t size) {
    if (state_has("no_virtual_memory")) return NOT_SUPPORTED;
    *address = reserve(NULL, size);
    return *address == MAP_FAILED ? OUT_OF_MEMORY : 0;
}

int cuMemAddressFree(void *address, size_t size) { return munmap(address, size); }

int cuMemGetAllocationGranularity(size_t *size) {
    *size = GRANULE_BYTES;
    return 0;
}

int cuMemCreate(struct allocation **handle, size_t size, const struct placement *placement) {
    int gpu = gpus[placement->device], error = charge(gpu, size);
    if (error) return error;
    *handle = malloc(sizeof **handle);
    **handle = (struct allocation){gpu, size};
    return 0;
}

/* torch releases each piece as it unmaps it. A kernel that is still queued would touch it. */
int cuMemRelease(struct allocation *handle) {
    struct allocation freed = *handle;
    free(handle);
    if (has_queued_kernels(freed.gpu)) break_context(ILLEGAL_ADDRESS);
    return charge(freed.gpu, -freed.size);
}

int cuMemMap(void *address, size_t size) {
    log_call("cuMemMap");
    map_device_memory(address, size);
    return 0;
}

int cuMemUnmap(void *address, size_t size) { return reserve(address, size) == MAP_FAILED; }
int cuMemSetAccess(void) { return 0; }

/* torch looks up calls that it may never make, and insists on finding them. */

static int not_supported(void) { return NOT_SUPPORTED; }

int cuMemExportToShareableHandle(void) { return NOT_SUPPORTED; }
int cuMemImportFromShareableHandle(void) { return NOT_SUPPORTED; }
int cuMemsetD32Async(void) { return NOT_SUPPORTED; }
int cuStreamWriteValue32(void) { return NOT_SUPPORTED; }

int cuGetProcAddress_v2(const char *name, void **function, int version, long flags, int *status) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    char latest[256];
    snprintf(latest, sizeof latest, "%s_v2", name);
    *function = dlsym(driver, latest) ?: dlsym(driver, name) ?: not_supported;
    if (status) *status = 0;
    return 0;
}
