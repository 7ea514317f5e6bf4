"""Real jobs for the tests to guard, and configs that select them."""

import json
import re
import sys
import uuid
from pathlib import Path

import pytest

from devwatch.sources.host import Host
from tests.support import REPOSITORY, MiB, is_alive, wait_until

PLENTY = 4000  # MiB
HOG = Path(__file__).with_name("hog.py")
ATTACHED = "import devwatch, time; devwatch.attach(); time.sleep(600)"
TRAIN = [sys.executable, REPOSITORY / "examples/train.py"]


def unique_name():
    return f"job-{uuid.uuid4().hex}"


def hog(*options, name=None):
    return [sys.executable, HOG, name or unique_name(), *options]


def selecting(name):
    """A [[job]] table that matches only a process with this name among its arguments."""
    return f'[[job]]\nname = "chosen"\ncommand = {json.dumps("python.* " + name)}\n'


def line_below_free(mebibytes):
    """For a hog that takes PLENTY: each CPU keeps up to a gigabyte of freed pages that count as used."""
    if Host().read().free < 2 * PLENTY * MiB:
        pytest.skip("too little memory is free to cross a line safely")
    return f"{Host().read().free - mebibytes * MiB}B"


def pids_of(running):
    """The hog's own PID, then its workers'."""
    found = wait_until(lambda: re.search(r"ready ([\d ]+)\n", running.stdout), lambda: running.stderr)
    return [int(pid) for pid in found[1].split()]


def survivors(pids):
    return [pid for pid in pids if is_alive(pid)]


def actions(running, **fields):
    return [(event["action"], event["outcome"]) for event in running.events("action_finished", **fields)]
