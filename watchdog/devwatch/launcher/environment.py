"""The environment variables that start the agent in `exec`'s job and pass it its settings."""

import os
from collections.abc import Mapping
from pathlib import Path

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
