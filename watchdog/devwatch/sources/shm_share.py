"""A process tree's share of /dev/shm, where the kernel keeps no record of who wrote a file."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Collection, Iterable
from typing import NamedTuple

from devwatch.sources.kernel_files import field, read_optional
from devwatch.sources.shm import Shm

_WRITABLE_MAPPING = re.compile(rb"^([0-9a-f]+)-([0-9a-f]+) .w.s \S+ \S+ (\d+) +/dev/shm/", re.MULTILINE)
_WRITE_TOLERANCE, _WRITE_SLACK = 1.25, 1 << 16


class ShmShare(NamedTuple):
    held: int = 0  # in files that the tree has open or mapped for writing
    added: int = 0  # growth of /dev/shm that matched the tree's writes, less every fall since
    used: int | None = None  # of /dev/shm, by anyone
    written: int = 0  # by the tree, to anything but a disk

    @property
    def total(self) -> int:
        return max(self.held, self.added)


def share_of(pids: Collection[int], shm: Shm, mapped_shmem: int, earlier: ShmShare) -> ShmShare:
    """Nobody holds a closed file. It is the tree's if /dev/shm grew by just what the tree wrote meanwhile."""
    written, reading = _written(pids), shm.read()
    if reading is None or reading.used is None:
        return ShmShare()
    opened = {inode: size for pid in pids for inode, size in writable_files(pid, shm.device).items()}
    mapped = min(_mapped_bytes(pids, besides=opened), mapped_shmem) if mapped_shmem else 0
    added = earlier.added
    if earlier.used is not None:
        grown, wrote = reading.used - earlier.used, written - earlier.written
        if grown < 0 or wrote / _WRITE_TOLERANCE - _WRITE_SLACK <= grown <= wrote * _WRITE_TOLERANCE:
            added = max(0, added + grown)
    return ShmShare(sum(opened.values()) + mapped, added, reading.used, written)


def writable_files(pid: int, device: int) -> dict[int, int]:
    """The files in /dev/shm that a process has open for writing: bytes by inode."""
    files = {}
    with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
        for descriptor in descriptors:
            with contextlib.suppress(OSError):
                # The name comes first, since a stat on a dead network mount would hang.
                is_shm = os.readlink(descriptor).startswith("/dev/shm/")  # noqa: PTH115
                is_writable = is_shm and descriptor.stat(follow_symlinks=False).st_mode & stat.S_IWUSR
                if is_writable and (status := descriptor.stat()).st_dev == device:
                    files[status.st_ino] = status.st_blocks * 512
    return files


def _mapped_bytes(pids: Iterable[int], besides: Collection[int]) -> int:
    sizes = {
        int(inode): int(end, 16) - int(start, 16)
        for pid in pids
        for start, end, inode in _WRITABLE_MAPPING.findall(read_optional(f"/proc/{pid}/maps"))
    }
    return sum(size for inode, size in sizes.items() if inode not in besides)


def _written(pids: Iterable[int]) -> int:
    counters = [read_optional(f"/proc/{pid}/io") for pid in pids]
    return sum((field(io, "wchar") or 0) - (field(io, "write_bytes") or 0) for io in counters)
