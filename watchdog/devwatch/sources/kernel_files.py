"""Reading the kernel's small text files, cheaply enough to do it hundreds of times a second."""

from __future__ import annotations

import os
import re
from functools import cache
from pathlib import Path

ROOT = Path("/")
_CHUNK = 1 << 14
_PRESSURE = re.compile(rb"some avg10=(\d{1,3}\.\d+)")


def read(path: str | Path) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        content = b""
        while chunk := os.read(descriptor, _CHUNK):
            content += chunk
        return content
    finally:
        os.close(descriptor)


def read_optional(path: str | Path) -> bytes:
    """The content of a file that not every kernel has or lets us read, or nothing."""
    try:
        return read(path)
    except OSError:
        return b""


def field(content: bytes, key: str) -> int | None:
    """The number after `key` in a file of "key value" or "Key: value kB" lines, in bytes."""
    match = _field_pattern(key).search(b"\n" + content)
    return None if match is None else int(match[1]) * (1024 if match[2] else 1)


def required_field(content: bytes, key: str) -> int:
    value = field(content, key)
    if value is None:
        raise ValueError(f"{key} is missing")
    return value


def stat_fields(pid: int) -> list[bytes]:
    """Those of /proc/PID/stat after the name, which may itself hold spaces and brackets. The state is first."""
    return read_optional(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def pressure(content: bytes) -> float | None:
    """PSI's `some avg10`. Its file may be absent, or open and then fail to read."""
    match = _PRESSURE.match(content)
    return float(match[1]) if match else None


@cache
def _field_pattern(key: str) -> re.Pattern[bytes]:
    return re.compile(rb"\n%b:?[ \t]+(\d{1,20})( kB)?" % re.escape(key.encode()))
