"""How a benchmark reports, and what several of them measure against."""

import contextlib
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

DEVWATCH = str(Path(sys.executable).with_name("devwatch"))
BARE_IMPORTS = "import asyncio, anyio, psutil, structlog, watchfiles, msgspec"


class Figure(NamedTuple):
    name: str
    value: float
    unit: str
    at_most: float | None = None
    at_least: float | None = None

    def __str__(self):
        verdict = ""
        if self.at_most is not None:
            verdict = f"{'met' if self.value <= self.at_most else 'MISSED'}: at most {self.at_most:.3g}"
        if self.at_least is not None:
            verdict = f"{'met' if self.value >= self.at_least else 'MISSED'}: at least {self.at_least:.3g}"
        return f"{self.name:<62}{self.value:>9.3g} {self.unit:<12}{verdict}"


@contextlib.contextmanager
def running(*argv):
    with subprocess.Popen(list(map(str, argv)), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.terminate()


def cpu_seconds(pid):
    """Of the whole process, ended threads too, to the nanosecond."""
    return time.clock_gettime((~pid << 3) | 2)  # the kernel's MAKE_PROCESS_CPUCLOCK(pid, CPUCLOCK_SCHED)
