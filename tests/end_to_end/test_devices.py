"""From a driver's reading to an action in a real job, and what a failing driver must not cause."""

import os
import socket
import sys

import psutil
import pytest

from tests.stand_ins import NVML_GPU_IS_LOST, gpu_uuid, sysfs
from tests.support import REPOSITORY, GiB, is_alive, wait_until, write

pytest_plugins = ["tests.stand_ins.fixtures"]

TRAINER = """
    import signal, time, torch
    signal.signal(signal.SIGUSR1, lambda *_: print("signalled"))
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters())
    while True:
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        print("step")
        time.sleep(0.05)
"""
SLEEPER = "import os, time; print(os.getpid()); time.sleep(600)"
# Only `status` has --root, so this is devwatch with its devices looked for under a test's folder.
DEVWATCH_UNDER_ROOT = """
import functools, pathlib, runpy, sys
from devwatch.supervisor import devices
devices.Devices = functools.partial(devices.Devices, pathlib.Path(sys.argv.pop(1)))
runpy.run_module("devwatch", run_name="__main__")
"""


def low_gpu_config(tmp_path, actions, more=""):
    text = f"""
        interval = "100ms"
        default_rules = false
        [[rule]]
        name = "low"
        watch = ["gpu"]
        free_below = "10%"
        actions = {actions}
    """
    return write(tmp_path / "watch.toml", text + more)


@pytest.fixture
def warn_when_low(tmp_path):
    """The arguments of an `exec` that empties a trainer's caches and signals it."""
    config = low_gpu_config(tmp_path, '["empty_cache", { do = "signal", signal = "SIGUSR1" }]')
    return "--config", config, "--", sys.executable, write(tmp_path / "train.py", TRAINER)


def assert_acts_once_filled(job, source, fill):
    job.wait_for_output("step\n" * 10)
    assert not job.events("rule_fired")
    fill()
    assert job.wait_for("rule_fired")["source"] == source
    assert job.wait_for("action_finished", action="empty_cache")["outcome"] == "done"
    job.wait_for_output("signalled")


@pytest.mark.parametrize(("library", "source"), [("nvml", "cuda:0"), ("level_zero", "xpu:0")])
def test_a_vendors_library_drives_a_rule(library, source, request, devwatch, warn_when_low, bystander):
    driver = request.getfixturevalue(library)
    driver.add()
    assert_acts_once_filled(devwatch("exec", *warn_when_low), source, lambda: driver.set(0, free=GiB))


def test_amds_sysfs_drives_a_rule(start, tmp_path, warn_when_low, bystander):
    card = sysfs.card(tmp_path, **sysfs.amd_memory(16 * GiB))
    log = tmp_path / "devwatch.jsonl"
    command = sys.executable, "-c", DEVWATCH_UNDER_ROOT, tmp_path, "exec", "--log-file", log
    job = start(*command, *warn_when_low, files=log)
    assert_acts_once_filled(job, "rocm:0", lambda: sysfs.put(card, mem_info_vram_used=15 * GiB))


def test_exec_watches_only_what_its_job_sees_and_stops_it_only_as_the_consumer(
    nvml, devwatch, tmp_path, bystander
):
    nvml.add(free=GiB)
    nvml.add(free=GiB, processes={bystander.pid: 70 * GiB})
    config = low_gpu_config(tmp_path, '["stop"]', 'cooldown = "200ms"')
    job = devwatch(
        "exec", "--config", config, "--", sys.executable, "-c", SLEEPER, env={"CUDA_VISIBLE_DEVICES": "1"}
    )
    assert job.wait_for("action_finished", action="stop")["outcome"] == "skipped"
    job.wait_for_output("\n")
    nvml.set(1, processes={bystander.pid: GiB, int(job.stdout): 70 * GiB})
    assert job.wait() == 75
    assert {event["source"] for event in job.events("rule_fired")} == {"cuda:1"}


