"""devwatch config check|show|init"""

import io
import sys
from argparse import Namespace
from pathlib import Path

from devwatch.config import settings, writing
from devwatch.errors import UserError
from devwatch.text import printable


def main(arguments: Namespace) -> int:
    if arguments.verb == "init":
        _init(arguments.file)
        return 0
    loaded = settings.resolve({"config": arguments.file or arguments.config})
    if arguments.verb == "show":
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")  # TOML is UTF-8 in every locale
        print(writing.as_toml(loaded.config), end="")
    elif loaded.path is None:
        raise UserError("name the file to check, as in `devwatch config check watch.toml`")
    else:
        counts = f"rules: {len(loaded.config.rules)}, [[job]] tables: {len(loaded.config.jobs)}"
        print(f"{printable(str(loaded.path))} is valid ({counts})")
    return 0


def _init(file: str) -> None:
    if file == "-":
        print(writing.commented_defaults(), end="")
    elif writing.write_commented_defaults(Path(file)):
        print(f"wrote {printable(file)}")
    else:
        raise UserError(f"{file} exists already, and was left as it is")
