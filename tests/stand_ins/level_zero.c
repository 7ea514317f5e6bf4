/* A stand-in for libze_loader.so.1. Each structure is spelt out in full, to check the binding's padding. */
#include <stdint.h>

#include "state.h"

enum { INVALID_ARGUMENT = 0x78000004 };
#define TAGGED int stype; void *next
#define EXPECT(structure, tag) if ((structure)->stype != (tag)) return INVALID_ARGUMENT

struct core {
    TAGGED;
    int type;
    uint32_t vendor, device, flags, subdevice, clock;
    uint64_t largest_allocation;
    uint32_t contexts, priority, threads, simd_width, units, subslices, slices;
    uint64_t timer_resolution;
    uint32_t timestamp_bits, kernel_timestamp_bits;
    uint8_t uuid[16];
    char name[256];
};
struct device {
    TAGGED;
    struct core core;
    uint32_t subdevices;
    char serial[64], board[64], brand[64], model[64], vendor[64], driver[64];
};
struct extended { TAGGED; uint8_t uuid[16]; int type; uint32_t flags; };
struct pci { TAGGED; uint32_t domain, bus, device, function; int32_t generation, width; int64_t bandwidth; uint8_t counters[3]; };
struct module { TAGGED; int type; uint8_t on_subdevice; uint32_t subdevice; int location; uint64_t size; int32_t width, channels; };
struct state { TAGGED; int health; uint64_t free, size; };

int zesInit(uint32_t flags) { return fault("."); }

int zesDriverGet(uint32_t *count, void **drivers) {
    *count = 1;
    if (drivers) drivers[0] = (void *)0x7f0000000001; /* above 32 bits, to catch a truncated handle */
    return 0;
}

int zesDeviceGet(void *driver, uint32_t *count, void **devices) {
    if (driver != (void *)0x7f0000000001) return INVALID_ARGUMENT;
    *count = number(".", "count");
    for (uint32_t index = 0; devices && index < *count; index++) devices[index] = HANDLE(index, -1);
    return 0;
}

int zesDeviceGetProperties(void *device, struct device *out) {
    EXPECT(out, 0x1);
    struct extended *extended = out->next;
    if (extended && !number(folder_of(device), "old_driver")) {
        EXPECT(extended, 0x2d);
        memset(extended->uuid, 0xa0 + DEVICE(device), 16);
        extended->flags = number(folder_of(device), "integrated");
        text(folder_of(device), "name", out->model, sizeof out->model);
    } else {
        memset(out->core.uuid, 0xa0 + DEVICE(device), 16);
        out->core.flags = number(folder_of(device), "integrated");
        text(folder_of(device), "name", out->core.name, sizeof out->core.name);
    }
    return fault(folder_of(device));
}

int zesDevicePciGetProperties(void *device, struct pci *out) {
    EXPECT(out, 0x2);
    out->bus = 0x1a + DEVICE(device);
    return 0;
}

int zesDeviceEnumMemoryModules(void *device, uint32_t *count, void **modules) {
    *count = 0;
    for (int part = -1; part < 4; part++) {
        if (!exists(HANDLE(DEVICE(device), part))) continue;
        if (modules) modules[*count] = HANDLE(DEVICE(device), part);
        ++*count;
    }
    return 0;
}

int zesMemoryGetProperties(void *module, struct module *out) {
    EXPECT(out, 0xb);
    out->on_subdevice = PART(module) >= 0;
    out->subdevice = PART(module);
    out->location = 1;
    return 0;
}

int zesMemoryGetState(void *module, struct state *out) {
    EXPECT(out, 0x1e);
    out->size = number(folder_of(module), "total");
    out->free = number(folder_of(module), "free");
    return 0;
}