def test_the_default_rules_empty_the_cache_of_a_job_over_its_env_limit(nvml, devwatch, tmp_path, bystander):
    nvml.add()
    nvml.add()
    pretend = f"""
    from tests.stand_ins.torch_gpus import Gpu, install
    install("cuda", Gpu(), Gpu(allocated={GiB}, reserved={31 * GiB}, uuid="{gpu_uuid(1)[4:]}"))"""
    script = write(tmp_path / "train.py", pretend + TRAINER)
    job = devwatch(
        "exec",
        "--",
        sys.executable,
        script,
        env={"CUDA_MEMORY_FRACTION": "0.5", "PYTHONPATH": str(REPOSITORY)},
    )
    job.wait_for_output("step")
    nvml.set(1, free=30 * GiB)
    assert job.wait_for("action_finished", action="empty_cache")["freed_bytes"] >= 30 * GiB


class Pings:
    """systemd's end of the watchdog."""

    def __init__(self, listener):
        self._listener = listener
        self._count = 0

    def count(self):
        try:
            while True:
                self._count += b"WATCHDOG=1" in self._listener.recv(4096, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return self._count


@pytest.fixture
def pings(monkeypatch):
    address = os.environ["DEVWATCH_SOCKET"] + ".notify"
    monkeypatch.setenv("NOTIFY_SOCKET", address)
    monkeypatch.setenv("WATCHDOG_USEC", "400000")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(address)
        yield Pings(listener)


@pytest.mark.parametrize(
    ("device", "fault"), [(3, NVML_GPU_IS_LOST), (3, "crash"), (3, "hang"), (".", "crash"), (".", "hang")]
)
def test_a_failing_driver_harms_nothing_and_its_recovery_is_logged(
    device, fault, nvml, pings, start, devwatch, tmp_path, bystander
):
    job = start(sys.executable, "-c", SLEEPER)
    for _ in range(8):
        nvml.add(processes={job.pid: 19 * GiB})
    more = f"""
        [[job]]
        name = "selected"
        pidfile = "{write(tmp_path / "job.pid", str(job.pid))}"
        [[rule]]
        name = "host"
        watch = ["host"]
        free_below = "1000TiB"
        cooldown = "100ms"
        actions = ["log"]
        [[rule]]
        name = "half full"
        watch = ["cuda"]
        free_below = "50%"
        actions = ["log"]
    """
    nvml.set(0, free=30 * GiB)
    daemon = devwatch("run", "--config", low_gpu_config(tmp_path, '["kill"]', more))
    daemon.wait_for("rule_fired", source="cuda:0")

    nvml.set(device, fault=fault)
    pinged, fired = pings.count(), len(daemon.events("rule_fired", rule="host"))
    wait_until(lambda: pings.count() >= pinged + 3, "three more pings")
    daemon.wait_for("rule_fired", fired + 3, rule="host")
    if fault == "hang":
        assert not daemon.events("source_lost"), "the loop went on only once the hang was over"
    daemon.wait_for("source_lost", source="cuda:3")
    if device == 3:
        nvml.set(7, free=30 * GiB)
        daemon.wait_for("rule_fired", source="cuda:7")
        assert [event["source"] for event in daemon.events("source_lost")] == ["cuda:3"]

    nvml.set(device, fault=None)
    daemon.wait_for("source_restored", source="cuda:3")
    assert daemon.events("job_started", pid=job.pid)
    assert not daemon.events("rule_fired", rule="low")
    assert job.process.poll() is None


def test_a_probe_does_not_outlive_a_killed_daemon(nvml, devwatch, tmp_path):
    nvml.add(free=GiB)
    daemon = devwatch("run", "--config", low_gpu_config(tmp_path, '["log"]'))
    daemon.wait_for("rule_fired")
    [probe] = psutil.Process(daemon.pid).children()
    daemon.process.kill()
    wait_until(lambda: not is_alive(probe.pid), "the probe's end")
