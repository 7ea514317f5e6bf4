"""The kernel's DRM subsystem: its cards in sysfs, and each client's memory in /proc/PID/fdinfo."""

import contextlib
import os
import re
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from devwatch.sources.kernel_files import read_optional

RESCAN_SECONDS = 5.0  # finding new clients means following every descriptor of every process
_SIZE = re.compile(r"(\d{1,20})(?: (KiB|MiB))?")
_UNITS = {None: 1, "KiB": 1 << 10, "MiB": 1 << 20}


def names_in(folder: Path) -> list[str]:
    """A folder's entries, or none if it is missing or unreadable."""
    try:
        return os.listdir(folder)  # noqa: PTH208 - a Path for each of /proc's descriptors is slow
    except OSError:
        return []


def numbers_in(folder: Path) -> list[int]:
    return sorted(int(name) for name in names_in(folder) if name.isdecimal())


def uevent(device: Path) -> dict[str, str]:
    return _pairs(device / "uevent", "=")


def cards(root: Path, *drivers: str) -> list[Path]:
    """The device folders of the cards that those kernel drivers run, in the kernel's order."""
    folder = root / "sys/class/drm"
    numbers = sorted(int(name[4:]) for name in names_in(folder) if re.fullmatch(r"card\d+", name))
    devices = (folder / f"card{number}/device" for number in numbers)
    return [device for device in devices if uevent(device).get("DRIVER") in drivers]


class Clients:
    """The processes that have a DRM device open, as far as this user may see them."""

    def __init__(self, root: Path) -> None:
        self._proc = root / "proc"
        self._descriptors: list[tuple[int, int]] = []
        self._rescan_at = 0.0

    def memory(self, pci_address: str, *regions: str) -> dict[int, int] | None:
        """Resident bytes by PID. None where the kernel is too old to say."""
        if time.monotonic() >= self._rescan_at:
            self._descriptors = list(self._scan())
            self._rescan_at = time.monotonic() + RESCAN_SECONDS
        clients: dict[str | None, tuple[int, int | None]] = {}
        for pid, descriptor in self._descriptors:
            info = _pairs(self._proc / f"{pid}/fdinfo/{descriptor}", ":")
            if info.get("drm-pdev") == pci_address:
                # A duplicated or inherited descriptor is the same client: it counts once, for the lowest PID.
                clients.setdefault(info.get("drm-client-id"), (pid, _resident(info, regions)))
        by_pid: Counter[int] = Counter()
        for pid, size in clients.values():
            if size is not None:
                by_pid[pid] += size
        return None if clients and not by_pid else dict(by_pid)

    def _scan(self) -> Iterator[tuple[int, int]]:
        for pid in numbers_in(self._proc):
            folder = self._proc / f"{pid}/fd"
            for name in names_in(folder):
                with contextlib.suppress(OSError):
                    if os.readlink(f"{folder}/{name}").startswith("/dev/dri/"):  # noqa: PTH115
                        yield pid, int(name)


def _resident(info: dict[str, str], regions: tuple[str, ...]) -> int | None:
    # drm-memory- is amdgpu's older name for drm-resident-.
    texts = (info.get(f"drm-resident-{region}") or info.get(f"drm-memory-{region}", "") for region in regions)
    sizes = [int(match[1]) * _UNITS[match[2]] for match in map(_SIZE.fullmatch, texts) if match]
    return sum(sizes) if sizes else None


def _pairs(path: Path, separator: str) -> dict[str, str]:
    lines = read_optional(path).decode(errors="replace").splitlines()
    return {key: value.strip() for key, _, value in (line.partition(separator) for line in lines)}
