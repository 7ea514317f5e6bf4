"""When a real job is measured again."""

import os
import sys

import anyio
import psutil
import pytest

from devwatch.processes.job import LiveJob
from devwatch.processes.registry import JobRegistry
from devwatch.processes.table import ProcessTable
from devwatch.processes.tree import Tree
from tests.support import GiB, MiB, write

# As a loader's worker does with a batch: no sample shows a file that is open but not mapped.
HOLDS_A_BATCH = """
    import os, sys, tempfile, time
    print("ready", flush=True)
    while not os.path.exists(sys.argv[1]):
        time.sleep(0.01)
    batch = tempfile.TemporaryFile(dir="/dev/shm")
    os.posix_fallocate(batch.fileno(), 0, 50 << 20)
    print("taken", flush=True)
    time.sleep(600)
"""


class Registry(JobRegistry):
    _scan = on_hello = on_event = None


@pytest.mark.alone  # /dev/shm is the machine's
@pytest.mark.parametrize(("limit", "is_due"), [(500 * MiB, True), (100 * GiB, False)])
def test_a_calm_job_is_measured_early_once_shm_has_grown_by_a_part_of_its_limit(
    limit, is_due, start, tmp_path
):
    async def measured():
        job = LiveJob("job", Tree(psutil.Process(run.pid), ProcessTable()), False, os.getuid(), limit)
        await job.meter.measure()
        return job

    run = start(sys.executable, write(tmp_path / "job.py", HOLDS_A_BATCH), tmp_path / "go")
    run.wait_for_output("ready")
    registry, job = Registry(print), anyio.run(measured)
    registry.jobs[job.id] = job
    job.meter.cost, job.meter.taken_at = 10.0, job.meter.taken_at - 200
    assert not registry._is_due(job)
    (tmp_path / "go").touch()
    run.wait_for_output("taken")
    assert registry._is_due(job) == is_due
