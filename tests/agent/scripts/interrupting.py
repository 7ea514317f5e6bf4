"""A file named `interrupt` holds `sigterm N` or `crash N`, which happens at the Nth call of `place`, once."""

import itertools
import os
import signal
from pathlib import Path

places, order = itertools.count(1), Path("interrupt")
how, where = "", 0
if order.exists() and os.environ.get("RANK") != "0":  # of two ranks, the second
    how, where = order.read_text().split()
    order.unlink()


def place():
    if next(places) == int(where):
        if how == "crash":
            raise MemoryError
        signal.raise_signal(signal.SIGTERM)
