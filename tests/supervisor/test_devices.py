import contextlib
import subprocess
import sys

import anyio
import psutil
import pytest

from devwatch.supervisor import devices as module
from devwatch.supervisor.devices import Devices
from tests.stand_ins import sysfs
from tests.support import PATIENCE, GiB, is_alive, wait_until

pytest_plugins = ["tests.stand_ins.fixtures"]

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def root(tmp_path):
    sysfs.put(tmp_path / "proc/driver/nvidia", version="590.48.01")
    return tmp_path


@contextlib.asynccontextmanager
async def running(root, interval):
    devices = Devices(root)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(devices.run, lambda: interval)
        yield devices
        tasks.cancel_scope.cancel()


async def until_free(devices, expected):
    with anyio.fail_after(PATIENCE):
        while {reading.source: reading.free for reading in devices.readings()} != expected:  # noqa: ASYNC110
            await anyio.sleep(0.02)


async def test_a_driver_that_loads_later_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "LOOK_AGAIN_SECONDS", 0.05)
    async with running(tmp_path, 0.1) as devices:
        assert (devices.present, devices.readings()) == (False, [])
        sysfs.card(tmp_path, **sysfs.amd_memory(8 * GiB, used=GiB))
        await until_free(devices, {"rocm:0": 7 * GiB})
        assert devices.present


async def test_a_hung_backend_goes_stale_while_another_stays_fresh(nvml, root, monkeypatch):
    monkeypatch.setattr(module, "STALE_SECONDS", 0.3)
    nvml.add(free=GiB)
    card = sysfs.card(root, **sysfs.amd_memory(8 * GiB, used=GiB))
    before = set(psutil.Process().children())
    async with running(root, 0.1) as devices:
        await until_free(devices, {"cuda:0": GiB, "rocm:0": 7 * GiB})
        [probe] = set(psutil.Process().children()) - before
        nvml.set(".", fault="hang")
        sysfs.put(card, mem_info_vram_used=2 * GiB)
        await until_free(devices, {"cuda:0": None, "rocm:0": 6 * GiB})
    wait_until(lambda: not is_alive(probe.pid), "the probe's end")


async def test_a_refresh_gives_a_new_reading_or_none(nvml, root, monkeypatch):
    nvml.add(free=GiB)
    async with running(root, 600) as devices:
        await until_free(devices, {"cuda:0": GiB})
        nvml.set(0, free=2 * GiB)
        monkeypatch.setattr(module, "REFRESH_SECONDS", PATIENCE)
        await devices.refresh()
        assert [reading.free for reading in devices.readings()] == [2 * GiB]
        nvml.set(".", fault="hang")
        monkeypatch.setattr(module, "REFRESH_SECONDS", 0.1)
        await devices.refresh()
        assert [reading.free for reading in devices.readings()] == [None]


def test_the_reading_process_loads_no_vendors_library(nvml):
    nvml.add()
    program = """if True:
        import sys
        import devwatch.supervisor.devices
        from devwatch.sources.gpu.devices import read_devices_once
        assert read_devices_once()[0].free
        print({"torch", "pynvml"} & set(sys.modules), "libnvidia" in open("/proc/self/maps").read())
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set() False\n"
