"""The table of accelerator backends. A new one is a module in this package and a line here."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Protocol

from devwatch.model import Reading
from devwatch.sources.gpu import drivers

NO_ANSWER = "the driver does not answer; look in dmesg"


class DriverError(Exception):
    """A vendor's driver gave no answer. The text says why, and the fix."""


class Driver(Protocol):
    """What a backend's module offers as `Driver(root)`. Either call may raise DriverError."""

    def count(self) -> int:
        """Looks for devices, at the start of each round."""

    def read(self, index: int) -> list[Reading]:
        """One reading, or one for each part of a device that is cut into slices or tiles."""


@dataclass(frozen=True, slots=True)
class Backend:
    kind: str
    module: str
    why_absent: Callable[[Path], str | None]  # cheap, and loads nothing of the vendor's
    in_probe: bool  # its calls can hang or crash, so they are made in a helper process

    def open(self, root: Path) -> Driver:
        driver: Driver = import_module(f"devwatch.sources.gpu.{self.module}").Driver(root)
        return driver


BACKENDS = {
    backend.kind: backend
    for backend in (
        Backend("cuda", "nvidia", drivers.why_no_nvidia, in_probe=True),
        Backend("rocm", "amd", drivers.why_no_amd, in_probe=False),
        Backend("xpu", "intel", drivers.why_no_intel, in_probe=True),
        Backend("mps", "apple", drivers.why_no_apple, in_probe=False),
    )
}


def unidentified(kind: str, index: int, reason: str) -> Reading:
    """A device that failed before it said which it is. Its source stands in for its pool."""
    return Reading(f"{kind}:{index}", f"{kind}:{index}", reason=reason)


def read_device(kind: str, driver: Driver, index: int) -> list[Reading]:
    """One device's error stays that device's."""
    try:
        return driver.read(index)
    except DriverError as error:
        return [unidentified(kind, index, str(error))]
