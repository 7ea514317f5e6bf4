"""Hot reload, by every way in which a file gets saved."""

import os
import signal
import time

import pytest

from tests.support import write


def always(name, extra=""):
    return f'[[rule]]\nname = "{name}"\nwatch = "host"\nfree_below = "100%"\ncooldown = "1h"\n{extra}\n'


def in_place(path, text):
    path.write_text(text)


def by_rename(path, text):
    write(path.with_suffix(".new"), text).replace(path)


def by_relinking(path, text):
    target = write(path.parent.parent / f"elsewhere-{time.monotonic_ns()}/watch.toml", text)
    path.with_suffix(".link").symlink_to(target)
    path.with_suffix(".link").replace(path)


def as_kubernetes(path, text):
    version = write(path.parent / f"..{time.monotonic_ns()}" / path.name, text).parent
    (path.parent / "..next").symlink_to(version.name)
    (path.parent / "..next").replace(path.parent / "..data")
    if not path.is_symlink():
        path.symlink_to(f"..data/{path.name}")


@pytest.fixture
def path(tmp_path):
    (tmp_path / "etc").mkdir()
    return tmp_path / "etc/watch.toml"


@pytest.mark.parametrize("save", [in_place, by_rename, by_relinking, as_kubernetes])
def test_every_save_takes_effect(devwatch, path, save):
    save(path, always("first"))
    daemon = devwatch("run", "--config", path)
    daemon.wait_for("rule_fired", rule="first")
    for name in ("second", "third"):
        save(path, always(name))
        daemon.wait_for("rule_fired", rule=name)
    assert not daemon.events("config_rejected")


def test_unchanged_rules_keep_their_timers_through_an_edit_and_a_sighup(devwatch, path):
    daemon = devwatch("run", "--config", write(path, always("kept")))
    daemon.wait_for("rule_fired", rule="kept")
    os.kill(daemon.pid, signal.SIGHUP)
    daemon.wait_for("config_reloaded")
    write(path, always("kept") + always("added"))
    daemon.wait_for("rule_fired", rule="added")
    assert len(daemon.events("rule_fired", rule="kept")) == 1


def test_a_removed_key_returns_to_its_default(devwatch, path):
    daemon = devwatch(
        "run",
        "--config",
        write(path, "dry_run = true\n" + always("one", 'actions = [{ do = "command", argv = ["true"] }]')),
    )
    daemon.wait_for("action_finished", rule="one", outcome="skipped")
    write(path, always("two", 'actions = [{ do = "command", argv = ["true"] }]'))
    daemon.wait_for("action_finished", rule="two", outcome="done")


def test_a_broken_emptied_or_missing_file_leaves_the_last_good_config(devwatch, path):
    repeating = always("good").replace("1h", "100ms")
    daemon = devwatch("run", "--config", write(path, repeating))
    daemon.wait_for("started")
    breakages = {
        "is not valid TOML": "[[rule",
        "is empty": "",
        "did you mean": "intervall = 2",
        "has a key of over": "interval" + ".a" * 4000 + " = 1",
        "pattern is nested too deeply": f"[[job]]\ncommand = '{'(' * 3000}{')' * 3000}'",
        "cannot be read": None,
    }
    for count, (complaint, text) in enumerate(breakages.items(), 1):
        path.unlink() if text is None else path.write_text(text)
        assert complaint in daemon.wait_for("config_rejected", count)["error"]
    daemon.wait_for("rule_fired", len(daemon.events("rule_fired")) + 2, rule="good")
    write(path, always("mended"))
    daemon.wait_for("rule_fired", rule="mended")


def test_half_a_file_does_not_take_effect_while_its_writer_pauses(devwatch, path):
    daemon = devwatch("run", "--config", write(path, always("first")))
    daemon.wait_for("rule_fired")
    with path.open("w") as file:
        print(always("half"), file=file, flush=True)
        time.sleep(1.5)
        print("enabled = false\n" + always("whole"), file=file)
    daemon.wait_for("rule_fired", rule="whole")
    assert not daemon.events("rule_fired", rule="half")


def test_changing_a_rule_calls_off_the_stop_that_it_has_yet_to_reach(devwatch, path, tmp_path, bystander):
    waiting = '{ do = "command", argv = ["sh", "-c", "until [ -e go ]; do sleep 0.05; done"] }'
    rule = '[[rule]]\nname = "x"\nwatch = "job"\nused_above = "1KiB"\nactions = '
    run = devwatch(
        "exec", "--limit", "1GiB", "--config", write(path, f'{rule}[{waiting}, "stop"]'), "--", "sleep", 600
    )
    run.wait_for("action_started", action="command")
    write(path, f'{rule}["log"]')
    run.wait_for("config_reloaded")
    (tmp_path / "go").touch()
    assert run.wait_for("action_finished", action="stop")["outcome"] == "skipped"


def test_exec_reloads_too(devwatch, path):
    run = devwatch("exec", "--config", write(path, always("first")), "--", "sleep", "600")
    run.wait_for("rule_fired", rule="first")
    by_rename(path, always("second"))
    run.wait_for("rule_fired", rule="second")
