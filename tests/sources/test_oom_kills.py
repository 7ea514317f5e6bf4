import shutil

from devwatch.sources.cgroup import Level
from devwatch.sources.oom_kills import OomKills
from tests.support import write


def set_counts(root, host, job):
    write(root / "proc/vmstat", f"pgfault 9\noom_kill {host}\n")
    write(root / "job/memory.events", f"oom 7\noom_kill {job}\n")
    return [Level("/job", str(root / "job"), 2, hides_parents=False)]


def test_a_kill_elsewhere_on_the_host_is_not_the_jobs(tmp_path):
    kills = OomKills(tmp_path)
    assert kills.poll(set_counts(tmp_path, host=3, job=1), now=1) is None  # one reading shows no change
    assert kills.poll(set_counts(tmp_path, host=4, job=1), now=2) == "/job"
    assert kills.rose_at == {"host": 2}
    kills.poll(set_counts(tmp_path, host=5, job=2), now=3)
    assert kills.rose_at["/job"] == 3


def test_the_host_stands_in_for_a_cgroup_that_went_with_its_job(tmp_path):
    kills = OomKills(tmp_path)
    kills.poll(set_counts(tmp_path, host=0, job=0), now=1)
    levels = set_counts(tmp_path, host=1, job=1)
    shutil.rmtree(tmp_path / "job")
    assert (kills.poll(levels, now=2), kills.rose_at) == ("host", {"host": 2})
