/* The simulated GPUs, as the driver, NVML and the runtime all see them.
 *
 * Their state is the folder $SIMULATED_GPUS, which every process shares. __init__.py lists its
 * files. A GPU's number here is NVML's, whatever CUDA_VISIBLE_DEVICES says.
 */
#include <stdbool.h>
#include <stddef.h>

enum { MB = 1 << 20, MAX_GPUS = 16 };

/* The driver and the runtime number these alike. */
enum {
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    INSUFFICIENT_DRIVER = 35,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    NO_KERNEL_IMAGE = 209,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    DEVICE_ASSERT = 710,
    NOT_SUPPORTED = 801,
};

/* state.c. Each name is a printf format. */
int state_open(int flags, const char *name, ...);
bool state_has(const char *name, ...);
long state_number(const char *name, ...);
long state_take_number(const char *name, ...);
void sleep_through_signals(double seconds);
void start_driver_thread(void);

/* memory.c */
size_t total_bytes(void);
size_t used_bytes(int gpu);
int charge(int gpu, long long change_bytes);
void *map_device_memory(void *address, size_t size);

/* kernels.c */
void open_queue(int gpu);
void queue_kernel(int gpu, double seconds);
bool has_queued_kernels(int gpu);
int wait_for_kernels(int gpu);
void break_context(int error);
int sticky_error(void);

/* driver.c. A device is CUDA's number for a GPU. */
int cuInit(unsigned flags);
int cuDeviceGetCount(int *count);
int cuDriverGetVersion(int *version);
int cuMemGetInfo_v2(size_t *free_bytes, size_t *total);
int cuMemAlloc_v2(void **pointer, size_t size);
int cuMemFree_v2(void *pointer);
int cuGetProcAddress_v2(const char *name, void **function, int version, long flags, int *status);
int current_device(void);
int current_gpu(void);
int select_device(int device);
int enter_context(void);
