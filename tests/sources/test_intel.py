"""The Level Zero binding, in a real probe, against the stand-in library."""

import pytest

from devwatch.sources.gpu.devices import read_devices_once
from tests.stand_ins import LEVEL_ZERO_DEVICE_LOST, sysfs
from tests.support import GiB, MiB

pytest_plugins = ["tests.stand_ins.fixtures"]

ADDRESS = "0000:1a:00.0"
UUID = "a0a0a0a0-a0a0-a0a0-a0a0-a0a0a0a0a0a0"


@pytest.fixture
def root(tmp_path):
    sysfs.host(tmp_path)
    sysfs.card(tmp_path, driver="xe", address=ADDRESS)
    return tmp_path


@pytest.mark.parametrize("old_driver", [0, 1])
def test_a_discrete_card(level_zero, root, old_driver):
    level_zero.add(total=12 * GiB, free=5 * GiB, name="Arc B580", old_driver=old_driver)
    sysfs.drm_client(root, 40, 5, 1, ADDRESS, {"resident-vram0": "23992 KiB", "resident-gtt": "192 KiB"})
    [card] = read_devices_once(root)
    assert (card.source, card.pool, card.name) == ("xpu:0", UUID, "Arc B580")
    assert (card.total, card.free, card.processes) == (12 * GiB, 5 * GiB, {40: 23992 * 1024})


def test_everything_free_is_unknown_not_empty(level_zero, root):
    level_zero.add(total=12 * GiB, free=12 * GiB)
    [card] = read_devices_once(root)
    assert (card.total, card.free) == (12 * GiB, None)
    assert "CAP_PERFMON" in card.reason


def test_each_tile_is_a_pool(level_zero, root):
    level_zero.add(total=None)
    level_zero.set("0.0", total=64 * GiB, free=GiB)
    level_zero.set("0.1", total=64 * GiB, free=2 * GiB)
    sysfs.drm_client(root, 40, 5, 1, ADDRESS, {"resident-local0": "0", "resident-local1": "3 MiB"})
    assert [(tile.source, tile.pool, tile.free, tile.processes) for tile in read_devices_once(root)] == [
        ("xpu:0.0", f"{UUID}/0", GiB, {40: 0}),
        ("xpu:0.1", f"{UUID}/1", 2 * GiB, {40: 3 * MiB}),
    ]


@pytest.mark.parametrize("old_driver", [0, 1])
def test_an_integrated_gpu_shares_the_hosts_pool(level_zero, root, old_driver):
    level_zero.add(total=None, integrated=1, old_driver=old_driver)
    [gpu] = read_devices_once(root)
    assert (gpu.shares_host, gpu.total, gpu.free) == (True, 64 * GiB, 40 * GiB)


def test_a_lost_card_leaves_the_other_readable(level_zero, root):
    level_zero.add(fault=LEVEL_ZERO_DEVICE_LOST)
    level_zero.add(free=GiB)
    lost, healthy = read_devices_once(root)
    assert (lost.free, healthy.free) == (None, GiB)
    assert "the device is lost" in lost.reason
