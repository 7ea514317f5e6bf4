"""`status`, `config` and `service`, as a user runs them."""

import json
import subprocess
import sys
import tomllib

import pytest

from tests.support import DEVWATCH, write


@pytest.fixture
def cli(tmp_path):
    return lambda *words: subprocess.run(
        [*DEVWATCH, *map(str, words)], cwd=tmp_path, capture_output=True, text=True
    )


def test_status_reads_under_a_root_and_applies_the_env_limit(cli, tmp_path, monkeypatch):
    write(tmp_path / "proc/meminfo", "MemTotal: 4096 kB\nMemAvailable: 3072 kB\n")
    monkeypatch.setenv("CPU_MEMORY_FRACTION", "0.5")
    status = json.loads(cli("status", "--json", "--root", tmp_path).stdout)
    [host] = status["readings"]
    assert [host[key] for key in ("source", "pool", "total", "free", "usable")] == [
        "host",
        "host",
        4 << 20,
        3 << 20,
        1 << 20,
    ]
    assert status["jobs"] == []
    assert "3.0 MiB" in cli("status", "--root", tmp_path).stdout


def test_status_reads_this_machine(cli):
    assert {"host", "shm"} <= {
        reading["source"] for reading in json.loads(cli("status", "--json").stdout)["readings"]
    }


@pytest.mark.parametrize(
    "words",
    [
        ("status", "--root", "absent"),
        ("config", "check", "bad.toml"),
        ("run", "--config", "bad.toml"),
        ("stauts",),
    ],
)
def test_a_mistake_is_one_line_and_status_2(cli, tmp_path, words):
    write(tmp_path / "bad.toml", '"\\u001b[2J" = 1')
    ended = cli(*words)
    assert (ended.returncode, ended.stdout, ended.stderr.count("\n")) == (2, "", 1)
    assert "\x1b" not in ended.stderr


def test_config_init_writes_a_valid_file_and_never_overwrites_one(cli, tmp_path):
    assert cli("config", "init").returncode == 0
    assert cli("config", "check", "watch.toml").returncode == 0
    write(tmp_path / "watch.toml", "interval = 7")
    assert cli("config", "init").returncode == 2
    assert tomllib.loads(cli("config", "show", "watch.toml").stdout)["interval"] == "7s"


def test_service_install_points_the_unit_at_this_installation_and_keeps_a_config(cli, tmp_path):
    config = write(tmp_path / "etc/devwatch/watch.toml", "interval = 7")
    assert cli("service", "install", "--root", tmp_path).returncode == 0
    assert f'ExecStart="{sys.executable}"' in (tmp_path / "etc/systemd/system/devwatch.service").read_text()
    assert "MemoryMin=" in (tmp_path / "etc/systemd/system/devwatch.slice").read_text()
    assert config.read_text() == "interval = 7"


def test_config_show_prints_utf_8_in_any_locale(devwatch, tmp_path):
    (tmp_path / "watch.toml").write_bytes('[[job]]\nuser = "Zoë"'.encode())
    shown = devwatch("config", "show", "watch.toml", env={"PYTHONIOENCODING": "ascii"})
    assert shown.wait() == 0
    assert '"Zoë"' in shown.stdout
