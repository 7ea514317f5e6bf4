"""Unchanged scripts whose DataLoader workers leak."""

import sys

import pytest

from devwatch.sources.host import Host
from tests.end_to_end.test_verdicts import verdict_of
from tests.support import REPOSITORY, MiB, write
from tests.support.jobs import actions, selecting, unique_name

pytestmark = pytest.mark.usefixtures("bystander")

LEAKY = [sys.executable, REPOSITORY / "examples/leaky_dataset.py"]
READER = """
    import itertools, os, time, torch, devwatch
    devwatch.attach()
    class Samples(torch.utils.data.Dataset):
        kept = []
        def __getitem__(self, index):
            self.kept.append(b"x" * (3 << 20))
            return index
    def take_all_back(worker):
        Samples.kept.append(b"x" * (int(open("read").read()) * 3 << 20))
    open("read", "w").write("0")
    loader = torch.utils.data.DataLoader(Samples(), sampler=range(360), num_workers=1, worker_init_fn={init})
    for number, batch in enumerate(loader):
        assert batch.item() == number
        with open("read", "r+") as file:
            file.write(str(number + 16))
        time.sleep(0.03)
"""


def test_a_leak_of_five_times_the_limit_ends_with_the_same_weights(devwatch, start):
    unlimited = start(*LEAKY)
    run = devwatch("exec", "--limit", "600MiB", "--", *LEAKY, "--leak", 6)  # 500 batches
    assert (run.wait(170), unlimited.wait()) == (0, 0), run.stderr
    assert run.stdout == unlimited.stdout
    assert len(restarts := run.events("workers_restarted")) >= 5
    verdict = verdict_of(run)
    assert verdict.kind == "loader_workers"
    assert verdict.summary.startswith("leaky_dataset.py finished, with new loader workers in place of a stop")
    assert "mostly in its 2 loader workers" in verdict.facts["grew"]
    assert verdict.facts["workers"].startswith(f"restarted {len(restarts)} times: any state that Photos kept")


def test_where_new_workers_do_not_help_the_job_is_stopped(devwatch, tmp_path):
    script = write(tmp_path / "read.py", READER.format(init="take_all_back"))
    run = devwatch("exec", "--limit", "600MiB", "--", sys.executable, script)
    assert run.wait() == 75, run.stderr
    assert run.events("workers_restarted")
    verdict = verdict_of(run)
    assert run.events("workers_restart_ineffective")[-1]["detail"] in verdict.facts["workers"]
    assert verdict.kind == "loader_workers"
    assert verdict.summary.startswith("read.py was stopped")


@pytest.mark.parametrize("under_exec", [False, True])
def test_the_daemon_restarts_them_for_an_env_limit(under_exec, devwatch, start, tmp_path):
    name = unique_name()
    rule = """
        [[rule]]
        name = "over its share"
        watch = "host"
        job_over_limit = true
        restart_workers_first = true
        cooldown = "500ms"
        actions = ["checkpoint", "stop"]
    """
    config = write(tmp_path / "watch.toml", f"default_rules = false\n{selecting(name)}{rule}")
    daemon = devwatch("run", "--config", config, "--interval", "100ms")
    daemon.wait_for("started")
    command = [sys.executable, write(tmp_path / "read.py", READER.format(init=None)), name]
    environ = {"CPU_MEMORY_FRACTION": f"{600 * MiB / Host().read().total:.6f}"}
    if under_exec:
        own = write(tmp_path / "own.toml", "default_rules = false")
        job = devwatch("exec", "--config", own, "--", *command, env=environ)
    else:
        job = start(*command, env=environ)
    assert job.wait() == 0, daemon.stderr
    assert len(daemon.events("workers_restarted")) >= 2
    assert set(actions(daemon, action="stop")) == {("stop", "skipped")}
    assert daemon.wait_for("incident_written")["verdict"] == "loader_workers"
    if under_exec:
        assert verdict_of(job).kind == "loader_workers"
