"""What devwatch sees of a GPU, and that seeing it takes nothing from the GPU."""

import json
import os

import psutil
import pytest

from devwatch.sources.gpu.devices import read_devices_once
from tests.gpu.jobs import no_rules, rule, said, script
from tests.support import GiB, MiB, wait_until


def status(devwatch):
    asked = devwatch("status", "--json")
    assert asked.wait() == 0, asked.stderr
    return json.loads(asked.stdout)


def pids_on_gpus():
    return {(reading.pool, pid) for reading in read_devices_once() for pid in reading.processes or ()}


def test_readings_agree_with_torch_and_devwatch_holds_nothing_on_the_gpu(gpu, devwatch, start, tmp_path):
    gpu(256)
    source = """
        import devwatch
        held = take(128)
        free, total = torch.cuda.mem_get_info()
        say(uuid=str(torch.cuda.get_device_properties(0).uuid), free=free, total=total)
        say(kind=devwatch.detect().device_type, usable=devwatch.free_memory())
        say(limited=devwatch.free_memory(fraction=1 - (32 << 20) / total))
        time.sleep(600)
    """
    job = start(*script(tmp_path, source))
    limited, free, total = (said(job, key) for key in ("limited", "free", "total"))
    assert (said(job, "kind"), said(job, "usable")) == ("cuda", free)
    assert limited == pytest.approx(free - 32 * MiB, abs=MiB)
    [reading] = [r for r in status(devwatch)["readings"] if said(job, "uuid") in r["pool"]]
    assert reading["free"] == pytest.approx(free, abs=16 * MiB)
    assert total <= reading["total"] <= total + GiB  # NVML's includes the driver's reserve

    before = pids_on_gpus()
    daemon = devwatch("run", "--config", rule(tmp_path, "cuda", ["log"]))
    daemon.wait_for("rule_fired")
    assert psutil.Process(daemon.pid).children(), "no probe is running"
    assert before
    assert pids_on_gpus() <= before  # by difference, since NVML's PIDs may be another namespace's


def test_the_daemon_finds_the_gpu_of_a_job_whose_device_0_is_not_the_hosts(gpu, devwatch, start, tmp_path):
    gpu(256, count=2)
    second = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[1]
    source = f"""
        import devwatch
        os.putenv("CUDA_VISIBLE_DEVICES", "{second}")  # like a device cgroup, this leaves os.environ as it is
        devwatch.attach()
        held, (model, step) = take(64), trainer()
        say(uuid=str(torch.cuda.get_device_properties(0).uuid))
        until("never", step)
    """
    devwatch("run", "--config", no_rules(tmp_path)).wait_for("started")
    job = start(*script(tmp_path, source), env={"CUDA_VISIBLE_DEVICES": "0"})
    uuid = said(job, "uuid")
    [own] = [reading.source for reading in read_devices_once() if uuid in reading.pool]

    def gpu_use():
        use = {
            k: v for job in status(devwatch)["jobs"] for k, v in job["use"].items() if k.startswith("cuda")
        }
        return (use.get(own) or 0) >= 64 * MiB and use

    assert wait_until(gpu_use).keys() == {own}
