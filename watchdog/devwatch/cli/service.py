"""devwatch service show|install"""

import os
import shutil
import sys
from argparse import Namespace
from pathlib import Path

from devwatch.config.writing import write_commented_defaults
from devwatch.errors import UserError
from devwatch.text import printable

_PROGRAM_IN_UNIT = "/usr/local/bin/devwatch"
_SLICE = "devwatch.slice"


def main(arguments: Namespace) -> int:
    template = Path(__file__).with_name("devwatch-user.service" if arguments.user else "devwatch.service")
    # -I: nothing in the environment or the working directory may add to what the service imports.
    python = sys.executable.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    unit = template.read_text(encoding="utf-8").replace(_PROGRAM_IN_UNIT, f'"{python}" -I -m devwatch')
    if arguments.verb == "show":
        print(unit, end="")
    else:
        _install(unit, Path(arguments.root), for_user=arguments.user)
    return 0


def _install(unit: str, root: Path, *, for_user: bool) -> None:
    config_dir = (
        Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") if for_user else Path("/etc")
    )
    config_dir = root / str(config_dir.absolute()).lstrip("/")
    unit_file = config_dir / "systemd" / ("user" if for_user else "system") / "devwatch.service"
    config_file = config_dir / "devwatch/watch.toml"
    os.umask(os.umask(0) | 0o022)  # the daemon would refuse a config in a folder that others can write
    try:
        unit_file.parent.mkdir(parents=True, exist_ok=True)
        unit_file.write_text(unit, encoding="utf-8")
        if not for_user:
            shutil.copyfile(Path(__file__).with_name(_SLICE), unit_file.with_name(_SLICE))
    except OSError as error:
        fix = "" if for_user else "; run this with sudo, or give --user"
        raise UserError(f"cannot write {unit_file}: {error.strerror}{fix}") from None
    print(printable(f"wrote {unit_file}{'' if for_user else f' and {_SLICE}'}"))
    print(printable(f"{'wrote' if write_commented_defaults(config_file) else 'kept'} {config_file}"))
    systemctl = "systemctl --user" if for_user else "systemctl"
    print(f"next: {systemctl} daemon-reload && {systemctl} enable --now devwatch")
    if for_user:
        print("to keep it running after you log out: loginctl enable-linger")
