/* A stand-in for libnvidia-ml.so.1, compiled against NVIDIA's header. */
#include <nvml.h>

#include "state.h"

static int has_slices(nvmlDevice_t gpu) { return PART(gpu) < 0 && number(folder_of(gpu), "mig"); }

nvmlReturn_t nvmlInitWithFlags(unsigned flags) {
    puts("drivers print, too");
    fflush(stdout);
    return fault(".");
}

const char *nvmlErrorString(nvmlReturn_t result) { return "an error"; }

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count) {
    *count = number(".", "count");
    return fault(".");
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *gpu) {
    *gpu = HANDLE(index, -1);
    return fault(folder_of(*gpu));
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *uuid, unsigned size) {
    return text(folder_of(device), "uuid", uuid, size) ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *name, unsigned size) {
    return text(folder_of(device), "name", name, size) ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory) {
    if (has_slices(device)) return NVML_ERROR_NO_PERMISSION;
    if (!exists(device)) return NVML_ERROR_NOT_SUPPORTED;
    memory->total = number(folder_of(device), "total");
    memory->free = number(folder_of(device), "free");
    memory->used = memory->total - memory->free;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t gpu, unsigned *current, unsigned *pending) {
    *current = *pending = NVML_DEVICE_MIG_ENABLE;
    return has_slices(gpu) ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t gpu, unsigned *count) {
    *count = 7;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t gpu, unsigned index, nvmlDevice_t *slice) {
    *slice = HANDLE(DEVICE(gpu), index);
    return exists(*slice) ? NVML_SUCCESS : NVML_ERROR_NOT_FOUND;
}

static nvmlReturn_t list(nvmlDevice_t device, const char *name, unsigned *count, nvmlProcessInfo_t *out) {
    unsigned room = *count;
    nvmlProcessInfo_t process = {0};
    FILE *file = open_state(folder_of(device), name);
    for (*count = 0; file && fscanf(file, "%u %llu", &process.pid, &process.usedGpuMemory) == 2; ++*count)
        if (*count < room) out[*count] = process;
    if (file) fclose(file);
    return *count > room ? NVML_ERROR_INSUFFICIENT_SIZE : NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *out) {
    return list(device, "processes", count, out);
}

nvmlReturn_t nvmlDeviceGetGraphicsRunningProcesses_v3(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *out) {
    return list(device, "graphics", count, out);
}
