"""Configs as TOML text."""

import re
from pathlib import Path
from typing import Any

import msgspec
import tomli_w

from devwatch.config.loading import DEFAULT_FILE
from devwatch.config.schema import Config
from devwatch.errors import UserError


def as_tables(config: Config) -> dict[str, Any]:
    """The effective config as plain data, defaults included, so that loading it again gives the same rules.

    A notify URL is a secret, so only its scheme is kept.
    """
    standalone = msgspec.structs.replace(config, default_rules=False)
    tables: dict[str, Any] = _without_unset(msgspec.to_builtins(standalone, enc_hook=lambda v: v.to_toml()))
    return tables


def as_toml(config: Config) -> str:
    return tomli_w.dumps(as_tables(config))


def commented_defaults() -> str:
    """The default file with every setting commented out, so that a later release's defaults still apply."""
    return re.sub(r"^(?=[^#\n])", "# ", DEFAULT_FILE.read_text(encoding="utf-8"), flags=re.MULTILINE)


def write_commented_defaults(path: Path) -> bool:
    """Returns False, and writes nothing, if the file exists."""
    if path.exists():
        return False
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(commented_defaults())
        path.chmod(0o644)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None
    return True


def _without_unset(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_unset(item) for key, item in value.items() if item is not None}
    return [_without_unset(item) for item in value] if isinstance(value, list | tuple) else value
