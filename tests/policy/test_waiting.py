import pytest

from devwatch.policy.waiting import Activity, is_waiting
from tests.support import MiB

IDLE, SPINNING = Activity(0.01, 0, False), Activity(1.0, 200, False)
WRITING, SYNCING = Activity(0.5, 50 * MiB, False), Activity(0.0, 0, True)


@pytest.mark.parametrize(
    ("ranks", "waits"),
    [
        ([IDLE], True),
        ([IDLE, SPINNING, SPINNING], True),
        ([SPINNING, SPINNING], False),
        ([WRITING, IDLE], False),
        ([SYNCING, IDLE], False),
    ],
)
def test_a_job_waits_if_any_rank_is_idle_and_none_is_saving(ranks, waits):
    launcher = 99
    now = dict(enumerate(ranks)) | {launcher: IDLE}
    before = dict.fromkeys(now, Activity(0.0, 0, False))
    assert is_waiting(before, now, set(range(len(ranks))), 1.0) == waits
