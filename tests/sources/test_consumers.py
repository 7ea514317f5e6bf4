"""Naming the process that fills a pool."""

import psutil
import pytest

from devwatch.model import Reading
from devwatch.sources.consumers import find_consumer
from tests.support import MiB
from tests.support.jobs import hog


@pytest.mark.parametrize(("mebibytes", "is_named"), [(1, False), (40, True)])
def test_a_process_that_holds_next_to_nothing_is_not_named(start, monkeypatch, mebibytes, is_named):
    process = start(*hog("--start", mebibytes))
    process.wait_for_output("taken")
    monkeypatch.setattr(psutil, "pids", lambda: [process.pid])
    found = find_consumer(Reading("host", "host", 400 * MiB, 0), besides=())
    assert (found and found.pid) == (process.pid if is_named else None)
