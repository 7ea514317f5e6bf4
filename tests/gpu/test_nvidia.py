"""On a real NVIDIA GPU that nothing else is using: `make test-gpu`."""

import json
import sys

import psutil
import pynvml
import pytest
import torch

from tests.support import GiB, MiB, write


@pytest.fixture(scope="module", autouse=True)
def _needs_a_gpu():
    if not torch.cuda.is_available() or torch.version.hip:
        pytest.fail("these tests need an NVIDIA GPU and a CUDA build of torch", pytrace=False)


def pids_on_gpus():
    pynvml.nvmlInit()
    gpus = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    return {process.pid for gpu in gpus for process in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)}


def test_readings_agree_with_torch(devwatch):
    held = torch.empty(GiB, dtype=torch.uint8, device="cuda")
    uuid = str(torch.cuda.get_device_properties(held.device).uuid)
    status = devwatch("status", "--json")
    assert status.wait() == 0
    free, total = torch.cuda.mem_get_info()
    [reading] = [reading for reading in json.loads(status.stdout)["readings"] if uuid in reading["pool"]]
    assert reading["free"] == pytest.approx(free, abs=64 * MiB)
    assert total <= reading["total"] <= total + GiB  # NVML's includes the driver's reserve


def test_devwatch_is_absent_from_the_gpus_process_list(devwatch, tmp_path):
    config = """
        default_rules = false
        [[rule]]
        name = "a GPU was read"
        watch = ["cuda"]
        free_below = "1000TiB"
        actions = ["log"]
    """
    before = pids_on_gpus()
    daemon = devwatch("run", "--config", write(tmp_path / "watch.toml", config))
    daemon.wait_for("rule_fired")
    assert psutil.Process(daemon.pid).children(), "no probe is running"
    assert pids_on_gpus() <= before  # by difference, since NVML's PIDs may be another namespace's


def test_crossing_the_env_limit_releases_reserved_memory(devwatch, tmp_path, bystander):
    script = f"""
        import time, torch
        model = torch.nn.Linear(8, 8).cuda()
        optimizer = torch.optim.SGD(model.parameters())
        def step():
            model(torch.ones(8, device="cuda")).sum().backward()
            optimizer.step()
        step()
        torch.empty({4 * GiB}, dtype=torch.uint8, device="cuda")  # freed at once, into the cache
        before = torch.cuda.mem_get_info()[0]
        while torch.cuda.memory_reserved() >= {4 * GiB}:
            step()
            time.sleep(0.05)
        print(torch.cuda.mem_get_info()[0] - before)
        time.sleep(1)
    """
    free, total = torch.cuda.mem_get_info()
    fraction = (total - free + 2 * GiB) / total  # room for the job's context, but not for its cache
    limit = {"CUDA_MEMORY_FRACTION": str(fraction)}
    job = devwatch("exec", "--", sys.executable, write(tmp_path / "job.py", script), env=limit)
    assert job.wait() == 0, job.stderr
    assert int(job.stdout) >= 3 * GiB
    assert job.events("action_finished", action="empty_cache")[0]["freed_bytes"] >= 3 * GiB


def test_graph_captures_are_undisturbed(devwatch, tmp_path, bystander):
    config = """
        interval = "100ms"
        default_rules = false
        [[rule]]
        name = "all the time"
        watch = ["cuda"]
        free_below = "1000TiB"
        cooldown = "100ms"
        actions = ["synchronize", "empty_cache"]
    """
    script = """
        import time, torch, devwatch
        weight = torch.nn.Parameter(torch.zeros(8, device="cuda"))
        weight.grad = torch.ones_like(weight)
        optimizer = torch.optim.SGD([weight], lr=1)
        for _ in range(5):
            optimizer.step()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                time.sleep(1)  # requests arrive in the middle of the capture
                optimizer.step()
                devwatch.safe_point()
                devwatch.empty_cache()
            graph.replay()
            for _ in range(10):
                devwatch.safe_point()
                time.sleep(0.05)
        print(weight[0].item())
    """
    config_file, script_file = write(tmp_path / "watch.toml", config), write(tmp_path / "job.py", script)
    job = devwatch("exec", "--config", config_file, "--", sys.executable, script_file)
    assert job.wait() == 0, job.stderr
    assert float(job.stdout) == -10
    assert job.events("action_finished", action="synchronize", outcome="done")
    assert not job.events("action_finished", outcome="failed")
