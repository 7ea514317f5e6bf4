"""Faults of drivers, round after round."""

import signal
import sys

import psutil
import pytest

from devwatch.model import Reading
from devwatch.sources.gpu import devices, probe
from devwatch.sources.gpu.backends import BACKENDS, unidentified
from devwatch.sources.gpu.devices import DeviceReader, carry_over, read_devices_once
from devwatch.sources.kernel_files import ROOT
from tests.stand_ins import NVML_DRIVER_MISMATCH, NVML_GPU_IS_LOST, gpu_uuid
from tests.support import GiB, is_alive, wait_until

pytest_plugins = ["tests.stand_ins.fixtures"]


def probes():
    running = filter(lambda child: is_alive(child.pid), psutil.Process().children())
    return [child for child in running if "devwatch.sources.gpu.probe_main" in child.cmdline()]


@pytest.fixture
def reader(nvml, monkeypatch):
    monkeypatch.setattr(probe, "ANSWER_TIMEOUT", 0.5)
    monkeypatch.setattr(probe, "MIN_BACKOFF", 0.05)
    reader = DeviceReader(BACKENDS["cuda"], ROOT)
    yield reader
    reader.close()
    wait_until(lambda: not probes(), "the probes' end")


@pytest.mark.parametrize("fault", ["hang", "crash", NVML_GPU_IS_LOST])
def test_a_failed_gpu_keeps_its_identity_and_heals_while_the_others_stay_watched(nvml, reader, fault):
    for _ in range(8):
        nvml.add(free=GiB)
    reader.read()
    nvml.set(3, fault=fault)
    for free in (2 * GiB, 3 * GiB):
        nvml.set(7, free=free)
        gpus = reader.read()
        assert [gpu.pool for gpu in gpus] == [gpu_uuid(index) for index in range(8)]
        assert [gpu.free for gpu in gpus] == [GiB] * 3 + [None] + [GiB] * 3 + [free]
    nvml.set(3, fault=None)
    wait_until(lambda: reader.read()[3].free == GiB, "the GPU's return")
    assert len(probes()) == 1


@pytest.mark.parametrize(("device", "fault"), [(".", "hang"), (".", "crash"), (0, NVML_DRIVER_MISMATCH)])
def test_a_failed_driver_gets_a_new_process(nvml, reader, device, fault):
    nvml.add(free=GiB)
    reader.read()
    [first] = probes()
    nvml.set(device, fault=fault)
    assert [(gpu.pool, gpu.free) for gpu in reader.read()] == [(gpu_uuid(0), None)]
    nvml.set(device, fault=None)
    wait_until(lambda: reader.read()[0].free == GiB, "the driver's return")
    assert not first.is_running()


def test_no_probe_starts_during_the_backoff_after_a_fault(nvml, monkeypatch):
    monkeypatch.setattr(probe, "MIN_BACKOFF", 600)
    nvml.add()
    nvml.set(".", fault="crash")
    reader = DeviceReader(BACKENDS["cuda"], ROOT)
    reader.read()
    nvml.set(".", fault=None)
    assert "crashed" in reader.read()[0].reason
    assert not probes()


def test_a_single_reading_gives_up_on_a_driver_that_hangs_as_it_starts(nvml, monkeypatch):
    monkeypatch.setattr(devices, "READ_ONCE_TIMEOUT", 0.5)
    nvml.set(".", fault="hang")
    assert unidentified("cuda", 0, devices.NO_ANSWER) in read_devices_once()
    wait_until(lambda: not probes(), "the probe's end")


def test_a_probe_that_hangs_with_no_parent_to_kill_it_ends_itself(nvml, start, tmp_path):
    nvml.set(".", fault="hang")
    (tmp_path / "question").write_text("null\n")
    program = "from devwatch.sources.gpu import probe_main as p; p.ORPHAN_SECONDS = 1; p.main('cuda', '/')"
    with (tmp_path / "question").open() as question:
        assert start(sys.executable, "-c", program, stdin=question).wait() == -signal.SIGALRM


def gpu(source, pool):
    return Reading(source, pool, 8 * GiB, GiB)


def test_a_gpu_that_drops_out_of_the_list_stays_as_lost_though_indexes_shift():
    merged = carry_over([gpu("cuda:0", "GPU-a"), gpu("cuda:1", "GPU-b")], [gpu("cuda:0", "GPU-b")])
    assert {reading.pool: reading.free for reading in merged} == {"GPU-a": None, "GPU-b": GiB}


@pytest.mark.parametrize(
    ("before", "now"),
    [
        ([gpu("cuda:0.0", "MIG-a"), gpu("cuda:0.1", "MIG-b")], [gpu("cuda:0.0", "MIG-c")]),
        ([gpu("cuda:0", "GPU-a")], [gpu("cuda:0.0", "MIG-c")]),
        ([gpu("rocm:0", "GPU-a/0"), gpu("rocm:1", "GPU-a/1")], [gpu("rocm:0", "GPU-a")]),
        ([unidentified("cuda", 0, "no driver")], [gpu("cuda:0", "GPU-a")]),
    ],
)
def test_a_repartitioned_or_newly_identified_device_is_not_lost(before, now):
    assert carry_over(before, now) == now


def test_a_lost_mig_parent_takes_its_slices_with_it():
    slices = [gpu("cuda:0.0", "MIG-a"), gpu("cuda:0.1", "MIG-b")]
    merged = carry_over(slices, [unidentified("cuda", 0, "lost")])
    assert [(part.pool, part.free, part.reason) for part in merged] == [
        ("MIG-a", None, "lost"),
        ("MIG-b", None, "lost"),
    ]
