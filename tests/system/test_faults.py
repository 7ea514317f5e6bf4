"""Faults that need a machine of their own."""

import pytest

from tests.system.scenarios import HOG, SAVES, events_in, run_job, under_exec


def test_a_vanishing_cgroup_harms_neither_the_job_nor_the_watch(guest):
    guest.run(f"""
        mkdir /sys/fs/cgroup/passing; echo 300M > /sys/fs/cgroup/passing/memory.max
        job='echo $$ > /sys/fs/cgroup/passing/cgroup.procs; exec {HOG} --start 100 --stay 20'
        export DEVWATCH_LOG_LEVEL=debug DEVWATCH_LOG_FILE=job.jsonl
        (devwatch exec -- sh -c "$job" > job.out 2> job.err; echo $? > job.status) &
    """)
    guest.wait_until("grep -s /passing job.jsonl && grep ready job.out")
    guest.run("cd /sys/fs/cgroup; cat passing/cgroup.procs > cgroup.procs; rmdir passing")
    guest.wait_until("test -s job.status")
    assert guest.run("cat job.status; tail -n 1 job.out").split() == ["0", "finished"]
    events = events_in(guest, "job.jsonl")
    assert {event["event"] for event in events} == {
        "started",
        "job_started",
        "sample",
        "job_exited",
        "stopped",
    }
    assert "cgroup" not in {event.get("source") for event in events[-8:]}


@pytest.mark.parametrize("jump", ["+3 days", "-3 days"])
def test_a_leak_is_stopped_across_a_jump_of_the_real_clock(guest, jump):
    guest.run(f"(until grep -qs job_started job.jsonl; do sleep 0.5; done; date -s '{jump}'; touch job.go) &")
    outcome = under_exec(guest, f"{HOG} {SAVES} --when job.go --take 2000 --rate 40")
    assert (outcome.ending, outcome.status) == ("saved", 75), outcome.output
    assert len({event["timestamp"][:10] for event in outcome.events}) > 1


def test_a_daemon_lets_go_of_a_cgroup_that_vanishes_and_reads_its_namesake(guest):
    guest.write("job.toml", '[[job]]\nunit = "job"\n')
    flags = "--config /root/job.toml --log-file /root/job.daemon --output-dir /root/devwatch-output"
    guest.run(f"systemd-run --quiet --collect --unit=watcher /opt/devwatch/bin/devwatch run {flags}")
    descriptors = "ls -l /proc/$(systemctl show watcher --value -p MainPID)/fd"
    try:
        guest.wait_until("grep -qs started job.daemon")
        for memory in (300, 200):
            assert run_job(guest, f"{HOG} {SAVES} --take 2000 --rate 15", memory=memory).ending == "saved"
            stop = [event for event in events_in(guest, "job.daemon") if event["event"] == "rule_fired"][-1]
            assert stop["total"] == memory << 20
        assert "job.service" not in guest.run(descriptors)
    finally:
        guest.run("systemctl stop watcher")


@pytest.mark.parametrize(
    "fault", ["cat /dev/zero > /mnt/fill || true", "mount -o remount,ro /mnt"], ids=["full", "read-only"]
)
def test_a_leak_is_still_stopped_when_the_output_disk_is(guest, fault):
    guest.run("mount -t tmpfs -o size=4M scratch /mnt")
    try:
        guest.run(fault)
        wrapper = "--working-directory=/mnt /opt/devwatch/bin/devwatch exec --"
        outcome = run_job(guest, f"{HOG} {SAVES} --take 2000 --rate 40", wrapper=wrapper)
    finally:
        guest.run("umount /mnt")
    assert (outcome.ending, outcome.status) == ("saved", 75), outcome.output
    assert "Traceback" not in outcome.output


def test_a_job_that_maps_memory_all_the_time_is_measured_whole(guest):
    """The guest's kernel skips mappings in smaps_rollup when the process holds up the walk."""
    script = """
        import mmap, os, time
        from devwatch.sources.job import Measurement, measure
        if not (child := os.fork()):
            kept = [bytearray(b"x") * (1 << 20) for _ in range(150)]
            os.close(os.open("job.full", os.O_CREAT))
            while True:
                mmap.mmap(-1, 1 << 16, flags=mmap.MAP_PRIVATE).close()
        while not os.path.exists("job.full"):
            time.sleep(0.1)
        sizes = [measure([os.getpid(), child], None, Measurement()).shares[child].private for _ in range(200)]
        os.kill(child, 9)
        print(sum(size >= 150 << 20 for size in sizes))
    """
    guest.write("job.py", script)
    assert int(guest.run("/opt/devwatch/bin/python job.py")) >= 180
