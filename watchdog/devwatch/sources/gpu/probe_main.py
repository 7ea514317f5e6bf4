"""The probe process: it loads one vendor's library and answers questions about it, a line of JSON each.

null asks for the number of devices, and a number for that device's readings. It ends when its input does.
"""

from __future__ import annotations

import json
import os
import resource
import signal
import sys
from dataclasses import asdict
from functools import cache
from pathlib import Path

from devwatch.sources.gpu.backends import BACKENDS, DriverError, read_device

# The parent gives up sooner. This ends a probe that hangs after its parent was killed.
ORPHAN_SECONDS = 20


def main(kind: str, root: str) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # vendors' libraries print
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash repeats at every retry
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    driver = cache(lambda: BACKENDS[kind].open(Path(root)))
    for line in sys.stdin:
        signal.alarm(ORPHAN_SECONDS)
        index = json.loads(line)
        try:
            value = (
                driver().count() if index is None else list(map(asdict, read_device(kind, driver(), index)))
            )
            answer: dict[str, object] = {"value": value}
        except Exception as error:  # noqa: BLE001 - the parent shows it as the reason
            answer = {"error": str(error) if isinstance(error, DriverError) else repr(error)}
        print(json.dumps(answer), file=answers)
        signal.alarm(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)  # a library's exit handlers can hang too
