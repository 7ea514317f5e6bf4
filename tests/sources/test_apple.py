"""macOS's memory, against a stand-in for its Mach calls."""

import os
import sys

import pytest

from devwatch.sources import mach as mach_source
from devwatch.sources.gpu import apple
from devwatch.sources.host import Host
from devwatch.sources.job import TreeMemory
from devwatch.sources.kernel_files import ROOT
from tests.support import GiB

pytest_plugins = ["tests.stand_ins.fixtures"]


@pytest.fixture
def mac(mach, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(mach_source, "LIBRARY", str(mach.library))
    mach_source._host_port.cache_clear()
    yield mach
    mach_source._host_port.cache_clear()


def test_free_and_inactive_pages_are_available_to_host_and_gpu(mac):
    mac.set(".", free=100, active=7000, inactive=20, wired=3000)
    host, [gpu] = Host().read(), apple.Driver(ROOT).read(0)
    assert host.free == 120 * 16384
    assert (gpu.source, gpu.total, gpu.free, gpu.shares_host) == ("mps:0", host.total, host.free, True)


def test_a_failed_call_is_unknown(mac):
    mac.set(".", fault=5)
    [gpu] = apple.Driver(ROOT).read(0)
    assert gpu.free is None
    assert "Mach error 5" in gpu.reason


def test_a_job_holds_its_footprint_and_not_its_rss(mac):
    alive, zombie, gone = os.getpid(), 2, 3
    mac.set(alive, footprint=30 * GiB)
    mac.set(zombie, footprint=GiB, exited=1)
    assert TreeMemory().estimate([alive, zombie, gone]) == 30 * GiB
