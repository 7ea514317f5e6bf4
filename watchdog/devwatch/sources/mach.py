"""Memory on macOS: the machine's, from the Mach kernel's page counts, and each process's footprint."""

import contextlib
import ctypes
import os
import shutil
from functools import cache

from devwatch.model import Reading

LIBRARY = "/usr/lib/libSystem.B.dylib"
SWAP_VOLUME = "/System/Volumes/VM"
_HOST_VM_INFO64, _HOST_VM_INFO64_COUNT = 4, 38  # <mach/host_info.h>
_FREE, _INACTIVE = 0, 2  # their places in struct vm_statistics64
_RUSAGE_INFO_V0, _RUSAGE_WORDS = 0, 12  # <sys/resource.h>; the words have 64 bits
_PHYS_FOOTPRINT, _EXIT_TIME = 9, 11  # their places in struct rusage_info_v0


def read_host() -> Reading:
    system, port = _host_port()
    pages, count = (ctypes.c_uint32 * _HOST_VM_INFO64_COUNT)(), ctypes.c_uint32(_HOST_VM_INFO64_COUNT)
    page_size = ctypes.c_size_t()  # the kernel's, which under Rosetta is not this process's
    error = system.host_statistics64(port, _HOST_VM_INFO64, pages, ctypes.byref(count))
    if error := error or system.host_page_size(port, ctypes.byref(page_size)):
        return Reading("host", "host", reason=f"the kernel gave no memory statistics (Mach error {error})")
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    free = (pages[_FREE] + pages[_INACTIVE]) * page_size.value
    return Reading("host", "host", total, free, reclaimable=_room_for_swap())


def footprint_of(pid: int) -> int | None:
    """Unlike RSS it counts compressed and GPU memory. None if the process has ended, or is another user's."""
    usage = (ctypes.c_uint64 * _RUSAGE_WORDS)()
    if _host_port()[0].proc_pid_rusage(pid, _RUSAGE_INFO_V0, usage) or usage[_EXIT_TIME]:
        return None
    return int(usage[_PHYS_FOOTPRINT])


@cache
def _host_port() -> tuple[ctypes.CDLL, int]:
    """Cached, because each call of mach_host_self takes a port reference that would have to be released."""
    system = ctypes.CDLL(LIBRARY)
    return system, system.mach_host_self()


def _room_for_swap() -> int:
    """macOS adds swap files as it needs them, so its free swap is the free disk."""
    with contextlib.suppress(OSError):
        return shutil.disk_usage(SWAP_VOLUME).free
    return 0


os.register_at_fork(after_in_child=_host_port.cache_clear)  # a child inherits no Mach ports
