"""The probe process: it loads one vendor's library and answers requests, one line of JSON each.

`null` asks for the number of devices, and an index for that device's readings. It exits when stdin closes.
"""

import json
import os
import resource
import signal
import sys
from dataclasses import asdict
from functools import cache
from pathlib import Path

from devwatch.sources.gpu.backends import BACKENDS, read_device, reason_for

# Ends a probe that hangs after its parent was killed. A parent that is alive times out sooner.
ORPHAN_SECONDS = 20


def main(kind: str, root: str) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # keeps what a vendor's library prints out of the answers
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # or every retry of a crash would dump core
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    driver = cache(lambda: BACKENDS[kind].open(Path(root)))
    for line in sys.stdin:
        signal.alarm(ORPHAN_SECONDS)
        index = json.loads(line)
        try:
            if index is None:
                answer: dict[str, object] = {"value": driver().count()}
            else:
                answer = {"value": [asdict(reading) for reading in read_device(kind, driver(), index)]}
        except Exception as error:  # noqa: BLE001 - the parent shows it as the reason
            answer = {"error": reason_for(error)}
        print(json.dumps(answer), file=answers)
        signal.alarm(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)  # a library's exit handlers can hang too
