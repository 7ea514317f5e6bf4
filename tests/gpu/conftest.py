"""`gpu(256)` gives a test's processes a GPU with about 256 MiB: a real one if there is any, else a simulated one.

Only processes that a test starts use it. The tests themselves never touch a GPU.
"""

import fcntl
import functools
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from devwatch.sources.gpu.devices import read_devices_once
from devwatch.sources.gpu.visibility import visible
from tests.gpu import simulator
from tests.support import MiB

BALLAST = Path(__file__).with_name("ballast.py")
FIRST_STEP = """
import torch
torch.nn.Linear(8, 8).cuda()(torch.ones(8, 8, device="cuda")).sum().backward()
print(torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated())
"""


@dataclass
class Gpu:
    is_simulated: bool
    total: int  # in bytes, with any ballast
    taken: int  # by the ballast and the driver
    context: int  # what a process costs before its first tensor


@functools.cache
def real_gpus():
    return [r for r in visible(read_devices_once(), os.environ) if r.kind == "cuda" and r.free is not None]


def pytest_report_header():
    return f"GPU: {real_gpus()[0].name if real_gpus() else 'simulated'}"


@pytest.fixture(scope="session")
def built_simulator(tmp_path_factory):
    return simulator.build(tmp_path_factory.mktemp("simulator"))


@pytest.fixture
def memory_folder():
    with tempfile.TemporaryDirectory(
        prefix="gpu-simulator-", dir="/var/tmp"
    ) as folder:  # /tmp may be a tmpfs
        yield Path(folder)


@pytest.fixture
def turn():
    """Real GPUs serve one test at a time, however many workers there are."""
    with BALLAST.open() as file:
        if real_gpus():
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


@pytest.fixture
def gpu(turn, memory_folder, start, request, monkeypatch):
    """`gpu(mib, count=1, processes=1)` holds for all that the test starts afterwards. It may be called again.

    Each of the `processes` that share a GPU pays simulator.CONTEXT_MIB out of `mib`. A real context costs more,
    so ballast leaves the difference free too.
    """
    ballasts = []

    def simulate(mib, count=1, processes=1):
        folder = Path(tempfile.mkdtemp(dir=memory_folder))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        built = request.getfixturevalue("built_simulator")
        for name, value in simulator.variables(built, folder, mib, count).items():
            monkeypatch.setenv(name, value)
        return Gpu(True, mib * MiB, 0, simulator.CONTEXT_MIB * MiB)

    def fill(mib, count=1, processes=1):
        uuids = [reading.pool for reading in real_gpus()[:count]]
        if len(uuids) < count:
            pytest.skip(f"it needs {count} GPUs")
        while ballasts:
            ballasts[-1].process.kill()
            ballasts.pop().wait()
        context = _context_bytes(uuids[0])
        room = mib + processes * (context // MiB - simulator.CONTEXT_MIB)
        for uuid in uuids:
            ballasts.append(start(sys.executable, BALLAST, room, env={"CUDA_VISIBLE_DEVICES": uuid}))
            ballasts[-1].wait_for_output("full")
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(uuids))
        reading = _read(uuids[0])
        return Gpu(False, reading.total, reading.total - reading.free, context)

    return fill if real_gpus() else simulate


@pytest.fixture
def whole_gpu(gpu, monkeypatch):
    """For verdicts, which would rightly blame ballast as a neighbour. Scripts scale their sizes to it."""
    if real_gpus():
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", real_gpus()[0].pool)
    else:
        gpu(256)


def _read(uuid):
    return next(reading for reading in read_devices_once() if reading.pool == uuid)


@functools.cache
def _context_bytes(uuid):
    """With the libraries and workspaces that a first step loads."""
    environ = os.environ | {"CUDA_VISIBLE_DEVICES": uuid}
    return _read(uuid).free - int(subprocess.check_output([sys.executable, "-c", FIRST_STEP], env=environ))
