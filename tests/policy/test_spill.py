"""How much RAM a spill is granted, and how large the next one is."""

import pytest

from devwatch.config.units import parse_size
from devwatch.model import Reading
from devwatch.policy import spill
from tests.support import GiB, MiB


def pools(**tight):
    """Each has 100 GiB with all of it free, but for those named."""
    sources = ("host", "cgroup", "job", "shm", "cuda:0")
    return [Reading(s, s, 100 * GiB, tight.get(s.partition(":")[0], 100 * GiB)) for s in sources]


@pytest.mark.parametrize("source", ["host", "cgroup", "job"])
def test_the_tightest_pool_of_ram_caps_the_spill_and_keeps_a_margin(source):
    size, tightest = spill.grant(8 * GiB, pools(**{source: 20 * GiB}))
    assert (size, tightest.source) == (4 * GiB, source)
    assert spill.grant(4 * GiB, pools(**{source: 20 * GiB})) == (4 * GiB, None)


def test_a_full_gpu_or_shm_does_not_count():
    assert spill.grant(8 * GiB, pools(cuda=0, shm=0)).size == 8 * GiB


def test_a_small_pool_keeps_a_fifth_free_and_swap_is_no_room():
    reading = Reading("host", "host", 10 * GiB, 5 * GiB, reclaimable=64 * GiB)
    assert spill.grant(8 * GiB, [reading]).size == 3 * GiB


@pytest.mark.parametrize("free", [None, 0, 16 * GiB + MiB])
def test_there_is_no_spill_where_the_room_is_unknown_or_too_little(free):
    assert spill.grant(GiB, pools(cgroup=free)).size == 0


def test_ranks_that_ask_at_once_get_equal_shares():
    sizes = []
    for waiting in (4, 3, 2, 1):
        sizes.append(spill.grant(32 * GiB, pools(host=56 * GiB), sum(sizes), waiting).size)
    assert sizes == [10 * GiB] * 4


@pytest.mark.parametrize(
    ("requested", "allocated", "before", "flag"),
    [
        (0, 0, None, "64MiB"),
        (80 * MiB, 160 * MiB, None, "256MiB"),
        (80 * MiB, 400 * MiB, 256 * MiB, "704MiB"),
        (30 * GiB, GiB, None, "61GiB"),
    ],
)
def test_the_size_after_a_failure_can_be_typed_as_a_flag(requested, allocated, before, flag):
    size = spill.size_after_failure(requested, allocated, before)
    assert (spill.as_flag(size), size) == (f"--spill {flag}", parse_size(flag))
