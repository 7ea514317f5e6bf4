"""Everything that `run` and `exec` are told at their start. Flags beat the environment, which beats the file."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from devwatch.config import loading, tables
from devwatch.config.schema import Config
from devwatch.errors import UserError

_SWITCH = {
    "1": True,
    "true": True,
    "yes": True,
    "on": True,
    "0": False,
    "false": False,
    "no": False,
    "off": False,
}
OVERRIDABLE = ("interval", "dry_run", "log_level", "log_format")


class Settings(NamedTuple):
    config: Config
    path: Path | None = None
    content: bytes = b""  # the file as it was loaded
    overrides: Mapping[str, Any] = {}  # they hold across reloads


def choose(name: str, flags: Mapping[str, Any], environ: Mapping[str, str] = os.environ) -> tuple[str, Any]:
    """A setting's value from its flag or its DEVWATCH_ variable, or None, with the name of where it came from."""
    if flags.get(name) is not None:
        return f"--{name.replace('_', '-')}", flags[name]
    variable = f"DEVWATCH_{name.upper()}"
    return variable, environ.get(variable, "").strip() or None


def resolve(flags: Mapping[str, Any], environ: Mapping[str, str] = os.environ) -> Settings:
    overrides = {}
    for name in OVERRIDABLE:
        origin, value = choose(name, flags, environ)
        if value is not None:
            overrides[name] = _SWITCH.get(str(value).lower(), value) if name == "dry_run" else value
            with tables.located(origin):
                tables.build(Config, {"interval": 1, name: overrides[name]})
    _, file = choose("config", flags, environ)
    path = Path(file) if file else None
    content = loading.read(path) if path else b""
    return Settings(loading.parse(content, path, overrides), path, content, overrides)


def open_log_file(flags: Mapping[str, Any]) -> int | None:
    origin, file = choose("log_file", flags)
    try:
        return os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK, 0o666) if file else None
    except OSError as error:
        raise UserError(f"{origin}: cannot write to {file}: {error.strerror}") from None
