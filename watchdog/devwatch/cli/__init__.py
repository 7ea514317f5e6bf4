"""The command line. Each command is one file, imported only when chosen."""

import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from devwatch.cli.arguments import parse
from devwatch.errors import UserError
from devwatch.text import printable

BAD_USAGE, EXEC_FAILED = 2, 125


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names come in any encoding, or none
    try:
        arguments = parse(words)
        status: int = import_module(f"devwatch.cli.{arguments.command}").main(arguments)
        if sys.stdout:
            sys.stdout.flush()
    except UserError as error:
        print(f"devwatch: {printable(str(error))}", file=sys.stderr)
        # Under `exec` every low status belongs to the job.
        return getattr(error, "status", EXEC_FAILED if words[:1] == ["exec"] else BAD_USAGE)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 1
    except KeyboardInterrupt:
        return 130
    return status
