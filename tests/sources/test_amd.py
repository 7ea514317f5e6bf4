import shutil

import pytest

from devwatch.sources.gpu.backends import BACKENDS
from devwatch.sources.gpu.devices import DeviceReader, read_devices_once
from tests.stand_ins import sysfs
from tests.stand_ins.sysfs import amd_memory
from tests.support import GiB, MiB

PARTITION_SIZES = [51539607552] * 3 + [51522830336]  # an MI308X in four


@pytest.fixture
def root(tmp_path):
    sysfs.host(tmp_path)
    return tmp_path


def add_partitions(root, card=0):
    for number, size in enumerate(PARTITION_SIZES):
        location = 0x0900 + (card << 8) + number
        sysfs.kfd_node(root, 2 + 4 * card + number, size, 128 + 8 * card + number, location, 0xAB + card)


def test_a_radeon_without_kfd(root):
    memory = amd_memory(8573157376, used=1490378752, gtt=8573157376, gtt_used=144560128)
    sysfs.card(root, 0, driver="i915", address="0000:00:02.0")
    sysfs.card(root, 1, unique_id="00c0ffee00c0ffee", **memory)
    sysfs.drm_client(root, 40, 5, 1, "0000:09:00.0", {"memory-vram": "2048 KiB"})
    [card] = [reading for reading in read_devices_once(root) if reading.kind == "rocm"]
    assert (card.source, card.pool, card.shares_host) == ("rocm:0", "GPU-00c0ffee00c0ffee", False)
    assert (card.total, card.free, card.processes) == (8573157376, 7082778624, {40: 2 * MiB})


def test_devices_come_in_kfds_order_joined_to_cards_by_render_minor(root):
    sysfs.card(root, 0, address="0000:09:00.0", **amd_memory(16 * GiB, used=GiB))
    sysfs.card(root, 1, address="0000:0a:00.0", **amd_memory(24 * GiB, used=2 * GiB))
    sysfs.kfd_node(root, 0, 64 * GiB, simd_count=0)
    sysfs.kfd_node(root, 2, 24 * GiB, minor=129, location=0x0A00)
    sysfs.kfd_node(root, 10, 16 * GiB, minor=128, location=0x0900)
    sysfs.kfd_process(root, 40, {2: GiB, 10: 0})
    assert [(card.source, card.pool, card.free, card.processes) for card in read_devices_once(root)] == [
        ("rocm:0", "0000:0a:00.0", 22 * GiB, {40: GiB}),
        ("rocm:1", "0000:09:00.0", 15 * GiB, {}),
    ]


def test_32_partitions_are_sized_by_their_banks_and_told_apart(root):
    for card in range(8):
        add_partitions(root, card)
    partitions = read_devices_once(root)
    assert [partition.total for partition in partitions] == PARTITION_SIZES * 8
    assert len({partition.pool for partition in partitions}) == 32
    assert all(partition.free is None and "kfd/proc" in partition.reason for partition in partitions)


def test_a_partitions_use_is_its_processes_not_the_cards(root):
    sysfs.card(root, **amd_memory(192 * GiB, used=50 * GiB))
    add_partitions(root)
    sysfs.kfd_process(root, 40, {2: 10 * GiB, 3: 0})
    sysfs.kfd_process(root, 41, {2: GiB, 3: 39 * GiB})
    assert [partition.used for partition in read_devices_once(root)] == [11 * GiB, 39 * GiB, 0, 0]


@pytest.mark.parametrize("number", [0, 2])
def test_a_partition_alone_in_a_container_is_not_taken_for_the_card(root, number):
    sysfs.card(root, current_compute_partition="CPX", **amd_memory(192 * GiB, used=50 * GiB))
    sysfs.kfd_node(root, 2, 48 * GiB, minor=128 + number, location=0x0900 + number, unique_id=0xAB)
    (sysfs.kfd_node(root, 3, 48 * GiB) / "properties").unlink()  # denied by the cgroup
    sysfs.kfd_process(root, 40, {2: GiB})
    [partition] = read_devices_once(root)
    assert (partition.pool, partition.total, partition.used) == (f"GPU-{0xAB:016x}/{number}", 48 * GiB, GiB)


@pytest.mark.parametrize(("host_free", "free"), [(40 * GiB, 30 * GiB), (3 * GiB, 3 * GiB)])
def test_an_apu_has_the_lesser_of_gtts_and_the_hosts_free(root, host_free, free):
    sysfs.host(root, free=host_free)
    sysfs.card(root, **amd_memory(512 * MiB, used=500 * MiB, gtt=32 * GiB, gtt_used=2 * GiB))
    [apu] = read_devices_once(root)
    assert (apu.shares_host, apu.total, apu.free) == (True, 32 * GiB, free)


@pytest.mark.parametrize(("kfd_size", "shares_host"), [(32 * GiB, True), (4 * GiB, False)])
def test_kfd_tells_a_large_carve_out_from_a_small_card(root, kfd_size, shares_host):
    sysfs.card(root, **amd_memory(4 * GiB, gtt=32 * GiB))
    sysfs.kfd_node(root, 1, kfd_size)
    [device] = read_devices_once(root)
    assert (device.shares_host, device.total) == (shares_host, kfd_size)


def test_without_drm_a_whole_cards_use_comes_from_kfd(root):
    sysfs.put(sysfs.kfd_node(root, 1, 64 * GiB) / "mem_banks/0", used_memory=GiB)
    assert [card.free for card in read_devices_once(root)] == [63 * GiB]


def test_a_card_that_stops_answering_or_vanishes_is_unknown(root):
    folder = sysfs.card(root, **amd_memory(16 * GiB, used=16 * GiB))
    reader = DeviceReader(BACKENDS["rocm"], root)
    [full] = reader.read()
    assert full.free == 0
    sysfs.put(folder, mem_info_vram_used="")
    assert [(card.pool, card.free) for card in reader.read()] == [(full.pool, None)]
    shutil.rmtree(folder)
    assert [(card.pool, card.free) for card in reader.read()] == [(full.pool, None)]
