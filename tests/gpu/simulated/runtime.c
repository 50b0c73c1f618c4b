/* The CUDA runtime and cuBLAS, preloaded over the real ones. Every stream is one queue. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "driver_types.h" /* From torch's own CUDA, since its structures change with the version. */
#include "gpus.h"

#define CYCLES_PER_S 1.5e9
enum { HEADER_BYTES = 4096 };

static __thread int last_error;

static int report(int error) { return error ? (last_error = error) : 0; }

static int start(void) {
    int version;
    cuDriverGetVersion(&version);
    return version / 1000 < CUDA_MAJOR ? INSUFFICIENT_DRIVER : cuInit(0);
}

static int enter(void) { return report(start() ?: enter_context()); }

static int synchronize(void) { return enter() ?: report(wait_for_kernels(current_gpu())); }

int cudaPeekAtLastError(void) { return sticky_error() ?: last_error; }

int cudaGetLastError(void) {
    int error = cudaPeekAtLastError();
    last_error = 0;
    return error;
}

/* Devices. */

int cudaDriverGetVersion(int *version) { return cuDriverGetVersion(version); }
int cudaGetDeviceCount(int *count) { return report(start() ?: cuDeviceGetCount(count)); }
int cudaSetDevice(int device) { return report(start() ?: select_device(device)) ?: enter(); }

int cudaGetDevice(int *device) {
    *device = current_device();
    return report(start());
}

int cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    *properties = (struct cudaDeviceProp){
        .name = "Simulated GPU",
        .totalGlobalMem = total_bytes(),
        .major = 8,
        .minor = 6,
        .multiProcessorCount = 80,
        .warpSize = 32,
        .maxThreadsPerBlock = 1024,
        .maxThreadsPerMultiProcessor = 1536,
    };
    return report(start());
}

int cudaGetDeviceProperties_v2(struct cudaDeviceProp *properties, int device) {
    return cudaGetDeviceProperties(properties, device);
}

int cudaDeviceCanAccessPeer(int *can) {
    *can = 0;
    return enter();
}

int cudaGetDriverEntryPoint(const char *name, void **function, long flags, int *status) {
    return cuGetProcAddress_v2(name, function, 0, flags, status);
}

int cudaGetDriverEntryPointByVersion(const char *name, void **function, int version, long flags,
                                     int *status) {
    return cuGetProcAddress_v2(name, function, version, flags, status);
}

/* Memory. */

int cudaMalloc(void **pointer, size_t size) { return enter() ?: report(cuMemAlloc_v2(pointer, size)); }
int cudaFree(void *pointer) { return enter() ?: report(cuMemFree_v2(pointer)); }

int cudaMemGetInfo(size_t *free_bytes, size_t *total) {
    return enter() ?: cuMemGetInfo_v2(free_bytes, total);
}

/* Pinned memory is resident from the start, and shows as shared. */
int cudaHostAlloc(void **pointer, size_t size) {
    int error = enter(), flags = MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE;
    if (error) return error;
    size_t *header = mmap(NULL, HEADER_BYTES + size, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (header == MAP_FAILED) return report(OUT_OF_MEMORY);
    *header = HEADER_BYTES + size;
    *pointer = (char *)header + HEADER_BYTES;
    return 0;
}

int cudaFreeHost(char *pointer) {
    size_t *header = (size_t *)(pointer - HEADER_BYTES);
    munmap(header, *header);
    return enter();
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *attributes) {
    *attributes = (struct cudaPointerAttributes){0};
    return enter();
}

int cudaMemcpyAsync(void *target, const void *source, size_t size) {
    return enter() ?: (memmove(target, source, size), 0);
}

int cudaMemcpy(void *target, const void *source, size_t size) {
    return synchronize() ?: cudaMemcpyAsync(target, source, size);
}

int cudaMemsetAsync(void *target, int value, size_t size) {
    return enter() ?: (memset(target, value, size), 0);
}

/* Streams and events. */

static int make_handle(void **handle) {
    *handle = malloc(1);
    return enter();
}

static int query(void) { return enter() ?: report(has_queued_kernels(current_gpu()) * NOT_READY); }

int cudaDeviceSynchronize(void) { return synchronize(); }
int cudaStreamSynchronize(void) { return synchronize(); }
int cudaEventSynchronize(void) { return synchronize(); }
int cudaStreamQuery(void) { return query(); }
int cudaEventQuery(void) { return query(); }
int cudaStreamCreateWithPriority(void **stream) { return make_handle(stream); }
int cudaEventCreateWithFlags(void **event) { return make_handle(event); }
int cudaEventRecord(void) { return enter(); }
int cudaEventRecordWithFlags(void) { return enter(); }
int cudaEventDestroy(void) { return 0; }
int cudaStreamWaitEvent(void) { return enter(); }
int cudaThreadExchangeStreamCaptureMode(void) { return 0; }

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0, *greatest = -5;
    return enter();
}

int cudaStreamIsCapturing(void *stream, int *status) {
    *status = cudaStreamCaptureStatusNone;
    return enter();
}

int cudaStreamGetCaptureInfo(void *stream, int *status) { return cudaStreamIsCapturing(stream, status); }
int cudaStreamGetCaptureInfo_v2(void *stream, int *status) { return cudaStreamIsCapturing(stream, status); }

/* Kernels. simulated_operators.py replaces all but that of torch.cuda._sleep, so any other is an error. */

static void *spin_kernel;

void __cudaRegisterFunction(void *module, void *function, char *symbol, const char *name) {
    if (strstr(name, "spin_kernel")) spin_kernel = function;
}

int cudaLaunchKernel(void *function, dim3 grid, dim3 block, long **arguments) {
    int error = enter() ?: report(function == spin_kernel ? 0 : NO_KERNEL_IMAGE);
    if (!error) queue_kernel(current_gpu(), *arguments[0] / CYCLES_PER_S);
    return error;
}

int __cudaLaunchKernel(void *function, dim3 grid, dim3 block, long **arguments) {
    return cudaLaunchKernel(function, grid, block, arguments);
}

int __cudaGetKernel(void **kernel, void *function) {
    *kernel = function;
    return 0;
}

int __cudaPushCallConfiguration(void) { return 0; }
int __cudaPopCallConfiguration(void) { return 0; }

/* Enough of cuBLAS for torch to make a handle and give it a workspace. */

int cublasCreate_v2(void **handle) { return make_handle(handle); }
int cublasSetStream_v2(void) { return 0; }
int cublasSetWorkspace_v2(void) { return 0; }
int cublasSetMathMode(void) { return 0; }
