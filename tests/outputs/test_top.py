"""`top` and `status`: the frame by itself, then the commands on a real terminal."""

import io
import json
import os
import re
import termios

import pexpect
import pytest
from rich.console import Console

from devwatch.outputs.top import Top
from tests.support import DEVWATCH, GiB, wait_until, write
from tests.support.jobs import hog, pids_of, selecting, unique_name
from tests.support.node import always


def pool(source, free, total=80 * GiB, **more):
    used = None if free is None else total - free
    return {"source": source, "pool": source, "total": total, "free": free, "used": used} | more


def job(script, **use):
    flags = {"activity": None, "protected": False, "may_signal": True}
    return {"script": script, "name": script, "pid": 4194304, "uid": 0, "use": use} | flags


def draw(*boards, width=80, height=24, unicode=True):
    top, console = Top(unicode=unicode), Console(file=io.StringIO(), width=width)
    for board in boards:
        top.record(board["readings"])
    nothing = {"jobs": [], "other_jobs": 0, "rules": [], "events": []}
    console.print(top.frame(nothing | boards[-1], "daemon", width, height))
    return console.file.getvalue().splitlines()


def line_with(word, lines):
    return next(line for line in lines if word in line)


def test_a_filling_pool_shows_its_bar_trend_and_time_left():
    lines = draw(*({"readings": [pool("host", free * GiB, seconds_left=42)]} for free in (60, 40, 20)))
    assert re.fullmatch(r"host +━+┄+ +75% +20.0 GiB +80.0 GiB ▁▅█ +42 s *", line_with("GiB", lines))


def test_an_unknown_pool_says_why_and_draws_no_bar():
    lines = draw({"readings": [pool("cuda:0", None, reason="the driver hangs")]})
    assert line_with("cuda:0", lines).rstrip() == "cuda:0    unknown: the driver hangs"


@pytest.mark.parametrize(("width", "height"), [(80, 24), (200, 50), (60, 16)])
def test_a_crowded_node_fits_the_screen_and_shows_what_is_pressing(width, height):
    readings = [
        pool("host", 70 * GiB),
        *(pool(f"cuda:{n}", 50 * GiB) for n in range(15)),
        pool("cuda:15", GiB),
    ]
    readings[3] = pool("cuda:2", None, reason="lost")
    board = {
        "readings": readings,
        "jobs": [job("x" * 64, host=GiB, **{f"cuda:{n}": GiB for n in range(8)})] * 100,
        "rules": [{"rule": "low", "source": "cuda:15", "pool": "cuda:15", "state": "active"}],
        "events": [{"timestamp": 0, "level": "info", "event": "rule_fired", "rule": "y" * 200}] * 40,
    }
    lines = draw(board, width=width, height=height)
    assert len(lines) <= height
    assert max(map(len, lines)) <= width
    for word in ("host", "99%", "other jobs", "rule fired"):
        assert line_with(word, lines)


def test_a_jobs_name_is_neither_markup_nor_an_escape_sequence():
    event = {"timestamp": 0, "level": "info", "event": "job_started", "job": "\x1b[2J\n", "pid": 1}
    lines = draw({"readings": [], "jobs": [job("[/b]\x1b", host=GiB)], "events": [event]})
    assert line_with(r"[/b]\x1b", lines)
    assert line_with(r"\x1b[2J\n", lines)


def test_it_can_draw_in_ascii():
    assert "".join(draw({"readings": [pool("host", GiB)]}, unicode=False)).isascii()


def test_without_a_daemon_it_finds_python_jobs_and_never_acts(devwatch, start, tmp_path, bystander):
    name = unique_name()
    running = start(*hog("--start", 100, name=name))
    pids_of(running)
    top = devwatch("top", "--once", "--config", always(tmp_path, '["kill"]', top=selecting(name)))
    assert top.wait() == 0
    lines = top.stdout.splitlines()
    assert "no daemon" in lines[0]
    assert re.search(rf"{running.pid} .* unguarded +10\d.\d MiB", line_with("hog.py", lines))
    assert line_with("rule would fire", lines)
    assert running.process.poll() is None


def test_status_shows_the_daemons_jobs_and_rule_states(devwatch, start, tmp_path):
    name = unique_name()
    running = start(*hog(name=name))
    daemon = devwatch("run", "--config", always(tmp_path, '["log"]', top=selecting(name) + "protect = true"))
    daemon.wait_for("job_started")
    text, as_json = devwatch("status"), devwatch("status", "--json")
    assert (text.wait(), as_json.wait()) == (0, 0)
    assert re.search(rf"hog.py \(chosen\) +{running.pid} .* protected +host \d", text.stdout)
    assert re.search(r"always +active +host", text.stdout)
    rules = json.loads(as_json.stdout)["rules"]
    assert rules == [{"rule": "always", "source": "host", "pool": "host", "state": "active"}]


@pytest.mark.parametrize("no_color", ["", "1"])
def test_on_a_terminal_it_follows_the_daemon_and_restores_the_screen(devwatch, tmp_path, no_color):
    environ = os.environ | {"TERM": "xterm-256color", "NO_COLOR": no_color}
    path = write(tmp_path / "watch.toml", selecting(unique_name()))
    command = [*DEVWATCH, "top", "--interval", "200ms", "--config", str(path)]
    with pexpect.spawn(command[0], command[1:], env=environ, encoding="utf-8", timeout=60) as terminal:
        terminal.logfile_read = screen = io.StringIO()
        terminal.expect("no daemon")
        daemon = devwatch("run")
        terminal.expect("started")
        daemon.process.kill()
        terminal.expect("no daemon")
        terminal.send("q")
        terminal.expect_exact("\x1b[?1049l")
        wait_until(lambda: termios.tcgetattr(terminal.child_fd)[3] & termios.ECHO)
        terminal.expect(pexpect.EOF)
        assert terminal.wait() == 0
    assert bool(re.search(r"\x1b\[[\d;]*m", screen.getvalue())) != bool(no_color)
