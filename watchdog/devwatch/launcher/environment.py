"""The environment variables that start the agent in `exec`'s job and pass it its settings."""

import contextlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import psutil

from devwatch import protocol

_BOOT_FOLDER = Path(__file__).parent.parent / "agent" / "boot"


def job_environment(base: Mapping[str, str], socket_address: str, **settings: object) -> dict[str, str]:
    """`base`, with the agent switched on. Each setting that is true becomes a DEVWATCH_ variable."""
    environ = dict(base)
    environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_BOOT_FOLDER), base.get("PYTHONPATH")]))
    environ[protocol.EXEC_VARIABLE] = socket_address
    for name, value in settings.items():
        variable = f"DEVWATCH_{name.upper()}"
        if value:
            environ[variable] = "1" if value is True else str(value)
        else:
            environ.pop(variable, None)  # an outer `exec` may have set it
    return environ


def lost_agent(processes: Iterable[psutil.Process]) -> int | None:
    """The PID of one that has loaded torch, and whose launch script dropped the agent from PYTHONPATH."""
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            environ = process.environ()  # empty in the middle of an exec
            is_dropped = environ and str(_BOOT_FOLDER) not in environ.get("PYTHONPATH", "")
            if is_dropped and b"libtorch_python" in Path(f"/proc/{process.pid}/maps").read_bytes():
                return process.pid
    return None
