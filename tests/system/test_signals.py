"""`exec` as a unit's main process, when systemd stops the unit."""

import pytest

from tests.system.scenarios import HOG


@pytest.mark.parametrize("mode", ["control-group", "mixed"])
def test_the_job_gets_each_of_systemds_signals_once(guest, mode):
    """systemd sends both to every process, or under `mixed` to the wrapper alone. The job outlives them."""
    guest.run(
        f"systemd-run --quiet --collect --unit=job -d -p KillMode={mode} -p SendSIGHUP=yes -p TimeoutStopSec=10 "
        "-p StandardOutput=truncate:/root/job.out -p StandardError=inherit "
        f"/opt/devwatch/bin/devwatch exec --log-file job.jsonl -- {HOG} --report SIGTERM SIGHUP"
    )
    guest.wait_until("grep ready job.out && grep job_started job.jsonl")
    guest.run("systemctl stop job")
    assert guest.run("grep ^got job.out | sort").splitlines() == ["got SIGHUP", "got SIGTERM"]
