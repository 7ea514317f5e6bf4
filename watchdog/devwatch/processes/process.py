"""Questions about, and signals to, one process. A psutil.Process knows its start time, so a reused PID fails."""

import contextlib
import os
import re
import signal
import sys
import time

import psutil

from devwatch.sources.kernel_files import read_optional, stat_fields

SHELLS = frozenset({"sh", "bash", "dash", "zsh", "ksh", "ash", "fish", "csh", "tcsh"})
_HARMLESS = (signal.SIGCHLD, signal.SIGCONT, signal.SIGURG, signal.SIGWINCH)
_SIGNAL_MASKS = re.compile(rb"\nSig(Ign|Cgt):\s+([0-9a-f]+)")
_FLAGS, _PF_FORKNOEXEC = 6, 0x40


def send_signal(process: psutil.Process, number: int) -> bool:
    """False if the process is gone. Raises PermissionError if it is not ours to signal."""
    if process.pid in (0, 1, os.getpid()):
        return False
    with contextlib.suppress(ProcessLookupError), contextlib.ExitStack() as stack:
        pidfd = open_pidfd(process.pid)
        if pidfd is not None:
            stack.callback(os.close, pidfd)
        # Checked after the pidfd was opened, so the pidfd cannot be a successor's.
        if process.is_running():
            os.kill(process.pid, number) if pidfd is None else signal.pidfd_send_signal(pidfd, number)
            return True
    return False


def open_pidfd(pid: int) -> int | None:
    """None on macOS, before Linux 5.3, and under seccomp profiles that forbid it."""
    try:
        return os.pidfd_open(pid)
    except (AttributeError, OSError):
        return None


def is_alive(process: psutil.Process) -> bool:
    """A zombie has given its memory back, unless only its first thread has ended."""
    try:
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    except psutil.Error:
        return False


def is_suspended(process: psutil.Process) -> bool:
    try:
        return bool(process.status() == psutil.STATUS_STOPPED)
    except psutil.Error:
        return False


def has_memory(process: psutil.Process) -> bool:
    try:
        return process.memory_info().rss > 0
    except psutil.Error:
        return False


def survives(process: psutil.Process, number: int) -> bool | None:
    """Whether the process handles or ignores a signal. None where the system does not tell."""
    ways = _ways_of_surviving(process, number)
    return number in _HARMLESS or (None if ways is None else bool(ways))


def handles(process: psutil.Process, number: int) -> bool:
    return b"Cgt" in (_ways_of_surviving(process, number) or ())


def _ways_of_surviving(process: psutil.Process, number: int) -> list[bytes] | None:
    masks = _SIGNAL_MASKS.findall(read_optional(f"/proc/{process.pid}/status"))
    return [way for way, mask in masks if int(mask, 16) >> (number - 1) & 1] if masks else None


def is_bare_fork(process: psutil.Process) -> bool:
    """Whether it was forked and has started no program of its own."""
    fields = stat_fields(process.pid)
    return len(fields) > _FLAGS and bool(int(fields[_FLAGS]) & _PF_FORKNOEXEC)


def short_name(process: psutil.Process) -> str:
    """Unlike psutil's name() on Linux, this never reads the command line, which can block."""
    if sys.platform == "linux":
        return os.fsdecode(read_optional(f"/proc/{process.pid}/comm")).removesuffix("\n")
    try:
        return process.name()
    except psutil.Error:
        return ""


def is_shell(process: psutil.Process) -> bool:
    """A script run by its own path has the script's name, so the program file decides."""
    try:
        program = os.readlink(f"/proc/{process.pid}/exe") if sys.platform == "linux" else process.exe()  # noqa: PTH115
    except (OSError, psutil.Error):
        return False
    return program.rpartition("/")[2] in SHELLS or short_name(process) in SHELLS


def started_at(process: psutil.Process) -> float:
    """On the monotonic clock."""
    if sys.platform == "linux":  # the boot time is rounded to a second, so it is taken out again
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - (process.create_time() - psutil.boot_time())
    else:
        age = time.time() - process.create_time()
    return time.monotonic() - age
