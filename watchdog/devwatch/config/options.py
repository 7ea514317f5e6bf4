"""Options that come from a flag or, failing that, from a DEVWATCH_ variable."""

import os
from collections.abc import Mapping
from typing import Any

from devwatch.errors import UserError

OVERRIDABLE = ("interval", "dry_run", "log_level", "log_format")  # keys of the config too


def choose(name: str, flags: Mapping[str, Any], environ: Mapping[str, str] = os.environ) -> tuple[str, Any]:
    """Where the option came from, and its value or None."""
    if flags.get(name) is not None:
        return f"--{name.replace('_', '-')}", flags[name]
    variable = f"DEVWATCH_{name.upper()}"
    return variable, environ.get(variable, "").strip() or None


def open_log_file(flags: Mapping[str, Any]) -> int | None:
    origin, file = choose("log_file", flags)
    try:
        return os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK, 0o666) if file else None
    except OSError as error:
        raise UserError(f"{origin}: cannot write to {file}: {error.strerror}") from None
