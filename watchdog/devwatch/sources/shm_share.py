"""A process tree's share of /dev/shm, where the kernel keeps no record of who wrote a file."""

from __future__ import annotations

import contextlib
import os
import re
import stat
import time
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from devwatch.sources.kernel_files import field, read_optional, stat_fields
from devwatch.sources.shm import Shm

_WRITABLE_MAPPING = re.compile(rb"(?m)^([0-9a-f]+)-([0-9a-f]+) .w.s \S+ \S+ (\d+) +/dev/shm/(.*)")
_VARYING = re.compile(r"[0-9a-f]{8,}|\d+|(?<=tmp)\w{8}")  # counters, PIDs, hashes and tempfile's letters
_WRITE_TOLERANCE, _WRITE_SLACK = 1.25, 1 << 16
_PAGE, _MINOR_FAULTS = os.sysconf("SC_PAGE_SIZE"), 7
_WATCH_SECONDS, _WATCH_GAP_SECONDS, _WATCH_AGAIN_SECONDS = 0.04, 0.0005, 1.0
_SIGHTING_SECONDS = 10.0  # for so long, one sighting explains the growth of a series


class Series(NamedTuple):
    """Files in one folder whose names differ only in numbers."""

    folder: str
    pattern: str
    seen_at: float  # when the tree last had one of them mapped
    size: int = 0


class ShmShare(NamedTuple):
    held: int = 0  # in files that the tree has open or mapped for writing
    added: int = 0  # growth of /dev/shm that the tree caused, less every fall since
    used: int | None = None  # of /dev/shm, by anyone
    written: int = 0  # by the tree, to anything but a disk
    faulted: int = 0  # bytes of the tree's page faults
    unexplained: int = 0  # growth that its page faults could account for, but no sighting has yet
    series: Series | None = None

    @property
    def total(self) -> int:
        return max(self.held, self.added)


def share_of(pids: Collection[int], shm: Shm, mapped_shmem: int, earlier: ShmShare) -> ShmShare:
    """Nobody holds a closed file, so growth is the tree's if it matches the tree's writes or its mappings."""
    written, faulted, reading = _written(pids), _faulted(pids), shm.read()
    if reading is None or reading.used is None:
        return ShmShare()
    opened = {inode: size for pid in pids for inode, size in writable_files(pid, shm.device).items()}
    mappings = (
        {inode: size for inode, size, _ in _mappings(pids) if inode not in opened} if mapped_shmem else {}
    )
    held = sum(opened.values()) + min(sum(mappings.values()), mapped_shmem)
    share = earlier._replace(held=held, used=reading.used, written=written, faulted=faulted)
    if earlier.used is None:
        return share
    grown, wrote = reading.used - earlier.used, written - earlier.written
    if grown <= 0 or wrote / _WRITE_TOLERANCE - _WRITE_SLACK <= grown <= wrote * _WRITE_TOLERANCE:
        return share._replace(
            added=max(0, share.added + grown), unexplained=max(0, share.unexplained + min(0, grown))
        )
    possible = min(grown, int((faulted - earlier.faulted) * _WRITE_TOLERANCE))
    return _with_mapped_writes(share, possible, pids, shm) if possible > _WRITE_SLACK else share


def _with_mapped_writes(share: ShmShare, possible: int, pids: Collection[int], shm: Shm) -> ShmShare:
    """A write through mmap shows only as page faults, which the heap causes too.

    So the tree must also be seen with a file mapped, and gets at most what files with such names have gained.
    """
    series, unexplained = share.series, share.unexplained + possible
    is_fresh = series is not None and time.monotonic() - series.seen_at < _WATCH_AGAIN_SECONDS
    if not is_fresh and (seen := _watch_for_mapping(pids)):
        series = seen._replace(size=series.size) if series and series[:2] == seen[:2] else seen
    if series is None or time.monotonic() - series.seen_at > _SIGHTING_SECONDS:
        return share._replace(unexplained=unexplained)
    size = _size_of(series, shm)
    added = share.added + min(unexplained, max(0, size - series.size))
    return share._replace(added=added, unexplained=0, series=series._replace(size=size))


def _watch_for_mapping(pids: Collection[int]) -> Series | None:
    """A file may be mapped for under a millisecond. torch's batches are unlinked, and count as `held`."""
    deadline = time.monotonic() + _WATCH_SECONDS
    while time.monotonic() < deadline:
        for _, _, name in _mappings(pids):
            if not name.endswith(" (deleted)") and not name.startswith("sem."):
                folder, _, file = name.rpartition("/")
                return Series(folder, _VARYING.sub("#", file), time.monotonic())
        time.sleep(_WATCH_GAP_SECONDS)
    return None


def _size_of(series: Series, shm: Shm) -> int:
    size = 0
    with contextlib.suppress(OSError), os.scandir(Path(shm.folder, series.folder)) as entries:
        for entry in entries:
            if _VARYING.sub("#", entry.name) == series.pattern:
                with contextlib.suppress(OSError):
                    size += entry.stat(follow_symlinks=False).st_blocks * 512
    return size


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


def _mappings(pids: Iterable[int]) -> Iterator[tuple[int, int, str]]:
    """The inode, length and name of each writable mapping of a file in /dev/shm."""
    for pid in pids:
        if b"/dev/shm/" in (maps := read_optional(f"/proc/{pid}/maps")):
            for start, end, inode, name in _WRITABLE_MAPPING.findall(maps):
                yield int(inode), int(end, 16) - int(start, 16), os.fsdecode(name)


def _faulted(pids: Iterable[int]) -> int:
    """Its own, and those of the children that it has collected."""
    return _PAGE * sum(
        int(count) for pid in pids for count in stat_fields(pid)[_MINOR_FAULTS : _MINOR_FAULTS + 2]
    )


def _written(pids: Iterable[int]) -> int:
    counters = [read_optional(f"/proc/{pid}/io") for pid in pids]
    return sum((field(io, "wchar") or 0) - (field(io, "write_bytes") or 0) for io in counters)
