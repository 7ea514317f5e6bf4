/* A stand-in for the Mach calls of macOS's libSystem. */
#include <stdint.h>

#include "state.h"

enum { PORT = 0x203, HOST_VM_INFO64 = 4, KERN_INVALID_ARGUMENT = 4 };
struct pages { uint32_t free, active, inactive, wired; };

unsigned mach_host_self(void) { return PORT; }

int host_page_size(unsigned port, size_t *size) {
    *size = 16384;
    return port == PORT ? 0 : KERN_INVALID_ARGUMENT;
}

int host_statistics64(unsigned port, int flavor, struct pages *out, unsigned *count) {
    if (port != PORT || flavor != HOST_VM_INFO64 || *count < 24) return KERN_INVALID_ARGUMENT;
    *out = (struct pages){number(".", "free"), number(".", "active"), number(".", "inactive"), number(".", "wired")};
    return fault(".");
}

struct rusage_info_v0 {
    uint8_t uuid[16];
    uint64_t user_time, system_time, idle_wakeups, interrupt_wakeups, pageins;
    uint64_t wired_size, resident_size, phys_footprint, start_time, exit_time;
};

/* A process is a folder named for its PID. */
int proc_pid_rusage(int pid, int flavor, struct rusage_info_v0 *out) {
    char folder[32];
    snprintf(folder, sizeof folder, "%d", pid);
    if (flavor != 0 || !number(folder, "footprint")) return -1;
    *out = (struct rusage_info_v0){.resident_size = 1, .phys_footprint = number(folder, "footprint"),
                                   .start_time = 1, .exit_time = number(folder, "exited")};
    return 0;
}
