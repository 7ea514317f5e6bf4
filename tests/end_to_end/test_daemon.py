"""`run`: whom it acts on, whom it leaves alone, and how it starts and stops."""

import json
import os
import signal
import socket
import sys
from pathlib import Path

import psutil
import pytest

from tests.support import DEVWATCH, MiB, wait_until, write
from tests.support.jobs import (
    PLENTY,
    actions,
    hog,
    line_below_free,
    pids_of,
    selecting,
    survivors,
    unique_name,
)

pytestmark = pytest.mark.usefixtures("bystander")
# These set lines from what the machine has free, so no other test may take or return memory meanwhile.
alone = pytest.mark.alone

FRAGMENTED = """
    import sys, time, torch
    if "attach" in sys.argv:
        import devwatch
        devwatch.attach()
    weight = torch.nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    optimizer.step()
    kept = [torch.ones(16 * 1024) for _ in range(3200)][::40]  # frees 195 MiB that the heap holds on to
    print("fragmented")
    while True:
        optimizer.step()
        time.sleep(0.02)
"""


def config(tmp_path, actions, *, line="100%", jobs=""):
    rule = f'[[rule]]\nname = "test"\nwatch = "host"\nfree_below = "{line}"\nactions = {actions}\n'
    return write(tmp_path / "watch.toml", f"default_rules = false\n{jobs}{rule}")


@pytest.mark.parametrize("announce", ["attach", "exec"])
def test_it_frees_measured_bytes_inside_a_torch_job_that_it_may_not_signal(
    devwatch, start, tmp_path, announce
):
    path = write(tmp_path / "watch.toml", "default_rules = false\n")
    daemon = devwatch("run", "--config", path)
    daemon.wait_for("started")
    script = [sys.executable, write(tmp_path / "job.py", FRAGMENTED)]
    job = start(*script, "attach") if announce == "attach" else devwatch("exec", "--", *script)
    job.wait_for_output("fragmented")
    pid = daemon.wait_for("job_started", may_signal=False)["pid"]
    before = resident(pid)

    config(tmp_path, '["empty_cache", { do = "signal", signal = "USR1" }]')
    freed = daemon.wait_for("action_finished", action="empty_cache", outcome="done")["freed_bytes"]
    assert freed > 150 * MiB
    assert before - resident(pid) == pytest.approx(freed, abs=20 * MiB)
    assert "[[job]]" in daemon.wait_for("action_finished", action="signal", outcome="skipped")["detail"]
    assert job.process.poll() is None


