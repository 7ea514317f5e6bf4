"""Faults that need a machine of their own."""

import pytest

from tests.system.scenarios import HOG, SAVES, events_in, run_job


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
