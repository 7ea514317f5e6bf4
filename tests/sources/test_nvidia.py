"""The real pynvml, in a real probe, against the stand-in library."""

import pytest

from devwatch.sources.gpu.devices import read_devices_once
from devwatch.sources.host import Host
from tests.stand_ins import NVML_DRIVER_MISMATCH, NVML_GPU_IS_LOST, gpu_uuid, sysfs
from tests.support import GiB, MiB

pytest_plugins = ["tests.stand_ins.fixtures"]

NOT_AVAILABLE = 2**64 - 1


def read():
    return [reading for reading in read_devices_once() if reading.kind == "cuda"]


def test_an_idle_h100_is_judged_by_free_and_keyed_by_uuid(nvml):
    nvml.add(total=81559 * MiB, free=81081 * MiB, name="NVIDIA H100 80GB HBM3")
    [gpu] = read()
    assert (gpu.source, gpu.pool, gpu.name) == ("cuda:0", gpu_uuid(0), "NVIDIA H100 80GB HBM3")
    assert (gpu.total, gpu.free, gpu.processes, gpu.reason) == (81559 * MiB, 81081 * MiB, {}, None)


def test_a_process_counts_once_and_an_unknown_size_is_not_zero(nvml):
    nvml.add(processes={11: 2566 * MiB, 12: NOT_AVAILABLE}, graphics={11: 2566 * MiB, 13: MiB})
    nvml.add(processes={12: NOT_AVAILABLE, 14: 0})
    assert [gpu.processes for gpu in read()] == [{11: 2566 * MiB, 13: MiB}, None]


def test_a_mig_parent_is_read_by_its_slices(nvml):
    nvml.add(mig=1)
    nvml.set("0.0", uuid="MIG-a", total=40448 * MiB, free=29357 * MiB, processes={21: 7484 * MiB})
    nvml.set("0.2", uuid="MIG-c", total=9984 * MiB, free=9975 * MiB)
    assert [(part.source, part.pool, part.used, part.processes) for part in read()] == [
        ("cuda:0.0", "MIG-a", 11091 * MiB, {21: 7484 * MiB}),
        ("cuda:0.2", "MIG-c", 9 * MiB, {}),
    ]


def test_mig_with_no_slice_is_unknown(nvml):
    nvml.add(mig=1)
    [gpu] = read()
    assert gpu.free is None
    assert "nvidia-smi mig" in gpu.reason


@pytest.mark.parametrize("total", [None, 0], ids=["not supported", "total 0"])
def test_unified_memory_is_the_hosts(nvml, total):
    nvml.add(total=total, free=0)
    [gpu] = read()
    assert gpu.shares_host
    assert gpu.total == Host().read().total
    assert gpu.free > 0


@pytest.mark.parametrize(("fault", "reason"), [(NVML_GPU_IS_LOST, "GPU is lost"), ("crash", "crashed")])
def test_one_bad_gpu_of_eight_leaves_the_others_readable(nvml, fault, reason):
    for _ in range(8):
        nvml.add(free=GiB)
    nvml.set(3, fault=fault)
    gpus = read()
    assert [gpu.free for gpu in gpus] == [GiB] * 3 + [None] + [GiB] * 4
    assert reason in gpus[3].reason


def test_a_driver_that_cannot_start_says_what_to_do(nvml):
    nvml.set(".", fault=NVML_DRIVER_MISMATCH)
    [gpu] = read()
    assert (gpu.source, gpu.total, gpu.free) == ("cuda:0", None, None)
    assert "reload its module or reboot" in gpu.reason


def test_a_capture_does_not_show_this_machines_gpus(nvml, tmp_path):
    nvml.add()
    assert read_devices_once(tmp_path) == []
    sysfs.put(tmp_path / "proc/driver/nvidia", version="590.48.01")  # a host mounted into a container
    assert [gpu.source for gpu in read_devices_once(tmp_path)] == ["cuda:0"]


@pytest.mark.parametrize(
    ("nvml", "lost"),
    [
        ("nvmlDeviceGetGraphicsRunningProcesses_v3", {"processes": {11: GiB}}),
        ("nvmlDeviceGetComputeRunningProcesses_v3", {"processes": None}),
        ("nvmlDeviceGetName", {"name": None}),
        ("nvmlDeviceGetMigMode", {}),
    ],
    indirect=["nvml"],
)
def test_a_call_that_the_driver_lacks_costs_only_its_own_field(nvml, lost):
    nvml.add(free=GiB, name="A100", processes={11: GiB}, graphics={13: MiB})
    [gpu] = read()
    whole = {"free": GiB, "pool": gpu_uuid(0), "name": "A100", "processes": {11: GiB, 13: MiB}}
    assert {field: getattr(gpu, field) for field in whole} == whole | lost


@pytest.mark.parametrize("nvml", ["nvmlDeviceGetMemoryInfo"], indirect=True)
def test_a_driver_that_lacks_the_memory_call_is_not_taken_for_unified_memory(nvml):
    nvml.add()
    [gpu] = read()
    assert (gpu.free, gpu.shares_host) == (None, False)
    assert "Function Not Found" in gpu.reason
