import os
import tempfile
from types import SimpleNamespace

import pytest

from devwatch.model import Reading
from devwatch.policy.blame import SHARE_LAPSES_AFTER, Shares
from devwatch.supervisor.pool_peers import PoolPeers
from tests.support import GiB

HOST = Reading("host", "host", 8 * GiB)
OURS, THEIRS = Shares(0.2, 0.1), Shares(0.4, 0.7)


@pytest.fixture
def execs(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    both = [PoolPeers(None, SimpleNamespace(emit=None, observers=[])) for _ in range(2)]
    yield both
    for peers in both:
        peers.withdraw()


def test_a_share_counts_until_it_is_withdrawn(execs):
    ours, other = execs
    assert other._exchange(HOST, THEIRS) == ()
    assert ours._exchange(HOST, OURS) == (THEIRS,)
    other.withdraw()
    assert ours._exchange(HOST, OURS) == ()


def test_a_share_of_an_earlier_fall_does_not_count_towards_blame(execs, tmp_path):
    """Else a job that took a fifth of a fall would be ended, on the word of an `exec` that is suspended."""
    ours, other = execs
    other._exchange(HOST, THEIRS)
    [published] = tmp_path.glob("*/*.share")
    os.utime(published, (0, published.stat().st_mtime - SHARE_LAPSES_AFTER - 1))
    assert ours._exchange(HOST, OURS) == (Shares(0, 0),)
    other._exchange(HOST, THEIRS)
    assert ours._exchange(HOST, OURS) == (THEIRS,)
