"""Jobs that die in one call, in a real cgroup, as an ordinary user, and where Yama lets only an ancestor read them."""

import pytest

from tests.support.one_call import JOBS, Job, advised_mib, blamed_line
from tests.system.scenarios import run_job

# The emulated py-spy takes a second or two, so a rise must last longer than that. The guest has 1 GiB.
CGROUP_MIB = 450
RESIZED = {
    "numpy.ones": ("16000, 16000", "8400, 8400"),
    "json.loads": ("2_000_000", "3_000_000"),
    "list of combinations": ("330", "400"),
}
# With no rules, samples are a second apart. The sum keeps the job on its line until it has been read and recorded.
FILLS_IN_TWO_PARTS = """
    import numpy as np
    grid = np.empty(540 << 20, "u1")
    grid[: 280 << 20].fill(1), sum(range(10**8)), grid.fill(1)  # too large
"""
HOME = "/var/tmp/one-call"
EXEC = f"--uid=nobody --working-directory={HOME} /opt/devwatch/bin/devwatch exec"
COMMAND = "/opt/torch/bin/python job.py"


def resized(name):
    job, change = JOBS[name], RESIZED[name]
    return job._replace(script=job.script.replace(*change), prepare=job.prepare.replace(*change))


@pytest.fixture
def prepared(guest):
    def prepare(job):
        guest.write(f"{HOME}/job.py", job.text)
        guest.write(f"{HOME}/prepare.py", job.prepare)
        guest.run(f"cd {HOME}; python3 prepare.py; sync")
        return job

    scope = guest.run("sysctl -n kernel.yama.ptrace_scope")
    guest.run(f"sysctl kernel.yama.ptrace_scope=1; install -d -o nobody {HOME}")
    yield prepare
    guest.run(f"sysctl kernel.yama.ptrace_scope={scope}; rm -rf {HOME}")


@pytest.mark.parametrize("name", RESIZED)
def test_the_line_and_the_size(guest, prepared, name):
    job = prepared(resized(name))
    said = run_job(guest, COMMAND, wrapper=f"{EXEC} --", memory=CGROUP_MIB).output
    assert blamed_line(said) == job.line, said
    assert "`MemoryMax=" in said
    if job.is_one_allocation:
        again = run_job(guest, COMMAND, wrapper=f"{EXEC} --", memory=advised_mib(said))
        assert again.status == 0, said + again.output


def test_the_service_reads_a_job_of_roots_from_inside_its_sandbox(guest, prepared):
    job = prepared(resized("numpy.ones"))
    guest.run(
        "rm -rf /etc/devwatch/watch.toml /var/lib/devwatch/*; devwatch service install; systemctl daemon-reload"
    )
    guest.write("/etc/devwatch/watch.toml", '[[job]]\nname = "the job"\nunit = "job"\n')
    guest.run("systemctl start devwatch")
    run_job(guest, COMMAND, wrapper=f"--working-directory={HOME}", memory=CGROUP_MIB)
    guest.wait_until("ls /var/lib/devwatch/*/record.jsonl")
    assert blamed_line(said := guest.run("devwatch report /var/lib/devwatch --text")) == job.line, said


def test_a_try_that_died_with_its_container_is_explained_by_the_next(guest, prepared):
    """Kubernetes sets memory.oom.group, so that the kernel kills `exec` too. With no rules, it gets there first."""
    job = prepared(Job(CGROUP_MIB, FILLS_IN_TWO_PARTS))
    guest.write(f"{HOME}/job.toml", "default_rules = false\n")
    wrapper = f"-p OOMPolicy=kill {EXEC} --config job.toml --name pod --"
    died = run_job(guest, COMMAND, wrapper=wrapper, memory=CGROUP_MIB)
    assert (died.ending, died.output) == ("killed by the kernel", "")
    said = run_job(guest, "true", wrapper=wrapper, memory=CGROUP_MIB).output
    assert "The last try of this run gave no verdict." in said
    assert f"Line: job.py:{job.line}." in said
    assert "devwatch report devwatch-output/pod/record-" in said
