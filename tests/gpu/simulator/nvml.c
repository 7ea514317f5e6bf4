/* NVML, as far as devwatch and torch call it. */
#define NVML_NO_UNVERSIONED_FUNC_DEFS /* torch asks for first versions by name */
#include <nvml.h>
#include <stdio.h>

#include "machine.h"

static char handles[MAX_CARDS];
static int card_of(nvmlDevice_t device) { return (char *)device - handles; }

nvmlReturn_t nvmlInit(void) { return NVML_SUCCESS; }
nvmlReturn_t nvmlInit_v2(void) { return NVML_SUCCESS; }
nvmlReturn_t nvmlInitWithFlags(unsigned flags) { return NVML_SUCCESS; }
nvmlReturn_t nvmlShutdown(void) { return NVML_SUCCESS; }

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count) {
    *count = card_count();
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned card, nvmlDevice_t *device) {
    *device = (nvmlDevice_t)(handles + card);
    return card < card_count() ? NVML_SUCCESS : NVML_ERROR_INVALID_ARGUMENT;
}

nvmlReturn_t nvmlDeviceGetHandleByPciBusId_v2(const char *address, nvmlDevice_t *device) {
    unsigned bus = MAX_CARDS;
    sscanf(address, "%*x:%x", &bus);
    return nvmlDeviceGetHandleByIndex_v2(bus, device);
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *uuid, unsigned room) {
    card_uuid(card_of(device), uuid);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *name, unsigned room) {
    snprintf(name, room, "%s", "GPU simulator");
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory) {
    size_t bytes = card_free(card_of(device));
    *memory = (nvmlMemory_t){.total = card_size(), .free = bytes, .used = card_size() - bytes};
    return NVML_SUCCESS;
}

#define LIST_PROCESSES(name, Entry)                                                                   \
    nvmlReturn_t name(nvmlDevice_t device, unsigned *count, Entry *entries) {                         \
        struct tenant all[MAX_TENANTS];                                                               \
        unsigned room = *count;                                                                       \
        if ((*count = card_tenants(card_of(device), all)) > room) return NVML_ERROR_INSUFFICIENT_SIZE; \
        for (int n = 0; n < *count; n++) entries[n] = (Entry){all[n].pid, all[n].bytes};              \
        return NVML_SUCCESS;                                                                          \
    }
LIST_PROCESSES(nvmlDeviceGetComputeRunningProcesses, nvmlProcessInfo_v1_t)
LIST_PROCESSES(nvmlDeviceGetComputeRunningProcesses_v3, nvmlProcessInfo_t)

/* torch insists that these exist. Their arguments differ between versions of the header, so it is bypassed. */
#define UNSUPPORTED(name)                           \
    nvmlReturn_t no_##name(void) __asm__(#name);    \
    nvmlReturn_t no_##name(void) { return NVML_ERROR_NOT_SUPPORTED; }
UNSUPPORTED(nvmlDeviceGetGpuFabricInfoV)
UNSUPPORTED(nvmlDeviceGetNvLinkRemoteDeviceType)
UNSUPPORTED(nvmlDeviceGetNvLinkRemotePciInfo_v2)
UNSUPPORTED(nvmlSystemGetCudaDriverVersion_v2)
