"""Ten jobs that never fitted get their line. One that makes a single allocation gets a size that works."""

import os
import re
import sys

import pytest

from tests.support import DEVWATCH, write
from tests.support.one_call import JOBS, advised_mib, blamed_line

pytestmark = pytest.mark.usefixtures("bystander")
# The guest runs some as another user, and under Yama.
WITHOUT_PRIVILEGES = ["setpriv", "--bounding-set=-all"] if os.geteuid() == 0 else []


@pytest.fixture(autouse=True)
def without_input_left(tmp_path):
    """pytest would keep its gigabytes."""
    yield
    (tmp_path / "input").unlink(missing_ok=True)


@pytest.mark.parametrize("name", JOBS)
def test_the_line_and_the_size(name, start, tmp_path):
    def run_under(mebibytes):
        run = start(
            *WITHOUT_PRIVILEGES, *DEVWATCH, "exec", f"--limit={mebibytes}MiB", "--", sys.executable, script
        )
        return run.wait(), run.stderr

    job = JOBS[name]
    script = write(tmp_path / "job.py", job.text)
    assert start(sys.executable, "-c", job.prepare).wait() == 0
    status, said = run_under(job.limit_mib)
    assert (status, blamed_line(said)) == (75, job.line), said
    assert "One call in job.py" in said
    assert re.search(r"size +(at least )?`--limit ", said)
    if job.is_one_allocation:
        assert run_under(size := advised_mib(said))[0] == 0
        assert run_under(int(size / 1.25))[0] == 75, "more than a quarter was to spare"