def resident(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


@alone
def test_it_stops_a_selected_hog_and_not_a_larger_steady_job(devwatch, start, tmp_path):
    name = unique_name()
    steady = start(*hog("--start", 1200, name=name))
    pids_of(steady)
    path = config(tmp_path, '["stop"]', line=line_below_free(500), jobs=selecting(name))
    daemon = devwatch("run", "--config", path)
    daemon.wait_for("job_started", pid=steady.pid)
    leaking = start(*hog("--take", PLENTY, "--rate", 500, "--workers", 2, "--on-term", "save", name=name))
    pids = pids_of(leaking)

    assert daemon.wait_for("action_finished", action="stop", outcome="done")["pid"] == leaking.pid
    assert "saved" in leaking.stdout
    assert survivors([*pids, steady.pid]) == [steady.pid]


@alone
@pytest.mark.parametrize("guard", ["run", "exec"])
def test_no_job_is_ended_when_an_unselected_hog_is_the_cause(devwatch, start, tmp_path, guard):
    name = unique_name()
    innocent = hog("--start", 300, name=name)
    deeds = '[{ do = "signal", signal = "USR1" }, { do = "signal", signal = "TERM" }, "stop", "kill"]'
    path = config(tmp_path, deeds, line=line_below_free(1000), jobs=selecting(name))
    if guard == "run":
        job, watchdog = start(*innocent), devwatch("run", "--config", path)
    else:
        job = watchdog = devwatch("exec", "--config", path, "--", *innocent)
    pids = pids_of(job)
    watchdog.wait_for("job_started")
    stranger = start(*hog("--take", PLENTY, "--rate", 500))

    assert watchdog.wait_for("action_finished", action="kill")["consumer_pid"] == stranger.pid
    assert {outcome for _, outcome in actions(watchdog)} == {"skipped"}
    assert survivors([*pids, stranger.pid]) == [*pids, stranger.pid]


@alone
@pytest.mark.parametrize("dry", [False, True])
def test_a_job_under_exec_is_stopped_through_it_unless_it_is_a_dry_run(devwatch, tmp_path, dry):
    name = unique_name()
    daemon = devwatch(
        "run", "--config", config(tmp_path, '["stop"]', line=line_below_free(500), jobs=selecting(name))
    )
    daemon.wait_for("started")
    leaking = hog("--take", PLENTY, "--rate", 500, "--when", "go", "--on-term", "save", name=name)
    job = devwatch("exec", *(["--dry-run"] if dry else []), "--", *leaking)
    [pid] = pids_of(job)
    assert daemon.wait_for("job_started", may_signal=True)["pid"] == pid
    job.wait_for("job_started")
    (tmp_path / "go").touch()

    outcome = daemon.wait_for("action_finished", action="stop", pid=pid)["outcome"]
    if dry:
        assert (outcome, survivors([pid])) == ("skipped", [pid])
    else:
        assert (outcome, job.wait(), job.stdout.count("saving")) == ("done", 75, 1)


@pytest.mark.parametrize(("to", "count"), [("main", 1), ("tree", 2)])
def test_a_handled_signal_goes_to_the_chosen_part_of_the_job(devwatch, start, tmp_path, to, count):
    name = unique_name()
    child = " ".join(map(str, hog("--report", "SIGUSR1")))
    job = start("sh", "-c", f'{child} & exec "$@"', "sh", *hog("--report", "SIGUSR1", name=name))
    wait_until(lambda: job.stdout.count("ready") == 2)
    path = write(tmp_path / "watch.toml", selecting(name))
    daemon = devwatch("run", "--config", path)
    daemon.wait_for("job_started")
    config(tmp_path, f'[{{ do = "signal", signal = "SIGUSR1", to = "{to}" }}]', jobs=selecting(name))
    daemon.wait_for("action_finished", outcome="done")
    wait_until(lambda: job.stdout.count("got SIGUSR1") >= count)
    assert job.stdout.count("got SIGUSR1") == count


@pytest.mark.parametrize("since", ["its start", "a reload"])
def test_a_dry_run_binds_the_daemon(devwatch, tmp_path, since):
    name, own = unique_name(), write(tmp_path / "own.toml", "default_rules = false")
    flags = ["--dry-run"] if since == "its start" else []
    env = {"CPU_MEMORY_FRACTION": "0.000001"}
    job = devwatch("exec", "--config", own, *flags, "--", *hog("--start", 20, name=name), env=env)
    pids = pids_of(job)
    path = write(tmp_path / "watch.toml", f"default_rules = false\n{selecting(name)}")
    if since == "a reload":
        daemon = devwatch("run", "--config", path)
        daemon.wait_for("job_started", may_signal=True)
        wait_until(lambda: len(psutil.Process(job.pid).net_connections("unix")) > 3, "it to announce itself")
        write(own, "default_rules = false\ndry_run = true")
        job.wait_for("config_reloaded")
    write(
        path,
        path.read_text() + '[[rule]]\nname = "x"\nwatch = "host"\njob_over_limit = true\nactions = "stop"',
    )
    daemon = daemon if since == "a reload" else devwatch("run", "--config", path)
    assert daemon.wait_for("action_finished", action="stop")["detail"] == "dry run"
    assert survivors(pids) == pids


def test_a_job_is_let_go_when_the_config_no_longer_selects_it(devwatch, start, tmp_path):
    name = unique_name()
    job, path = start(*hog(name=name)), write(tmp_path / "watch.toml", selecting(name))
    daemon = devwatch("run", "--config", path)
    daemon.wait_for("job_started", pid=job.pid)

    def listed():
        status = devwatch("status", "--json")
        status.wait()
        return [entry["pid"] for entry in json.loads(status.stdout)["jobs"]]

    assert wait_until(listed) == [job.pid]
    write(path, "# nothing is selected\n")
    daemon.wait_for("job_released", pid=job.pid)


def test_it_never_selects_its_own_ancestors(start, tmp_path):
    name = unique_name()
    path = write(tmp_path / "watch.toml", selecting(name))
    launcher = f"import subprocess; subprocess.run({[*DEVWATCH, 'run', '--config', str(path)]})"
    parent = start(sys.executable, "-c", launcher, name)
    job = start(*hog(name=name))
    wait_until(lambda: f"pid={job.pid}" in parent.stderr)
    assert f"pid={parent.pid}" not in parent.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_it_tells_systemd_and_stops_cleanly(devwatch, tmp_path, number):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        name = unique_name()
        systemd.bind(f"\0{name}")
        systemd.settimeout(60)
        path = write(tmp_path / "watch.toml", 'interval = "1h"\n')
        daemon = devwatch(
            "run", "--config", path, env={"NOTIFY_SOCKET": f"@{name}", "WATCHDOG_USEC": "300000"}
        )
        assert b"READY=1" in systemd.recv(100)
        assert [systemd.recv(100) for _ in range(3)] == [b"WATCHDOG=1"] * 3
        assert "torch" not in Path(f"/proc/{daemon.pid}/maps").read_text()
        os.kill(daemon.pid, number)
        wait_until(lambda: systemd.recv(100) == b"STOPPING=1")
    assert daemon.wait() == 0
    assert daemon.events()[-1]["event"] == "stopped"
    assert not Path(os.environ["DEVWATCH_SOCKET"]).exists()


def test_a_second_daemon_leaves_the_first_ones_socket_alone(devwatch):
    first = devwatch("run")
    first.wait_for("started")
    second = devwatch("run")
    assert second.wait() == 2
    assert "another devwatch is listening" in second.stderr
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(os.environ["DEVWATCH_SOCKET"])
