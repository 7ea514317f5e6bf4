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
