"""A file named `interrupt` holds `sigterm N` or `crash N`, which happens at the Nth call of `place`, once."""

import itertools
import signal
from pathlib import Path

places, order = itertools.count(1), Path("interrupt")
how, where = order.read_text().split() if order.exists() else ("", 0)
order.unlink(missing_ok=True)


def place():
    if next(places) == int(where):
        if how == "crash":
            raise MemoryError
        signal.raise_signal(signal.SIGTERM)
