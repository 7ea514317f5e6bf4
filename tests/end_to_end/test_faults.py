"""Whatever goes wrong around devwatch, the job is unharmed, the watch goes on, and nothing is left behind."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.support import is_alive, wait_until, write
from tests.support.jobs import TRAIN, actions, hog, pids_of, selecting, unique_name

pytestmark = pytest.mark.usefixtures("bystander")
LEAK = ("--limit", "200MiB", "--", *hog("--take", 400, "--rate", 50, "--on-term", "save"))


def always(actions, name="test", cooldown="1h"):
    condition = 'watch = "host"\nfree_below = "100%"'
    return f'[[rule]]\nname = "{name}"\n{condition}\ncooldown = "{cooldown}"\nactions = {actions}\n'


def holdings(pid):
    """Descriptors, threads and children. The least of several looks, since short-lived ones come and go."""
    process, looks = psutil.Process(pid), []
    for _ in range(15):
        looks.append((process.num_fds(), process.num_threads(), len(process.children())))
        time.sleep(0.03)
    return tuple(map(min, zip(*looks, strict=True)))


def assert_back_to(before, pid):
    wait_until(
        lambda: all(now <= then for now, then in zip(holdings(pid), before, strict=True)),
        lambda: holdings(pid),
    )


def assert_leak_was_handled(run):
    assert run.wait() == 75
    assert "saved" in run.stdout


def test_a_full_disk_under_the_log(devwatch):
    assert_leak_was_handled(devwatch("exec", "--log-file", "/dev/full", *LEAK))


def test_a_working_directory_that_cannot_be_written(devwatch):
    run = devwatch("exec", *LEAK, cwd="/proc")
    assert_leak_was_handled(run)
    assert run.events("output_unavailable")


@pytest.mark.parametrize("fault", ["closed", "blocked"])
def test_a_log_pipe_that_is(devwatch, fault):
    reader, writer = os.pipe()
    os.write(writer, b"x" * 65536)
    if fault == "closed":
        os.close(reader)
    run = devwatch("exec", "--log-level", "debug", *LEAK, stderr=writer)
    os.close(writer)
    assert_leak_was_handled(run)
    if fault == "blocked":
        os.close(reader)


@pytest.mark.parametrize(
    "script", ["sleep 600 & echo $! > helper; wait", "echo $$ > helper; exec yes"], ids=["hangs", "floods"]
)
def test_a_hook_that(devwatch, tmp_path, script):
    path = write(tmp_path / "watch.toml", "#")
    daemon = devwatch("run", "--config", path)
    daemon.wait_for("started")
    time.sleep(0.5)
    before = holdings(daemon.pid)
    hook = f'[{{ do = "command", argv = ["sh", "-c", "{script}"], timeout = "1500ms" }}, "log"]'
    write(path, always(hook, "hook") + always('["log"]', "beat", "50ms"))
    daemon.wait_for("action_finished", rule="hook", action="log")

    assert actions(daemon, rule="hook") == [("command", "timed_out"), ("log", "done")]
    rules = [event["rule"] for event in daemon.events("action_finished")]
    assert "beat" in rules[: rules.index("hook")]
    wait_until(lambda: not is_alive(int((tmp_path / "helper").read_text())))
    assert_back_to(before, daemon.pid)


def test_a_hook_gets_the_facts_as_text_and_its_failure_is_reported(devwatch, tmp_path):
    name = "$(touch injected); `id`"
    hook = """[{ do = "command", argv = ["sh", "-c", 'echo "$DEVWATCH_RULE/$DEVWATCH_SOURCE"; exit 3'] }]"""
    missing = '[{ do = "command", argv = ["no-such-hook"] }]'
    daemon = devwatch("run", "--config", write(tmp_path / "watch.toml", always(hook, name) + always(missing)))
    assert (
        daemon.wait_for("action_finished", rule=name, outcome="failed")["detail"]
        == f"exit status 3: {name}/host"
    )
    assert "no-such-hook" in daemon.wait_for("action_finished", rule="test", outcome="failed")["detail"]
    assert not (tmp_path / "injected").exists()


def test_a_thousand_reloads_some_of_them_broken(devwatch, tmp_path):
    path = write(tmp_path / "etc/watch.toml", always('["log"]', "first"))
    daemon = devwatch("run", "--config", path)
    daemon.wait_for("rule_fired")
    time.sleep(0.5)
    before = holdings(daemon.pid)
    for batch in range(10):
        write(path, "[[broken" if batch % 2 else always('["log"]', f"rule {batch}"))
        event = "config_rejected" if batch % 2 else "config_reloaded"
        while len(daemon.events(event)) < 100 * (batch // 2 + 1):
            for _ in range(20):
                os.kill(daemon.pid, signal.SIGHUP)
                time.sleep(0.003)
    write(path, always('["log"]', "last"))
    daemon.wait_for("rule_fired", rule="last")
    assert_back_to(before, daemon.pid)


def test_a_suspend_is_reported_and_brings_no_burst_of_late_actions(devwatch, tmp_path):
    daemon = devwatch(
        "run",
        "--config",
        write(tmp_path / "watch.toml", "interval = 0.1\n" + always('["log"]', cooldown="1s")),
    )
    daemon.wait_for("rule_fired")
    os.kill(daemon.pid, signal.SIGSTOP)
    time.sleep(4)
    os.kill(daemon.pid, signal.SIGCONT)
    assert daemon.wait_for("sampling_gap")["seconds"] > 3
    daemon.wait_for("rule_fired", len(daemon.events("rule_fired")) + 2)
    seconds = [event["timestamp"][:19] for event in daemon.events("rule_fired")]
    assert len(set(seconds)) == len(seconds)


def test_a_job_that_forks_without_pause_is_killed_whole(devwatch, tmp_path):
    source = """
        import os, time
        kept = []
        while True:
            kept.append(bytearray(b"x") * (1 << 18))
            if not os.fork():
                os.setsid()
                os.fork() or time.sleep(600 if len(kept) % 20 == 0 else 0.05)
                os._exit(0)
            os.wait()
            time.sleep(0.003)
    """
    script = write(tmp_path / f"{unique_name()}.py", source)
    assert devwatch("exec", "--limit", "120MiB", "--", sys.executable, script).wait() == 75
    assert [p for p in psutil.process_iter(["cmdline"]) if str(script) in (p.info["cmdline"] or [])] == []


def test_odd_bytes_in_a_name_stay_text(devwatch, tmp_path):
    odd = tmp_path / os.fsdecode(b"\xff) R 1\n\x1b[2Jjob")
    odd.symlink_to(os.path.realpath(sys.executable))
    run = devwatch(
        "exec",
        "--limit",
        "100MiB",
        "--",
        odd,
        "-c",
        "import time\nk = [time.sleep(.02) or bytearray(b'x') * 2**20 for _ in range(200)]",
    )
    assert run.wait() == 75
    assert run.events("job_started")[0]["job"] == odd.name
    assert "\x1b" not in run.stderr
    assert "Traceback" not in run.stderr


def test_a_job_that_dies_while_its_agent_is_being_asked(devwatch, start, tmp_path):
    path = write(tmp_path / "watch.toml", "#")
    daemon = devwatch("run", "--config", path)
    daemon.wait_for("started")
    time.sleep(0.5)
    before = holdings(daemon.pid)
    job = start(sys.executable, "-c", "import devwatch, time; devwatch.attach(); time.sleep(600)")
    daemon.wait_for("job_started")
    os.kill(job.pid, signal.SIGSTOP)
    write(path, always('[{ do = "empty_cache", timeout = "1h" }]'))
    daemon.wait_for("action_started", pid=job.pid)
    job.process.kill()
    assert "lost" in daemon.wait_for("action_finished", outcome="failed")["detail"]
    assert_back_to(before, daemon.pid)


def test_a_supervisor_that_dies_in_mid_action(devwatch, tmp_path):
    path = write(
        tmp_path / "watch.toml", always('["synchronize", "empty_cache", "checkpoint"]', cooldown="10ms")
    )
    run = devwatch("exec", "--interval", "10ms", "--config", path, "--", *TRAIN, "--steps", 100)
    run.wait_for("checkpoint_saved")
    run.wait_for("action_started", len(run.events("action_started")) + 1)
    run.process.kill()
    run.wait_for_output("finished")
    assert "Traceback" not in run.stderr


def test_a_crash_in_the_supervisor_leaves_the_job_its_run_and_its_status(start):
    crashing = """if True:
        import sys
        from devwatch import cli
        from devwatch.policy import engine
        engine.step = lambda *_: 1 / 0
        cli.main(["exec", "--", "sh", "-c", "sleep 1; exit 7"])
    """
    run = start(sys.executable, "-c", crashing)
    assert run.wait() == 7
    assert "runs on unguarded" in run.stderr


def test_the_guard_outlasts_a_shortage_of_threads(start):
    short = """if True:
        import itertools, sys, threading
        from devwatch import cli
        start, tries = threading.Thread.start, itertools.count()
        def start_or_fail(thread):
            if thread.name == "devwatch-off-loop" and next(tries) % 2:
                raise RuntimeError("can't start new thread")
            start(thread)
        threading.Thread.start = start_or_fail
        cli.main(["exec", *sys.argv[1:]])
    """
    assert_leak_was_handled(start(sys.executable, "-c", short, *LEAK))


def test_a_reused_pid_is_not_signalled(tmp_path):
    """In a PID namespace of its own, where the next PID can be chosen."""
    source = """
        import signal, subprocess, time, psutil
        from devwatch.jobs.processes import send_signal
        first = subprocess.Popen(["sleep", "600"])
        known = psutil.Process(first.pid)
        first.kill(), first.wait(), time.sleep(0.05)
        open("/proc/sys/kernel/ns_last_pid", "w").write(str(first.pid - 1))
        successor = subprocess.Popen(["sleep", "600"])
        print(successor.pid == first.pid, send_signal(known, signal.SIGKILL), send_signal(psutil.Process(first.pid), 0))
    """
    private = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    if subprocess.run([*private, "true"]).returncode:
        pytest.skip("this machine allows no user namespaces")
    ended = subprocess.run(
        [*private, sys.executable, write(tmp_path / "reuse.py", source)], capture_output=True, text=True
    )
    assert ended.stdout == "True False True\n", ended.stderr


def test_a_clock_jump_changes_nothing(devwatch, start, tmp_path):
    """The wall clock leaps a day at each look, in the daemon only."""
    name = unique_name()
    job = start(*hog(name=name))
    pids_of(job)
    leaping = """if True:
        import itertools, time
        time.time = itertools.count(time.time(), 86400).__next__
        from devwatch import cli
        cli.main()
    """
    rules = always('["log"]', "once") + always('["log"]', "beat", "50ms")
    path = write(tmp_path / "watch.toml", f"interval = 0.05\n{selecting(name)}{rules}")
    daemon = start(
        sys.executable,
        "-c",
        leaping,
        "run",
        "--config",
        path,
        "--log-file",
        tmp_path / "leap.jsonl",
        files=tmp_path / "leap",
    )
    daemon.wait_for("rule_fired", 30, rule="beat")
    assert len(daemon.events("rule_fired", rule="once")) == len(daemon.events("job_started")) == 1
    assert not daemon.events("sampling_gap")
