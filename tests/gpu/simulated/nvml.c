/* libnvidia-ml.so.1: the calls that pynvml and torch make. A handle is a GPU's number plus one. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "gpus.h"

enum { NVML_NOT_SUPPORTED = 3, NVML_NO_PERMISSION, NVML_NOT_FOUND = 6 };
enum { NVML_TIMEOUT = 10, NVML_GPU_IS_LOST = 15 };
enum { SLICED_CARD = MAX_GPUS, MOST_SLICES = 7 };

struct memory {
    size_t total, free, used;
};

struct event {
    long handle;
    size_t type, data;
};

static bool has_fallen_off_the_bus[MAX_GPUS];

static int check(long handle) {
    while (state_has("nvml_hangs")) usleep(10000);
    return state_has("lost-%ld", handle - 1) ? NVML_GPU_IS_LOST : 0;
}

int nvmlInit_v2(void) {
    static bool has_started;
    if (!has_started) start_driver_thread();
    has_started = true;
    return check(0);
}

int nvmlInit(void) { return nvmlInit_v2(); }
int nvmlInitWithFlags(unsigned flags) { return nvmlInit_v2(); }
int nvmlShutdown(void) { return 0; }

int nvmlSystemGetDriverVersion(char *version, unsigned size) {
    strcpy(version, "580.0");
    return 0;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = state_has("mig") ? 1 : state_number("count");
    return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) {
    *handle = state_has("mig") ? SLICED_CARD : index + 1;
    return 0;
}

int nvmlDeviceGetMaxMigDeviceCount(long handle, unsigned *count) {
    *count = handle == SLICED_CARD ? MOST_SLICES : 0;
    return 0;
}

int nvmlDeviceGetMigDeviceHandleByIndex(long card, unsigned index, long *handle) {
    *handle = index + 1;
    return index < state_number("count") ? 0 : NVML_NOT_FOUND;
}

int nvmlDeviceGetName(long handle, char *name, unsigned size) {
    strcpy(name, "Simulated GPU");
    return 0;
}

int nvmlDeviceGetUUID(long handle, char *uuid, unsigned size) {
    bool is_slice = state_has("mig") && handle != SLICED_CARD;
    snprintf(uuid, size, "%s-%ld-simulated", is_slice ? "MIG" : "GPU", handle - 1);
    return has_fallen_off_the_bus[handle - 1] ? NVML_GPU_IS_LOST : 0;
}

int nvmlDeviceGetMemoryInfo(long handle, struct memory *memory) {
    if (handle == SLICED_CARD) return NVML_NO_PERMISSION;
    memory->total = total_bytes();
    memory->used = used_bytes(handle - 1);
    memory->free = memory->total - memory->used;
    return check(handle);
}

int nvmlDeviceGetUtilizationRates(long handle, unsigned *percents) {
    percents[0] = percents[1] = 7;
    return check(handle);
}

int nvmlEventSetCreate(long *set) {
    *set = 1;
    return 0;
}

int nvmlDeviceRegisterEvents(long handle, size_t types, long set) { return 0; }

int nvmlEventSetWait_v2(long set, struct event *event, unsigned timeout_ms) {
    for (unsigned waited_ms = 0; waited_ms < timeout_ms; waited_ms += 10, usleep(10000))
        for (int gpu = state_number("count"); gpu--;)
            if ((event->data = state_take_number("xid-%d", gpu))) {
                has_fallen_off_the_bus[gpu] |= event->data == 79;
                event->handle = state_has("mig") ? SLICED_CARD : gpu + 1;
                return 0;
            }
    return NVML_TIMEOUT;
}

/* torch asks these as it words an out-of-memory error. As in many containers, it learns nothing. */

int nvmlDeviceGetHandleByPciBusId_v2(const char *id, long *handle) {
    return nvmlDeviceGetHandleByIndex_v2(current_gpu(), handle);
}

int nvmlDeviceGetComputeRunningProcesses(long handle, unsigned *count, void *processes) {
    *count = 0;
    return handle == SLICED_CARD ? NVML_NO_PERMISSION : 0;
}

int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NVML_NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NVML_NOT_SUPPORTED; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { return cuDriverGetVersion(version); }
