"""`notify`, through the real apprise, to servers on loopback."""

import socket
import sys

import psutil
import pytest

from tests.support import wait_until, write
from tests.support.jobs import hog
from tests.support.node import always, free_port, webhook

SECRET = "s3cr3t-t0ken"


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


def notify(port, more=""):
    return f'{{ do = "notify", url = "json://127.0.0.1:{port}/{SECRET}"{more} }}'


def assert_kept_secret(folder):
    written = [path for path in folder.rglob("*") if path.is_file() and path.name != "watch.toml"]
    assert written
    assert [path for path in written if SECRET.encode() in path.read_bytes()] == []


def test_a_webhook_hears_the_verdict_on_a_stopped_job(devwatch, tmp_path, bystander):
    with webhook() as server:
        rule = f'name = "low"\nwatch = "job"\nfree_below = "50%"\nactions = ["stop", {notify(server.server_port)}]'
        path = write(tmp_path / "watch.toml", f"default_rules = false\n[[rule]]\n{rule}")
        job = devwatch("exec", "--config", path, "--limit", "200MiB", "--", *hog("--take", 130))
        assert job.wait() == 75
        [(address, message)] = wait_until(lambda: server.received)
    assert address == f"/{SECRET}"
    assert message["title"].endswith(": low")
    verdict, figures, culprit = message["message"].splitlines()
    assert "hog.py" in verdict
    assert "free of 200.0 MiB" in figures
    assert culprit.startswith("job: hog.py")
    assert_kept_secret(tmp_path)


def test_a_rule_that_keeps_firing_sends_one_message(devwatch, tmp_path):
    with webhook() as server:
        daemon = devwatch(
            "run", "--config", always(tmp_path, f"[{notify(server.server_port)}]", cooldown="1s")
        )
        daemon.wait_for("action_finished", outcome="done")
        assert "rate limit" in daemon.wait_for("action_finished", count=2, outcome="skipped")["detail"]
        assert len(server.received) == 1


def test_an_endpoint_that_never_answers_delays_nothing_and_stays_secret(devwatch, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(90)
        hanging = notify(silent.getsockname()[1]).replace(SECRET, f"{SECRET}?rto=60")
        daemon = devwatch(
            "run", "--config", always(tmp_path, f'[{hanging}, "log"]', top='log_level = "debug"')
        )
        with silent.accept()[0]:
            daemon.wait_for("action_finished", action="log")
            assert not daemon.events("action_finished", action="notify")
            [sender] = psutil.Process(daemon.pid).children()
            assert SECRET not in str([sender.cmdline(), sender.environ()])
    assert daemon.wait_for("action_finished", action="notify")["outcome"] == "failed"
    assert_kept_secret(tmp_path)


def test_the_sender_gives_up_at_its_deadline(devwatch, tmp_path):
    actions = "[" + notify(free_port(), ', timeout = "10ms"') + "]"
    daemon = devwatch("run", "--config", always(tmp_path, actions))
    assert daemon.wait_for("action_finished")["outcome"] == "timed_out"


def test_a_url_that_apprise_does_not_know_is_reported_without_being_quoted(devwatch, tmp_path):
    daemon = devwatch(
        "run", "--config", always(tmp_path, f'[{{ do = "notify", url = "nosuch://{SECRET}" }}]')
    )
    assert "does not accept" in daemon.wait_for("action_finished", outcome="failed")["detail"]
    assert_kept_secret(tmp_path)


def test_the_printed_config_hides_the_url(start, tmp_path):
    shown = start(sys.executable, "-m", "devwatch", "config", "show", always(tmp_path, f"[{notify(1)}]"))
    assert shown.wait() == 0
    assert 'url = "json://..."' in shown.stdout
    assert_kept_secret(tmp_path)
