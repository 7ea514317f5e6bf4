"""`service install --user`. The unit itself runs in tests/system."""

import sys


def test_it_writes_under_the_users_config_folder_and_keeps_their_config(devwatch, tmp_path):
    environ = {"XDG_CONFIG_HOME": str(tmp_path / "settings")}
    config = tmp_path / "settings/devwatch/watch.toml"
    assert devwatch("service", "install", "--user", env=environ, umask=0).wait() == 0
    assert devwatch("config", "check", config).wait() == 0
    config.write_text("interval = 2\n")

    again = devwatch("service", "install", "--user", env=environ)
    assert (again.wait(), config.read_text()) == (0, "interval = 2\n")
    assert "systemctl --user" in again.stdout
    unit = (tmp_path / "settings/systemd/user/devwatch.service").read_text()
    assert f'ExecStart="{sys.executable}" -I -m devwatch run' in unit
