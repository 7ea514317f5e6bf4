"""The start-up settings of `run` and `exec`. Flags override the environment, which overrides the file."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from devwatch.config import loading, tables
from devwatch.config.options import OVERRIDABLE, choose
from devwatch.config.schema import Config
from devwatch.config.values import SignalName
from devwatch.errors import located

_SWITCH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


class Settings(NamedTuple):
    config: Config
    path: Path | None = None
    content: bytes = b""  # the file as it was loaded
    overrides: Mapping[str, Any] = {}  # from flags and variables; applied again at each reload


def resolve(flags: Mapping[str, Any], environ: Mapping[str, str] = os.environ) -> Settings:
    overrides = {}
    for name in OVERRIDABLE:
        origin, value = choose(name, flags, environ)
        if value is not None:
            overrides[name] = _SWITCH.get(str(value).lower(), value) if name == "dry_run" else value
            with located(origin):
                tables.build(Config, {"interval": 1, name: overrides[name]})
    if flags.get("save_on") is not None:
        with located("--save-on"):
            if SignalName.parse(flags["save_on"]) != "SIGTERM":
                raise ValueError("only SIGTERM can be given; a scheduler sends it before it kills the job")
        overrides[loading.SAVE_ON] = "SIGTERM"
    _, file = choose("config", flags, environ)
    path = Path(file) if file else None
    content = loading.read(path) if path else b""
    return Settings(loading.parse(content, path, overrides), path, content, overrides)
