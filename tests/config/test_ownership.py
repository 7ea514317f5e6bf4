"""Root takes no config that another user could have written."""

import os

import pytest

from devwatch.config import loading
from devwatch.errors import UserError
from tests.support import write
from tests.support.node import FIRST_USER, needs_root

pytestmark = needs_root


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.delenv("SUDO_UID", raising=False)
    return write(tmp_path / "etc/devwatch/watch.toml", 'interval = "2s"')


@pytest.mark.parametrize(
    ("spoil", "fix"),
    [
        (lambda path: path.chmod(0o666), "it has mode 666; fix it with `chmod go-w`"),
        (lambda path: path.chmod(0o664), "it has mode 664"),
        (lambda path: os.chown(path, FIRST_USER, 0), "it belongs to user"),
        (lambda path: path.parent.chmod(0o777), "devwatch has mode 777"),
        (lambda path: os.chown(path.parent.parent, FIRST_USER, 0), "etc belongs to user"),
    ],
)
def test_it_is_refused_with_the_fix_also_through_a_link(path, tmp_path, spoil, fix):
    (tmp_path / "link.toml").symlink_to("etc/../etc/devwatch/watch.toml")
    spoil(path)
    for way in (path, tmp_path / "link.toml"):
        with pytest.raises(UserError, match=fix):
            loading.load(way)


def test_a_sticky_folder_is_fine_unless_the_link_in_it_is_anothers(path):
    path.parent.chmod(0o1777)
    link = path.with_name("link.toml")
    link.symlink_to(path)
    assert loading.load(link).interval == 2
    os.lchown(link, FIRST_USER, FIRST_USER)
    with pytest.raises(UserError, match="belongs to user"):
        loading.load(link)


def test_whoever_ran_sudo_is_not_another(path, monkeypatch):
    os.chown(path, FIRST_USER, FIRST_USER)
    monkeypatch.setenv("SUDO_UID", str(FIRST_USER))
    assert loading.load(path).interval == 2


def test_a_pipe_is_fine(path):
    reading, writing = os.pipe()
    os.write(writing, path.read_bytes())
    os.close(writing)
    assert loading.load(path.parent / f"/dev/fd/{reading}").interval == 2
    os.close(reading)


def test_a_running_daemon_keeps_its_last_good_config(devwatch, path):
    daemon = devwatch("run", "--config", path)
    daemon.wait_for("started")
    path.chmod(0o666)
    path.write_text('interval = "3s"')
    assert "others can write" in daemon.wait_for("config_rejected")["error"]
    assert not daemon.events("config_reloaded")
