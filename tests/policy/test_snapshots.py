"""When a job in trouble has room for a snapshot."""

import pytest

from devwatch.model import Job, Reading, Sample
from devwatch.policy import snapshots
from tests.support import MiB


@pytest.mark.parametrize(("source", "least"), [("host", 128), ("cgroup", 128), ("job", 24)])
def test_a_snapshot_needs_more_room_where_the_kernel_enforces_the_limit(source, least):
    job = Job("1", "train.py", 1, 0.0, {"pool": 0})

    def is_affordable(free):
        sample = Sample(0.0, (Reading(source, "pool", 400 * MiB, free * MiB),), (job,))
        return snapshots.is_affordable(snapshots.ram_left(job, sample))

    assert (is_affordable(least - 1), is_affordable(least)) == (False, True)
