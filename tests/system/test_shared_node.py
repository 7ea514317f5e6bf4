"""Real quotas under real systemd: the service's default rules across users, and a user's own unit."""

import json

import pytest

from tests.system.scenarios import HOG, SAVES

CONFIG = "/etc/devwatch/watch.toml"
ATTACHED = "/opt/devwatch/bin/python -c 'import devwatch, time; devwatch.attach(); time.sleep(3600)'"


@pytest.fixture
def node(guest):
    guest.run("useradd -m user1; useradd -m user2")
    yield guest
    guest.attempt(
        f"""
        systemctl stop 'job-*' devwatch || true; systemctl reset-failed; loginctl disable-linger user1
        systemctl stop user@$(id -u user1); userdel -rf user1; userdel -rf user2; rm -f {CONFIG}
        """
    )


def start_job(guest, user, name, command, options=""):
    guest.run(f"systemd-run --quiet --unit=job-{name} --uid={user} -p Type=exec {options} {command}")
    return int(guest.run(f"systemctl show --value -p MainPID job-{name}"))


def jobs_seen_by(guest, user):
    return {
        job["pid"] for job in json.loads(guest.run(f"runuser -u {user} -- devwatch status --json"))["jobs"]
    }


def wait_until_seen(guest, user, pid):
    guest.wait_until(f"runuser -u {user} -- devwatch status | grep -w {pid}")


def test_the_service_stops_one_users_leak_and_keeps_every_job_across_its_own_death(node):
    node.run("devwatch service install; systemctl daemon-reload")
    node.write(CONFIG, '[[job]]\nname = "hogs"\ncommand = "python3 .*hog.py"\n')
    node.run("systemctl start devwatch")
    steady = start_job(node, "user1", "steady", f"{HOG} --start 250 --stay 3600")
    attached = start_job(node, "user2", "attached", ATTACHED, "-p TemporaryFileSystem=/dev/shm:size=32M")
    for _ in range(2):
        wait_until_seen(node, "user1", steady)
        wait_until_seen(node, "user2", attached)
        assert (jobs_seen_by(node, "user1"), jobs_seen_by(node, "user2")) == ({steady}, {attached})
        assert "32.0 MiB" in node.run("runuser -u user2 -- devwatch top --once")
        assert "32.0 MiB" not in node.run("runuser -u user1 -- devwatch top --once")
        node.run("systemctl kill -s KILL devwatch")

    wait_until_seen(node, "user1", steady)
    kills = node.oom_kills()
    start_job(node, "user2", "leak", f"{HOG} {SAVES} --take 2000 --rate 15")
    node.wait_until("! systemctl is-active job-leak")
    assert "saved" in node.run("journalctl --sync; journalctl -o cat -u job-leak"), node.run(
        "journalctl -u devwatch"
    )
    assert node.oom_kills() == kills
    node.run("systemctl is-active job-steady; systemctl is-active job-attached")


def test_a_user_runs_a_daemon_of_their_own_as_a_user_unit(node):
    node.run("loginctl enable-linger user1; systemctl start user@$(id -u user1)")
    user1 = "runuser -u user1 -- env XDG_RUNTIME_DIR=/run/user/$(id -u user1)"
    node.run(f"cd /; {user1} devwatch service install --user")
    node.write("/home/user1/.config/devwatch/watch.toml", '[[job]]\nuser = "user1"\nunit = "leak"\n')
    node.run(f"{user1} systemctl --user daemon-reload; {user1} systemctl --user enable --now devwatch")
    node.run(f"{user1} systemctl --user reload devwatch")

    kills = node.oom_kills()
    unit = "--unit=leak -p MemoryMax=300M -p StandardOutput=file:/home/user1/leak.out"
    node.run(f"{user1} systemd-run --user {unit} {HOG} {SAVES} --take 2000 --rate 15")
    node.wait_until(f"! {user1} systemctl --user is-active leak")
    assert "saved" in node.run("cat /home/user1/leak.out"), node.run("journalctl -t devwatch")
    assert node.oom_kills() == kills
    assert json.loads(node.run(f"cd /; {user1} devwatch status --json"))["daemon"]
