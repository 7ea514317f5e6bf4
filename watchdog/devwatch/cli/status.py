"""devwatch status"""

import contextlib
import json
import os
from argparse import Namespace
from pathlib import Path
from typing import Any

from devwatch import limits, protocol
from devwatch.errors import UserError
from devwatch.outputs.views import reading_view
from devwatch.sources.cgroup import read_cgroup
from devwatch.sources.devices import read_devices_once
from devwatch.sources.host import Host
from devwatch.sources.kernel_files import ROOT
from devwatch.sources.shm import find_shm
from devwatch.text import format_bytes, printable

_DAEMON_SECONDS = 2.0


def main(arguments: Namespace) -> int:
    root = Path(arguments.root) if arguments.root else ROOT
    if arguments.root and not (root / "proc").is_dir() and not (root / "sys").is_dir():
        raise UserError(f"--root: {root} has no proc or sys folder")
    fractions = limits.read_fractions(os.environ)
    host, shm = Host(root), find_shm(root)
    readings = [
        host.read(),
        read_cgroup("self", root, host.swap_free),
        shm and shm.read(),
        *read_devices_once(root),
    ]
    status = {
        "readings": [reading_view(reading, fractions) for reading in readings if reading],
        "jobs": [] if arguments.root else _daemons_jobs(),
    }
    print(json.dumps(status, indent=2) if arguments.json else _as_text(status))
    return 0


def _daemons_jobs() -> list[dict[str, Any]]:
    if connection := protocol.connect(protocol.daemon_addresses()):
        with connection, connection.makefile("rb") as answers, contextlib.suppress(OSError, ValueError):
            connection.settimeout(_DAEMON_SECONDS)
            connection.sendall(protocol.encode("hello", role="client"))
            return list(protocol.decode(answers.readline()).get("jobs", []))
    return []


def _as_text(status: dict[str, Any]) -> str:
    def size(amount: int | None) -> str:
        return "unknown" if amount is None else format_bytes(amount)

    lines = [f"{'source':<10}{'total':>11}{'free':>11}{'usable':>11}  pool"]
    for reading in status["readings"]:
        sizes = "".join(f"{size(reading[key]):>11}" for key in ("total", "free", "usable"))
        note = f" ({reading['reason']})" if "reason" in reading else ""
        lines.append(f"{reading['source']:<10}{sizes}  {reading['pool']}{note}")
    for job in status["jobs"]:
        use = ", ".join(f"{source} {size(amount)}" for source, amount in job["use"].items())
        lines.append(f"job {job['name']} (PID {job['pid']}): {use}")
    return "\n".join(map(printable, lines))
